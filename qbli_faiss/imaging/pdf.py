"""PDF rendering with PDFium."""

import math
import os
from collections.abc import Iterator
from contextlib import closing
from typing import IO

import pypdfium2 as pdfium
from PIL import Image

from qbli_faiss.errors import ImageError
from qbli_faiss.imaging.limits import ForkSafeLock, check_page_count, check_total_pixels, limit_page_memory
from qbli_faiss.imaging.picture import Picture
from qbli_faiss.imaging.pillow_compat import suppress_logger_while_decoding

_MIN_SHORT_SIDE = 1024  # Pixels; about 125 dpi on A4, which resolves a picture on part of the page.
_MAX_LONG_SIDE_RATIO = 8  # Limit on the long side, as a multiple of the requested short side.
_TAIL_BYTES = 2**16  # Search range for the %%EOF marker, which padding may follow.

_PDFIUM_LOCK = ForkSafeLock()  # PDFium is not thread-safe, even across documents.

suppress_logger_while_decoding(pdfium.PdfDocument.__module__)  # It warns about each XFA form.


def render_pdf_pages(stream: IO[bytes], mode: str, min_side: int) -> Iterator[Picture]:
    """Render each page in `mode`, with a short side of `max(min_side, _MIN_SHORT_SIDE)` pixels.

    Raises:
        ImageError: The file is truncated, is password-protected or exceeds a limit.
    """
    _check_truncation(stream)
    with _PDFIUM_LOCK:
        document = _open_document(stream)
    try:
        with _PDFIUM_LOCK:
            check_page_count(len(document))
            page_sizes = [document.get_page_size(index) for index in range(len(document))]
        scales = [_compute_scale(page_size, max(min_side, _MIN_SHORT_SIDE)) for page_size in page_sizes]
        check_total_pixels(map(_compute_pixel_size, page_sizes, scales, strict=True))
        for index, scale in enumerate(scales):
            with _PDFIUM_LOCK, closing(document[index]) as page:
                image = _render_page(page, scale, mode)
            yield Picture(image, image.size, index + 1)
    finally:
        with _PDFIUM_LOCK:
            document.close()


def _check_truncation(stream: IO[bytes]) -> None:
    """PDFium opens a truncated file without an error, and renders the missing content blank."""
    stream.seek(max(0, stream.seek(0, os.SEEK_END) - _TAIL_BYTES))
    _, eof_marker, trailing_bytes = stream.read().rpartition(b"%%EOF")
    if not eof_marker or b" obj" in trailing_bytes:
        raise ImageError("the file is truncated")
    stream.seek(0)


def _open_document(stream: IO[bytes]) -> pdfium.PdfDocument:
    try:
        document = pdfium.PdfDocument(stream)
    except pdfium.PdfiumError as error:
        if error.err_code == pdfium.raw.FPDF_ERR_PASSWORD:
            raise ImageError("the PDF requires a password; save an unencrypted copy") from error
        raise
    document.init_forms()  # PDFium draws form fields only after this call.
    return document


def _compute_scale(page_size: tuple[float, float], min_side: int) -> float:
    """Return pixels per point, reduced by an epsilon so that rounding up adds no pixel."""
    return min_side / max(min(page_size), max(page_size) / _MAX_LONG_SIDE_RATIO) * (1 - 1e-9)


def _compute_pixel_size(page_size: tuple[float, float], scale: float) -> tuple[int, int]:
    return math.ceil(page_size[0] * scale), math.ceil(page_size[1] * scale)


def _render_page(page: pdfium.PdfPage, scale: float, mode: str) -> Image.Image:
    # PDFium decodes embedded images at full resolution, regardless of the rendering scale.
    image_sizes = [image.get_px_size() for image in page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE])]
    largest_size = max([_compute_pixel_size(page.get_size(), scale), *image_sizes], key=math.prod)
    with limit_page_memory(largest_size), closing(page.render(scale, rev_byteorder=True)) as bitmap:
        image: Image.Image = bitmap.to_pil().convert(mode)  # Always a copy, so it outlives the bitmap.
    return image
