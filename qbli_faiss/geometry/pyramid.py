"""Image pyramid, and antialiased perspective warping from it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qbli_faiss.geometry.array_types import FloatArray, GrayscaleImage
from qbli_faiss.geometry.homography import Homography, compute_extent
from qbli_faiss.jit.allocation import empty
from qbli_faiss.jit.compiler import kernel

MIN_LEVEL_SIZE = 8
BATCH_PIXELS = 512


class Pyramid(NamedTuple):
    """A grayscale image at every octave."""

    pixels: GrayscaleImage  # The levels, flattened and concatenated.
    levels: NDArray[np.intp]  # Shape (n, 3): the offset, width and height of each level.


def build_pyramid(image: GrayscaleImage) -> Pyramid:
    """Downsample `image` by 2 repeatedly, while both sides stay at least `MIN_LEVEL_SIZE` pixels."""
    return Pyramid(*_build_levels(image))


@kernel
def _build_levels(image: GrayscaleImage) -> tuple[GrayscaleImage, NDArray[np.intp]]:
    levels = empty((16, 3), np.intp)
    height, width = image.shape
    level_count = pixel_count = 0
    while level_count == 0 or min(width, height) >= MIN_LEVEL_SIZE:
        levels[level_count, 0], levels[level_count, 1], levels[level_count, 2] = pixel_count, width, height
        level_count, pixel_count = level_count + 1, pixel_count + width * height
        width, height = (width + 1) // 2, (height + 1) // 2
    pixels = empty(pixel_count, np.uint8)
    flat_image = image.ravel()
    for i in range(len(flat_image)):
        pixels[i] = flat_image[i]
    row_buffer = empty(image.shape[1] + 3, np.uint16)
    for level in range(1, level_count):
        start, width, height = levels[level - 1]
        source = pixels[start : start + width * height].reshape(height, width)
        for y in range(levels[level, 2]):
            # The filter [1, 3, 3, 1] aligns pixel edges, not pixel centers, across levels.
            a, b = source[max(2 * y - 1, 0)], source[2 * y]
            c, d = source[min(2 * y + 1, height - 1)], source[min(2 * y + 2, height - 1)]
            for x in range(width):
                row_buffer[x + 1] = a[x] + 3 * (b[x] + c[x]) + d[x]
            row_buffer[0], row_buffer[width + 1], row_buffer[width + 2] = (
                row_buffer[1],
                row_buffer[width],
                row_buffer[width],
            )
            row = pixels[levels[level, 0] + y * levels[level, 1] :]
            for x in range(levels[level, 1]):
                row[x] = (
                    row_buffer[2 * x]
                    + 3 * (row_buffer[2 * x + 1] + row_buffer[2 * x + 2])
                    + row_buffer[2 * x + 3]
                    + 32
                ) >> 6
    return pixels, levels[:level_count]


@kernel
def warp_region(pyramid: Pyramid, homography: Homography, size: int) -> tuple[FloatArray, FloatArray]:
    """Warp a region to a square, by bilinear interpolation in the level closest to the output resolution.

    Args:
        pyramid: The source image.
        homography: From the unit square to level 0 coordinates.
        size: Output width and height in pixels.

    Returns:
        Intensities in 0..255, with replicated borders, and a mask that is 1 inside the image and 0
        outside. Both have shape (size, size).
    """
    region_width, region_height = compute_extent(homography)
    spacing, level = np.sqrt(region_width * region_height) / size, 0
    while spacing > 1.35 and level + 1 < len(pyramid.levels):
        spacing, level = spacing / 2, level + 1
    start, width, height = pyramid.levels[level]
    pixels, scale = pyramid.pixels[start:], 0.5**level
    h = empty((3, 3), np.float32)
    for j in range(3):
        h[0, j], h[1, j], h[2, j] = homography[0, j] * scale, homography[1, j] * scale, homography[2, j]
    right, bottom = np.float32(pyramid.levels[0, 1] * scale), np.float32(pyramid.levels[0, 2] * scale)
    max_x, max_y = np.float32(width - 1.001), np.float32(height - 1.001)
    zero, half, step, stride = np.float32(0), np.float32(0.5), np.float32(1 / size), np.int32(width)
    values, valid_mask = empty((size, size), np.float32), empty((size, size), np.float32)
    # Three loops over batches of rows: the first and the last are vectorized, and long even for a small size.
    batch_rows = max(1, BATCH_PIXELS // size)
    words, fractions = empty((2, batch_rows * size), np.uint32), empty((2, batch_rows * size), np.float32)
    offsets, quads, fraction_x, fraction_y = words[0], words[1], fractions[0], fractions[1]
    flat_values, flat_mask = values.ravel(), valid_mask.ravel()
    dx, dx_row, x0 = h[0, 0], h[0, 1], h[0, 2]
    dy, dy_row, y0 = h[1, 0], h[1, 1], h[1, 2]
    dw, dw_row, w0 = h[2, 0], h[2, 1], h[2, 2]
    for first_row in range(0, size, batch_rows):
        count, first = min(batch_rows, size - first_row) * size, np.uintp(first_row * size)
        for i in range(count):
            position = (np.float32(np.int32(i)) + half) * step
            row = np.float32(np.int32(position))
            u, v = position - row, (row + np.float32(first_row) + half) * step
            inverse_depth = np.float32(1) / (dw * u + (dw_row * v + w0))
            x, y = (dx * u + (dx_row * v + x0)) * inverse_depth, (dy * u + (dy_row * v + y0)) * inverse_depth
            flat_mask[first + np.uintp(i)] = (x >= zero) & (x <= right) & (y >= zero) & (y <= bottom)
            # These comparisons map a NaN to pixel 0.
            x, y = x - half if x > half else zero, y - half if y > half else zero
            x, y = x if x < max_x else max_x, y if y < max_y else max_y
            pixel_x, pixel_y = np.int32(x), np.int32(y)
            offsets[i], fraction_x[i], fraction_y[i] = (
                pixel_y * stride + pixel_x,
                x - np.float32(pixel_x),
                y - np.float32(pixel_y),
            )
        for i in range(count):
            upper, lower = np.uintp(offsets[i]), np.uintp(offsets[i] + width)
            upper_pair = pixels[upper] | pixels[upper + np.uintp(1)] << 8
            quads[i] = upper_pair | (pixels[lower] | pixels[lower + np.uintp(1)] << 8) << 16
        for i in range(count):
            quad = quads[i]
            a, b = np.float32(np.uint8(quad)), np.float32(np.uint8(quad >> 8))
            c, d = np.float32(np.uint8(quad >> 16)), np.float32(np.uint8(quad >> 24))
            upper_value, lower_value = a + (b - a) * fraction_x[i], c + (d - c) * fraction_x[i]
            flat_values[first + np.uintp(i)] = upper_value + (lower_value - upper_value) * fraction_y[i]
    return values, valid_mask
