"""Settings and size statistics of a collection."""

from dataclasses import dataclass
from typing import NamedTuple

from qbli_faiss.concurrency import ProgressCallback
from qbli_faiss.models.reports import CollectionInfo
from qbli_faiss.schema import find_outdated_row_ids, load_settings
from qbli_faiss.storage.local_store import LocalStore
from qbli_faiss.storage.protocols import Storage
from qbli_faiss.storage.snapshot import Snapshot


class _StoreStatistics(NamedTuple):
    entry_count: int
    segment_count: int
    pending_row_count: int
    deleted_row_count: int
    outdated_row_count: int
    disk_bytes: int
    format_version: int


@dataclass(frozen=True)
class _StatisticsRequest:
    def __call__(self, store: LocalStore, progress: ProgressCallback | None) -> _StoreStatistics:
        return store.read(_compute_statistics)


def get_collection_info(storage: Storage) -> CollectionInfo:
    """Return the collection's settings, and its statistics summed over all shards."""
    settings, statistics = storage.read(load_settings), storage.map_shards(_StatisticsRequest())
    totals = _StoreStatistics(*map(sum, zip(*statistics, strict=True)))
    return CollectionInfo(
        settings=settings,
        shards=storage.shard_count,
        count=totals.entry_count,
        segments=totals.segment_count,
        pending=totals.pending_row_count,
        deleted=totals.deleted_row_count,
        outdated=totals.outdated_row_count,
        disk_bytes=totals.disk_bytes,
        format_version=max(shard.format_version for shard in statistics),
    )


def _compute_statistics(snapshot: Snapshot) -> _StoreStatistics:
    state = snapshot.state
    return _StoreStatistics(
        entry_count=state.entry_count,
        segment_count=len(state.segments),
        pending_row_count=len(state.pending_row_ids),
        deleted_row_count=sum(segment.deleted_row_count for segment in state.segments),
        outdated_row_count=len(find_outdated_row_ids(snapshot)),
        disk_bytes=snapshot.get_disk_bytes(),
        format_version=state.format_version,
    )
