"""The record and posting formats that the binary descriptor column and its search kernels share.

A record is a 96-bit descriptor followed by an opaque 32-bit tag. The low bits of a descriptor are its hash
key, which selects an inverted list. A posting is a uint64 with, from the least significant bit:

- 32 check bits: the descriptor bits that follow the hash key;
- `RECORD_INDEX_BITS` bits: the index of the record in its row;
- the position of the row in its segment.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from qbli_faiss.storage.columns.blob import BlobData

DESCRIPTOR_BITS, RECORD_BYTES = 96, 16
RECORD_INDEX_BITS = 9
MAX_RECORDS_PER_ROW = 1 << RECORD_INDEX_BITS

# The start offset of each list, followed by the posting count; and the concatenated postings.
type InvertedLists = tuple[NDArray[np.uint32], NDArray[np.uint64]]


@dataclass(frozen=True)
class BinaryDescriptorData(BlobData):
    """The binary descriptors of one segment. In memory, the inverted lists are built on first use."""

    get_inverted_lists: Callable[[], InvertedLists]
