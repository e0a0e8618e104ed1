"""Codec of the thumbnail that verification compares with the query.

A thumbnail is a JPEG file of the image, stretched to a square of `DETAIL_SIZE`. Alignment decodes only its
luma at `THUMBNAIL_SIZE`. Format 1 stored that smaller grayscale image, and a collection may hold both kinds.

If the image has transparency, a trailer follows the JPEG file: a PNG file of the opacity, the gray level that
the JPEG is composited on (1 byte), the length of the PNG file (2 bytes, big-endian), and `ALPHA_MARKER`.
"""

import io
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from qbli_faiss.errors import DamageError
from qbli_faiss.geometry.array_types import GrayscaleImage
from qbli_faiss.imaging.picture import Picture

THUMBNAIL_SIZE, DETAIL_SIZE = 128, 256
MAX_THUMBNAIL_BYTES = 8300  # keeps an entry with keypoints within 24 KB
# JPEG qualities, with the median file size of the tuning images relative to that at `INITIAL_QUALITY`.
RELATIVE_SIZES = {
    90: 2.3,
    80: 1.6,
    70: 1.3,
    60: 1.13,
    50: 1.0,
    40: 0.87,
    30: 0.73,
    20: 0.56,
    12: 0.39,
    6: 0.24,
    1: 0.1,
}
INITIAL_QUALITY = 50
OPTIMIZATION_SAVING_BYTES = 500  # the median; optimized Huffman tables double the encoding time
ALPHA_MARKER = b"alpha"  # a JPEG file ends with FF D9 instead
MAX_ALPHA_BYTES = 3600
# Sizes and opacity level counts, best first. The last always fits in `MAX_ALPHA_BYTES`.
ALPHA_ENCODINGS = ((DETAIL_SIZE, 16), (DETAIL_SIZE, 4), (THUMBNAIL_SIZE, 16), (THUMBNAIL_SIZE, 4), (64, 16))


class ColorImage(NamedTuple):
    """An image in YCbCr."""

    luma: GrayscaleImage
    chroma: NDArray[np.uint8] | None  # Cb and Cr, of shape (height, width, 2) at any resolution


class AlphaLayer(NamedTuple):
    """The transparency of a thumbnail."""

    alpha: GrayscaleImage  # of `DETAIL_SIZE`; 255 is opaque
    background_level: int  # the gray level that the thumbnail is composited on


def resize_to_thumbnail(image: GrayscaleImage) -> GrayscaleImage:
    """Resize `image` to a square of `THUMBNAIL_SIZE` by area interpolation."""
    size = (THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    return np.asarray(cv2.resize(image, size, interpolation=cv2.INTER_AREA), np.uint8)


def encode_thumbnail(luma: GrayscaleImage, picture: Picture) -> bytes:
    """Encode `luma`, of `DETAIL_SIZE`, and the chroma and alpha of `picture`, at the best quality."""
    trailer = b"" if picture.alpha is None else _encode_trailer(picture.alpha, picture.background_level)
    max_bytes = MAX_THUMBNAIL_BYTES - len(trailer)
    pixels: cv2.typing.MatLike = luma
    if (chroma := picture.get_chroma(THUMBNAIL_SIZE * 2 // 3, THUMBNAIL_SIZE * 2 // 3)) is not None:
        blue, red = (cv2.resize(plane, luma.shape) for plane in cv2.split(chroma))
        pixels = cv2.cvtColor(cv2.merge([luma, red, blue]), cv2.COLOR_YCrCb2BGR)

    def encode_at(quality: int, *, is_optimized: bool = True) -> bytes:
        options = (cv2.IMWRITE_JPEG_QUALITY, quality, cv2.IMWRITE_JPEG_OPTIMIZE, int(is_optimized))
        return cv2.imencode(".jpg", pixels, options)[1].tobytes()

    initial_bytes = len(encode_at(INITIAL_QUALITY, is_optimized=False)) - OPTIMIZATION_SAVING_BYTES
    max_relative_size = max(0.98 * max_bytes / initial_bytes, RELATIVE_SIZES[1])
    for quality, relative_size in RELATIVE_SIZES.items():
        if relative_size <= max_relative_size and len(content := encode_at(quality)) <= max_bytes:
            break
    return content + trailer


def _encode_trailer(alpha: Image.Image, background_level: int) -> bytes:
    for size, level_count in ALPHA_ENCODINGS:
        step, buffer = 255 // (level_count - 1), io.BytesIO()
        indexes = alpha.resize((size, size), Image.Resampling.BILINEAR).point(
            [round(level / step) for level in range(256)]
        )
        indexes.putpalette(bytes(level for level in range(0, 256, step) for _ in "RGB"))
        indexes.save(buffer, "PNG")
        if buffer.tell() <= MAX_ALPHA_BYTES:
            break
    return buffer.getvalue() + bytes([background_level]) + buffer.tell().to_bytes(2) + ALPHA_MARKER


def decode_alpha_layer(value: bytes) -> AlphaLayer | None:
    """Return None if a thumbnail is opaque. Errors are as in `decode_thumbnail`."""
    if not value.endswith(ALPHA_MARKER):
        return None
    content = value.removesuffix(ALPHA_MARKER)
    png = content[:-3][-int.from_bytes(content[-2:]) :]
    size = int.from_bytes(png[16:20])  # the width in the PNG header
    if not (has_detail(value) and 0 < size <= DETAIL_SIZE and png[16:20] == png[20:24]):
        raise _make_corruption_error(value)
    alpha = cv2.resize(_decode_image(png, cv2.IMREAD_GRAYSCALE, size), (DETAIL_SIZE, DETAIL_SIZE))
    return AlphaLayer(np.asarray(alpha, np.uint8), content[-3])


def has_detail(value: bytes) -> bool:
    """Return whether a thumbnail has color and `DETAIL_SIZE`, unlike those of format 1."""
    frame_header = value.find(b"\xff\xc0\x00", 0, 1024)  # followed by length, precision and height
    return value[frame_header + 5 : frame_header + 7] == DETAIL_SIZE.to_bytes(2)


def decode_thumbnail(value: bytes) -> GrayscaleImage:
    """Decode the luma of a thumbnail at `THUMBNAIL_SIZE`.

    Raises:
        DamageError: `value` is not a thumbnail.
    """
    return _decode_image(
        value, cv2.IMREAD_REDUCED_GRAYSCALE_2 if has_detail(value) else cv2.IMREAD_GRAYSCALE, THUMBNAIL_SIZE
    )


def decode_color_thumbnail(value: bytes) -> ColorImage:
    """Decode a thumbnail in full. Only one of format 1 has no chroma. Errors are as in `decode_thumbnail`."""
    if not has_detail(value):
        return ColorImage(decode_thumbnail(value), None)
    luma, red, blue = cv2.split(
        cv2.cvtColor(_decode_image(value, cv2.IMREAD_COLOR_BGR, DETAIL_SIZE), cv2.COLOR_BGR2YCrCb)
    )
    chroma = cv2.resize(
        cv2.merge([blue, red]), (THUMBNAIL_SIZE, THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA
    )
    return ColorImage(np.asarray(luma, np.uint8), np.asarray(chroma, np.uint8))


def is_valid_thumbnail(value: bytes) -> bool:
    """Return whether `decode_thumbnail` and `decode_alpha_layer` accept `value`."""
    try:
        decode_thumbnail(value)
        decode_alpha_layer(value)
    except DamageError:
        return False
    return True


def _decode_image(value: bytes, flags: int, size: int) -> NDArray[np.uint8]:
    image = cv2.imdecode(np.frombuffer(value, np.uint8), flags) if value else None
    if image is None or image.shape[:2] != (size, size):
        raise _make_corruption_error(value)
    return np.asarray(image, np.uint8)


def _make_corruption_error(value: bytes) -> DamageError:
    return DamageError(f"a stored thumbnail of {len(value)} bytes is corrupt", "Run `qbli check --repair`.")
