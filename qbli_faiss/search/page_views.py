"""Parts of a query page at a higher resolution than the working one."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from qbli_faiss.geometry.array_types import GrayscaleImage
from qbli_faiss.geometry.homography import Homography
from qbli_faiss.geometry.quadrilateral import Quadrilateral
from qbli_faiss.imaging import Picture
from qbli_faiss.search.preprocessing import (
    MIN_CHROMA_SIZE,
    MIN_PAGE_SIZE,
    QueryPage,
    convert_to_array,
    downscale_image,
    erase_streaks,
    measure_bilevel_fraction,
)
from qbli_faiss.search.proposals.cells import Box, crop_box, detect_cells

MAX_DETAIL_PIXELS = 40_000_000
LAYOUT_PIXELS, MIN_LAYOUT_SIZE = 1_000_000, 480  # the image that is cut into cells, and its shorter side
MAX_VIEW_SIZE = 480
MIN_BILEVEL_FRACTION = 0.95


class PageViews:
    """A page's cells, and views of any box. Coordinates are pixels of `layout.image`."""

    def __init__(self, page: QueryPage, picture: Picture | None) -> None:
        """`picture` is `page` decoded at a higher resolution. Without it, the working image is used."""
        self._page, self._luma, self._chroma = page, page.grayscale_image, page.chroma
        self.is_bilevel = False
        if picture:
            scale = min(1, math.sqrt(MAX_DETAIL_PIXELS / math.prod(picture.image.size)))
            width = max(1, round(picture.image.width * scale))
            height = max(1, round(width * page.size[1] / page.size[0]))
            self._luma = downscale_image(pixels := convert_to_array(picture.image), width, height)
            self._chroma = picture.get_chroma(max(1, width // 2), max(1, height // 2))
            self.is_bilevel = measure_bilevel_fraction(pixels[::7, ::7]) > MIN_BILEVEL_FRACTION
            if self.is_bilevel:
                erase_streaks(self._luma)
        height, width = self._luma.shape
        scale = min(1, max(math.sqrt(LAYOUT_PIXELS / self._luma.size), MIN_LAYOUT_SIZE / min(width, height)))
        self.layout = detect_cells(downscale_image(self._luma, round(width * scale), round(height * scale)))
        self._magnification = 1 / scale
        self.to_page = _make_scaling(page.size, self.layout.image.shape[::-1]) @ self.layout.to_page
        """The map to pixels of the full-size page."""

    def extract_view(
        self, box: Box, masked_regions: Sequence[Quadrilateral] = (), blur_sigma: float = 0
    ) -> QueryPage:
        """Return `box` as a page of its own, with `masked_regions` filled with its mean level.

        `blur_sigma`, in pixels of the decoded page, removes a halftone screen.
        """
        extent = box[2] - box[0], box[3] - box[1]
        width, height = (max(MIN_PAGE_SIZE, round(length * self._magnification)) for length in extent)
        luma = self._warp_box(self._luma, box, (width, height))
        if blur_sigma:
            luma = np.asarray(cv2.GaussianBlur(luma, (0, 0), blur_sigma), np.uint8)
        if (scale := MAX_VIEW_SIZE / max(width, height)) < 1:
            width, height = (max(MIN_PAGE_SIZE, round(length * scale)) for length in (width, height))
            luma = np.asarray(cv2.resize(luma, (width, height), interpolation=cv2.INTER_AREA), np.uint8)
        to_layout, chroma = _map_to_box(box, (width, height)), None
        if self._chroma is not None:
            chroma_size = min(width, MIN_CHROMA_SIZE), min(height, MIN_CHROMA_SIZE)
            chroma = self._warp_box(self._chroma, box, chroma_size)
        if masked_regions:
            self._fill_regions(luma, masked_regions, np.linalg.inv(to_layout), box)
        return QueryPage(self._page.page, self._page.size, luma, chroma, self.to_page @ to_layout)

    def _fill_regions(
        self, luma: GrayscaleImage, regions: Sequence[Quadrilateral], to_view: Homography, box: Box
    ) -> None:
        level = float(crop_box(self.layout.image, box).mean())
        for region in regions:
            polygon = cv2.perspectiveTransform(region[None], to_view)[0]
            cv2.fillConvexPoly(luma, polygon.round().astype(np.int32), (level,))

    def _warp_box(self, image: NDArray[np.uint8], box: Box, size: tuple[int, int]) -> NDArray[np.uint8]:
        transform = _make_scaling(image.shape[1::-1], self._page.size) @ self.to_page @ _map_to_box(box, size)
        transform[:2, 2] += transform[:2, :2].sum(1) / 2 - 0.5  # OpenCV's coordinates are pixel centers
        # Crop first, because OpenCV cannot warp an image with a side of 32,767 pixels or more.
        corners = transform[:2] @ [[0, size[0], 0, size[0]], [0, 0, size[1], size[1]], [1, 1, 1, 1]]
        left, top = np.clip(corners.min(1) - 1, 0, np.subtract(image.shape[1::-1], 1)).astype(int).tolist()
        right, bottom = np.maximum(corners.max(1) + 2, (left + 1, top + 1)).astype(int).tolist()
        transform[:2, 2] -= left, top
        warped = cv2.warpAffine(
            image[top:bottom, left:right],
            transform[:2],
            size,
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REPLICATE,
        )
        return np.asarray(warped, np.uint8)


def _make_scaling(target_size: Sequence[int], source_size: Sequence[int]) -> Homography:
    return np.diag([target_size[0] / source_size[0], target_size[1] / source_size[1], 1])


def _map_to_box(box: Box, size: tuple[int, int]) -> Homography:
    """Return the map from an image of `size` onto `box`."""
    transform = _make_scaling((box[2] - box[0], box[3] - box[1]), size)
    transform[:2, 2] = box[:2]
    return transform
