"""The counts, failures and progress of one `add_many` call, of a collection or of a client."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Self

from qbli_faiss.concurrency import ProgressCallback
from qbli_faiss.ingest.input_counter import InputCounter
from qbli_faiss.ingest.inputs import IngestRecord, ListedRecord
from qbli_faiss.models.reports import AddReport, Failure
from qbli_faiss.sources.base import NotAnImageError, SkippedFile


class ReportBuilder:
    """A context manager around the ingestion of `inputs`.

    It counts them in the background for `progress`. On exit, it raises any exception from their iteration,
    which is deferred so that the preceding records are committed.
    """

    def __init__(self, inputs: object, progress: ProgressCallback | None) -> None:
        self._input_counter = InputCounter(inputs if progress else None)
        self._progress = progress
        self._outcome_counts: Counter[str] = Counter()
        self._skipped_file_count = 0
        self._failures: list[Failure] = []
        self._listing_error: Exception | None = None

    def __enter__(self) -> Self:
        self._input_counter.start_counting()
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        self._input_counter.stop_counting()
        if self._listing_error and not exception_type:
            raise self._listing_error

    def filter_records(self, listed_records: Iterable[ListedRecord]) -> Iterator[IngestRecord]:
        """Yield the valid records, and count the others."""
        try:
            for record in listed_records:
                if isinstance(record, SkippedFile):
                    self._skipped_file_count += 1
                elif isinstance(record, Failure):
                    self.record_failure(record)
                else:
                    yield record
        except Exception as error:
            self._listing_error = error

    def record_outcome(self, outcome: str) -> None:
        """Count an input as "added", "updated" or "unchanged"."""
        self._outcome_counts[outcome] += 1

    def record_failure(self, failure: Failure) -> None:
        """List an input as failed, or count it as skipped if its download was not an image."""
        if isinstance(failure.error, NotAnImageError):
            self._skipped_file_count += 1
        else:
            self._failures.append(failure)

    def report_progress(self, pending_count: int = 0) -> None:
        """Call `progress`. `pending_count` inputs are processed, but have no outcome yet."""
        if self._progress:
            completed_count = self._outcome_counts.total() + len(self._failures) + pending_count
            self._progress(completed_count, self._input_counter.get_total(completed_count))

    def build_report(self, *, finished: bool = True) -> AddReport:
        """Return the report of the inputs so far."""
        return AddReport(
            added=self._outcome_counts["added"],
            updated=self._outcome_counts["updated"],
            unchanged=self._outcome_counts["unchanged"],
            passed_over=self._skipped_file_count,
            failures=tuple(self._failures),
            finished=finished,
        )
