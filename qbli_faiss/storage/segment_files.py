"""The files of one segment: immutable, synced, checksummed and memory-mapped."""

import mmap
import os
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qbli_faiss.errors import DamageError
from qbli_faiss.storage.bounded_cache import Budget
from qbli_faiss.storage.file_headers import encode_npy_header, parse_npy_header

# File name -> [size in bytes, CRC-32 of the file, CRC-32 of its last CHECKSUM_TAIL_BYTES].
type SegmentManifest = dict[str, list[int]]

# A copy writes a file sequentially, so the tail reveals an incomplete copy even if its size is preallocated.
CHECKSUM_TAIL_BYTES = 1 << 16
# Files up to this size get a full checksum before use, which costs under a millisecond.
MAX_FULL_CHECKSUM_BYTES = 1 << 22
READ_BLOCK_BYTES = 1 << 20
# The memory maps of the columns of all segments in this process: half of Linux's default vm.max_map_count.
MAP_BUDGET = Budget(32_768)


def _compute_checksum(path: Path, start_offset: int) -> int:
    checksum = 0
    with path.open("rb", buffering=0) as file:
        file.seek(start_offset)
        while block := file.read(READ_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _compute_tail_checksum(path: Path, size: int) -> int:
    return _compute_checksum(path, max(0, size - CHECKSUM_TAIL_BYTES))


class SegmentFiles:
    """A segment directory with its manifest. A file that fails verification raises `DamageError`.

    Args:
        directory: The segment directory.
        manifest: The expected sizes and checksums. Writing a file adds its record.
        verify_full_checksum: Verify large files entirely before use, instead of only their tails.
    """

    def __init__(
        self, directory: Path, manifest: SegmentManifest, *, verify_full_checksum: bool = False
    ) -> None:
        self.directory = directory
        self.manifest = manifest
        self._verify_full_checksum = verify_full_checksum
        self._partly_verified_names: set[str] = set()

    def write_file(self, name: str, chunks: Iterable[bytes | NDArray[Any]]) -> None:
        """Create and sync a file, and record it in the manifest."""
        path, checksum = self.directory / name, 0
        with path.open("xb") as file:
            for chunk in chunks:
                data = chunk if isinstance(chunk, bytes) else chunk.reshape(-1).view(np.uint8).data
                file.write(data)
                checksum = zlib.crc32(data, checksum)
            file.flush()
            os.fsync(file.fileno())
            size = file.tell()
        self.manifest[name] = [size, checksum, _compute_tail_checksum(path, size)]

    def write_array(self, name: str, array: NDArray[Any]) -> None:
        """Write `array` as a .npy file."""
        self.write_file(name, [encode_npy_header(array.dtype, array.shape), np.ascontiguousarray(array)])

    def load_file[Result](
        self, name: str, is_header_valid: Callable[[memoryview], bool], load: Callable[[str], Result]
    ) -> Result:
        """Verify a file, and return the result of `load` for its path.

        A large file gets a full checksum only if `is_header_valid` rejects its content.
        """
        if self._verify_before_use(name):
            with self._map_file(name) as content, memoryview(content) as view:
                is_valid = is_header_valid(view)
            if not is_valid:
                self.verify_file(name)
        try:
            return load(str(self.directory / name))
        except RuntimeError:
            self.verify_file(name)
            raise

    def map_array(self, name: str, *, has_offsets: bool = False) -> NDArray[Any]:
        """Verify a .npy file and memory-map it read-only.

        Args:
            name: The file name.
            has_offsets: Verify the whole file, because kernels use its values as unchecked array indexes.
        """
        if has_offsets:
            self.verify_file(name)
        else:
            self._verify_before_use(name)
        content = self._map_file(name)
        if not (header := parse_npy_header(content)):
            raise self._make_damage_error(name, "has a corrupt header")
        return np.ndarray(header.shape, header.dtype, content, header.offset)

    def verify_partly_verified_files(self) -> None:
        """Check the full checksum of each file in use that has not had it checked."""
        for name in sorted(self._partly_verified_names):
            self.verify_file(name)
            self._partly_verified_names.discard(name)

    def verify_size(self, name: str) -> None:
        """Check that a file exists and has its recorded size."""
        try:
            size = (self.directory / name).stat().st_size
        except FileNotFoundError:
            raise self._make_damage_error(name, "is missing") from None
        if size != (expected_size := self.manifest[name][0]):
            raise self._make_damage_error(name, f"has {size:,} bytes, expected {expected_size:,}")

    def verify_file(self, name: str, *, tail_only: bool = False) -> None:
        """Check the size of a file, and the checksum of either its tail or its entire content."""
        self.verify_size(name)
        path, (size, checksum, tail_checksum) = self.directory / name, self.manifest[name]
        if tail_only:
            is_intact = _compute_tail_checksum(path, size) == tail_checksum
        else:
            is_intact = _compute_checksum(path, 0) == checksum
        if not is_intact:
            raise self._make_damage_error(name, "does not match its checksum")

    def _verify_before_use(self, name: str) -> bool:
        """Verify a file, and return whether that covered only its tail."""
        tail_only = self.manifest[name][0] > MAX_FULL_CHECKSUM_BYTES and not self._verify_full_checksum
        self.verify_file(name, tail_only=tail_only)
        if tail_only:
            self._partly_verified_names.add(name)
        return tail_only

    def _map_file(self, name: str) -> mmap.mmap:
        """Unlike `np.load`, this keeps no file descriptor open."""
        with (self.directory / name).open("rb", buffering=0) as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False)

    def _make_damage_error(self, name: str, problem: str) -> DamageError:
        advice = "Copy the collection again, or run `qbli check --repair`."
        return DamageError(f"{self.directory / name} {problem}", advice)
