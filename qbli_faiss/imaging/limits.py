"""Pixel, page and byte limits on one input, checked before memory is allocated."""

import os
import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

from qbli_faiss.errors import ImageError

MAX_PIXELS = 1_000_000_000  # Per page. Pillow allocates 4 GB for a color page of this size.
MAX_PAGES = 1000  # Per file; the length of a long book.
MAX_TOTAL_PIXELS = 10_000_000_000  # Per file; admits MAX_PAGES pages of A4 at 300 dpi.
MAX_STREAM_BYTES = 2**31  # File objects and pipes are buffered in memory; files on disk are not.
MAX_CONCURRENT_PAGE_PIXELS = 100_000_000  # 400 MB. A larger page on every core would exhaust memory.
MAX_PNG_CHUNK_BYTES = 2**26  # A decompressed text or ICC chunk; Pillow's limit on all text together.
_PILLOW_BYTES_PER_PIXEL = 4


class ForkSafeLock:
    """A reentrant lock that is reset in a forked child, where its owning thread does not exist.

    It is reentrant because the garbage collector can finalize an abandoned generator in the owning thread.
    """

    def __init__(self) -> None:
        self._reset_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset_lock)

    def _reset_lock(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


_LARGE_PAGE_LOCK = ForkSafeLock()
_NO_LOCK = nullcontext()


def limit_page_memory(
    size: tuple[int, int], bytes_per_pixel: int = _PILLOW_BYTES_PER_PIXEL
) -> AbstractContextManager[None]:
    """Return a context manager that serializes the decoding of pages above `MAX_CONCURRENT_PAGE_PIXELS`.

    A pixel of more than 4 bytes counts as proportionally more pixels.

    Raises:
        ImageError: `size`, as (width, height), exceeds `MAX_PIXELS`.
    """
    check_page_size(size)
    pixel_count = size[0] * size[1] * max(1, bytes_per_pixel / _PILLOW_BYTES_PER_PIXEL)
    if pixel_count > MAX_PIXELS:
        raise ImageError(
            f"{size[0]} x {size[1]} at {bytes_per_pixel} bytes per pixel exceeds the limit of "
            f"{MAX_PIXELS * _PILLOW_BYTES_PER_PIXEL:,} bytes; reduce the resolution"
        )
    return _LARGE_PAGE_LOCK if pixel_count > MAX_CONCURRENT_PAGE_PIXELS else _NO_LOCK


def check_page_size(size: tuple[int, int]) -> None:
    """Raise `ImageError` if a page of (width, height) exceeds `MAX_PIXELS`."""
    width, height = size
    if width * height > MAX_PIXELS:
        raise ImageError(
            f"{width} x {height} exceeds the limit of {MAX_PIXELS:,} pixels; reduce the resolution"
        )


def check_page_count(page_count: int) -> None:
    """Raise `ImageError` if `page_count` exceeds `MAX_PAGES`."""
    if page_count > MAX_PAGES:
        raise ImageError(f"the file exceeds the limit of {MAX_PAGES:,} pages; split it")


def check_total_pixels(page_sizes: Iterable[tuple[int, int]]) -> None:
    """Raise `ImageError` if the pages together exceed `MAX_TOTAL_PIXELS`."""
    pixel_count = sum(width * height for width, height in page_sizes)
    if pixel_count > MAX_TOTAL_PIXELS:
        raise ImageError(
            f"the total of {pixel_count:,} pixels exceeds the limit of {MAX_TOTAL_PIXELS:,}; split the file"
        )
