"""Clusters of entries that are linked by a content digest or by alignment.

Links are transitive and imply no verdict. A cluster only limits which entries are compared.
"""

import threading
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from qbli_faiss.models.entry import Entry
from qbli_faiss.storage.filtering.expressions import Filter
from qbli_faiss.storage.protocols import Storage, iter_entries


def get_content_key(entry: Entry) -> tuple[str, int]:
    """Return a key that only the same page of byte-identical originals shares."""
    return (entry.fingerprint.digest, entry.page) if entry.fingerprint.digest else (entry.id, 0)


def find_identical_entries(store: Storage, row_filter: Filter | None) -> tuple[int, list[list[str]]]:
    """Return the entry count, and the ids of each repeated content key. It stores one hash per entry."""
    hashes = np.fromiter(map(hash, map(get_content_key, iter_entries(store, None, row_filter))), np.int64)
    hashes.sort()
    ids_by_key = defaultdict(list)
    if repeated_hashes := set(hashes[1:][hashes[1:] == hashes[:-1]].tolist()):
        for entry in iter_entries(store, None, row_filter):
            if hash(key := get_content_key(entry)) in repeated_hashes:
                ids_by_key[key].append(entry.id)
    return len(hashes), list(ids_by_key.values())


class ClusterBuilder:
    """A thread-safe union-find structure that queues each linked entry to be searched in turn.

    When the queue is empty, every open cluster is complete, so it can be judged before the scan ends.
    """

    def __init__(self, identical_ids: Iterable[list[str]]) -> None:
        """`identical_ids` are lists of entries that belong to one cluster without being verified."""
        self._lock = threading.Lock()
        self._identical_ids = {id: ids for ids in identical_ids for id in ids}
        self._open_clusters: dict[str, list[str]] = {}
        self._queued_ids: list[str] = []
        self._seen_ids: set[str] = set()
        self._grouped_ids: set[str] = set()
        self._rejected_ids: defaultdict[str, list[str]] = defaultdict(list)  # by the other id of the pair
        self._unfinished_ids: set[str] = set()

    @property
    def seen_count(self) -> int:
        """The number of entries that have been queued, or are identical to a queued one."""
        return len(self._seen_ids)

    def enqueue_ids(self, ids: Iterable[str]) -> None:
        """Queue the entries that have never been queued."""
        with self._lock:
            for id in ids:
                self._enqueue_id(id)

    def take_queued_ids(self) -> list[str]:
        """Empty the queue, and return its entries."""
        with self._lock:
            ids, self._queued_ids = self._queued_ids, []
            return sorted(ids)

    def needs_verification(self, id: str, other_id: str) -> bool:
        """Return False if a pair is linked or was rejected, or if the other entry is in a reported group."""
        with self._lock:
            is_linked = id in self._open_clusters and self._open_clusters[id] is self._open_clusters.get(
                other_id
            )
            return not (
                is_linked or other_id in self._grouped_ids or other_id in self._rejected_ids.get(id, ())
            )

    def reject_pair(self, id: str, other_id: str) -> None:
        """Record the failed verification of a pair, until both entries have been searched."""
        with self._lock:
            self._rejected_ids[id].append(other_id)
            if other_id in self._unfinished_ids or other_id not in self._seen_ids:
                self._rejected_ids[other_id].append(id)

    def link_ids(self, id: str, other_id: str) -> None:
        """Merge the clusters of two entries."""
        with self._lock:
            self._enqueue_id(other_id)
            self._merge_clusters(id, other_id)

    def finish_ids(self, ids: Iterable[str]) -> None:
        """Release the pairs of entries that have been searched."""
        with self._lock:
            for id in ids:
                self._rejected_ids.pop(id, None)
                self._unfinished_ids.discard(id)

    def close_clusters(self) -> list[list[str]]:
        """Return the sorted ids of each open cluster. The queue must be empty."""
        clusters, self._open_clusters = self._open_clusters, {}
        return sorted(sorted(ids) for id, ids in clusters.items() if id == ids[0])

    def mark_grouped(self, ids: Iterable[str]) -> None:
        """Keep the members of a reported group out of later clusters."""
        self._grouped_ids.update(ids)

    def _enqueue_id(self, id: str) -> None:
        if id not in self._seen_ids:
            self._queued_ids.append(id)
            self._unfinished_ids.add(id)
            for identical_id in self._identical_ids.get(id, [id]):
                self._seen_ids.add(identical_id)
                if identical_id != id:
                    self._merge_clusters(id, identical_id)

    def _merge_clusters(self, first: str, second: str) -> None:
        smaller, larger = sorted(
            (self._open_clusters.setdefault(id, [id]) for id in (first, second)), key=len
        )
        if smaller is not larger:
            larger += smaller
            self._open_clusters.update(dict.fromkeys(smaller, larger))
