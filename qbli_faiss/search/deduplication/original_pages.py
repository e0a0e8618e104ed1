"""The pages of originals at high resolution, which confirm that two entries are copies."""

import mmap
from collections.abc import Callable, Iterator
from functools import lru_cache
from tempfile import TemporaryFile

import cv2
import numpy as np

from qbli_faiss.errors import QbliError
from qbli_faiss.geometry.array_types import GrayscaleImage
from qbli_faiss.imaging import ImageLike
from qbli_faiss.models.entry import Entry
from qbli_faiss.search.detail_reader import iter_detail_pictures
from qbli_faiss.search.preprocessing import convert_to_array

MAX_CACHED_DOCUMENTS = 32


class OriginalPages:
    """Decodes a document once for all its pages, which are in different clusters. Thread-safe."""

    def __init__(self, load_original: Callable[[Entry], ImageLike]) -> None:
        """`load_original` raises a `QbliError` if an original is unavailable."""
        self.load_original = load_original
        self._get_document = lru_cache(MAX_CACHED_DOCUMENTS)(lambda _digest: list[memoryview]())

    def load_page(self, entry: Entry) -> GrayscaleImage | None:
        """Return the luma of the page of `entry`, or None if its original is unavailable."""
        try:
            if entry.pages == 1:
                return next(self._iter_pages(entry))
            if not (document := self._get_document(entry.fingerprint.digest)):
                document[:] = _spool_pages(self._iter_pages(entry))
        except QbliError:
            return None
        return np.asarray(cv2.imdecode(np.frombuffer(document[entry.page - 1], np.uint8), 0), np.uint8)

    def _iter_pages(self, entry: Entry) -> Iterator[GrayscaleImage]:
        return (
            convert_to_array(picture.image) for picture in iter_detail_pictures(self.load_original(entry))
        )


def _spool_pages(pages: Iterator[GrayscaleImage]) -> list[memoryview]:
    """Return the pages as PNG data in a mapped temporary file, so that a long document takes no memory."""
    with TemporaryFile(buffering=0) as file:
        ends = np.cumsum([file.write(cv2.imencode(".png", page)[1]) for page in pages]).tolist()
        view = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False))
    return [view[start:end] for start, end in zip([0, *ends], ends, strict=False)]
