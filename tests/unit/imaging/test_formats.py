"""Detection and decoding of less common formats, and of files with unusual metadata."""

import io
import re
import struct
import subprocess
import sys
import tarfile
import zipfile
from functools import cache

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms
from support.encoding import GRADIENT, GRADIENT_IMAGE, decode_single_page, encode_image, encode_raw_png
from support.formats import (
    ENCODERS,
    convert_to_profile,
    encode_dcx,
    encode_dng,
    encode_psd,
    encode_tiff,
    encode_tiff_with_subifd,
    scale_samples,
)

from qbli_faiss.errors import ImageError
from qbli_faiss.imaging import (
    HEADER_BYTES,
    compute_content_digest,
    copy_image_input,
    decode,
    has_image_signature,
    limits,
)
from qbli_faiss.imaging.decoder import decode_layers
from qbli_faiss.imaging.formats import detect_format

_COLORS = np.random.default_rng(0).integers(0, 256, (3, 4, 3), np.uint8)
_COLORS[0, 0], _COLORS[2, 3] = 0, 255
COLOR_IMAGE = Image.fromarray(_COLORS).resize((128, 96), Image.Resampling.BILINEAR)
NOISE_IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8))
STALE_XMP = b'<rdf:Description tiff:Orientation="6"/>'


@cache
def encode_variant(file_name):
    return ENCODERS[file_name](COLOR_IMAGE)


def compute_mean_error(actual, expected):
    actual = actual.resize(np.shape(expected)[1::-1], Image.Resampling.BOX)
    return np.abs(np.asarray(actual, int) - expected).mean()


@pytest.mark.parametrize("file_name", ENCODERS)
def test_decode_returns_original_colors(file_name):
    data = encode_variant(file_name)
    expected = COLOR_IMAGE.convert("L").convert("RGB") if file_name.startswith("gray") else COLOR_IMAGE
    picture = decode_single_page(data, colour=True)
    assert picture.size[0] / picture.size[1] == pytest.approx(4 / 3, rel=0.001)
    assert compute_mean_error(picture.image, expected) < 2.5
    grayscale = decode_single_page(data).image
    assert compute_mean_error(grayscale, picture.image.convert("L")) < 0.5
    assert next(decode_layers(data, 256)).image.tobytes() == grayscale.tobytes()


@pytest.mark.parametrize(
    "file_name",
    ["10_bit.tif", "subifd.tif", "8_bit.psd", "16_bit.psb", "lossy.jxl", "bayer.dng", "color.tga"],
)
def test_decode_rejects_truncated_variant(file_name):
    data = encode_variant(file_name)
    with pytest.raises(ImageError, match=r"^<bytes>: .*truncated"):
        decode_single_page(data[: len(data) * 3 // 4])


@pytest.mark.parametrize(
    "file_name", ["10_bit.tif", "subifd.tif", "8_bit.psd", "lossy.jxl", "bayer.dng", "color.dcx", "color.ico"]
)
def test_decode_checks_pixel_limit_before_decoding(file_name, monkeypatch):
    data = encode_variant(file_name)
    monkeypatch.setattr(limits, "MAX_PIXELS", 128 * 96 - 1)
    with pytest.raises(ImageError, match="128 x 96 exceeds the limit"):
        decode_single_page(data[:-100] + bytes(100))


def test_decode_counts_wide_pixels_toward_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_PIXELS", 128 * 96)
    with pytest.raises(ImageError, match="at 24 bytes per pixel exceeds the limit"):
        decode_single_page(encode_variant("float64_planes.tif"))


@pytest.mark.parametrize(
    ("file_name", "module_name", "extra"),
    [("lossy.jxl", "imagecodecs", "codecs"), ("bayer.dng", "rawpy", "raw")],
)
def test_decode_names_missing_extra(file_name, module_name, extra, monkeypatch):
    data = encode_variant(file_name)
    monkeypatch.setitem(sys.modules, module_name, None)
    with pytest.raises(ImageError, match=rf"pip install 'qbli-faiss\[{extra}\]'"):
        decode_single_page(data)


def test_decode_signed_tiff_without_its_tifffile_codec(monkeypatch):
    samples = np.linspace(0, 32767, 256).astype("i2").reshape(16, 16)
    tifffile.imwrite(stream := io.BytesIO(), samples, compression="lzw")
    monkeypatch.setattr(tifffile.TIFF, "DECOMPRESSORS", {})
    assert decode_single_page(stream.getvalue()).image.tobytes() == bytes(range(256))


def test_decode_tiff_without_codecs_extra(tmp_path):
    file_names = ["14_of_16_bits.tif", "uint32.tif", "12_of_16_bits_planes.tif", "10_bit.tif", "webp.tif"]
    contents = list(map(encode_variant, file_names))
    dim_samples = np.asarray(COLOR_IMAGE, np.uint16) * 16
    opaque_samples = np.dstack([dim_samples, np.full((96, 128), 65535, np.uint16)])
    for samples, options in (
        (opaque_samples, {"extrasamples": ["assocalpha"]}),
        (np.moveaxis(dim_samples, 2, 0) * 16, {"planarconfig": "separate"}),
    ):
        tifffile.imwrite(stream := io.BytesIO(), samples, photometric="rgb", compression="lzw", **options)
        contents.append(stream.getvalue())
    paths = [tmp_path / f"{index}.tif" for index in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    code = """if True:
        import sys
        sys.modules["imagecodecs"] = None
        from qbli_faiss.imaging import decode
        for path in sys.argv[1:]:
            try:
                print(next(decode(path)).size)
            except Exception as error:
                print(str(error).split()[-1])
    """
    output = subprocess.check_output([sys.executable, "-c", code, *paths])
    assert output.decode().splitlines() == ["(128, 96)"] * 2 + ["'qbli-faiss[codecs]'"] * 4 + ["(128, 96)"]


@pytest.mark.parametrize(
    "samples", [(GRADIENT // 64).astype("i2"), (GRADIENT // 8).astype("u2"), GRADIENT.astype("f4") / 10_000]
)
def test_decode_stretches_small_range(samples):
    actual = decode_single_page(encode_tiff(samples, "minisblack")).image
    assert compute_mean_error(actual, samples / samples.max() * 255) < 0.5


def test_decode_keeps_dark_image_widened_from_8_bits():
    data = imagecodecs.png_encode(np.full((4, 4, 4), (20, 30, 60, 255), np.uint16) * 257)
    assert decode_single_page(data, colour=True).image.getpixel((0, 0)) == (20, 30, 60)


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_decode_ignores_hot_pixel(mode):
    samples = scale_samples(COLOR_IMAGE.convert(mode), 1023, "u2")
    samples[5, 5] = 65535
    actual = decode_single_page(imagecodecs.png_encode(samples), colour=mode == "RGB").image
    assert compute_mean_error(actual, COLOR_IMAGE.convert(mode)) < 0.5


@pytest.mark.parametrize(
    "data",
    [
        encode_tiff(np.full((4, 4, 2), (0.4, 0.2), "f4"), "minisblack", extrasamples=["unassalpha"]),
        encode_tiff(np.full((4, 4, 2), (20, 51), "u1"), "minisblack", extrasamples=["assocalpha"]),
        encode_tiff(np.full((6, 6, 5), (0, 0, 0, 31, 51), "u1"), "separated", extrasamples=["assocalpha"]),
        encode_psd(np.full((4, 4, 4), (224, 224, 224, 51), "u1"), layer_count=-1),
        imagecodecs.jpegxl_encode(np.full((4, 4, 4), (102, 102, 102, 51), "u1")),
    ],
    ids=["tiff", "tiff_premultiplied", "tiff_cmyk_premultiplied", "psd", "jpeg_xl"],
)
def test_decode_layers_keeps_partial_opacity(data):
    picture = next(decode_layers(data, 4))
    assert picture.alpha.getextrema() == (51, 51)
    assert picture.image.getextrema() == pytest.approx((224, 224), abs=1)


@pytest.mark.parametrize("dtype", ["u1", "f8"])
def test_decode_applies_tiff_orientation_and_resolution(dtype):
    stored, orientation_tag = np.rot90(GRADIENT).astype(dtype), [(274, "H", 1, 6)]
    for data in (
        encode_tiff(stored, "minisblack", resolution=(100, 200), extratags=orientation_tag),
        encode_tiff_with_subifd(stored, "minisblack", orientation_tag, resolution=(100, 200)),
    ):
        picture = decode_single_page(data)
        assert picture.size == (64, 96)
        assert compute_mean_error(picture.image, GRADIENT) == 0


def test_decode_reads_mixed_tiff_pages_lazily():
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        writer.write(GRADIENT.astype("f8"))
        writer.write(GRADIENT)
        writer.write(GRADIENT, photometric="minisblack", compression="zlib")
    pages = decode(file.getvalue()[:-10])
    for page_number in (1, 2):
        page = next(pages)
        assert (page.page, compute_mean_error(page.image, GRADIENT)) == (page_number, 0)
    with pytest.raises(ImageError, match="truncated"):
        next(pages)


def test_decode_reads_every_dcx_page():
    pages = decode(encode_dcx(GRADIENT_IMAGE, Image.new("L", (64, 48), 7), Image.new("1", (32, 8), 1)))
    assert [(page.page, page.size, page.image.getextrema()) for page in list(pages)] == [
        (1, (64, 48), (0, 252)),
        (2, (64, 48), (7, 7)),
        (3, (32, 8), (255, 255)),
    ]


@pytest.mark.parametrize("format_name", ["MSP", "XBM", "SPIDER", "BLP", "ICNS"])
def test_decode_matches_pillow(format_name):
    if format_name == "ICNS":  # Pillow would write every size up to 1024 x 1024.
        icon = encode_image(COLOR_IMAGE.resize((128, 128)), "PNG")
        data = struct.pack(">4sI4sI", b"icns", len(icon) + 16, b"ic07", len(icon) + 8) + icon
    else:
        data = encode_image(
            COLOR_IMAGE.convert({"SPIDER": "F", "BLP": "P"}.get(format_name, "1")), format_name
        )
    assert compute_mean_error(decode_single_page(data).image, Image.open(io.BytesIO(data)).convert("L")) < 1


def test_decode_rejects_psd_without_composite():
    with pytest.raises(ImageError, match="Maximize Compatibility"):
        decode_single_page(encode_psd(np.asarray(COLOR_IMAGE), resources=[(1057, b"\0\0\0\1\0")]))


@pytest.mark.parametrize(("orientation", "angle"), [(3, 180), (6, 90), (8, 270)])
def test_decode_develops_raw_upright_at_half_size(orientation, angle):
    picture = decode_single_page(
        encode_dng(COLOR_IMAGE.rotate(angle, expand=True), orientation), side=48, colour=True
    )
    assert (picture.size, picture.image.size) == ((128, 96), (64, 48))
    assert compute_mean_error(picture.image, COLOR_IMAGE.reduce(2)) < 3


@pytest.mark.parametrize(
    ("preview_size", "side", "uses_preview"),
    [((64, 48), 8, True), ((64, 48), 49, False), ((64, 64), 8, False), ((32, 24), 8, False)],
)
def test_decode_uses_only_large_uncropped_raw_preview(preview_size, side, uses_preview, monkeypatch):
    monkeypatch.setattr("qbli_faiss.imaging.camera_raw._MIN_PREVIEW_SIDE", 48)
    preview = COLOR_IMAGE.rotate(180).resize(preview_size)
    picture = decode_single_page(encode_dng(COLOR_IMAGE, 6, preview), side=side)
    expected = (preview if uses_preview else COLOR_IMAGE).rotate(-90, expand=True).resize((6, 8), Image.BOX)
    assert picture.size == (96, 128)
    assert compute_mean_error(picture.image, expected.convert("L")) < 3


@pytest.mark.parametrize(
    "header",
    [
        b"II*\0\x10\0\0\0CR\x02\0",
        b"\0\0\0\x18ftypcrx \0\0\0\x01",
        b"FUJIFILMCCD-RAW 0201",
        b"IIRO\x08\0\0\0",
        b"IIU\0\x18\0\0\0",
    ],
)
def test_decode_passes_vendor_raw_to_libraw(header):
    assert has_image_signature(header)
    with pytest.raises(ImageError, match="the raw file is truncated, corrupt or from an unsupported camera"):
        decode_single_page(header + bytes(4096))


@pytest.mark.parametrize(
    "options",
    [{}, {"progressive": True}, {"restart_marker_rows": 1}, {"progressive": True, "restart_marker_rows": 1}],
)
def test_decode_accepts_jpeg_only_if_all_data_precedes_missing_end_marker(options):
    data = encode_image(NOISE_IMAGE, "JPEG", **options)
    for length in (-1, -2):
        assert decode_single_page(data[:length], side=8).image == decode_single_page(data, side=8).image
    marker_offsets = [match.start() for match in re.finditer(rb"\xff[\xc4\xd0-\xd7\xda]", data)]
    for length in [*marker_offsets, len(data) // 2, len(data) - 8]:
        with pytest.raises(ImageError, match="truncated"):
            decode_single_page(data[:length], side=4)


@pytest.mark.parametrize("format_name", ["JPEG", "WEBP", "TIFF"])
def test_decode_ignores_xmp_orientation(format_name):
    exif = Image.Exif()
    exif[305] = "Editor"
    options = {"tiffinfo": {700: STALE_XMP}} if format_name == "TIFF" else {"exif": exif, "xmp": STALE_XMP}
    data = encode_image(GRADIENT_IMAGE, format_name, **options)
    for image in (data, Image.open(io.BytesIO(data))):
        picture = decode_single_page(image)
        assert picture.size == (64, 48)
        assert compute_mean_error(picture.image, GRADIENT) < 2


@pytest.mark.parametrize("unit", [b"\0", b"\1"])
def test_decode_corrects_png_pixel_aspect_ratio(unit):
    chunk = b"pHYs" + struct.pack(">2I", 204, 98) + unit
    data = encode_raw_png(64, 8, 0, [row.tobytes() for row in GRADIENT], extra_chunks=[chunk])
    assert decode_single_page(data).size == (64, 100)


def test_decode_draws_pdf_form_field():
    data = b"""%PDF-1.4
        1 0 obj << /Type /Catalog /Pages 2 0 R /AcroForm << /Fields [4 0 R] /NeedAppearances true >> >> endobj
        2 0 obj << /Type /Pages /Kids [3 0 R] /Count 1 >> endobj
        3 0 obj << /Type /Page /Parent 2 0 R /MediaBox [0 0 100 100] /Annots [4 0 R] >> endobj
        4 0 obj << /Type /Annot /Subtype /Widget /FT /Tx /T (name) /V (a) /F 4 /Rect [0 0 50 100]
                   /DA (/Helv 1 Tf) /MK << /BG [0] >> >> endobj
        trailer << /Root 1 0 R >>
        %%EOF"""
    assert decode_single_page(data).grey(8, 1)[0, [1, 6]].tolist() == [0, 255]


def test_has_image_signature_rejects_other_files():
    pdf = encode_variant("leading_bytes.pdf")[980:]
    zip_file, tar_file = io.BytesIO(), io.BytesIO()
    with zipfile.ZipFile(zip_file, "w") as archive:
        archive.writestr("a.pdf", pdf)
    with tarfile.open(fileobj=tar_file, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        member = tarfile.TarInfo("a.pdf")
        member.size = len(pdf)
        archive.addfile(member, io.BytesIO(pdf))
    headers = [
        zip_file.getvalue(),
        tar_file.getvalue(),
        b"The header is\n%PDF-1.4\nand objects follow.",
        b"#define BOARD_width 8\n",
        b"\0\0\0\x18ftypisom\0\0\0\0",
        b"%!PS-Adobe-3.0 EPSF-3.0\n",
        b"SIMPLE rules\n",
        b"\xff\x0a" + bytes(20),
        np.ones(600, np.float32).tobytes(),
        np.arange(600, dtype=">u2").tobytes(),
        bytes(HEADER_BYTES),
    ]
    assert [header for header in headers if has_image_signature(header[:HEADER_BYTES])] == []
    with pytest.raises(ImageError, match="not a supported image"):
        detect_format(b"%!PS-Adobe-3.0 EPSF-3.0\n")


@pytest.mark.parametrize("format_name", ["JPEG", "PNG"])
@pytest.mark.parametrize(
    "profile",
    [
        ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
        imagecodecs.cms_profile("sgray"),
        b"invalid",
    ],
    ids=["srgb", "gray", "invalid"],
)
def test_decode_ignores_srgb_and_inapplicable_profiles(format_name, profile):
    tagged, untagged = (
        encode_image(COLOR_IMAGE, format_name, icc_profile=value) for value in (profile, None)
    )
    assert next(decode_layers(tagged, 8)) == next(decode_layers(untagged, 8))


def test_decode_applies_profile_after_reduction_and_before_compositing(monkeypatch):
    monkeypatch.setattr("qbli_faiss.imaging.color._MIN_REDUCED_SIDE", 1)
    image = convert_to_profile(COLOR_IMAGE, "prophoto")
    image.putalpha(128)
    picture = next(decode_layers(image, 24))
    assert (picture.size, picture.image.size, picture.alpha.getextrema()) == ((128, 96), (32, 24), (128, 128))
    assert compute_mean_error(picture.color_image, np.asarray(COLOR_IMAGE.reduce(4)) / 2 + 127) < 1.5


def test_copy_image_input_keeps_digest_and_profile():
    tagged = convert_to_profile(COLOR_IMAGE, "adobe_rgb")
    copied = copy_image_input(tagged, "tagged")
    assert compute_content_digest(copied) == compute_content_digest(Image.fromarray(np.asarray(tagged)))
    assert compute_mean_error(decode_single_page(copied, colour=True).image, COLOR_IMAGE) < 1
