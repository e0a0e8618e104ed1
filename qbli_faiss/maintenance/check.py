"""Integrity check, and repair from the original images."""

from dataclasses import dataclass

from qbli_faiss.concurrency import ProgressCallback
from qbli_faiss.errors import DamageError
from qbli_faiss.maintenance.reextraction import ReextractionOptions, reextract_segments
from qbli_faiss.models.reports import CheckReport, Failure
from qbli_faiss.schema import load_settings, require_current_extractors
from qbli_faiss.storage.catalog import SegmentState
from qbli_faiss.storage.integrity import IntegrityIssue, check_integrity
from qbli_faiss.storage.local_store import LocalStore
from qbli_faiss.storage.protocols import Storage
from qbli_faiss.storage.snapshot import Snapshot


@dataclass(frozen=True)
class _CheckRequest:
    repair: bool
    options: ReextractionOptions

    def __call__(self, store: LocalStore, progress: ProgressCallback | None) -> CheckReport:
        issues = find_integrity_issues(store, progress)
        problems = tuple(issue.problem for issue in issues)
        # Any commit to a catalog with unrepairable damage could overwrite the evidence of it.
        if not (issues and self.repair and all(issue.is_repairable for issue in issues)):
            return CheckReport(damage=problems)
        dropped = _repair_store(store, issues, self.options, progress)
        remaining_problems = tuple(issue.problem for issue in find_integrity_issues(store, None))
        return CheckReport(
            damage=remaining_problems,
            repaired=tuple(problem for problem in problems if problem not in remaining_problems),
            dropped=tuple(dropped),
        )


def check_storage(storage: Storage, repair: bool, options: ReextractionOptions) -> CheckReport:
    """Check every shard, and if `repair` is set, rebuild corrupt catalog indexes and segments.

    A shard with any other corrupt catalog record is left unchanged.

    Raises:
        UnreadPicturesError: A repair cannot load an original, and `options.drop_missing` is not set.
    """
    if repair:
        storage.require_writable()
    reports = storage.map_shards(_CheckRequest(repair, options.make_portable()), options.progress)
    return CheckReport(
        damage=tuple(problem for report in reports for problem in report.damage),
        repaired=tuple(problem for report in reports for problem in report.repaired),
        dropped=tuple(failure for report in reports for failure in report.dropped),
    )


def find_integrity_issues(store: LocalStore, progress: ProgressCallback | None) -> list[IntegrityIssue]:
    """Verify one store's checksums and cross-references, blocking writers. `progress` counts entries."""

    def check_snapshot(snapshot: Snapshot) -> list[IntegrityIssue]:
        checked_count = 0

        def report_segment(segment: SegmentState) -> None:
            nonlocal checked_count
            checked_count += segment.live_row_count
            if progress:
                progress(checked_count, snapshot.state.entry_count)

        return check_integrity(snapshot, report_segment)

    try:
        with store.block_writers() as store_directory:
            store_directory.environment.verify_pages()  # LMDB can crash on a corrupt page
            return store_directory.read(check_snapshot)
    except DamageError as error:
        return [IntegrityIssue(error.problem, is_repairable=False)]


def _repair_store(
    store: LocalStore,
    issues: list[IntegrityIssue],
    options: ReextractionOptions,
    progress: ProgressCallback | None,
) -> list[Failure]:
    """Repair `issues`, and return the entries that were dropped."""
    segment_names = {issue.segment for issue in issues}
    with store.acquire_writer() as writer:
        if None in segment_names:  # An issue in the catalog.
            with writer.begin_transaction() as transaction:
                transaction.rebuild_catalog_indexes()
        state = writer.directory.state
        corrupt_segments = [segment for segment in state.segments if segment.name in segment_names]
        if not corrupt_segments:
            return []
        # The other segments keep their descriptors, so the new ones must come from the same extractors.
        require_current_extractors(writer.directory.name, state.extractor_versions.items())
        settings = writer.directory.read(load_settings)
        return reextract_segments(writer, settings, corrupt_segments, options, progress)
