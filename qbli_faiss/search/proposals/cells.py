"""Division of a crowded page into cells by recursive XY cut: at gutters, or else at straight seams."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from qbli_faiss.geometry.array_types import GrayscaleImage
from qbli_faiss.geometry.homography import Homography
from qbli_faiss.search.proposals.page_segmentation import estimate_paper_level, estimate_skew

MIN_CELL_FRACTION = 0.022  # of the square root of the page's area; text lines are thinner
MAX_PAGE_SIZE_RATIO = 2.3  # caps that root, as a multiple of the shorter side
MIN_CELL_PIXELS, MAX_CELL_ASPECT = 10, 6
MIN_SEAM_DISTANCE = 0.05  # from the side of a box, as a fraction of the page's shorter side
MIN_ISLAND_COUNT, MIN_LOBE_COUNT = 4, 6
LOBE_CORE_FRACTION, LOBE_INK_FRACTION = (
    0.62,
    0.6,
)  # of the largest inscribed radius; typical of a rotated print
MAX_GUTTER_INK_FRACTION = 0.015  # dust, streaks and rules
MIN_INK_CONTRAST, MAX_INK_CONTRAST = 12, 36  # gray levels, for a clean and for a mottled background
MIN_BORDER_FRACTION = 0.7  # of the border pixels that must fit the background
MIN_SEAM_FRACTION, SEAM_LENGTH_PENALTY = 0.42, 2.2  # a seam of n pixels needs 0.42 + 2.2 / sqrt(n)
MAX_SINGLE_AREA_RATIO = 2.5  # to the median; a larger cell may hold several pictures
MIN_NESTED_AREA_FRACTION = 0.15  # of the shorter side squared; a smaller box has no background of its own

type Box = tuple[int, int, int, int]  # left, top, right, bottom


class Cell(NamedTuple):
    """A box that may hold one picture."""

    box: Box
    ink_fraction: float  # 1 if the cell has no background
    has_gutter: bool


class CellLayout(NamedTuple):
    """The cells of a page, in pixels of its deskewed image."""

    cells: list[Cell]
    image: GrayscaleImage
    to_page: Homography  # from `image` to the input of `detect_cells`


def compute_box_area(box: Box) -> int:
    """Return the area in square pixels."""
    return (box[2] - box[0]) * (box[3] - box[1])


def crop_box[T: np.generic](image: NDArray[T], box: Box) -> NDArray[T]:
    """Return a view of the part of `image` in `box`."""
    return image[max(0, box[1]) : max(0, box[3]), max(0, box[0]) : max(0, box[2])]


def detect_cells(image: GrayscaleImage) -> CellLayout:
    """Deskew a page and cut it into cells. Text lines and blank areas belong to no cell."""
    (height, width), to_page = image.shape, np.eye(3)
    if (level := estimate_paper_level(image)) is not None:
        angle = estimate_skew(np.asarray(cv2.absdiff(image, np.full_like(image, level)), np.uint8))
        if abs(angle) > 1e-3:
            transform = cv2.getRotationMatrix2D((width / 2, height / 2), math.degrees(angle), 1)
            image = np.asarray(
                cv2.warpAffine(image, transform, (width, height), borderValue=(level,)), np.uint8
            )
            to_page[:2] = cv2.invertAffineTransform(transform)
    return CellLayout(list(_CellCutter(image).iter_cells((0, 0, width, height))), image, to_page)


class _Projector:
    """Row and column means of any box of a binary mask, from its integral image."""

    def __init__(self, mask: cv2.typing.MatLike, left: int = 0, top: int = 0) -> None:
        self._sums, self._left, self._top = cv2.integral(mask), left, top

    def project_box(self, box: Box, axis: int) -> NDArray[np.float64]:
        """Return the mean of each column if `axis` is 0, or of each row if it is 1."""
        sums = self._sums[
            box[1] - self._top : box[3] - self._top + 1, box[0] - self._left : box[2] - self._left + 1
        ]
        sums = sums.T if axis else sums
        totals = sums[-1] - sums[0]
        return np.asarray((totals[1:] - totals[:-1]) / (len(sums) - 1), np.float64)


class _CellCutter:
    def __init__(self, image: GrayscaleImage) -> None:
        self._image = image
        page_size = min(math.sqrt(image.size), MAX_PAGE_SIZE_RATIO * min(image.shape))
        self._min_size = max(MIN_CELL_PIXELS, round(MIN_CELL_FRACTION * page_size))
        self._seams: list[_Projector] = []

    def iter_cells(self, box: Box) -> Iterator[Cell]:
        """Cut `box` at the gutters of its own background, and its oversized parts at seams."""
        cells, ink, has_margin = [Cell(box, 1, False)], None, False
        if compute_box_area(box) > MIN_NESTED_AREA_FRACTION * min(self._image.shape) ** 2:
            ink, has_margin = _detect_ink(crop_box(self._image, box))
            if ink is not None:
                cells = list(self._cut_at_gutters(_Projector(ink, *box[:2]), box))
        areas = sorted(compute_box_area(cell.box) for cell in cells)
        max_area = MAX_SINGLE_AREA_RATIO * areas[len(areas) // 2] if len(areas) > 3 else 0
        for cell in cells:
            is_oversized = compute_box_area(cell.box) > max_area and cell.ink_fraction > 0.2
            if is_oversized and (parts := self._cut_at_seam(cell.box)):
                for part in parts:
                    yield from self.iter_cells(part)
            elif (
                is_oversized
                and has_margin
                and ink is not None
                and (islands := self._find_islands(ink, box, cell.box))
            ):
                yield from islands
            elif _compute_aspect(cell.box) < MAX_CELL_ASPECT:
                yield cell

    def _cut_at_gutters(self, ink: _Projector, box: Box) -> Iterator[Cell]:
        pending = [box]
        while pending:
            box = pending.pop()
            for axis in (1, 0):
                profile = ink.project_box(box, axis)
                is_inked = np.zeros(len(profile) + 2, bool)
                is_inked[1:-1] = profile > MAX_GUTTER_INK_FRACTION
                edges = (np.flatnonzero(is_inked[1:] != is_inked[:-1]) + box[axis]).tolist()
                if edges != [box[axis], box[axis + 2]]:
                    runs = zip(edges[::2], edges[1::2], strict=True)
                    pending += [
                        _slice_box(box, axis, *run) for run in runs if run[1] - run[0] >= self._min_size
                    ]
                    break
            else:
                yield Cell(box, float(profile.mean()), True)

    def _find_islands(self, ink: cv2.typing.MatLike, ink_box: Box, box: Box) -> list[Cell]:
        """Return the solid components in `box`, if there are several, such as rotated prints."""
        left, top = ink_box[:2]
        mask = crop_box(np.asarray(ink, np.uint8), (box[0] - left, box[1] - top, box[2] - left, box[3] - top))
        solid = cv2.morphologyEx(mask, cv2.MORPH_OPEN, np.ones((self._min_size // 2 | 1,) * 2, np.uint8))
        cells = []
        for contour in cv2.findContours(solid, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
            x, y, width, height = cv2.boundingRect(contour)
            if min(width, height) >= 1.5 * self._min_size:
                island = box[0] + x, box[1] + y, box[0] + x + width, box[1] + y + height
                cells.append(Cell(island, cv2.contourArea(contour) / (width * height), False))
        if len(cells) >= MIN_ISLAND_COUNT:
            return cells
        lobes = _detect_lobes(mask, 2 * self._min_size)
        return [
            Cell((box[0] + a, box[1] + b, box[0] + c, box[1] + d), LOBE_INK_FRACTION, False)
            for a, b, c, d in lobes
        ]

    def _cut_at_seam(self, box: Box) -> list[Box]:
        """Return the two sides of the most complete seam, or nothing if there is none."""
        self._seams = self._seams or [_Projector(_detect_steps(self._image, axis)) for axis in (0, 1)]
        margin, best_excess, parts = (
            max(self._min_size, round(MIN_SEAM_DISTANCE * min(self._image.shape))),
            0.0,
            [],
        )
        for axis, seams in enumerate(self._seams):
            if len(profile := seams.project_box(box, axis)[margin:-margin]):
                length, index = box[3 - axis] - box[1 - axis], int(profile.argmax())
                excess = profile[index] - MIN_SEAM_FRACTION - SEAM_LENGTH_PENALTY / math.sqrt(length)
                if excess > best_excess:
                    position, best_excess = box[axis] + margin + index, excess
                    parts = [
                        _slice_box(box, axis, box[axis], position),
                        _slice_box(box, axis, position + 1, box[axis + 2]),
                    ]
        return parts


def _detect_lobes(mask: GrayscaleImage, min_radius: int) -> list[Box]:
    """Return the boxes around the peaks of the distance transform, if a pile of prints makes many."""
    solid = cv2.morphologyEx(np.pad(mask, 2), cv2.MORPH_CLOSE, np.ones((3, 3), np.uint8))
    distances = cv2.distanceTransform(solid, cv2.DIST_L2, 3)[2:-2, 2:-2]
    radius = float(distances.max())
    if radius < min_radius:
        return []
    cores = np.asarray(distances > LOBE_CORE_FRACTION * radius).view(np.uint8)
    contours, margin = cv2.findContours(cores, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0], round(radius)
    boxes = [
        (x - margin, y - margin, x + width + margin, y + height + margin)
        for x, y, width, height in map(cv2.boundingRect, contours)
    ]
    return boxes if len(boxes) >= MIN_LOBE_COUNT else []


def _slice_box(box: Box, axis: int, start: int, end: int) -> Box:
    return (box[0], start, box[2], end) if axis else (start, box[1], end, box[3])


def _compute_aspect(box: Box) -> float:
    width, height = box[2] - box[0], box[3] - box[1]
    return max(width / height, height / width)


def _detect_steps(image: GrayscaleImage, axis: int) -> cv2.typing.MatLike:
    """Mark the pixels across which the intensity changes more than it does two pixels to either side."""
    gradient = cv2.convertScaleAbs(cv2.Sobel(image, cv2.CV_16S, 1 - axis, axis, ksize=1))
    kernel = np.array([[1, 0, 0, 0, 1]], np.uint8)
    neighbors = cv2.dilate(gradient, kernel.T if axis else kernel)
    return cv2.threshold(cv2.subtract(gradient, neighbors), 2, 1, cv2.THRESH_BINARY)[1]


def _detect_ink(image: GrayscaleImage) -> tuple[cv2.typing.MatLike | None, bool]:
    """Return the mask of what differs from the background, if any, and whether that surrounds the image."""
    height, width = image.shape
    steps = np.linspace(0, 1, 48)
    x, y = np.r_[steps, steps, 0 * steps, 0 * steps + 1], np.r_[0 * steps, 0 * steps + 1, steps, steps]
    levels = image[(y * (height - 1)).astype(int), (x * (width - 1)).astype(int)].astype(float)
    # Fit a bilinear gradient to the border, twice refitted without outliers.
    basis, residuals = np.c_[(1 - x) * (1 - y), x * (1 - y), (1 - x) * y, x * y], levels - np.median(levels)
    for _ in range(3):
        is_inlier = np.abs(residuals) <= 3 * np.median(np.abs(residuals)) + 2
        corner_levels = np.linalg.lstsq(basis[is_inlier], levels[is_inlier])[0]
        residuals = levels - basis @ corner_levels
    contrast = MIN_INK_CONTRAST + 3.5 * np.median(np.abs(residuals))
    has_margin = bool(
        contrast < MAX_INK_CONTRAST and np.mean(np.abs(residuals) < contrast) > MIN_BORDER_FRACTION
    )
    if has_margin:
        weights = np.c_[1 - steps, steps]
        grid = np.clip(weights @ corner_levels.reshape(2, 2) @ weights.T, 0, 255).round().astype(np.uint8)
        background = cv2.resize(grid, (width, height), interpolation=cv2.INTER_NEAREST)
    elif (level := estimate_paper_level(image)) is not None:
        background, contrast = np.full_like(image, level), MIN_INK_CONTRAST
    else:
        return None, False
    mask = cv2.threshold(cv2.absdiff(image, background), contrast, 1, cv2.THRESH_BINARY)[1]
    return cv2.medianBlur(mask, 3), has_margin  # removes dust, hairlines and JPEG ringing
