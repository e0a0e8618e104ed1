"""The interfaces that ingestion and search use, implemented by both a local and a sharded store."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from qbli_faiss.concurrency import ProgressCallback
from qbli_faiss.models.entry import Entry
from qbli_faiss.storage.columns.base import Positions
from qbli_faiss.storage.columns.binary_descriptor import Tags
from qbli_faiss.storage.columns.dense_vector import Vectors
from qbli_faiss.storage.filtering.expressions import Filter

if TYPE_CHECKING:
    from qbli_faiss.storage.local_store import ItemsRequest, StoreRequest

LIST_BATCH_ENTRIES = 1000


class SnapshotReader(Protocol):
    """A read-only view of a store, valid only during the `Storage.read` call that provides it.

    `column` is a column name. `index` selects one of the vectors that a dense vector column has for each row.
    """

    @property
    def name(self) -> str:
        """The path of the store, for error messages."""

    @property
    def entry_count(self) -> int:
        """The number of entries, regardless of filters and exclusions."""

    @property
    def settings(self) -> Mapping[str, Any]:
        """The serialized settings."""

    @property
    def extractor_versions(self) -> Set[tuple[str, int]]:
        """Pairs of column name and version. During a rebuild, shards can have several for one column."""

    @property
    def roots(self) -> Sequence[str]:
        """The base directories of relative sources, newest first."""

    @property
    def missing_shards(self) -> tuple[int, ...]:
        """The indexes of the unreachable shards that a partial read has skipped."""

    def get_row_id(self, id: str) -> int | None:
        """Return the row id of an entry, or None if `id` is absent."""

    def find_entries(self, ids: Sequence[str]) -> list[Entry | None]:
        """Return the entry for each id, or None if it is absent."""

    def get_entries(self, row_ids: Sequence[int]) -> list[Entry]:
        """Return the entry of each live row."""

    def list_entries(self, after: str | None, limit: int) -> list[Entry]:
        """Return about `limit` entries that follow the id `after`, in id order; none only at the end."""

    def count_visible_rows(self) -> int:
        """Return the number of entries that the filter and the exclusions leave."""

    def has_fields(self, fields: Sequence[str]) -> list[bool]:
        """Return whether each metadata field was declared or has ever occurred in an entry."""

    def list_fields(self) -> list[str]:
        """Return the metadata fields that were declared or have ever occurred in an entry."""

    def apply_filter(self, row_filter: Filter | None) -> SnapshotReader:
        """Return a view that searches and lists only the matching entries. Call before `exclude_rows`."""

    def remove_restrictions(self) -> SnapshotReader:
        """Return the view without filters or exclusions, which is `self` if there are none."""

    def exclude_rows(self, row_ids: Sequence[int]) -> SnapshotReader:
        """Return a view that omits `row_ids` from searches and listings."""

    def search_vectors(
        self, column: str, index: int, query: Vectors, k: int, *, exact: bool = False
    ) -> list[tuple[float, int]]:
        """Return the distance and row id of the `k` nearest neighbors of `query`, nearest first."""

    def search_quantized_vectors(
        self, column: str, queries: Vectors, k: int, orientation_penalty: float, *, exact: bool = False
    ) -> tuple[Vectors, Positions]:
        """Search a quantized vector column.

        Args:
            column: The column name.
            queries: Shape (query_count, dimension).
            k: The number of results per query.
            orientation_penalty: Subtracted from the score of every orientation except the original one.
            exact: Score every row, without the Hamming prefilter.

        Returns:
            Scores and row ids, best first, each of shape (query_count, k). Padding has row id -1.
        """

    def search_binary_descriptors(
        self, column: str, queries: Vectors, k: int
    ) -> tuple[Vectors, Positions, Tags]:
        """Search a binary descriptor column.

        Returns:
            Similarities, row ids and tags, each of shape (len(queries), k). Padding has row id -1.
        """

    def compute_max_distance(self, column: str, index: int, query: Vectors) -> float:
        """Return the distance from `query` to the farthest vector, or 0 if there is none."""

    def get_vector(self, column: str, index: int, row_id: int) -> Vectors:
        """Return one stored vector of a row."""

    def compute_distances(
        self, column: str, index: int, query: Vectors, row_ids: Sequence[int]
    ) -> list[float]:
        """Return the distance from `query` to the vector of each row."""

    def get_value(self, column: str, row_id: int) -> bytes:
        """Return the serialized value of a row, which is empty if the row has none in `column`."""


class Storage(Protocol):
    """One local store, or several shards behind one path."""

    path: Path

    @property
    def shard_count(self) -> int:
        """The number of local stores."""

    def close(self) -> None:
        """Release the files and connections."""

    def require_writable(self) -> None:
        """Raise `CollectionError` if the store was opened read-only."""

    def read[Result](
        self,
        reader: Callable[[SnapshotReader], Result],
        *,
        partial: bool = False,
        wait_for_shards: bool = False,
    ) -> Result:
        """Call `reader` with a snapshot, and return its result.

        Args:
            reader: Called again if its snapshot becomes stale. It must be short, because it blocks
                writers, and it must not write.
            partial: Skip unreachable shards instead of raising `ShardError`.
            wait_for_shards: Use the timeouts of a write, which wait for a slow or restarting worker.
        """

    def map_shards[Result](
        self, request: StoreRequest[Result], progress: ProgressCallback | None = None
    ) -> list[Result]:
        """Run `request` on every shard, in the process that owns the shard."""

    def map_partitions[Item, Result](
        self, request: ItemsRequest[Item, Result], items: Sequence[Item], get_id: Callable[[Item], str] = str
    ) -> list[Result]:
        """Partition `items` by shard, and run the write `request` on each shard that receives any.

        Args:
            request: Must be idempotent, because it can be retried.
            items: The items to partition.
            get_id: Returns the entry id of an item, which determines its shard.
        """


def iter_entries(
    storage: Storage, after: str | None = None, row_filter: Filter | None = None
) -> Iterator[Entry]:
    """Yield the entries in id order. Each batch has its own snapshot, so a slow consumer blocks no writer."""

    def read_batch(snapshot: SnapshotReader) -> list[Entry]:
        return snapshot.apply_filter(row_filter).list_entries(after, LIST_BATCH_ENTRIES)

    while entries := storage.read(read_batch):
        yield from entries
        after = entries[-1].id
