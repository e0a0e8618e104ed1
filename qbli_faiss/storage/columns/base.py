"""The protocols that every column type implements.

A value is the bytes of one row, empty if the row has none. A position is the index of a row in its segment.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from qbli_faiss.storage.segment_files import SegmentFiles

type Positions = NDArray[np.int64]


class ColumnData(Protocol):
    """One column of one segment."""

    def get_values(self, start: int, stop: int) -> list[bytes]:
        """Return the values at the positions in `range(start, stop)`."""


class Column(Protocol):
    """A column definition: a frozen dataclass whose persisted fields `COLUMN_KEYS_BY_KIND` lists."""

    @property
    def name(self) -> str:
        """The column name, unique in a collection."""

    @property
    def kind(self) -> str:
        """The persisted identifier of the column type."""

    def build_in_memory(self, values: Iterable[bytes]) -> ColumnData:
        """Build searchable data from one value per row, without writing files."""

    def open(self, files: SegmentFiles) -> ColumnData:
        """Memory-map this column's files in a segment."""

    def write(self, files: SegmentFiles, sources: Sequence[tuple[Any, Positions]]) -> None:
        """Write this column's files for a new segment.

        Args:
            files: The new segment's files.
            sources: Pairs of data from `build_in_memory` or `open`, and the ascending positions to copy.
        """
