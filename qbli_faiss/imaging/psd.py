"""Reading of the composite image of Photoshop files.

Pillow reads neither PSB nor 16 or 32 bits, and mistakes a saved selection for transparency.
"""

import os
import struct
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops

from qbli_faiss.errors import ImageError
from qbli_faiss.imaging.limits import limit_page_memory
from qbli_faiss.imaging.picture import Picture
from qbli_faiss.imaging.raster import make_picture
from qbli_faiss.imaging.samples import CHANNEL_COUNTS, ColorSpace, SampleFormat, convert_samples

_INDEXED_MODE = 2
# By color mode. Multichannel (7) and duotone (8) files are read as the grayscale of their first channel.
_COLOR_SPACES: dict[int, ColorSpace] = {0: "WhiteIsZero", 3: "RGB", 4: "CMYK", 9: "LAB"}
_SAMPLE_TYPES = {1: "u1", 8: "u1", 16: ">u2", 32: ">f4"}
_ICC_PROFILE_ID, _VERSION_INFO_ID = 1039, 1057


def read_psd_page(stream: IO[bytes], mode: str, min_side: int) -> Picture:
    """Return the composite of all layers.

    Raises:
        ImageError: The file is truncated, has no composite or exceeds a limit.
    """
    version, channel_count, height, width, bit_count, color_mode = _unpack(stream, ">4xH6xHIIHH")
    palette = _read_bytes(stream, *_unpack(stream, ">I"))
    resources = _read_resources(stream)
    if resources.get(_VERSION_INFO_ID, b"")[4:5] == b"\0":
        raise ImageError("the PSD file has no composite image; save it with Maximize Compatibility")
    has_negative_layer_count = _skip_layers(stream, ">Q" if version == 2 else ">I") < 0
    color_space = _COLOR_SPACES.get(color_mode, "L")
    color_count = CHANNEL_COUNTS[color_space]
    # The composite is matted on white, so it is also correct without its transparency.
    has_alpha = has_negative_layer_count and channel_count > color_count and color_mode in (1, 3)
    plane_count = color_count + has_alpha
    with limit_page_memory((width, height), plane_count * bit_count // 8):
        row_bytes = -(-width * bit_count // 8)
        rows = _read_rows(stream, row_bytes, plane_count * height, channel_count * height, version)
        rows = np.unpackbits(rows, 1, width) if bit_count == 1 else rows.view(_SAMPLE_TYPES[bit_count])
        samples = rows.reshape(plane_count, height, width).transpose(1, 2, 0)
        alpha_index = color_count if has_alpha else None
        sample_format = SampleFormat(
            color_space, bit_count, alpha_index, False, resources.get(_ICC_PROFILE_ID)
        )
        image = convert_samples(~samples if color_space == "CMYK" else samples, sample_format)
        if color_mode == _INDEXED_MODE:
            image.putpalette(np.frombuffer(palette, np.uint8).reshape(3, -1).T.tobytes())
        return make_picture(_remove_white_matte(image) if has_alpha else image, mode, min_side)


def _read_bytes(stream: IO[bytes], byte_count: int) -> bytes:
    position = stream.tell()
    if position + byte_count > stream.seek(0, os.SEEK_END):
        raise ImageError("the file is truncated")
    stream.seek(position)
    return stream.read(byte_count)


def _unpack(stream: IO[bytes], layout: str) -> tuple[Any, ...]:
    return struct.unpack(layout, _read_bytes(stream, struct.calcsize(layout)))


def _read_resources(stream: IO[bytes]) -> dict[int, bytes]:
    end_offset = _unpack(stream, ">I")[0] + stream.tell()
    resources = {}
    while stream.tell() < end_offset:
        resource_id, name_length = _unpack(stream, ">4xHB")
        stream.seek(name_length | 1, os.SEEK_CUR)  # Names and values are padded to an even length.
        (length,) = _unpack(stream, ">I")
        resources[resource_id] = _read_bytes(stream, length + length % 2)[:length]
    stream.seek(end_offset)
    return resources


def _skip_layers(stream: IO[bytes], length_layout: str) -> int:
    """Return the layer count, which is negative if the first extra channel is the transparency."""
    (length,) = _unpack(stream, length_layout)
    end_offset = stream.tell() + length
    layer_count: int = _unpack(stream, ">h")[0] if length and _unpack(stream, length_layout)[0] else 0
    stream.seek(end_offset)
    return layer_count


def _read_rows(
    stream: IO[bytes], row_bytes: int, row_count: int, stored_row_count: int, version: int
) -> NDArray[Any]:
    (compression,) = _unpack(stream, ">H")
    if compression == 0:
        return np.frombuffer(_read_bytes(stream, row_count * row_bytes), np.uint8).reshape(row_count, -1)
    if compression != 1:
        raise ImageError(f"unsupported variant of the format (compression={compression}); convert it to PNG")
    lengths = np.frombuffer(_read_bytes(stream, stored_row_count * 2 * version), f">u{2 * version}")
    data = _read_bytes(stream, int(lengths[:row_count].sum()))
    return np.asarray(Image.frombytes("L", (row_bytes, row_count), data, "packbits", "L"))


def _remove_white_matte(image: Image.Image) -> Image.Image:
    *channels, alpha = image.split()
    matte = ImageChops.invert(alpha)
    premultiplied = [ImageChops.subtract(channel, matte) for channel in channels]
    straight = Image.merge(f"{image.mode[:-1]}a", [*premultiplied, alpha]).convert(image.mode)
    straight.info = image.info
    return straight
