"""Conversion of arrays and of high-bit-depth or floating-point samples to 8 bits."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from qbli_faiss.errors import ImageError
from qbli_faiss.imaging.limits import limit_page_memory

STRIP_PIXELS = 2**22  # Pixels per conversion step, which bounds a float32 temporary at 16 MB.

# Files rarely declare the number of significant bits or the scale of floats, so the first white level that
# covers the data applies.
WHITE_LEVELS = (1, 255, 1023, 4095, 16383, 65535)
_MAX_SAMPLES = {1: 1.5, 255: 300}  # By white level: resampled floats overshoot.
# Data is treated as signed if its minimum is below zero by more than this fraction of its maximum.
_MAX_UNDERSHOOT_FRACTION = 0.25
DIM_FRACTION = 0.25  # Data below this fraction of a white level is dim at that level.
# The brightest samples are hot pixels if the others would keep less than 4 bits.
OUTLIER_FRACTION = 0.001
_MIN_OUTLIER_RATIO = 16
_QUANTILE_STRIDE = 7  # Coprime with every channel count.


def estimate_sample_range(
    strips: Iterable[NDArray[Any]], declared_white_level: int | None = None
) -> tuple[float, float]:
    """Return the black level and the white level of an image given in strips, ignoring NaN and infinity."""
    minimum, maximum, quantile = math.inf, -math.inf, 0.0
    is_widened = True  # From 8 bits, by repeating each byte: such an image is dark, not dim.
    for strip in strips:
        finite = strip[np.isfinite(strip)] if strip.dtype.kind == "f" else strip.ravel()
        if finite.size:
            minimum, maximum = min(minimum, float(finite.min())), max(maximum, float(finite.max()))
            subsample = finite[::_QUANTILE_STRIDE].astype(np.float64)
            is_widened = is_widened and not (subsample % 257).any()
            quantile = max(quantile, float(np.quantile(subsample, 1 - OUTLIER_FRACTION, method="higher")))
    if minimum < min(maximum, -_MAX_UNDERSHOOT_FRACTION * maximum):
        return minimum, maximum
    if maximum <= 0:
        return 0, 1
    if is_widened and maximum % 257 == 0 and maximum <= 65535:
        return 0, 65535
    if 0 < quantile < maximum / _MIN_OUTLIER_RATIO:
        maximum = quantile
    white_level = _find_white_level(maximum)
    if declared_white_level and DIM_FRACTION * declared_white_level < maximum <= declared_white_level:
        white_level = declared_white_level
    return 0, white_level if maximum >= DIM_FRACTION * white_level else maximum


def _find_white_level(maximum: float) -> float:
    return next((level for level in WHITE_LEVELS if maximum <= _MAX_SAMPLES.get(level, level)), maximum)


def scale_to_uint8(samples: NDArray[Any], black_level: float, white_level: float) -> NDArray[np.uint8]:
    """Map `black_level`..`white_level` to 0..255. NaN, the no-data value of float files, becomes 255."""
    scaled = (samples.astype(np.float32) - black_level) * (255 / (white_level - black_level))
    rounded: NDArray[np.uint8] = np.fmin(scaled, 255).clip(0).round().astype(np.uint8)
    return rounded


def convert_array_to_image(array: NDArray[Any]) -> Image.Image:
    """Convert an array to an L, RGB or RGBA image, which may share its memory.

    Args:
        array: Shape (height, width) or (height, width, 1, 3 or 4); boolean, integer or floating-point.

    Raises:
        ImageError: The shape or dtype is unsupported, a value is not finite, or a limit is exceeded.
    """
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)) or not array.size:
        raise ImageError(f"expected height x width with 1, 3 or 4 channels, not shape {array.shape}")
    if array.dtype.kind not in "buif":
        raise ImageError(f"expected a boolean, integer or float dtype, not {array.dtype}")
    with limit_page_memory((array.shape[1], array.shape[0])):
        if array.dtype == np.uint8:
            return Image.fromarray(array)
        if not (np.isfinite(array.min()) and np.isfinite(array.max())):
            raise ImageError("the array contains NaN or infinity")
        if array.shape[2:] == (4,):  # Alpha can use the full range while the color channels do not.
            alpha = array[..., 3]
            alpha = _scale_strips(alpha, 0, _find_white_level(float(alpha.max())))
            return Image.fromarray(np.dstack([reduce_bit_depth(array[..., :3]), alpha]))
        return Image.fromarray(reduce_bit_depth(array))


def reduce_bit_depth(
    array: NDArray[Any], declared_white_level: int | None = None, *, is_range_known: bool = False
) -> NDArray[np.uint8]:
    """Scale `array` to a contiguous 8-bit array.

    Args:
        array: Samples of any shape and real dtype.
        declared_white_level: The largest value of the file's sample type.
        is_range_known: Scale by `declared_white_level` even if the data is dim.
    """
    if not (is_range_known and declared_white_level):
        return _scale_strips(array, *estimate_sample_range(_split_strips(array), declared_white_level))
    if array.dtype == np.uint8 and declared_white_level == 255:
        return np.ascontiguousarray(array)
    return _scale_strips(array, 0, declared_white_level)


def _split_strips(array: NDArray[Any]) -> list[NDArray[Any]]:
    return np.array_split(array, 1 + array.size // STRIP_PIXELS)


def _scale_strips(array: NDArray[Any], black_level: float, white_level: float) -> NDArray[np.uint8]:
    scaled = np.empty(array.shape, np.uint8)
    for strip, scaled_strip in zip(_split_strips(array), _split_strips(scaled), strict=True):
        scaled_strip[:] = scale_to_uint8(strip, black_level, white_level)
    return scaled
