"""Tables and progress bars on a terminal, plain lines in a pipe. User data is never parsed as markup."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

lazy from rich import box, progress
lazy from rich.console import Console
lazy from rich.table import Column, Table
lazy from rich.text import Text

from qbli_faiss.concurrency import ProgressCallback
from qbli_faiss.models.reports import Failure

# A control character in an id could split a line or inject a terminal escape sequence.
_CONTROL_CHARACTER_ESCAPES = {code: repr(chr(code))[1:-1] for code in (*range(0x20), *range(0x7F, 0xA0))}


def format_printable(value: object) -> str:
    """Return `value` as one line with control characters escaped. None is empty, and a dict is JSON."""
    if value is None:
        return ""
    if isinstance(value, tuple):
        return ", ".join(map(format_printable, value))
    return (json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else str(value)).translate(
        _CONTROL_CHARACTER_ESCAPES
    )


def print_stderr(message: object) -> None:
    """Print `message` as one line on standard error."""
    print(format_printable(message), file=sys.stderr)


def print_failures(failures: Iterable[Failure], prefix: str = "") -> None:
    """Print the error of each failure on standard error, after `prefix`."""
    for failure in failures:
        print_stderr(f"qbli: {prefix}{failure.error}")


def print_json(value: object) -> None:
    """Print `value` as one line of JSON, and flush it."""
    print(json.dumps(value), flush=True)


def print_rows(
    header: Sequence[str],
    rows: Iterable[Sequence[object]],
    title: str | None = None,
    *,
    always_print_header: bool = False,
) -> None:
    """Print a table on a terminal, or tab-separated lines in a pipe.

    Args:
        header: The column names.
        rows: The cells of each row.
        title: Printed above the table, or as the first cell of each line.
        always_print_header: Print `header` in a pipe too.
    """
    if not sys.stdout.isatty():
        for row in chain([header] * always_print_header, rows):
            print(*map(format_printable, (title, *row) if title else row), sep="\t")
        return

    # A terminal is narrow, so it gets no empty columns.
    cells = list(rows)
    indexes = [n for n in range(len(header)) if any(row[n] not in (None, "", {}) for row in cells)]
    columns = (Column(header[index], overflow="fold") for index in indexes)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_header=any(header), show_edge=False)
    for row in cells:
        table.add_row(*(Text(format_printable(row[index])) for index in indexes))
    if title:
        Console().print(Text(format_printable(title), style="bold"))
    Console().print(table)


@contextmanager
def show_progress(label: str) -> Iterator[ProgressCallback | None]:
    """Yield a callback that updates a progress bar, or None if standard error is not a terminal."""
    if not sys.stderr.isatty():
        yield None
        return

    columns = (label, progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn())
    with progress.Progress(
        *columns,
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as progress_bar:
        task_id = progress_bar.add_task(label, total=None)
        yield lambda completed_count, total_count: progress_bar.update(
            task_id, completed=completed_count, total=total_count
        )
