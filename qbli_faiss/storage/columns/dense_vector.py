"""A column of float32 vectors in standard FAISS files: one index for each of a row's vectors."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import faiss
import numpy as np
from numpy.typing import NDArray

from qbli_faiss.storage.bounded_cache import BoundedCache
from qbli_faiss.storage.columns.base import Positions
from qbli_faiss.storage.columns.blob import BlobColumn
from qbli_faiss.storage.columns.row_mask import RowMask
from qbli_faiss.storage.file_headers import has_expected_faiss_header
from qbli_faiss.storage.segment_files import MAP_BUDGET, SegmentFiles

type Vectors = NDArray[np.float32]

# Of the FAISS index types, only Flat, IVFFlat and the graph indexes compute true L1 distances.
FAISS_METRICS = {"l1": faiss.METRIC_L1, "l2": faiss.METRIC_L2}

MIN_IVF_ROWS = 16_384  # below this, a Flat scan takes less time than the rest of a query
TRAINING_VECTORS_PER_LIST = 40
KMEANS_ITERATIONS = 6
BASE_NPROBE = 16  # inverted lists scanned per 10 neighbors when every row is allowed
SCAN_BATCH_ROWS = 1 << 16


@contextmanager
def disable_openmp_threads() -> Iterator[None]:
    """Once OpenMP has started threads, FAISS deadlocks in a forked child."""
    previous_thread_count = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)
    try:
        yield
    finally:
        faiss.omp_set_num_threads(previous_thread_count)


@dataclass(frozen=True)
class DenseVectorColumn:
    """A `Column` whose value is a float32 array of shape `shape`.

    Attributes:
        index_names: The file stem of the FAISS index for each vector of a row.
        dimension: The number of components in a vector.
        metric: A key of `FAISS_METRICS`. Distances for "l2" are squared.
    """

    name: str
    index_names: list[str]
    dimension: int
    metric: str
    kind: str = "vectors"

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of one value: (index count, dimension)."""
        return len(self.index_names), self.dimension

    def build_in_memory(self, values: Iterable[bytes]) -> DenseVectorData:
        """Stack one value per row. Empty values become zeros and are marked absent."""
        blobs = BlobColumn(self.name).build_in_memory(values)
        presence_mask = np.diff(blobs.offsets) > 0
        present_rows = blobs.payload.view(np.float32).reshape(-1, *self.shape)
        if presence_mask.all():
            return DenseVectorData(self, present_rows, None)
        rows = np.zeros((len(presence_mask), *self.shape), np.float32)
        rows[presence_mask] = present_rows
        return DenseVectorData(self, rows, presence_mask)

    def open(self, files: SegmentFiles) -> DenseVectorData:
        """Open the column. Each FAISS index is memory-mapped on first use."""
        file_name = f"{self.name}.present.npy"
        presence_mask = files.map_array(file_name) if file_name in files.manifest else None
        return DenseVectorData(self, files, presence_mask)

    def write(self, files: SegmentFiles, sources: Sequence[tuple[DenseVectorData, Positions]]) -> None:
        """Write Flat indexes, or IVFFlat indexes for at least `MIN_IVF_ROWS` rows."""
        row_count = sum(len(positions) for _, positions in sources)
        is_ivf = row_count >= MIN_IVF_ROWS
        list_ids = np.empty((row_count, len(self.index_names)), np.uint16) if is_ivf else None
        for index_number, index_name in enumerate(self.index_names):
            files.write_file(f"{index_name}.faiss", [self._serialize_index(sources, index_number, list_ids)])
        presence_mask = np.concatenate(
            [
                np.ones(len(positions), bool) if data.presence_mask is None else data.presence_mask[positions]
                for data, positions in sources
            ]
        )
        if not presence_mask.all():
            files.write_array(f"{self.name}.present.npy", presence_mask)
        if list_ids is not None:
            files.write_array(f"{self.name}.lists.npy", list_ids)

    def compute_distances(self, query: Vectors, vectors: Sequence[Vectors]) -> list[float]:
        """Return the distance from `query` to each of `vectors`, all of shape (dimension,)."""
        differences = np.reshape(vectors, (-1, self.dimension)) - query
        return list((np.abs(differences) if self.metric == "l1" else differences**2).sum(1).tolist())

    def build_flat_index(self, vectors: Vectors) -> Any:
        """Return a FAISS Flat index of `vectors`, of shape (n, dimension)."""
        index = faiss.IndexFlat(self.dimension, FAISS_METRICS[self.metric])
        index.add(vectors)
        return index

    def _build_ivf_index(self, vectors: Vectors) -> tuple[Any, NDArray[np.int64]]:
        """Return an IVF index and each vector's inverted list. An L2 quantizer also works well for L1."""
        vector_count = len(vectors)
        list_count = round(vector_count**0.5)
        quantizer = faiss.IndexFlatL2(self.dimension)
        index = faiss.IndexIVFFlat(quantizer, self.dimension, list_count, FAISS_METRICS[self.metric])
        index.cp.niter, index.cp.min_points_per_centroid = KMEANS_ITERATIONS, 1
        sample_size = list_count * TRAINING_VECTORS_PER_LIST
        index.train(vectors[np.random.default_rng(0).choice(vector_count, sample_size, replace=False)])
        list_ids = index.quantizer.assign(vectors, 1).ravel()
        index.add_core(vector_count, faiss.swig_ptr(vectors), None, faiss.swig_ptr(list_ids))
        index.nprobe = BASE_NPROBE
        return index, list_ids

    def _serialize_index(
        self,
        sources: Sequence[tuple[DenseVectorData, Positions]],
        index_number: int,
        list_ids: NDArray[np.uint16] | None,
    ) -> Any:
        """Serialize a Flat index or, given `list_ids`, an IVF index whose assignments it stores there."""
        vectors = np.concatenate([data.read_vectors(index_number)[positions] for data, positions in sources])
        with disable_openmp_threads():
            if list_ids is None:
                index = self.build_flat_index(vectors)
            else:
                index, list_ids[:, index_number] = self._build_ivf_index(vectors)
        del vectors  # the simultaneous copies of the vectors determine a merge's peak memory
        return faiss.serialize_index(index)


class DenseVectorData:
    """The vectors of one segment. `index_number` arguments index the column's `index_names`.

    Attributes:
        presence_mask: Which rows have a value, or None if all do. The other rows are stored as zeros.
    """

    def __init__(
        self,
        column: DenseVectorColumn,
        source: SegmentFiles | Vectors,
        presence_mask: NDArray[np.bool_] | None,
    ) -> None:
        self.presence_mask = presence_mask
        self._column = column
        self._source = source
        self._indexes: BoundedCache[int, Any] = BoundedCache(MAP_BUDGET)

    def read_vectors(self, index_number: int) -> Vectors:
        """Return all vectors of one index in row order, with shape (rows, dimension)."""
        if not isinstance(self._source, SegmentFiles):
            return self._source[:, index_number]
        with disable_openmp_threads():
            index = self._load_index(index_number)
            vectors: Vectors = index.reconstruct_n(0, index.ntotal)
        return vectors

    def get_vector(self, index_number: int, position: int) -> Vectors:
        """Return the vector at `position` in one index, with shape (dimension,)."""
        index, vector = self._get_index(index_number), np.empty(self._column.dimension, np.float32)
        if self._list_ids is None:
            index.reconstruct(position, vector)
        else:
            list_id, lists = int(self._list_ids[position, index_number]), index.invlists
            if list_id >= index.nlist:  # FAISS checks this only with an assertion
                raise IndexError(f"row position {position} has list id {list_id}, but nlist is {index.nlist}")
            list_positions = faiss.rev_swig_ptr(lists.get_ids(list_id), lists.list_size(list_id))
            offset = int(list_positions.searchsorted(position))
            if list_positions[offset] != position:
                raise IndexError(f"inverted list {list_id} lacks row position {position}")
            index.reconstruct_from_offset(list_id, offset, faiss.swig_ptr(vector))
        return vector

    def get_values(self, start: int, stop: int) -> list[bytes]:
        """Return the values at the positions in `range(start, stop)`."""
        rows = np.empty((stop - start, *self._column.shape), np.float32)
        with disable_openmp_threads():
            for index_number in range(rows.shape[1]):
                index = self._get_index(index_number)
                rows[:, index_number] = index.reconstruct_n(start, stop - start)
        return [
            row.tobytes() if self.presence_mask is None or self.presence_mask[position] else b""
            for position, row in enumerate(rows, start)
        ]

    def compute_max_distance(self, index_number: int, query: Vectors, row_mask: RowMask) -> float:
        """Return the largest distance from `query` to an allowed row, or 0 if there is none."""
        index, mask = self._get_index(index_number), row_mask.intersect_mask(self.presence_mask).mask
        max_distance = 0.0
        for start in range(0, len(mask), SCAN_BATCH_ROWS):
            with disable_openmp_threads():
                vectors = index.reconstruct_n(start, min(SCAN_BATCH_ROWS, len(mask) - start))
            distances = self._column.compute_distances(query, vectors[mask[start : start + SCAN_BATCH_ROWS]])
            max_distance = max([max_distance, *distances])
        return max_distance

    def search(
        self, index_number: int, query: Vectors, k: int, row_mask: RowMask, exact: bool
    ) -> tuple[NDArray[np.float32], Positions]:
        """Find the allowed rows nearest to `query`, scanning every inverted list if `exact`.

        Returns:
            Ascending distances and their positions. The length is k, or the allowed row count if smaller.
        """
        row_mask = row_mask.intersect_mask(self.presence_mask)
        index, k = self._get_index(index_number), min(k, row_mask.row_count)
        if not k:
            return np.empty(0, np.float32), np.empty(0, np.int64)
        selector = row_mask.faiss_selector
        with disable_openmp_threads():
            if self._list_ids is None:
                parameters = faiss.SearchParameters(sel=selector)
                distances, positions = index.search(query[None], k, params=parameters)
                return distances[0], positions[0]
            # A selective mask leaves few rows per list, so nprobe grows in inverse proportion.
            scaled_nprobe = BASE_NPROBE * max(1, k // 10) * index.ntotal // row_mask.row_count
            nprobe = index.nlist if exact else scaled_nprobe
            while True:
                parameters = faiss.SearchParametersIVF(sel=selector, nprobe=min(nprobe, index.nlist))
                distances, positions = index.search(query[None], k, params=parameters)
                if positions[0, -1] >= 0 or nprobe >= index.nlist:
                    return distances[0], positions[0]
                nprobe *= 4

    def _load_index(self, index_number: int) -> Any:
        if isinstance(self._source, SegmentFiles):
            column = self._column
            return self._source.load_file(
                f"{column.index_names[index_number]}.faiss",
                partial(
                    has_expected_faiss_header,
                    dimension=column.dimension,
                    metric=FAISS_METRICS[column.metric],
                    nprobe=BASE_NPROBE,
                ),
                # This flag also memory-maps the vectors, and keeps no file descriptor open.
                lambda path: faiss.read_index(path, faiss.IO_FLAG_MMAP_IFC),
            )
        return self._column.build_flat_index(self._source[:, index_number])

    def _get_index(self, index_number: int) -> Any:
        if (index := self._indexes.values.get(index_number)) is None:
            map_count = int(isinstance(self._source, SegmentFiles))
            index = self._indexes.insert_value(index_number, self._load_index(index_number), map_count)
        return index

    @cached_property
    def _list_ids(self) -> NDArray[np.uint16] | None:
        """The inverted list of each row in each IVF index: a quarter the size of the FAISS direct map."""
        file_name = f"{self._column.name}.lists.npy"
        if isinstance(self._source, SegmentFiles) and file_name in self._source.manifest:
            return self._source.map_array(file_name)
        return None
