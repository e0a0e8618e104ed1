"""Exif orientation and pixel aspect ratio."""

from dataclasses import replace
from typing import Any

from PIL import ExifTags, Image
from PIL.Image import Transpose
from PIL.TiffImagePlugin import IMAGELENGTH, IMAGEWIDTH, TiffImageFile

from qbli_faiss.imaging.picture import Picture

_MAX_PIXEL_ASPECT = 4.5  # Fax modes reach 408 x 98 dpi; a larger ratio indicates invalid tags.
_MIN_PIXEL_ASPECT = 1.01  # A ratio closer to 1 is rounding error in the resolution tags.

EXIF_TRANSPOSES = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
_AXIS_SWAPPING_TRANSPOSES = frozenset(EXIF_TRANSPOSES[orientation] for orientation in (5, 6, 7, 8))


def get_exif_transpose(image: Image.Image) -> Transpose | None:
    """Return the transpose that makes a loaded image upright, if any. Pillow transposes a TIFF on load."""
    exif_info: dict[Any, Any] = {
        key: image.info[key] for key in ("exif", "Raw profile type exif") if key in image.info
    }
    if not exif_info:
        return None
    # `getexif` would fall back to the XMP orientation, which viewers ignore and editors leave stale.
    exif_image = Image.Image()
    exif_image.info = exif_info
    try:
        return EXIF_TRANSPOSES.get(exif_image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Corrupt Exif data raises many exception types, and the pixels are still valid.
        return None


def transpose_picture(picture: Picture, transpose: Transpose | None) -> Picture:
    """Apply `transpose`, if any, to the image and the size of `picture`."""
    if transpose is None:
        return picture
    size = picture.size[::-1] if transpose in _AXIS_SWAPPING_TRANSPOSES else picture.size
    return replace(picture, image=picture.image.transpose(transpose), size=size)


def compute_square_pixel_size(image: Image.Image) -> tuple[int, int]:
    """Return (width, height) after stretching the lower-resolution axis to make the pixels square."""
    width, height = image.size
    try:
        resolutions = (image.info.get(key) for key in ("dpi", "resolution", "aspect"))
        resolution_x, resolution_y = next(filter(None, resolutions), (1, 1))
        aspect = float(resolution_x) / float(resolution_y)
    except TypeError, ValueError, ZeroDivisionError:
        return width, height
    # Pillow reports the upright size of a TIFF, but the resolution of its stored axes.
    if aspect and _has_swapped_axes(image):
        aspect = 1 / aspect
    if _MIN_PIXEL_ASPECT < aspect < _MAX_PIXEL_ASPECT:
        return width, round(height * aspect)
    if 1 / _MAX_PIXEL_ASPECT < aspect < 1 / _MIN_PIXEL_ASPECT:
        return round(width / aspect), height
    return width, height


def _has_swapped_axes(image: Image.Image) -> bool:
    """Compare with the size tags, because Pillow deletes the orientation tag on load."""
    if not isinstance(image, TiffImageFile):
        return False
    return (image.tag_v2[IMAGEWIDTH], image.tag_v2[IMAGELENGTH]) != image.size
