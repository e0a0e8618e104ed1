"""Repair of a JPEG file that has all its data but no end marker."""

import io
import re
from collections import defaultdict

from PIL.JpegImagePlugin import JpegImageFile

from qbli_faiss.errors import ImageError

_END_MARKER = b"\xff\xd9"
_SEGMENT_PATTERN = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
# Arbitrary scan data. Each restart marker precedes a copy, so it is decoded after any restart interval too.
_SCAN_DATA = bytes(index * 151 % 255 for index in range(1, 256))
_PADDING = _SCAN_DATA + b"".join(bytes([0xFF, marker]) + _SCAN_DATA for marker in range(0xD0, 0xD8))


def append_end_marker(data: bytes) -> bytes:
    """Return `data` with an end marker, or raise `ImageError` if image data is missing too.

    libjpeg silently fills in missing blocks. None is missing if padding before the marker changes no pixel.
    """
    data = data.rstrip(b"\xff")
    unpadded, padded = (
        JpegImageFile(io.BytesIO(data + padding + _END_MARKER)) for padding in (b"", _PADDING)
    )
    if not _has_all_scans(data, len(unpadded.getbands())) or unpadded.tobytes() != padded.tobytes():
        raise ImageError("the file is truncated")
    return data + _END_MARKER


def _has_all_scans(data: bytes, component_count: int) -> bool:
    """Return whether the scan headers cover the lowest bit of all 64 coefficients of every component."""
    coefficients: defaultdict[int, set[int]] = defaultdict(set)
    position = 0
    while match := _SEGMENT_PATTERN.search(data, position):
        position = match.start(2) + max(2, int.from_bytes(match[2]))
        if position >= len(data):
            return False
        if match[1] == b"\xda":
            *selectors, first, last, bit_positions = data[match.end() + 1 : position]
            if not bit_positions & 0x0F:
                for component in selectors[::2]:
                    coefficients[component].update(range(first, last + 1))
    return sum(len(indexes) == 64 for indexes in coefficients.values()) == component_count
