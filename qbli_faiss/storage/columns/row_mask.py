"""The rows of a segment that a search may return."""

from functools import cached_property
from typing import Any

import faiss
import numpy as np
from numpy.typing import NDArray

from qbli_faiss.storage.bounded_cache import BoundedCache, Budget

SUBSET_BUDGET = Budget(256 << 20)  # bytes, for all stores of this process: about 90,000 rows
MAX_SUBSET_ROWS, MAX_SUBSET_FRACTION = 1 << 14, 1 / 32  # an index of that many is built in about 0.2 s


class RowMask:
    """A boolean mask over a segment's positions, with cached derived forms.

    Attributes:
        mask: Shape (segment rows,). False for rows that are deleted or fail the filter.
        row_count: The number of allowed rows.
        subset_positions: If the mask is narrow, ascending positions that include those of the allowed rows.
            Searches then use indexes of only those rows.
        subsets: Those indexes, by column name.
    """

    def __init__(self, mask: NDArray[np.bool_], parent: RowMask | None = None) -> None:
        """The mask shares the subsets of `parent`, which must allow every row that it allows."""
        self.mask = mask
        self.row_count = int(np.count_nonzero(mask))
        self.subset_positions: NDArray[np.int64] | None = parent.subset_positions if parent else None
        self.subsets: BoundedCache[str, Any] = parent.subsets if parent else BoundedCache(SUBSET_BUDGET)
        if not parent and self.row_count <= min(MAX_SUBSET_ROWS, MAX_SUBSET_FRACTION * len(mask)):
            self.subset_positions = np.flatnonzero(mask)

    @property
    def max_bytes(self) -> int:
        """An upper bound on the memory of the mask and its derived forms, other than `subsets`."""
        return 2 * len(self.mask)

    def intersect_mask(self, mask: NDArray[np.bool_] | None) -> RowMask:
        """Return the rows that `mask` also allows. None allows every row."""
        return self if mask is None else RowMask(self.mask & mask, self)

    @cached_property
    def faiss_selector(self) -> Any:
        """The mask as a FAISS `IDSelector`, or None if every row is allowed."""
        if self.row_count == len(self.mask):
            return None
        return faiss.IDSelectorBitmap(np.packbits(self.mask, bitorder="little"))
