"""Gaussian blur of float images. It equals OpenCV's, and is faster at small sizes."""

from functools import lru_cache

import numpy as np

from qbli_faiss.geometry.array_types import FloatArray
from qbli_faiss.jit.allocation import empty
from qbli_faiss.jit.compiler import kernel
from qbli_faiss.jit.simd import LANE_COUNT, broadcast_scalar, load_vector, store_vector


def blur_image(image: FloatArray, sigma: float) -> FloatArray:
    """Blur with a Gaussian that is truncated at 3 `sigma`, reflecting about the border pixels.

    Args:
        image: C-contiguous, at least `LANE_COUNT` pixels wide, and larger than 3 `sigma` along each axis.
        sigma: In pixels.
    """
    return _filter_image(image, _get_taps(sigma))


@lru_cache(maxsize=16)
def _get_taps(sigma: float) -> FloatArray:
    """Return the center tap and those to one side of it."""
    taps = np.exp(-0.5 * (np.arange(round(3 * sigma) + 1) / sigma) ** 2)
    return np.asarray(taps / (2 * taps.sum() - taps[0]), np.float32)


@kernel
def _filter_image(image: FloatArray, taps: FloatArray) -> FloatArray:
    (height, width), radius = image.shape, len(taps) - 1
    result, line = empty(image.shape, np.float32), empty(width + 2 * radius, np.float32)
    for y in range(height):
        for start in range(0, width, LANE_COUNT):
            x = min(start, width - LANE_COUNT)  # the last vector overlaps the previous one
            total = broadcast_scalar(taps[0]) * load_vector(image, y * width + x)
            for n in range(1, radius + 1):
                above, below = abs(y - n), height - 1 - abs(height - 1 - y - n)
                pair = load_vector(image, above * width + x) + load_vector(image, below * width + x)
                total = total + broadcast_scalar(taps[n]) * pair
            store_vector(line, radius + x, total)
        for n in range(1, radius + 1):
            line[radius - n], line[radius + width - 1 + n] = line[radius + n], line[radius + width - 1 - n]
        for start in range(0, width, LANE_COUNT):
            x = min(start, width - LANE_COUNT)
            total = broadcast_scalar(taps[0]) * load_vector(line, radius + x)
            for n in range(1, radius + 1):
                pair = load_vector(line, radius + x - n) + load_vector(line, radius + x + n)
                total = total + broadcast_scalar(taps[n]) * pair
            store_vector(result, y * width + x, total)
    return result
