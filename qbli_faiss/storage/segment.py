"""Segment reader and writer. A segment is a set of named columns over the same rows, on disk or in memory."""

from collections.abc import Callable, Container, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from qbli_faiss.storage.bounded_cache import BoundedCache
from qbli_faiss.storage.columns.base import Column, Positions
from qbli_faiss.storage.columns.binary_descriptor import BinaryDescriptorColumn
from qbli_faiss.storage.columns.blob import BlobColumn
from qbli_faiss.storage.columns.dense_vector import DenseVectorColumn
from qbli_faiss.storage.columns.quantized_vector import QuantizedVectorColumn
from qbli_faiss.storage.filesystem import sync_path
from qbli_faiss.storage.segment_files import MAP_BUDGET, SegmentFiles, SegmentManifest
from qbli_faiss.storage.serialization import COLUMN_KEYS_BY_KIND, deserialize_fields, serialize_fields

ROW_IDS_FILE_NAME = "rows.npy"
MAX_ARRAYS_PER_COLUMN = 4
COLUMN_TYPES_BY_KIND: dict[str, Callable[..., Column]] = {
    "blobs": BlobColumn,
    "codes": QuantizedVectorColumn,
    "points": BinaryDescriptorColumn,
    "vectors": DenseVectorColumn,
}

type RowValues = Mapping[str, bytes]  # the values of one row, by column name


def serialize_columns(columns: Sequence[Column]) -> list[dict[str, Any]]:
    """Return the catalog records of column definitions."""
    return [serialize_fields(column, COLUMN_KEYS_BY_KIND[column.kind]) for column in columns]


def deserialize_columns(records: Sequence[Mapping[str, Any]]) -> list[Column]:
    """Return the column definitions of catalog records."""
    columns = []
    for record in records:
        kind = record["kind"]
        columns.append(COLUMN_TYPES_BY_KIND[kind](**deserialize_fields(record, COLUMN_KEYS_BY_KIND[kind])))
    return columns


class Segment:
    """An immutable set of rows. Each column is opened on first access.

    Attributes:
        row_ids: Shape (row_count,), ascending. A row's position is its index in this array.
    """

    def __init__(self, row_ids: Positions, source: SegmentFiles | Sequence[RowValues]) -> None:
        self.row_ids = row_ids
        # Read-only like a mapped array, so that kernels are compiled for one array type.
        self.row_ids.flags.writeable = False
        self._source = source
        self._column_data: BoundedCache[str, Any] = BoundedCache(MAP_BUDGET)

    @classmethod
    def open(cls, files: SegmentFiles) -> Segment:
        """Open a segment on disk, or raise `DamageError` if a file is missing or has the wrong size."""
        for name in files.manifest:
            files.verify_size(name)
        return cls(files.map_array(ROW_IDS_FILE_NAME, has_offsets=True), files)

    @classmethod
    def from_rows(cls, values_by_row_id: Mapping[int, RowValues]) -> Segment:
        """Create an in-memory segment. The keys must be in ascending order."""
        return cls(np.array(list(values_by_row_id), np.int64), list(values_by_row_id.values()))

    @cached_property
    def first_row_id(self) -> int:
        """The lowest row id, whether live or deleted."""
        return int(self.row_ids[0])

    def get_column_data(self, column: Column) -> Any:
        """Return the data of `column`, whose type depends on `column.kind`."""
        if (data := self._column_data.values.get(column.name)) is not None:
            return data
        map_count = MAX_ARRAYS_PER_COLUMN if isinstance(self._source, SegmentFiles) else 0
        return self._column_data.insert_value(column.name, self.load_column_data(column), map_count)

    def load_column_data(self, column: Column) -> Any:
        """Like `get_column_data` without the cache, so that writing a segment holds one column at a time."""
        if isinstance(self._source, SegmentFiles):
            return column.open(self._source)
        return column.build_in_memory(values.get(column.name, b"") for values in self._source)

    def read_rows(self, columns: Sequence[Column], start: int, stop: int) -> list[RowValues]:
        """Return the values of `columns` for the positions in [start, stop)."""
        names = [column.name for column in columns]
        values_by_column = [self.get_column_data(column).get_values(start, stop) for column in columns]
        return [dict(zip(names, values, strict=True)) for values in zip(*values_by_column, strict=True)]

    def verify_partly_verified_files(self) -> None:
        """Raise `DamageError` if a large file that is in use does not match its full checksum."""
        if isinstance(self._source, SegmentFiles):
            self._source.verify_partly_verified_files()

    def verify_checksums(self) -> None:
        """Raise `DamageError` unless every file matches its full checksum."""
        if isinstance(self._source, SegmentFiles):
            for name in self._source.manifest:
                self._source.verify_file(name)


def write_segment(
    directory: Path,
    columns: Sequence[Column],
    sources: Sequence[tuple[Segment, Positions]],
    new_column_names: Container[str] = (),
) -> SegmentManifest:
    """Write and sync a new segment, and return its manifest.

    Args:
        directory: The directory to create.
        columns: The columns to write.
        sources: Segments in row id order, each with the ascending positions of the rows to copy.
        new_column_names: The columns that `sources` lack. Their values are empty.

    Raises:
        DamageError: A source file is corrupt.
    """
    for segment, _ in sources:
        segment.verify_checksums()  # otherwise corrupt data would get a valid checksum
    directory.mkdir(parents=True)
    files = SegmentFiles(directory, {})
    row_ids = np.concatenate([segment.row_ids[positions] for segment, positions in sources])
    files.write_array(ROW_IDS_FILE_NAME, row_ids)
    for column in columns:
        if column.name in new_column_names:
            column_sources = [(column.build_in_memory([b""] * len(row_ids)), np.arange(len(row_ids)))]
        else:
            column_sources = [(segment.load_column_data(column), positions) for segment, positions in sources]
        column.write(files, column_sources)
        del column_sources  # before the next column is loaded
    sync_path(directory)
    sync_path(directory.parent)
    return files.manifest
