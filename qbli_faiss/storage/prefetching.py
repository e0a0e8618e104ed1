"""Asynchronous reads of the scattered parts of a memory-mapped array that a search is about to use.

A page fault blocks for one disk read, and reads up to 512 KB around it. Advice queues many small reads at
once, which is about 50 times as fast on an SSD, but costs a system call for each range.
"""

import mmap
import resource
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A smaller file has been read for its checksum.
MIN_PREFETCHED_BYTES = 1 << 22
# The first sample is small, because each miss blocks. Together they detect a miss rate of a few percent.
SAMPLE_SIZES = (2, 32)


def prefetch_ranges(array: NDArray[Any], starts: NDArray[np.int64], stops: NDArray[np.int64]) -> None:
    """Start reading each `array[start:stop]`, unless a sample shows that they are in the page cache."""
    if not starts.size or not (mapping := _find_mapping(array)):
        return
    first_elements = array.reshape(len(array), -1)[:, 0]
    for sample_size in SAMPLE_SIZES:
        fault_count = _get_major_fault_count()
        first_elements[starts.flat[:: starts.size // sample_size + 1].clip(max=len(array) - 1)]
        if _get_major_fault_count() > fault_count:
            for start, stop in zip(starts.ravel().tolist(), stops.ravel().tolist(), strict=True):
                _advise_range(mapping, array, start, stop)
            return


def prefetch_range(array: NDArray[Any], start: int, stop: int) -> None:
    """Start reading `array[start:stop]`, so that using it reads no other pages."""
    if mapping := _find_mapping(array):
        _advise_range(mapping, array, start, stop)


def _advise_range(mapping: mmap.mmap, array: NDArray[Any], start: int, stop: int) -> None:
    if start < (stop := min(stop, len(array))):
        item_bytes = array.strides[0]
        offset = len(mapping) - (len(array) - start) * item_bytes
        padding = offset % mmap.PAGESIZE
        mapping.madvise(mmap.MADV_WILLNEED, offset - padding, padding + (stop - start) * item_bytes)


def _find_mapping(array: NDArray[Any]) -> mmap.mmap | None:
    """Return the memory map that `array` views up to its end, or None if it is small or in memory."""
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    return base if isinstance(base, mmap.mmap) and array.nbytes >= MIN_PREFETCHED_BYTES else None


def _get_major_fault_count() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt
