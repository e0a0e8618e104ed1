"""Page segmentation: deskewing, and separating pictures from text, rules and dust."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from qbli_faiss.geometry.array_types import GrayscaleImage
from qbli_faiss.geometry.homography import Homography, compose_homographies, make_box_homography
from qbli_faiss.jit.allocation import empty, zeros
from qbli_faiss.jit.compiler import kernel

MIN_PAPER_FRACTION = 0.35  # with less background, the image is a picture and not a document
MIN_INK_CONTRAST = 36  # gray levels, after a blur that removes dust
SKEW_ANGLES = np.linspace(-np.radians(6), np.radians(6), 25)
# Lengths as fractions of the page's longer side.
MAX_TEXT_HEIGHT, MAX_WORD_GAP, MIN_PICTURE_SIZE = 0.024, 0.014, 0.07
MERGE_DISTANCES = (0.006, 0.025, 0.07, 0.2)  # a thresholded picture splits into components at any spacing
MAX_REGIONS = 16

Boxes = NDArray[np.intp]


class InkRegion(NamedTuple):
    """A group of connected components that may be a picture."""

    homography: Homography
    margins: tuple[float, ...]  # blank paper beyond each side, as a fraction of the region; 0 at a cut edge
    ink_fraction: float


class PageSegmentation(NamedTuple):
    """The picture regions and amount of text on a page."""

    regions: list[InkRegion]  # components come before the groups that contain them
    word_count: int
    paper_level: int


def estimate_paper_level(grayscale_image: GrayscaleImage) -> int | None:
    """Return the dominant background level, or None if the image has none."""
    counts = np.bincount(grayscale_image[::4, ::4].ravel(), minlength=256)
    level = int(np.convolve(counts, np.bartlett(17), "same").argmax())
    return (
        level if counts[max(0, level - 20) : level + 21].sum() >= MIN_PAPER_FRACTION * counts.sum() else None
    )


def segment_page(grayscale_image: GrayscaleImage, paper_level: int) -> PageSegmentation:
    """Segment a page whose background has `paper_level`."""
    # Map the background to 0, whatever its level, so that a black backdrop counts as paper.
    grayscale_image = np.asarray(
        cv2.absdiff(grayscale_image, np.full_like(grayscale_image, paper_level)), np.uint8
    )
    height, width = grayscale_image.shape
    deskew_transform = cv2.getRotationMatrix2D(
        (width / 2, height / 2), np.degrees(estimate_skew(grayscale_image)), 1
    )
    deskewed_image = cv2.warpAffine(grayscale_image, deskew_transform, (width, height))
    ink = np.asarray(cv2.blur(deskewed_image, (3, 3)) > MIN_INK_CONTRAST).view(np.uint8)
    components, text = _classify_components(ink)
    to_page = np.vstack([cv2.invertAffineTransform(deskew_transform), [0, 0, 1]])
    regions = [
        InkRegion(
            compose_homographies(to_page, make_box_homography(*map(float, box))),
            _measure_margins(box, ink, text),
            _compute_ink_fraction(box, ink),
        )
        for box in _group_components(components, max(grayscale_image.shape))[:MAX_REGIONS]
    ]
    return PageSegmentation(regions, len(text), paper_level)


def _compute_ink_fraction(box: tuple[int, ...], ink: GrayscaleImage) -> float:
    region_ink = ink[box[1] : box[3], box[0] : box[2]]
    return np.count_nonzero(region_ink) / region_ink.size


@kernel
def estimate_skew(grayscale_image: GrayscaleImage) -> float:
    """Return the angle that maximizes the sharpness of the row and column projections of ink edges."""
    height, width = grayscale_image.shape
    points, count = empty((grayscale_image.size // 2, 3), np.float32), 0
    for y in range(2, height - 2):
        for x in range(2 + y % 2, width - 2, 2):
            if grayscale_image[y, x] > 2 * MIN_INK_CONTRAST:
                if max(grayscale_image[y + 1, x], grayscale_image[y + 2, x]) < MIN_INK_CONTRAST:
                    points[count, 0], points[count, 1], points[count, 2] = y, -x, 0
                    count += 1
                elif max(grayscale_image[y, x + 1], grayscale_image[y, x + 2]) < MIN_INK_CONTRAST:
                    points[count, 0], points[count, 1], points[count, 2] = x, y, 1
                    count += 1
    span = 2 * max(height, width)
    best, best_angle = 0.0, 0.0
    for angle in SKEW_ANGLES:
        lines, slope = zeros(2 * span, np.int32), np.float32(np.tan(angle))
        for n in range(0, count, 1 + count // 4000):
            lines[int(points[n, 0] + slope * points[n, 1] + span * (points[n, 2] + 0.25))] += 1
        sharpness = 0.0
        for n in range(len(lines) - 1):
            sharpness += (lines[n] + lines[n + 1]) ** 2
        if sharpness * (1 - abs(angle)) > best:
            best, best_angle = sharpness * (1 - abs(angle)), angle
    return best_angle


@kernel
def _compute_component_stats(labels: NDArray[np.int32], count: int) -> Boxes:
    """Return left, top, right, bottom and area for each label from 1. OpenCV's version is far slower."""
    stats = zeros((count, 5), np.intp)
    for component in stats:
        component[0] = component[1] = labels.size
    for y, row in enumerate(labels):
        start = 0
        for x in range(1, len(row) + 1):
            if x == len(row) or row[x] != row[start]:
                component = stats[row[start]]
                component[0], component[1], component[2], component[3] = (
                    min(component[0], start),
                    min(component[1], y),
                    max(component[2], x),
                    y + 1,
                )
                component[4], start = component[4] + x - start, x
    return stats[1:]


def _classify_components(ink: GrayscaleImage) -> tuple[Boxes, Boxes]:
    """Return non-text components as (left, top, right, bottom, area, is_large), and the text boxes."""
    page_size = max(ink.shape)
    count, labels = cv2.connectedComponents(ink, connectivity=4)
    stats = _compute_component_stats(np.asarray(labels), count)
    boxes, area, (width, height) = stats[:, :4], stats[:, 4], (stats[:, 2:4] - stats[:, :2]).T
    short_side, long_side = np.minimum(width, height), np.maximum(width, height)
    at_edge = (boxes[:, :2] < 2).any(1) | (boxes[:, 2:] > np.subtract(ink.shape[::-1], 2)).any(1)
    is_rule = (long_side > 0.5 * page_size) & (
        (long_side > 9 * short_side) | (at_edge & (area < 0.03 * page_size * long_side))
    )
    is_small = short_side <= MAX_TEXT_HEIGHT * page_size
    usable = ~is_rule & (area > 5)
    small = np.flatnonzero(usable & is_small)
    horizontal_text, vertical_text = (
        _detect_text_lines(
            boxes[small][:, axes].copy(), boxes[small, axes[0]].argsort(kind="stable"), page_size
        )
        for axes in ([0, 1, 2, 3], [1, 0, 3, 2])
    )
    is_text = np.zeros(len(boxes), bool)
    is_text[small] = (
        horizontal_text
        if area[small][horizontal_text].sum() >= area[small][vertical_text].sum()
        else vertical_text
    )
    return np.c_[boxes, area, ~is_small][usable & ~is_text], boxes[is_text | is_rule]


@kernel
def _detect_text_lines(boxes: Boxes, order: NDArray[np.intp], page_size: int) -> NDArray[np.bool_]:
    """Mark the components that form horizontal lines of text. `order` sorts them by left edge."""
    line = empty(len(boxes), np.intp)
    spans = boxes.copy()
    for n, i in enumerate(order):
        line[i] = i
        for j in order[:n]:
            overlap = min(boxes[i, 3], boxes[j, 3]) - max(boxes[i, 1], boxes[j, 1])
            if (
                overlap > 0.45 * max(boxes[i, 3] - boxes[i, 1], boxes[j, 3] - boxes[j, 1])
                and boxes[i, 0] - boxes[j, 2] < MAX_WORD_GAP * page_size
            ):
                line[i] = line[j]
                span = spans[line[i]]
                span[1], span[2], span[3] = (
                    min(span[1], boxes[i, 1]),
                    max(span[2], boxes[i, 2]),
                    max(span[3], boxes[i, 3]),
                )
                break
    result = empty(len(boxes), np.bool_)
    for i in range(len(boxes)):
        left, top, right, bottom = spans[line[i]]
        result[i] = 4 <= bottom - top <= 1.2 * MAX_TEXT_HEIGHT * page_size and right - left > 2.5 * (
            bottom - top
        )
    return result


@kernel
def _grow_components(components: Boxes, is_active: NDArray[np.bool_], max_distance: float) -> None:
    for i in range(len(components)):
        a, has_grown = components[i], is_active[i] and components[i, 5] > 0
        while has_grown:
            has_grown = False
            for j in range(len(components)):
                b = components[j]
                if (
                    is_active[j]
                    and j != i
                    and max(a[0] - b[2], b[0] - a[2], a[1] - b[3], b[1] - a[3]) <= max_distance
                ):
                    a[0], a[1], a[2], a[3] = (
                        min(a[0], b[0]),
                        min(a[1], b[1]),
                        max(a[2], b[2]),
                        max(a[3], b[3]),
                    )
                    a[4], is_active[j], has_grown = a[4] + b[4], False, True


def _merge_components(components: Boxes, max_distance: float) -> Boxes:
    """Merge into each large component those within `max_distance` pixels."""
    components, is_active = components.copy(), np.ones(len(components), np.bool_)
    _grow_components(components, is_active, max_distance)
    return components[is_active & (components[:, 5] > 0)]


def _group_components(components: Boxes, page_size: int) -> list[tuple[int, ...]]:
    components = components[np.argsort(-components[:, 4])]
    components[:1, 5] = 1  # a faint picture may have no large component
    groups: dict[tuple[int, ...], None] = {}
    for max_distance in MERGE_DISTANCES:
        for subset in (components, components[components[:, 5] > 0]):
            for left, top, right, bottom, *_ in _merge_components(subset, max_distance * page_size)[
                :6
            ].tolist():
                shorter, longer = sorted((right - left, bottom - top))
                if longer > MIN_PICTURE_SIZE * page_size and shorter > max(4, longer / 12):
                    groups[left + 1, top + 1, right - 1, bottom - 1] = None  # undoes the dilation by the blur
    return list(groups)


def _measure_margins(box: tuple[int, ...], ink: GrayscaleImage, text: Boxes) -> tuple[float, ...]:
    left, top, right, bottom = box
    outer_text = text[
        (text[:, 2] <= left) | (text[:, 0] >= right) | (text[:, 3] <= top) | (text[:, 1] >= bottom)
    ]
    same_rows = outer_text[(outer_text[:, 3] > top) & (outer_text[:, 1] < bottom)]
    same_columns = outer_text[(outer_text[:, 2] > left) & (outer_text[:, 0] < right)]
    free_space = (
        left - same_rows[same_rows[:, 2] <= left, 2].max(initial=0),
        top - same_columns[same_columns[:, 3] <= top, 3].max(initial=0),
        same_rows[same_rows[:, 0] >= right, 0].min(initial=ink.shape[1]) - right,
        same_columns[same_columns[:, 1] >= bottom, 1].min(initial=ink.shape[0]) - bottom,
    )
    region_ink = ink[top:bottom, left:right]
    edges = (region_ink[:, :2], region_ink[:2], region_ink[:, -2:], region_ink[-2:])
    lengths = (right - left, bottom - top) * 2
    return tuple(
        0.0 if edge.size and edge.mean() > 0.5 else space / max(length, 1)
        for space, edge, length in zip(free_space, edges, lengths, strict=True)
    )
