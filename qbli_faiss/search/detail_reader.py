"""A second decoding at a higher resolution, for crowded pages and for the confirmation of duplicates."""

import os
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path

from qbli_faiss.errors import ImageError
from qbli_faiss.imaging import ImageLike, Picture, copy_image_input, get_display_name
from qbli_faiss.imaging.decoder import decode_layers
from qbli_faiss.imaging.transparency import reveal_content

DETAIL_DECODE_SIZE = 1400  # the shorter side, in pixels: 140 for each of ten pictures in a row


def make_rereadable(image: ImageLike) -> tuple[ImageLike, str]:
    """Return `image`, or its bytes if it is a pipe or a file object, and its name for error messages."""
    name = get_display_name(image)
    if isinstance(image, str | os.PathLike):
        if (path := Path(name)).is_fifo():
            with suppress(OSError), path.open("rb") as pipe:  # the decoder reports a failure to open it
                return copy_image_input(pipe, name), name
    elif hasattr(image, "read"):
        return copy_image_input(image, name), name
    return image, name


def iter_detail_pictures(image: ImageLike) -> Generator[Picture]:
    """Yield each page at `DETAIL_DECODE_SIZE`. `image` is not opened before the first is requested."""
    yield from map(reveal_content, decode_layers(image, DETAIL_DECODE_SIZE))


class DetailReader:
    """Reads pages in ascending order and retains none, so memory does not grow with the page count."""

    def __init__(self, image: ImageLike) -> None:
        """`image` must be readable repeatedly. It is not opened before the first `read_page`."""
        self._pictures = iter_detail_pictures(image)

    def read_page(self, page_number: int) -> Picture | None:
        """Return a later page than the previous one, or None if it exceeds a limit at this resolution."""
        try:
            return next((picture for picture in self._pictures if picture.page == page_number), None)
        except ImageError:
            return None

    def close(self) -> None:
        """Close the input."""
        self._pictures.close()
