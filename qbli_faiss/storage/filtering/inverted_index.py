"""The posting list of each metadata term, stored in the catalog in blocks so that updates rewrite little.

A key is `POSTING_PREFIX`, the term and a block number. Its value is sorted uint16 row offsets in that block.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterator
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

from qbli_faiss.models.entry import Metadata
from qbli_faiss.storage.catalog import FIELD_PREFIX, POSTING_PREFIX, Catalog, encode_text_key
from qbli_faiss.storage.filtering.term_encoding import extract_terms

ROWS_PER_POSTING_BLOCK = 1000  # a full block is still small enough to share an LMDB page
BLOCK_NUMBER_BYTES = 5
_get_block_number = itemgetter(slice(-BLOCK_NUMBER_BYTES, None))


def find_rows_in_term_range(catalog: Catalog, start_term: bytes, stop_term: bytes) -> NDArray[np.int64]:
    """Return the row ids of the terms from `start_term` to `stop_term`, exclusive. Ids can repeat."""
    batches = [np.empty(0, np.int64)]
    for keys, blocks in catalog.scan_range(POSTING_PREFIX + start_term, POSTING_PREFIX + stop_term):
        block_numbers = np.fromiter(map(int.from_bytes, map(_get_block_number, keys)), np.int64)
        row_ids = np.repeat(
            block_numbers * ROWS_PER_POSTING_BLOCK, np.fromiter(map(len, blocks), np.int64) // 2
        )
        batches.append(row_ids + np.frombuffer(b"".join(blocks), "<u2"))
    return np.concatenate(batches)


def compute_prefix_upper_bound(prefix: bytes) -> bytes:
    """Return the smallest key that is greater than every key that starts with `prefix`."""
    stem = prefix.rstrip(b"\xff")
    return stem[:-1] + bytes([stem[-1] + 1])


def iter_known_fields(catalog: Catalog) -> Iterator[str]:
    """Iterate over the fields that were declared or have ever occurred in an entry."""
    return (value.decode(errors="surrogatepass") for _, value in catalog.scan_prefix(FIELD_PREFIX))


def is_known_field(catalog: Catalog, field: str) -> bool:
    """Return whether `field` was declared or has ever occurred in an entry."""
    return catalog.find_record(encode_text_key(FIELD_PREFIX, field)) is not None


def iter_posting_keys(row_id: int, terms: set[bytes]) -> Iterator[bytes]:
    """Iterate over the catalog keys of the blocks that hold `row_id` for `terms`."""
    block_number = (row_id // ROWS_PER_POSTING_BLOCK).to_bytes(BLOCK_NUMBER_BYTES)
    return (POSTING_PREFIX + term + block_number for term in terms)


class PostingBuffer:
    """The posting list updates of one transaction, buffered so that each block is written once.

    Attributes:
        fields: The field names that `flush` records as known.
    """

    def __init__(self) -> None:
        self.fields: set[str] = set()
        self._toggled_offsets: defaultdict[bytes, list[int]] = defaultdict(list)

    def toggle_row(self, row_id: int, metadata: Metadata) -> None:
        """Add `row_id` to the posting list of each term in `metadata`, or remove it where it is present."""
        if metadata:
            terms, fields = extract_terms(metadata)
            self.fields |= fields
            for key in iter_posting_keys(row_id, terms):
                self._toggled_offsets[key].append(row_id % ROWS_PER_POSTING_BLOCK)

    def flush(self, catalog: Catalog) -> None:
        """Write the buffered updates to the catalog's transaction."""
        for key in sorted(self._toggled_offsets):
            offsets = set(array("H", catalog.find_record(key) or b""))
            for offset in self._toggled_offsets[key]:
                offsets ^= {offset}
            if offsets:
                catalog.put_record(key, array("H", sorted(offsets)).tobytes())
            else:
                catalog.transaction.delete(key)
        for field in self.fields:
            if not is_known_field(catalog, field):
                catalog.put_record(encode_text_key(FIELD_PREFIX, field), field.encode(errors="surrogatepass"))
        self._toggled_offsets.clear()
