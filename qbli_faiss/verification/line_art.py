"""Checks for single shapes and letters, which recur in unrelated images."""

import cv2
import numpy as np

from qbli_faiss.features.thumbnail import THUMBNAIL_SIZE
from qbli_faiss.geometry.pyramid import Pyramid, warp_region
from qbli_faiss.geometry.quadrilateral import compute_area
from qbli_faiss.verification.candidate import Candidate, EntryFeatures

MIN_BACKGROUND_FRACTION, BACKGROUND_TOLERANCE = 0.75, 6  # of the thumbnail; in gray levels
MIN_SHARED_INK_FRACTION = 0.75
MAX_ELEMENT_AREA_FRACTION, MAX_ELEMENT_INK_FRACTION = 0.05, 0.5  # of the page; of the entry's ink
MAX_MARK_AREA_FRACTION, MARK_PATCH_SIZE = 0.03, 32  # of the page; in pixels
MAX_MARK_MIDTONE_FRACTION, MIN_MARK_SOLIDITY = 0.2, 0.9
MIN_MARK_FILL_FRACTION = 0.15  # of its region; a triangle has at least 0.3
# A symbol has few edges, and away from them nearly all of its pixels have one of a few gray levels.
MAX_SYMBOL_EDGE_FRACTION, SYMBOL_LEVEL_COUNT, MIN_SYMBOL_FLAT_FRACTION = 0.04, 4, 0.98
_NEIGHBORHOOD = np.ones((3, 3), np.uint8)


def shares_only_an_element(candidate: Candidate, query: Pyramid) -> bool:
    """Return whether the entry is a sparse drawing, and both it and the query have much ink of their own.

    A copy lacks ink if it is cropped or faded, and has extra ink if it is annotated, but seldom both.
    """
    entry = candidate.entry
    expected = entry.pyramid.pixels[: THUMBNAIL_SIZE**2].reshape(THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    contrast = np.abs(expected - np.median(expected[::4, ::4]))
    is_background = contrast < BACKGROUND_TOLERANCE
    if is_background.mean() < MIN_BACKGROUND_FRACTION or entry.alpha_layer is not None:
        return False
    observed, visibility = warp_region(query, candidate.locate_box(0), THUMBNAIL_SIZE)
    entry_ink, is_visible = contrast > 0.4 * contrast.max(), visibility > 0
    if not (entry_ink & is_visible).any() or not (is_background & is_visible).any():
        return False
    observed_contrast = np.abs(observed - np.median(observed[is_background & is_visible]))
    ink_level = np.quantile(observed_contrast[entry_ink & is_visible], 0.9)
    query_ink = (observed_contrast > 0.4 * ink_level) & is_visible
    entry_fraction, query_fraction = (
        (np.count_nonzero(cv2.dilate(other.view(np.uint8), _NEIGHBORHOOD)[ink]) + 1)
        / (np.count_nonzero(ink) + 1)
        for ink, other in ((entry_ink, query_ink), (query_ink, entry_ink))
    )
    is_small = compute_area(candidate.corners) < MAX_ELEMENT_AREA_FRACTION * query.levels[0, 1:].prod()
    if is_small and entry_fraction < MAX_ELEMENT_INK_FRACTION:  # the query's own ink lies outside the entry
        return True
    return bool(entry_fraction < MIN_SHARED_INK_FRACTION and query_fraction < MIN_SHARED_INK_FRACTION)


def is_plain_mark(candidate: Candidate, query: Pyramid, page_area: float) -> bool:
    """Return whether the region is a small, solid, convex mark, such as a bullet or a letterhead's logo.

    It is the silhouette of many entries, and identifies none. `page_area` is in pixels of `query`, which
    may be a part of the page.
    """
    if compute_area(candidate.corners) > MAX_MARK_AREA_FRACTION * page_area:
        return False
    patch, visibility = warp_region(query, candidate.homography, MARK_PATCH_SIZE)
    levels = (patch - patch.min()) / (np.ptp(patch) + 1)
    if np.mean(np.abs(levels - 0.5) < 0.3) > MAX_MARK_MIDTONE_FRACTION:
        return False
    center = MARK_PATCH_SIZE // 2
    mask = (((levels > 0.5) == (levels[center, center] > 0.5)) & (visibility > 0)).view(np.uint8)
    # The center of a sparse drawing is its background, or one small element.
    if not MIN_MARK_FILL_FRACTION < mask.mean() < MIN_MARK_SOLIDITY:
        return False
    contour = max(cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0], key=cv2.contourArea)
    hull = cv2.fillConvexPoly(np.zeros_like(mask), cv2.convexHull(contour), (1,))
    return bool(mask[hull > 0].mean() > MIN_MARK_SOLIDITY)


def is_symbol(entry: EntryFeatures) -> bool:
    """Return whether the entry is a few flat shapes, such as an arrow, whose orientation matters."""
    luma = entry.color_image.luma
    edges = cv2.Canny(luma, 60, 120)
    if np.count_nonzero(edges) > MAX_SYMBOL_EDGE_FRACTION * luma.size:
        return False
    counts = np.bincount(luma[cv2.dilate(edges, _NEIGHBORHOOD, iterations=5) == 0], minlength=256)
    total = counts.sum()
    for _ in range(SYMBOL_LEVEL_COUNT):
        level = int(counts.argmax())
        counts[max(0, level - BACKGROUND_TOLERANCE) : level + BACKGROUND_TOLERANCE + 1] = 0
    return bool(counts.sum() <= (1 - MIN_SYMBOL_FLAT_FRACTION) * total)
