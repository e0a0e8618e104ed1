"""Decode and search files that Pillow, OpenCV and libheif encode from the bundled photographs."""

from pathlib import Path

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image
from PIL.Image import Transpose
from support.formats import ENCODERS

from qbli_faiss.errors import ImageError
from qbli_faiss.evaluation.datasets import PHOTOGRAPH_DIRECTORY, list_sample_images
from qbli_faiss.evaluation.synthetic import documents
from qbli_faiss.imaging import HEADER_BYTES, IMAGE_SUFFIXES, decode, has_image_signature
from qbli_faiss.sources.base import SourceFile
from qbli_faiss.sources.files import list_files

# File name: (Pillow mode, save options).
PILLOW_VARIANTS = {
    "progressive.jpg": ("RGB", {"progressive": True}),
    "grayscale.jpg": ("L", {}),
    "cmyk.jpg": ("CMYK", {}),
    "stereo.mpo": ("RGB", {"save_all": True, "append_images": [Image.new("RGB", (64, 48))]}),
    "alpha.png": ("RGBA", {}),
    "grayscale_alpha.png": ("LA", {}),
    "palette.png": ("P", {}),
    "bilevel.png": ("1", {}),
    "lzw.tif": ("RGB", {"compression": "tiff_lzw"}),
    "cmyk_jpeg.tif": ("CMYK", {"compression": "jpeg"}),
    "bigtiff.tif": ("RGB", {"big_tiff": True}),
    "lab.tif": ("LAB", {}),
    "float.tif": ("F", {}),
    "modified_huffman.TIF": ("1", {"compression": "tiff_ccitt"}),
    "group3_1d.TIF": ("1", {"compression": "group3"}),
    "group3_2d.TIF": ("1", {"compression": "group3", "tiffinfo": {ExifTags.Base.T4Options: 1}}),
    "group4_lsb_first.TIF": ("1", {"compression": "group4", "tiffinfo": {ExifTags.Base.FillOrder: 2}}),
    "tiled.jp2": ("RGB", {"tile_size": (128, 128), "irreversible": True}),
    "codestream.j2k": ("L", {}),
    "alpha.webp": ("RGBA", {}),
    "alpha.avif": ("RGBA", {"speed": 10}),
    "palette.gif": ("P", {}),
    "color.bmp": ("RGB", {}),
    "color.ppm": ("RGB", {}),
    "jpeg.pdf": ("RGB", {}),
    "ccitt.pdf": ("1", {}),
}
# EXIF orientation: the transpose from the upright image to the stored one.
STORAGE_TRANSPOSES = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_90,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_270,
}


def load_photograph(name):
    with Image.open(PHOTOGRAPH_DIRECTORY / f"{name}.jpg") as image:
        return image.convert("RGB")


def assert_decodes_to(path, expected):
    assert path.suffix.lower() in IMAGE_SUFFIXES
    assert has_image_signature(path.read_bytes()[:HEADER_BYTES])
    (page,) = decode(path)
    assert page.size[0] / page.size[1] == pytest.approx(expected.width / expected.height, rel=0.01)
    expected_pixels = np.asarray(expected.convert("L").resize((32, 32), Image.Resampling.BOX))
    assert np.corrcoef(page.grey(32, 32).ravel(), expected_pixels.ravel())[0, 1] > 0.9


def write_fax(path, images, seed):
    page, _ = documents.render_letter(images, np.random.default_rng(seed))
    page.save(path, compression="group3", dpi=page.info["dpi"])
    return path


@pytest.fixture(scope="module")
def photograph():
    return load_photograph("coffee")


def test_every_bundled_photograph_is_small_and_credited():
    credits_path = PHOTOGRAPH_DIRECTORY / "CREDITS.md"
    assert not has_image_signature(credits_path.read_bytes()[:HEADER_BYTES])
    assert len(list_sample_images()) >= 8
    for path in list_sample_images():
        assert f"`{path.name}`" in credits_path.read_text()
        assert max(next(decode(path)).size) <= 512 and path.stat().st_size < 40_000


@pytest.mark.parametrize("file_name", PILLOW_VARIANTS)
def test_pillow_variants_decode(photograph, tmp_path, file_name):
    mode, options = PILLOW_VARIANTS[file_name]
    photograph.convert(mode).save(tmp_path / file_name, **options)
    assert_decodes_to(tmp_path / file_name, photograph)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("conversion", [cv2.COLOR_RGB2GRAY, cv2.COLOR_RGB2BGR, cv2.COLOR_RGB2BGRA])
def test_16_bit_opencv_files_decode(photograph, tmp_path, suffix, conversion):
    path = tmp_path / f"16_bit{suffix}"
    assert cv2.imwrite(path, cv2.cvtColor(np.asarray(photograph), conversion).astype(np.uint16) * 257)
    assert_decodes_to(path, photograph)


def test_heic_with_alpha_decodes(photograph, tmp_path):
    pillow_heif.from_pillow(photograph.convert("RGBA")).save(tmp_path / "alpha.heic")
    assert_decodes_to(tmp_path / "alpha.heic", photograph)


def test_logluv_tiff_is_reported_as_unsupported(photograph, tmp_path):
    options = [cv2.IMWRITE_TIFF_COMPRESSION, cv2.IMWRITE_TIFF_COMPRESSION_SGILOG]
    assert cv2.imwrite(tmp_path / "logluv.tif", np.asarray(photograph, np.float32) / 255, options)
    with pytest.raises(ImageError, match=r"logluv\.tif: unsupported variant"):
        list(decode(tmp_path / "logluv.tif"))


@pytest.mark.parametrize("orientation", STORAGE_TRANSPOSES)
@pytest.mark.parametrize("file_name", ["color.jpg", "color.webp", "group4.tif"])
def test_every_orientation_decodes_upright(photograph, tmp_path, file_name, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = photograph.transpose(STORAGE_TRANSPOSES[orientation])
    if file_name == "group4.tif":
        stored.convert("1").save(tmp_path / file_name, exif=exif, compression="group4")
    else:
        stored.save(tmp_path / file_name, exif=exif)
    assert_decodes_to(tmp_path / file_name, photograph)


@pytest.mark.parametrize("suffix", [".tif", ".png", ".jpg"])
def test_standard_resolution_fax_is_portrait(tmp_path, suffix):
    path = tmp_path / f"fax{suffix}"
    Image.new("L", (1728, 1078), 255).save(path, dpi=(204, 98))
    assert next(decode(path)).size == (1728, 2244)


def test_copies_match_only_their_originals(collection, photograph, tmp_path):
    copy_paths = [tmp_path / name for name in ("cmyk.jpg", "alpha.png", "jpeg.pdf")]
    for path in copy_paths:
        photograph.convert(PILLOW_VARIANTS[path.name][0]).save(path)
    collection.add_many([*copy_paths, *(path for path in list_sample_images() if path.stem != "rocket")])

    def get_matches(path):
        return {Path(hit.id).name for hit in collection.search(path) if hit.match}

    for path in copy_paths:
        assert get_matches(path) == {"coffee.jpg", "cmyk.jpg", "alpha.png", "jpeg.pdf"}
    assert get_matches(write_fax(tmp_path / "indexed.tif", [load_photograph("camera")], 0)) == {"camera.jpg"}
    assert not get_matches(write_fax(tmp_path / "unindexed.tif", [load_photograph("rocket")], 1))
    assert not get_matches(write_fax(tmp_path / "text_only.tif", [], 2))


def test_every_format_is_listed_and_finds_its_original(collection, tmp_path):
    original = load_photograph("astronaut").resize((192, 192))
    original.save(tmp_path / "color.png")
    original.convert("L").save(tmp_path / "gray.png")
    (copy_directory := tmp_path / "copies").mkdir()
    for file_name, encode in ENCODERS.items():
        (copy_directory / file_name).write_bytes(encode(original))
    collection.add_many([tmp_path / "color.png", tmp_path / "gray.png", PHOTOGRAPH_DIRECTORY / "coffee.jpg"])

    def finds_original(path):
        expected_name = "gray.png" if path.name.startswith("gray") else "color.png"
        return any(
            Path(hit.id).name == expected_name and hit.verdict == "same" for hit in collection.search(path)
        )

    paths = [Path(file.path) for file in list_files(copy_directory) if isinstance(file, SourceFile)]
    assert {path.name for path in paths if finds_original(path)} == set(ENCODERS)
