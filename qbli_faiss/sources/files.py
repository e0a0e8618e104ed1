"""Listing and reading of files, directories and archives, at local paths or URLs."""

import os
import stat
import threading
from collections.abc import Iterator
from operator import attrgetter
from typing import Self

from qbli_faiss.errors import SourceError
from qbli_faiss.models.paths import is_url, make_absolute, split_url_chain
from qbli_faiss.sources.archive import ArchiveReader, find_enclosing_file, is_archive, list_archive
from qbli_faiss.sources.base import (
    READ_ERRORS,
    ListedFile,
    NotAnImageError,
    SkippedFile,
    SourceFile,
    UnreadableFile,
    has_image_suffix,
    is_apple_double,
    is_image_header,
    make_unreadable_file,
    read_header,
    translate_read_errors,
)
from qbli_faiss.sources.object_storage import get_object_info, iter_objects, read_object

# Paths are strings, because pathlib would dominate the run time on a million files.
# ruff: noqa: PTH110, PTH112, PTH115, PTH116, PTH122, PTH123


def list_files(source: str | os.PathLike[str], *, archives: bool = True) -> Iterator[ListedFile]:
    """List a file, a directory recursively in name order, or an archive in stored order.

    Read errors are yielded as `UnreadableFile`, not raised. Archives inside a directory are skipped.

    Args:
        source: The path to list. A plain file is a `SourceFile` regardless of its content, so that
            the decoder reports what is wrong with it.
        archives: If false, an archive is treated as a plain file.
    """
    path = make_absolute(source)
    try:
        if is_url(path):
            yield from _list_url(path, archives)
            return
        stat_result = os.stat(source)  # Not `path`: `abspath` maps "" to the working directory.
        if stat.S_ISDIR(stat_result.st_mode):
            yield from _list_directory(path, frozenset())
        elif archives and stat.S_ISREG(stat_result.st_mode) and is_archive(path):
            yield from list_archive(path)
        else:
            yield SourceFile(path, stat_result.st_size, stat_result.st_mtime_ns, None)
    except READ_ERRORS as error:
        yield make_unreadable_file(path, error)
    except SourceError as error:
        yield UnreadableFile(path, str(error))


def download_listed_image(url: str) -> bytes:
    """Return the content of a listed URL, or raise `NotAnImageError` or another `SourceError`."""
    if not (os.path.splitext(split_url_chain(url)[0])[1] or is_image_header(read_header(url))):
        raise NotAnImageError(f"{url}: is not an image")
    return read_object(url)


def may_exist(path: str) -> bool:
    """Return False only if `path` is certainly absent. A file above it can be an archive that contains it."""
    try:
        return bool(find_enclosing_file(path) if is_url(path) else os.stat(path))
    except (OSError, ValueError, SourceError) as error:
        return not isinstance(error, FileNotFoundError | ValueError)


def iter_directory_prefixes(path: str) -> Iterator[str]:
    """Yield "", "/", "/a/" and "/a/b/" for "/a/b/c"."""
    yield ""
    end = 0
    while end := path.find("/", end) + 1:
        yield path[:end]


class SourceReader:
    """A thread-safe reader of `SourceFile` paths. Use it as a context manager.

    The most recent archive stays open, so reading its members in stored order takes one pass.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._archive_reader = ArchiveReader()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the open archive, if any."""
        with self._lock:
            self._archive_reader.close()

    def read_file(self, path: str) -> bytes:
        """Return the content of a plain file or an archive member, or raise `SourceError`."""
        with translate_read_errors(path):
            try:
                if not is_url(path):
                    with open(path, "rb") as file:
                        return file.read()
                if not self._archive_reader.is_in_open_archive(path):
                    return read_object(path)
            except NotADirectoryError:  # A parent component of `path` is a file: the archive.
                pass
            except SourceError as error:
                if not isinstance(error.__cause__, FileNotFoundError | NotADirectoryError):
                    raise
            with self._lock:
                return self._archive_reader.read_member(path)


def _list_url(url: str, archives: bool) -> Iterator[ListedFile]:
    if (info := get_object_info(url)).is_directory:
        for info in iter_objects(url):
            name = split_url_chain(info.url)[0]
            may_be_image = has_image_suffix(name) or not os.path.splitext(name)[1]
            if may_be_image and not any(map(is_apple_double, name.split("/"))):
                yield SourceFile(info.url, info.size, None, None, version=info.version)
            else:
                yield SkippedFile(info.url)
    elif archives and not has_image_suffix(split_url_chain(url)[0]) and is_archive(url):
        yield from list_archive(url)
    else:
        yield SourceFile(url, info.size, None, None, version=info.version)


def _list_directory(directory: str, ancestor_inodes: frozenset[tuple[int, int]]) -> Iterator[ListedFile]:
    stat_result = os.stat(directory)
    inode = (stat_result.st_dev, stat_result.st_ino)
    if inode in ancestor_inodes:  # A symbolic link cycle.
        return
    with os.scandir(directory) as iterator:
        # Reversed, so that popping frees each entry and its cached stat result.
        entries = sorted(iterator, key=attrgetter("name"), reverse=True)
    while entries:
        entry = entries.pop()
        try:
            if is_apple_double(entry.name):
                yield SkippedFile(entry.path)
            # For a link to itself, `os.path.isdir` returns False whereas `is_dir` raises.
            elif os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                yield from _list_directory(entry.path, ancestor_inodes | {inode})
            else:
                yield _classify_file(entry)
        except (OSError, RecursionError) as error:
            yield make_unreadable_file(entry.path, error)


def _classify_file(entry: os.DirEntry[str]) -> ListedFile:
    is_image_name = has_image_suffix(entry.name)
    if entry.is_symlink() and not os.path.exists(entry):
        cause = f"broken symbolic link to {os.readlink(entry)}"
        return make_unreadable_file(entry.path, cause) if is_image_name else SkippedFile(entry.path)
    stat_result = entry.stat()
    if stat.S_ISREG(stat_result.st_mode) and (is_image_name or is_image_header(read_header(entry.path))):
        return SourceFile(entry.path, stat_result.st_size, stat_result.st_mtime_ns, None)
    return SkippedFile(entry.path)
