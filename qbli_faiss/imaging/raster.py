"""Frame reading with Pillow: reduced-resolution decoding, and corrections of misread sample formats."""

import io
import math
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import IO

import numpy as np
from PIL import Image, ImageChops, ImageSequence
from PIL.ImageFile import ImageFile
from PIL.Jpeg2KImagePlugin import Jpeg2KImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, PLANAR_CONFIGURATION, TiffImageFile

from qbli_faiss.errors import ImageError
from qbli_faiss.extras import import_extra
from qbli_faiss.imaging.bit_depth import DIM_FRACTION, OUTLIER_FRACTION
from qbli_faiss.imaging.color import NATIVE_MODE, convert_image
from qbli_faiss.imaging.jpeg import append_end_marker
from qbli_faiss.imaging.limits import check_page_count, check_page_size, check_total_pixels, limit_page_memory
from qbli_faiss.imaging.orientation import compute_square_pixel_size, get_exif_transpose, transpose_picture
from qbli_faiss.imaging.picture import Picture
from qbli_faiss.imaging.pillow_compat import (
    open_tiff_directory,
    release_pixel_buffer,
    remove_avif_pixel_limit,
    set_jpeg2000_reduction,
    share_pixel_buffer,
)
from qbli_faiss.imaging.profiles import get_rgb_profile
from qbli_faiss.imaging.samples import SampleFormat, convert_samples
from qbli_faiss.imaging.tiff_directories import read_directory

_MAX_JPEG2000_LEVELS = 5  # The default number of wavelet decomposition levels of JPEG 2000 encoders.
# Raw modes of which Pillow keeps the high bytes.
_16_BIT_COLOR_PATTERN = re.compile(r"(RGB[AaX]?|LA);16([BLN])")
_OPPOSITE_BYTE_ORDERS = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def read_file_pages(file: ImageFile, stream: IO[bytes], mode: str, min_side: int) -> Iterator[Picture]:
    """Yield every page of a DCX fax, or the primary frame of any other format. See `read_frame`."""
    if file.format != "DCX":
        yield read_frame(file, stream, mode, min_side)
        return
    page_sizes = [frame.size for frame in ImageSequence.Iterator(file)]
    check_page_count(len(page_sizes))
    check_page_size(max(page_sizes, key=math.prod))
    check_total_pixels(page_sizes)
    for index in range(len(page_sizes)):
        file.seek(index)
        yield replace(read_frame(file, stream, mode, min_side), page=index + 1)


def read_frame(file: ImageFile, stream: IO[bytes], mode: str, min_side: int) -> Picture:
    """Return the current frame of a file.

    Args:
        file: An unloaded file, which this function modifies.
        stream: The stream that `file` was opened on.
        mode: "L", "RGB", "RGBA" or `NATIVE_MODE`.
        min_side: Lower bound on each side of a downsampled page, in pixels.
    """
    size = compute_square_pixel_size(file)
    with limit_page_memory(file.size):
        try:
            return make_picture(_load_pixels(file, stream, mode, min_side), mode, min_side, size)
        finally:
            release_pixel_buffer(file)  # Under the lock, so that two large pages are never allocated at once.


def make_picture(
    image: Image.Image, mode: str, min_side: int, size: tuple[int, int] | None = None
) -> Picture:
    """Convert a loaded image to an upright first page, which may share its pixels.

    An image with an RGB profile keeps it and becomes RGB or RGBA instead of `mode`, for `convert_to_srgb`.
    `size` is the full size before the orientation is applied, by default that of `image` in square pixels.
    """
    if profile := get_rgb_profile(image):
        mode = "RGBA" if image.has_transparency_data else "RGB"
    converted = share_pixel_buffer(convert_image(image, mode, min_side))
    # Other keys would cause a second application of the orientation and the transparency.
    converted.info = {"icc_profile": profile} if profile else {}
    picture = Picture(converted, size or compute_square_pixel_size(image), 1)
    return transpose_picture(picture, get_exif_transpose(image))


def reopen_file(file: ImageFile, stream: IO[bytes]) -> ImageFile:
    """Return a new, unloaded instance of `file` at the same frame."""
    if isinstance(file, TiffImageFile):
        return open_tiff_directory(stream, read_directory(stream, file.tag_v2.offset))
    stream.seek(0)
    reopened = type(file)(stream)
    reopened.seek(file.tell())
    return reopened


def _load_pixels(file: ImageFile, stream: IO[bytes], mode: str, min_side: int) -> Image.Image:
    """Load the current frame, downsampled to no less than `min_side` if the codec supports it."""
    if isinstance(file, JpegImageFile):
        return _load_jpeg(file, stream, mode, min_side)
    if isinstance(file, Jpeg2KImageFile):
        return _load_jpeg2000(file, stream, min_side)
    if file.format == "AVIF":
        remove_avif_pixel_limit(file)
    raw_mode = _get_raw_mode(file)
    has_planes = isinstance(file, TiffImageFile) and file.tag_v2.get(PLANAR_CONFIGURATION) == 2
    file.load()
    if (match := _16_BIT_COLOR_PATTERN.fullmatch(raw_mode)) and _is_dim(file):
        if has_planes or match[1] == "RGBa":  # Pillow has no raw mode for their low bytes.
            feature = "a dim 16-bit TIFF with color planes or premultiplied alpha"
            import_extra("imagecodecs", feature)  # With it, tifffile reads the common compressions.
            raise ImageError(f"unsupported variant of the format ({feature}); convert the file to PNG")
        return _load_16_bit_color(file, stream, *match.groups())
    if isinstance(file, PngImageFile) and "transparency" in file.info:
        _rescale_transparent_color(file, raw_mode)
    if isinstance(file, TiffImageFile) and _is_inverted(file, raw_mode):
        return ImageChops.invert(convert_image(file, "L", min_side))
    if isinstance(file, TiffImageFile) and file.mode == "I":  # The mode loses the range of signed samples.
        return convert_samples(np.asarray(file)[..., None], SampleFormat("L", file.tag_v2[BITSPERSAMPLE][0]))
    if file.format == "FITS" and file.mode == "I;16":  # The samples are signed.
        return Image.fromarray(np.asarray(file).view(np.int16))
    return file


def _load_jpeg(file: JpegImageFile, stream: IO[bytes], mode: str, min_side: int) -> Image.Image:
    if get_rgb_profile(file):
        mode = "RGB"
    elif mode == NATIVE_MODE:  # libjpeg cannot convert the rare file that stores RGB to YCbCr.
        is_rgb = file.info.get("adobe_transform") == 0 or file.layer[0][0] == ord("R")
        mode = "RGB" if is_rgb else "YCbCr"
    file.draft(mode, (min_side, min_side))
    try:
        file.load()
    except OSError as error:
        if "truncated" not in str(error):
            raise
        stream.seek(0)
        repaired = JpegImageFile(io.BytesIO(append_end_marker(stream.read())))
        repaired.draft(mode, (min_side, min_side))
        repaired.load()
        repaired.info = file.info
        return repaired
    return file


def _load_jpeg2000(file: Jpeg2KImageFile, stream: IO[bytes], min_side: int) -> Image.Image:
    level_count = min(_MAX_JPEG2000_LEVELS, (min(file.size) // min_side).bit_length() - 1)
    if level_count > 0 and file.mode not in ("P", "PA"):
        set_jpeg2000_reduction(file, level_count)
    try:
        file.load()
    except OSError:  # Pillow does not expose the number of levels, and the file may have too few.
        if level_count <= 0:
            raise
        full_resolution = reopen_file(file, stream)
        full_resolution.load()
        return full_resolution
    return file


def _get_raw_mode(file: ImageFile) -> str:
    """Return Pillow's name for the stored sample layout of an unloaded frame."""
    args = file.tile[0].args if file.tile else None
    return str(args[0] if isinstance(args, tuple) and args else args)


def _rescale_transparent_color(file: PngImageFile, raw_mode: str) -> None:
    """Scale the tRNS color to 8 bits; Pillow scales only the pixels."""
    color = file.info["transparency"]
    if raw_mode == "RGB;16B" and max(color) > 255:
        file.info["transparency"] = tuple(sample >> 8 for sample in color)
    elif raw_mode in ("L;2", "L;4") and color <= (white_level := 3 if raw_mode == "L;2" else 15):
        file.info["transparency"] = color * 255 // white_level


def _is_dim(high_bytes: ImageFile) -> bool:
    color_counts = np.reshape(high_bytes.histogram(), (-1, 256))[:3]
    return bool(color_counts[:, int(256 * DIM_FRACTION) :].sum() <= OUTLIER_FRACTION * color_counts.sum())


def _load_16_bit_color(
    high_bytes: ImageFile, stream: IO[bytes], channels: str, byte_order: str
) -> Image.Image:
    """Pillow keeps only the high bytes; decoding again with the opposite byte order gives the low bytes."""
    # LA has no raw mode of the opposite order, but its 4 bytes fit in one RGBA pixel.
    raw_mode = "RGBA" if channels == "LA" else f"{channels};16{_OPPOSITE_BYTE_ORDERS[byte_order]}"
    second_pass = reopen_file(high_bytes, stream)
    second_pass.tile = [
        tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
        for tile in second_pass.tile
    ]
    samples = np.asarray(second_pass)
    samples = samples.view(">u2") if channels == "LA" else np.asarray(high_bytes, np.uint16) << 8 | samples
    if (transparent_color := high_bytes.info.get("transparency")) is not None:
        channels = "RGBA"
        samples = np.dstack([samples, (samples != transparent_color).any(axis=2) * np.uint16(65535)])
    alpha_index = -1 if channels.endswith("A") else None
    image = convert_samples(samples, SampleFormat("L" if channels == "LA" else "RGB", 16, alpha_index))
    image.info = {key: value for key, value in high_bytes.info.items() if key != "transparency"}
    return image


def _is_inverted(file: TiffImageFile, raw_mode: str) -> bool:
    """Pillow applies WhiteIsZero only to samples of up to 8 bits."""
    has_high_bit_depth = raw_mode in ("I;16", "I;16B", "I;16N", "F;32F", "F;32BF", "F;32NF")
    return has_high_bit_depth and file.tag_v2.get(PHOTOMETRIC_INTERPRETATION) == 0
