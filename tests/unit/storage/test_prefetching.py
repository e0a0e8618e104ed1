"""Read advice for memory-mapped arrays."""

import mmap
from itertools import count

import numpy as np
import pytest

from qbli_faiss.storage import prefetching

HEADER_BYTES, ROW_BYTES = 128, 16
ROW_COUNT = prefetching.MIN_PREFETCHED_BYTES // ROW_BYTES


class RecordingMap(mmap.mmap):
    def madvise(self, option, start, length):
        super().madvise(option, start, length)
        self.ranges.append((start, start + length))


@pytest.fixture
def mapping():
    mapping = RecordingMap(-1, HEADER_BYTES + ROW_COUNT * ROW_BYTES)
    mapping.ranges = []
    return mapping


@pytest.mark.parametrize("is_cold", [True, False])
def test_only_cold_ranges_are_advised(mapping, monkeypatch, is_cold):
    monkeypatch.setattr(prefetching, "_get_major_fault_count", count(0, int(is_cold)).__next__)
    array = np.ndarray(ROW_COUNT * ROW_BYTES, np.uint8, mapping, HEADER_BYTES).view("<u4").reshape(-1, 4)
    row = mmap.PAGESIZE // ROW_BYTES

    prefetching.prefetch_ranges(
        array, np.array([row, 7, ROW_COUNT - 1]), np.array([row + 2, 7, ROW_COUNT + 5])
    )

    expected = [
        (mmap.PAGESIZE, mmap.PAGESIZE + HEADER_BYTES + 2 * ROW_BYTES),
        (ROW_COUNT * ROW_BYTES, len(mapping)),
    ]
    assert mapping.ranges == (expected if is_cold else [])
