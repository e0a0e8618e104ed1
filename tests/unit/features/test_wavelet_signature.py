"""Wavelet signatures, compared with PyWavelets."""

import numpy as np
import pytest
import pywt
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support.images import make_test_image

from qbli_faiss import ArgumentError, ImageError, query_signature, signatures
from qbli_faiss.models.settings import LEVELS, STEPS, WAVELETS

pytestmark = pytest.mark.filterwarnings("ignore:Level value")


def compute_reference_signature(white_mask, wavelet="coif1", levels=6):
    approximation, *details = pywt.wavedec2(
        white_mask.astype(float), wavelet, mode="periodization", level=levels
    )
    bands = [band for level in details[:0:-1] for band in level] + [approximation, *details[0]]
    return [np.abs(band).mean() for band in bands]


def compute_reference_signatures(image, wavelet, levels, step):
    black_counts = np.array([(image < t).sum() for t in range(257)])
    thresholds = [np.abs(100 * black_counts - p * image.size).argmin() for p in np.arange(step, 100, step)]
    signatures_by_threshold = {
        t: compute_reference_signature(image >= t, wavelet, levels) for t in set(thresholds)
    }
    return np.array([signatures_by_threshold[t] for t in thresholds])


@st.composite
def draw_grayscale_image(draw):
    seed = draw(st.integers(0, 1000))
    image = np.array(make_test_image(seed, (256, 256)).convert("L"))
    if draw(st.booleans()):
        image = np.random.default_rng(seed).integers(0, 256, image.shape, np.uint8)
    quantization_step = draw(st.sampled_from([1, 16, 128]))
    image = image // quantization_step * quantization_step
    image[: draw(st.sampled_from([0, 64, 250, 256]))] = draw(st.sampled_from([0, 77, 255]))
    return image


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("levels", LEVELS)
@pytest.mark.parametrize("wavelet", WAVELETS)
def test_signatures_match_pywavelets_for_every_setting(wavelet, levels, step):
    image = np.array(make_test_image(levels, (256, 256)).convert("L")) // 4
    actual = signatures(image, wavelet=wavelet, levels=levels, step=step)
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, compute_reference_signatures(image, wavelet, levels, step), atol=1e-3)


@settings(max_examples=60)
@given(draw_grayscale_image(), st.sampled_from(WAVELETS), st.sampled_from(LEVELS), st.sampled_from(STEPS))
def test_signatures_match_pywavelets_for_uniform_and_quantized_images(image, wavelet, levels, step):
    actual = signatures(image, wavelet=wavelet, levels=levels, step=step)
    np.testing.assert_allclose(actual, compute_reference_signatures(image, wavelet, levels, step), atol=1e-3)


def test_signatures_break_ties_toward_the_lower_threshold():
    image = np.zeros((256, 256), np.uint8)
    image[128:] = 200  # 25% is equidistant from 0% and 50% black.
    assert signatures(image)[24] == pytest.approx(compute_reference_signature(image >= 0), abs=1e-3)


def test_signatures_resize_bilinearly():
    color_image = make_test_image(1)
    image = np.asarray(color_image.convert("L").resize((256, 256), Image.Resampling.BILINEAR))
    assert np.array_equal(signatures(color_image), signatures(image))


def test_query_signature_thresholds_at_the_intensity_midpoint():
    image = np.array(make_test_image(2, (256, 256)).convert("L")) // 2 + 40
    white_mask = image >= (int(image.min()) + int(image.max())) / 2
    vector, percent = query_signature(image)
    assert percent == round(100 - 100 * white_mask.mean())
    assert vector == pytest.approx(compute_reference_signature(white_mask), abs=1e-3)


def test_query_signature_clamps_to_the_first_percent():
    image = np.full((256, 256), 255, np.uint8)
    image[:8, :8] = 0
    assert query_signature(image)[1] == 1
    assert query_signature(image, step=10)[1] == 10


def test_query_signature_rejects_a_blank_image():
    with pytest.raises(ImageError, match="blank"):
        query_signature(np.full((300, 300), 255, np.uint8))


@pytest.mark.parametrize("setting", [{"wavelet": "db9"}, {"levels": 7}, {"step": 3}])
def test_signatures_reject_an_invalid_setting(setting):
    with pytest.raises(ArgumentError, match=next(iter(setting))):
        signatures(make_test_image(0), **setting)
