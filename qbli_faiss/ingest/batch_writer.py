"""Buffering of extracted entries, and their commit in one transaction per shard."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Literal, NamedTuple

from qbli_faiss.errors import ArgumentError, CollectionError
from qbli_faiss.ingest.inputs import IngestRecord
from qbli_faiss.ingest.page_ids import require_free_page_ids, require_original_id
from qbli_faiss.ingest.worker import PageFeatures
from qbli_faiss.models.entry import Entry, Fingerprint, Metadata, make_page_id
from qbli_faiss.models.reports import Failure
from qbli_faiss.models.settings import Settings
from qbli_faiss.schema import deserialize_settings, require_current_extractors, upgrade_extractor_versions
from qbli_faiss.storage.local_store import LocalStore
from qbli_faiss.storage.protocols import Storage
from qbli_faiss.storage.transaction import WriteTransaction

BATCH_PAGES = 4096  # Per shard; about 55 MB in memory.
# The batch grows with the shard count up to this factor, to avoid tiny segments in each shard.
MAX_BATCH_SCALE = 4
COMMIT_INTERVAL_SECONDS = 30  # Bounds the work that is lost if the process is killed.

type Outcome = Literal["added", "updated", "unchanged"]
type OutcomeCallback = Callable[[str, Outcome], object]


class EntryWrite(NamedTuple):
    """A pending write of all pages of one original.

    Empty `pages`, and None for `metadata` or `source`, keep the stored value. `position` is the
    index in the batch, and `IngestRecord` describes `inherited_entries`.
    """

    id: str
    metadata: Metadata | None
    source: str | None
    fingerprint: Fingerprint
    pages: Sequence[PageFeatures]
    inherited_entries: Sequence[Entry]
    outcome: Outcome
    position: int


class BatchWriter:
    """Commits buffered writes when the batch is full or old enough.

    A committed write, or one of a dry run, is passed to `on_commit`. One that its commit refuses is passed
    to `on_failure`, and does not affect the others.
    """

    def __init__(
        self,
        storage: Storage,
        settings: Settings,
        root: str | None,
        on_commit: OutcomeCallback,
        on_failure: Callable[[Failure], None],
        *,
        dry_run: bool,
    ) -> None:
        self._on_commit = on_commit
        self._storage = storage
        self._request = CommitBatchRequest(settings, root)
        self._on_failure = on_failure
        self._dry_run = dry_run
        self._max_page_count = BATCH_PAGES * min(storage.shard_count, MAX_BATCH_SCALE)
        self._reset_batch()

    @property
    def pending_count(self) -> int:
        """Number of buffered writes."""
        return len(self._writes)

    def add_write(
        self, record: IngestRecord, fingerprint: Fingerprint, pages: Sequence[PageFeatures], outcome: Outcome
    ) -> None:
        """Buffer a write, without the image of `record`, and commit if the batch is full."""
        self._writes.append(
            EntryWrite(
                record.id,
                record.metadata,
                record.source,
                fingerprint,
                pages,
                record.inherited_entries,
                outcome,
                len(self._writes),
            )
        )
        self._page_count += len(pages) or 1
        if self._page_count >= self._max_page_count:
            self.commit_batch()

    def commit_if_due(self) -> None:
        """Commit if the batch is older than `COMMIT_INTERVAL_SECONDS`."""
        if time.monotonic() - self._start_time > COMMIT_INTERVAL_SECONDS:
            self.commit_batch()

    def commit_batch(self) -> None:
        """Commit the buffered writes and start a new batch."""
        failures: dict[int, Failure] = {}
        if self._writes and not self._dry_run:
            for shard_failures in self._storage.map_partitions(self._request, self._writes, attrgetter("id")):
                failures |= shard_failures
        writes = [write for write in self._writes if write.position not in failures]
        self._reset_batch()
        for write in writes:
            self._on_commit(write.id, write.outcome)
        for position in sorted(failures):
            self._on_failure(failures[position])
        # The old id can be on another shard. It is removed last, so an interruption loses nothing.
        renamed_entries = [
            entry for write in writes for entry in write.inherited_entries if entry.original_id != write.id
        ]
        if renamed_entries and not self._dry_run:
            self._storage.map_partitions(RemoveRenamedEntriesRequest(), renamed_entries, attrgetter("id"))

    def _reset_batch(self) -> None:
        self._writes: list[EntryWrite] = []
        self._page_count = 0
        self._start_time = time.monotonic()


@dataclass(frozen=True)
class CommitBatchRequest:
    """Applies one shard's writes in one transaction.

    Attributes:
        settings: The settings with which the features were extracted.
        root: The directory that the source paths are relative to, if any.
    """

    settings: Settings
    root: str | None

    def __call__(self, store: LocalStore, writes: list[EntryWrite]) -> dict[int, Failure]:
        """Return the refused writes by `EntryWrite.position`.

        Raises:
            CollectionError: The stored settings or extractor versions do not match.
        """
        failures = {}
        with store.begin_transaction() as transaction:
            require_compatible_settings(transaction, self.settings)
            require_current_extractors(transaction.catalog.name, transaction.state.extractor_versions.items())
            if any(write.pages for write in writes):
                upgrade_extractor_versions(transaction)
            if self.root:
                transaction.state.roots = list(dict.fromkeys([self.root, *transaction.state.roots]))
            for write in writes:
                try:
                    _apply_write(transaction, write)
                except ArgumentError as error:
                    failures[write.position] = Failure(write.id, error)
        return failures


@dataclass(frozen=True)
class RemoveRenamedEntriesRequest:
    """Removes entries that have been written under a new id."""

    def __call__(self, store: LocalStore, entries: list[Entry]) -> None:
        """Remove `entries`, except for the originals that another write has changed since they were read."""
        with store.begin_transaction() as transaction:
            stored_entries = transaction.get_initial_snapshot().find_entries([entry.id for entry in entries])
            pairs = zip(entries, stored_entries, strict=True)
            changed_ids = {entry.original_id for entry, stored_entry in pairs if entry != stored_entry}
            for entry in entries:
                if entry.original_id not in changed_ids:
                    transaction.remove_entry(entry.id)


def require_compatible_settings(transaction: WriteTransaction, settings: Settings) -> None:
    """Raise `CollectionError` unless features extracted with `settings` are valid for the store."""
    stored_settings = deserialize_settings(transaction.state.settings)
    if not settings.has_all_features_of(stored_settings):
        raise CollectionError(
            f"{transaction.catalog.name} was rebuilt with other settings during ingestion: "
            f"expected {settings}, found {stored_settings}. Add the inputs again."
        )


def _apply_write(transaction: WriteTransaction, write: EntryWrite) -> None:
    """Raise `ArgumentError`, before changing anything, if an id belongs to another original."""
    stored_entries = transaction.find_page_entries(write.id)
    require_original_id(stored_entries[0] if stored_entries else None)
    inherited_metadata: dict[int, Metadata] = {}
    for entry in write.inherited_entries:
        inherited_metadata[entry.page] = inherited_metadata.get(entry.page, {}) | entry.metadata
    stored_metadata = {entry.page: entry.metadata for entry in stored_entries}

    def get_metadata(page_number: int) -> Metadata:
        stored, inherited = (
            metadata_by_page.get(page_number, metadata_by_page.get(1, {}))
            for metadata_by_page in (stored_metadata, inherited_metadata)
        )
        return inherited | (stored if write.metadata is None else write.metadata)

    if not write.pages:
        if write.inherited_entries and not stored_entries:
            raise ArgumentError(f"id {write.id!r} was removed during ingestion; add its file again")
        for entry in stored_entries:
            metadata, source = get_metadata(entry.page), write.source or entry.source
            transaction.update_entry(
                replace(entry, metadata=metadata, source=source, fingerprint=write.fingerprint)
            )
        return
    page_count = len(write.pages)
    require_free_page_ids(transaction, write.id, page_count)
    for entry in stored_entries:
        transaction.remove_entry(entry.id)
    for page_number, ((width, height), values) in enumerate(write.pages, 1):
        id, metadata = make_page_id(write.id, page_number), get_metadata(page_number)
        entry = Entry(id, metadata, write.source, width, height, page_number, page_count, write.fingerprint)
        transaction.put_entry(entry, values)
