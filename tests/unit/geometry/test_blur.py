import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from qbli_faiss.geometry.blur import blur_image


@given(st.integers(16, 70), st.integers(16, 70), st.floats(0.5, 4))
def test_blur_equals_opencv(height, width, sigma):
    image = np.random.default_rng(0).uniform(0, 255, (height, width)).astype(np.float32)
    expected = cv2.GaussianBlur(image, (2 * round(3 * sigma) + 1,) * 2, sigma)

    np.testing.assert_allclose(blur_image(image, sigma), expected, atol=1e-3)
