"""Reading of a CSV duplicates report, to select the entries that it marks for removal."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from qbli_faiss.collection import Collection
from qbli_faiss.errors import SourceError
from qbli_faiss.models.entry import Entry
from qbli_faiss.models.results import Verdict
from qbli_faiss.reporting.rendering import format_csv_cell
from qbli_faiss.sources.tabular import read_table

_REQUIRED_COLUMNS = ("group", "best", "id", "verdict", "width", "height", "file_size")
_ESCAPED_SURROGATE = re.compile(r"\\u(d[89a-f][0-9a-f]{2})")  # as `open_report_file` writes it


@dataclass(frozen=True)
class RemovalSelection:
    """The entries to remove, and the copies that stay because their best copy lacks their metadata."""

    entries: list[Entry]
    retained_copies: list[Entry]


@dataclass(frozen=True)
class _Row:
    location: str
    cells: dict[str, Any]

    def parse_choice(self, column: str, choices: Sequence[str], default: str = "") -> str:
        if (value := str(self.cells.get(column, default)).strip().lower()) not in choices:
            raise SourceError(f"{self.location}: {column} must be {' or '.join(choices)}, not {value!r:.80}")
        return value

    def load_entry(self, collection: Collection) -> Entry:
        """Undo the report's escaping of the id, and require that the entry is the one that was compared."""
        cell = str(self.cells.get("id", ""))
        ids = {cell, _ESCAPED_SURROGATE.sub(lambda match: chr(int(match[1], 16)), cell)}
        ids |= {id[1:] for id in ids if format_csv_cell(id[1:]) == id}
        entries = [collection.get(id) for id in ids if id and id in collection]
        if len(entries) != 1:
            raise SourceError(f"{self.location}: {len(entries)} entries have the id {cell!r:.200}, not 1")
        [entry] = entries
        sizes = {"width": entry.width, "height": entry.height, "file_size": entry.fingerprint.size}
        if any(str(self.cells.get(column, "")) != format_csv_cell(size) for column, size in sizes.items()):
            raise SourceError(f"{self.location}: {entry.id!r:.200} has changed since the report was written")
        return entry


def select_removals(collection: Collection, path: str) -> RemovalSelection:
    """Select the rows whose `decision` is "remove" or, if no row has one, the copies of each best copy.

    Raises:
        SourceError: The table is invalid, a group would lose every entry, or an entry of a group with a
            removal is missing or has changed.
    """
    groups: dict[str, list[_Row]] = defaultdict(list)
    for line_number, cells in read_table(path, required=_REQUIRED_COLUMNS, optional=["decision"]):
        groups[str(cells.get("group"))].append(_Row(f"{path}, line {line_number}", cells))
    has_decisions = any("decision" in row.cells for rows in groups.values() for row in rows)
    selection = RemovalSelection([], [])
    for rows in groups.values():
        (_select_decided_rows if has_decisions else _select_copies)(collection, rows, selection)
    return selection


def _select_decided_rows(collection: Collection, rows: Sequence[_Row], selection: RemovalSelection) -> None:
    decisions = [row.parse_choice("decision", ("keep", "remove", "undecided"), "undecided") for row in rows]
    if "remove" not in decisions:
        return
    if set(decisions) == {"remove"}:
        raise SourceError(f"{rows[0].location}: every entry of this group is marked for removal")
    entries = [row.load_entry(collection) for row in rows]
    selection.entries.extend(
        entry for entry, decision in zip(entries, decisions, strict=True) if decision == "remove"
    )


def _select_copies(collection: Collection, rows: Sequence[_Row], selection: RemovalSelection) -> None:
    best_rows = [row for row in rows if row.parse_choice("best", ("true", "false")) == "true"]
    if len(best_rows) != 1:
        raise SourceError(f"{rows[0].location}: this group has {len(best_rows)} best copies, not 1")
    best = best_rows[0].load_entry(collection)
    for row in rows:
        if row is not best_rows[0] and row.cells.get("verdict") == Verdict.SAME:
            copy = row.load_entry(collection)
            is_redundant = copy.metadata.items() <= best.metadata.items()
            (selection.entries if is_redundant else selection.retained_copies).append(copy)
