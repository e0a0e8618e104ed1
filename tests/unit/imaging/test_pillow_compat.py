"""One test for each use of a private Pillow attribute."""

import ast
import io
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import Image, PngImagePlugin
from support.encoding import GRADIENT, GRADIENT_IMAGE, decode_single_page, encode_image

from qbli_faiss.errors import ImageError
from qbli_faiss.imaging import decode, limits, pillow_compat


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "TIFF", "WEBP", "GIF", "AVIF"])
def test_decode_preserves_pillow_limit_for_application(format_name, monkeypatch):
    data = encode_image(GRADIENT_IMAGE, format_name)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    pages = decode(data)
    assert next(pages).size == (64, 48)
    with pytest.raises(Image.DecompressionBombError):
        Image.open(io.BytesIO(data))


def test_decode_replaces_png_chunk_limit_for_itself_only(monkeypatch):
    data = encode_image(GRADIENT_IMAGE, "PNG", icc_profile=bytes(PngImagePlugin.MAX_TEXT_CHUNK + 1000))
    assert decode_single_page(data).size == (64, 48)
    with pytest.raises(ValueError, match="MAX_TEXT_CHUNK"):
        Image.open(io.BytesIO(data))
    monkeypatch.setattr(pillow_compat, "MAX_PNG_CHUNK_BYTES", 1000)
    with pytest.raises(ImageError, match="chunk exceeds the limit of 1,000 bytes"):
        decode_single_page(data)


def test_decode_suppresses_only_its_own_warnings():
    data = encode_image(GRADIENT_IMAGE, "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0\x09\0cut")
    with warnings.catch_warnings(record=True) as recorded_warnings:
        warnings.simplefilter("always")
        decode_single_page(data)
        assert not recorded_warnings
        Image.open(io.BytesIO(data)).getexif()
        assert recorded_warnings


def test_decoding_scope_replaces_pixel_limit_in_current_thread_only(monkeypatch):
    monkeypatch.setattr(limits, "MAX_PIXELS", 10)
    box = (0, 0, 4, 4)
    with pillow_compat.decoding_scope(), ThreadPoolExecutor(1) as executor:
        assert executor.submit(GRADIENT_IMAGE.crop, box).result().size == (4, 4)
        with pytest.raises(ImageError, match="4 x 4 exceeds the limit"):
            GRADIENT_IMAGE.crop(box)


def test_share_pixel_buffer_returns_plain_image_without_copying():
    file = Image.open(io.BytesIO(encode_image(GRADIENT_IMAGE, "PNG")))
    file.load()
    shared = pillow_compat.share_pixel_buffer(file)
    assert type(shared) is Image.Image and shared.tobytes() == GRADIENT.tobytes()
    file.putpixel((0, 0), 99)
    assert shared.getpixel((0, 0)) == 99


def test_release_pixel_buffer_prevents_reuse_for_next_frame():
    frames = [Image.new("L", (4, 4), intensity) for intensity in (1, 2)]
    file = Image.open(io.BytesIO(encode_image(frames[0], "TIFF", save_all=True, append_images=frames[1:])))
    file.load()
    first_frame = pillow_compat.share_pixel_buffer(file)
    pillow_compat.release_pixel_buffer(file)
    file.seek(1)
    assert (file.getpixel((0, 0)), first_frame.getpixel((0, 0))) == (2, 1)


def test_set_jpeg2000_reduction_rounds_size_up():
    file = Image.open(io.BytesIO(encode_image(Image.new("L", (257, 193), 7), "JPEG2000")))
    pillow_compat.set_jpeg2000_reduction(file, 2)
    file.load()
    assert (file.size, file.getextrema()) == ((65, 49), (7, 7))


def test_other_imaging_modules_access_no_private_attributes():
    compat_path = Path(pillow_compat.__file__)
    accesses = [
        f"{path.name}: {ast.unparse(node)}"
        for path in compat_path.parent.glob("*.py")
        if path != compat_path
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
        and node.attr.startswith("_")
        and not node.attr.endswith("__")
        and node.attr != "_replace"  # Public API of named tuples.
        and ast.unparse(node.value) != "self"
    ]
    assert accesses == []
