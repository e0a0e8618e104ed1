"""Searches and lookups in the columns of a list of segments."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, cast

import numpy as np

from qbli_faiss.storage.columns.base import Column, Positions
from qbli_faiss.storage.columns.binary_descriptor import BinaryDescriptorColumn, Tags
from qbli_faiss.storage.columns.blob import BlobData
from qbli_faiss.storage.columns.dense_vector import DenseVectorColumn, Vectors
from qbli_faiss.storage.columns.quantized_vector import QuantizedVectorColumn
from qbli_faiss.storage.columns.row_mask import RowMask
from qbli_faiss.storage.prefetching import prefetch_range
from qbli_faiss.storage.segment import Segment

# These load numba, which only searches need.
lazy from qbli_faiss.storage.columns.multi_probe import search_binary_segment
lazy from qbli_faiss.storage.columns.quantized_search import search_quantized_segment

_get_first_row_id = attrgetter("segment.first_row_id")


class MaskedSegment(NamedTuple):
    """A segment, and the mask of its rows that are visible to searches."""

    segment: Segment
    row_mask: RowMask


class ColumnReader(ABC):
    """The methods of `SnapshotReader` that need no catalog."""

    columns: Mapping[str, Column]

    @property
    @abstractmethod
    def masked_segments(self) -> list[MaskedSegment]:
        """The segments in row id order, each with the mask of its visible rows."""

    def count_visible_rows(self) -> int:
        """Return the number of entries that the filter and the exclusions leave."""
        return sum(row_mask.row_count for _, row_mask in self.masked_segments)

    def search_vectors(
        self, column: str, index: int, query: Vectors, k: int, *, exact: bool = False
    ) -> list[tuple[float, int]]:
        """Return the distance and row id of the `k` nearest neighbors of `query`, nearest first."""
        neighbors: list[tuple[float, int]] = []
        for data, row_ids, row_mask in self._iter_column_data(column):
            distances, positions = data.search(index, query, k, row_mask, exact)
            neighbors += zip(distances.tolist(), row_ids[positions].tolist(), strict=True)
        return sorted(neighbors)[:k]

    def search_quantized_vectors(
        self, column: str, queries: Vectors, k: int, orientation_penalty: float, *, exact: bool = False
    ) -> tuple[Vectors, Positions]:
        """Return the scores and row ids of the `k` best rows for each query."""
        shape = (len(queries), k)
        top_k = np.full(shape, -np.inf, np.float32), np.full(shape, -1)
        queries = np.ascontiguousarray(queries)
        for data, row_ids, row_mask in self._iter_subset_data(column):
            search_quantized_segment(data, row_ids, row_mask, queries, orientation_penalty, exact, top_k)
        return top_k

    def search_binary_descriptors(
        self, column: str, queries: Vectors, k: int
    ) -> tuple[Vectors, Positions, Tags]:
        """Return the similarities, row ids and tags of the `k` best descriptors for each query."""
        shape = (len(queries), k)
        top_k = np.zeros(shape, np.float32), np.full(shape, -1), np.zeros(shape, np.uint32)
        for data, row_ids, row_mask in self._iter_subset_data(column):
            search_binary_segment(data, row_ids, row_mask.mask, queries, top_k)
        return top_k

    def compute_max_distance(self, column: str, index: int, query: Vectors) -> float:
        """Return the distance from `query` to the farthest visible vector, or 0 if there is none."""
        distances = (
            data.compute_max_distance(index, query, row_mask)
            for data, _, row_mask in self._iter_column_data(column)
        )
        return float(max(distances, default=0))

    def get_vector(self, column: str, index: int, row_id: int) -> Vectors:
        """Return one stored vector of a row."""
        data, position = self._locate_row(column, row_id)
        vector: Vectors = data.get_vector(index, position)
        return vector

    def compute_distances(
        self, column: str, index: int, query: Vectors, row_ids: Sequence[int]
    ) -> list[float]:
        """Return the distance from `query` to the vector of each row."""
        vectors = [self.get_vector(column, index, row_id) for row_id in row_ids]
        return cast(DenseVectorColumn, self.columns[column]).compute_distances(query, vectors)

    def get_value(self, column: str, row_id: int) -> bytes:
        """Return the serialized value of a row, which is empty if the row has none in `column`."""
        data, position = self._locate_row(column, row_id)
        if isinstance(data, BlobData):
            prefetch_range(data.payload, *data.offsets[position : position + 2].tolist())
        value: bytes = data.get_value(position)
        return value

    def _iter_column_data(self, column: str) -> Iterator[tuple[Any, Positions, RowMask]]:
        """Yield the column data, row ids and mask of each segment that has visible rows."""
        for segment, row_mask in self.masked_segments:
            if row_mask.row_count:
                yield segment.get_column_data(self.columns[column]), segment.row_ids, row_mask

    def _iter_subset_data(self, column: str) -> Iterator[tuple[Any, Positions, RowMask]]:
        """Like `_iter_column_data`, but replace a segment that has a narrow mask with its allowed rows."""
        for data, row_ids, row_mask in self._iter_column_data(column):
            if (positions := row_mask.subset_positions) is None:
                yield data, row_ids, row_mask
                continue
            if (subset := row_mask.subsets.values.get(column)) is None:
                definition = cast(BinaryDescriptorColumn | QuantizedVectorColumn, self.columns[column])
                subset = row_mask.subsets.insert_value(column, *definition.build_subset(data, positions))
            subset_row_ids = row_ids[positions]
            subset_row_ids.flags.writeable = False  # like a segment's, so that numba compiles one signature
            yield subset, subset_row_ids, RowMask(row_mask.mask[positions])

    def _locate_row(self, column: str, row_id: int) -> tuple[Any, int]:
        """Return the column data of the segment that contains `row_id`, and the row's position in it."""
        masked_segments = self.masked_segments
        segment = masked_segments[bisect_right(masked_segments, row_id, key=_get_first_row_id) - 1].segment
        return segment.get_column_data(self.columns[column]), int(segment.row_ids.searchsorted(row_id))

    def _mask_rows(self, row_ids: Sequence[int]) -> list[MaskedSegment]:
        """Return `masked_segments` with `row_ids` also masked out."""
        masked_segments = []
        for segment, row_mask in self.masked_segments:
            positions = segment.row_ids.searchsorted(row_ids).clip(max=len(segment.row_ids) - 1)
            mask = np.ones(len(segment.row_ids), bool)
            mask[positions[segment.row_ids[positions] == row_ids]] = False
            masked_segments.append(MaskedSegment(segment, row_mask.intersect_mask(mask)))
        return masked_segments
