"""Color moments and refined histograms."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from support.descriptors import HISTOGRAM_METHODS, compute_descriptor

from qbli_faiss.features.global_descriptors.color_moments import quantize_colors
from qbli_faiss.features.global_descriptors.refined_histogram import (
    apply_edge_preserving_median,
    apply_laplacian_sharpening,
    apply_median_filter,
    compute_region_moments,
)


@pytest.mark.parametrize("color_count", [0, 3, 8])
def test_color_moments_of_two_vertical_stripes(color_count):
    pixels = np.zeros((300, 300, 3), np.uint8)
    pixels[:, :90], pixels[:, 90:] = (200, 10, 10), (10, 10, 200)
    means, variances = compute_descriptor("regions", pixels, colours=color_count).reshape(2, 5, 5, 3)
    expected_red = np.array([255, 127.5, 0, 0, 0])  # The boundary bisects the second grid column.
    np.testing.assert_allclose(means[..., 0], np.tile(expected_red, (5, 1)))
    np.testing.assert_allclose(means[..., 2], np.tile(255 - expected_red, (5, 1)))
    np.testing.assert_allclose(variances[0, :, 0], [0, 255, 0, 0, 0])


def test_quantize_colors_returns_cluster_means():
    pixels = np.dstack([np.array([[10, 30, 100, 120, 220, 240]], np.uint8)] * 3)
    assert quantize_colors(pixels, 3)[0, :, 0].tolist() == [20, 20, 110, 110, 230, 230]


def test_compute_region_moments_uses_4_connectivity():
    moments = compute_region_moments(np.array([[0, 0, 8, 0], [7, 8, 0, 0], [8, 8, 8, 0]], np.uint8))
    # Bin 0 has components of 3 and 4 pixels; bin 1 has components of 1 and 4 pixels.
    assert moments[[0, 1, 32, 33]].tolist() == [3.5, 2.5, 0.5, 1.5]
    assert np.count_nonzero(moments) == 4


@given(
    arrays(
        np.uint8,
        array_shapes(min_dims=2, max_dims=2, max_side=20),
        elements=st.sampled_from([0, 7, 8, 255]),
        fill=st.nothing(),
    )
)
def test_compute_region_moments_matches_opencv(image):
    expected = np.zeros((2, 32))
    for bin_index in np.unique(image // 8):
        _, labels = cv2.connectedComponents((image // 8 == bin_index).astype(np.uint8), connectivity=4)
        areas = np.bincount(labels.ravel())[1:]
        expected[:, bin_index] = areas.mean(), areas.std()
    np.testing.assert_allclose(compute_region_moments(image), expected.ravel(), atol=1e-3)


def test_filters_respond_to_an_impulse():
    image = np.full((9, 9), 100, np.uint8)
    image[4, 4] = 120
    assert apply_laplacian_sharpening(image)[4, 2:7].tolist() == [100, 80, 200, 80, 100]
    assert (apply_median_filter(image) == 100).all()
    assert (apply_edge_preserving_median(image) == 100).all()


def test_apply_edge_preserving_median_preserves_a_corner():
    image = np.zeros((12, 12), np.uint8)
    image[4:, 4:] = 255
    assert apply_median_filter(image)[4, 4] == 0
    assert apply_edge_preserving_median(image)[4, 4] == 255


@pytest.mark.parametrize("method", HISTOGRAM_METHODS)
def test_refined_histogram_of_two_uniform_regions(method):
    pixels = np.zeros((384, 256), np.uint8)
    pixels[96:] = 90
    assert compute_descriptor(method, pixels)[[0, 31]].tolist() == [96 * 256, 288 * 256]
