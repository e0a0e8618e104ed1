"""Verification of a keypoint match over the part of the entry that the query shows."""

import copy
import math
from collections.abc import Sequence

import cv2
import numpy as np

from qbli_faiss.features.thumbnail import THUMBNAIL_SIZE
from qbli_faiss.geometry.array_types import FloatArray
from qbli_faiss.geometry.homography import (
    Homography,
    compose_homographies,
    invert_homography,
    make_box_homography,
)
from qbli_faiss.geometry.quadrilateral import (
    Quadrilateral,
    compute_area,
    compute_intersection_area,
    compute_intersection_polygon,
    fit_homography,
    project_corners,
)
from qbli_faiss.verification.candidate import Candidate, VerifiedCandidate
from qbli_faiss.verification.verifier import Verifier

MAX_WINDOW_FRACTION = 0.9  # of the area that the page shows; a larger window gives the same result
MIN_WHOLE_FRACTION = 0.8  # of a box's area; a more visible box is verified whole
MIN_VISIBLE_FRACTION = 0.02  # of the entry's area: 18 pixels across in its thumbnail
COVERAGE_GRID_SIZE, MIN_INLIER_CELLS = 8, 2
PRIOR_CELLS = 4  # counted as cells with keypoints and no inlier, so that a few cells prove little


def verify_partial_match(
    verifier: Verifier, candidate: Candidate, windows: Sequence[Quadrilateral]
) -> VerifiedCandidate | None:
    """Return the best result over `windows`, the possible boundaries of the copy, or None if none applies."""
    results = (
        _verify_in_window(verifier, candidate, window) for window in _select_windows(candidate, windows)
    )
    return max(filter(None, results), key=lambda result: result.logit, default=None)


def _select_windows(candidate: Candidate, windows: Sequence[Quadrilateral]) -> list[Quadrilateral]:
    """Return the first window, and the smallest other one that holds the inliers and hides more."""
    (page, *others), (width, height) = windows, candidate.entry.reference_size
    assert candidate.inliers is not None
    inliers = cv2.perspectiveTransform((candidate.inliers / (width, height))[None], candidate.homography)[0]
    max_area = MAX_WINDOW_FRACTION * compute_intersection_area(candidate.corners, page)
    for window in sorted(others, key=compute_area):
        if compute_intersection_area(candidate.corners, window) < max_area and all(
            cv2.pointPolygonTest(window, point, True) > -2
            for point in inliers[:: 1 + len(inliers) // 16].tolist()
        ):
            return [page, window]
    return [page]


def _verify_in_window(
    verifier: Verifier, candidate: Candidate, window: Quadrilateral
) -> VerifiedCandidate | None:
    entry, inliers, config = candidate.entry, candidate.inliers, verifier.config
    assert inliers is not None
    to_query, size = candidate.thumbnail_to_query, entry.reference_size
    outer, inner = (_clip_box(entry.boxes[index], to_query, window, size) for index in (0, -1))
    if outer is None or inner is None:
        return None
    inlier_cells = _count_cells(inliers, inner, size)
    if inlier_cells < MIN_INLIER_CELLS:
        return None
    coverage = inlier_cells / (_count_cells(entry.keypoint_set.keypoints[:, :2], inner, size) + PRIOR_CELLS)
    visible_part = copy.copy(entry)
    visible_part.boxes = [outer, inner][: len(entry.boxes)]
    # Align the innermost box: a photo shows clutter where the original has a uniform border.
    homography = compose_homographies(to_query, visible_part.boxes[-1])
    part, correlation = Candidate(visible_part, len(visible_part.boxes) - 1, homography), 1.0
    if len(inliers) < config.min_trusted_inliers:
        part, correlation, *_ = verifier.align_candidate(part)
        if correlation < config.min_coarse_correlation:
            return None
    keypoint_features = np.array(
        [1, math.log2(len(inliers) / 45), coverage - 0.5, math.log2(inlier_cells)], np.float32
    )
    result = verifier.score_candidate(part, correlation, keypoint_features)
    homography = compose_homographies(result.candidate.thumbnail_to_query, entry.boxes[0])
    return result._replace(candidate=candidate._replace(homography=homography, window=window))


def _count_cells(positions: FloatArray, box: Homography, size: tuple[int, int]) -> int:
    """Count the interior grid cells of `box` that hold one of `positions`."""
    thumbnail_positions = positions * (THUMBNAIL_SIZE / np.array(size, np.float32))
    cells = np.floor(
        COVERAGE_GRID_SIZE * cv2.perspectiveTransform(thumbnail_positions[None], invert_homography(box))[0]
    )
    is_interior = ((cells > 0) & (cells < COVERAGE_GRID_SIZE - 1)).all(1)
    return len(set((cells[is_interior] @ (1, COVERAGE_GRID_SIZE)).tolist()))


def _clip_box(
    box: Homography, to_query: Homography, window: Quadrilateral, size: tuple[int, int]
) -> Homography | None:
    """Return the rectangle of a thumbnail's `box` that lies in a `window` of the query."""
    polygon = compute_intersection_polygon(project_corners(compose_homographies(to_query, box)), window)
    if polygon is None:
        return None
    # The thumbnail is stretched to a square, so right angles are measured at the reference size.
    to_reference = make_box_homography(0.0, 0.0, size[0] / THUMBNAIL_SIZE, size[1] / THUMBNAIL_SIZE)
    query_to_reference = compose_homographies(to_reference, invert_homography(to_query))
    polygon = np.asarray(cv2.perspectiveTransform(polygon, query_to_reference), np.float32)
    visible_area = cv2.contourArea(polygon)
    if visible_area > MIN_WHOLE_FRACTION * compute_area(
        project_corners(compose_homographies(to_reference, box))
    ):
        return box
    if visible_area < MIN_VISIBLE_FRACTION * size[0] * size[1]:
        return None
    rectangle = np.asarray(cv2.boxPoints(cv2.minAreaRect(polygon)), np.float32)
    return compose_homographies(invert_homography(to_reference), fit_homography(rectangle))
