"""A snapshot of entries that exist only in memory."""

from collections.abc import Mapping, Sequence, Set
from copy import copy
from typing import Any

import numpy as np

from qbli_faiss.errors import ArgumentError
from qbli_faiss.models.entry import Entry
from qbli_faiss.storage.column_reader import ColumnReader, MaskedSegment
from qbli_faiss.storage.columns.base import Column
from qbli_faiss.storage.columns.row_mask import RowMask
from qbli_faiss.storage.filtering.expressions import Filter
from qbli_faiss.storage.segment import RowValues, Segment


class MemorySnapshot(ColumnReader):
    """A `SnapshotReader` of one in-memory segment. It has no metadata index, so it supports no filters.

    Args:
        rows: At least one entry with its column values, in id order. The index of a row is its row id.
        settings: The serialized settings.
        columns: The columns that `rows` have values for.
        extractor_versions: Pairs of column name and version.
    """

    name = "<memory>"
    roots: Sequence[str] = ()
    missing_shards: tuple[int, ...] = ()

    def __init__(
        self,
        rows: Sequence[tuple[Entry, RowValues]],
        settings: Mapping[str, Any],
        columns: Sequence[Column],
        extractor_versions: Set[tuple[str, int]],
    ) -> None:
        self.settings, self.extractor_versions, self.entry_count = settings, extractor_versions, len(rows)
        self.columns = {column.name: column for column in columns}
        self._entries = [entry for entry, _ in rows]
        segment = Segment.from_rows({row_id: values for row_id, (_, values) in enumerate(rows)})
        self._masked_segment = MaskedSegment(segment, RowMask(np.ones(len(rows), bool)))
        self._unrestricted: MemorySnapshot | None = None

    @property
    def masked_segments(self) -> list[MaskedSegment]:
        """The only segment, with the mask of its visible rows."""
        return [self._masked_segment]

    def get_row_id(self, id: str) -> int | None:
        """Return the row id of an entry, or None if `id` is absent."""
        return next((row_id for row_id, entry in enumerate(self._entries) if entry.id == id), None)

    def find_entries(self, ids: Sequence[str]) -> list[Entry | None]:
        """Return the entry for each id, or None if it is absent."""
        return [None if row_id is None else self._entries[row_id] for row_id in map(self.get_row_id, ids)]

    def get_entries(self, row_ids: Sequence[int]) -> list[Entry]:
        """Return the entry of each row."""
        return [self._entries[row_id] for row_id in row_ids]

    def list_entries(self, after: str | None, limit: int) -> list[Entry]:
        """Return up to `limit` visible entries that follow the id `after`."""
        entries = self.get_entries(np.flatnonzero(self._masked_segment.row_mask.mask).tolist())
        return [entry for entry in entries if entry.id > (after or "")][:limit]

    def has_fields(self, fields: Sequence[str]) -> list[bool]:
        """Return False for each field, since none is indexed."""
        return [False] * len(fields)

    def list_fields(self) -> list[str]:
        """Return no fields, since none is indexed."""
        return []

    def apply_filter(self, row_filter: Filter | None) -> MemorySnapshot:
        """Return `self`, or raise `ArgumentError` if `row_filter` is not None."""
        if row_filter is not None:
            raise ArgumentError("an in-memory snapshot supports neither `where` nor `text`")
        return self

    def remove_restrictions(self) -> MemorySnapshot:
        """Return the view without exclusions, which is `self` if there are none."""
        return self._unrestricted or self

    def exclude_rows(self, row_ids: Sequence[int]) -> MemorySnapshot:
        """Return a view that omits `row_ids` from searches and listings."""
        if not row_ids:
            return self
        view = copy(self)
        view._masked_segment, view._unrestricted = self._mask_rows(row_ids)[0], self.remove_restrictions()
        return view
