"""The baseline descriptors and distances, on inputs with known values."""

import numpy as np
import pytest
import pywt
from support.images import make_test_image

from qbli_faiss.evaluation import baselines
from qbli_faiss.imaging import decode


def test_shape_descriptors_match_a_disk():
    y, x = np.indices((256, 256))
    contour = baselines.find_dominant_contour(np.uint8(255 * (np.hypot(x - 100, y - 140) < 70)))
    assert baselines.compute_hu_moments(contour)[0] == pytest.approx(1 / (2 * np.pi), rel=0.01)
    assert np.sort(baselines.compute_fourier_descriptor(contour))[-2:] == pytest.approx([0, 1], abs=0.02)


def test_compute_fourier_descriptor_matches_a_square():
    descriptor = baselines.compute_fourier_descriptor(np.array([[0, 0], [9, 0], [9, 9], [0, 9]]))
    assert np.sort(descriptor)[-3:] == pytest.approx([1 / 25, 1 / 9, 1], abs=0.002)


def test_compute_wavelet_energies_matches_pywavelets():
    image = np.asarray(make_test_image(0, (256, 256)).convert("L"))
    standardized_image = (image - image.mean()) / image.std()
    with pytest.warns(UserWarning, match="Level"):
        approximation, *details = pywt.wavedec2(standardized_image, "db4", "periodization", level=6)
    expected = [np.abs(details[-1][0]).mean(), np.abs(approximation).mean()]
    assert baselines.compute_wavelet_energies(image)[[0, 15]] == pytest.approx(expected)


def test_compute_minkowski_distances_normalizes_each_dimension():
    vectors = np.array([[0.0, 0], [2, 20]])
    assert baselines.compute_minkowski_distances(vectors, np.zeros(2), 2, normalized=True).tolist() == [0, 8]


def test_pixel_baseline_counts_differing_pixels():
    y, x = np.indices((256, 256))
    baseline = baselines.BASELINES["pixel"]
    features = np.stack([baseline.extract_features(next(decode(np.uint8(ramp)))) for ramp in (x, y)])
    assert baseline.compute_distances(features, next(decode(x >= 64))).tolist() == [0, 2 * 64 * 192]
