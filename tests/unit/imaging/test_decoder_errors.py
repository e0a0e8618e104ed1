"""Decoding errors and resource limits."""

import io
import re
import sys

import numpy as np
import pytest
from PIL import Image
from support.encoding import GRADIENT_IMAGE, decode_single_page, encode_image, encode_raw_png

from qbli_faiss.errors import ImageError
from qbli_faiss.imaging import decode, formats, inputs, limits

NOISE_IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (96, 96), np.uint8))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (b"", "<bytes>: the file is empty"),
        (b"plain text", "<bytes>: not a supported image"),
        (io.StringIO("text"), "<stream>: the file is open in text mode"),
        (None, "not NoneType"),
        (Image.new("L", (0, 4)), "<image>: the image is empty"),
        (np.full((4, 4), np.nan), "<array>: the array contains NaN"),
        (np.zeros((4, 4), complex), "not complex128"),
        *((np.zeros(shape), "not shape") for shape in [(), (4,), (0, 4), (4, 4, 2), (1, 4, 4, 3)]),
        (encode_raw_png(2**30, 8, 0, [b""]), "exceeds the limit"),
        (np.broadcast_to(0.5, (40_000, 40_000)), "exceeds the limit"),
    ],
)
def test_decode_rejects_invalid_input(image, message):
    with pytest.raises(ImageError, match=message):
        decode_single_page(image)


def test_decode_error_names_file(tmp_path):
    with pytest.raises(ImageError, match=re.escape(f"{tmp_path / 'missing'}: no such file")):
        decode_single_page(tmp_path / "missing")
    with pytest.raises(ImageError, match=r"^scans: is a directory"):
        decode_single_page(tmp_path, name="scans")


@pytest.mark.parametrize("fraction", [0.02, 0.5, 0.9])
@pytest.mark.parametrize(
    "format_name", ["JPEG", "PNG", "TIFF", "PDF", "WEBP", "AVIF", "JPEG2000", "GIF", "BMP", "PPM"]
)
def test_decode_rejects_truncated_file(format_name, fraction):
    data = encode_image(NOISE_IMAGE, format_name)
    with pytest.raises(ImageError, match="truncated"):
        decode_single_page(data[: int(len(data) * fraction)])


@pytest.mark.parametrize("fraction", [0.2, 0.5, 0.7, 0.95])
def test_decode_rejects_truncated_fax_without_stderr_output(fraction, capfd):
    page = NOISE_IMAGE.convert("1")
    data = encode_image(page, "TIFF", compression="group4", save_all=True, append_images=[page])
    with pytest.raises(ImageError, match="truncated"):
        list(decode(data[: int(len(data) * fraction)]))
    assert not capfd.readouterr().err


def test_decode_rejects_encrypted_pdf():
    encryption_entry = b"/Encrypt << /Filter /Standard /V 1 /R 2 /P -1 /O (%s) /U (%s) >> /Root" % (
        b"o" * 32,
        b"u" * 32,
    )
    with pytest.raises(ImageError, match="requires a password"):
        decode_single_page(encode_image(GRADIENT_IMAGE, "PDF").replace(b"/Root", encryption_entry))


def test_decode_reports_missing_heic_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    formats.load_plugin_class.cache_clear()
    with pytest.raises(ImageError, match=r"pip install 'qbli-faiss\[heic\]'"):
        decode_single_page(b"\0\0\0\x18ftypheic" + bytes(40))


@pytest.mark.parametrize("format_name", ["TIFF", "PDF"])
@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_PAGES", 2), ("MAX_TOTAL_PIXELS", 7000), ("MAX_PIXELS", 99)]
)
def test_decode_checks_limits_before_first_page(format_name, limit, value, monkeypatch):
    data = encode_image(
        GRADIENT_IMAGE, format_name, save_all=True, append_images=[GRADIENT_IMAGE, GRADIENT_IMAGE]
    )
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(ImageError, match="exceeds the limit"):
        next(decode(data))


def test_decode_enforces_stream_limit(monkeypatch):
    monkeypatch.setattr(inputs, "MAX_STREAM_BYTES", 1000)
    with pytest.raises(ImageError, match="exceeds the limit"):
        decode_single_page(io.BytesIO(encode_image(NOISE_IMAGE, "PNG")))
