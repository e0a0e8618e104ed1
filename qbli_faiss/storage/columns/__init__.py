"""The column types of a segment: their file layouts, indexes and search kernels."""
