"""A column of 128-dimensional int8 vectors, any number per row, searched by inner product up to a symmetry.

A vector has four groups of 32 components. A probe (a query vector) has two arrangements. In each, the groups'
partial inner products a, b, c, d combine as +-(a + s b + t c + s t d) for all signs s and t. A vector's score
is the maximum over these 16 variants, at the cost of two inner products.

Large segments are prefiltered by Hamming distance on the sign bits. In the largest, those are sorted into the
lists of an IVF index. The vectors are close to white noise, so a search scans many lists.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import faiss
import numpy as np
from numpy.typing import NDArray

from qbli_faiss.storage.columns.base import Positions
from qbli_faiss.storage.columns.blob import BlobColumn, BlobData
from qbli_faiss.storage.columns.dense_vector import (
    KMEANS_ITERATIONS,
    TRAINING_VECTORS_PER_LIST,
    disable_openmp_threads,
)
from qbli_faiss.storage.segment_files import SegmentFiles
from qbli_faiss.storage.serialization import (
    CODE_INDEX_FILE_KEYS,
    CODE_LIST_FILE_KEYS,
    deserialize_fields,
    serialize_fields,
)

GROUP_COUNT, GROUP_DIMENSION = 4, 32
VECTOR_DIMENSION = GROUP_COUNT * GROUP_DIMENSION
SIGN_BLOCK_VECTORS = 64  # their sign bits are interleaved bytewise, one vector per SIMD byte lane
PACKING_BATCH_VECTORS = 1 << 16
MIN_IVF_VECTORS = 1 << 16  # below this, a search would scan most lists anyway

# Vectors of shape (block, component, lane), and the row position of each lane, or -1 for padding.
type VectorBlocks = tuple[NDArray[np.int8], NDArray[np.int32]]


class SignIndex(NamedTuple):
    """The input of the Hamming prefilter.

    Attributes:
        sign_bits: Shape (block, sign byte, 16); each word packs that byte of four vectors. A bit is set
            where the component is negative.
        row_positions: Shape (vector,). The position of each vector's row in the segment.
    """

    sign_bits: NDArray[np.uint32]
    row_positions: NDArray[np.int32]


class InvertedFile(NamedTuple):
    """The lists into which a `SignIndex` is sorted.

    Attributes:
        centroids: Shape (list, VECTOR_DIMENSION), of equal length.
        list_offsets: Shape (list + 1,). The start of each list in the sign index.
        record_indexes: Shape (vector,). The record of each vector of the sign index.
    """

    centroids: NDArray[np.int8]
    list_offsets: NDArray[np.int64]
    record_indexes: NDArray[np.int32]


@dataclass(frozen=True)
class QuantizedVectorData(BlobData):
    """The quantized vectors of one segment.

    Attributes:
        records: Shape (vector, record_bytes), a view of the payload.
        inverted_file: None if `index` has the order of `records`.
        block_cache: Empty until the first search stores the transposed centroids here, or else all vectors.
    """

    records: NDArray[np.int8]
    index: SignIndex
    inverted_file: InvertedFile | None = None
    block_cache: list[VectorBlocks] = field(default_factory=list)


@dataclass(frozen=True)
class QuantizedVectorColumn:
    """A `Column` whose value is a sequence of records of `record_bytes`, each starting with a vector."""

    name: str
    record_bytes: int
    kind: str = "codes"

    def build_in_memory(self, values: Iterable[bytes]) -> QuantizedVectorData:
        """Concatenate one value per row and build the sign index."""
        blobs = BlobColumn(self.name).build_in_memory(values)
        index = self._build_sign_index(blobs, None)
        return QuantizedVectorData(blobs.offsets, blobs.payload, self._view_records(blobs), index)

    def build_subset(self, data: BlobData, positions: Positions) -> tuple[QuantizedVectorData, int]:
        """Return searchable data of the rows at `positions`, and its size in bytes."""
        subset = self.build_in_memory(list(map(data.get_value, positions.tolist())))
        return subset, 3 * subset.payload.nbytes  # with the sign index and the block cache

    def open(self, files: SegmentFiles) -> QuantizedVectorData:
        """Memory-map the records and the sign index."""
        blobs = BlobColumn(self.name).open(files)
        arrays = {
            key: files.map_array(f"{self.name}.{key}.npy", has_offsets=attribute == "row_positions")
            for key, attribute in CODE_INDEX_FILE_KEYS.items()
        }
        index = SignIndex(**deserialize_fields(arrays, CODE_INDEX_FILE_KEYS))
        inverted_file = None
        if f"{self.name}.centroids.npy" in files.manifest:
            arrays = {
                key: files.map_array(f"{self.name}.{key}.npy", has_offsets=True)
                for key in CODE_LIST_FILE_KEYS
            }
            inverted_file = InvertedFile(**deserialize_fields(arrays, CODE_LIST_FILE_KEYS))
        records = self._view_records(blobs)
        return QuantizedVectorData(blobs.offsets, blobs.payload, records, index, inverted_file)

    def write(self, files: SegmentFiles, sources: Sequence[tuple[QuantizedVectorData, Positions]]) -> None:
        """Write the records, then the sign index built from the written file."""
        BlobColumn(self.name).write(files, sources)
        records = self._view_records(blobs := BlobColumn(self.name).open(files))
        inverted_file = _build_inverted_file(records) if len(records) >= MIN_IVF_VECTORS else None
        arrays = serialize_fields(self._build_sign_index(blobs, inverted_file), CODE_INDEX_FILE_KEYS)
        if inverted_file:
            arrays |= serialize_fields(inverted_file, CODE_LIST_FILE_KEYS)
        for key, array in arrays.items():
            files.write_array(f"{self.name}.{key}.npy", array)

    def _view_records(self, blobs: BlobData) -> NDArray[np.int8]:
        return blobs.payload.view(np.int8).reshape(-1, self.record_bytes)

    def _build_sign_index(self, blobs: BlobData, inverted_file: InvertedFile | None) -> SignIndex:
        records, record_counts = self._view_records(blobs), np.diff(blobs.offsets) // self.record_bytes
        padded_count = len(records) + -len(records) % SIGN_BLOCK_VECTORS
        sign_bytes = np.zeros((padded_count, VECTOR_DIMENSION // 8), np.uint8)
        for start in range(0, len(records), PACKING_BATCH_VECTORS):
            is_negative = records[start : start + PACKING_BATCH_VECTORS, :VECTOR_DIMENSION] < 0
            sign_bytes[start : start + len(is_negative)] = np.packbits(is_negative, 1, bitorder="little")
        row_positions = np.repeat(np.arange(len(record_counts), dtype=np.int32), record_counts)
        if inverted_file:
            sign_bytes[: len(records)] = sign_bytes[inverted_file.record_indexes]
            row_positions = row_positions[inverted_file.record_indexes]
        blocks = sign_bytes.reshape(-1, SIGN_BLOCK_VECTORS, VECTOR_DIMENSION // 8).transpose(0, 2, 1)
        index = SignIndex(blocks.copy().view(np.uint32), row_positions)
        for array in index:
            array.flags.writeable = False  # like memory-mapped arrays, so that numba compiles one signature
        return index


def _build_inverted_file(records: NDArray[np.int8]) -> InvertedFile:
    """Cluster the vectors by spherical k-means, into as many lists as each has vectors."""
    vectors, list_count = records[:, :VECTOR_DIMENSION], round(len(records) ** 0.5)
    sample = np.random.default_rng(0).choice(len(vectors), list_count * TRAINING_VECTORS_PER_LIST, False)
    kmeans = faiss.Kmeans(VECTOR_DIMENSION, list_count, niter=KMEANS_ITERATIONS, spherical=True)
    with disable_openmp_threads():
        kmeans.train(vectors[np.sort(sample)].astype(np.float32))
        list_ids = np.concatenate(
            [
                kmeans.assign(vectors[start : start + PACKING_BATCH_VECTORS].astype(np.float32))[1]
                for start in range(0, len(vectors), PACKING_BATCH_VECTORS)
            ]
        )
    return InvertedFile(
        np.rint(127 * kmeans.centroids).astype(np.int8),
        np.r_[0, np.bincount(list_ids, minlength=list_count).cumsum()],
        np.argsort(list_ids, kind="stable").astype(np.int32),
    )
