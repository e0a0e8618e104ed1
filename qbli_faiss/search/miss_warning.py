"""The warning that a miss is inconclusive in a collection without keypoints."""

import logging
import shlex
from threading import Lock

from qbli_faiss.errors import QbliError
from qbli_faiss.models.results import SearchResult
from qbli_faiss.models.settings import KEYPOINTS
from qbli_faiss.schema import load_settings
from qbli_faiss.storage.protocols import Storage

_logger = logging.getLogger(__name__)


class MissWarning:
    """Logs a warning at the first unmatched picture, if the collection has no keypoints. Thread-safe."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._first_miss_lock = Lock()  # Never released, so that exactly one caller acquires it.

    def check_result[T: SearchResult | QbliError](self, result: T) -> T:
        """Return `result`, after logging the warning if it is due."""
        is_miss = isinstance(result, SearchResult) and any(
            picture.found is False for picture in result.pictures
        )
        if is_miss and self._first_miss_lock.acquire(blocking=False):
            settings = self._storage.read(load_settings, partial=True)
            if KEYPOINTS not in settings.methods:
                _logger.warning(
                    "No match, but the collection has no keypoint index and can miss partial, rotated or "
                    "edited copies. To add it, run `qbli rebuild %s %s`.",
                    shlex.quote(str(self._storage.path)),
                    "--method keypoints" if KEYPOINTS in settings.dropped_methods else "--refresh",
                )
        return result
