"""The total of an ingestion's progress, counted in the background so that the work starts at once."""

import os
import threading
from collections.abc import Collection, Sized
from contextlib import suppress

from qbli_faiss.errors import SourceError
from qbli_faiss.models.entry import Item
from qbli_faiss.sources.base import READ_ERRORS, SkippedFile
from qbli_faiss.sources.dataframes import is_table
from qbli_faiss.sources.files import list_files

INITIAL_WAIT_SECONDS = 0.2  # Most directories are counted by then.


class InputCounter:
    """Lists the inputs a second time. An iterator has no total, because it can be read only once."""

    def __init__(self, inputs: object) -> None:
        self._inputs = [inputs] if isinstance(inputs, str | os.PathLike | Item) else inputs
        self._total: int | None = None
        self._is_stopped = False

    def start_counting(self) -> None:
        """Start the thread, if the inputs can be counted."""
        if is_table(self._inputs):
            self._total = len(self._inputs) if isinstance(self._inputs, Sized) else None
        elif isinstance(self._inputs, Collection):
            thread = threading.Thread(target=self._count_inputs, args=(self._inputs,), daemon=True)
            thread.start()
            thread.join(INITIAL_WAIT_SECONDS)

    def stop_counting(self) -> None:
        """Make the thread exit."""
        self._is_stopped = True

    def get_total(self, completed_count: int) -> int | None:
        """Return the total, which is at least `completed_count`, or None if it is not known yet."""
        return None if self._total is None else max(self._total, completed_count)

    def _count_inputs(self, inputs: Collection[object]) -> None:
        total = 0
        with suppress(SourceError, *READ_ERRORS):
            for value in inputs:
                for file in list_files(value) if isinstance(value, str | os.PathLike) else [None]:
                    if self._is_stopped:
                        return
                    total += not isinstance(file, SkippedFile)
            self._total = total
