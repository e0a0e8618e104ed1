"""Lookup of entry ids by source and by content digest, for which the catalog has no index."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from operator import itemgetter

from qbli_faiss.concurrency import ProgressCallback
from qbli_faiss.storage.catalog import ENTRY_PREFIX
from qbli_faiss.storage.local_store import LocalStore
from qbli_faiss.storage.protocols import Storage
from qbli_faiss.storage.serialization import ENTRY_KEYS, FINGERPRINT_KEYS
from qbli_faiss.storage.snapshot import Snapshot

MAX_BATCHES_PER_READ = 64  # About 30,000 records. A longer read would block writers.

_STOP_KEY = ENTRY_PREFIX + b"\xff"
_get_id_source_page_fingerprint = itemgetter(*map(list(ENTRY_KEYS).index, ("id", "source", "page")), -1)
_DIGEST_INDEX = list(FINGERPRINT_KEYS).index("digest")

type _FileEntry = tuple[str, str | None, str | None]  # id, source unless it equals the id, digest


class SourceIndex:
    """An index of the first pages that have a source. The first lookup builds it, in one scan."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def get_assigned_ids(self, source: str) -> Sequence[str]:
        """Return the ids, other than `source` itself, of the entries that have this source."""
        return sorted(self._ids_by_source.get(source, ()))

    def pop_ids_with_digest(self, digest: str) -> Sequence[str]:
        """Return the ids of the entries that have this content digest. A second call returns none."""
        return self._ids_by_digest.pop(digest, ())

    @cached_property
    def _entries_by_shard(self) -> list[list[_FileEntry]]:
        return self._storage.map_shards(ScanFileEntriesRequest())

    @cached_property
    def _ids_by_source(self) -> dict[str, list[str]]:
        return self._group_ids(1)

    @cached_property
    def _ids_by_digest(self) -> dict[str, list[str]]:
        return self._group_ids(2)

    def _group_ids(self, key_index: int) -> dict[str, list[str]]:
        ids_by_key = defaultdict(list)
        for entries in self._entries_by_shard:
            for entry in entries:
                if key := entry[key_index]:
                    ids_by_key[key].append(entry[0])
        return ids_by_key


@dataclass(frozen=True)
class ScanFileEntriesRequest:
    """Parses the entry records in batches and in row order, which is faster than `iter_entries`."""

    def __call__(self, store: LocalStore, _progress: ProgressCallback | None) -> list[_FileEntry]:
        """Return the first pages of `store` that have a source."""
        entries: list[_FileEntry] = []
        start_key: bytes | None = ENTRY_PREFIX
        while start_key:
            new_entries, start_key = store.read(partial(_scan_records, start_key))
            entries += new_entries
        return entries


def _scan_records(start_key: bytes, snapshot: Snapshot) -> tuple[list[_FileEntry], bytes | None]:
    """Also return the key at which to continue, or None at the end."""
    entries: list[_FileEntry] = []
    next_key = None
    for keys, values in islice(snapshot.catalog.scan_range(start_key, _STOP_KEY), MAX_BATCHES_PER_READ):
        try:
            entries += _parse_records(values)
        except ValueError, TypeError, LookupError:  # Format 1 has no checksums.
            snapshot.get_entries([int.from_bytes(key[1:]) for key in keys])  # raises `DamageError`
            raise
        next_key = keys[-1] + b"\0" if keys else None
    return entries, next_key


def _parse_records(values: Iterable[bytes]) -> list[_FileEntry]:
    records = json.loads(b"[%b]" % b",".join(values))
    return [
        (id, None if source is True else source, fingerprint[_DIGEST_INDEX])  # True stands for the id.
        for id, source, page, fingerprint in map(_get_id_source_page_fingerprint, records)
        if source and page == 1
    ]
