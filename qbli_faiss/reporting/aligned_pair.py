"""Rendering of an original and a copy in the same geometry."""

import cv2
import numpy as np
from PIL import Image

from qbli_faiss.geometry.quadrilateral import fit_region_homography
from qbli_faiss.imaging import Picture
from qbli_faiss.models.results import Hit, ImageComparison
from qbli_faiss.reporting.rendering import draw_differences

_UNCOVERED_COLOR = (229, 231, 235)  # Fills the part of the original that the copy does not show.
_MAX_COPY_SIZE = 2048  # Long side before warping, in pixels.


def render_aligned_pair(
    original: Image.Image, copy: Picture, match: Hit | ImageComparison
) -> tuple[Image.Image, Image.Image]:
    """Return `original` and `copy` warped onto it, in RGB with `match.differences` outlined on both.

    Args:
        original: The whole entry or reference, at the output size.
        copy: The query page that `match.corners` refer to. It is not warped if they are None.
        match: The geometry and the differences.
    """
    if match.region is None or match.corners is None:
        return original.convert("RGB"), copy.scaled(max(original.size)).convert("RGB")
    warped_copy = warp_copy(copy, match, original.size)
    return draw_differences(original, match.differences), draw_differences(warped_copy, match.differences)


def warp_copy(copy: Picture, match: Hit | ImageComparison, size: tuple[int, int]) -> Image.Image:
    """Return `copy` in RGB, in the geometry and polarity of its original at `size`. `match` has corners."""
    assert match.region and match.corners
    corners = np.divide(match.corners, copy.size)
    # Reduce the copy to the output's resolution first, because warping does not filter.
    (left, top, right, bottom), (width, height) = match.region, size
    output_area = (right - left) * width * (bottom - top) * height
    scale = np.sqrt(output_area / max(1, cv2.contourArea(np.array(match.corners, np.float32))))
    source = copy.scaled(min(_MAX_COPY_SIZE, max(1, round(scale * max(copy.size))))).convert("RGB")
    to_source = fit_region_homography(match.region, (corners * source.size - 0.5).tolist())
    from_output = np.array([[1 / width, 0, 0.5 / width], [0, 1 / height, 0.5 / height], [0, 0, 1]])
    pixels = cv2.warpPerspective(
        255 - np.asarray(source) if match.negative else np.asarray(source),
        to_source @ from_output,
        size,
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderValue=_UNCOVERED_COLOR,
    )
    return Image.fromarray(pixels)
