"""Re-extraction of the outdated rows of a store.

Each refreshed entry is inserted as a new row, which is not outdated. The commits are therefore the only
state that an interrupted refresh needs, and an entry whose original is unavailable is simply not written.
"""

import time
from collections.abc import Iterator
from itertools import batched

from qbli_faiss.concurrency import ProgressCallback
from qbli_faiss.errors import QbliError
from qbli_faiss.maintenance.reextraction import (
    CHECKPOINT_INTERVAL_SECONDS,
    MAX_ROWS_PER_CHECKPOINT,
    ReextractionOptions,
    estimate_row_bytes,
    reextract_rows,
)
from qbli_faiss.models.entry import Entry
from qbli_faiss.models.reports import Failure, RebuildReport
from qbli_faiss.schema import find_outdated_row_ids, load_settings, upgrade_extractor_versions
from qbli_faiss.sources.files import SourceReader
from qbli_faiss.storage.filesystem import check_free_space
from qbli_faiss.storage.local_store import StoreWriter
from qbli_faiss.storage.segment import RowValues

type _Row = tuple[Entry, RowValues]


def refresh_outdated_rows(
    writer: StoreWriter, options: ReextractionOptions, progress: ProgressCallback | None
) -> RebuildReport:
    """Recompute the outdated rows from their originals.

    An entry whose original cannot be loaded stays outdated, or is removed if `options.drop_missing` is set.

    Raises:
        CollectionError: Disk space is insufficient.
    """
    directory = writer.directory
    settings, row_ids = directory.read(load_settings), directory.read(find_outdated_row_ids).tolist()
    check_free_space(directory.path, len(row_ids) * estimate_row_bytes(settings))
    failures: list[Failure] = []
    rows: list[_Row] = []

    def iter_results() -> Iterator[tuple[int, Entry, RowValues | QbliError]]:
        with SourceReader() as source_reader:
            for block_row_ids in batched(row_ids, MAX_ROWS_PER_CHECKPOINT, strict=False):
                yield from reextract_rows(directory, block_row_ids, settings, options, source_reader)

    last_commit_time = time.monotonic()
    try:
        for completed_count, (_, entry, result) in enumerate(iter_results(), 1):
            if isinstance(result, QbliError):
                failures.append(Failure(entry.id, result))
            else:
                rows.append((entry, result))
            is_commit_due = time.monotonic() - last_commit_time > CHECKPOINT_INTERVAL_SECONDS
            if is_commit_due or len(rows) == MAX_ROWS_PER_CHECKPOINT:
                batch, rows = rows, []
                _commit_rows(writer, batch)
                writer.compact_segments()
                last_commit_time = time.monotonic()
            if progress:
                progress(completed_count, len(row_ids))
    finally:
        _commit_rows(writer, rows)

    refreshed_count = len(row_ids) - len(failures)
    if not (failures and options.drop_missing):
        return RebuildReport(directory.state.entry_count, refreshed=refreshed_count, skipped=tuple(failures))
    with writer.begin_transaction() as transaction:
        for failure in failures:
            transaction.remove_entry(failure.name)
    return RebuildReport(directory.state.entry_count, dropped=tuple(failures), refreshed=refreshed_count)


def _commit_rows(writer: StoreWriter, rows: list[_Row]) -> None:
    if rows:
        with writer.begin_transaction() as transaction:
            upgrade_extractor_versions(transaction)
            for entry, values in rows:
                transaction.put_entry(entry, values)
            transaction.flush_pending_rows()
