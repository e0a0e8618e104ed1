"""Dispatch of each input type to its reader, and translation of codec exceptions to `ImageError`."""

import hashlib
import os
from collections.abc import Generator, Iterator
from dataclasses import replace

from numpy import ndarray
from PIL import Image
from PIL.ImageFile import ImageFile
from PIL.TiffImagePlugin import TiffImageFile

from qbli_faiss.errors import ArgumentError, ImageError
from qbli_faiss.imaging.bit_depth import convert_array_to_image
from qbli_faiss.imaging.camera_raw import read_raw_page
from qbli_faiss.imaging.color import NATIVE_MODE, composite_on_white, convert_to_srgb
from qbli_faiss.imaging.formats import HEADER_BYTES, detect_format, load_plugin_class
from qbli_faiss.imaging.inputs import ImageLike, get_display_name, open_stream
from qbli_faiss.imaging.jpeg_xl import read_jpeg_xl_page
from qbli_faiss.imaging.limits import limit_page_memory
from qbli_faiss.imaging.picture import Picture
from qbli_faiss.imaging.pillow_compat import decoding_scope
from qbli_faiss.imaging.psd import read_psd_page
from qbli_faiss.imaging.raster import make_picture, read_file_pages, read_frame, reopen_file
from qbli_faiss.imaging.tiff import read_tiff_page, read_tiff_pages
from qbli_faiss.imaging.transparency import has_transparent_pixels, reveal_content
lazy from qbli_faiss.imaging.pdf import render_pdf_pages  # Loads PDFium.


def decode(
    image: ImageLike, *, side: int = 256, colour: bool = False, name: str | None = None
) -> Iterator[Picture]:
    """Yield each page of `image` upright, in 8-bit sRGB and composited on white.

    No input is read until the first page is requested. The function is thread-safe.

    >>> [(page.size, page.image.mode) for page in decode(Image.new("RGB", (40, 30)))]
    [((40, 30), 'L')]

    Args:
        image: A path, bytes, a binary file object, a Pillow image or a numpy array.
        side: Minimum number of pixels required along each axis. A larger page may be downsampled to it.
        colour: Return mode RGB instead of L.
        name: Prefix of error messages. Defaults to the path or the input type.

    Raises:
        ArgumentError: `side` is less than 1.
        ImageError: The input cannot be read or decoded, or exceeds a limit.
    """
    if side < 1:
        raise ArgumentError(f"side must be at least 1, not {side}")
    yield from _decode_pages(image, "RGB" if colour else "L", side, name)


def decode_layers(image: ImageLike, side: int, name: str | None = None) -> Iterator[Picture]:
    """Like `decode` in grayscale, but also keep each page's color and opacity, from the same pass."""
    return _decode_pages(image, NATIVE_MODE, side, name)


def decode_preview(image: ImageLike, side: int, name: str | None = None) -> Iterator[Picture]:
    """Like `decode` in color, but composite on black if white would hide the content."""
    for picture in _decode_pages(image, "RGBA", side, name):
        if picture.image.mode == "RGBA" and has_transparent_pixels(picture.image):
            layers = reveal_content(_split_layers(picture))
            yield replace(picture, image=layers.color_image or layers.image)
        else:
            yield replace(picture, image=picture.image.convert("RGB"))


def _decode_pages(
    image: ImageLike, mode: str, side: int, name: str | None, *, keeps_profile: bool = False
) -> Iterator[Picture]:
    pages = _read_pages(image, mode, side)
    try:
        while True:
            with decoding_scope():  # The caller's code runs at the yield, which must be outside the scope.
                picture = next(pages, None)
                if picture and picture.image.info and not keeps_profile:
                    picture = replace(picture, image=convert_to_srgb(picture.image, mode, side))
            if picture is None:
                return
            yield _split_layers(picture) if mode == NATIVE_MODE else picture
    except Exception as error:  # Codecs raise almost every built-in exception type on a corrupt file.
        raise ImageError(f"{name or get_display_name(image)}: {_format_cause(error)}") from error
    finally:
        pages.close()


def _split_layers(picture: Picture) -> Picture:
    image = picture.image
    if image.mode == "RGBA":
        return replace(
            picture,
            image=composite_on_white(image, "L"),
            color_image=composite_on_white(image, "RGB"),
            alpha=image.getchannel("A") if has_transparent_pixels(image) else None,
        )
    if image.mode == "L":
        return picture
    return replace(
        picture, image=image.getchannel(0) if image.mode == "YCbCr" else image.convert("L"), color_image=image
    )


def copy_image_input(image: ImageLike, name: str) -> ImageLike:
    """Return an equivalent input that stays valid after the caller closes or modifies `image`.

    Paths and bytes are returned unchanged.

    Raises:
        ImageError: The input cannot be read. The message starts with `name`.
    """
    if isinstance(image, bytes | str | os.PathLike):
        return image
    if isinstance(image, ndarray):
        return image.copy()
    if isinstance(image, Image.Image):
        side = max(1, *image.size)
        has_alpha = image.has_transparency_data
        mode = "RGBA" if has_alpha else "L" if image.mode in "1L" else "RGB"
        # The profile stays unapplied, so that the digest identifies the stored pixels.
        page = next(_decode_pages(image, mode, side, name, keeps_profile=True))
        if has_alpha and not has_transparent_pixels(page.image.convert("RGBA")):
            page = replace(page, image=page.image.convert("L" if image.mode in "1L" else "RGB"))
        return page.image if page.image.size == page.size else page.scaled(max(page.image.size))
    try:
        with open_stream(image) as stream:
            return stream.read()
    except Exception as error:
        raise ImageError(f"{name}: {_format_cause(error)}") from error


def compute_content_digest(image: ImageLike) -> str:
    """Return the first 128 bits of the content's SHA-256, in hexadecimal.

    Args:
        image: A path, or a result of `copy_image_input`.

    Raises:
        ImageError: The file cannot be read.
    """
    if isinstance(image, ndarray):
        digest = hashlib.sha256(f"{image.dtype}{image.shape}".encode() + image.tobytes())
    elif isinstance(image, Image.Image):
        digest = hashlib.sha256(f"{image.mode}{image.size}".encode() + image.tobytes())
    elif isinstance(image, bytes):
        digest = hashlib.sha256(image)
    else:
        try:
            with open_stream(image) as stream:
                digest = hashlib.file_digest(stream, "sha256")  # type: ignore[call-overload]
        except OSError as error:
            raise ImageError(f"{get_display_name(image)}: {_format_cause(error)}") from error
    return digest.hexdigest()[:32]


def has_content_digest(image: ImageLike, digest: str) -> bool:
    """Return whether `digest` identifies `image`, which is as in `compute_content_digest`.

    In format 1, the digest of a Pillow image is that of its composite on white.
    """
    if compute_content_digest(image) == digest:
        return True
    if not (isinstance(image, Image.Image) and image.mode == "RGBA"):
        return False
    return compute_content_digest(composite_on_white(image, "RGB")) == digest


def _read_pages(image: ImageLike, mode: str, min_side: int) -> Generator[Picture]:
    if isinstance(image, ndarray):
        image = convert_array_to_image(image)
    if isinstance(image, Image.Image):
        yield _read_image_page(image, mode, min_side)
        return
    with open_stream(image) as stream:
        format_name = detect_format(stream.read(HEADER_BYTES))
        stream.seek(0)
        match format_name:
            case "Pdf":
                yield from render_pdf_pages(stream, "L" if mode == "L" else "RGB", min_side)
            case "Tiff":
                yield from read_tiff_pages(stream, mode, min_side)
            case "Raw":
                yield read_raw_page(stream, mode, min_side)
            case "Psd":
                yield read_psd_page(stream, mode, min_side)
            case "JpegXl":
                yield read_jpeg_xl_page(stream, mode, min_side)
            case _:
                yield from read_file_pages(load_plugin_class(format_name)(stream), stream, mode, min_side)


def _read_image_page(image: Image.Image, mode: str, min_side: int) -> Picture:
    """Return the current frame of a caller-owned image without modifying the image."""
    # An AVIF file has no tiles, and drops its stream on load.
    if isinstance(image, ImageFile) and (image.tile or (image.format == "AVIF" and image.fp)):
        if (stream := image.fp) is None:
            raise ImageError("the image was closed before it was loaded")
        position = stream.tell()
        try:
            if isinstance(image, TiffImageFile):
                return read_tiff_page(stream, image.tag_v2.offset, mode, min_side)
            return read_frame(reopen_file(image, stream), stream, mode, min_side)
        finally:
            stream.seek(position)
    if 0 in image.size:
        raise ImageError(f"the image is empty: size={image.size}")
    with limit_page_memory(image.size):
        image.load()
        picture = make_picture(image, mode, min_side)
        return replace(picture, image=picture.image.copy()) if picture.image.im is image.im else picture


def _format_cause(error: Exception) -> str:
    match error:
        case ImageError():
            return str(error)
        case FileNotFoundError():
            return "no such file"
        case IsADirectoryError():
            return "is a directory, not an image file"
        case OSError(strerror=str(reason)):
            return reason.lower()
        case MemoryError():
            return "insufficient memory to decode the image; reduce its resolution"
    detail = " ".join(str(error).split()) or type(error).__name__
    if "truncated" in detail.lower():
        return "the file is truncated"
    # Pillow finds the compression and sample layout of a TIFF in lookup tables.
    if isinstance(error.__cause__, KeyError) and not isinstance(error, TypeError):
        return f"unsupported variant of the format ({detail}); convert the file to PNG"
    return f"the file is truncated, corrupt or an unsupported variant ({detail})"
