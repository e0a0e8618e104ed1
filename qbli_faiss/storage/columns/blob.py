"""A column of variable-length byte strings."""

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from qbli_faiss.storage.columns.base import Positions
from qbli_faiss.storage.file_headers import encode_npy_header
from qbli_faiss.storage.segment_files import SegmentFiles

COPY_CHUNK_BYTES = 1 << 22  # small enough to stay in the CPU cache between the write and the checksum


@dataclass(frozen=True)
class BlobData:
    """Concatenated values: the row at position i is `payload[offsets[i] : offsets[i + 1]]`."""

    offsets: NDArray[np.int64]
    payload: NDArray[np.uint8]

    def get_value(self, position: int) -> bytes:
        """Return a copy of the value at `position`."""
        return self.payload[self.offsets[position] : self.offsets[position + 1]].tobytes()

    def get_values(self, start: int, stop: int) -> list[bytes]:
        """Return the values at the positions in `range(start, stop)`."""
        return list(map(self.get_value, range(start, stop)))

    def iter_chunks(self, positions: Positions) -> Iterator[NDArray[np.uint8]]:
        """Yield the concatenated values at `positions` as views of at most `COPY_CHUNK_BYTES`."""
        for run in np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1):
            if len(run):
                run_bytes = self.payload[self.offsets[run[0]] : self.offsets[run[-1] + 1]]
                for start in range(0, len(run_bytes), COPY_CHUNK_BYTES):
                    yield run_bytes[start : start + COPY_CHUNK_BYTES]


@dataclass(frozen=True)
class BlobColumn:
    """A `Column` of opaque values, with no search index."""

    name: str
    kind: str = "blobs"

    def build_in_memory(self, values: Iterable[bytes]) -> BlobData:
        """Concatenate one value per row."""
        buffer = io.BytesIO()  # unlike `bytes.join`, it does not hold all of `values` at once
        offsets = _compute_offsets(list(map(buffer.write, values)))
        return BlobData(offsets, np.frombuffer(buffer.getvalue(), np.uint8))

    def open(self, files: SegmentFiles) -> BlobData:
        """Memory-map the offsets and the payload."""
        return BlobData(
            files.map_array(f"{self.name}.offsets.npy", has_offsets=True), files.map_array(f"{self.name}.npy")
        )

    def write(self, files: SegmentFiles, sources: Sequence[tuple[BlobData, Positions]]) -> None:
        """Write the offsets, then stream the payload without copying it in memory."""
        lengths = np.concatenate([np.diff(data.offsets)[positions] for data, positions in sources])
        offsets = _compute_offsets(lengths)
        chunks = (chunk for data, positions in sources for chunk in data.iter_chunks(positions))
        files.write_array(f"{self.name}.offsets.npy", offsets)
        files.write_file(f"{self.name}.npy", chain([encode_npy_header(np.uint8, (offsets[-1],))], chunks))


def _compute_offsets(lengths: Sequence[int] | NDArray[np.int64]) -> NDArray[np.int64]:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
