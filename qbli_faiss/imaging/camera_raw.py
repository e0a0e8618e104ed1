"""Camera raw files, through LibRaw."""

import io
from dataclasses import replace
from typing import IO, Any

from PIL import Image
from PIL.Image import Transpose
from PIL.JpegImagePlugin import JpegImageFile

from qbli_faiss.errors import ImageError
from qbli_faiss.extras import import_extra
from qbli_faiss.imaging.limits import limit_page_memory
from qbli_faiss.imaging.orientation import transpose_picture
from qbli_faiss.imaging.picture import Picture
from qbli_faiss.imaging.raster import make_picture, read_frame

_MIN_PREVIEW_SIDE = 960  # Pixels. Cameras embed a JPEG of at least 1440 x 960, besides a thumbnail.
_MAX_ASPECT_ERROR = 0.03  # A sensor has margins that its preview lacks.
_WORKING_BYTES_PER_PIXEL = 8  # LibRaw keeps four 16-bit channels.
# By LibRaw's `flip`.
_TRANSPOSES = {
    1: Transpose.FLIP_LEFT_RIGHT,
    2: Transpose.FLIP_TOP_BOTTOM,
    3: Transpose.ROTATE_180,
    4: Transpose.TRANSPOSE,
    5: Transpose.ROTATE_90,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
}


def read_raw_page(stream: IO[bytes], mode: str, min_side: int) -> Picture:
    """Return the embedded JPEG if it is large enough, and otherwise develop the sensor data.

    The JPEG has the camera's tone curve and lens correction, as most copies of the photograph do.

    Raises:
        ImageError: `rawpy` is not installed, or the file is unsupported, corrupt or exceeds a limit.
    """
    rawpy = import_extra("rawpy", "camera raw")
    stream.seek(0)
    try:
        with rawpy.imread(stream) as raw:
            sizes = raw.sizes
            size = sizes.width, sizes.height
            with limit_page_memory((sizes.raw_width, sizes.raw_height), _WORKING_BYTES_PER_PIXEL):
                picture = _read_preview(rawpy, raw, size, mode, min_side) or _develop(raw, mode, min_side)
    except rawpy.LibRawError as error:
        cause = error.args[0].decode() if isinstance(error.args[0], bytes) else error
        raise ImageError(
            f"the raw file is truncated, corrupt or from an unsupported camera ({cause})"
        ) from error
    return transpose_picture(picture, _TRANSPOSES.get(sizes.flip))


def _read_preview(rawpy: Any, raw: Any, size: tuple[int, int], mode: str, min_side: int) -> Picture | None:
    try:
        preview = raw.extract_thumb()
        if preview.format != rawpy.ThumbFormat.JPEG:
            return None
        stream = io.BytesIO(preview.data)
        file = JpegImageFile(stream)
        file.info.pop("exif", None)  # Only some cameras repeat the orientation there.
        is_whole_frame = abs(file.width * size[1] / (file.height * size[0]) - 1) <= _MAX_ASPECT_ERROR
        if not is_whole_frame or min(file.size) < max(min_side, _MIN_PREVIEW_SIDE):
            return None
        full_size = size[0], round(size[0] * file.height / file.width)
        return replace(read_frame(file, stream, mode, min_side), size=full_size)
    except rawpy.LibRawNonFatalError, OSError, SyntaxError, ImageError:  # The sensor data can still be valid.
        return None


def _develop(raw: Any, mode: str, min_side: int) -> Picture:
    size = raw.sizes.width, raw.sizes.height
    is_half_size = min(size) >= 2 * min_side  # It needs no demosaicing.
    pixels = raw.postprocess(half_size=is_half_size, use_camera_wb=True, user_flip=0, gamma=(2.4, 12.92))
    picture = make_picture(
        Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels), mode, min_side
    )
    # LibRaw ignores `half_size` for a file that is already demosaiced, and stretches non-square pixels.
    scale = max(1, round(min(size) / min(picture.size)))
    return replace(picture, size=(picture.size[0] * scale, picture.size[1] * scale))
