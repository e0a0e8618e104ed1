"""Keypoint correspondences between a query and one entry, and the homography that they imply."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from qbli_faiss.features.local_descriptors.hessian_detector import SCALE, X, Y
from qbli_faiss.features.local_descriptors.patch_descriptor import ANGLE
from qbli_faiss.geometry.array_types import FloatArray
from qbli_faiss.geometry.homography import Homography
from qbli_faiss.jit.allocation import empty, zeros
from qbli_faiss.jit.compiler import inlined, kernel
from qbli_faiss.jit.simd import count_set_bits, count_trailing_zeros

IndexArray = NDArray[np.int64]

MAX_HAMMING_DISTANCE = 30  # of 96 bits
MIN_INLIERS = 4  # few, because pixel alignment rejects a chance fit cheaply
MIN_PERSPECTIVE_PAIRS, MIN_PERSPECTIVE_SEED_INLIERS = 16, 6
MAX_REPROJECTION_ERROR = 3.0  # pixels of the entry at its reference size


class KeypointSet(NamedTuple):
    """The keypoints of one image."""

    keypoints: FloatArray  # (count, 4): x, y, scale, angle
    codes: NDArray[np.uint32]  # (3, count): the binary descriptors


def match_keypoints(
    reference: KeypointSet, observed: KeypointSet, reference_seed: FloatArray, observed_seed: FloatArray
) -> tuple[Homography, FloatArray] | None:
    """Grow one seed correspondence into a homography.

    Returns:
        The map from reference to observed pixels and the inliers' reference positions, or None.
    """
    pairs = _match_descriptors(*reference, *observed, reference_seed, observed_seed)
    if len(pairs) < MIN_INLIERS:
        return None
    source, target = reference.keypoints[pairs[:, 0], :2], observed.keypoints[pairs[:, 1], :2]
    threshold = MAX_REPROJECTION_ERROR * float(observed_seed[SCALE] / reference_seed[SCALE])
    similarity, inliers = cv2.estimateAffinePartial2D(
        source, target, ransacReprojThreshold=1.5 * threshold, maxIters=200
    )
    if similarity is None or inliers.sum() < MIN_INLIERS:
        return None
    homography = np.vstack([similarity, [0, 0, 1]])
    # A few pairs constrain only a similarity transform.
    if len(pairs) >= MIN_PERSPECTIVE_PAIRS and inliers.sum() >= MIN_PERSPECTIVE_SEED_INLIERS:
        perspective, support = cv2.findHomography(source, target, cv2.USAC_DEFAULT, threshold, maxIters=200)
        if perspective is not None and support.sum() >= max(inliers.sum() + 3, 0.6 * MIN_PERSPECTIVE_PAIRS):
            homography, inliers = np.ascontiguousarray(perspective), support
    return np.asarray(homography, np.float64), source[inliers.ravel() > 0]


@inlined
def compute_similarity_transform(reference: FloatArray, observed: FloatArray) -> tuple[float, float]:
    """Return the rotation and scale that one keypoint pair implies, as a complex number."""
    scale, rotation = observed[SCALE] / reference[SCALE], observed[ANGLE] - reference[ANGLE]
    return scale * np.cos(rotation), scale * np.sin(rotation)


@inlined
def is_consistent_pair(
    motion: tuple[float, float],
    pair_motion: tuple[float, float],
    reference: tuple[float, float],
    observed: tuple[float, float],
    tolerance: float,
) -> bool:
    """Whether a pair's transform, and its offsets from a seed pair, agree with the seed's transform."""
    (a, b), (x, y) = motion, reference
    scale = a * a + b * b
    squared_error = (a * x - b * y - observed[0]) ** 2 + (b * x + a * y - observed[1]) ** 2
    return bool(
        ((pair_motion[0] - a) ** 2 + (pair_motion[1] - b) ** 2 < tolerance * scale)
        & (squared_error < tolerance * scale * (x * x + y * y + 50))
    )


@kernel
def _match_descriptors(
    reference: FloatArray,
    reference_codes: NDArray[np.uint32],
    observed: FloatArray,
    observed_codes: NDArray[np.uint32],
    reference_seed: FloatArray,
    observed_seed: FloatArray,
) -> IndexArray:
    """Pair each reference keypoint with the nearest query descriptor that is consistent with the seed."""
    pairs, count, motion = (
        empty((len(reference), 2), np.int64),
        0,
        compute_similarity_transform(reference_seed, observed_seed),
    )
    first, second, third = observed_codes[0], observed_codes[1], observed_codes[2]
    distances, is_paired = empty(len(observed), np.int32), zeros(len(observed), np.bool_)
    is_near = zeros((len(observed) + 7) // 8 * 8, np.uint8)
    near_words = is_near.view(np.int64)  # tests eight descriptors at once
    for i in range(len(reference)):
        a, b, c = reference_codes[0, i], reference_codes[1, i], reference_codes[2, i]
        for j in range(len(observed)):
            distance = (
                count_set_bits(first[j] ^ a) + count_set_bits(second[j] ^ b) + count_set_bits(third[j] ^ c)
            )
            distances[j], is_near[j] = distance, distance <= MAX_HAMMING_DISTANCE
        min_distance, reference_offset = (
            MAX_HAMMING_DISTANCE + 1,
            (reference[i, X] - reference_seed[X], reference[i, Y] - reference_seed[Y]),
        )
        for index in range(len(near_words)):
            word = near_words[index]
            while word:
                j, word = 8 * index + count_trailing_zeros(word) // 8, word & word - 1
                if distances[j] >= min_distance or is_paired[j]:
                    continue
                observed_offset = (observed[j, X] - observed_seed[X], observed[j, Y] - observed_seed[Y])
                if is_consistent_pair(
                    motion,
                    compute_similarity_transform(reference[i], observed[j]),
                    reference_offset,
                    observed_offset,
                    0.25,
                ):
                    min_distance, pairs[count, 0], pairs[count, 1] = distances[j], i, j
        if min_distance <= MAX_HAMMING_DISTANCE:
            is_paired[pairs[count, 1]] = True
            count += 1
    return pairs[:count]
