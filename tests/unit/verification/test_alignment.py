import cv2
import numpy as np
import pytest
from support.images import make_test_image

from qbli_faiss.geometry.homography import make_box_homography
from qbli_faiss.geometry.pyramid import build_pyramid
from qbli_faiss.geometry.quadrilateral import UNIT_SQUARE, fit_homography, project_corners
from qbli_faiss.verification.alignment import align_coarse_affine, align_fine_perspective, match_histogram
from qbli_faiss.verification.classifier import predict_match_logit
from qbli_faiss.verification.pair_features import FEATURES_PER_SCALE, compute_pair_features

BOX = make_box_homography(0.0, 0.0, 128.0, 128.0)
CORNERS = np.array([(60, 40), (330, 55), (320, 260), (50, 240)], np.float32)


def make_thumbnail(seed):
    return np.array(make_test_image(seed).convert("L").resize((128, 128)))


def make_query(seed, tone_curve=lambda pixels: pixels):
    pixels = tone_curve(np.asarray(make_test_image(seed).convert("L").resize((256, 256)), np.float32))
    # OpenCV puts pixel centers at integers, and the package at half-integers.
    homography = cv2.getPerspectiveTransform(256 * UNIT_SQUARE - 0.5, CORNERS - 0.5)
    return build_pyramid(
        cv2.warpPerspective(pixels.astype(np.uint8), homography, (400, 300), borderValue=255)
    )


@pytest.mark.parametrize("negative", [False, True])
def test_match_histogram_recovers_monotone_tone_curve(negative):
    reference = make_thumbnail(0).astype(np.float32)
    patch = np.floor(255 * ((255 - reference if negative else reference) / 255) ** 2)
    assert np.abs(match_histogram(reference, patch, np.ones_like(patch), negative, 0) - patch).mean() < 0.5


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("tone_curve", "negative"),
    [(lambda p: p, False), (lambda p: 255 - p, True), (lambda p: 255.0 * (p > np.median(p)), False)],
)
def test_alignment_recovers_perspective_from_displaced_corners(seed, tone_curve, negative):
    query, entry = make_query(seed, tone_curve), build_pyramid(make_thumbnail(seed))
    displacement = np.array([(8, -6), (7, 5), (-4, 7), (6, -5)], np.float32)
    initial = fit_homography(CORNERS + displacement)
    coarse, correlation = align_coarse_affine(query, initial, entry, BOX, negative)
    assert correlation > 0.7
    assert (
        np.abs(project_corners(align_fine_perspective(query, coarse, entry, BOX, negative)) - CORNERS).max()
        < 3
    )


def test_pair_features_separate_copy_from_unrelated_image():
    query, homography = make_query(0), fit_homography(CORNERS)
    matching, unrelated = (
        compute_pair_features(query, homography, build_pyramid(make_thumbnail(seed)), BOX, False)
        for seed in (0, 1)
    )
    for scale in range(3):
        correlations = slice(scale * FEATURES_PER_SCALE, scale * FEATURES_PER_SCALE + 2)
        assert matching[correlations].min() > 0.9 and np.abs(unrelated[correlations]).max() < 0.5
    matching_logit, unrelated_logit = (
        predict_match_logit(np.r_[features, features, np.zeros(4, np.float32)], 1)  # no keypoint features
        for features in (matching, unrelated)
    )
    assert matching_logit > 3 > -3 > unrelated_logit


def test_pair_features_expose_different_center_in_shared_frame():
    thumbnail = make_thumbnail(0)
    thumbnail[32:96, 32:96] = make_thumbnail(1)[32:96, 32:96]
    features = compute_pair_features(
        make_query(0), fit_homography(CORNERS), build_pyramid(thumbnail), BOX, False
    )
    overall_correlation, center_correlation, _, _, worst_correlation = features[:5]
    assert overall_correlation > 0.5 > 0.3 > max(center_correlation, worst_correlation)


def test_pair_features_measure_visible_fraction():
    half_outside = make_box_homography(300.0, 0.0, 500.0, 200.0)
    features = compute_pair_features(
        make_query(0), half_outside, build_pyramid(make_thumbnail(0)), BOX, False
    )
    assert features[-4] == pytest.approx(0.5, abs=0.01)
