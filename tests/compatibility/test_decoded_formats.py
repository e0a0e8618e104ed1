"""Decoding color for the thumbnail leaves the grayscale columns at version 1, for every pixel format."""

import io

import numpy as np
import pytest
from generate_format_1 import make_image
from PIL import Image

from qbli_faiss.features.base import DecodedPage
from qbli_faiss.features.extraction import GRAYSCALE_DECODE_SIZE, extract_columns
from qbli_faiss.features.registry import get_all_extractors
from qbli_faiss.imaging import decode
from qbli_faiss.models.settings import Settings

SETTINGS = Settings(methods=("keypoints",))
# By name: the Pillow mode, the file format and its options.
ENCODINGS = {
    "jpeg-ycbcr": ("RGB", "JPEG", {}),
    "jpeg-progressive": ("RGB", "JPEG", {"progressive": True, "subsampling": 0}),
    "jpeg-rgb": ("RGB", "JPEG", {"keep_rgb": True}),
    "jpeg-cmyk": ("CMYK", "JPEG", {}),
    "jpeg-gray": ("L", "JPEG", {}),
    "tiff-cmyk": ("CMYK", "TIFF", {}),
    "tiff-ycbcr": ("YCbCr", "TIFF", {}),
    "tiff-bilevel": ("1", "TIFF", {}),
    "tiff-16-bit": ("I;16", "TIFF", {}),
    "png-rgb": ("RGB", "PNG", {"compress_level": 0}),
    "png-palette": ("P", "PNG", {"compress_level": 0}),
    "png-opaque-alpha": ("RGBA", "PNG", {"compress_level": 0}),
    "png-gray-opaque-alpha": ("LA", "PNG", {"compress_level": 0}),
    "png-16-bit": ("I;16", "PNG", {"compress_level": 0}),
    "webp": ("RGB", "WEBP", {"method": 0}),
    "pdf": ("RGB", "PDF", {}),
}


def encode_image(name, size):
    mode, file_format, options = ENCODINGS[name]
    image = make_image(1).resize(size)
    if mode == "I;16":
        image = Image.fromarray(np.asarray(image.convert("L"), np.uint16) * 200)
    stream = io.BytesIO()
    image.convert(mode).save(stream, file_format, **options)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("size", "reduces_in_strips"), [((288, 216), False), ((1300, 1100), False), ((700, 600), True)]
)
@pytest.mark.parametrize("name", ENCODINGS)
def test_columns_equal_those_of_the_grayscale_decode(name, size, reduces_in_strips, monkeypatch):
    """Version 1 extracted them from `decode`."""
    if reduces_in_strips:  # as for an image of more than 16 megapixels
        monkeypatch.setattr("qbli_faiss.imaging.color._MAX_UNREDUCED_PIXELS", 0)
        monkeypatch.setattr("qbli_faiss.imaging.color._MIN_REDUCED_SIDE", 0)
    content = encode_image(name, size)
    page = DecodedPage(next(decode(content, side=GRAYSCALE_DECODE_SIZE)))

    ((_, values),) = extract_columns(content, name, SETTINGS)

    for column in ("signatures", "layouts", "keypoints"):
        is_identical = values[column] == get_all_extractors()[column].extract_features(page, SETTINGS)
        assert is_identical, column
