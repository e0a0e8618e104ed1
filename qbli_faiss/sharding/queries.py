# ruff: noqa: D102 - the class docstrings describe the `__call__` methods
"""Read-only queries that run on a snapshot of one shard. All row ids here are local to the shard."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from qbli_faiss.errors import CollectionError
from qbli_faiss.models.entry import Entry
from qbli_faiss.sharding.commit_log import GetRebuildStatus, RebuildStatus
from qbli_faiss.sharding.manifest import verify_routing
from qbli_faiss.sharding.shard_store import RebuildPendingError, ShardStore
from qbli_faiss.storage.columns.base import Positions
from qbli_faiss.storage.columns.binary_descriptor import Tags
from qbli_faiss.storage.columns.dense_vector import Vectors
from qbli_faiss.storage.filtering.expressions import Filter
from qbli_faiss.storage.serialization import ExtractorVersions
from qbli_faiss.storage.snapshot import Snapshot

# Verification reads these kinds of column for each candidate, so one round trip fetches them all.
PREFETCHED_COLUMN_KINDS = ("blobs", "codes")

type SnapshotQuery[Result] = Callable[[Snapshot], Result]
type RowQuery[Result] = Callable[[Snapshot, list[int]], list[Result]]  # Returns one result per row id.


class StaleSnapshotError(CollectionError):
    """A shard changed between two queries of one read, so the read must restart."""


class ShardSummary(NamedTuple):
    """The parts of a shard's state that `ShardedSnapshot` exposes as properties.

    `rebuild_id` is set if this is the state of a prepared store.
    """

    entry_count: int
    settings: dict[str, Any]
    extractor_versions: ExtractorVersions
    roots: list[str]
    rebuild_id: str | None


class ShardStatus(NamedTuple):
    """A shard's own state, and that of its prepared store if it has one."""

    rebuild: RebuildStatus
    prepared: ShardSummary | None
    current: ShardSummary


class FetchedRow(NamedTuple):
    """An entry, and some of its values by column name."""

    entry: Entry
    values: dict[str, bytes]


@dataclass(frozen=True)
class ReadRequest[Result]:
    """Run `query` on a shard's latest snapshot, if its settings and extractors match `expected_summary`.

    Without `expected_summary`, a shard that has a prepared store raises `RebuildPendingError`.
    """

    query: SnapshotQuery[Result]
    expected_summary: ShardSummary | None

    def __call__(self, store: ShardStore) -> Result:
        if self.expected_summary:
            return store.get_view(self.expected_summary.rebuild_id).read(self._run_query)
        if store.get_prepared_id():
            raise RebuildPendingError(f"{store.path} has an unfinished rebuild")
        return store.read(self.query)

    def _run_query(self, snapshot: Snapshot) -> Result:
        expected, state = self.expected_summary, snapshot.state
        if expected and (
            expected.settings != state.settings or expected.extractor_versions != state.extractor_versions
        ):
            raise StaleSnapshotError(f"the settings or extractor versions of {snapshot.name} changed")
        return self.query(snapshot)


@dataclass(frozen=True)
class FilteredQuery[Result]:
    """Run `query` on the rows that pass `row_filter` and are not in `excluded_row_ids`."""

    query: SnapshotQuery[Result]
    row_filter: Filter | None
    excluded_row_ids: list[int]

    def __call__(self, snapshot: Snapshot) -> Result:
        return self.query(snapshot.apply_filter(self.row_filter).exclude_rows(self.excluded_row_ids))


@dataclass(frozen=True)
class RoutedQuery[Result]:
    """Run `query`, whose entry ids hash to `shard_index`, if the ids in this shard do too."""

    query: SnapshotQuery[Result]
    shard_index: int
    shard_count: int

    def __call__(self, snapshot: Snapshot) -> Result:
        verify_routing(snapshot, self.shard_index, self.shard_count)
        return self.query(snapshot)


@dataclass(frozen=True)
class RowLookupQuery[Result]:
    """Run `query` on `row_ids`, if all of those rows still exist."""

    query: RowQuery[Result]
    row_ids: list[int]

    def __call__(self, snapshot: Snapshot) -> list[Result]:
        if not all(map(snapshot.catalog.has_row, self.row_ids)):
            raise StaleSnapshotError(f"a candidate entry was removed from {snapshot.name}")
        return self.query(snapshot, self.row_ids)


@dataclass(frozen=True)
class GetShardStatus:
    """A shard request that returns the `ShardStatus`."""

    def __call__(self, store: ShardStore) -> ShardStatus:
        def summarize_view(rebuild_id: str | None) -> ShardSummary:
            state = store.get_view(rebuild_id).read(lambda snapshot: snapshot.state)
            return ShardSummary(
                state.entry_count, state.settings, state.extractor_versions, state.roots, rebuild_id
            )

        # In this order, a concurrent installation cannot hide the new state from both summaries.
        rebuild = GetRebuildStatus()(store)
        prepared = summarize_view(rebuild.prepared_id) if rebuild.prepared_id else None
        return ShardStatus(rebuild, prepared, summarize_view(None))


@dataclass(frozen=True)
class GetRowId:
    """See `Snapshot.get_row_id`."""

    entry_id: str

    def __call__(self, snapshot: Snapshot) -> int | None:
        return snapshot.get_row_id(self.entry_id)


@dataclass(frozen=True)
class FindEntries:
    """See `Snapshot.find_entries`."""

    entry_ids: Sequence[str]

    def __call__(self, snapshot: Snapshot) -> list[Entry | None]:
        return snapshot.find_entries(self.entry_ids)


@dataclass(frozen=True)
class ListEntries:
    """See `Snapshot.list_entries`."""

    after: str | None
    limit: int

    def __call__(self, snapshot: Snapshot) -> list[Entry]:
        return snapshot.list_entries(self.after, self.limit)


@dataclass(frozen=True)
class CountVisibleRows:
    """See `Snapshot.count_visible_rows`."""

    def __call__(self, snapshot: Snapshot) -> int:
        return snapshot.count_visible_rows()


@dataclass(frozen=True)
class HasFields:
    """See `Snapshot.has_fields`."""

    fields: Sequence[str]

    def __call__(self, snapshot: Snapshot) -> list[bool]:
        return snapshot.has_fields(self.fields)


@dataclass(frozen=True)
class ListFields:
    """See `Snapshot.list_fields`."""

    def __call__(self, snapshot: Snapshot) -> list[str]:
        return snapshot.list_fields()


@dataclass(frozen=True)
class SearchVectors:
    """See `Snapshot.search_vectors`."""

    column: str
    index: int
    query: Vectors
    k: int
    exact: bool

    def __call__(self, snapshot: Snapshot) -> list[tuple[float, int]]:
        return snapshot.search_vectors(self.column, self.index, self.query, self.k, exact=self.exact)


@dataclass(frozen=True)
class SearchQuantizedVectors:
    """See `Snapshot.search_quantized_vectors`."""

    column: str
    probes: Vectors
    k: int
    orientation_penalty: float
    exact: bool

    def __call__(self, snapshot: Snapshot) -> tuple[Vectors, Positions]:
        return snapshot.search_quantized_vectors(
            self.column, self.probes, self.k, self.orientation_penalty, exact=self.exact
        )


@dataclass(frozen=True)
class SearchBinaryDescriptors:
    """See `Snapshot.search_binary_descriptors`."""

    column: str
    probes: Vectors
    k: int

    def __call__(self, snapshot: Snapshot) -> tuple[Vectors, Positions, Tags]:
        return snapshot.search_binary_descriptors(self.column, self.probes, self.k)


@dataclass(frozen=True)
class ComputeMaxDistance:
    """See `Snapshot.compute_max_distance`."""

    column: str
    index: int
    query: Vectors

    def __call__(self, snapshot: Snapshot) -> float:
        return snapshot.compute_max_distance(self.column, self.index, self.query)


@dataclass(frozen=True)
class GetVectors:
    """A `RowQuery`. See `Snapshot.get_vector`."""

    column: str
    index: int

    def __call__(self, snapshot: Snapshot, row_ids: list[int]) -> list[Vectors]:
        return [snapshot.get_vector(self.column, self.index, row_id) for row_id in row_ids]


@dataclass(frozen=True)
class ComputeDistances:
    """A `RowQuery`. See `Snapshot.compute_distances`."""

    column: str
    index: int
    query: Vectors

    def __call__(self, snapshot: Snapshot, row_ids: list[int]) -> list[float]:
        return snapshot.compute_distances(self.column, self.index, self.query, row_ids)


@dataclass(frozen=True)
class FetchRows:
    """A `RowQuery` for entries and, unless `column` is None, that column and `PREFETCHED_COLUMN_KINDS`."""

    column: str | None

    def __call__(self, snapshot: Snapshot, row_ids: list[int]) -> list[FetchedRow]:
        column_names = [
            column.name
            for column in snapshot.cache.columns.values()
            if self.column and (column.kind in PREFETCHED_COLUMN_KINDS or column.name == self.column)
        ]
        return [
            FetchedRow(entry, {name: snapshot.get_value(name, row_id) for name in column_names})
            for row_id, entry in zip(row_ids, snapshot.get_entries(row_ids), strict=True)
        ]
