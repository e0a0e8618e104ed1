"""Validation of .npy and FAISS headers, before a parser sees them.

A header is determined by the content type and the file size, so this needs no stored checksum.
"""

import io
import math
import re
import struct
from collections.abc import Buffer
from typing import NamedTuple

import faiss
import numpy as np
from numpy.typing import DTypeLike

# No two of these data types differ in one bit, unless their sizes differ too.
_NPY_HEADER_PATTERN = re.compile(
    rb"\x93NUMPY\x01\x00..\{'descr': '(\|b1|\|[iu]1|<u2|<[iu][48])', 'fortran_order': False, "
    rb"'shape': \(([0-9, ]{1,60})\), \} *\n",
    re.DOTALL,
)
_FAISS_HEADER = struct.Struct("=4siqqq?i")  # type, dimension, vector count, two constants, is_trained, metric
_FAISS_HEADER_CONSTANT = 1 << 20
_FLOAT_BYTES, _LABEL_BYTES = 4, 8


class ArrayHeader(NamedTuple):
    """The content of a .npy header, and the offset of the data."""

    shape: tuple[int, ...]
    dtype: str
    offset: int


def encode_npy_header(dtype: DTypeLike, shape: tuple[int, ...]) -> bytes:
    """Return the .npy header of a C-order array, so that its data can be written in chunks."""
    header = io.BytesIO()
    fields = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": tuple(map(int, shape))}
    np.lib.format.write_array_header_1_0(header, fields)
    return header.getvalue()


def parse_npy_header(content: Buffer) -> ArrayHeader | None:
    """Return the header of a segment's .npy file, or None if it is malformed or contradicts the file size."""
    if not (match := _NPY_HEADER_PATTERN.match(content)):
        return None
    header = ArrayHeader(tuple(map(int, re.findall(rb"[0-9]+", match[2]))), match[1].decode(), match.end())
    data_bytes = math.prod(header.shape) * np.dtype(header.dtype).itemsize
    return header if header.offset + data_bytes == memoryview(content).nbytes else None


def has_expected_faiss_header(content: bytes | memoryview, dimension: int, metric: int, nprobe: int) -> bool:
    """Return whether a file has the structure of a Flat or IVFFlat index of `DenseVectorColumn`."""
    try:
        index_type, _, vector_count, *_ = _FAISS_HEADER.unpack_from(content)
        vector_bytes = dimension * _FLOAT_BYTES
        if index_type != b"IwFl":
            header = _encode_flat_header(dimension, vector_count, metric)
            data_bytes = vector_count * vector_bytes
            return content[: len(header)] == header and len(content) == len(header) + data_bytes
        list_count = round(math.sqrt(vector_count))
        header = _encode_index_header(index_type, dimension, vector_count, metric)
        header += struct.pack("=QQ", list_count, nprobe) + _encode_flat_header(dimension, list_count)
        # The centroids are followed by an empty direct map, and the sizes of the inverted lists.
        lists_header = struct.pack("=9x4sQQ4sQ", b"ilar", list_count, vector_bytes, b"full", list_count)
        lists_offset = len(header) + list_count * vector_bytes
        sizes_offset = lists_offset + len(lists_header)
        sizes = struct.Struct(f"={list_count}Q")
        return (
            len(content) == sizes_offset + sizes.size + vector_count * (vector_bytes + _LABEL_BYTES)
            and content[: len(header)] == header
            and content[lists_offset:sizes_offset] == lists_header
            and sum(sizes.unpack_from(content, sizes_offset)) == vector_count
        )
    except ValueError, struct.error:
        return False


def _encode_index_header(index_type: bytes, dimension: int, vector_count: int, metric: int) -> bytes:
    constants = _FAISS_HEADER_CONSTANT, _FAISS_HEADER_CONSTANT
    metric_argument = b"" if metric == faiss.METRIC_L2 else bytes(_FLOAT_BYTES)
    return _FAISS_HEADER.pack(index_type, dimension, vector_count, *constants, True, metric) + metric_argument


def _encode_flat_header(dimension: int, vector_count: int, metric: int = faiss.METRIC_L2) -> bytes:
    index_type = b"IxF2" if metric == faiss.METRIC_L2 else b"IxFl"
    header = _encode_index_header(index_type, dimension, vector_count, metric)
    return header + struct.pack("=Q", vector_count * dimension)
