"""Detection of the content of an image inside mats, frames and backgrounds, excluding color charts.

A border is a row or column that is uniform from end to end. Trimming such lines from each side in
rotation removes nested frames. Boxes are (left, top, right, bottom) in pixels.
"""

import numpy as np
from numpy.typing import NDArray

from qbli_faiss.geometry.array_types import GrayscaleImage
from qbli_faiss.jit.allocation import empty
from qbli_faiss.jit.compiler import inlined, kernel, subroutine

Box = tuple[int, int, int, int]

MIN_CONTENT_FRACTION = 0.2  # Of a side; smaller content has too few pixels in a thumbnail.
CORNER_MARGIN_FRACTION = 0.03  # The ends of a line are ignored: they blur into the adjacent sides.


@inlined
def _is_uniform(line: GrayscaleImage, tolerance: int) -> bool:
    """Return whether `line` has no edges. A smooth gradient, as on a lit wall or mat, is uniform."""
    margin = 1 + int(CORNER_MARGIN_FRACTION * len(line))
    edge_count = 0
    for i in range(margin, len(line) - margin - 3):
        if abs(int(line[i + 3]) - int(line[i])) > tolerance:
            edge_count += 1
            if edge_count > 1:
                return False
    return True


@subroutine
def trim_uniform_borders(image: GrayscaleImage, box: Box, tolerance: int) -> Box:
    """Shrink `box` until each side has intensity steps above `tolerance`, or reaches the minimum size."""
    left, top, right, bottom = box
    min_width, min_height = MIN_CONTENT_FRACTION * image.shape[1], MIN_CONTENT_FRACTION * image.shape[0]
    while True:
        previous_box = (left, top, right, bottom)
        if bottom - top > min_height and _is_uniform(image[top, left:right], tolerance):
            top += 1
        if bottom - top > min_height and _is_uniform(image[bottom - 1, left:right], tolerance):
            bottom -= 1
        if right - left > min_width and _is_uniform(image[top:bottom, left], tolerance):
            left += 1
        if right - left > min_width and _is_uniform(image[top:bottom, right - 1], tolerance):
            right -= 1
        if previous_box == (left, top, right, bottom):
            return previous_box


@subroutine
def _find_longest_run(lines: GrayscaleImage, background: int, tolerance: int) -> tuple[int, int]:
    """Return the start and stop of the longest run of rows that are not pure background."""
    longest_run, start = (0, 0), 0
    for index in range(len(lines) + 1):
        is_background = True
        for i in range(lines.shape[1] if index < len(lines) else 0):
            if abs(int(lines[index, i]) - background) > tolerance:
                is_background = False
                break
        if is_background:
            if index - start > longest_run[1] - longest_run[0]:
                longest_run = (start, index)
            start = index + 1
    return longest_run


@subroutine
def _find_largest_object(image: GrayscaleImage, tolerance: int) -> Box:
    """Return the box of the largest separate object on a uniform background, or the full image."""
    height, width = image.shape
    left, top, right, bottom = 0, 0, width, height
    corners = (int(image[0, 0]), int(image[0, -1]), int(image[-1, 0]), int(image[-1, -1]))
    background = (sum(corners) - min(corners) - max(corners)) // 2
    for _ in range(3):
        run_start, run_stop = _find_longest_run(image[top:bottom, left:right], background, tolerance)
        if run_stop - run_start > MIN_CONTENT_FRACTION * height:
            top, bottom = top + run_start, top + run_stop
        run_start, run_stop = _find_longest_run(image[top:bottom, left:right].T, background, tolerance)
        if run_stop - run_start > MIN_CONTENT_FRACTION * width:
            left, right = left + run_start, left + run_stop
    return left, top, right, bottom


@kernel
def detect_content_boxes(image: GrayscaleImage, tolerance: int) -> NDArray[np.intp]:
    """Return the distinct boxes among the full image, its largest object, and that object without borders.

    Args:
        image: Shape (height, width).
        tolerance: Largest difference in gray levels that counts as uniform.

    Returns:
        Shape (n, 4) with n in 1..3. The first box is the full image.
    """
    boxes = empty((3, 4), np.intp)
    full_box, object_box = (0, 0, image.shape[1], image.shape[0]), _find_largest_object(image, tolerance)
    count = 0
    for box in (full_box, object_box, trim_uniform_borders(image, object_box, tolerance)):
        max_shift = 1.0
        if count:
            width, height = box[2] - box[0], box[3] - box[1]
            max_shift = 0.0
            for side in range(4):
                max_shift = max(
                    max_shift, abs(box[side] - boxes[count - 1, side]) / (height if side % 2 else width)
                )
        if max_shift > 0.04:  # A layout descriptor tolerates smaller shifts.
            for side in range(4):
                boxes[count, side] = box[side]
            count += 1
    return boxes[:count]
