"""Comparison of an input with the entry stored under its id, without reading the image."""

from qbli_faiss.ingest.inputs import IngestRecord
from qbli_faiss.models.entry import Entry


def is_image_unchanged(record: IngestRecord, stored_entry: Entry, *, replace: bool) -> bool:
    """Return whether the version, or else the size and modification time, equal the stored ones.

    A fetch function without a version counts as unchanged unless `replace` is set. False means that
    a worker must read the image; it still skips decoding if the content digest is the stored one.
    """
    current, stored = record.fingerprint, stored_entry.fingerprint
    if stored.digest is None:  # The entry has only precomputed signatures.
        return False
    if current.version is not None:
        return current.version == stored.version
    if current.size is not None:
        is_same_source = record.source == stored_entry.source
        return is_same_source and (current.size, current.mtime_ns) == (stored.size, stored.mtime_ns)
    return callable(record.image) and stored.version is None and not replace


def has_new_metadata(record: IngestRecord, stored_entry: Entry) -> bool:
    """Return whether `record` has metadata that differs from the stored metadata."""
    # Compared by repr, because 1 == True in Python.
    return record.metadata is not None and repr(record.metadata) != repr(stored_entry.metadata)


def has_new_source(record: IngestRecord, stored_entry: Entry) -> bool:
    """Return whether `record` has a source path that differs from the stored one."""
    return record.source not in (None, stored_entry.source)
