"""Deterministic test images and signatures."""

import io
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance


@cache
def _draw_test_image(seed, size):
    rng = np.random.default_rng(seed)
    image = Image.fromarray(rng.integers(0, 256, (4, 5, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image)
    for radius in np.geomspace(0.25, 0.02, 70) * min(size):
        center = rng.random(2) * size
        corners = center + rng.uniform(-radius, radius, (rng.integers(3, 7), 2)) * 1.3
        draw.polygon([tuple(corner) for corner in corners], tuple(rng.integers(0, 256, 3).tolist()))
    return ImageEnhance.Color(image).enhance(0.25)


def make_test_image(seed, size=(300, 220)):
    """Draw overlapping, desaturated polygons at all scales, which have the statistics of a photograph."""
    return _draw_test_image(seed, size).copy()


def encode_image(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def encode_multipage_tiff(*pages):
    return encode_image(pages[0], "TIFF", save_all=True, append_images=pages[1:])


def make_random_signatures(count, seed=0, shape=(99, 19)):
    return np.random.default_rng(seed).random((count, *shape), np.float32)
