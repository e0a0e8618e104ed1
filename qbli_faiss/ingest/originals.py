"""Loading of an entry's original image, preview and stored thumbnail."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from numbers import Integral

from PIL import Image

from qbli_faiss.errors import ArgumentError, ImageError, MissingEntryError, QbliError
from qbli_faiss.imaging import ImageLike, decode
from qbli_faiss.imaging.decoder import decode_preview, has_content_digest
from qbli_faiss.ingest.worker import fetch_image
from qbli_faiss.models.entry import Entry, Fetch
from qbli_faiss.models.paths import join_source
from qbli_faiss.models.settings import THUMBNAILS
from qbli_faiss.sources.files import SourceReader
from qbli_faiss.storage.protocols import SnapshotReader
lazy from qbli_faiss.features.thumbnail import has_detail  # Imports OpenCV.

MAX_THUMBNAIL_UPSCALE = 2

OriginalLoader = Callable[[Entry], ImageLike]
"""Returns the same content that was passed when the entry was added."""


def load_original(
    entry: Entry, roots: Sequence[str], load: OriginalLoader | None, reader: SourceReader
) -> ImageLike:
    """Return the content that was indexed for `entry`, verified by its digest.

    Args:
        entry: Any page of the original.
        roots: Directories against which a relative `entry.source` is resolved, in order.
        load: If given, it is used instead of `entry.source`.
        reader: Reads files and archive members.

    Raises:
        QbliError: The original is unavailable or has changed. A digest mismatch takes precedence.
    """
    if entry.fingerprint.digest is None:
        raise _make_no_image_error(entry.id)
    if load:
        fetchers: dict[str, Fetch] = {entry.id: partial(load, entry)}
    elif entry.source:
        paths = (join_source(root, entry.source) for root in (*roots, ""))
        fetchers = {path: partial(reader.read_file, path) for path in paths}
    else:
        raise ImageError(f"{entry.id}: has no source path, so a `load` function is required")
    errors: list[QbliError] = []
    for name, fetch in fetchers.items():
        try:
            if has_content_digest(image := fetch_image(fetch, name), entry.fingerprint.digest):
                return image
            errors.insert(0, ImageError(f"{name}: has changed since it was added"))
        except QbliError as error:
            errors.append(error)
    raise errors[0]


def load_preview(
    entry: Entry, roots: Sequence[str], load: OriginalLoader | None, max_side: int
) -> Image.Image:
    """Decode the page of `entry` from `load_original` in color, downscaled to at most `max_side` pixels."""
    if not isinstance(max_side, Integral) or max_side < 1:
        raise ArgumentError(f"longest must be an integer of at least 1, not {max_side!r}")
    with SourceReader() as reader:
        pages = decode_preview(load_original(entry, roots, load, reader), max_side, entry.id)
        return next(islice(pages, entry.page - 1, None)).scaled(max_side)


def load_thumbnail(id: str, max_side: int, snapshot: SnapshotReader) -> Image.Image:
    """Return the stored thumbnail at the entry's aspect ratio, at most `max_side` pixels long.

    Raises:
        MissingEntryError: No entry has this `id`.
        ImageError: The entry has only signatures.
    """
    if (row_id := snapshot.get_row_id(id)) is None:
        raise MissingEntryError.for_id(snapshot.name, id)
    entry = snapshot.get_entries([row_id])[0]
    if not (entry.width and entry.height):
        raise _make_no_image_error(id)
    value = snapshot.get_value(THUMBNAILS, row_id)
    thumbnail = next(decode(value, colour=has_detail(value))).image
    scale = min(max_side, MAX_THUMBNAIL_UPSCALE * thumbnail.width) / max(entry.width, entry.height)
    size = (max(1, round(entry.width * scale)), max(1, round(entry.height * scale)))
    return thumbnail.resize(size, Image.Resampling.BICUBIC)


def _make_no_image_error(id: str) -> ImageError:
    return ImageError(f"{id}: was added as signatures and has no image")
