"""Scatter-gather reads: searches go to every shard, and row lookups to the shards that own the rows.

Local row `r` of shard `s` has the global row id `r * shard_count + s`. A shard runs each query on its latest
state. That is safe because a row id always refers to the same image; if the row was deleted in the meantime,
the read restarts.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from qbli_faiss.errors import CollectionError, ShardError
from qbli_faiss.models.entry import Entry
from qbli_faiss.sharding import queries
from qbli_faiss.sharding.commit_log import LEADER_SHARD_INDEX
from qbli_faiss.sharding.manifest import compute_shard_index
from qbli_faiss.sharding.operations import ShardRequest
from qbli_faiss.sharding.queries import FetchedRow, RowQuery, ShardSummary, SnapshotQuery, StaleSnapshotError
from qbli_faiss.sharding.shard_store import RebuildPendingError
from qbli_faiss.storage.catalog import encode_id_key
from qbli_faiss.storage.columns.base import Positions
from qbli_faiss.storage.columns.binary_descriptor import Tags
from qbli_faiss.storage.columns.dense_vector import Vectors
from qbli_faiss.storage.filtering.expressions import Filter

# Best rows of the latest search to fetch along with a requested row. They cost less than another round trip.
PREFETCH_ROW_COUNT = 24


class RequestRunner(Protocol):
    """Delivers requests to the shards of one collection."""

    def __call__[Result](self, requests: Mapping[int, ShardRequest[Result]]) -> dict[int, Result | Exception]:
        """Return each request's result or exception by shard index."""


@dataclass
class ReadContext:
    """State that all `ShardedSnapshot` views share during one attempt of a read.

    Attributes:
        name: Collection path, for error messages.
        shard_count: Number of shards, reachable or not.
        run_requests: Delivers requests to the shards.
        allow_partial: Skip unreachable shards, provided that one shard remains.
        missing_shards: Indices of the shards that were skipped.
        row_cache: Fetched rows by global row id.
        prefetch_row_ids: Global row ids from the latest search, best first.
    """

    name: str
    shard_count: int
    run_requests: RequestRunner
    allow_partial: bool
    missing_shards: set[int] = field(default_factory=set)
    row_cache: dict[int, FetchedRow] = field(default_factory=dict)
    prefetch_row_ids: list[int] = field(default_factory=list)
    _summaries_by_shard: dict[int, ShardSummary] = field(default_factory=dict)

    def get_summaries(self) -> list[ShardSummary]:
        """Return the reachable shards' summaries, which the first call fetches."""
        return list(self._get_summaries_by_shard().values())

    def run_queries[Result](self, queries_by_shard: Mapping[int, SnapshotQuery[Result]]) -> dict[int, Result]:
        """Return each query's result by shard index, except for `missing_shards`.

        Raises:
            ShardError: A shard is unreachable and cannot be skipped.
            StaleSnapshotError: A shard's settings changed since `get_summaries`, or a row was deleted.
        """
        if not self._summaries_by_shard:  # A lookup by id needs no other shard, except during a rebuild.
            with suppress(RebuildPendingError):
                return self._run_on_reachable_shards(
                    {index: queries.ReadRequest(query, None) for index, query in queries_by_shard.items()}
                )
        summaries = self._get_summaries_by_shard()
        return self._run_on_reachable_shards(
            {
                shard_index: queries.ReadRequest(query, summaries[shard_index])
                for shard_index, query in queries_by_shard.items()
                if shard_index in summaries
            }
        )

    def _get_summaries_by_shard(self) -> dict[int, ShardSummary]:
        previous_settings = None
        while not self._summaries_by_shard:
            requests = dict.fromkeys(range(self.shard_count), queries.GetShardStatus())
            summaries = _select_summaries(self._run_on_reachable_shards(requests))
            settings = [summary.settings for summary in summaries.values()]
            # The shards answer at different times, so a difference is real only if it is seen twice.
            if _are_equal(settings) or settings == previous_settings:
                self._summaries_by_shard = summaries
            previous_settings = settings
        return self._summaries_by_shard

    def _run_on_reachable_shards[Result](
        self, requests: Mapping[int, ShardRequest[Result]]
    ) -> dict[int, Result]:
        requests = {index: request for index, request in requests.items() if index not in self.missing_shards}
        results: dict[int, Result] = {}
        for shard_index, result in self.run_requests(requests).items():
            can_skip_shard = self.allow_partial and len(self.missing_shards) + 1 < self.shard_count
            if isinstance(result, ShardError) and can_skip_shard:
                self.missing_shards.add(shard_index)
            elif isinstance(result, Exception):
                raise result
            else:
                results[shard_index] = result
        return results


def _are_equal(settings: Sequence[Mapping[str, Any]]) -> bool:
    return all(other == settings[0] for other in settings)


def _select_summaries(statuses: Mapping[int, queries.ShardStatus]) -> dict[int, ShardSummary]:
    """Use the prepared stores of a committed rebuild, so that all shards appear to change at once."""
    if leader := statuses.get(LEADER_SHARD_INDEX):
        committed_ids = {leader.rebuild.committed_id}
    elif _are_equal([status.current.settings for status in statuses.values()]):
        committed_ids = set()
    else:  # The log is unreachable, but a shard has installed the rebuild.
        committed_ids = {status.rebuild.prepared_id for status in statuses.values()}
    return {
        index: prepared if prepared and prepared.rebuild_id in committed_ids else current
        for index, (_, prepared, current) in statuses.items()
    }


@dataclass(frozen=True)
class ShardedSnapshot:
    """A `SnapshotReader` over all shards. Its row ids are global."""

    _context: ReadContext
    _row_filter: Filter | None = None
    _excluded_row_ids: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        """The collection's path."""
        return self._context.name

    @property
    def entry_count(self) -> int:
        """The number of entries in the reachable shards."""
        return sum(summary.entry_count for summary in self._context.get_summaries())

    @cached_property
    def settings(self) -> Mapping[str, Any]:
        """The shards' common settings. A method that only some shards have is omitted."""
        shard_settings = [summary.settings for summary in self._context.get_summaries()]
        common_methods = {
            "methods": [
                method
                for method in shard_settings[0]["methods"]
                if all(method in settings["methods"] for settings in shard_settings)
            ],
            "dropped_methods": sorted(
                {method for settings in shard_settings for method in settings.get("dropped_methods", ())}
            ),
        }
        common_settings = shard_settings[0] | common_methods
        if any(settings | common_methods != common_settings for settings in shard_settings):
            raise CollectionError(
                f"{self.name}: its shards have different settings. "
                "Run the rebuild that changed them again, with the same options."
            )
        return common_settings

    @property
    def extractor_versions(self) -> Set[tuple[str, int]]:
        """The union of the shards' pairs of column name and extractor version."""
        summaries = self._context.get_summaries()
        return {pair for summary in summaries for pair in summary.extractor_versions.items()}

    @property
    def roots(self) -> Sequence[str]:
        """The shards' source root directories, without duplicates."""
        summaries = self._context.get_summaries()
        return list(dict.fromkeys(root for summary in summaries for root in summary.roots))

    @property
    def missing_shards(self) -> tuple[int, ...]:
        """The indices of the unreachable shards that a partial read has skipped so far."""
        return tuple(sorted(self._context.missing_shards))

    def get_row_id(self, entry_id: str) -> int | None:
        """Return an entry's row id, or None if the entry does not exist or its shard was skipped."""
        shard_index = compute_shard_index(entry_id, self._context.shard_count)
        row_id = self._run_routed_queries({shard_index: queries.GetRowId(entry_id)}).get(shard_index)
        return None if row_id is None else int(self._to_global_ids(row_id, shard_index))

    def find_entries(self, entry_ids: Sequence[str]) -> list[Entry | None]:
        """Return the entry for each id, or None if it does not exist or its shard was skipped."""
        partitions = defaultdict(list)
        for entry_id in entry_ids:
            partitions[compute_shard_index(entry_id, self._context.shard_count)].append(entry_id)
        results = self._run_routed_queries(
            {shard_index: queries.FindEntries(partition) for shard_index, partition in partitions.items()}
        )
        entries_by_id = {entry.id: entry for entry in chain(*results.values()) if entry}
        return [entries_by_id.get(entry_id) for entry_id in entry_ids]

    def get_entries(self, row_ids: Sequence[int]) -> list[Entry]:
        """Return the entry of each row, fetching only the rows that are not cached."""
        cache = self._context.row_cache
        uncached_row_ids = (row_id for row_id in row_ids if row_id not in cache)
        cache |= self._query_rows(queries.FetchRows(column=None), uncached_row_ids)
        return [cache[row_id].entry for row_id in row_ids]

    def list_entries(self, after: str | None, limit: int) -> list[Entry]:
        """Return the next entries in id order: about `limit` of them, and none only at the end."""
        shard_limit = limit // self._context.shard_count + 1
        batches = self._broadcast_query(queries.ListEntries(after, shard_limit)).values()
        entries = sorted(chain(*batches), key=lambda entry: encode_id_key(entry.id))
        # A shard that filled its batch can have more entries, so the merge is complete only up to its last.
        last_key = min(
            (encode_id_key(batch[-1].id) for batch in batches if len(batch) >= shard_limit), default=None
        )
        return [entry for entry in entries if last_key is None or encode_id_key(entry.id) <= last_key]

    def count_visible_rows(self) -> int:
        """Sum the shards' results of `Snapshot.count_visible_rows`."""
        return sum(self._broadcast_query(queries.CountVisibleRows()).values())

    def has_fields(self, fields: Sequence[str]) -> list[bool]:
        """Return whether any shard has each field. A skipped shard is assumed to have all of them."""
        results_by_field = zip(*self._broadcast_query(queries.HasFields(fields)).values(), strict=True)
        return [any(results) or bool(self._context.missing_shards) for results in results_by_field]

    def list_fields(self) -> list[str]:
        """Return the sorted union of the shards' metadata fields."""
        return sorted(set(chain(*self._broadcast_query(queries.ListFields()).values())))

    def apply_filter(self, row_filter: Filter | None) -> Self:
        """Return a view whose searches and listings include only the rows that pass `row_filter`."""
        return self if row_filter is None else replace(self, _row_filter=row_filter)

    def remove_restrictions(self) -> Self:
        """Return the view without filters or exclusions, which is `self` if there are none."""
        is_restricted = self._row_filter is not None or self._excluded_row_ids
        return replace(self, _row_filter=None, _excluded_row_ids=()) if is_restricted else self

    def exclude_rows(self, row_ids: Sequence[int]) -> Self:
        """Return a view whose searches and listings omit `row_ids`."""
        return replace(self, _excluded_row_ids=(*self._excluded_row_ids, *row_ids))

    def search_vectors(
        self, column: str, index: int, query: Vectors, k: int, *, exact: bool = False
    ) -> list[tuple[float, int]]:
        """Merge the shards' results of `Snapshot.search_vectors`."""
        results = self._broadcast_query(queries.SearchVectors(column, index, query, k, exact))
        neighbors = sorted(
            (distance, self._to_global_ids(row_id, shard_index))
            for shard_index, shard_neighbors in results.items()
            for distance, row_id in shard_neighbors
        )[:k]
        self._context.prefetch_row_ids = [row_id for _, row_id in neighbors]
        return neighbors

    def search_quantized_vectors(
        self, column: str, probes: Vectors, k: int, orientation_penalty: float, *, exact: bool = False
    ) -> tuple[Vectors, Positions]:
        """Merge the shards' results of `Snapshot.search_quantized_vectors`."""
        query = queries.SearchQuantizedVectors(column, probes, k, orientation_penalty, exact)
        scores, row_ids = self._merge_top_k(self._broadcast_query(query), k)
        # Prefetch in order of the margin over each probe's k-th score.
        margins = np.where(row_ids >= 0, scores, 0) - np.where(row_ids[:, -1:] >= 0, scores[:, -1:], 0)
        self._context.prefetch_row_ids = row_ids.flat[np.argsort(-margins, axis=None)].tolist()
        return scores, row_ids

    def search_binary_descriptors(
        self, column: str, probes: Vectors, k: int
    ) -> tuple[Vectors, Positions, Tags]:
        """Merge the shards' results of `Snapshot.search_binary_descriptors`."""
        query = queries.SearchBinaryDescriptors(column, probes, k)
        similarities, row_ids, tags = self._merge_top_k(self._broadcast_query(query), k)
        self._context.prefetch_row_ids = []
        return similarities, row_ids, tags

    def compute_max_distance(self, column: str, index: int, query: Vectors) -> float:
        """Return the largest of the shards' results of `Snapshot.compute_max_distance`."""
        return float(max(self._broadcast_query(queries.ComputeMaxDistance(column, index, query)).values()))

    def get_vector(self, column: str, index: int, row_id: int) -> Vectors:
        """Fetch a row's vector in one index of a dense vector column."""
        return self._query_rows(queries.GetVectors(column, index), [row_id])[row_id]

    def compute_distances(
        self, column: str, index: int, query: Vectors, row_ids: Sequence[int]
    ) -> list[float]:
        """Compute the distance from `query` to each row's vector, on the shard that owns the row."""
        distances = self._query_rows(queries.ComputeDistances(column, index, query), row_ids)
        return [distances[row_id] for row_id in row_ids]

    def get_value(self, column: str, row_id: int) -> bytes:
        """Return a row's value in `column`. A cache miss also prefetches the latest search's best rows."""
        cache = self._context.row_cache

        def is_uncached(row_id: int) -> bool:
            return row_id >= 0 and (row_id not in cache or column not in cache[row_id].values)

        if is_uncached(row_id):
            prefetch_row_ids = islice(filter(is_uncached, self._context.prefetch_row_ids), PREFETCH_ROW_COUNT)
            cache |= self._query_rows(queries.FetchRows(column), [row_id, *prefetch_row_ids])
        return cache[row_id].values[column]

    def _to_global_ids(self, local_row_ids: Any, shard_index: int) -> Any:
        """Convert one row id, or an array of them."""
        return local_row_ids * self._context.shard_count + shard_index

    def _partition_row_ids(self, row_ids: Iterable[int]) -> defaultdict[int, list[int]]:
        """Convert global row ids to distinct local row ids by shard index."""
        partitions = defaultdict(list)
        for row_id in dict.fromkeys(row_ids):
            local_row_id, shard_index = divmod(row_id, self._context.shard_count)
            partitions[shard_index].append(local_row_id)
        return partitions

    def _run_routed_queries[Result](
        self, queries_by_shard: Mapping[int, SnapshotQuery[Result]]
    ) -> dict[int, Result]:
        """Run queries whose shards were chosen by hashing entry ids."""
        shard_count = self._context.shard_count
        return self._context.run_queries(
            {
                index: queries.RoutedQuery(query, index, shard_count)
                for index, query in queries_by_shard.items()
            }
        )

    def _broadcast_query[Result](self, query: SnapshotQuery[Result]) -> dict[int, Result]:
        """Run `query` on every shard, with this view's filter and exclusions."""
        excluded_row_ids = self._partition_row_ids(self._excluded_row_ids)
        return self._context.run_queries(
            {
                shard_index: queries.FilteredQuery(query, self._row_filter, excluded_row_ids[shard_index])
                for shard_index in range(self._context.shard_count)
            }
        )

    def _query_rows[Result](self, query: RowQuery[Result], row_ids: Iterable[int]) -> dict[int, Result]:
        """Run `query` on the shards that own `row_ids`, and return its results by global row id."""
        partitions = self._partition_row_ids(row_ids)
        results = self._context.run_queries(
            {index: queries.RowLookupQuery(query, partition) for index, partition in partitions.items()}
        )
        if lost_shards := partitions.keys() - results.keys():
            raise StaleSnapshotError(f"shard {min(lost_shards)} of {self.name} became unreachable")
        return {
            self._to_global_ids(row_id, shard_index): result
            for shard_index, partition in partitions.items()
            for row_id, result in zip(partition, results[shard_index], strict=True)
        }

    def _merge_top_k(self, results: Mapping[int, tuple[NDArray[Any], ...]], k: int) -> list[NDArray[Any]]:
        """Merge the shards' (scores, row ids, ...) arrays of shape (probe_count, k); padding stays -1."""
        global_results = (
            (scores, np.where(row_ids < 0, -1, self._to_global_ids(row_ids, shard_index)), *other_arrays)
            for shard_index, (scores, row_ids, *other_arrays) in results.items()
        )
        arrays = [np.hstack(shard_arrays) for shard_arrays in zip(*global_results, strict=True)]
        order = np.argsort(-arrays[0], axis=1, kind="stable")[:, :k]
        return [np.take_along_axis(array, order, 1) for array in arrays]
