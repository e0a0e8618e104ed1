"""Decoding of valid inputs."""

import io
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from support.encoding import GRADIENT, GRADIENT_IMAGE, decode_single_page, encode_image, encode_raw_png

from qbli_faiss.imaging import HEADER_BYTES, color, decode, get_display_name, has_image_signature


def compute_mean_error(image, expected=GRADIENT):
    picture = decode_single_page(image)
    return np.abs(picture.grey(64, 48).astype(int) - expected).mean()


@pytest.mark.parametrize("use_color", [False, True])
@pytest.mark.parametrize(
    "format_name", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "JPEG2000", "GIF", "BMP", "PPM"]
)
def test_decode_reads_format(format_name, use_color):
    data = encode_image(GRADIENT_IMAGE.convert("RGB"), format_name)
    picture = decode_single_page(data, colour=use_color)
    assert has_image_signature(data[:HEADER_BYTES])
    assert (picture.size, picture.page, picture.image.mode) == ((64, 48), 1, "RGB" if use_color else "L")
    assert compute_mean_error(data) < 2


def test_decode_reads_heic():
    file = io.BytesIO()
    pytest.importorskip("pillow_heif").from_pillow(GRADIENT_IMAGE.convert("RGB")).save(file, quality=90)
    assert compute_mean_error(file) < 2


@pytest.mark.parametrize(
    "text", [b"", b"BMW service log, spring and summer", b"P1 bugs\n1 2\n", b"see %PDF-1.4"]
)
def test_has_image_signature_rejects_text(text):
    assert not has_image_signature(text)


def test_decode_accepts_every_input_type(tmp_path):
    class ShortReadStream:
        def __init__(self):
            self.file = io.BytesIO(data)

        def read(self, size):
            return self.file.read(min(size, 7))

    data = encode_image(GRADIENT_IMAGE, "PNG")
    path = tmp_path / "incorrect_suffix.jpg"
    path.write_bytes(data)
    for image in (
        path,
        str(path),
        data,
        bytearray(data),
        memoryview(data),
        ShortReadStream(),
        GRADIENT_IMAGE,
        GRADIENT,
    ):
        assert compute_mean_error(image) == 0
    with path.open("rb") as file:
        file.seek(5)
        assert compute_mean_error(file) == 0
        assert (file.tell(), get_display_name(file)) == (5, str(path))


@pytest.mark.parametrize(
    "array",
    [
        GRADIENT[..., None],
        np.dstack([GRADIENT] * 3),
        np.dstack([GRADIENT * 1.0] * 3 + [np.ones_like(GRADIENT)]),
        GRADIENT / 255,
        GRADIENT.astype(np.float16),
        GRADIENT.astype(np.int64),
        GRADIENT.astype(np.uint16) * 4,
        GRADIENT.astype(">u2") * 257,
        np.asfortranarray(GRADIENT),
    ],
)
def test_decode_converts_array(array):
    assert compute_mean_error(array) < 0.5


def test_decode_converts_boolean_array():
    assert compute_mean_error(GRADIENT > 99, (GRADIENT > 99) * 255) == 0


def test_decode_neither_modifies_nor_aliases_input():
    unloaded = Image.open(io.BytesIO(encode_image(GRADIENT_IMAGE.convert("RGB"), "JPEG")))
    assert decode_single_page(unloaded, side=8).image.size == (16, 12)
    assert np.asarray(unloaded).shape == (48, 64, 3)
    array = GRADIENT.copy()
    picture = decode_single_page(array)
    array[:] = 0
    assert (picture.grey(64, 48) == GRADIENT).all()


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
@pytest.mark.parametrize(
    ("orientation", "stored"), [(2, GRADIENT[:, ::-1]), (5, GRADIENT.T), (6, np.rot90(GRADIENT))]
)
def test_decode_applies_exif_orientation(format_name, orientation, stored):
    exif = Image.Exif()
    exif[274] = orientation
    data = encode_image(Image.fromarray(stored), format_name, exif=exif)
    loaded = Image.open(io.BytesIO(data))
    loaded.load()
    for image in (data, Image.open(io.BytesIO(data)), loaded, decode_single_page(data).image):
        assert decode_single_page(image).size == (64, 48)
        assert compute_mean_error(image) < 2


@pytest.mark.parametrize(
    ("dpi", "orientation", "size"),
    [
        ((204, 98), 1, (64, 100)),
        ((98, 204), 1, (133, 48)),
        ((204, 98), 6, (100, 64)),
        ((300, 1), 1, (64, 48)),
    ],
)
def test_decode_corrects_pixel_aspect_ratio(dpi, orientation, size):
    data = encode_image(
        GRADIENT_IMAGE.convert("1"), "TIFF", compression="group4", dpi=dpi, tiffinfo={274: orientation}
    )
    loaded = Image.open(io.BytesIO(data))
    loaded.load()  # Deletes the orientation tag.
    assert decode_single_page(loaded).size == size
    picture = decode_single_page(data)
    assert picture.size == picture.scaled(500).size == size
    assert max(picture.scaled(20).size) == 20


@pytest.mark.parametrize(
    "image",
    [
        *(Image.new(mode, (2, 1)) for mode in ("RGBA", "RGBa", "LA", "La")),
        *(encode_image(Image.new(mode, (2, 1)), "PNG", transparency=0) for mode in ("1", "L", "P", "I;16")),
        encode_image(Image.new("RGB", (2, 1)), "PNG", transparency=(0, 0, 0)),
        encode_image(Image.new("P", (2, 1)), "GIF", transparency=0),
        encode_raw_png(2, 4, 0, [b"\x55"], b"\0\5"),
        encode_raw_png(2, 16, 2, [b"\x40\x01" * 6], b"\x40\x01" * 3),
    ],
    ids=get_display_name,
)
def test_decode_composites_transparency_on_white(image):
    assert decode_single_page(image).image.getextrema() == (255, 255)


@pytest.mark.parametrize("scale", [4, 16, 257])
def test_decode_scales_16_bit_samples(scale):
    samples = GRADIENT.astype(np.uint16) * scale
    assert compute_mean_error(encode_image(Image.fromarray(samples), "PNG")) < 1
    assert compute_mean_error(encode_image(Image.fromarray(samples), "TIFF")) < 1
    assert (
        compute_mean_error(
            encode_raw_png(64, 16, 2, [row.repeat(3).astype(">u2").tobytes() for row in samples])
        )
        < 1
    )


def test_decode_inverts_16_bit_white_is_zero():
    data = encode_image(Image.fromarray(GRADIENT.astype(np.uint16) * 257), "TIFF")
    black_is_zero = struct.pack("<HHIH", 262, 3, 1, 1)
    assert compute_mean_error(data.replace(black_is_zero, black_is_zero[:-2] + b"\0\0"), 255 - GRADIENT) < 1


@pytest.mark.parametrize("mode", ["P", "CMYK", "LAB", "F", "I"])
def test_decode_converts_mode(mode):
    source = GRADIENT_IMAGE.convert("RGB") if mode in ("CMYK", "LAB") else GRADIENT_IMAGE
    assert compute_mean_error(encode_image(source.convert(mode), "TIFF")) < 1


@pytest.mark.parametrize(
    ("format_name", "options", "size"),
    [("JPEG", {}, (65, 49)), ("JPEG2000", {}, (65, 49)), ("JPEG2000", {"num_resolutions": 1}, (257, 193))],
)
def test_decode_downsamples_in_codec(format_name, options, size):
    picture = decode_single_page(
        encode_image(GRADIENT_IMAGE.resize((257, 193)), format_name, **options), side=40
    )
    assert (picture.image.size, picture.size) == (size, (257, 193))


def test_decode_reduces_large_page_in_strips(monkeypatch):
    for name, value in {"_MAX_UNREDUCED_PIXELS": 100, "_MIN_REDUCED_SIDE": 1, "STRIP_PIXELS": 700}.items():
        monkeypatch.setattr(color, name, value)
    samples = Image.fromarray(GRADIENT.astype(np.uint16) * 257)
    assert decode_single_page(samples, side=9).image == Image.fromarray(np.asarray(GRADIENT_IMAGE.reduce(5)))


def test_decode_skips_tiff_thumbnails_and_masks():
    thumbnail, mask = GRADIENT_IMAGE.reduce(4), GRADIENT_IMAGE.convert("1")
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    mask.encoderinfo = {"tiffinfo": {254: 4, 262: 4}}
    data = encode_image(
        GRADIENT_IMAGE, "TIFF", save_all=True, append_images=[thumbnail, mask, Image.new("L", (64, 48), 7)]
    )
    first, second = decode(data)
    assert (first.grey(64, 48) == GRADIENT).all()
    assert (second.page, second.image.getextrema()) == (2, (7, 7))
    unloaded = Image.open(io.BytesIO(data))
    unloaded.seek(1)
    assert decode_single_page(unloaded).size == (16, 12)


@pytest.mark.parametrize("format_name", ["GIF", "PNG", "WEBP", "MPO"])
def test_decode_returns_first_animation_frame(format_name):
    assert (
        compute_mean_error(
            encode_image(
                GRADIENT_IMAGE, format_name, save_all=True, append_images=[GRADIENT_IMAGE.rotate(180)]
            )
        )
        < 2
    )


def test_decode_renders_pdf_from_concurrent_threads():
    data = encode_image(GRADIENT_IMAGE, "PDF", save_all=True, append_images=[Image.new("L", (9000, 9))])
    suspended_decoder = decode(data)
    next(suspended_decoder)
    with ThreadPoolExecutor(4) as pool:
        for pages in pool.map(lambda _: list(decode(data)), range(4)):
            assert [(page.page, page.size) for page in pages] == [(1, (1366, 1024)), (2, (8192, 9))]


def test_decode_preserves_pdf_channel_order():
    red, green, blue = decode_single_page(
        encode_image(Image.new("RGB", (9, 9), "red"), "PDF"), colour=True
    ).image.getpixel((9, 9))
    assert red > 250 > 5 > max(green, blue)


@pytest.mark.parametrize("side", [3000, 9000])
def test_decode_antialiases_pdf_halftone(side):
    halftone = Image.fromarray(np.tile(np.eye(2, dtype=bool), (side // 2, side // 2)))
    minimum, maximum = decode_single_page(encode_image(halftone, "PDF", resolution=600)).image.getextrema()
    assert 100 < minimum <= maximum < 155


def test_import_defers_heavy_dependencies():
    module_names = {"numba", "cv2", "pypdfium2", "tifffile", "imagecodecs", "rawpy"}
    code = f"import sys, qbli_faiss.imaging; assert not {module_names} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
