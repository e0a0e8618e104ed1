"""Shard requests that modify entries without reading an image. Each is one transaction in one store."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from operator import methodcaller

from qbli_faiss.concurrency import ProgressCallback
from qbli_faiss.errors import ArgumentError, MissingEntryError
from qbli_faiss.models.entry import Entry, Metadata, validate_metadata
from qbli_faiss.models.search_options import Where
from qbli_faiss.sharding.sharded_store import ShardedStore
from qbli_faiss.storage.filtering.expressions import Filter, parse_filter
from qbli_faiss.storage.local_store import LocalStore
from qbli_faiss.storage.transaction import WriteTransaction


@dataclass(frozen=True)
class DeclareFieldsRequest:
    """Registers metadata field names, so that filters accept them before any entry has them."""

    fields: list[str]

    def __call__(self, store: LocalStore, _progress: ProgressCallback | None) -> None:
        """Declare the fields in `store`."""
        with store.begin_transaction() as transaction:
            transaction.declare_fields(self.fields)


@dataclass(frozen=True)
class UpdateMetadataRequest:
    """Replaces the metadata of entries or, with `merge`, only the fields in `metadata`."""

    metadata: Metadata
    merge: bool

    def __call__(self, store: LocalStore, ids: list[str]) -> None:
        """Update each entry and its later pages. An unknown id raises `MissingEntryError`."""
        with store.begin_transaction() as transaction:
            for id in ids:
                if not (entries := transaction.find_page_entries(id)):
                    raise MissingEntryError.for_id(store.path, id)
                for entry in entries:
                    metadata = (
                        validate_metadata(entry.metadata | self.metadata, id) if self.merge else self.metadata
                    )
                    transaction.update_entry(replace(entry, metadata=metadata))


@dataclass(frozen=True)
class RemoveEntriesRequest:
    """Removes entries and their later pages."""

    def __call__(self, store: LocalStore, ids: list[str]) -> int:
        """Return the number of entries removed. Unknown ids are ignored, which makes a retry safe."""
        with store.begin_transaction() as transaction:
            return _remove_pages(transaction, ids)


@dataclass(frozen=True)
class RemoveByFilterRequest:
    """Removes the entries that match a filter at the time of the commit, and their later pages."""

    row_filter: Filter

    def __call__(self, store: LocalStore, _progress: ProgressCallback | None) -> int:
        """Return the number of entries removed."""
        with store.begin_transaction() as transaction:
            snapshot = transaction.get_initial_snapshot().apply_filter(self.row_filter)
            ids = [
                transaction.catalog.get_entry(row_id).id
                for segment, row_mask in snapshot.masked_segments
                for row_id in segment.row_ids[row_mask.mask].tolist()
            ]
            return _remove_pages(transaction, ids)


def parse_removal_filter(where: Where | None, text: str | None) -> Filter:
    """Like `parse_filter`, but raise `ArgumentError` for an empty filter, which would match every entry."""
    if (row_filter := parse_filter(where, text)) is None or row_filter.has_empty_clause:
        raise ArgumentError(
            f"a removal requires a filter with no empty part, not {where=!r:.100}, {text=!r:.60}"
        )
    return row_filter


def remove_entries(storage: LocalStore | ShardedStore, ids: list[str], *, missing_ok: bool) -> int:
    """Remove entries and their later pages in one commit per shard, and return the removed count.

    Raises:
        MissingEntryError: An id is unknown and `missing_ok` is false. No entry is removed.
    """

    def require_entries(ids: list[str], entries: Iterable[Entry | None]) -> None:
        for id, entry in zip(ids, entries, strict=True):
            if entry is None:
                raise MissingEntryError.for_id(storage.path, id)

    if missing_ok or not ids:
        return sum(storage.map_partitions(RemoveEntriesRequest(), ids))
    if isinstance(storage, LocalStore):
        with storage.begin_transaction() as transaction:
            require_entries(ids, map(transaction.catalog.find_entry, ids))
            return _remove_pages(transaction, ids)
    if not storage.has_remote_shards():
        removed_count = 0
        with storage.acquire_local_writers(ids) as writers:
            for writer, partition in writers:
                require_entries(partition, writer.directory.read(methodcaller("find_entries", partition)))
            for writer, partition in writers:
                with writer.begin_transaction() as transaction:
                    removed_count += _remove_pages(transaction, partition)
        return removed_count
    # A worker's transaction cannot span two requests, so the lock serializes the callers that check ids.
    with storage.lock_collection():
        require_entries(ids, storage.read(methodcaller("find_entries", ids), wait_for_shards=True))
        return sum(storage.map_partitions(RemoveEntriesRequest(), ids))


def _remove_pages(transaction: WriteTransaction, ids: list[str]) -> int:
    return sum(
        transaction.remove_entry(entry.id) for id in ids for entry in transaction.find_page_entries(id)
    )
