"""Blank page detection for queries."""

from collections.abc import Iterable, Iterator

from qbli_faiss.errors import ImageError
from qbli_faiss.imaging.decoder import decode
from qbli_faiss.imaging.inputs import ImageLike, get_display_name
from qbli_faiss.imaging.picture import Picture

# On a grid this coarse, scanner dust changes the block means by at most this many gray levels.
_BLOCKS_PER_AXIS = 32
_MAX_BLANK_INTENSITY_RANGE = 2


def decode_query_pages(image: ImageLike, side: int, *, colour: bool = False) -> Iterator[Picture]:
    """Yield the non-blank pages of `image`. The arguments are those of `decode`.

    Raises:
        ImageError: Decoding fails, or every page is blank.
    """
    return skip_blank_pages(decode(image, side=side, colour=colour), image)


def skip_blank_pages(pictures: Iterable[Picture], image: ImageLike) -> Iterator[Picture]:
    """Yield the non-blank `pictures` of `image`, or raise `ImageError` if there is none."""
    has_content = False
    for picture in pictures:
        if not is_blank(picture):
            has_content = True
            yield picture
    if not has_content:
        raise ImageError(f"{get_display_name(image)}: is blank, so there is nothing to match")


def is_blank(picture: Picture) -> bool:
    """Return whether `picture` has a uniform intensity, apart from dust."""
    width, height = picture.image.size
    block_width, block_height = max(1, width // _BLOCKS_PER_AXIS), max(1, height // _BLOCKS_PER_AXIS)
    complete_blocks_box = (0, 0, width - width % block_width, height - height % block_height)
    means = picture.image.reduce((block_width, block_height), complete_blocks_box).convert("L").tobytes()
    return max(means) - min(means) <= _MAX_BLANK_INTENSITY_RANGE
