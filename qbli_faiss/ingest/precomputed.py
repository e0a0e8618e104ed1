"""Ingestion of precomputed wavelet signatures, without images."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from qbli_faiss.errors import ArgumentError
from qbli_faiss.ingest.batch_writer import require_compatible_settings
from qbli_faiss.ingest.page_ids import require_original_id
from qbli_faiss.models.entry import Entry, Id, Metadata, validate_id, validate_metadata
from qbli_faiss.models.reports import AddReport, Failure
from qbli_faiss.models.settings import SIGNATURES, Settings, validate_vectors
from qbli_faiss.schema import require_current_extractors
from qbli_faiss.storage.local_store import LocalStore
from qbli_faiss.storage.protocols import Storage

MAX_BATCH_BYTES = 1 << 26  # Signature data per commit.
MAX_LOOKUP_IDS = 10_000  # Ids per read.


class SignatureWrite(NamedTuple):
    """One entry's serialized float32 signatures. `metadata` is None to keep the stored metadata."""

    id: str
    metadata: Metadata | None
    signatures: bytes


@dataclass(frozen=True)
class CommitSignaturesRequest:
    """Applies one shard's writes in one transaction. The signatures were validated for `settings`."""

    settings: Settings

    def __call__(self, store: LocalStore, writes: list[SignatureWrite]) -> tuple[int, list[Failure]]:
        """Return the number of writes that replaced an entry, and the writes that were refused."""
        updated_count, failures = 0, []
        with store.begin_transaction() as transaction:
            require_compatible_settings(transaction, self.settings)
            versions = transaction.state.extractor_versions.items()
            require_current_extractors(transaction.catalog.name, versions, [SIGNATURES])
            for id, metadata, signatures in writes:
                stored_entries = transaction.find_page_entries(id)
                try:
                    require_original_id(stored_entries[0] if stored_entries else None)
                except ArgumentError as error:
                    failures.append(Failure(id, error))
                    continue
                for entry in stored_entries:
                    transaction.remove_entry(entry.id)
                stored_metadata = stored_entries[0].metadata if stored_entries else {}
                transaction.put_entry(
                    Entry(id, stored_metadata if metadata is None else metadata), {SIGNATURES: signatures}
                )
                updated_count += bool(stored_entries)
        return updated_count, failures


def add_signatures(
    storage: Storage,
    settings: Settings,
    ids: Iterable[Id],
    vectors: ArrayLike,
    metadata: Iterable[Mapping[str, Any]] | None,
    replace: bool,
) -> AddReport:
    """Add or update entries that have only signatures.

    Args:
        storage: The collection's storage.
        settings: The collection's settings.
        ids: n entry ids.
        vectors: Shape (n, *settings.shape).
        metadata: n objects, or None to keep the stored metadata.
        replace: Allow duplicate ids, and overwriting entries that were added from images.

    Returns:
        The counts, and a failure for each id that belongs to a later page of another original.

    Raises:
        ArgumentError: An argument is invalid. Validation precedes the first commit, so nothing is added.
    """
    storage.require_writable()
    if isinstance(ids, str):
        raise ArgumentError(f"ids must be a list of strings, not one string: {ids!r:.80}")
    entry_ids = [validate_id(id) for id in ids]
    signatures = validate_vectors(vectors, (len(entry_ids), *settings.shape))
    metadata_rows = None
    if metadata is not None:
        metadata_rows = [validate_metadata(row, f"metadata[{index}]") for index, row in enumerate(metadata)]
        if len(metadata_rows) != len(entry_ids):
            raise ArgumentError(f"ids has {len(entry_ids)} items but metadata has {len(metadata_rows)}")
    if not replace:
        _reject_id_conflicts(storage, entry_ids)
    batch_size = MAX_BATCH_BYTES // (np.dtype(np.float32).itemsize * settings.shape[0] * settings.shape[1])
    updated_count = 0
    failures: list[Failure] = []
    for start in range(0, len(entry_ids), batch_size):
        batch = signatures[start : start + batch_size].astype(np.float32, copy=False)
        writes = [
            SignatureWrite(
                entry_ids[index], None if metadata_rows is None else metadata_rows[index], row.tobytes()
            )
            for index, row in enumerate(batch, start)
        ]
        results = storage.map_partitions(CommitSignaturesRequest(settings), writes, attrgetter("id"))
        for shard_updated_count, shard_failures in results:
            updated_count += shard_updated_count
            failures += shard_failures
    added_count = len(entry_ids) - updated_count - len(failures)
    return AddReport(added=added_count, updated=updated_count, failures=tuple(failures))


def _reject_id_conflicts(storage: Storage, ids: list[str]) -> None:
    def find_entries(batch: Sequence[str]) -> list[Entry | None]:
        return storage.read(lambda snapshot: snapshot.find_entries(batch))

    for id, count in Counter(ids).most_common(1):
        if count > 1:
            raise ArgumentError(f"duplicate id {id!r}; use replace to keep the last")
    for batch in batched(ids, MAX_LOOKUP_IDS, strict=False):
        for entry in find_entries(batch):
            if entry and entry.width and entry.page == 1:  # The commit refuses a later page.
                raise ArgumentError(
                    f"id {entry.id!r} was added from an image; use replace to keep only signatures"
                )
