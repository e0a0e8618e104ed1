"""The accepted image input types, their display names, and stream access to encoded input."""

import io
import os
from typing import IO, Any

from numpy import ndarray
from numpy.typing import NDArray
from PIL import Image

from qbli_faiss.errors import ImageError
from qbli_faiss.imaging.formats import HEADER_BYTES, detect_format
from qbli_faiss.imaging.limits import MAX_STREAM_BYTES
from qbli_faiss.models.paths import is_url, make_absolute

type _BinaryFile = IO[bytes] | io.BufferedIOBase | io.RawIOBase
type EncodedImage = str | os.PathLike[str] | bytes | bytearray | memoryview | _BinaryFile
type ImageLike = EncodedImage | Image.Image | NDArray[Any]

_CHUNK_BYTES = 2**20


def get_display_name(image: object) -> str:
    """Return the name of `image` for error messages: its path, or its type in angle brackets."""
    if isinstance(image, bytes | bytearray | memoryview):
        return "<bytes>"
    if isinstance(image, str | os.PathLike):
        return make_absolute(image) if is_url(image) else os.fsdecode(image)
    if isinstance(image, ndarray):
        return "<array>"
    is_pillow_image = isinstance(image, Image.Image)
    path = getattr(image, "filename" if is_pillow_image else "name", None)
    if path and isinstance(path, str | bytes | os.PathLike):
        return os.fsdecode(path)
    return "<image>" if is_pillow_image else "<stream>"


def open_stream(image: EncodedImage) -> IO[bytes]:
    """Open a new seekable stream of the encoded bytes, which the caller must close.

    A file object is copied into memory and left open, at its original position if it is seekable.

    Raises:
        ImageError: `image` has an unsupported type, or is a file object or pipe that has no image signature
            or exceeds `MAX_STREAM_BYTES`.
        OSError: The file cannot be opened or read.
    """
    if isinstance(image, (bytes, bytearray, memoryview)):
        return io.BytesIO(image)
    if isinstance(image, (str, os.PathLike)):
        file = open(image, "rb")  # noqa: PTH123, SIM115
        if file.seekable():
            return file
        with file:
            return _buffer_stream(file)
    if isinstance(image, io.TextIOBase):
        raise ImageError("the file is open in text mode; open it with mode 'rb'")
    if not hasattr(image, "read"):
        raise ImageError(
            f"expected a path, bytes, binary file, Pillow image or numpy array, not {type(image).__name__}"
        )
    if not _is_seekable(image):
        return _buffer_stream(image)
    position = image.tell()
    try:
        image.seek(0)
        return _buffer_stream(image)
    finally:
        image.seek(position)


def _is_seekable(file: _BinaryFile) -> bool:
    try:
        return file.seekable()
    except AttributeError:  # A member of a streamed tar archive has the method, but it raises.
        return False


def _buffer_stream(file: _BinaryFile) -> IO[bytes]:
    """Copy `file` into memory, failing after the header if the format is unsupported."""
    header = b""
    while len(header) < HEADER_BYTES and (chunk := file.read(HEADER_BYTES)):
        header += chunk
    detect_format(header)
    buffer = io.BytesIO()
    buffer.write(header)
    while chunk := file.read(_CHUNK_BYTES):
        if buffer.tell() + len(chunk) > MAX_STREAM_BYTES:
            raise ImageError(f"the stream exceeds the limit of {MAX_STREAM_BYTES:,} bytes; pass a path")
        buffer.write(chunk)
    buffer.seek(0)
    return buffer
