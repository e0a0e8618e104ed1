"""A column of up to 512 binary local descriptors per row, with a multi-probe hash index.

Each segment uses as many hash bits as keep its inverted lists short. There is no visual vocabulary to train,
so descriptors are comparable across segments and shards. `binary_format` describes the stored layout.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from qbli_faiss.storage.columns.base import Positions
from qbli_faiss.storage.columns.binary_format import (
    MAX_RECORDS_PER_ROW,
    RECORD_BYTES,
    BinaryDescriptorData,
    InvertedLists,
)
from qbli_faiss.storage.columns.blob import BlobColumn, BlobData
from qbli_faiss.storage.file_headers import encode_npy_header
from qbli_faiss.storage.segment_files import SegmentFiles
lazy from qbli_faiss.storage.columns.multi_probe import build_inverted_lists  # loads numba

type Tags = NDArray[np.uint32]


@dataclass(frozen=True)
class BinaryDescriptorColumn:
    """A `Column` whose value is a sequence of descriptor records."""

    name: str
    kind: str = "points"

    @staticmethod
    def is_valid_value(value: bytes) -> bool:
        """Return whether `value` consists of at most `MAX_RECORDS_PER_ROW` complete records."""
        return len(value) % RECORD_BYTES == 0 and len(value) <= MAX_RECORDS_PER_ROW * RECORD_BYTES

    def build_in_memory(self, values: Iterable[bytes]) -> BinaryDescriptorData:
        """Concatenate one value per row, and defer indexing until the first search."""
        blobs = BlobColumn(self.name).build_in_memory(values)
        get_inverted_lists = cache(partial(_build_lists_in_memory, blobs))
        return BinaryDescriptorData(blobs.offsets, blobs.payload, get_inverted_lists)

    def build_subset(self, data: BlobData, positions: Positions) -> tuple[BinaryDescriptorData, int]:
        """Return data of the rows at `positions` that can only be searched, and its size in bytes.

        It shares the records of `data`, because a search reads only the start offset of a row.
        """
        lists = self.build_in_memory(list(map(data.get_value, positions.tolist()))).get_inverted_lists()
        offsets = data.offsets[positions]
        offsets.flags.writeable = False
        return BinaryDescriptorData(offsets, data.payload, lambda: lists), sum(
            array.nbytes for array in lists
        )

    def open(self, files: SegmentFiles) -> BinaryDescriptorData:
        """Memory-map the records and the inverted lists."""
        blobs = BlobColumn(self.name).open(files)
        list_offsets = files.map_array(f"{self.name}.starts.npy", has_offsets=True)
        postings = files.map_array(f"{self.name}.postings.npy")
        return BinaryDescriptorData(blobs.offsets, blobs.payload, lambda: (list_offsets, postings))

    def write(self, files: SegmentFiles, sources: Sequence[tuple[BinaryDescriptorData, Positions]]) -> None:
        """Write the records, then stream the inverted lists built from the written file."""
        BlobColumn(self.name).write(files, sources)
        list_offsets, posting_chunks = build_inverted_lists(BlobColumn(self.name).open(files))
        files.write_array(f"{self.name}.starts.npy", list_offsets)
        header = encode_npy_header(np.uint64, (list_offsets[-1],))
        files.write_file(f"{self.name}.postings.npy", chain([header], posting_chunks))


def _build_lists_in_memory(blobs: BlobData) -> InvertedLists:
    blobs.offsets.flags.writeable = False  # like memory-mapped arrays, so that numba compiles one signature
    list_offsets, posting_chunks = build_inverted_lists(blobs)
    postings = np.concatenate(list(posting_chunks))
    postings.flags.writeable = False
    return list_offsets, postings
