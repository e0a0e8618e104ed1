"""Advisory file locks. They need no write permission, work between threads, and end with their process."""

import fcntl
import os
from pathlib import Path

_open_descriptors: set[int] = set()


class FileLock:
    """An exclusive or shared `flock`. The constructor blocks until it is acquired; `with` releases it."""

    __slots__ = ("_descriptor",)

    def __init__(self, path: Path, *, shared: bool = False) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        _open_descriptors.add(self._descriptor)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        """Release the lock. Idempotent."""
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor in _open_descriptors:
            # Closing is not sufficient while a newly forked child still has a duplicate of the descriptor.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            _open_descriptors.discard(descriptor)
            os.close(descriptor)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception_info: object) -> None:
        self.release()

    def __del__(self) -> None:
        # KeyboardInterrupt can occur between acquiring the lock and entering the `with` block.
        if hasattr(self, "_descriptor"):
            self.release()


def _close_inherited_descriptors() -> None:
    """Prevent a forked child from holding its parent's locks after the parent is killed."""
    while _open_descriptors:
        os.close(_open_descriptors.pop())


os.register_at_fork(after_in_child=_close_inherited_descriptors)
