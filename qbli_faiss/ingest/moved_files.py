"""Recognition of a new file as the original of an entry whose recorded source no longer exists."""

from collections.abc import Iterator, Sequence, Set

from qbli_faiss.ingest.inputs import IngestRecord
from qbli_faiss.ingest.source_index import SourceIndex
from qbli_faiss.ingest.worker import ExtractionJob
from qbli_faiss.models.entry import Entry
from qbli_faiss.models.paths import is_absolute
from qbli_faiss.sources.files import iter_directory_prefixes, may_exist
from qbli_faiss.storage.protocols import Storage

type _EntriesBySuffix = dict[str, dict[str, Entry]]  # by a trailing part of the source, then by id


class MoveDetector:
    """The state of one ingestion.

    Args:
        storage: The collection's storage.
        source_index: Finds the entries that have a file's content.
        roots: See `IdResolver.roots`.
        seen_ids: The ids that inputs have claimed, which the caller updates.
    """

    def __init__(
        self, storage: Storage, source_index: SourceIndex, roots: Set[str], seen_ids: Set[str]
    ) -> None:
        self._storage, self._roots, self._seen_ids = storage, roots, seen_ids
        self._source_index = source_index
        self._orphans_by_digest: dict[str, _EntriesBySuffix] = {}

    def may_have_moved(self, entry: Entry, record: IngestRecord) -> bool:
        """Return whether the source of `entry` is gone, and `record` has its size."""
        return entry.fingerprint.size == record.fingerprint.size and self._is_source_missing(entry)

    def claim_entry(self, job: ExtractionJob, digest: str) -> Entry | None:
        """Return, once only, the entry that a file without one was moved from.

        Among identical files, that is the one whose path has the longest common ending. A tie gives None.
        """
        record, stored_entry = job
        if stored_entry or record.inherited_entries or not record.paths or record.id_origin == "item":
            return None
        if ids := self._source_index.pop_ids_with_digest(digest):
            self._orphans_by_digest[digest] = self._index_orphans(ids)
        orphans = self._orphans_by_digest.get(digest, {})
        entries = next(filter(None, map(orphans.get, _iter_suffixes(record.paths[0]))), {})
        if len(entries) != 1:
            return None
        (entry,) = entries.values()
        for suffix in _iter_suffixes(entry.source or ""):
            del orphans[suffix][entry.id]
        return None if entry.id in self._seen_ids else entry

    def _index_orphans(self, ids: Sequence[str]) -> _EntriesBySuffix:
        orphans: _EntriesBySuffix = {}
        for entry in filter(None, self._storage.read(lambda snapshot: snapshot.find_entries(ids))):
            if entry.source and entry.id not in self._seen_ids and self._is_source_missing(entry):
                for suffix in _iter_suffixes(entry.source):
                    orphans.setdefault(suffix, {})[entry.id] = entry
        return orphans

    def _is_source_missing(self, entry: Entry) -> bool:
        source = entry.source or ""
        return not any(may_exist(root + source) for root in ([""] if is_absolute(source) else self._roots))


def _iter_suffixes(path: str) -> Iterator[str]:
    """Yield "a/b", "b" and "" for "a/b"."""
    yield from (path[len(prefix) :] for prefix in iter_directory_prefixes(path))
    yield ""
