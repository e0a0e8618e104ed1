"""Confinement of OpenCV to the calling thread.

Its thread pool spins between calls, which adds a quarter to the CPU time of a query on images this small.
The setting is process-wide, so the host's value is restored when the last scope exits.

Setting the count to 1 joins the pool's threads, which never ends in a forked child. The pool is therefore
stopped before each fork. If OpenCV was loaded before this package, a fork may have been missed, so the
setting is left to the host.
"""

import os
import sys
import threading
from contextlib import ContextDecorator

lazy import cv2


class _SingleThreadScope(ContextDecorator):
    def __init__(self) -> None:
        self._lock, self._depth, self._host_thread_count = threading.Lock(), 0, 1
        self._is_enabled = "cv2" not in sys.modules
        os.register_at_fork(
            before=self._prepare_fork, after_in_parent=self._lock.release, after_in_child=self._lock.release
        )

    def __enter__(self) -> None:
        with self._lock:
            if self._is_enabled and not self._depth:
                self._host_thread_count = cv2.getNumThreads()
                cv2.setNumThreads(1)
            self._depth += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._depth -= 1
            if self._is_enabled and not self._depth:
                cv2.setNumThreads(self._host_thread_count)

    def _prepare_fork(self) -> None:
        try:
            if "cv2" in sys.modules:
                with self:
                    pass
        finally:
            self._lock.acquire()


single_threaded_opencv = _SingleThreadScope()
"""A reentrant, thread-safe context manager and decorator."""
