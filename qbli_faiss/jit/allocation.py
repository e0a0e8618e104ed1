"""Array allocation for kernels.

numba compiles `np.empty` and `np.zeros` as separate functions for each shape type and dtype. These
intrinsics emit the same allocation in the caller instead. They are callable only from kernels.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.core import cgutils, types
from numba.extending import intrinsic
from numba.np.arrayobj import _empty_nd_impl, _parse_empty_args
from numpy.typing import NDArray

from qbli_faiss.jit.compiler import kernel
from qbli_faiss.jit.simd import LANE_COUNT


def _make_allocator(*, zero_fill: bool) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = _empty_nd_impl(context, builder, *_parse_empty_args(context, builder, signature, args))
        if zero_fill:
            cgutils.memset(builder, array.data, builder.mul(array.itemsize, array.nitems), 0)
        return array._getvalue()

    def allocate(_: Any, shape: Any, dtype: Any) -> Any:
        ndim = len(shape) if isinstance(shape, types.BaseTuple) else 1
        return types.Array(dtype.dtype, ndim, "C")(shape, dtype), emit

    return intrinsic(allocate)


empty: Callable[[Any, type], NDArray[Any]] = _make_allocator(zero_fill=False)
zeros: Callable[[Any, type], NDArray[Any]] = _make_allocator(zero_fill=True)


@kernel
def aligned_zeros(count: int) -> NDArray[np.float32]:
    """Return `count` zeros that start on a cache line, so that no SIMD vector straddles two."""
    padded = zeros(count + LANE_COUNT, np.float32)
    start = (LANE_COUNT - np.int64(padded.ctypes.data) // 4 % LANE_COUNT) % LANE_COUNT
    return padded[start : start + count]
