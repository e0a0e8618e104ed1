"""Features that outlive their snapshot, extracted again from the original if the stored ones lack detail."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import NamedTuple

from qbli_faiss.errors import QbliError
from qbli_faiss.features.thumbnail import has_detail
from qbli_faiss.ingest.worker import extract_pages
from qbli_faiss.models.entry import Entry
from qbli_faiss.models.settings import LAYOUTS, THUMBNAILS, Settings
from qbli_faiss.search.deduplication.clusters import get_content_key
from qbli_faiss.search.deduplication.original_pages import OriginalPages
from qbli_faiss.storage.protocols import SnapshotReader, Storage
from qbli_faiss.verification.candidate import EntryFeatures

MAX_CACHED_ORIGINALS = 1024  # about 9 KB a page
_COLUMNS = (LAYOUTS, THUMBNAILS)

type _Values = Mapping[str, bytes]


class _DetachedRow(NamedTuple):
    """A `FeatureSource` of one entry."""

    entry: Entry
    values: _Values

    def get_value(self, column: str, row: int, /) -> bytes:
        return self.values[column]

    def get_entries(self, rows: Sequence[int], /) -> list[Entry]:
        return [self.entry]


class FeatureLoader:
    """Loads the features of the entries of one cluster."""

    def __init__(self, store: Storage, originals: OriginalPages) -> None:
        """`originals` is shared by all clusters."""
        self._store, self.originals = store, originals
        self._get_page_cache = lru_cache(MAX_CACHED_ORIGINALS)(lambda _id, _digest: dict[int, _Values]())

    def load_features(self, entry: Entry) -> EntryFeatures | None:
        """Return None if `entry` has no image, or has been removed or replaced.

        The result has a format 1 thumbnail only if the original is unavailable.
        """
        row = self._store.read(partial(_read_row, entry))
        if row is None or not row.values[LAYOUTS]:
            return None
        if not has_detail(row.values[THUMBNAILS]):
            pages = self._get_page_cache(entry.original_id, entry.fingerprint.digest)
            if not pages:
                pages[entry.page] = row.values  # prevents a second attempt
                with suppress(QbliError):
                    pages |= self._extract_original(entry)
            row = _DetachedRow(entry, pages.get(entry.page, row.values))
        return EntryFeatures(row, 0)

    def _extract_original(self, entry: Entry) -> dict[int, _Values]:
        pages = extract_pages(self.originals.load_original(entry), entry.id, Settings())
        return {
            number: {column: page.values[column] for column in _COLUMNS}
            for number, page in enumerate(pages, 1)
        }


def _read_row(entry: Entry, snapshot: SnapshotReader) -> _DetachedRow | None:
    row_id = snapshot.get_row_id(entry.id)
    if row_id is None or get_content_key(snapshot.get_entries([row_id])[0]) != get_content_key(entry):
        return None
    return _DetachedRow(entry, {column: snapshot.get_value(column, row_id) for column in _COLUMNS})
