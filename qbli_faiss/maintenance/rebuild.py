"""Full compaction, and changes to the settings of a collection."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

from qbli_faiss.concurrency import ProgressCallback
from qbli_faiss.errors import CollectionError, SourceError
from qbli_faiss.maintenance.reextraction import ReextractionOptions, stage_reextraction
from qbli_faiss.maintenance.refresh import refresh_outdated_rows
from qbli_faiss.models.reports import Failure, RebuildReport
from qbli_faiss.models.settings import Settings
from qbli_faiss.schema import (
    build_columns,
    change_methods,
    find_version_mismatches,
    get_extractor_versions,
    load_settings,
    serialize_settings,
    upgrade_extractor_versions,
    validate_methods,
)
from qbli_faiss.sharding.shard_store import SettingsChange, ShardStore
from qbli_faiss.sharding.sharded_store import ShardedStore
from qbli_faiss.storage.catalog import SegmentState
from qbli_faiss.storage.compaction import plan_full_compaction
from qbli_faiss.storage.filesystem import check_free_space
from qbli_faiss.storage.image_rows import find_image_row_ids
from qbli_faiss.storage.local_store import LocalStore, StoreWriter
from qbli_faiss.storage.snapshot import Snapshot

_SCALAR_SETTING_NAMES = ("metric", "wavelet", "levels", "step", "colours")


@dataclass(frozen=True)
class _RebuildPlan:
    setting_changes: dict[str, Any]
    added_methods: tuple[str, ...]
    dropped_methods: tuple[str, ...]
    refresh: bool
    options: ReextractionOptions

    def compute_settings(self, old_settings: Settings) -> Settings:
        added_methods = self.added_methods + (old_settings.missing_methods if self.refresh else ())
        return change_methods(
            replace(old_settings, **self.setting_changes), added_methods, self.dropped_methods
        )

    def stage_change(self, writer: StoreWriter, progress: ProgressCallback | None) -> SettingsChange | None:
        """Read the originals if necessary, and return the commit of the new settings, if any is needed."""
        old_settings = writer.directory.read(load_settings)
        new_settings = self.compute_settings(old_settings)
        methods = new_settings.methods
        with writer.begin_transaction() as transaction:
            transaction.flush_pending_rows()
        state = writer.directory.state
        # A refresh fills in the columns of new methods, so it needs only the others to be valid.
        retained_methods = tuple(name for name in methods if name in old_settings.methods)
        required_settings = replace(new_settings, methods=retained_methods if self.refresh else methods)
        if not old_settings.has_all_features_of(required_settings) or find_version_mismatches(
            state.extractor_versions.items(), get_extractor_versions(new_settings)
        ):
            return stage_reextraction(writer.directory, new_settings, state.segments, self.options, progress)
        return partial(_rewrite_segments, new_settings, progress) if new_settings != old_settings else None

    def refresh_and_compact(self, writer: StoreWriter, progress: ProgressCallback | None) -> RebuildReport:
        """Run the steps that keep the settings, which therefore need no agreement between shards."""
        report = RebuildReport(writer.directory.state.entry_count)
        if self.refresh:
            report = refresh_outdated_rows(writer, self.options, progress)
        _compact_segments(writer, progress)
        return report


@dataclass(frozen=True)
class _GetSettingsRequest:
    def __call__(self, store: LocalStore, progress: ProgressCallback | None) -> Settings:
        return store.read(load_settings)


@dataclass(frozen=True)
class _PrepareShardRequest:
    plan: _RebuildPlan
    rebuild_id: str

    def __call__(self, store: ShardStore) -> list[Failure]:
        record = store.load_prepared_record()
        if record and record.rebuild_id == self.rebuild_id:  # The response to an earlier attempt was lost.
            return [Failure(id, SourceError(error)) for id, error in record.errors_by_dropped_id.items()]
        with store.acquire_writer() as writer:
            change_settings = self.plan.stage_change(writer, None)
            return store.prepare_rebuild(writer, self.rebuild_id, change_settings) if change_settings else []


@dataclass(frozen=True)
class _CompactShardRequest:
    plan: _RebuildPlan

    def __call__(self, store: LocalStore, progress: ProgressCallback | None) -> RebuildReport:
        with store.acquire_writer() as writer:
            with writer.begin_transaction() as transaction:
                transaction.flush_pending_rows()
            return self.plan.refresh_and_compact(writer, progress)


def rebuild_storage(
    storage: LocalStore | ShardedStore,
    setting_changes: Mapping[str, Any],
    added_methods: Iterable[str],
    dropped_methods: Iterable[str],
    options: ReextractionOptions,
    *,
    refresh: bool = False,
) -> RebuildReport:
    """Apply new settings to all shards or none, and merge the segments into as few as possible.

    All features are re-extracted if the stored values do not cover the new settings, or if this release
    cannot read their extractor versions.

    Args:
        storage: The collection.
        setting_changes: New values by `Settings` field name. A value of None leaves the field unchanged.
        added_methods: Methods to enable.
        dropped_methods: Methods to disable.
        options: Access to the originals, and the progress callback.
        refresh: Enable `Settings.missing_methods`, recompute the outdated rows, and skip those whose
            originals cannot be loaded. New columns then start empty, which makes every image row outdated.

    Raises:
        UnreadPicturesError: A full re-extraction cannot load an original, and `options.drop_missing` is
            not set.
    """
    storage.require_writable()
    plan = _RebuildPlan(
        {name: value for name, value in setting_changes.items() if value is not None},
        validate_methods(added_methods),
        validate_methods(dropped_methods),
        refresh,
        options.make_portable(),
    )
    if isinstance(storage, LocalStore):
        with storage.acquire_writer() as writer:
            change_settings = plan.stage_change(writer, options.progress)
            dropped = change_settings(writer) if change_settings else []
            reports = [plan.refresh_and_compact(writer, options.progress)]
    else:
        dropped, reports = _rebuild_shards(storage, plan, options.progress)
    return RebuildReport(
        count=sum(report.count for report in reports),
        dropped=(*dropped, *(failure for report in reports for failure in report.dropped)),
        refreshed=sum(report.refreshed for report in reports),
        skipped=tuple(failure for report in reports for failure in report.skipped),
    )


def _rebuild_shards(
    storage: ShardedStore, plan: _RebuildPlan, progress: ProgressCallback | None
) -> tuple[list[Failure], list[RebuildReport]]:
    """Return the entries that the change of settings dropped, and each shard's report of the later steps."""

    def report_progress(phase_index: int, completed_count: int, _: int | None) -> None:
        if progress:
            progress(phase_index * storage.shard_count + completed_count, 2 * storage.shard_count)

    with storage.lock_collection():
        shard_settings = list(map(plan.compute_settings, storage.map_shards(_GetSettingsRequest())))
        for name in _SCALAR_SETTING_NAMES:
            if len(values := {str(getattr(settings, name)) for settings in shard_settings}) > 1:
                raise CollectionError(
                    f"{storage.path}: its shards have different settings: {name} is "
                    f"{' or '.join(sorted(values))}. Rebuild with an explicit {name} (--{name})."
                )
        dropped = storage.rebuild_atomically(partial(_PrepareShardRequest, plan), partial(report_progress, 0))
        reports = storage.map_shards(_CompactShardRequest(plan), partial(report_progress, 1))
    return list(chain(*dropped)), reports


def _check_space_for_merge(writer: StoreWriter, segments: list[SegmentState]) -> None:
    def estimate_live_bytes(snapshot: Snapshot) -> float:
        return sum(
            snapshot.get_segment_bytes(segment) * segment.live_row_count / segment.row_count
            for segment in segments
        )

    check_free_space(writer.directory.path, writer.directory.read(estimate_live_bytes))


def _rewrite_segments(
    settings: Settings, progress: ProgressCallback | None, writer: StoreWriter
) -> list[Failure]:
    """Rewrite all segments from their stored values with new `settings`, in one transaction.

    A new column is empty, so the rows that have an image become outdated. No entry is dropped.
    """
    _check_space_for_merge(writer, writer.directory.state.segments)
    with writer.begin_transaction() as transaction:
        versions = get_extractor_versions(settings)
        if versions.keys() - transaction.state.extractor_versions.keys():
            upgrade_extractor_versions(transaction)
            transaction.mark_outdated_rows(find_image_row_ids(transaction.get_initial_snapshot()))
        recorded_versions = transaction.state.extractor_versions
        versions = {name: recorded_versions.get(name, version) for name, version in versions.items()}
        transaction.set_columns(serialize_settings(settings), build_columns(settings), versions)
        runs = plan_full_compaction(transaction.state.segments)
        for merged_count, run in enumerate(runs, 1):
            transaction.merge_segments(run)
            if progress:
                progress(merged_count, len(runs))
    return []


def _compact_segments(writer: StoreWriter, progress: ProgressCallback | None) -> None:
    """Merge segments and reclaim deleted rows, in one transaction per run."""
    runs = [
        run
        for run in plan_full_compaction(writer.directory.state.segments)
        if len(run) > 1 or run[0].deleted_row_count
    ]
    for merged_count, run in enumerate(runs, 1):
        _check_space_for_merge(writer, run)
        with writer.begin_transaction() as transaction:
            transaction.merge_segments(run)
        writer.delete_orphan_segments()
        if progress:
            progress(merged_count, len(runs))
