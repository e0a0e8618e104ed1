"""Reports whose records are buffered in a temporary file, so that memory use does not grow with them."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, Protocol

from qbli_faiss.reporting.rendering import validate_report_path


class Spool:
    """JSON records in a file. Append all of them before iterating."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file

    def append(self, record: object) -> None:
        """Write `record` as one line."""
        print(json.dumps(record), file=self._file)

    def __iter__(self) -> Iterator[Any]:
        self._file.seek(0)
        return map(json.loads, self._file)


class Report(Protocol):
    """A report that is spooled while its records arrive."""

    def write(self, file: IO[str]) -> None:
        """Write the complete report to `file`."""


@contextmanager
def open_spooled_report[ReportT: Report](
    path: Path,
    create_csv_report: Callable[[Spool], ReportT],
    create_html_report: Callable[[Spool], ReportT],
) -> Iterator[ReportT]:
    """Yield the report for the suffix of `path`, and write it if the block exits without an exception.

    Raises:
        ArgumentError: On entry, if the suffix is not .csv, .html or .htm, or the directory does not exist.
    """
    suffix = validate_report_path(path, (".csv", ".html", ".htm"))
    with TemporaryFile("w+", encoding="ascii") as spool_file:
        report = (create_csv_report if suffix == ".csv" else create_html_report)(Spool(spool_file))
        yield report
        with open_report_file(path) as file:
            report.write(file)


def open_report_file(path: Path) -> IO[str]:
    """Open `path` for writing, with the byte order mark that spreadsheets need to detect UTF-8."""
    return path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="")
