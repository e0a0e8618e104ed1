"""A read-only view of one committed state of a local store."""

from collections.abc import Iterator, Mapping, Sequence, Set
from itertools import compress, islice
from pathlib import Path
from typing import Any

import numpy as np

from qbli_faiss.models.entry import Entry
from qbli_faiss.storage.bounded_cache import BoundedCache, Budget
from qbli_faiss.storage.catalog import Catalog, SegmentState, encode_id_key
from qbli_faiss.storage.column_reader import ColumnReader, MaskedSegment
from qbli_faiss.storage.columns.base import Positions
from qbli_faiss.storage.columns.row_mask import RowMask
from qbli_faiss.storage.environment import CATALOG_DIRECTORY_NAME, DATA_FILE_NAME
from qbli_faiss.storage.filtering.expressions import Filter, evaluate_filter
from qbli_faiss.storage.filtering.inverted_index import is_known_field, iter_known_fields
from qbli_faiss.storage.segment import ROW_IDS_FILE_NAME, RowValues, Segment, deserialize_columns
from qbli_faiss.storage.segment_files import SegmentFiles

FILTER_BUDGET = Budget(128 << 20)  # bytes, for all stores of this process
FILTER_OVERHEAD_BYTES = 2048  # of the Python objects of a cached filter, for each segment
EXPORT_BATCH_ROWS = 8192
# Up to this many matching entries, sorting them is faster than scanning the id index for them.
MAX_SORTED_ENTRIES = 4000
ID_SCAN_BATCH_ROWS = 4000


class SnapshotCache:
    """The state, segments and masks that all snapshots of one commit share.

    Args:
        catalog: A transaction at that commit.
        segments_directory: The parent of the segment directories.
        previous_cache: The cache of an earlier commit, whose open segments are reused.
    """

    def __init__(
        self, catalog: Catalog, segments_directory: Path, previous_cache: SnapshotCache | None
    ) -> None:
        self.transaction_id: int = catalog.transaction.id()
        self.segments_directory = segments_directory
        self.state = catalog.get_state()
        self.has_checksums = catalog.has_checksums
        self.columns = {column.name: column for column in deserialize_columns(self.state.columns)}
        live_names = {segment.name for segment in self.state.segments}
        open_segments = dict(previous_cache._segments) if previous_cache else {}
        self._segments: dict[str, Segment] = {
            name: segment for name, segment in open_segments.items() if name in live_names
        }
        self._live_segments: list[MaskedSegment] | None = None
        self._segments_by_filter: BoundedCache[Filter, list[MaskedSegment]] = BoundedCache(FILTER_BUDGET)

    def get_segment_files(
        self, catalog: Catalog, segment: SegmentState, *, verify_full_checksum: bool = False
    ) -> SegmentFiles:
        """Return the files of `segment`, without opening or verifying them."""
        directory, manifest = self.segments_directory / segment.name, catalog.get_manifest(segment.name)
        return SegmentFiles(directory, manifest, verify_full_checksum=verify_full_checksum)

    def get_segment(self, catalog: Catalog, segment: SegmentState) -> Segment:
        """Return a segment, opening it on first access."""
        if segment.name not in self._segments:
            self._segments[segment.name] = Segment.open(self.get_segment_files(catalog, segment))
        return self._segments[segment.name]

    def load_pending_segment(self, catalog: Catalog, row_ids: Sequence[int]) -> Segment:
        """Read pending rows from the catalog into an in-memory segment."""
        return Segment.from_rows(
            {
                row_id: {name: catalog.get_pending_value(row_id, name) for name in self.columns}
                for row_id in row_ids
            }
        )

    def get_live_segments(self, catalog: Catalog) -> list[MaskedSegment]:
        """Return the segments and then the pending rows, with the deleted rows masked out."""
        if self._live_segments is None:
            live_segments = [
                MaskedSegment(self.get_segment(catalog, segment), RowMask(catalog.get_live_mask(segment)))
                for segment in self.state.segments
            ]
            if row_ids := self.state.pending_row_ids:
                pending_segment = self.load_pending_segment(catalog, row_ids)
                live_segments.append(MaskedSegment(pending_segment, RowMask(np.ones(len(row_ids), bool))))
            self._live_segments = live_segments
        return self._live_segments

    def get_filtered_segments(self, catalog: Catalog, row_filter: Filter) -> list[MaskedSegment]:
        """Return the live segments, with the rows that do not match `row_filter` also masked out."""
        if (filtered_segments := self._segments_by_filter.values.get(row_filter)) is None:
            live_segments = self.get_live_segments(catalog)
            row_id_arrays = [segment.row_ids for segment, _ in live_segments]
            all_row_ids = np.concatenate([np.empty(0, np.int64), *row_id_arrays])
            offsets = np.cumsum([len(row_ids) for row_ids in row_id_arrays], dtype=np.intp)
            filter_masks = np.split(evaluate_filter(catalog, row_filter, all_row_ids), offsets)
            filtered_segments = [
                MaskedSegment(segment, RowMask(row_mask.mask & filter_mask))
                for (segment, row_mask), filter_mask in zip(live_segments, filter_masks, strict=False)
            ]
            mask_bytes = sum(row_mask.max_bytes + FILTER_OVERHEAD_BYTES for _, row_mask in filtered_segments)
            self._segments_by_filter.insert_value(
                row_filter, filtered_segments, mask_bytes + len(repr(row_filter))
            )
        return filtered_segments

    def verify_open_segments(self) -> None:
        """Raise `DamageError` if a file that was opened without its full checksum is corrupt."""
        for segment in list(self._segments.values()):
            segment.verify_partly_verified_files()


class Snapshot(ColumnReader):
    """The `SnapshotReader` of a local store. That protocol documents the shapes and the padding."""

    missing_shards: tuple[int, ...] = ()

    def __init__(
        self, catalog: Catalog, cache: SnapshotCache, filtered_segments: list[MaskedSegment] | None = None
    ) -> None:
        self.catalog = catalog
        self.cache = cache
        self.state = cache.state
        self.columns = cache.columns
        self._filtered_segments = filtered_segments

    @property
    def name(self) -> str:
        """The path of the store, for error messages."""
        return self.catalog.name

    @property
    def data_path(self) -> Path:
        """The path of the catalog's data file."""
        return self.cache.segments_directory.parent / CATALOG_DIRECTORY_NAME / DATA_FILE_NAME

    @property
    def settings(self) -> Mapping[str, Any]:
        """The serialized settings."""
        return self.state.settings

    @property
    def extractor_versions(self) -> Set[tuple[str, int]]:
        """Pairs of column name and version."""
        return self.state.extractor_versions.items()

    @property
    def roots(self) -> Sequence[str]:
        """The base directories of relative sources, newest first."""
        return self.state.roots

    @property
    def entry_count(self) -> int:
        """The number of entries, regardless of filters and exclusions."""
        return self.state.entry_count

    @property
    def masked_segments(self) -> list[MaskedSegment]:
        """The segments in row id order, each with the mask of its visible rows."""
        if self._filtered_segments is None:
            return self.cache.get_live_segments(self.catalog)
        return self._filtered_segments

    def apply_filter(self, row_filter: Filter | None) -> Snapshot:
        """Return a view of the matching entries. A filter replaces earlier filters and exclusions."""
        if row_filter is None:
            return self
        return Snapshot(self.catalog, self.cache, self.cache.get_filtered_segments(self.catalog, row_filter))

    def remove_restrictions(self) -> Snapshot:
        """Return the view without filters or exclusions, which is `self` if there are none."""
        return self if self._filtered_segments is None else Snapshot(self.catalog, self.cache)

    def exclude_rows(self, row_ids: Sequence[int]) -> Snapshot:
        """Return a view that omits `row_ids` from searches and listings."""
        if not row_ids:
            return self
        return Snapshot(self.catalog, self.cache, self._mask_rows(row_ids))

    def get_row_id(self, id: str) -> int | None:
        """Return the row id of an entry, or None if `id` is absent."""
        return self.catalog.get_row_id(id)

    def find_entries(self, ids: Sequence[str]) -> list[Entry | None]:
        """Return the entry for each id, or None if it is absent."""
        return list(map(self.catalog.find_entry, ids))

    def get_entries(self, row_ids: Sequence[int]) -> list[Entry]:
        """Return the entry of each live row."""
        return [self.catalog.get_entry(row_id) for row_id in row_ids]

    def list_entries(self, after: str | None, limit: int) -> list[Entry]:
        """Return the entries after the id `after`, in id order: at least `limit`, or all that remain."""
        row_ids = self.catalog.iter_row_ids_by_entry_id(after)
        if self._filtered_segments is not None:
            row_id_arrays = [segment.row_ids[row_mask.mask] for segment, row_mask in self._filtered_segments]
            visible_row_ids = np.concatenate([np.empty(0, np.int64), *row_id_arrays])
            if len(visible_row_ids) <= MAX_SORTED_ENTRIES:
                entries = self.get_entries(visible_row_ids.tolist())
                entries.sort(key=lambda entry: encode_id_key(entry.id))
                after_key = b"" if after is None else encode_id_key(after)
                return [entry for entry in entries if encode_id_key(entry.id) > after_key]
            row_ids = _filter_row_ids(row_ids, visible_row_ids)
        return self.get_entries(tuple(islice(row_ids, limit)))

    def list_fields(self) -> list[str]:
        """Return the metadata fields that were declared or have ever occurred in an entry."""
        return list(iter_known_fields(self.catalog))

    def has_fields(self, fields: Sequence[str]) -> list[bool]:
        """Return whether each metadata field was declared or has ever occurred in an entry."""
        return [is_known_field(self.catalog, field) for field in fields]

    def get_segment_bytes(self, segment: SegmentState) -> int:
        """Return the total size of the files of `segment`."""
        return sum(size for size, *_ in self.catalog.get_manifest(segment.name).values())

    def get_disk_bytes(self) -> int:
        """Return the total size of the catalog and the segments."""
        return self.data_path.stat().st_size + sum(map(self.get_segment_bytes, self.state.segments))

    def iter_row_values(self) -> Iterator[tuple[int, RowValues]]:
        """Yield the id and values of each visible row, after verifying the checksums of its segment."""
        columns = list(self.cache.columns.values())
        for segment, row_mask in self.masked_segments:
            segment.verify_checksums()
            for start in range(0, len(segment.row_ids), EXPORT_BATCH_ROWS):
                stop = min(start + EXPORT_BATCH_ROWS, len(segment.row_ids))
                row_ids, values = (
                    segment.row_ids[start:stop].tolist(),
                    segment.read_rows(columns, start, stop),
                )
                yield from compress(zip(row_ids, values, strict=True), row_mask.mask[start:stop])

    def salvage_values(
        self, segment: SegmentState, column: str, row_ids: Sequence[int]
    ) -> Iterator[tuple[int, bytes]]:
        """Read one column of a segment whose other columns may be corrupt.

        Args:
            segment: The segment to read.
            column: The column name.
            row_ids: Non-empty and ascending.

        Returns:
            Pairs of row id and value.

        Raises:
            DamageError: The row ids or the files of `column` are corrupt.
        """
        files = self.cache.get_segment_files(self.catalog, segment, verify_full_checksum=True)
        reader = Segment(files.map_array(ROW_IDS_FILE_NAME, has_offsets=True), files)
        positions = reader.row_ids.searchsorted(row_ids).tolist()
        values = reader.get_column_data(self.cache.columns[column]).get_values(
            positions[0], positions[-1] + 1
        )
        return zip(row_ids, (values[position - positions[0]] for position in positions), strict=True)


def _filter_row_ids(row_ids: Iterator[int], visible_row_ids: Positions) -> Iterator[int]:
    """Yield the `row_ids` that occur in the sorted array `visible_row_ids`."""
    while len(batch := np.fromiter(islice(row_ids, ID_SCAN_BATCH_ROWS), np.int64)):
        is_visible = visible_row_ids.take(visible_row_ids.searchsorted(batch), mode="clip") == batch
        yield from batch[is_visible].tolist()
