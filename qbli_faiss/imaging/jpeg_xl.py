"""JPEG XL decoding with imagecodecs."""

from typing import IO

from qbli_faiss.errors import ImageError
from qbli_faiss.extras import import_extra
from qbli_faiss.imaging.limits import limit_page_memory
from qbli_faiss.imaging.picture import Picture
from qbli_faiss.imaging.raster import make_picture
from qbli_faiss.imaging.samples import CHANNEL_COUNTS, ColorSpace, SampleFormat, convert_samples


def read_jpeg_xl_page(stream: IO[bytes], mode: str, min_side: int) -> Picture:
    """Return the first frame. libjxl applies the orientation."""
    imagecodecs = import_extra("imagecodecs", "JPEG XL")
    data = stream.read()
    info = imagecodecs.jpegxl_info(data, planar=False)
    height, width, *_ = info["shape"][info["frames"] > 1 :]
    color_space: ColorSpace = "L" if info["colorspace"] == imagecodecs.JPEGXL.COLOR_SPACE.GRAY else "RGB"
    color_count, extra_channels = CHANNEL_COUNTS[color_space], list(info["extrachannels"])
    if imagecodecs.JPEGXL.CHANNEL.BLACK in extra_channels:
        raise ImageError("unsupported variant of the format (CMYK JPEG XL); convert the file to PNG")
    alpha_type = imagecodecs.JPEGXL.CHANNEL.ALPHA
    alpha_index = color_count + extra_channels.index(alpha_type) if alpha_type in extra_channels else None
    sample_format = SampleFormat(
        color_space, info["bitspersample"], alpha_index, icc_profile=info["iccprofile"]
    )
    with limit_page_memory((width, height), (color_count + len(extra_channels)) * info["dtype"].itemsize):
        samples = imagecodecs.jpegxl_decode(data, 0, planar=False).reshape(height, width, -1)
        return make_picture(convert_samples(samples, sample_format), mode, min_side)
