"""The ingestion loop: list the inputs, skip unchanged ones, extract features on workers, and commit."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from typing import Unpack

from qbli_faiss.concurrency import ProgressCallback, map_network_tasks, map_ordered
from qbli_faiss.errors import ArgumentError, QbliError
from qbli_faiss.ingest.batch_writer import BatchWriter, Outcome, OutcomeCallback
from qbli_faiss.ingest.change_detection import has_new_metadata, has_new_source, is_image_unchanged
from qbli_faiss.ingest.id_resolution import IdResolver
from qbli_faiss.ingest.inputs import (
    IngestRecord,
    Inputs,
    RecordIterable,
    SourceArguments,
    buffer_archive_member,
    make_duplicate_id_error,
)
from qbli_faiss.ingest.moved_files import MoveDetector
from qbli_faiss.ingest.page_ids import require_original_id
from qbli_faiss.ingest.report_builder import ReportBuilder
from qbli_faiss.ingest.source_index import SourceIndex
from qbli_faiss.ingest.worker import ExtractionJob, ExtractionResult, ExtractionTask, download_job
from qbli_faiss.models.entry import Entry, Fingerprint, Item
from qbli_faiss.models.reports import AddInterrupted, AddReport, Failure
from qbli_faiss.schema import load_settings, require_current_extractors
from qbli_faiss.storage.protocols import Storage

# Small files are grouped into one task, because each submission costs a GIL handoff.
MAX_TASK_JOBS = 16
TARGET_TASK_BYTES = 1 << 20
# Multiplies both limits on a cluster, where a submission costs milliseconds.
CLUSTER_TASK_SCALE = 16
# An input of unknown size may be large or slow to fetch, so such inputs start at one per task.
# The number per task grows by one after each interval of this many inputs.
UNKNOWN_SIZE_RAMP_INTERVAL = 256


class AddArguments(SourceArguments, total=False):
    """Keyword arguments that `add_many` and `sync` share.

    Attributes:
        replace: Allow an id to repeat, or to move to another source. An unchanged image is still skipped.
        dry_run: Report what would be done, without reading any image or writing.
        progress: Receives the number of inputs processed, and their total once they have been counted.
        on_outcome: Receives the id of each input that succeeded, once that is durable, and "added",
            "updated" or "unchanged".
    """

    replace: bool
    dry_run: bool
    progress: ProgressCallback | None
    on_outcome: OutcomeCallback | None


class IngestPipeline:
    """The state of one `add_many` call. `AddArguments` describes the options.

    Attributes:
        records: The input listing.
        seen_ids: Ids of the records processed so far.
        id_resolver: Matches files to the entries that they have under other ids.
        dry_run: Whether writes are skipped.
    """

    def __init__(
        self,
        storage: Storage,
        inputs: Inputs | Item,
        *,
        replace: bool = False,
        dry_run: bool = False,
        progress: ProgressCallback | None = None,
        on_outcome: OutcomeCallback | None = None,
        **source_options: Unpack[SourceArguments],
    ) -> None:
        self.records = RecordIterable(inputs, **source_options)
        self.seen_ids: set[str] = set()
        # The cost of adding one `Item` must not grow with the collection.
        source_index = None if isinstance(inputs, Item) else SourceIndex(storage)
        self.id_resolver = IdResolver(storage, self.records.root, self.seen_ids, source_index)
        self._move_detector = source_index and MoveDetector(
            storage, source_index, self.id_resolver.roots, self.seen_ids
        )
        self._report = ReportBuilder(inputs, progress)
        self._on_outcome = on_outcome
        self.dry_run = dry_run
        self._storage = storage
        self._settings = storage.read(load_settings)
        self._replace = replace
        self._unverified_ids: set[str] = set()  # Their source may change only if the content is the same.
        self._writer = BatchWriter(
            storage,
            self._settings,
            self.records.root,
            self._record_outcome,
            self._report.record_failure,
            dry_run=dry_run,
        )
        self._submitted_jobs: deque[list[ExtractionJob]] = deque()

    def run(self, worker_count: int, executor: Executor | None = None) -> AddReport:
        """Ingest every input. An input that fails is listed in the report and does not stop the others.

        If the caller's iterable raises, the preceding inputs are committed and the exception propagates.

        Args:
            worker_count: Number of tasks to run concurrently.
            executor: A cluster's executor, or None to use local threads.

        Raises:
            AddInterrupted: On Ctrl-C, after the completed work is committed.
        """
        if not self.dry_run:
            self._storage.require_writable()
            # Each commit checks again. This check fails before any image is read.
            versions = self._storage.read(lambda snapshot: snapshot.extractor_versions)
            require_current_extractors(str(self._storage.path), versions)
        try:
            with self._report:
                tasks = self._iter_tasks(is_cluster=executor is not None)
                for results in map_ordered(ExtractionTask.run_jobs, tasks, worker_count, executor):
                    for job, result in zip(self._submitted_jobs.popleft(), results, strict=True):
                        self._handle_result(job, result)
                    self._record_progress()
                self._writer.commit_batch()
        except KeyboardInterrupt:
            self._writer.commit_batch()
            raise AddInterrupted(self._report.build_report(finished=False)) from None
        return self._report.build_report()

    def _iter_jobs(self, task_scale: int) -> Iterator[ExtractionJob]:
        def get_size(record: IngestRecord) -> float | None:
            # An archive member ends its batch, because it must be read before the next one is listed.
            return math.inf if record.is_archive_member else _get_input_bytes(record)

        batches = _batch_by_size(self._report.filter_records(self.records), get_size, task_scale)
        for record, stored_entry in self.id_resolver.resolve_records(batches):
            if job := self._plan_job(record, stored_entry):
                yield job
            else:
                self._record_progress()

    def _iter_tasks(self, *, is_cluster: bool) -> Iterator[ExtractionTask]:
        all_jobs = self._iter_jobs(task_scale := CLUSTER_TASK_SCALE if is_cluster else 1)
        if not is_cluster:  # There, each worker downloads its own inputs.
            all_jobs = self._download_jobs(all_jobs)
        for jobs in _batch_by_size(all_jobs, lambda job: _get_input_bytes(job.record), task_scale):
            self._submitted_jobs.append(jobs)
            yield ExtractionTask(self._settings, jobs)

    def _download_jobs(self, jobs: Iterable[ExtractionJob]) -> Iterator[ExtractionJob]:
        """Download ahead of the extraction threads, so that they do not wait for the network."""
        for result in map_network_tasks(
            download_job, jobs, lambda job: job.record.is_remote, lambda job: job.record.fingerprint.size or 0
        ):
            if isinstance(result, Failure):
                self._report.record_failure(result)
            else:
                yield result

    def _record_outcome(self, id: str, outcome: Outcome) -> None:
        self._report.record_outcome(outcome)
        if self._on_outcome:
            self._on_outcome(id, outcome)

    def _plan_job(self, record: IngestRecord, stored_entry: Entry | None) -> ExtractionJob | None:
        """Return the job for `record`, or None if it was handled without reading the image."""
        is_duplicate = record.id in self.seen_ids
        self.seen_ids.add(record.id)
        if is_duplicate:
            stored_entry = None  # A pending write may replace it.
        try:
            if is_duplicate and not self._replace:
                raise make_duplicate_id_error(record)
            if stored_entry and stored_entry.page > 1:
                if self.dry_run:
                    require_original_id(stored_entry)
                stored_entry = None  # The commit refuses the id, unless a pending write removes the page.
            if stored_entry:
                self._check_source(record, stored_entry)
            if stored_entry and is_image_unchanged(record, stored_entry, replace=self._replace):
                self._update_entry_fields(record, stored_entry, stored_entry.fingerprint)
                return None
            if self.dry_run:
                self._record_outcome(record.id, _get_outcome(record, stored_entry))
                return None
            return ExtractionJob(buffer_archive_member(record), stored_entry)
        except QbliError as error:
            self._report.record_failure(Failure(record.id, error))
            return None

    def _check_source(self, record: IngestRecord, stored_entry: Entry) -> None:
        """Raise `ArgumentError` if `record` would move the id to another file without `replace`."""
        if stored_entry.source in (None, record.source) or self.id_resolver.is_entry_of(stored_entry, record):
            return
        if record.source and not self._replace:
            if not (self._move_detector and self._move_detector.may_have_moved(stored_entry, record)):
                raise _make_source_error(record, stored_entry)
            self._unverified_ids.add(record.id)
        self.id_resolver.reassigned_ids.add(record.id)

    def _handle_result(self, job: ExtractionJob, result: ExtractionResult | Failure) -> None:
        if isinstance(result, Failure):
            self._report.record_failure(result)
            return
        record, stored_entry = job
        fingerprint = record.fingerprint._replace(digest=result.digest)
        if stored_entry and not result.pages:
            self._update_entry_fields(record, stored_entry, fingerprint)
        elif stored_entry and record.id in self._unverified_ids:
            self._report.record_failure(Failure(record.id, _make_source_error(record, stored_entry)))
        else:
            if self._move_detector and (entry := self._move_detector.claim_entry(job, result.digest)):
                record, stored_entry = self.id_resolver.move_entry(record, entry)
                self.seen_ids.add(record.id)
            self._writer.add_write(record, fingerprint, result.pages, _get_outcome(record, stored_entry))

    def _update_entry_fields(
        self, record: IngestRecord, stored_entry: Entry, fingerprint: Fingerprint
    ) -> None:
        """Write the metadata, source and fingerprint of an unchanged image, if any of them differs."""
        is_updated = has_new_metadata(record, stored_entry) or has_new_source(record, stored_entry)
        is_updated |= bool(record.inherited_entries)
        if is_updated or fingerprint != stored_entry.fingerprint:
            self._writer.add_write(record, fingerprint, [], "updated" if is_updated else "unchanged")
        else:
            self._record_outcome(record.id, "unchanged")

    def _record_progress(self) -> None:
        """Commit the batch if it is due, and call the progress callback."""
        self._writer.commit_if_due()
        self._report.report_progress(self._writer.pending_count)


def _make_source_error(record: IngestRecord, stored_entry: Entry) -> ArgumentError:
    return ArgumentError(
        f"{record.name}: id {record.id!r} already has the source {stored_entry.source}; "
        "use replace to overwrite it"
    )


def _get_outcome(record: IngestRecord, stored_entry: Entry | None) -> Outcome:
    return "updated" if stored_entry or record.inherited_entries else "added"


def _get_input_bytes(record: IngestRecord) -> int | None:
    """Return the bytes that `record` contributes to a task, or None if its size is unknown."""
    if isinstance(record.image, bytes):
        return len(record.image)
    if callable(record.image) or isinstance(record.image, str | os.PathLike):
        return record.fingerprint.size or None  # A pipe or device reports size 0.
    # A decoded image stays in memory until its task has run, so it counts as a full task.
    return TARGET_TASK_BYTES


def _batch_by_size[T](
    items: Iterable[T], get_size: Callable[[T], float | None], task_scale: int
) -> Iterator[list[T]]:
    """Group `items` up to `task_scale` times the task limits. A size of None is unknown."""
    batch, batch_bytes = [], 0.0
    for index, item in enumerate(items):
        batch.append(item)
        size = get_size(item)
        batch_bytes += TARGET_TASK_BYTES / (1 + index // UNKNOWN_SIZE_RAMP_INTERVAL) if size is None else size
        if len(batch) >= task_scale * MAX_TASK_JOBS or batch_bytes >= task_scale * TARGET_TASK_BYTES:
            yield batch
            batch, batch_bytes = [], 0.0
    if batch:
        yield batch
