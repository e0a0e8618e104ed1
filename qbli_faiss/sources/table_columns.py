"""Column names and errors that the readers of all table formats share."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

MAX_HEADER_SEARCH_LINES = 100  # Exceeds any title block above the header row.

type NumberedRows = Iterator[tuple[int, dict[str, Any]]]


class TableError(Exception):
    """A parse error, to which the caller adds the table's name."""

    def __init__(self, line_number: int, cause: str) -> None:
        super().__init__(f"line {line_number}: {cause}")


class HeaderError(TableError):
    """No row has the required columns."""


@dataclass(frozen=True)
class ColumnNames:
    """Columns that match in any letter case, and take the spelling given here.

    The first of `required` holds the path of an image.
    """

    required: Sequence[str]
    optional: Sequence[str] = ()

    def canonicalize_names(self, names: Iterable[str]) -> list[str]:
        """Return `names` stripped, and respelled if they are listed."""
        spellings = {name.casefold(): name for name in (*self.required, *self.optional)}
        return [spellings.get(name.casefold(), name) for name in map(str.strip, names)]

    def is_header(self, cells: Iterable[str]) -> bool:
        """Return whether `cells` include every required name."""
        return set(self.required) <= set(self.canonicalize_names(cells))

    def parse_header(self, cells: Iterable[str]) -> list[str]:
        """Return the canonical names, or raise `ValueError` if one is repeated."""
        names = self.canonicalize_names(cells)
        reject_duplicate_names(filter(None, names))
        return names

    def make_header_error(self, detail: str) -> HeaderError:
        """Describe a table that lacks a required column."""
        return HeaderError(
            1, f"no header row has the required columns ({', '.join(self.required)}); {detail}"
        )


@dataclass(frozen=True)
class KeyColumns:
    """The names of the columns with the path and the id. Only a named `id` column is required."""

    path: str = "path"
    id: str | None = None

    @property
    def names(self) -> ColumnNames:
        """The columns to look for."""
        return ColumnNames([self.path, self.id]) if self.id else ColumnNames([self.path], ["id"])

    def pop_keys(self, row: dict[str, Any]) -> tuple[Any, Any]:
        """Remove and return the path and the id, each None if it is empty."""
        path, id = row.get(self.path), row.pop(self.id or "id", None)
        row.pop(self.path, None)
        if isinstance(id, float) and id.is_integer():  # pandas stores integers with gaps as floats.
            id = int(id)
        return path, (id.strip() or None) if isinstance(id, str) else id


def reject_duplicate_names(names: Iterable[str]) -> None:
    """Raise `ValueError` if a name is repeated."""
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"the name {name!r} is used {count} times; names must be unique")


def label_cells(names: Sequence[str], cells: Sequence[str], advice: str = "") -> dict[str, Any]:
    """Return the non-empty cells by column name, or raise `ValueError` if one has no name."""
    row = {name: cell for name, cell in zip_longest(names, cells, fillvalue="") if cell.strip()}
    if "" in row:
        raise ValueError(f"the cell {row[''][:40]!r} has no column name; name its column{advice}")
    return row
