"""The checksums of catalog records: a CRC-32 of the key and the value, appended to the value."""

from operator import itemgetter
from zlib import crc32

CHECKSUM_BYTES = 4


def compute_checksum(key: bytes, value: bytes) -> bytes:
    """Return the checksum of a record. It covers `key`, so a value is not valid under another key."""
    return crc32(value, crc32(key)).to_bytes(CHECKSUM_BYTES)


def strip_checksum(key: bytes, stored_value: bytes) -> bytes | None:
    """Return `stored_value` without its checksum, or None if they do not match."""
    value = stored_value[:-CHECKSUM_BYTES]
    return value if compute_checksum(key, value) == stored_value[-CHECKSUM_BYTES:] else None


def strip_checksums(keys: list[bytes], stored_values: list[bytes]) -> list[bytes] | None:
    """Like `strip_checksum` for many records. Return None if any does not match."""
    values = list(map(itemgetter(slice(-CHECKSUM_BYTES)), stored_values))
    stored_checksums = map(int.from_bytes, map(itemgetter(slice(-CHECKSUM_BYTES, None)), stored_values))
    checksums = map(crc32, values, map(crc32, keys), strict=True)
    return values if list(checksums) == list(stored_checksums) else None


def compute_text_checksum(key: bytes, value: bytes) -> bytes:
    """Return the checksum as hexadecimal digits, for a record that must remain valid UTF-8."""
    return compute_checksum(key, value).hex().encode()
