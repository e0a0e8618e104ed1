"""Parameters that several commands share, and the flags derived from the search options."""

import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from qbli_faiss.features.registry import METHODS, get_search_methods
from qbli_faiss.models.search_options import OptionSpec, SearchArguments, Where, get_option_declarations
from qbli_faiss.models.settings import COLOR_COUNTS, LEVELS, METRICS, STEPS, WAVELETS

type Command = Callable[..., None]


def format_choices(choices: tuple[object, ...]) -> str:
    """Return the metavar that lists `choices`."""
    return "|".join(map(str, choices))


CollectionPathArgument = Annotated[
    Path, Argument(metavar="DIR", help="The collection's directory.", show_default=False)
]
EntryIdArgument = Annotated[str, Argument(metavar="ID", help="The entry's id.")]
JsonFlag = Annotated[bool, Option("--json", help="Write JSON to stdout.")]
WorkersOption = Annotated[
    int | None, Option(min=1, metavar="N", help="Thread count; by default one per core.")
]
SchedulerOption = Annotated[
    str | None, Option(metavar="ADDRESS", help="A Dask scheduler; by default $QBLI_SCHEDULER.")
]
ShardCountOption = Annotated[
    int | None, Option("--shards", metavar="N", help="Partition the collection into N shards.")
]


def parse_json_object(text: str) -> dict[str, Any]:
    """Parse a flag's value as a JSON object, or raise `BadParameter`."""
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except (ValueError, RecursionError) as error:
        raise BadParameter(f"the value is not JSON: {error}") from None
    raise BadParameter(f"the value must be a JSON object, not {text!r:.80}")


COLOR_COUNT_OPTION = Option(
    metavar=format_choices(COLOR_COUNTS), help="Color clusters for the method regions; 0 for none."
)
MethodsOption = Annotated[
    list[str] | None,
    Option("--method", metavar="NAME", help=f"Also index for: {', '.join(METHODS)}."),
]
DroppedMethodsOption = Annotated[
    list[str] | None,
    Option("--drop-method", metavar="NAME", help="Do not index for this method, such as keypoints."),
]
METRIC_OPTION = Option(
    metavar=format_choices(METRICS), help="The distance between signatures; l2 is squared."
)
WAVELET_OPTION = Option(metavar=format_choices(WAVELETS), help="The wavelet of the signatures.")
LEVEL_COUNT_OPTION = Option(
    metavar=format_choices(LEVELS), help="Wavelet levels; a signature has 3 x levels + 1 dimensions."
)
STEP_OPTION = Option(
    metavar=format_choices(STEPS), help="Interval between indexes, in percent of black pixels."
)


def add_search_flags(command_name: str) -> Callable[[Command], Command]:
    """Return a decorator that replaces a command's `**options` with one flag per search option.

    It selects the options that have `command_name` in `OptionSpec.cli_commands`.
    """
    flags = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=spec.default,
            annotation=_create_flag(name, value_type, spec),
        )
        for name, (value_type, spec) in get_option_declarations(SearchArguments).items()
        if command_name in spec.cli_commands
    ]
    flags.sort(key=lambda flag: flag.name != "method")  # The help of other flags refers to it.

    def add_flags(command: Command) -> Command:
        # Typer reads the signature. The flags precede the command's keyword-only parameters in `--help`.
        parameters = inspect.signature(command).parameters.values()
        signature = inspect.Signature(
            [
                *(parameter for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD),
                *flags,
                *(parameter for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY),
            ]
        )
        command.__signature__ = signature  # type: ignore[attr-defined]
        command.__annotations__ = {
            name: parameter.annotation for name, parameter in signature.parameters.items()
        }
        return command

    return add_flags


def _create_flag(name: str, value_type: Any, spec: OptionSpec) -> Any:
    flag_name = f"--{name.replace('_', '-')}"
    if value_type == Where | None:
        return Annotated[
            dict[str, Any] | None,
            Option(flag_name, parser=parse_json_object, metavar=spec.metavar, help=spec.help),
        ]
    help_text = f"One of {', '.join(get_search_methods())}." if name == "method" else spec.help
    return Annotated[value_type, Option(flag_name, metavar=spec.metavar, help=help_text)]
