"""Storage-independent descriptions of a column. `schema.build_columns` maps them to column types."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BlobSpec:
    """Variable-length bytes, read by row and not indexed."""


@dataclass(frozen=True)
class DenseVectorSpec:
    """One float32 vector per row and index.

    Attributes:
        index_names: Unique within the column, and part of the index file names.
        dimension: Length of each vector.
        metric: "l1" or "l2".
    """

    index_names: tuple[str, ...]
    dimension: int
    metric: str


@dataclass(frozen=True)
class QuantizedVectorSpec:
    """A variable number of records of `record_bytes` per row, each starting with an int8 vector."""

    record_bytes: int


@dataclass(frozen=True)
class BinaryDescriptorSpec:
    """A variable number of binary local descriptors per row, each followed by its packed keypoint."""


type ColumnSpec = BlobSpec | DenseVectorSpec | QuantizedVectorSpec | BinaryDescriptorSpec
