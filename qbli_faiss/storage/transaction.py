"""One atomic commit. New segments are written and synced first; the catalog commit makes them visible."""

import bisect
import shutil
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from qbli_faiss.models.entry import Entry, make_page_id
from qbli_faiss.storage.catalog import ID_PREFIX, POSTING_PREFIX, Catalog, SegmentState
from qbli_faiss.storage.columns.base import Column, Positions
from qbli_faiss.storage.filesystem import sync_path
from qbli_faiss.storage.filtering.inverted_index import PostingBuffer
from qbli_faiss.storage.segment import (
    RowValues,
    Segment,
    deserialize_columns,
    serialize_columns,
    write_segment,
)
from qbli_faiss.storage.segment_files import SegmentFiles
from qbli_faiss.storage.serialization import ExtractorVersions
from qbli_faiss.storage.snapshot import Snapshot, SnapshotCache
from qbli_faiss.storage.staging import CHECKPOINT_MANIFEST_FILE_NAME, CHECKPOINT_SIZES_FILE_NAME

# A segment is about a hundred synced files, which is too expensive for a few rows, so small commits keep
# their rows pending in the catalog. The limits are low because LMDB's file never shrinks.
MAX_PENDING_ROWS_PER_COMMIT = 8
MAX_PENDING_ROWS = 256
REINDEX_BATCH_ROWS = 10_000  # bounds the memory of the posting buffer


class WriteTransaction:
    """The mutations of one commit. `StoreWriter.begin_transaction` creates and commits it.

    Attributes:
        catalog: The catalog, including the uncommitted mutations.
        state: The state to commit. Callers may modify `state.roots`.
    """

    def __init__(self, catalog: Catalog, cache: SnapshotCache) -> None:
        self.catalog = catalog
        self.state = catalog.get_state()
        self._cache = cache
        self._added_rows: dict[int, RowValues] = {}
        self._removed_row_ids: list[int] = []
        self._postings = PostingBuffer()
        self._marked_row_ids: list[Positions] = []  # additions to the outdated rows
        self._unmarked_row_ids: list[int] = []

    def get_initial_snapshot(self) -> Snapshot:
        """Return a snapshot of the latest commit, which is valid until this transaction changes a row."""
        return Snapshot(self.catalog, self._cache)

    def mark_outdated_rows(self, row_ids: Positions) -> None:
        """Mark live rows as outdated. A row keeps the mark until it is removed or re-extracted."""
        self._marked_row_ids.append(row_ids)

    def find_page_entries(self, id: str) -> list[Entry]:
        """Return the entry with `id` and, if it is a first page, the later pages of its original."""
        entry = self.catalog.find_entry(id)
        if entry is None or entry.page > 1:
            return [entry] if entry else []
        page_ids = (make_page_id(id, page) for page in range(2, entry.pages + 1))
        # An entry with `page` 1 is another original, whose id only has the form of a page id.
        return [entry, *(page for page in map(self.catalog.find_entry, page_ids) if page and page.page > 1)]

    def put_entry(self, entry: Entry, values: RowValues) -> int:
        """Insert `entry` as a new row, replacing any entry with the same id, and return its row id."""
        self.remove_entry(entry.id)
        row_id = self.state.next_row_id
        self.state.next_row_id += 1
        self.state.entry_count += 1
        self.catalog.put_entry(row_id, entry)
        self._postings.toggle_row(row_id, entry.metadata)
        self._added_rows[row_id] = values
        return row_id

    def update_entry(self, entry: Entry) -> None:
        """Replace the record of an entry and keep its column values. Ignores an absent id."""
        if (row_id := self.catalog.get_row_id(entry.id)) is not None:
            self._postings.toggle_row(row_id, self.catalog.get_entry(row_id).metadata)
            self._postings.toggle_row(row_id, entry.metadata)
            self.catalog.put_entry(row_id, entry)

    def set_image_size(self, row_id: int, width: int | None, height: int | None) -> None:
        """Record the size that the original of a live row decodes to."""
        entry = self.catalog.get_entry(row_id)
        if (entry.width, entry.height) != (width, height):
            self.catalog.put_entry(row_id, replace(entry, width=width, height=height))

    def declare_fields(self, fields: Iterable[str]) -> None:
        """Register metadata fields, so that filters accept them even if no entry has them."""
        self._postings.fields.update(fields)

    def delete_catalog_entry(self, id: str) -> int | None:
        """Delete an entry from the catalog only. The caller must also drop its row from its segment.

        Returns:
            Its row id, or None if `id` is absent.
        """
        if (row_id := self.catalog.get_row_id(id)) is not None:
            self._postings.toggle_row(row_id, self.catalog.get_entry(row_id).metadata)
            self.catalog.delete_entry(row_id, id)
            self.state.entry_count -= 1
            self._unmarked_row_ids.append(row_id)
        return row_id

    def remove_entry(self, id: str) -> bool:
        """Remove an entry and its row, and return whether it existed."""
        row_id = self.delete_catalog_entry(id)
        if row_id is None:
            return False
        if row_id in self._added_rows:
            del self._added_rows[row_id]
        elif self.state.pending_row_ids and row_id >= self.state.pending_row_ids[0]:
            self.state.pending_row_ids.remove(row_id)
            self.catalog.delete_pending_values(row_id)
        else:
            self._removed_row_ids.append(row_id)
        return True

    def merge_segments(self, segments: Sequence[SegmentState]) -> None:
        """Replace adjacent `segments` with one that contains their live rows, or with none if empty."""
        sources = [
            (self._get_segment(segment), np.flatnonzero(self.catalog.get_live_mask(segment)))
            for segment in segments
            if segment.live_row_count
        ]
        start = self.state.segments.index(segments[0])
        self.state.segments[start : start + len(segments)] = [self._write_segment(sources)] if sources else []
        for segment in segments:
            self.catalog.delete_segment(segment.name)

    def replace_segment(self, segment: SegmentState, checkpoints: Sequence[SegmentFiles]) -> None:
        """Replace `segment` with `checkpoints`, which must contain exactly its live rows, in order."""
        replacements = []
        for files in checkpoints:
            row_ids, directory = Segment.open(files).row_ids, self._allocate_segment_directory()
            directory.parent.mkdir(exist_ok=True)
            files.directory.rename(directory)
            (directory / CHECKPOINT_MANIFEST_FILE_NAME).unlink()
            if files.manifest.pop(CHECKPOINT_SIZES_FILE_NAME, None):
                (directory / CHECKPOINT_SIZES_FILE_NAME).unlink()
            sync_path(directory.parent)
            self.catalog.put_manifest(directory.name, files.manifest)
            replacements.append(SegmentState(directory.name, int(row_ids[0]), len(row_ids)))
            self._unmarked_row_ids += row_ids.tolist()
        index = self.state.segments.index(segment)
        self.state.segments[index : index + 1] = replacements
        self.catalog.delete_segment(segment.name)

    def set_columns(
        self, settings: dict[str, Any], columns: Sequence[Column], extractor_versions: ExtractorVersions
    ) -> None:
        """Change the schema. The same transaction must rewrite every segment that is incompatible with it."""
        self.state.settings, self.state.columns = settings, serialize_columns(columns)
        self.state.extractor_versions = extractor_versions

    def rebuild_catalog_indexes(self) -> None:
        """Recompute the id index and the posting lists from the entry records."""
        self.catalog.delete_prefix(ID_PREFIX)
        self.catalog.delete_prefix(POSTING_PREFIX)
        row_ids = list(self.catalog.iter_row_ids())
        for processed_count, row_id in enumerate(row_ids, 1):
            entry = self.catalog.get_entry(row_id)
            self.catalog.put_entry(row_id, entry)
            self._postings.toggle_row(row_id, entry.metadata)
            if processed_count % REINDEX_BATCH_ROWS == 0:
                self._postings.flush(self.catalog)

    def flush_pending_rows(self) -> None:
        """Write the pending rows and the rows added by this transaction to a new segment."""
        segments = [
            self._cache.load_pending_segment(self.catalog, self.state.pending_row_ids),
            Segment.from_rows(self._added_rows),
        ]
        sources = [(segment, np.arange(len(segment.row_ids))) for segment in segments if len(segment.row_ids)]
        if sources:
            self.state.segments.append(self._write_segment(sources))
        for row_id in self.state.pending_row_ids:
            self.catalog.delete_pending_values(row_id)
        self.state.pending_row_ids, self._added_rows = [], {}

    def prepare_commit(self) -> None:
        """Write the buffered mutations and the state to the LMDB transaction."""
        self._write_deletion_bitmaps()
        self._write_outdated_bitmap()
        self._postings.flush(self.catalog)
        added_count = len(self._added_rows)
        pending_count = added_count + len(self.state.pending_row_ids)
        if added_count > MAX_PENDING_ROWS_PER_COMMIT or pending_count > MAX_PENDING_ROWS:
            self.flush_pending_rows()
        for row_id, values in self._added_rows.items():
            self.state.pending_row_ids.append(row_id)
            for column in self._cache.columns:
                self.catalog.put_pending_value(row_id, column, values.get(column, b""))
        self.catalog.put_state(self.state)

    def _write_deletion_bitmaps(self) -> None:
        first_row_ids = [segment.first_row_id for segment in self.state.segments]
        row_ids_by_segment_index = defaultdict(list)
        for row_id in self._removed_row_ids:
            row_ids_by_segment_index[bisect.bisect_right(first_row_ids, row_id) - 1].append(row_id)
        for segment_index, row_ids in row_ids_by_segment_index.items():
            segment = self.state.segments[segment_index]
            live_mask = self.catalog.get_live_mask(segment)
            live_mask[self._get_segment(segment).row_ids.searchsorted(row_ids)] = False
            self.catalog.put_live_mask(segment, live_mask)

    def _write_outdated_bitmap(self) -> None:
        if self._marked_row_ids or (self._unmarked_row_ids and self.catalog.has_outdated_rows()):
            mask = self.catalog.get_outdated_mask(self.state.next_row_id)
            for row_ids in self._marked_row_ids:
                mask[row_ids] = True
            mask[self._unmarked_row_ids] = False
            self.catalog.put_outdated_mask(mask)

    def _get_segment(self, segment: SegmentState) -> Segment:
        return self._cache.get_segment(self.catalog, segment)

    def _allocate_segment_directory(self) -> Path:
        directory = self._cache.segments_directory / f"{self.state.next_segment_number:06}"
        self.state.next_segment_number += 1
        shutil.rmtree(directory, ignore_errors=True)  # a killed writer may have partially written it
        return directory

    def _write_segment(self, sources: Sequence[tuple[Segment, Positions]]) -> SegmentState:
        directory = self._allocate_segment_directory()
        columns = deserialize_columns(self.state.columns)
        new_column_names = {column.name for column in columns} - self._cache.columns.keys()
        manifest = write_segment(directory, columns, sources, new_column_names)
        self.catalog.put_manifest(directory.name, manifest)
        first_segment, first_positions = sources[0]
        first_row_id = int(first_segment.row_ids[first_positions[0]])
        return SegmentState(directory.name, first_row_id, sum(len(positions) for _, positions in sources))
