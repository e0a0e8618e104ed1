"""Statistics over the square cells of an image."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from qbli_faiss.geometry.array_types import FloatArray
from qbli_faiss.jit.allocation import empty, zeros
from qbli_faiss.jit.compiler import kernel

CELL_SIZE = 8  # pixels at the working resolution
BAND_COUNT = 4  # Laplacian levels, down to one pixel per cell


@kernel
def average_cell_products(first: FloatArray, second: FloatArray, cell_size: int) -> FloatArray:
    """Return shape (3, rows, columns): the cell means of first ** 2, first * second and second ** 2."""
    height, width = first.shape
    means, sums = (
        zeros((3, height // cell_size, width // cell_size), np.float32),
        empty((3, width), np.float32),
    )
    scale = np.float32(1 / cell_size**2)
    for row in range(height // cell_size):
        sums[:] = 0
        for y in range(row * cell_size, (row + 1) * cell_size):
            for x in range(width):
                a, b = first[y, x], second[y, x]
                sums[0, x] += a * a
                sums[1, x] += a * b
                sums[2, x] += b * b
        for product in range(3):
            for column in range(width // cell_size):
                total = np.float32(0)
                for x in range(cell_size):
                    total += sums[product, np.uintp(column * cell_size + x)]
                means[product, row, column] = total * scale
    return means


def resize_to_cells(image: NDArray[Any], shape: tuple[int, ...]) -> FloatArray:
    """Average `image` over the cells of a grid of `shape`."""
    return np.asarray(cv2.resize(image, shape[::-1], interpolation=cv2.INTER_AREA), np.float32)


def smooth_cells(values: FloatArray) -> FloatArray:
    """Filter the first two axes with the kernel 1 2 1."""
    return np.asarray(cv2.GaussianBlur(values, (3, 3), 0), np.float32)


def decompose_bands(image: FloatArray, band_count: int = BAND_COUNT) -> list[FloatArray]:
    """Return band-pass images, each at half the resolution of the previous one."""
    bands = []
    for _ in range(band_count):
        low_pass = cv2.GaussianBlur(image, (5, 5), 0)
        bands.append(image - low_pass)
        image = np.asarray(cv2.resize(low_pass, None, fx=0.5, fy=0.5), np.float32)
    return bands


def average_band_products(first: list[FloatArray], second: list[FloatArray]) -> FloatArray:
    """Return `average_cell_products` for two results of `decompose_bands`, with the band as second axis."""
    return np.stack(
        [average_cell_products(first[n], second[n], CELL_SIZE >> n) for n in range(BAND_COUNT)], 1
    )
