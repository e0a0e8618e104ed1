"""Construction, composition, inversion and application of homographies.

A region of an image is a 3 x 3 homography from the unit square to image coordinates, in which
pixel (0, 0) spans 0..1.
"""

import numpy as np
from numpy.typing import NDArray

from qbli_faiss.jit.allocation import empty, zeros
from qbli_faiss.jit.compiler import inlined, kernel

Homography = NDArray[np.float64]


@kernel
def make_box_homography(left: float, top: float, right: float, bottom: float) -> Homography:
    """Return the homography from the unit square to an axis-aligned box."""
    homography = zeros((3, 3), np.float64)
    homography[2, 2] = 1
    homography[0, 0], homography[1, 1], homography[0, 2], homography[1, 2] = (
        right - left,
        bottom - top,
        left,
        top,
    )
    return homography


@kernel
def compose_homographies(outer: Homography, inner: Homography) -> Homography:
    """Return `outer @ inner`. numba's matrix product would require SciPy."""
    product = zeros((3, 3), np.float64)
    for i in range(3):
        for j in range(3):
            for k in range(3):
                product[i, j] += outer[i, k] * inner[k, j]
    return product


@inlined
def project_point(homography: Homography, u: float, v: float) -> tuple[float, float]:
    """Return the image coordinates (x, y) of the point (u, v)."""
    w = homography[2, 0] * u + homography[2, 1] * v + homography[2, 2]
    x, y = (
        homography[0, 0] * u + homography[0, 1] * v + homography[0, 2],
        homography[1, 0] * u + homography[1, 1] * v + homography[1, 2],
    )
    return x / w, y / w


@kernel
def compute_extent(homography: Homography) -> tuple[float, float]:
    """Return the width and height of a region in pixels, measured through its center."""
    (x0, y0), (x1, y1) = project_point(homography, 0.0, 0.5), project_point(homography, 1.0, 0.5)
    (x2, y2), (x3, y3) = project_point(homography, 0.5, 0.0), project_point(homography, 0.5, 1.0)
    return np.hypot(x1 - x0, y1 - y0), np.hypot(x3 - x2, y3 - y2)


def _make_orientation_homography(index: int) -> Homography:
    """Bit 0 of `index` flips horizontally, bit 1 vertically, and then bit 2 transposes."""
    flip_x, flip_y = index & 1, index >> 1 & 1
    flip = np.array([[1 - 2 * flip_x, 0, flip_x], [0, 1 - 2 * flip_y, flip_y], [0, 0, 1]], np.float64)
    return flip[[1, 0, 2] if index & 4 else [0, 1, 2]]


EDGE_TO_CENTER = np.array([[1, 0, -0.5], [0, 1, -0.5], [0, 0, 1]])  # OpenCV has pixel centers at integers.
# The eight symmetries of the unit square.
ORIENTATION_HOMOGRAPHIES = [_make_orientation_homography(index) for index in range(8)]


@kernel
def invert_homography(homography: Homography) -> Homography:
    """Return the inverse. A singular `homography` gives non-finite values and no error."""
    adjugate = empty((3, 3), np.float64)
    for i in range(3):
        for j in range(3):
            adjugate[j, i] = (
                homography[i - 2, j - 2] * homography[i - 1, j - 1]
                - homography[i - 2, j - 1] * homography[i - 1, j - 2]
            )
    determinant = (
        homography[0, 0] * adjugate[0, 0]
        + homography[0, 1] * adjugate[1, 0]
        + homography[0, 2] * adjugate[2, 0]
    )
    for i in range(3):
        for j in range(3):
            adjugate[i, j] /= determinant
    return adjugate
