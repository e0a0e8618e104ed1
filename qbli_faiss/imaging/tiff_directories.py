"""The image file directories (IFDs) of a TIFF file: pages, truncation, and detection of camera raw data."""

import math
import os
from typing import IO, Any

from PIL import ExifTags
from PIL.TiffImagePlugin import ImageFileDirectory_v2 as Directory

from qbli_faiss.errors import ImageError
from qbli_faiss.imaging.limits import MAX_PAGES, check_page_count, check_page_size, check_total_pixels

Tag = ExifTags.Base

_THUMBNAIL_OR_MASK_BITS = 0b101  # Bits of NewSubfileType.
_MAX_SUBFILES = 16 * MAX_PAGES  # A page can also have a mask and a pyramid of reduced resolutions.
_RAW_PHOTOMETRICS = frozenset({32803, 34892})  # CFA and LinearRaw.
_RAW_COMPRESSIONS = frozenset({32767, 32769, 32770, 34713, 65000, 65535})  # Of camera vendors.


def read_directory(stream: IO[bytes], offset: int | None = None) -> Directory:
    """Read the directory at `offset`, by default the first one."""
    stream.seek(0)
    header = stream.read(16)
    directory = Directory(header if b"+" in header[2:4] else header[:8])
    stream.seek(directory.next if offset is None else offset)
    directory.load(stream)
    if not directory:
        raise ImageError("the file is truncated")
    return directory


def read_directory_groups(stream: IO[bytes]) -> list[list[Directory]]:
    """Return each top-level directory in a list with its sub-IFDs, which follow it."""
    groups: list[list[Directory]] = []
    visited_offsets: set[int | None] = {0}

    def read_next(offset: int | None) -> Directory:
        if len(visited_offsets) > _MAX_SUBFILES:
            raise ImageError(f"the file exceeds the limit of {_MAX_SUBFILES:,} TIFF subfiles; split it")
        directory = read_directory(stream, offset)
        visited_offsets.add(directory.offset)
        return directory

    next_offset = None
    while next_offset not in visited_offsets:
        groups.append(group := [read_next(next_offset)])
        next_offset = group[0].next
        for offset in get_values(group[0], Tag.SubIFDs):
            try:
                if offset not in visited_offsets:
                    group.append(read_next(offset))
            except ImageError:  # Editors copy the tag without the directories that it points to.
                if not _is_page(group[0]):
                    raise
    return groups


def has_raw_data(groups: list[list[Directory]]) -> bool:
    """Return whether the file is a DNG or another camera raw format that is based on TIFF."""
    return any(
        directory.get(Tag.PhotometricInterpretation) in _RAW_PHOTOMETRICS
        or directory.get(Tag.Compression) in _RAW_COMPRESSIONS
        for group in groups
        for directory in group
    )


def select_pages(groups: list[list[Directory]]) -> list[tuple[Directory, Directory]]:
    """Return (page, top-level directory) for the largest image of each group, excluding thumbnails and masks.

    Raises:
        ImageError: A page or the whole file exceeds a limit.
    """
    candidates = [([image for image in group if _is_page(image)], group[0]) for group in groups]
    candidates = [(images, parent) for images, parent in candidates if images] or [(groups[0], groups[0][0])]
    pages = [
        (max(images, key=lambda image: math.prod(get_size(image))), parent) for images, parent in candidates
    ]
    check_page_count(len(pages))
    for page, _ in pages:
        check_page_size(get_size(page))
    check_total_pixels(get_size(page) for page, _ in pages)
    return pages


def get_size(directory: Directory) -> tuple[int, int]:
    """Return the stored (width, height)."""
    return directory.get(Tag.ImageWidth, 0), directory.get(Tag.ImageLength, 0)


def get_values(directory: Directory, tag: int, default: tuple[Any, ...] = ()) -> tuple[Any, ...]:
    """Return the values of `tag` as a tuple, also if there is only one."""
    values = directory.get(tag, default)
    return values if isinstance(values, tuple) else (values,)


def check_truncation(directory: Directory, stream: IO[bytes]) -> None:
    """Raise `ImageError` if image data is missing: libtiff and tifffile may pad it, or write to stderr."""
    offsets = directory.get(Tag.StripOffsets) or directory.get(Tag.TileOffsets) or ()
    lengths = directory.get(Tag.StripByteCounts) or directory.get(Tag.TileByteCounts) or ()
    end_offsets = [offset + length for offset, length in zip(offsets, lengths, strict=False)]
    if not offsets or max(end_offsets, default=0) > stream.seek(0, os.SEEK_END):
        raise ImageError("the file is truncated")


def _is_page(directory: Directory) -> bool:
    is_thumbnail_or_mask = directory.get(Tag.NewSubfileType, 0) & _THUMBNAIL_OR_MASK_BITS
    return not is_thumbnail_or_mask and directory.get(Tag.SubfileType) != 2
