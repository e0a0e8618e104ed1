"""Matching of input files to the entries that they already have under other ids.

The default id of a file is its source path, so it is found by lookup. An assigned id, from a metadata file
or an `Item`, is found in a `SourceIndex`.
"""

import os
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import batched

from qbli_faiss.errors import QbliError
from qbli_faiss.imaging import compute_content_digest
from qbli_faiss.ingest.change_detection import has_new_metadata, has_new_source
from qbli_faiss.ingest.inputs import IngestRecord
from qbli_faiss.ingest.source_index import SourceIndex
from qbli_faiss.models.entry import Entry, make_page_id
from qbli_faiss.models.paths import is_absolute
from qbli_faiss.sources.files import SourceReader, iter_directory_prefixes, may_exist
from qbli_faiss.storage.protocols import LIST_BATCH_ENTRIES, Storage

# Paths are strings, because pathlib would dominate the run time on a million files.
# ruff: noqa: PTH112

type ResolvedRecord = tuple[IngestRecord, Entry | None]  # With the entry that is stored under its id.


class IdResolver:
    """Gives the records of one ingestion the ids of their files' entries, so that no file is added twice.

    A record with an id from the metadata file, or with a new relative default id, takes over the file's entry
    under a default id. Any other record with a default id updates the file's entries under their own ids.

    Args:
        storage: The collection's storage.
        root: The `relative_to` directory with a trailing slash, or None.
        seen_ids: The ids of the resolved records, which the caller updates as it consumes them.
        source_index: Finds the assigned ids. If it is None, they are ignored.

    Attributes:
        roots: The directories that a relative source may belong to, each with a trailing slash.
        is_pruning: Find the other entries of a file even if it has one under its default id.
        retained_ids: Ids that may belong to a listed file, and must not be pruned.
        reassigned_ids: Ids that the caller is moving to another image.
    """

    def __init__(
        self, storage: Storage, root: str | None, seen_ids: Set[str], source_index: SourceIndex | None
    ) -> None:
        self.is_pruning = False
        self.retained_ids: set[str] = set()
        self.reassigned_ids: set[str] = set()
        self._storage = storage
        self.roots = {*storage.read(lambda snapshot: snapshot.roots), *filter(None, [root])}
        self._seen_ids = seen_ids
        self._source_index = source_index
        self._reader = SourceReader()

    def resolve_records(self, batches: Iterable[list[IngestRecord]]) -> Iterator[ResolvedRecord]:
        """Yield the records to write. A file with several entries has one record for each."""
        # A later input can claim the id of an entry, so records that would adopt one are resolved last.
        deferred_records: list[IngestRecord] = []
        with closing(self._reader):
            for records in batches:
                entries = self._find_entries(id for record in records for id in self._get_lookup_ids(record))
                for record in records:
                    if self._get_assigned_ids(record, entries):
                        deferred_records.append(self._detach_from_listing(record))
                    else:
                        yield from self._resolve_record(record, entries, [])
            for batch in batched(deferred_records, LIST_BATCH_ENTRIES, strict=False):
                entries = self._find_entries(id for record in batch for id in self._get_lookup_ids(record))
                assigned_ids = [self._get_assigned_ids(record, entries) for record in batch]
                entries |= self._find_entries(id for ids in assigned_ids for id in ids)
                for record, ids in zip(batch, assigned_ids, strict=True):
                    yield from self._resolve_record(record, entries, ids)

    def is_entry_of(self, entry: Entry, record: IngestRecord) -> bool:
        """Return whether `entry.source` is the file of `record`, in absolute or relative form."""
        if entry.source is None or entry.source not in self._get_sources(record):
            return False
        if entry.source in record.paths or self._has_same_content(entry, record, read_file=False):
            return True
        # An entry does not record its root. Another root may hold its file, or be an unmounted volume.
        other_roots = (root for root in self.roots if root + entry.source not in record.paths)
        if all(os.path.isdir(root) and not may_exist(root + entry.source) for root in other_roots):
            return True
        return self._has_same_content(entry, record, read_file=True)

    def move_entry(self, record: IngestRecord, entry: Entry) -> ResolvedRecord:
        """Give `record` the entry of the file's former path. An assigned id is kept."""
        if _has_default_id(entry):
            return self._inherit_metadata(record, [entry]), None
        return self._adopt_entry(record, entry) if record.id_origin == "default" else (record, None)

    def _resolve_record(
        self, record: IngestRecord, entries: dict[str, Entry], assigned_ids: Sequence[str]
    ) -> Iterator[ResolvedRecord]:
        stored_entry = entries.get(record.id)
        default_ids = [id for id in self._get_lookup_ids(record)[1:] if _has_default_id(entries.get(id))]
        self.retained_ids.update(default_ids, assigned_ids)
        default_entries = self._select_entries(record, entries, default_ids)
        assigned_entries = self._select_entries(record, entries, assigned_ids)
        is_renamed = record.id_origin == "row" or not (
            stored_entry
            or assigned_entries
            or any(_is_more_portable(entry, record) for entry in default_entries)
        )
        if is_renamed:
            yield self._keep_source(self._inherit_metadata(record, default_entries), stored_entry)
            return
        if stored_entry:
            yield self._keep_source(record, stored_entry)
        if stored_entry is None or self.is_pruning:
            for entry in (*assigned_entries, *default_entries):
                if entry.id not in self._seen_ids:
                    yield self._adopt_entry(record, entry)

    def _select_entries(
        self, record: IngestRecord, entries: dict[str, Entry], ids: Iterable[str]
    ) -> list[Entry]:
        candidates = (entries[id] for id in ids if id in entries and id not in self.reassigned_ids)
        return [entry for entry in candidates if self.is_entry_of(entry, record)]

    def _adopt_entry(self, record: IngestRecord, entry: Entry) -> ResolvedRecord:
        """The record's metadata was not given for this id, so it is merged instead of replacing."""
        record = replace(
            record, id=entry.id, source=entry.source if _has_default_id(entry) else record.source
        )
        if has_new_metadata(replace(record, metadata=entry.metadata | (record.metadata or {})), entry):
            return self._keep_source(self._inherit_metadata(record, [entry]), entry)
        return self._keep_source(replace(record, metadata=None), entry)

    def _keep_source(self, record: IngestRecord, entry: Entry | None) -> ResolvedRecord:
        """Omitting `relative_to` does not make a relative source absolute."""
        if entry and has_new_source(record, entry) and _is_more_portable(entry, record):
            return replace(record, source=entry.source) if self.is_entry_of(entry, record) else record, entry
        return record, entry

    def _inherit_metadata(self, record: IngestRecord, entries: Sequence[Entry]) -> IngestRecord:
        if not entries:
            return record
        page_ids = (make_page_id(entry.id, page) for entry in entries for page in range(2, entry.pages + 1))
        later_pages = (entry for entry in self._find_entries(page_ids).values() if entry.page > 1)
        return replace(record, inherited_entries=(*entries, *later_pages))

    def _detach_from_listing(self, record: IngestRecord) -> IngestRecord:
        if record.is_archive_member:
            return replace(record, image=partial(self._reader.read_file, record.paths[0]))
        return record

    def _has_same_content(self, entry: Entry, record: IngestRecord, *, read_file: bool) -> bool:
        stored, current = entry.fingerprint, record.fingerprint
        if read_file and stored.size == current.size:
            with suppress(QbliError):
                return compute_content_digest(self._reader.read_file(record.paths[0])) == stored.digest
        return (stored.size, stored.mtime_ns or stored.version) == (
            current.size,
            current.mtime_ns or current.version,
        )

    def _get_sources(self, record: IngestRecord) -> list[str]:
        """Return every source that an entry of the record's file can have."""
        sources = list(record.paths)
        for path in record.paths if self.roots else ():
            sources += (path[len(root) :] for root in iter_directory_prefixes(path) if root in self.roots)
        return sources

    def _get_lookup_ids(self, record: IngestRecord) -> list[str]:
        """Return the record's id, then the other default ids of its file."""
        sources = [] if record.id_origin == "item" else self._get_sources(record)
        return list(dict.fromkeys([record.id, *sources]))

    def _get_assigned_ids(self, record: IngestRecord, entries: dict[str, Entry]) -> list[str]:
        if not (self._source_index and record.id_origin == "default" and record.paths):
            return []
        if record.id in entries and not self.is_pruning:
            return []
        ids_by_source = map(self._source_index.get_assigned_ids, self._get_sources(record))
        return [id for ids in ids_by_source for id in ids if id != record.id]

    def _find_entries(self, ids: Iterable[str]) -> dict[str, Entry]:
        if not (id_list := list(ids)):
            return {}
        entries = self._storage.read(lambda snapshot: snapshot.find_entries(id_list), wait_for_shards=True)
        return {entry.id: entry for entry in entries if entry}


def _has_default_id(entry: Entry | None) -> bool:
    return entry is not None and entry.id == entry.source


def _is_more_portable(entry: Entry, record: IngestRecord) -> bool:
    """Return whether `entry` has a relative source and `record` an absolute one."""
    return record.source in record.paths and not is_absolute(entry.source or "/")
