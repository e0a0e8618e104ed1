"""The `qbli` command, a thin layer over `Collection`."""

import io
import logging
import os
import sys
from typing import Annotated

import typer

from qbli_faiss import __version__
from qbli_faiss.cli import (
    compare,
    demo,
    duplicates,
    entries,
    evaluate,
    ingest,
    maintenance,
    remove,
    search,
    serve,
)
from qbli_faiss.cli.closed_pipes import finish_report_on_closed_pipe
from qbli_faiss.cli.output import print_stderr
from qbli_faiss.errors import ArgumentError, QbliError

app = typer.Typer(
    help="Find the original of a faxed, photocopied, thumbnailed or photographed picture.",
    epilog="Example: qbli add indexes/museum scans/ && qbli search indexes/museum fax.tif",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for module in (ingest, search, compare, duplicates, entries, remove, maintenance, evaluate, serve, demo):
    for command in module.app.registered_commands:
        command.callback = command.callback and finish_report_on_closed_pipe(command.callback)
    app.add_typer(module.app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"qbli {__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run the command. The exit status is 2 for a usage error, and 1 for any other error."""
    logging.basicConfig(format="qbli: %(message)s")
    logging.getLogger("qbli_faiss").setLevel(logging.INFO)  # Reports the start of JIT compilation.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # File names can be invalid Unicode.
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")  # The workers already use every core.
    try:
        app(prog_name="qbli")
    except QbliError as error:
        print_stderr(f"qbli: {error}")
        sys.exit(2 if isinstance(error, ArgumentError) else 1)
    except Exception as error:
        print_stderr(
            f"qbli: {error}"
            if isinstance(error, OSError)
            else f"qbli: unexpected {type(error).__name__}: {error}"
        )
        sys.exit(1)
