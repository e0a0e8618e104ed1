"""Resizing and streak removal for a query page."""

from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from qbli_faiss.deadline import iter_until_deadline
from qbli_faiss.features.thumbnail import ColorImage
from qbli_faiss.geometry.array_types import GrayscaleImage
from qbli_faiss.geometry.homography import Homography
from qbli_faiss.geometry.quadrilateral import Quadrilateral, round_corners
from qbli_faiss.imaging import Picture
from qbli_faiss.imaging.blank_pages import skip_blank_pages
from qbli_faiss.imaging.decoder import decode_layers
from qbli_faiss.imaging.inputs import ImageLike
from qbli_faiss.imaging.transparency import reveal_content
from qbli_faiss.jit.allocation import empty, zeros
from qbli_faiss.jit.compiler import kernel
from qbli_faiss.models.results import Corners
from qbli_faiss.opencv_threads import single_threaded_opencv

MAX_PAGE_SIZE = 640  # pixels; a picture a fifth as wide as the page keeps a thumbnail's resolution
QUERY_DECODE_SIZE = 480
MIN_PAGE_SIZE = 8
MIN_CHROMA_SIZE = 120
STREAK_WIDTH = 3
MIN_STREAK_CONTRAST = 24  # gray levels


@dataclass(frozen=True)
class QueryPage:
    """A query page, or a view of part of one, at the working resolution."""

    page: int
    size: tuple[int, int]  # at full resolution, which results refer to
    grayscale_image: GrayscaleImage
    chroma: NDArray[np.uint8] | None = None
    to_page: Homography | None = None  # for a view: from its pixels to those of the full-size page

    @property
    def color_image(self) -> ColorImage:
        """The page for content comparison."""
        return ColorImage(self.grayscale_image, self.chroma)

    @classmethod
    @single_threaded_opencv
    def from_picture(cls, picture: Picture) -> QueryPage:
        """Reduce a decoded page to at most `MAX_PAGE_SIZE` pixels, and erase scanner streaks."""
        scale = min(1, MAX_PAGE_SIZE / max(picture.size))
        width, height = (max(MIN_PAGE_SIZE, round(length * scale)) for length in picture.size)
        grayscale_image = downscale_image(convert_to_array(picture.image), width, height)
        if scale < 1:  # in a smaller image, a line this thin may be content
            erase_streaks(grayscale_image)
        chroma = picture.get_chroma(max(1, min(width, MIN_CHROMA_SIZE)), max(1, min(height, MIN_CHROMA_SIZE)))
        return cls(picture.page, picture.size, grayscale_image, chroma)

    def to_page_coordinates(self, quad: Quadrilateral) -> Corners:
        """Convert a quadrilateral from the working resolution to pixels of the full-size page."""
        if self.to_page is not None:
            return round_corners(cv2.perspectiveTransform(quad[None].astype(np.float64), self.to_page)[0])
        return round_corners(quad * np.divide(self.size, self.grayscale_image.shape[::-1]))


def convert_to_array(image: Image.Image) -> GrayscaleImage:
    """Return a writable copy of an image in mode L."""
    return np.frombuffer(bytearray(image.tobytes()), np.uint8).reshape(image.height, image.width)


def measure_bilevel_fraction(samples: GrayscaleImage) -> float:
    """Return the fraction of `samples` that are nearly black or white."""
    return float(np.mean((samples < 24) | (samples > 231)))


def downscale_image(grayscale_image: GrayscaleImage, width: int, height: int) -> GrayscaleImage:
    """Average whole blocks, which is fast, and interpolate the remaining factor."""
    scale_x, scale_y = (
        max(1, int(current / target + 0.25))
        for current, target in ((grayscale_image.shape[1], width), (grayscale_image.shape[0], height))
    )
    if scale_x * scale_y > 1:
        grayscale_image = _average_blocks(grayscale_image, scale_x, scale_y)
    return (
        grayscale_image
        if grayscale_image.shape == (height, width)
        else np.asarray(cv2.resize(grayscale_image, (width, height)), np.uint8)
    )


@kernel
def _average_blocks(grayscale_image: GrayscaleImage, scale_x: int, scale_y: int) -> GrayscaleImage:
    means = empty((grayscale_image.shape[0] // scale_y, grayscale_image.shape[1] // scale_x), np.uint8)
    columns, scale = empty(grayscale_image.shape[1], np.uint32), np.float32(1 / (scale_x * scale_y))
    for y in range(len(means)):
        columns[:] = 0
        for row in grayscale_image[y * scale_y : (y + 1) * scale_y]:
            for x in range(len(row)):
                columns[x] += row[x]
        for x in range(means.shape[1]):
            total = 0
            for n in range(scale_x):
                total += columns[np.uintp(x * scale_x + n)]
            means[y, x] = np.float32(total) * scale + np.float32(0.5)
    return means


def erase_streaks(grayscale_image: GrayscaleImage) -> None:
    """Inpaint the streaks of a scanned or faxed page, in place."""
    _erase_lines(grayscale_image, 0)  # dirt on a sheet feeder
    _erase_lines(grayscale_image.T, 255)  # rows lost in transmission


def _erase_lines(grayscale_image: GrayscaleImage, polarity: int) -> None:
    """Inpaint thin lines that span all rows: dark ones, or light ones if `polarity` is 255."""
    streak_counts, paper_counts = _count_streak_pixels(np.ascontiguousarray(grayscale_image[::4]), polarity)
    for x in np.flatnonzero(
        (paper_counts > len(grayscale_image) // 32) & (streak_counts > 0.93 * paper_counts)
    ):
        neighbor = (
            grayscale_image[:, x - STREAK_WIDTH].astype(np.uint16) + grayscale_image[:, x + STREAK_WIDTH]
        ) // 2
        grayscale_image[:, x] = np.maximum(grayscale_image[:, x] ^ polarity, neighbor ^ polarity) ^ polarity


@kernel
def _count_streak_pixels(rows: GrayscaleImage, polarity: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Count per column the pixels that contrast with adjacent paper, and all that are adjacent to paper."""
    width = rows.shape[1]
    streak_counts, paper_counts = zeros(width, np.int32), zeros(width, np.int32)
    for y in range(len(rows)):
        row = rows[y]
        for x in range(width - 2 * STREAK_WIDTH):
            neighbor = min(row[x] ^ polarity, row[x + 2 * STREAK_WIDTH] ^ polarity)
            paper_counts[x + STREAK_WIDTH] += neighbor > 160
            streak_counts[x + STREAK_WIDTH] += (neighbor > 160) & (
                neighbor - MIN_STREAK_CONTRAST > row[x + STREAK_WIDTH] ^ polarity
            )
    return streak_counts, paper_counts


def iter_query_pages(image: ImageLike, name: str | None = None) -> Iterator[QueryPage]:
    """Yield the non-blank pages of `image`. `name` replaces its own in error messages.

    Raises:
        ImageError: Decoding fails, or every page is blank.
        DeadlineError: The deadline expired before the last page.
    """
    pictures = map(reveal_content, iter_until_deadline(decode_layers(image, QUERY_DECODE_SIZE, name)))
    return map(QueryPage.from_picture, skip_blank_pages(pictures, name or image))
