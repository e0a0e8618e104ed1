"""Typed catalog records: the state, the entries, the id index, deletion bitmaps and pending rows.

Row ids increase monotonically and are never reused, so a row id always identifies the same image.
A pending row is one whose column values are still in the catalog, and not yet in a segment.
"""

import hashlib
import json
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice, takewhile
from operator import itemgetter
from typing import Any

import lmdb
import numpy as np
from numpy.typing import NDArray

from qbli_faiss.errors import DamageError
from qbli_faiss.models.entry import Entry, Fingerprint
from qbli_faiss.storage.checksums import (
    compute_checksum,
    compute_text_checksum,
    strip_checksum,
    strip_checksums,
)
from qbli_faiss.storage.segment_files import SegmentManifest
from qbli_faiss.storage.serialization import (
    CURRENT_FORMAT_VERSION,
    DEFAULT_EXTRACTOR_VERSION,
    ENTRY_KEYS,
    FINGERPRINT_KEYS,
    SEGMENT_KEYS,
    STATE_KEYS,
    ExtractorVersions,
    check_format_version,
    deserialize_fields,
    serialize_fields,
)

# The first byte of a key is the record type.
STATE_KEY = b"s"
EXTRACTOR_VERSIONS_KEY = b"v"  # not in the state record, where release 0.1.0 fails on an unknown key
OUTDATED_BITMAP_KEY = b"o"
ID_PREFIX = b"i"
ENTRY_PREFIX = b"e"
MANIFEST_PREFIX = b"m"
DELETION_BITMAP_PREFIX = b"d"
PENDING_PREFIX = b"p"
FIELD_PREFIX = b"f"
POSTING_PREFIX = b"t"

MAX_SCAN_BATCH_RECORDS = 512
MAX_KEY_BYTES = 511  # LMDB's limit
KEY_HASH_BYTES = 16

type Mask = NDArray[np.bool_]


@dataclass
class SegmentState:
    """The catalog record of a segment. Segments cover disjoint, ascending ranges of row ids."""

    name: str
    first_row_id: int
    row_count: int
    deleted_row_count: int = 0

    @property
    def live_row_count(self) -> int:
        """The number of rows that are not deleted."""
        return self.row_count - self.deleted_row_count


@dataclass
class CatalogState:
    """The root record of a store, rewritten by every commit."""

    settings: dict[str, Any]
    columns: list[dict[str, Any]]
    extractor_versions: ExtractorVersions
    segments: list[SegmentState] = field(default_factory=list)
    pending_row_ids: list[int] = field(default_factory=list)
    roots: list[str] = field(default_factory=list)  # base directories of relative sources, newest first
    entry_count: int = 0
    next_row_id: int = 0
    next_segment_number: int = 1
    format_version: int = CURRENT_FORMAT_VERSION  # as read; every commit writes the current one

    def get_row_range(self, segment: SegmentState) -> tuple[int, int]:
        """Return the half-open range of row ids from `segment` to the next segment or pending row."""
        start = segment.first_row_id
        later_starts = (other.first_row_id for other in self.segments if other.first_row_id > start)
        pending_start = self.pending_row_ids[0] if self.pending_row_ids else self.next_row_id
        return start, next(later_starts, pending_start)


def encode_text_key(prefix: bytes, text: str, max_bytes: int = MAX_KEY_BYTES) -> bytes:
    """Return an order-preserving key. One that reaches `max_bytes` is truncated and ends in its hash."""
    key = prefix + text.encode(errors="surrogatepass")
    if len(key) < max_bytes:
        return key
    return key[: max_bytes - KEY_HASH_BYTES] + hashlib.sha256(key).digest()[:KEY_HASH_BYTES]


def encode_id_key(id: str) -> bytes:
    """Return the key of an entry id in the id index. Entries are listed in the order of these keys."""
    return encode_text_key(ID_PREFIX, id)


def encode_segment_keys(segment_name: str) -> tuple[bytes, bytes]:
    """Return the keys of a segment's manifest and deletion bitmap."""
    return encode_text_key(MANIFEST_PREFIX, segment_name), encode_text_key(
        DELETION_BITMAP_PREFIX, segment_name
    )


def _encode_row_key(prefix: bytes, row_id: int) -> bytes:
    return prefix + row_id.to_bytes(8)


_json_encoder = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False)
_decode_json_prefix = json.JSONDecoder().raw_decode


def _encode_json(value: object) -> bytes:
    return _json_encoder.encode(value).encode(errors="surrogatepass")


def _decode_json(value: bytes) -> Any:
    """Like `json.loads`, without its encoding detection and whitespace matching, which double the time."""
    text = value.decode(errors="surrogatepass")
    record, end = _decode_json_prefix(text)
    if end != len(text):
        raise ValueError("data follows the JSON value")
    return record


class Catalog:
    """Typed access to one LMDB transaction.

    Reading a corrupt record, or a required record that is missing, raises `DamageError`.

    Attributes:
        transaction: The underlying transaction, whose values include their checksums.
        name: The path of the store, for error messages.
        has_checksums: False in format 1. `get_state` sets it from the state record.
    """

    def __init__(self, transaction: lmdb.Transaction, name: str) -> None:
        self.transaction = transaction
        self.name = name
        self.has_checksums = True

    def find_record(self, key: bytes) -> bytes | None:
        """Return the verified value of a record, or None if `key` is absent."""
        stored_value = self.transaction.get(key)
        return None if stored_value is None else self._verify_record(key, bytes(stored_value))

    def put_record(self, key: bytes, value: bytes) -> None:
        """Write a record with its checksum."""
        self.transaction.put(key, value + compute_checksum(key, value))

    def scan_prefix(self, prefix: bytes, start: bytes = b"") -> Iterator[tuple[bytes, bytes]]:
        """Yield the keys that have `prefix` with their verified values, in key order, from key `start`."""
        cursor = self.transaction.cursor()
        if cursor.set_range(start or prefix):
            for key, stored_value in cursor:
                if key[: len(prefix)] != prefix:
                    return
                yield (key := bytes(key)), self._verify_record(key, bytes(stored_value))

    def scan_range(self, start: bytes, stop: bytes) -> Iterator[tuple[list[bytes], list[bytes]]]:
        """Yield batches of the keys from `start` to `stop`, exclusive, and of their verified values.

        No Python code runs per record, because a numeric range can span a million.
        """
        cursor, batch_size = self.transaction.cursor(), 2
        records = iter(cursor if cursor.set_range(start) else ())
        while batch := list(islice(records, batch_size)):
            keys, values = (list(map(bytes, map(itemgetter(n), batch))) for n in (0, 1))
            count = bisect_left(keys, stop)
            keys, values = keys[:count], values[:count]
            if self.has_checksums:
                stripped = strip_checksums(keys, values)
                values = (
                    list(map(self._verify_record, keys, values, strict=True))
                    if stripped is None
                    else stripped
                )
            yield keys, values
            if count < len(batch):
                return
            batch_size = min(4 * batch_size, MAX_SCAN_BATCH_RECORDS)

    def iter_corrupt_keys(self) -> Iterator[bytes]:
        """Yield the key of each record that fails its checksum, except the state, which `get_state` verifies.

        Raises:
            DamageError: A corrupt branch page hides a record from lookups.
        """
        for stored_key, stored_value in self.transaction.cursor():
            key = bytes(stored_key)
            if self.transaction.get(key) is None:
                raise self._make_damage_error(key, "is unreachable")
            if self.has_checksums and key != STATE_KEY and strip_checksum(key, bytes(stored_value)) is None:
                yield key

    def add_checksums(self) -> None:
        """Append a checksum to each format 1 record."""
        state, cursor = self.get_state(), self.transaction.cursor()
        has_record = cursor.first()
        while has_record:
            key, value = map(bytes, cursor.item())
            cursor.put(key, value + compute_checksum(key, value))
            has_record = cursor.next()
        self.has_checksums = True
        self.put_state(state)

    def delete_prefix(self, prefix: bytes) -> None:
        """Delete every record whose key has `prefix`."""
        cursor = self.transaction.cursor()
        while cursor.set_range(prefix) and cursor.key()[: len(prefix)] == prefix:
            cursor.delete()

    def get_state(self) -> CatalogState:
        """Return a mutable copy of the state, or raise `CollectionError` if its format is unsupported."""
        try:
            record = self._read_state_record()
            check_format_version(self.name, format_version := record.pop("format"))
            record["segments"] = [
                SegmentState(**deserialize_fields(segment, SEGMENT_KEYS)) for segment in record["segments"]
            ]
            has_versions = self.has_checksums or self.find_record(EXTRACTOR_VERSIONS_KEY) is not None
            recorded_versions = self._get_json(EXTRACTOR_VERSIONS_KEY) if has_versions else {}
            names = (column["name"] for column in record["columns"])
            versions = {name: recorded_versions.get(name, DEFAULT_EXTRACTOR_VERSION) for name in names}
            fields = deserialize_fields(record, STATE_KEYS)
            return CatalogState(**fields, extractor_versions=versions, format_version=format_version)
        except ValueError, KeyError, TypeError:
            raise self._make_damage_error(STATE_KEY, "is corrupt") from None

    def put_state(self, state: CatalogState) -> None:
        """Write `state` in the current format."""
        record = serialize_fields(state, STATE_KEYS)
        record["segments"] = [serialize_fields(segment, SEGMENT_KEYS) for segment in state.segments]
        value = _encode_json(record | {"format": CURRENT_FORMAT_VERSION})
        # Release 0.1.0 ignores text after the JSON object, so it reads the format and asks for an upgrade.
        self.transaction.put(STATE_KEY, value + compute_text_checksum(STATE_KEY, value))
        self._put_json(EXTRACTOR_VERSIONS_KEY, state.extractor_versions)

    def get_row_id(self, id: str) -> int | None:
        """Return the row id of an entry, or None if `id` is absent."""
        value = self.find_record(encode_id_key(id))
        return None if value is None else int.from_bytes(value)

    def has_row(self, row_id: int) -> bool:
        """Return whether `row_id` is live."""
        return self.transaction.get(_encode_row_key(ENTRY_PREFIX, row_id)) is not None

    def iter_row_ids_by_entry_id(self, after: str | None = None) -> Iterator[int]:
        """Yield the live row ids in order of entry id, starting after the entry id `after`."""
        start = b"" if after is None else encode_id_key(after)
        return (int.from_bytes(value) for key, value in self.scan_prefix(ID_PREFIX, start) if key != start)

    def iter_row_ids(self, start: int = 0, stop: int | None = None) -> Iterator[int]:
        """Yield the live row ids in the range [start, stop), in ascending order."""
        records = self.scan_prefix(ENTRY_PREFIX, _encode_row_key(ENTRY_PREFIX, start))
        row_ids = (int.from_bytes(key[1:]) for key, _ in records)
        return row_ids if stop is None else takewhile(stop.__gt__, row_ids)

    def get_entry(self, row_id: int) -> Entry:
        """Return the entry of a live row."""
        record = self._get_json(key := _encode_row_key(ENTRY_PREFIX, row_id))
        try:
            id, metadata, source, width, height, page, pages, (version, size, mtime_ns, digest) = record
        except ValueError, TypeError:
            raise self._make_damage_error(key, "is corrupt") from None
        return Entry(
            id=id,
            metadata=metadata,
            source=id if source is True else source,
            width=width,
            height=height,
            page=page,
            pages=pages,
            fingerprint=Fingerprint(version=version, size=size, mtime_ns=mtime_ns, digest=digest),
        )

    def find_entry(self, id: str) -> Entry | None:
        """Return the entry with `id`, or None if it is absent."""
        row_id = self.get_row_id(id)
        return None if row_id is None else self.get_entry(row_id)

    def put_entry(self, row_id: int, entry: Entry) -> None:
        """Write the entry record and its id index record."""
        record = serialize_fields(entry, ENTRY_KEYS)
        if entry.source == entry.id:
            record["source"] = True  # avoids storing a long path twice
        fingerprint = list(serialize_fields(entry.fingerprint, FINGERPRINT_KEYS).values())
        self._put_json(_encode_row_key(ENTRY_PREFIX, row_id), [*record.values(), fingerprint])
        self.put_record(encode_id_key(entry.id), row_id.to_bytes(8))

    def delete_entry(self, row_id: int, id: str) -> None:
        """Delete the entry record and its id index record."""
        self.transaction.delete(_encode_row_key(ENTRY_PREFIX, row_id))
        self.transaction.delete(encode_id_key(id))

    def get_manifest(self, segment_name: str) -> SegmentManifest:
        """Return the file sizes and checksums of a segment."""
        manifest: SegmentManifest = self._get_json(encode_text_key(MANIFEST_PREFIX, segment_name))
        return manifest

    def put_manifest(self, segment_name: str, manifest: SegmentManifest) -> None:
        """Write the file sizes and checksums of a segment."""
        self._put_json(encode_text_key(MANIFEST_PREFIX, segment_name), manifest)

    def delete_segment(self, segment_name: str) -> None:
        """Delete the manifest and the deletion bitmap of a segment, but not its files."""
        for key in encode_segment_keys(segment_name):
            self.transaction.delete(key)

    def get_live_mask(self, segment: SegmentState) -> Mask:
        """Return a writable mask of shape (segment.row_count,) that is False for deleted rows."""
        if not segment.deleted_row_count:
            return np.ones(segment.row_count, bool)
        bitmap = self._get_bytes(encode_text_key(DELETION_BITMAP_PREFIX, segment.name))
        return np.unpackbits(~np.frombuffer(bitmap, np.uint8), count=segment.row_count).view(np.bool_)

    def put_live_mask(self, segment: SegmentState, live_mask: Mask) -> None:
        """Write the deletion bitmap of `segment`, and update `segment.deleted_row_count`."""
        segment.deleted_row_count = segment.row_count - int(live_mask.sum())
        key = encode_text_key(DELETION_BITMAP_PREFIX, segment.name)
        self.put_record(key, np.packbits(~live_mask).tobytes())

    def get_outdated_mask(self, row_count: int) -> Mask:
        """Return a writable mask of shape (row_count,), by row id, of the live rows marked as outdated."""
        mask = np.zeros(row_count, bool)
        bits = np.unpackbits(np.frombuffer(self.find_record(OUTDATED_BITMAP_KEY) or b"", np.uint8))
        mask[: len(bits)] = bits[:row_count]
        return mask

    def put_outdated_mask(self, mask: Mask) -> None:
        """Write the bitmap of outdated rows, or delete it if there are none."""
        if bitmap := np.packbits(mask).tobytes().rstrip(b"\0"):
            self.put_record(OUTDATED_BITMAP_KEY, bitmap)
        else:
            self.transaction.delete(OUTDATED_BITMAP_KEY)

    def has_outdated_rows(self) -> bool:
        """Return whether any row is marked as outdated."""
        return bool(self.transaction.cursor().set_key(OUTDATED_BITMAP_KEY))

    def get_pending_value(self, row_id: int, column: str) -> bytes:
        """Return one column value of a pending row."""
        return self._get_bytes(_encode_row_key(PENDING_PREFIX, row_id) + column.encode())

    def put_pending_value(self, row_id: int, column: str, value: bytes) -> None:
        """Write one column value of a pending row."""
        self.put_record(_encode_row_key(PENDING_PREFIX, row_id) + column.encode(), value)

    def delete_pending_values(self, row_id: int) -> None:
        """Delete every column value of a pending row."""
        self.delete_prefix(_encode_row_key(PENDING_PREFIX, row_id))

    def _read_state_record(self) -> Any:
        """Verify the checksum before the format version is read, which could itself be corrupt."""
        if (stored_value := self.transaction.get(STATE_KEY)) is None:
            raise self._make_damage_error(STATE_KEY, "is missing")
        head, closing_brace, checksum = bytes(stored_value).rpartition(b"}")
        value, self.has_checksums = head + closing_brace, bool(checksum)
        if checksum and checksum != compute_text_checksum(STATE_KEY, value):
            raise self._make_damage_error(STATE_KEY, "does not match its checksum")
        return _decode_json(value)

    def _verify_record(self, key: bytes, stored_value: bytes) -> bytes:
        value = strip_checksum(key, stored_value) if self.has_checksums else stored_value
        if value is None:
            raise self._make_damage_error(key, "does not match its checksum")
        return value

    def _get_bytes(self, key: bytes) -> bytes:
        if (value := self.find_record(key)) is None:
            raise self._make_damage_error(key, "is missing")
        return value

    def _get_json(self, key: bytes) -> Any:
        try:
            return _decode_json(self._get_bytes(key))
        except ValueError:
            raise self._make_damage_error(key, "is corrupt") from None

    def _put_json(self, key: bytes, value: object) -> None:
        self.put_record(key, _encode_json(value))

    def _make_damage_error(self, key: bytes, problem: str) -> DamageError:
        advice = "Run `qbli check --repair`, or restore a backup."
        return DamageError(f"{self.name}: catalog record {key!r:.80} {problem}", advice)
