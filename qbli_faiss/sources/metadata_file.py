"""The join of a metadata file's rows to the image files that they describe."""

import marshal
import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from qbli_faiss.errors import SourceError
from qbli_faiss.imaging import get_display_name
from qbli_faiss.models.entry import PathLike
from qbli_faiss.models.paths import make_absolute
from qbli_faiss.sources.base import has_image_suffix
from qbli_faiss.sources.files import iter_directory_prefixes
from qbli_faiss.sources.table_columns import HeaderError, KeyColumns
from qbli_faiss.sources.tabular import read_table

# Paths are strings, because pathlib would dominate the run time on a million rows.
# ruff: noqa: PTH113, PTH118, PTH120, PTH121, PTH208

COLUMN_ADVICE = "Name your columns with path_column and id_column (--path-column, --id-column)."


@dataclass(frozen=True, slots=True)
class MetadataRow:
    """One row: its `path` as written, its `id` if it has one, and the other columns as `metadata`."""

    line_number: int
    path: str
    id: str | None
    metadata: dict[str, Any]


@dataclass(slots=True)
class _PackedRow:
    """A marshaled row, which takes a fraction of the memory of a dict of strings."""

    line_number: int
    path: str
    id_and_metadata: bytes
    matched_path: str | None = None

    def unpack_row(self) -> MetadataRow:
        return MetadataRow(self.line_number, self.path, *marshal.loads(self.id_and_metadata))


class MetadataFile:
    """A table file with a path column and an optional id column.

    A row's path is absolute, or relative to the file's directory, to one of `roots` or to the working
    directory. None of these base directories has priority.

    Raises:
        SourceError: The file is invalid, a row matches two files, or two rows match one file.
    """

    def __init__(self, path: PathLike, *, roots: Sequence[str], columns: KeyColumns | None = None) -> None:
        self.name, self._columns = get_display_name(path), columns or KeyColumns()
        directories = (os.path.dirname(self.name), *roots, os.curdir)
        # Each base ends in a slash, so it is joined by concatenation. The empty base is for absolute paths.
        self._bases = {
            "",
            *(os.path.join(os.path.normpath(make_absolute(directory)), "") for directory in directories),
        }
        self._rows: list[_PackedRow] = []
        self._rows_by_folded_path: dict[str, tuple[_PackedRow, ...]] = {}
        names = self._columns.names
        try:
            for line_number, fields in read_table(
                path, required=names.required, optional=names.optional, is_image_path=self._is_image_path
            ):
                self._add_row(line_number, fields)
        except SourceError as error:
            if isinstance(error.__context__, HeaderError):
                raise SourceError(f"{error}. {COLUMN_ADVICE}") from None
            raise
        self._reject_ambiguous_paths()

    def match_row(self, file_path: str) -> MetadataRow | None:
        """Return the row for the absolute `file_path`, if any, and mark it as matched.

        Raises:
            SourceError: The match is ambiguous. For archive members this is not detected earlier.
        """
        row = self._find_row(file_path)
        if row is None:
            return None
        if row.matched_path is not None and not _is_same_file(row.matched_path, file_path):
            raise self._make_ambiguous_row_error(row, row.matched_path, file_path)
        row.matched_path = file_path
        return row.unpack_row()

    def get_unmatched_rows(self) -> list[MetadataRow]:
        """Return the rows that `match_row` has not returned, in file order."""
        return [row.unpack_row() for row in self._rows if row.matched_path is None]

    def _is_image_path(self, text: str) -> bool:
        path = _normalize_path(text)
        return has_image_suffix(path) or any(os.path.isfile(base + path) for base in self._bases)

    def _add_row(self, line_number: int, fields: dict[str, Any]) -> None:
        path, entry_id = self._columns.pop_keys(fields)
        path = self._validate_key(path, self._columns.path, line_number)
        entry_id = self._validate_key(entry_id, self._columns.id or "id", line_number) or None
        row = _PackedRow(line_number, path, marshal.dumps((entry_id, fields)))
        self._rows.append(row)
        for variant in self._get_path_variants(row):
            key = _fold_path(variant)
            colliding_rows = self._rows_by_folded_path.get(key, ())
            for other_row in colliding_rows:
                if _normalize_path(other_row.path) == _normalize_path(path):
                    raise self._make_duplicate_row_error(other_row, row, path)
            self._rows_by_folded_path[key] = (*colliding_rows, row)

    def _validate_key(self, value: object, column: str, line_number: int) -> str:
        if value is None:
            return ""
        if type(value) not in (str, int):
            raise SourceError(
                f"{self.name}, line {line_number}: {column} must be a string or integer, not {value!r:.40}"
            )
        return str(value)

    def _get_path_variants(self, row: _PackedRow) -> set[str]:
        """Return the paths that identify the row's file when appended to one of the bases."""
        path = _normalize_path(row.path)
        if path.startswith("../"):
            return {os.path.normpath(base + path) for base in self._bases if base}
        return set() if path == os.curdir else {path}

    def _find_row(self, file_path: str) -> _PackedRow | None:
        path = _normalize_path(file_path)
        exact_matches: dict[int, _PackedRow] = {}
        folded_matches: dict[int, _PackedRow] = {}
        for base in filter(self._bases.__contains__, iter_directory_prefixes(path)):
            relative_path = path[len(base) :]
            for row in self._rows_by_folded_path.get(_fold_path(relative_path), ()):
                variants = self._get_path_variants(row)
                if relative_path in variants:
                    exact_matches[row.line_number] = row
                # A row for "a.jpg" does not match "A.jpg" if both files exist.
                elif all(
                    _is_same_file(base + variant, file_path)
                    for variant in variants
                    if os.path.isfile(base + variant)
                ):
                    folded_matches[row.line_number] = row
        rows = list((exact_matches or folded_matches).values())
        if len(rows) > 1:
            raise self._make_duplicate_row_error(rows[0], rows[1], file_path)
        return rows[0] if rows else None

    def _reject_ambiguous_paths(self) -> None:
        """Fail before ingestion starts; `match_row` detects an ambiguity only at the second file."""
        # Listing each base once avoids a stat call for every pair of base and row.
        bases_by_child_name: defaultdict[str, tuple[str, ...]] = defaultdict(tuple, {"": ("",)})
        for base in sorted(self._bases):
            with suppress(OSError):
                for name in os.listdir(base):
                    bases_by_child_name[name] += (base,)
        for row in self._rows:
            candidate_paths = (
                base + variant
                for variant in self._get_path_variants(row)
                for base in bases_by_child_name.get(variant.partition("/")[0], ())
            )
            file_paths = list(filter(os.path.isfile, candidate_paths))
            for file_path in file_paths:
                if not _is_same_file(file_paths[0], file_path):
                    raise self._make_ambiguous_row_error(row, file_paths[0], file_path)
                self._find_row(file_path)  # Raises if another row refers to this file by another path.

    def _make_ambiguous_row_error(self, row: _PackedRow, first_path: str, second_path: str) -> SourceError:
        return SourceError(
            f"{self.name}, line {row.line_number}: {row.path!r} matches both "
            f"{first_path} and {second_path}; "
            "use a longer path, in its exact letter case"
        )

    def _make_duplicate_row_error(
        self, row: _PackedRow, other_row: _PackedRow, file_path: str
    ) -> SourceError:
        first_line, second_line = sorted((row.line_number, other_row.line_number))
        return SourceError(
            f"{self.name}, lines {first_line} and {second_line}: both describe {file_path}; remove one"
        )


def _normalize_path(path: str) -> str:
    return os.path.normpath(path.strip().replace("\\", "/"))


def _fold_path(path: str) -> str:
    return unicodedata.normalize("NFD", path).casefold()


def _is_same_file(first_path: str, second_path: str) -> bool:
    try:
        return first_path == second_path or os.path.samefile(first_path, second_path)
    except OSError:  # An archive member has no inode.
        return False
