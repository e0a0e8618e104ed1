"""Every access to a private Pillow attribute. Each has a test that fails if Pillow changes its behavior.

Pillow's limits and Python's warning filters are process-wide, so changing them around a call would race
with the application's threads. Instead, hooks stay installed and act only inside `decoding_scope`.
"""

import logging
import threading
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import IO, Any

from PIL import Image, PngImagePlugin
from PIL.ImageFile import ImageFile
from PIL.Jpeg2KImagePlugin import Jpeg2KImageFile
from PIL.TiffImagePlugin import ImageFileDirectory_v2, TiffImageFile

from qbli_faiss.errors import ImageError
from qbli_faiss.imaging.limits import MAX_PNG_CHUNK_BYTES, check_page_size


class _ThreadState(threading.local):
    is_decoding = False


class _DecodingWarningMeta(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return _thread_state.is_decoding


class _DecodingWarning(Warning, metaclass=_DecodingWarningMeta):
    """A filter category that matches every warning issued inside `decoding_scope`."""


def _check_decompression_bomb(size: tuple[int, int], *args: Any, **kwargs: Any) -> None:
    if _thread_state.is_decoding:
        check_page_size(size)
    else:
        _original_bomb_check(size, *args, **kwargs)


def _decompress_png_chunk(s: bytes) -> bytes:
    if not _thread_state.is_decoding:
        return _original_png_decompressor(s)
    decompressor = zlib.decompressobj()
    content = decompressor.decompress(s, MAX_PNG_CHUNK_BYTES)
    if decompressor.unconsumed_tail:
        raise ImageError(f"a text or ICC chunk exceeds the limit of {MAX_PNG_CHUNK_BYTES:,} bytes")
    return content


_thread_state = _ThreadState()
_WARNING_FILTER = ("ignore", None, _DecodingWarning, None, 0)

# Bypassing `Image.open` is insufficient: `crop` and the JPEG, TIFF, GIF and WebP plugins also call the check.
_original_bomb_check = Image._decompression_bomb_check
Image._decompression_bomb_check = _check_decompression_bomb
_original_png_decompressor = PngImagePlugin._safe_zlib_decompress
PngImagePlugin._safe_zlib_decompress = _decompress_png_chunk


@contextmanager
def decoding_scope() -> Iterator[None]:
    """In the current thread, apply `MAX_PIXELS` instead of Pillow's limit, and suppress warnings."""
    if not warnings.filters or warnings.filters[0] != _WARNING_FILTER:
        warnings.simplefilter("ignore", _DecodingWarning)
    was_decoding, _thread_state.is_decoding = _thread_state.is_decoding, True
    try:
        yield
    finally:
        _thread_state.is_decoding = was_decoding


def suppress_logger_while_decoding(name: str) -> None:
    """Drop the records that the logger `name` emits inside `decoding_scope`."""
    logging.getLogger(name).addFilter(lambda _: not _thread_state.is_decoding)


class _TiffDirectoryFile(TiffImageFile):
    def getexif(self) -> Image.Exif:
        """Hide the XMP orientation, which Pillow would apply on load if there is no orientation tag."""
        xmp = self.info.pop("xmp", None)
        try:
            return super().getexif()
        finally:
            if xmp is not None:
                self.info["xmp"] = xmp


def open_tiff_directory(stream: IO[bytes], directory: ImageFileDirectory_v2) -> TiffImageFile:
    """Open any directory of a TIFF file. `seek` reaches no sub-IFD, and needs a supported first frame."""
    parent: Any = SimpleNamespace(fp=stream)
    return _TiffDirectoryFile._child(parent, directory)


def remove_avif_pixel_limit(file: Any) -> None:
    """Make an unloaded AVIF file ignore `Image.MAX_IMAGE_PIXELS`, which Pillow passes to the codec."""
    decoder = file._decoder
    file._decoder = SimpleNamespace(get_frame=lambda index, _: decoder.get_frame(index, 0))


def share_pixel_buffer(image: Image.Image) -> Image.Image:
    """Return a plain `Image` that shares the pixels of a loaded image and has no reference to its file.

    The public `Image.copy` would duplicate the buffer.
    """
    return image._new(image.im)


def release_pixel_buffer(file: ImageFile) -> None:
    """Drop the file's reference to its pixels, so that the next frame is decoded into a new buffer.

    Pillow otherwise reuses the buffer for a frame of equal size and mode. The public `close` ends seeking.
    """
    file._im = None


def set_jpeg2000_reduction(file: Jpeg2KImageFile, level_count: int) -> None:
    """Make an unloaded file decode at 1 / 2**`level_count` of its resolution.

    OpenJPEG rounds the reduced size up and Pillow to the nearest integer; a mismatch fails the load.
    Padding the declared size to a multiple of the factor makes them agree.
    """
    factor = 1 << level_count
    file._size = (file.width + -file.width % factor, file.height + -file.height % factor)
    file.reduce = level_count
