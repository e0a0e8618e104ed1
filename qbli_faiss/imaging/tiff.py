"""TIFF pages: Pillow reads the common sample layouts, and tifffile all others."""

from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.TiffImagePlugin import ImageFileDirectory_v2 as Directory
lazy import tifffile

from qbli_faiss.errors import ImageError
from qbli_faiss.extras import import_extra
from qbli_faiss.imaging.camera_raw import read_raw_page
from qbli_faiss.imaging.limits import check_page_size, limit_page_memory
from qbli_faiss.imaging.orientation import EXIF_TRANSPOSES, transpose_picture
from qbli_faiss.imaging.picture import Picture
from qbli_faiss.imaging.pillow_compat import open_tiff_directory, suppress_logger_while_decoding
from qbli_faiss.imaging.raster import make_picture, read_frame
from qbli_faiss.imaging.samples import CHANNEL_COUNTS, ColorSpace, SampleFormat, convert_samples
from qbli_faiss.imaging.tiff_directories import (
    Tag,
    check_truncation,
    get_size,
    get_values,
    has_raw_data,
    read_directory,
    read_directory_groups,
    select_pages,
)

_UNSIGNED, _SIGNED = 1, 2  # Values of SampleFormat.
_PREMULTIPLIED_ALPHA, _STRAIGHT_ALPHA = 1, 2  # Values of ExtraSamples.
_PALETTE = 3
# By PhotometricInterpretation.
_COLOR_SPACES: dict[int, ColorSpace] = {
    0: "WhiteIsZero",
    1: "L",
    2: "RGB",
    _PALETTE: "RGB",
    5: "CMYK",
    6: "YCbCr",
    8: "SignedLAB",
    9: "LAB",
}
_WEBP_COMPRESSION = 50001  # Pillow opens it, but its libtiff has no such codec.
_JPEG_COMPRESSIONS = frozenset({6, 7, 33007, 34892})  # Their decoder converts YCbCr to RGB.

suppress_logger_while_decoding("tifffile")
suppress_logger_while_decoding("PIL.TiffImagePlugin")  # It logs an error for some files that tifffile reads.


def read_tiff_pages(stream: IO[bytes], mode: str, min_side: int) -> Iterator[Picture]:
    """Yield every page of a TIFF file, or the one page of a camera raw file that has its signature."""
    groups = read_directory_groups(stream)
    if has_raw_data(groups):
        yield read_raw_page(stream, mode, min_side)
        return
    for page_number, (directory, parent) in enumerate(select_pages(groups), 1):
        inherited_orientation = 1 if Tag.Orientation in directory else parent.get(Tag.Orientation, 1)
        picture = _read_page(stream, directory, mode, min_side)
        yield replace(
            transpose_picture(picture, EXIF_TRANSPOSES.get(inherited_orientation)), page=page_number
        )


def read_tiff_page(stream: IO[bytes], offset: int | None, mode: str, min_side: int) -> Picture:
    """Return the image of the directory at `offset`."""
    return _read_page(stream, read_directory(stream, offset), mode, min_side)


def _read_page(stream: IO[bytes], directory: Directory, mode: str, min_side: int) -> Picture:
    try:
        file = None if _is_misread_by_pillow(directory) else open_tiff_directory(stream, directory)
    except SyntaxError:  # Pillow has no mode for the samples, or does not know the compression.
        file = None
    if file is None or file.use_load_libtiff:
        check_truncation(directory, stream)
    if file is not None:
        return read_frame(file, stream, mode, min_side)
    stream.seek(0)
    with tifffile.TiffFile(stream, is_ome=False) as tiff_file:
        tiff_file.filehandle.seek(directory.offset or 0)
        page = tifffile.TiffPage(tiff_file, 0)
        check_page_size((page.tilewidth, page.tilelength * page.tiledepth))
        with limit_page_memory(
            get_size(directory), page.nbytes // max(1, page.imagewidth * page.imagelength)
        ):
            image = _decode_image(page)
            image.info["resolution"] = directory.get(Tag.XResolution), directory.get(Tag.YResolution)
            picture = make_picture(image, mode, min_side)
    return transpose_picture(picture, EXIF_TRANSPOSES.get(directory.get(Tag.Orientation, 1)))


def _is_misread_by_pillow(directory: Directory) -> bool:
    bit_count = get_values(directory, Tag.BitsPerSample, (1,))[0]
    sample_type = get_values(directory, Tag.SampleFormat, (_UNSIGNED,))[0]
    compression = directory.get(Tag.Compression, 1)
    if (sample_type, bit_count) in ((_UNSIGNED, 32), (_SIGNED, 8)) or compression == _WEBP_COMPRESSION:
        return True
    has_planes = directory.get(Tag.PlanarConfiguration) == 2 and directory.get(Tag.SamplesPerPixel, 1) > 1
    has_alpha = any(get_values(directory, Tag.ExtraSamples))
    has_premultiplied_alpha = _PREMULTIPLIED_ALPHA in get_values(directory, Tag.ExtraSamples)
    # Without the codec, Pillow reads these, and `read_frame` rejects the dim ones that it would misread.
    is_uncommon = (
        sample_type == _SIGNED
        or (has_planes and has_alpha)
        or (bit_count > 8 and (has_planes or has_premultiplied_alpha))
    )
    return is_uncommon and compression in tifffile.TIFF.DECOMPRESSORS


def _decode_image(page: tifffile.TiffPage) -> Image.Image:
    if (color_space := _COLOR_SPACES.get(page.photometric)) is None:
        raise ImageError(
            f"unsupported variant of the format (photometric={page.photometric:d}); convert the file to PNG"
        )
    samples, bit_count = _decode_samples(page), int(np.max(page.bitspersample))
    color_count = 1 if page.photometric == _PALETTE else CHANNEL_COUNTS[color_space]
    extra_types = [*page.extrasamples, 0][: samples.shape[2] - color_count]
    alpha_indexes = [
        CHANNEL_COUNTS[color_space] + index
        for index, extra_type in enumerate(extra_types)
        if extra_type in (_PREMULTIPLIED_ALPHA, _STRAIGHT_ALPHA)
    ]
    if page.photometric == _PALETTE and page.colormap is not None:
        extra_samples = samples[..., 1:].astype(np.uint16) * (65535 // (2**bit_count - 1))
        samples, bit_count = np.dstack([page.colormap.T[samples[..., 0]], extra_samples]), 16
    if color_space == "YCbCr" and page.compression in _JPEG_COMPRESSIONS:
        color_space = "RGB"
    is_premultiplied = _PREMULTIPLIED_ALPHA in extra_types
    alpha_index = next(iter(alpha_indexes), None)
    return convert_samples(
        samples, SampleFormat(color_space, bit_count, alpha_index, is_premultiplied, page.iccprofile)
    )


def _decode_samples(page: tifffile.TiffPage) -> NDArray[Any]:
    """Return shape (height, width, channel_count). Of a volume, return the first slice."""
    try:
        samples = page.asarray(squeeze=False, maxworkers=1)
    except Exception as error:  # tifffile raises several types, depending on the missing function.
        if "imagecodecs" in str(error):
            compression = getattr(page.compression, "name", page.compression)
            import_extra("imagecodecs", f"{page.bitspersample}-bit TIFF with compression {compression}")
        raise
    return samples[0, 0] if len(samples) == 1 else np.moveaxis(samples[:, 0, :, :, 0], 0, -1)
