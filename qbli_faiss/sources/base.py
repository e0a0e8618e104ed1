"""The results of listing a source, and the file classification that directories and archives share."""

import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from compression.zstd import ZstdError
from contextlib import contextmanager
from dataclasses import dataclass

from qbli_faiss.errors import SourceError
from qbli_faiss.imaging import HEADER_BYTES, IMAGE_SUFFIXES, has_image_signature
from qbli_faiss.models.paths import is_url
from qbli_faiss.sources.object_storage import read_object

# Paths are strings, because pathlib would dominate the run time on a million files.
# ruff: noqa: PTH122, PTH123

FILE_HEADER_BYTES = max(HEADER_BYTES, tarfile.BLOCKSIZE)  # Identifies both images and archives.
ZIP_MAGIC_NUMBERS = (b"PK\x03\x04", b"PK\x05\x06")
# The standard library's archive readers have no common base class for errors on corrupt input.
READ_ERRORS = (
    OSError,
    EOFError,
    ValueError,
    OverflowError,
    NotImplementedError,
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    ZstdError,
)


@dataclass(frozen=True, slots=True)
class SourceFile:
    """A file or archive member that is expected to be an image.

    Attributes:
        path: Absolute path or URL. That of a member is the archive's path, a slash, and the member's name.
        size: Uncompressed size in bytes, if known.
        mtime_ns: Modification time in nanoseconds since the epoch, or None for a URL.
        read: None for a plain file. For a member, it returns the content or raises `SourceError`.
            Call it at most once, on the listing thread, before the listing advances.
        cp437_path: For a zip member with an unflagged UTF-8 name, the path with that name decoded as
            code page 437. Format 1 entries have it as their source.
        version: The `ObjectInfo.version` of a URL.
    """

    path: str
    size: int | None
    mtime_ns: int | None
    read: Callable[[], bytes] | None
    cp437_path: str | None = None
    version: str | None = None


@dataclass(frozen=True, slots=True)
class UnreadableFile:
    """A file, directory, archive or member that could not be read. `error` is "PATH: cause"."""

    path: str
    error: str


@dataclass(frozen=True, slots=True)
class SkippedFile:
    """A file that is not an image."""

    path: str


class NotAnImageError(SourceError):
    """A listed URL without a suffix is not an image. Checking that while listing would cost a request."""


type ListedFile = SourceFile | UnreadableFile | SkippedFile


def make_unreadable_file(path: str, cause: Exception | str) -> UnreadableFile:
    """Describe a read failure. An error in `READ_ERRORS` without an OS message means a corrupt archive."""
    if isinstance(cause, OSError) and cause.strerror:
        cause = cause.strerror
    elif isinstance(cause, READ_ERRORS):
        cause = (
            f"the archive is corrupt, truncated or in an unsupported format ({' '.join(str(cause).split())})"
        )
    return UnreadableFile(path, f"{path}: {cause}")


@contextmanager
def translate_read_errors(path: str) -> Iterator[None]:
    """Convert `READ_ERRORS` into a `SourceError` that names `path`."""
    try:
        yield
    except READ_ERRORS as error:
        raise SourceError(make_unreadable_file(path, error).error) from error


def read_header(path: str) -> bytes:
    """Return the first `FILE_HEADER_BYTES` of a file."""
    if is_url(path):
        return read_object(path, FILE_HEADER_BYTES)
    with open(path, "rb") as file:
        return file.read(FILE_HEADER_BYTES)


def is_archive_header(header: bytes) -> bool:
    """Return whether `header` starts a zip or an uncompressed tar archive."""
    if header.startswith(ZIP_MAGIC_NUMBERS):
        return True
    try:
        tarfile.TarInfo.frombuf(header[: tarfile.BLOCKSIZE], "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True


def is_image_header(header: bytes) -> bool:
    """Return whether `header` starts an image file."""
    # An archive's header can contain the magic number of its first member.
    return has_image_signature(header[:HEADER_BYTES]) and not is_archive_header(header)


def has_image_suffix(name: str) -> bool:
    """Return whether `name` has the suffix of a supported image format, in any letter case."""
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES


def is_apple_double(name: str) -> bool:
    """Return whether `name` is macOS attribute storage, whose files have the suffix of the real file."""
    return name.startswith("._") or name == "__MACOSX"
