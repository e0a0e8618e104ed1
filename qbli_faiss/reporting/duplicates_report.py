"""CSV and self-contained HTML reports of duplicate groups."""

import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from qbli_faiss.collection import Collection
from qbli_faiss.models.duplicates import DuplicateEntry
from qbli_faiss.reporting.rendering import format_csv_cell, load_preview_url, load_template
from qbli_faiss.reporting.spooling import Spool, open_spooled_report

_MEMBER_COLUMNS = ("id", "verdict", "width", "height", "file_size", "source", "page")

type _Groups = Iterable[list[dict[str, Any]]]


@contextmanager
def open_duplicates_report(
    path: Path, collection: Collection
) -> Iterator[Callable[[Sequence[DuplicateEntry]], None]]:
    """Yield a function that adds a group. See `open_spooled_report`; `collection` provides the previews."""
    create_html_report = partial(_GroupReport, partial(_write_html, collection))
    with open_spooled_report(path, partial(_GroupReport, write_duplicates_csv), create_html_report) as report:
        yield lambda group: report.spool.append([member.to_json() for member in group])


@dataclass(frozen=True)
class _GroupReport:
    write_groups: Callable[[IO[str], _Groups], None]
    spool: Spool

    def write(self, file: IO[str]) -> None:
        self.write_groups(file, iter(self.spool))


def _write_html(collection: Collection, file: IO[str], groups: _Groups) -> None:
    template = load_template("duplicates_report.html")
    file.writelines(template.generate(groups=groups, load_preview_url=partial(load_preview_url, collection)))


def write_duplicates_csv(file: IO[str], groups: _Groups, extra_columns: Sequence[str] = ()) -> None:
    """Write one row for each member, which is a result of `DuplicateEntry.to_json`."""
    writer, columns = csv.writer(file), (*_MEMBER_COLUMNS, *extra_columns)
    writer.writerow(("group", "best", *columns))
    for number, group in enumerate(groups, 1):
        for index, member in enumerate(group):
            writer.writerow(map(format_csv_cell, (number, index == 0, *map(member.get, columns))))
