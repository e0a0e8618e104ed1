"""Resampling of a query and an entry onto one grid, at the resolution that both have."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import cv2
import numpy as np

from qbli_faiss.features.thumbnail import THUMBNAIL_SIZE, ColorImage
from qbli_faiss.geometry.array_types import FloatArray, GrayscaleImage
from qbli_faiss.geometry.homography import (
    EDGE_TO_CENTER,
    Homography,
    compose_homographies,
    compute_extent,
    make_box_homography,
)
from qbli_faiss.geometry.quadrilateral import (
    UNIT_SQUARE,
    Quadrilateral,
    clip_unit_square,
)
from qbli_faiss.verification.candidate import Candidate
from qbli_faiss.verification.comparison.cells import (
    CELL_SIZE,
    average_cell_products,
    resize_to_cells,
    smooth_cells,
)

MIN_GRID_SIZE, GRID_MULTIPLE = 48, 16  # pixels
MAX_FLOW_STEP = 3.0  # pixels: the range of the linearization
# Suppresses the terms that the image does not constrain, and the quadratic ones most.
FLOW_DAMPING = np.array([0.002, 0.002, 0.002, 0.02, 0.02, 0.02] * 2)


class Grid(NamedTuple):
    """A rectangle of an entry, sampled at a working resolution."""

    to_thumbnail: Homography  # from the unit square to the rectangle, in pixels at `THUMBNAIL_SIZE`
    width: int
    height: int
    oversampling: float  # grid pixels per pixel of the coarser image

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and columns of cells."""
        return self.height // CELL_SIZE, self.width // CELL_SIZE


@dataclass(frozen=True)
class Patch:
    """An image on a `Grid`."""

    luma: GrayscaleImage
    chroma: FloatArray | None  # centered on 0, at half the resolution
    valid_mask: GrayscaleImage  # 255 inside the source image, else 0

    @cached_property
    def cell_chroma(self) -> FloatArray:
        """The smoothed mean of `chroma`, which must be present, over each cell."""
        assert self.chroma is not None
        return smooth_cells(resize_to_cells(self.chroma, tuple(n // CELL_SIZE for n in self.luma.shape)))

    @cached_property
    def cell_luma(self) -> FloatArray:
        """The smoothed mean of `luma` over each cell."""
        return smooth_cells(resize_to_cells(self.luma, tuple(n // CELL_SIZE for n in self.luma.shape)))

    def invert_tones(self) -> Patch:
        """Return the negative."""
        return Patch(255 - self.luma, None if self.chroma is None else -self.chroma, self.valid_mask)


def choose_grid(candidate: Candidate, window: Quadrilateral) -> Grid | None:
    """Return the grid of the part of the entry that lies in `window`, or None if there is no such part."""
    entry, to_query = candidate.entry, candidate.thumbnail_to_query
    visible = THUMBNAIL_SIZE * clip_unit_square(candidate.locate_box(0), window)
    start, end = visible.min(0, initial=THUMBNAIL_SIZE), visible.max(0, initial=0)
    if not (end - start).min() > 2:
        return None
    box = make_box_homography(*map(float, (*start, *end)))
    entry_pixels = np.minimum(entry.size, len(entry.color_image.luma)) * (end - start) / THUMBNAIL_SIZE
    pixels = np.minimum(entry_pixels, compute_extent(compose_homographies(to_query, box)))
    width, height = (
        np.maximum(MIN_GRID_SIZE, GRID_MULTIPLE * np.round(pixels / GRID_MULTIPLE)).astype(int).tolist()
    )
    return Grid(box, width, height, math.sqrt(width * height / pixels.prod()))


class Sampler:
    """Samples one image on a grid, through a homography and a quadratic flow field."""

    def __init__(
        self, image: ColorImage, homography: Homography, grid: Grid, window: Quadrilateral | None = None
    ) -> None:
        """`homography` maps the unit square to the pixels of `image`. Pixels outside `window` are invalid."""
        self._image, self._homography, self._grid = image, homography, grid
        height, width = image.luma.shape
        self._window = np.asarray(UNIT_SQUARE * (width, height), np.float32) if window is None else window
        self._flow = np.zeros((6, 2), np.float32)
        extent_x, extent_y = compute_extent(homography)
        reduction = min(extent_x / grid.width, extent_y / grid.height)
        self._luma: cv2.typing.MatLike = image.luma
        if reduction > 1.2:
            sigma = 0.42 * math.sqrt(reduction**2 - 1)
            self._luma = cv2.GaussianBlur(image.luma, (2 * math.ceil(2 * sigma) + 1,) * 2, sigma)

    def sample_patch(self) -> Patch:
        """Return the image on the grid."""
        return Patch(self.sample_luma(), self.sample_chroma(), self.compute_valid_mask())

    def sample_luma(self) -> GrayscaleImage:
        """Return the luma on the grid."""
        grid = self._grid
        if not self._flow.any():
            pixel_to_unit = make_box_homography(
                0.5 / grid.width, 0.5 / grid.height, 1.5 / grid.width, 1.5 / grid.height
            )
            matrix = compose_homographies(
                EDGE_TO_CENTER, compose_homographies(self._homography, pixel_to_unit)
            )
            flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
            return np.asarray(
                cv2.warpPerspective(
                    self._luma, matrix, (grid.width, grid.height), None, flags, cv2.BORDER_REPLICATE
                )
            )
        positions = cv2.resize(self._locate_cells() - np.float32(0.5), None, fx=CELL_SIZE, fy=CELL_SIZE)
        positions = positions[CELL_SIZE:-CELL_SIZE, CELL_SIZE:-CELL_SIZE]
        return np.asarray(
            cv2.remap(self._luma, positions, _NO_MAP, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
        )

    def sample_chroma(self) -> FloatArray | None:
        """Return the chroma, centered on 0, at half the resolution of the grid."""
        if (chroma := self._image.chroma) is None:
            return None
        scale = np.divide(chroma.shape[1::-1], self._image.luma.shape[::-1], dtype=np.float32)
        positions = cv2.resize(self._locate_cells() * scale - np.float32(0.5), None, fx=4, fy=4)[4:-4, 4:-4]
        samples = cv2.remap(chroma, positions, _NO_MAP, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
        return np.subtract(samples, 128, dtype=np.float32)

    def compute_valid_mask(self) -> GrayscaleImage:
        """Return the grid's pixels inside the window, less a border where the surroundings bleed in."""
        grid, mask = self._grid, np.zeros((self._grid.height, self._grid.width), np.uint8)
        if len(polygon := clip_unit_square(self._homography, self._window)):
            cv2.fillConvexPoly(
                mask, np.round(polygon * (grid.width, grid.height) - 0.5).astype(np.int32), (255,)
            )
        element = np.ones((2 * round(grid.oversampling + max(mask.shape) / 100) + 1,) * 2, np.uint8)
        return np.asarray(cv2.erode(mask, element, borderType=cv2.BORDER_CONSTANT, borderValue=(0,)))

    def refine_flow(self, observed: FloatArray, predicted: FloatArray, weights: FloatArray) -> float:
        """Take one Lucas-Kanade step that moves `observed` toward `predicted`, and return its size in pixels.

        The flow absorbs what remains of the homography's error, lens distortion and the curvature of a page.
        Both images are the same band of `decompose_bands`. `weights` has one value per cell.
        """
        cell_size = len(observed) // len(weights)
        _, covariance, energy = average_cell_products(observed, predicted, cell_size)
        gain = max(float((weights * covariance).sum() / ((weights * energy).sum() + 1e-3)), 0.05)
        residual, mean = observed - np.float32(gain) * predicted, observed + np.float32(gain) * predicted
        dx, dy = (np.asarray(cv2.Sobel(mean, -1, n, 1 - n, ksize=1, scale=0.25), np.float32) for n in (1, 0))
        xx, xy, yy = average_cell_products(dx, dy, cell_size)
        (_, xr, rr), yr = (
            average_cell_products(dx, residual, cell_size),
            average_cell_products(dy, residual, cell_size)[1],
        )
        weights = weights / (rr + 0.15 * (xx + yy) + 1)
        basis = _get_flow_basis(*weights.shape)[1:-1, 1:-1].reshape(-1, 6)
        xx, xy, yy = (basis.T * (weights * np.stack([xx, xy, yy])).reshape(3, 1, -1)) @ basis
        system = np.vstack([np.hstack([xx, xy]), np.hstack([xy, yy])])
        system += np.diag(FLOW_DAMPING * (system.trace() / 12 + 1))
        step = np.linalg.solve(system, -((weights * np.stack([xr, yr])).reshape(2, -1) @ basis).ravel())
        step = step.reshape(2, 6).T * (CELL_SIZE / cell_size)
        length = float(np.abs(basis @ step).max())
        self._flow += step * min(1, MAX_FLOW_STEP / (length + 1e-6)) / (self._grid.width, self._grid.height)
        return length

    def _locate_cells(self) -> FloatArray:
        """Return the image position of each cell's center, with one more cell on every side."""
        basis = _get_flow_basis(*self._grid.shape)
        positions = (basis[..., 1:3] + 1) / 2 + basis @ self._flow
        return np.asarray(cv2.perspectiveTransform(positions, self._homography), np.float32)


_NO_MAP: Any = None  # an interleaved map needs no second one, which the type stubs do not allow


@lru_cache(maxsize=256)
def _get_flow_basis(row_count: int, column_count: int) -> FloatArray:
    x, y = np.meshgrid(
        *((2 * np.arange(-1, count + 1) + 1) / count - 1 for count in (column_count, row_count))
    )
    return np.stack([np.ones_like(x), x, y, x * x - 1 / 3, x * y, y * y - 1 / 3], -1).astype(np.float32)
