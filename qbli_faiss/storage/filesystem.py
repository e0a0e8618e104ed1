"""Durable file system operations: fsync, atomic directory creation and free space checks."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qbli_faiss.errors import CollectionError
from qbli_faiss.storage.locks import FileLock

COMMIT_RESERVE_BYTES = 1 << 20  # for the catalog commit that follows the data


def sync_path(path: Path) -> None:
    """Make durable the content of a file, or the creation, removal and renaming of a directory's files."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(directory: Path) -> None:
    """Make `directory` and everything in it durable."""
    for path in (*directory.rglob("*"), directory):
        sync_path(path)


def check_free_space(directory: Path, data_bytes: float) -> None:
    """Raise `CollectionError` unless `directory` has space for `data_bytes` plus `COMMIT_RESERVE_BYTES`."""
    required_bytes = data_bytes + COMMIT_RESERVE_BYTES
    free_bytes = shutil.disk_usage(directory).free
    if free_bytes < required_bytes:
        raise CollectionError(
            f"insufficient free disk space in {directory}: {required_bytes=:,.0f}, {free_bytes=:,}"
        )


@contextmanager
def create_directory_atomically(path: Path, source_directory: Path) -> Iterator[Path]:
    """Yield a temporary directory, and rename it to `path` if the block succeeds.

    Args:
        path: The directory to create.
        source_directory: The directory that the block reads.

    Raises:
        CollectionError: `path` exists or is inside `source_directory`, or an `OSError` occurred.
    """
    _check_path_absent(path)
    if path.resolve().is_relative_to(source_directory.resolve()):
        raise CollectionError(f"{path} is inside {source_directory}. Choose a path outside it.")
    lock_directory = path.with_name(f".{path.name}.partial")
    temporary_directory = lock_directory / "new"
    try:
        lock_directory.mkdir(parents=True, exist_ok=True)
        with FileLock(lock_directory):
            _check_path_absent(path)  # the previous holder of the lock may have created it
            try:
                shutil.rmtree(temporary_directory, ignore_errors=True)  # left by a killed process
                temporary_directory.mkdir()
                yield temporary_directory
                sync_path(temporary_directory)
                _check_path_absent(path)
                temporary_directory.rename(path)
                sync_path(path.parent)
            finally:
                shutil.rmtree(lock_directory, ignore_errors=True)
    except OSError as error:
        raise CollectionError(f"{path}: {error.strerror or error}") from error


def _check_path_absent(path: Path) -> None:
    if os.path.lexists(path):
        raise CollectionError(f"{path} exists, and is never overwritten. Choose a new path.")
