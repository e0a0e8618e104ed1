"""The search options.

Each option is declared once, as a key of `RankingArguments` or `SearchArguments`. Its type, its attribute
of `SearchOptions`, its CLI flag and its HTTP request field all derive from that declaration.
"""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict, Unpack, get_args, get_type_hints

from qbli_faiss.errors import ArgumentError
from qbli_faiss.models.entry import is_image_content, validate_id

DEFAULT_K = 10
DEFAULT_SERVICE_TIMEOUT_SECONDS = 30  # several hundred pages; proxies commonly allow 60
MAX_PREVIEW_SIZE = 2048  # pixels on the longest side, from the service

Where = Mapping[str, Any]


@dataclass(frozen=True)
class OptionSpec:
    """The properties of a search option other than its name and type.

    Attributes:
        help: The description in `--help`.
        default: The value of an omitted option.
        max_value: If set, the value must be None or a number in 0..max_value.
        method_kind: If set, only methods of this kind accept a value other than None.
        metavar: The placeholder for the value in `--help`.
        cli_commands: The commands that have the option as a flag.
        max_request_length: The maximum length of a string or list in an HTTP request.
    """

    help: str
    default: Any = None
    max_value: float | None = None
    method_kind: Literal["ranking", "verifying"] | None = None
    metavar: str | None = None
    cli_commands: tuple[Literal["search", "like", "list"], ...] = ("search", "like")
    max_request_length: int | None = None


class RankingArguments(TypedDict, total=False):
    """The keyword arguments that every search call accepts."""

    where: Annotated[
        Where | None,
        OptionSpec(
            'Filter by metadata, e.g. {"year": {"$lt": 1800}}.',
            metavar="JSON",
            cli_commands=("search", "like", "list"),
        ),
    ]
    text: Annotated[
        str | None,
        OptionSpec(
            "Select entries whose metadata has all these words.",
            metavar="WORDS",
            cli_commands=("search", "like", "list"),
            max_request_length=10_000,
        ),
    ]
    exclude: Annotated[
        Iterable[str], OptionSpec("Ids to exclude.", default=(), cli_commands=(), max_request_length=1000)
    ]
    group_by: Annotated[
        str | None,
        OptionSpec(
            "Keep the best hit for each value of a metadata field.", metavar="FIELD", cli_commands=("search",)
        ),
    ]
    max_distance: Annotated[
        float | None,
        OptionSpec(
            "Drop hits above this distance, under a ranking method.",
            max_value=math.inf,
            method_kind="ranking",
        ),
    ]
    max_fraction: Annotated[
        float | None,
        OptionSpec(
            "Drop hits above this fraction of the largest distance.",
            max_value=1,
            method_kind="ranking",
            metavar="0..1",
        ),
    ]
    exact: Annotated[
        bool,
        OptionSpec("Scan every entry, even in a large collection.", default=False, cli_commands=("search",)),
    ]
    allow_partial: Annotated[
        bool, OptionSpec("Skip unreachable shards, and report them.", default=False, cli_commands=("search",))
    ]


class SearchArguments(RankingArguments, total=False):
    """The keyword arguments of a search by image."""

    method: Annotated[
        str,
        OptionSpec(
            '"auto", "signature", or an indexed optional method.',
            default="auto",
            metavar="NAME",
            cli_commands=("search",),
        ),
    ]
    min_score: Annotated[
        float | None,
        OptionSpec(
            "Drop hits below this score; 0.5 keeps the matches.",
            max_value=1,
            method_kind="verifying",
            metavar="0..1",
            cli_commands=("search",),
        ),
    ]
    timeout: Annotated[
        float | None,
        OptionSpec(
            "Stop each query after this time, and mark its result as truncated.",
            max_value=math.inf,
            metavar="SECONDS",
            cli_commands=("search",),
        ),
    ]


def get_option_declarations(arguments_type: type) -> dict[str, tuple[Any, OptionSpec]]:
    """Return the value type and the spec of each key of `RankingArguments` or `SearchArguments`."""
    type_hints = get_type_hints(arguments_type, include_extras=True)
    return {name: get_args(type_hint) for name, type_hint in type_hints.items()}


OPTION_SPECS = {name: spec for name, (_, spec) in get_option_declarations(SearchArguments).items()}


class SearchOptions:
    """The options of one search: `k`, and an attribute for each key of `SearchArguments`.

    `search.scope` validates `method`, `where` and `text`, which depend on the registry and the filter parser.

    Raises:
        ArgumentError: A value has the wrong type or is out of range.
        TypeError: An option is not declared.
    """

    def __init__(self, k: int, **options: Unpack[SearchArguments]) -> None:
        if unknown_names := options.keys() - OPTION_SPECS.keys():
            raise TypeError(f"unknown search options: {', '.join(sorted(unknown_names))}")
        if not isinstance(k, int | Integral) or k < 1:
            raise ArgumentError(f"k must be an integer of at least 1, not {k!r}")
        self.k = k
        for name, spec in OPTION_SPECS.items():
            value = options.get(name, spec.default)
            if spec.max_value is not None and value is not None:
                _validate_range(name, value, spec.max_value)
            setattr(self, name, value)
        if not isinstance(self.group_by, str | None):
            raise ArgumentError(f"group_by must be the name of a field, not {self.group_by!r}")
        excluded_ids = options.get("exclude", ())
        is_one_id = isinstance(excluded_ids, str) or not isinstance(excluded_ids, Iterable)
        self.exclude = list(map(validate_id, [excluded_ids] if is_one_id else excluded_ids))

    if TYPE_CHECKING:  # A type checker cannot derive attributes from the keys of a TypedDict.

        def __getattr__(self, name: str) -> Any: ...


def validate_query_batch(images: object) -> None:
    """Raise `ArgumentError` for one query, whose elements would be taken as a batch."""
    if isinstance(images, str | os.PathLike) or is_image_content(images):
        raise ArgumentError(f"images must be an iterable of queries, not {type(images).__name__}; use search")


def _validate_range(name: str, value: object, max_value: float) -> None:
    if not (isinstance(value, Real) and 0 <= float(value) <= max_value):
        raise ArgumentError(f"{name} must be a number from 0 to {max_value}, not {value!r}")
