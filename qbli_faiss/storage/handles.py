"""The LMDB handles of this process, with bounds on their file descriptors and address space."""

import itertools
import os
import resource
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import lmdb

from qbli_faiss.errors import DamageError

type FileIdentity = tuple[int, int]

# A map reserves address space, not memory or disk. It cannot grow while transactions are open, so it is
# large: each takes half of what remains of the shared budget, up to MAX_MAP_BYTES.
MAX_MAP_BYTES = 1 << 38
MAP_BUDGET_BYTES = 1 << 43  # a sixteenth of a 47-bit address space
MIN_MAP_BUDGET_DIVISOR = 512  # once the budget is spent, a map has 16 GiB, for over ten million entries
MIN_MAP_TO_FILE_RATIO = 4
DESCRIPTORS_PER_HANDLE = 2
MAX_OPEN_HANDLES = 2048

_handles: weakref.WeakValueDictionary[FileIdentity, SharedHandle] = weakref.WeakValueDictionary()
_use_counter = itertools.count()
_lock = threading.RLock()  # garbage collection can end an interrupted use while this is held
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def get_file_identity(path: str | Path) -> FileIdentity:
    """Return the device and inode numbers of a file."""
    status = os.stat(path)  # noqa: PTH116 - called for every query, and Path.stat takes twice as long
    return status.st_dev, status.st_ino


def _get_process_limit(kind: int, divisor: int, maximum: int) -> int:
    limit = resource.getrlimit(kind)[0]
    return maximum if limit == resource.RLIM_INFINITY else min(maximum, limit // divisor)


def _compute_map_bytes(file_bytes: int, reserved_bytes: int) -> int:
    """Return the size of a new map in whole MiB, given the total of the existing ones."""
    budget_bytes = _get_process_limit(resource.RLIMIT_AS, 4, MAP_BUDGET_BYTES)
    share_bytes = max((budget_bytes - reserved_bytes) // 2, budget_bytes // MIN_MAP_BUDGET_DIVISOR)
    map_bytes = max(min(MAX_MAP_BYTES, share_bytes), MIN_MAP_TO_FILE_RATIO * file_bytes)
    return max(1, map_bytes >> 20) << 20


class SharedHandle:
    """The one LMDB handle of a data file in this process. LMDB rejects a second one.

    The least recently used idle handles are closed, to keep all handles within half of RLIMIT_NOFILE.
    """

    def __init__(self, data_path: Path, file_identity: FileIdentity) -> None:
        self.is_writable = os.access(data_path, os.W_OK)
        self.is_writing = False
        self.file_identity = file_identity
        self._environment: lmdb.Environment | None = None
        self._map_bytes = self._user_count = 0
        self._last_use = 0

    @contextmanager
    def use_environment(self, data_path: Path) -> Iterator[lmdb.Environment]:
        """Yield the environment, which is reopened from `data_path` if it was closed."""
        with _lock:
            if self._environment is None:
                self._environment = self._open_data_file(data_path)
            self._user_count += 1
            self._last_use = next(_use_counter)
        try:
            yield self._environment
        finally:
            with _lock:
                self._user_count -= 1

    def _open_data_file(self, data_path: Path) -> lmdb.Environment:
        if get_file_identity(data_path) != self.file_identity:
            raise DamageError(f"{data_path} was replaced while it was in use")
        max_count = _get_process_limit(resource.RLIMIT_NOFILE, 2 * DESCRIPTORS_PER_HANDLE, MAX_OPEN_HANDLES)
        open_handles = [handle for handle in _handles.values() if handle._environment is not None]
        idle_handles = [handle for handle in open_handles if not handle._user_count]
        idle_handles.sort(key=lambda handle: handle._last_use)
        for handle in idle_handles[: max(0, len(open_handles) + 1 - max_count)]:
            handle._close_environment()
        reserved_bytes = sum(handle._map_bytes for handle in open_handles)
        self._map_bytes = _compute_map_bytes(data_path.stat().st_size, reserved_bytes)
        return lmdb.open(
            str(data_path.parent),
            map_size=self._map_bytes,
            readonly=not self.is_writable,
            create=False,
            lock=False,
            readahead=False,
            mode=0o777,
            lib_version=0,  # otherwise an environment variable selects the file format
        )

    def _close_environment(self) -> None:
        if self._environment is not None:
            self._environment.close()
        self._environment, self._map_bytes = None, 0


def get_shared_handle(data_path: Path) -> SharedHandle:
    """Return the handle of a data file, creating it if this process has none."""
    file_identity = get_file_identity(data_path)
    with _lock:
        return _handles.setdefault(file_identity, SharedHandle(data_path, file_identity))
