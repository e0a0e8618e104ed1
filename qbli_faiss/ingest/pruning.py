"""Removal of entries that are absent from the listed sources, with a guard against unmounted volumes."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain

from qbli_faiss.concurrency import ProgressCallback
from qbli_faiss.errors import PruneRefusedError
from qbli_faiss.ingest.pipeline import IngestPipeline
from qbli_faiss.models.entry import Entry
from qbli_faiss.models.paths import is_absolute, join_source
from qbli_faiss.models.reports import AddReport, Failure
from qbli_faiss.sources.files import may_exist
from qbli_faiss.storage.local_store import LocalStore
from qbli_faiss.storage.protocols import Storage, iter_entries

# An unmounted volume lists as an empty directory, so removing more of a scope's entries requires `force`.
MAX_PRUNE_FRACTION = 1 / 10
COLLECTION_SCOPE = "the collection"  # Every other scope is the absolute path of a source.

# The next row id of each store before the listing starts, by directory name. An entry at or above it
# was written during ingestion, possibly by another process, so the listing may not include it.
type Watermarks = dict[str, int]


@dataclass(frozen=True)
class GetWatermarkRequest:
    """Reads one item of `Watermarks`."""

    def __call__(self, store: LocalStore, _progress: ProgressCallback | None) -> tuple[str, int]:
        """Return the directory name and next row id of `store`."""
        return store.path.name, store.read(lambda snapshot: snapshot.state.next_row_id)


@dataclass(frozen=True)
class SelectPrunableRequest:
    """Selects the entries that were written before the listing started."""

    watermarks: Watermarks

    def __call__(self, store: LocalStore, ids: list[str]) -> list[str]:
        """Return the `ids` whose row id is below the watermark of `store`."""
        watermark = self.watermarks[store.path.name]
        return store.read(
            lambda snapshot: [
                id for id in ids if (row_id := snapshot.get_row_id(id)) is not None and row_id < watermark
            ]
        )


@dataclass(frozen=True)
class PruneEntriesRequest:
    """Removes the entries that `SelectPrunableRequest` selects."""

    watermarks: Watermarks

    def __call__(self, store: LocalStore, ids: list[str]) -> list[str]:
        """Return the ids that were removed."""
        # Selected again inside the transaction, where no other writer can intervene.
        with store.begin_transaction() as transaction:
            return [
                id
                for id in SelectPrunableRequest(self.watermarks)(store, ids)
                if transaction.remove_entry(id)
            ]


def add_and_prune(
    storage: Storage,
    pipeline: IngestPipeline,
    run_pipeline: Callable[[], AddReport],
    *,
    whole_collection: bool,
    force: bool,
) -> AddReport:
    """Run an ingestion, then remove the entries that its listing did not include.

    Args:
        storage: The collection's storage.
        pipeline: A pipeline that has not run yet.
        run_pipeline: Runs `pipeline`.
        whole_collection: Consider every entry, instead of only those under the listed sources.
        force: Ignore `MAX_PRUNE_FRACTION`.

    Raises:
        PruneRefusedError: A scope would lose more than `MAX_PRUNE_FRACTION` of its entries. The additions
            are committed and nothing is removed. A dry run reports this as a failure instead.
    """
    roots = storage.read(lambda snapshot: snapshot.roots)
    watermarks = dict(storage.map_shards(GetWatermarkRequest()))
    pipeline.id_resolver.is_pruning = True
    report = run_pipeline()
    records = pipeline.records
    retained_ids = {failure.name for failure in report.failures} | pipeline.seen_ids
    retained_ids |= pipeline.id_resolver.retained_ids
    other_roots = [root for root in roots if root != records.root]
    entry_counts: Counter[str] = Counter()
    scopes_by_absent_id: dict[str, list[str]] = {}
    for entry in iter_entries(storage):
        paths = (
            list(_iter_path_and_parents(join_source(records.root or "", entry.source)))
            if entry.source
            else []
        )
        scopes = [path for path in paths if path in records.listed_sources]
        if whole_collection:
            scopes.append(COLLECTION_SCOPE)
        entry_counts.update(scopes)
        is_absent = entry.original_id not in retained_ids and records.skipped_paths.isdisjoint(paths)
        if scopes and is_absent and (whole_collection or not _is_under_any_root(entry, other_roots)):
            scopes_by_absent_id[entry.id] = scopes

    ids = list(scopes_by_absent_id)
    if not pipeline.dry_run:  # A dry run may be read-only, and removes nothing.
        ids = sorted(chain(*storage.map_partitions(SelectPrunableRequest(watermarks), ids)))
    absent_counts = Counter(scope for id in ids for scope in scopes_by_absent_id[id])
    for scope, absent_count in absent_counts.items():
        if absent_count > MAX_PRUNE_FRACTION * entry_counts[scope] and not force:
            error = PruneRefusedError(
                f"{scope}: pruning would remove {absent_count:,} of its {entry_counts[scope]:,} entries, "
                f"over the limit of {MAX_PRUNE_FRACTION:.0%}, so none were removed. "
                "If the listing is correct, use force.",
                report,
            )
            if not pipeline.dry_run:
                raise error
            report = replace(report, failures=(*report.failures, Failure(scope, error)))
            break
    if ids and not pipeline.dry_run:
        ids = sorted(chain(*storage.map_partitions(PruneEntriesRequest(watermarks), ids)))
    return replace(report, removed=tuple(ids))


def _iter_path_and_parents(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition("/")[0]


def _is_under_any_root(entry: Entry, roots: Iterable[str]) -> bool:
    """An entry does not record which root its relative source belongs to, so each root is probed."""
    if entry.source is None or is_absolute(entry.source):
        return False
    return any(may_exist(root + entry.source) for root in roots)
