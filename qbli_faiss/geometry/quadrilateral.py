"""Area, intersection, distance and orientation of the quadrilaterals that homographies define."""

import math
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from qbli_faiss.geometry.homography import Homography, project_point
from qbli_faiss.jit.allocation import empty
from qbli_faiss.jit.compiler import kernel

Quadrilateral = NDArray[np.float32]  # The images of the `UNIT_SQUARE` corners; shape (4, 2).

UNIT_SQUARE = np.array([[0, 0], [1, 0], [1, 1], [0, 1]], np.float32)


@kernel
def project_corners(homography: Homography) -> Quadrilateral:
    """Return the corners of the unit square under `homography`."""
    corners = empty((4, 2), np.float32)
    for index in range(4):
        corners[index, 0], corners[index, 1] = project_point(
            homography, float(UNIT_SQUARE[index, 0]), float(UNIT_SQUARE[index, 1])
        )
    return corners


def fit_homography(corners: Quadrilateral) -> Homography:
    """Return the homography that maps the unit square to `corners`."""
    return np.asarray(cv2.getPerspectiveTransform(UNIT_SQUARE, corners), np.float64)


def compute_area(corners: Quadrilateral) -> float:
    """Return the unsigned area in square pixels."""
    return cv2.contourArea(corners)


def is_overlapping(first: Quadrilateral, second: Quadrilateral) -> bool:
    """Return whether the intersection covers more than half of the smaller quadrilateral."""
    return compute_intersection_area(first, second) > 0.5 * min(compute_area(first), compute_area(second))


def compute_intersection_area(first: Quadrilateral, second: Quadrilateral) -> float:
    """Return the intersection area of two convex quadrilaterals."""
    return cv2.intersectConvexConvex(first, _inset_quadrilateral(second))[0]


def compute_intersection_polygon(first: Quadrilateral, second: Quadrilateral) -> NDArray[np.float32] | None:
    """Return the vertices of the intersection of two convex quadrilaterals, or None if it is empty."""
    area, polygon = cv2.intersectConvexConvex(first, _inset_quadrilateral(second))
    return np.asarray(polygon, np.float32) if area > 0 else None


@kernel
def _inset_quadrilateral(corners: Quadrilateral) -> Quadrilateral:
    """Shrink by 0.2%, because OpenCV's intersection is unreliable where edges coincide."""
    inset = empty((4, 2), np.float32)
    for index in range(4):
        for axis in range(2):
            inset[index, axis] = 0.999 * corners[index, axis] + 0.001 * corners[index - 2, axis]
    return inset


@kernel
def compute_corner_distance(first: Quadrilateral, second: Quadrilateral) -> float:
    """Return the largest offset between corresponding corners, as a fraction of the sides of `first`."""
    ax, ay = first[1, 0] - first[0, 0], first[1, 1] - first[0, 1]
    bx, by = first[3, 0] - first[0, 0], first[3, 1] - first[0, 1]
    max_offset = 0.0
    for index in range(4):
        dx, dy = second[index, 0] - first[index, 0], second[index, 1] - first[index, 1]
        max_offset = max(max_offset, abs(dx * by - dy * bx), abs(dy * ax - dx * ay))
    return float(max_offset / (abs(ax * by - ay * bx) + 1e-6))


@kernel
def add_unique_proposal(
    homography: Homography, proposals: NDArray[np.float32], count: int, min_corner_distance: float
) -> bool:
    """Write the corners of `homography` to `proposals[count]`, unless they duplicate an earlier row.

    Args:
        homography: The proposed region.
        proposals: Shape (n, 4, 2) with n > `count`.
        count: Number of rows in use.
        min_corner_distance: A `compute_corner_distance` up to this value is a duplicate.

    Returns:
        Whether the region is unique and plausible, in which case the caller increments `count`.
    """
    corners = project_corners(homography)
    for index in range(count):
        if compute_corner_distance(corners, proposals[index]) <= min_corner_distance:
            return False
    for index in range(4):
        proposals[count, index, 0], proposals[count, index, 1] = corners[index, 0], corners[index, 1]
    return is_plausible_homography(homography)


@kernel
def is_plausible_homography(homography: Homography) -> bool:
    """Return whether a camera could produce this view of a plane: in front, not edge-on, with low shear."""
    depths = (
        homography[2, 2],
        homography[2, 2] + homography[2, 0],
        homography[2, 2] + homography[2, 1],
        homography[2, 0] + homography[2, 1] + homography[2, 2],
    )
    corners = project_corners(homography)
    diagonal, antidiagonal = (
        (corners[2, 0] - corners[0, 0], corners[2, 1] - corners[0, 1]),
        (corners[1, 0] - corners[3, 0], corners[1, 1] - corners[3, 1]),
    )
    axis_x, axis_y = (
        (diagonal[0] + antidiagonal[0], diagonal[1] + antidiagonal[1]),
        (diagonal[0] - antidiagonal[0], diagonal[1] - antidiagonal[1]),
    )
    length_product = np.hypot(axis_x[0], axis_x[1]) * np.hypot(axis_y[0], axis_y[1])
    return bool(
        min(depths) > 0.4 * max(depths) > 0
        and abs(axis_x[0] * axis_y[1] - axis_x[1] * axis_y[0]) > 0.8 * length_product > 16
    )


def get_exif_orientation(corners: Quadrilateral) -> int:
    """Return the Exif orientation (1..8) that maps the copy at `corners` to the original."""
    (x0, y0), (x1, y1), (x2, y2), (x3, y3) = corners.tolist()
    axis_x, axis_y = (x1 + x2 - x0 - x3, y1 + y2 - y0 - y3), (x3 + x2 - x0 - x1, y3 + y2 - y0 - y1)
    quarter_turns = round(math.atan2(axis_x[1], axis_x[0]) / (math.pi / 2)) % 4
    is_mirrored = axis_x[0] * axis_y[1] - axis_x[1] * axis_y[0] < 0
    return ((4, 5, 2, 7) if is_mirrored else (1, 8, 3, 6))[quarter_turns]


def fit_region_homography(region: Sequence[float], corners: Sequence[Sequence[float]]) -> Homography:
    """Return the homography from 0..1 of an entry to query pixels, given a hit's `region` and `corners`."""
    homography = cv2.getPerspectiveTransform(get_box_corners(region), np.array(corners, np.float32))
    return np.asarray(homography, np.float64)


def get_box_corners(box: Sequence[float]) -> Quadrilateral:
    """Return the corners of a box that is given as left, top, right and bottom."""
    left, top, right, bottom = box
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]], np.float32)


def round_corners(corners: NDArray[Any]) -> tuple[tuple[float, float], ...]:
    """Return `corners` as results give them, to a tenth of a pixel."""
    return tuple((round(x, 1), round(y, 1)) for x, y in corners.tolist())


def project_box(homography: Homography, box: Sequence[float]) -> Quadrilateral:
    """Return the corners of `box` under `homography`."""
    return np.asarray(cv2.perspectiveTransform(get_box_corners(box)[None], homography)[0], np.float32)


def clip_unit_square(homography: Homography, window: Quadrilateral) -> NDArray[np.float64]:
    """Return the part of the unit square that `homography` maps into a convex `window`, of shape (n, 2).

    This is Sutherland-Hodgman clipping. Unlike OpenCV's intersection, it is stable where edges coincide.
    """
    corners, center = window.tolist(), np.append(window.mean(0), 1)
    polygon: list[tuple[float, float]] = [(0, 0), (1, 0), (1, 1), (0, 1)]
    for (x0, y0), (x1, y1) in zip(corners, corners[1:] + corners[:1], strict=True):
        line = np.array([y0 - y1, x1 - x0, x0 * y1 - x1 * y0])
        a, b, c = (math.copysign(1, line @ center * homography[2, 2]) * line @ homography).tolist()
        clipped = []
        for (u0, v0), (u1, v1) in zip(polygon, polygon[1:] + polygon[:1], strict=True):
            start, end = a * u0 + b * v0 + c, a * u1 + b * v1 + c
            if start >= 0:
                clipped.append((u0, v0))
            if start * end < 0:
                fraction = start / (start - end)
                clipped.append((u0 + fraction * (u1 - u0), v0 + fraction * (v1 - v0)))
        polygon = clipped
    return np.reshape(polygon, (-1, 2))
