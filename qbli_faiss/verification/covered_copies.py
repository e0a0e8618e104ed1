"""Recognition of a copy that the classifier rejects because captions or stickers cover much of it.

Such a cover distorts the tone curve and the alignment of the whole region. Local correlation under the
keypoints' own homography depends on neither. It counts only corner-like texture, because the straight edges
of frames agree in unrelated images. The values were tuned on simulated copies of the tuning images.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from qbli_faiss.features.thumbnail import ColorImage
from qbli_faiss.geometry.array_types import FloatArray, GrayscaleImage
from qbli_faiss.geometry.homography import compose_homographies
from qbli_faiss.geometry.quadrilateral import get_box_corners
from qbli_faiss.verification.candidate import Candidate
from qbli_faiss.verification.comparison.cells import CELL_SIZE
from qbli_faiss.verification.comparison.differences import create_entry_sampler, mask_box
from qbli_faiss.verification.comparison.registration import Sampler, choose_grid

MIN_INLIERS, MAX_MEASURED_CANDIDATES = 9, 3
WINDOW_SIZE, MIN_LOCAL_CORRELATION = 11, 0.9
MIN_CORNER_ENERGY, MIN_CORNER_RATIO = (
    2,
    0.12,
)  # the structure tensor's smaller eigenvalue; that over its trace
# Identical pixels at the thumbnail's resolution, and their fraction of the texture. Either pair suffices.
MIN_IDENTICAL_AREAS = ((1200, 0.22), (500, 0.5))
# Of each side; of the identical pixels. A template surrounds its picture, so it leaves none in the center.
CENTER_MARGIN, MIN_CENTER_FRACTION = 0.22, 0.08
MAX_RIVAL_RATIO = 0.5  # of the identical area; a shared template is identical in several entries
MIN_RIVAL_ENTRY_COUNT = 10  # in a smaller collection, the lack of a rival is no evidence


class _Agreement(NamedTuple):
    identical_count: int
    textured_count: int


def find_covered_copy(candidates: Sequence[Candidate], query: GrayscaleImage) -> Candidate | None:
    """Return the keypoint candidate whose texture the query reproduces in part, unless it has a rival."""
    ranked = sorted(candidates, key=_count_inliers, reverse=True)[:MAX_MEASURED_CANDIDATES]
    measured = [(_measure_agreement(c, query), c) for c in ranked if _count_inliers(c) >= MIN_INLIERS]
    if not measured:
        return None
    (identical_count, textured_count), best = max(measured, key=lambda pair: pair[0])
    is_sufficient = any(
        identical_count >= max(count, fraction * textured_count) for count, fraction in MIN_IDENTICAL_AREAS
    )
    has_rival = any(
        other.entry.row_id != best.entry.row_id and count > MAX_RIVAL_RATIO * identical_count
        for (count, _), other in measured
    )
    return best if is_sufficient and not has_rival else None


def _count_inliers(candidate: Candidate) -> int:
    return 0 if candidate.inliers is None else len(candidate.inliers)


def _measure_agreement(candidate: Candidate, query: GrayscaleImage) -> _Agreement:
    entry = candidate.entry
    grid = choose_grid(candidate, get_box_corners((0, 0, *query.shape[::-1])))
    if not grid or entry.alpha_layer:  # The shapes of a drawing recur in others.
        return _Agreement(0, 0)
    to_query = compose_homographies(candidate.thumbnail_to_query, grid.to_thumbnail)
    sampler = Sampler(ColorImage(query, None), to_query, grid)
    query_x, query_y = _compute_gradients(sampler.sample_luma())
    entry_x, entry_y = _compute_gradients(create_entry_sampler(entry, grid.to_thumbnail, grid).sample_luma())
    xx, xy, yy, query_energy, covariance = (
        cv2.blur(products, (WINDOW_SIZE, WINDOW_SIZE))
        for products in (
            entry_x**2,
            entry_x * entry_y,
            entry_y**2,
            query_x**2 + query_y**2,
            entry_x * query_x + entry_y * query_y,
        )
    )
    energy = xx + yy
    corner_energy = energy / 2 - np.sqrt((xx - yy) ** 2 / 4 + xy**2)
    is_textured = corner_energy > np.maximum(MIN_CORNER_ENERGY, MIN_CORNER_RATIO * energy)
    is_textured &= sampler.compute_valid_mask() > 0
    # A frame or a color chart lies outside the innermost box.
    is_textured &= mask_box(entry.boxes[-1], grid).repeat(CELL_SIZE, 0).repeat(CELL_SIZE, 1)
    is_identical = covariance > MIN_LOCAL_CORRELATION * np.sqrt((energy + 0.5) * (query_energy + 0.5))
    is_identical &= is_textured
    center = tuple(slice(round(CENTER_MARGIN * n), round((1 - CENTER_MARGIN) * n)) for n in energy.shape)
    if np.count_nonzero(is_identical[center]) <= MIN_CENTER_FRACTION * np.count_nonzero(is_identical):
        return _Agreement(0, 0)
    return _Agreement(
        *(round(np.count_nonzero(m) / grid.oversampling**2) for m in (is_identical, is_textured))
    )


def _compute_gradients(image: GrayscaleImage) -> list[FloatArray]:
    smooth = cv2.GaussianBlur(image.astype(np.float32), (0, 0), 1)
    return [np.asarray(cv2.Sobel(smooth, -1, n, 1 - n, ksize=1), np.float32) for n in (1, 0)]
