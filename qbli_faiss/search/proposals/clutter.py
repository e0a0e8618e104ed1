"""Distinction of an unmatched picture from the clutter around a photographed object."""

from collections.abc import Sequence

import cv2
import numpy as np

from qbli_faiss.geometry.array_types import GrayscaleImage
from qbli_faiss.geometry.quadrilateral import Quadrilateral, compute_area, fit_homography

PATCH_SIZE, RING_WIDTH = 48, 4  # pixels of the resampled region, and of the surround on each side
DOMINANT_FRACTION, MIN_AREA_RATIO = 0.15, 0.25  # a match's share of the page; a picture's area relative to it
MIN_PAPER_LEVEL, MIN_PAPER_FRACTION = 235, 0.68  # one margin may be a black band
MIN_CONTENT_DEVIATION = 12  # gray levels
MAX_RING_GRADIENT = 5  # gray levels between adjacent samples of a plain surround
MIN_PLAIN_FRACTION, MIN_VISIBLE_FRACTION = 0.8, 0.9  # of the surround


def is_scanned_document(image: GrayscaleImage) -> bool:
    """Return whether the margins of a page with text are white paper, which leaves no space for clutter."""
    margins = np.concatenate([image[1], image[-2], image[:, 1], image[:, -2]])
    return bool(np.mean(margins > MIN_PAPER_LEVEL) > MIN_PAPER_FRACTION)


def is_clutter(
    image: GrayscaleImage, region: Quadrilateral, matched_regions: Sequence[Quadrilateral], *, has_text: bool
) -> bool:
    """Return False for a textured region on a plain surface, unless it is far smaller than a match.

    If the page `has_text`, the surround may hold text.
    """
    matched_area = max(map(compute_area, matched_regions), default=0)
    if matched_area > DOMINANT_FRACTION * image.size and compute_area(region) < MIN_AREA_RATIO * matched_area:
        return True
    size = PATCH_SIZE + 2 * RING_WIDTH
    steps = (np.arange(size, dtype=np.float32) + 0.5 - RING_WIDTH) / PATCH_SIZE
    points = cv2.perspectiveTransform(np.dstack(np.meshgrid(steps, steps)), fit_homography(region))
    patch = cv2.remap(
        image, points[..., 0], points[..., 1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
    ).astype(np.float32)
    if (
        patch[2 * RING_WIDTH : -2 * RING_WIDTH, 2 * RING_WIDTH : -2 * RING_WIDTH].std()
        < MIN_CONTENT_DEVIATION
    ):
        return True
    is_visible = ((points >= 0) & (points < image.shape[::-1])).all(2)
    ring, is_ring_visible = (
        np.stack([one[0], one[-1], one[:, 0], one[:, -1]]) for one in (patch, is_visible)
    )
    is_plain = np.abs(np.diff(ring)) < MAX_RING_GRADIENT
    return bool(
        is_ring_visible.mean() < MIN_VISIBLE_FRACTION
        or (not has_text and is_plain.mean() < MIN_PLAIN_FRACTION)
    )
