"""Streaming access to the members of zip and tar archives, without extracting them to disk."""

import os
import stat
import tarfile
import zipfile
from calendar import timegm
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import IO, Self, cast

from qbli_faiss.errors import SourceError
from qbli_faiss.models.paths import is_url, split_url_chain
from qbli_faiss.sources.base import (
    FILE_HEADER_BYTES,
    READ_ERRORS,
    ZIP_MAGIC_NUMBERS,
    ListedFile,
    SkippedFile,
    SourceFile,
    has_image_suffix,
    is_apple_double,
    is_archive_header,
    is_image_header,
    make_unreadable_file,
    read_header,
    translate_read_errors,
)
from qbli_faiss.sources.object_storage import connect_url, open_binary_file

# Paths are strings, because pathlib would dominate the run time on a million files.
# ruff: noqa: PTH110, PTH113, PTH120

MAX_MEMBER_BYTES = 2 << 30  # A member is read into memory. This fits a 300-megapixel, 48-bit scan.

# gzip, bzip2, xz, zstd, and the skippable frame that starts the output of pzstd.
_COMPRESSION_MAGIC_NUMBERS = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ\0", b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")
# Only the suffix distinguishes a compressed tar truncated before its first header from other files.
_COMPRESSED_TAR_SUFFIXES = (".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst", ".tgz", ".tbz2", ".txz", ".tzst")
_ZIP_ENCRYPTED_FLAG = 1
_ZIP_UTF8_FLAG = 1 << 11


def is_archive(path: str) -> bool:
    """Return whether the file is a zip or tar archive, which may be compressed or truncated."""
    header = read_header(path)
    if header.startswith(_COMPRESSION_MAGIC_NUMBERS):
        with open_binary_file(path) as file:
            return tarfile.is_tarfile(file) or path.lower().endswith(_COMPRESSED_TAR_SUFFIXES)
    return is_archive_header(header)


def list_archive(archive_path: str) -> Iterator[ListedFile]:
    """Yield the members in stored order. A corrupt archive raises one of `READ_ERRORS`."""
    image_paths: set[str] = set()
    with _open_archive(archive_path) as members:
        for member in members:
            if not member.is_regular or any(
                map(is_apple_double, member.path[len(archive_path) :].split("/"))
            ):
                yield SkippedFile(member.path)
            elif member.path in image_paths:  # A recorded path must identify exactly one image.
                yield make_unreadable_file(member.path, "duplicate archive member; only the first is read")
            else:
                file = _classify_member(member)
                if isinstance(file, SourceFile):
                    image_paths.add(member.path)
                yield file


def find_enclosing_file(path: str) -> str | None:
    """Return `path` or its nearest existing parent, if that is a file. A URL can raise `SourceError`."""
    if not is_url(path):
        while path and not os.path.exists(path):
            path = os.path.dirname(path)
        return path if os.path.isfile(path) else None
    path, suffix = split_url_chain(path)
    while "://" in path:
        with connect_url(path + suffix) as (file_system, remote_path), suppress(FileNotFoundError):
            file_system.invalidate_cache()
            return None if file_system.info(remote_path)["type"] == "directory" else path + suffix
        path = path.rpartition("/")[0]
    return None


class ArchiveReader:
    """Reads archive members by path, and keeps the most recent archive open. It is not thread-safe."""

    def __init__(self) -> None:
        self._exit_stack = ExitStack()
        self._archive_path: str | None = None
        self._members_by_path: dict[str, _Member] = {}
        self._remaining_members: Iterator[_Member] = iter(())

    def is_in_open_archive(self, path: str) -> bool:
        """Return whether `path` is below the archive that was read last."""
        return self._archive_path is not None and path.startswith(self._archive_path + "/")

    def read_member(self, path: str) -> bytes:
        """Return the content of the member at `path`, or raise `SourceError` or one of `READ_ERRORS`."""
        if not self.is_in_open_archive(path):
            self.close()
            if not (archive_path := find_enclosing_file(path)):
                raise SourceError(f"{path}: no such file")
            self._remaining_members = self._exit_stack.enter_context(_open_archive(archive_path))
            self._archive_path = archive_path
        while path not in self._members_by_path:
            member = next(self._remaining_members, None)
            if member is None:
                raise SourceError(f"{path}: not found in the archive, or located after a corrupt member")
            if member.is_regular:
                self._members_by_path.setdefault(member.path, member)
                self._members_by_path.setdefault(member.cp437_path or member.path, member)
        return self._members_by_path[path].read()

    def close(self) -> None:
        """Close the open archive, if any."""
        self._exit_stack.close()
        self._archive_path, self._members_by_path, self._remaining_members = None, {}, iter(())


@dataclass(frozen=True, slots=True)
class _Member:
    """A zip or tar member."""

    path: str
    size: int
    mtime_ns: int
    is_regular: bool
    is_encrypted: bool
    open: Callable[[], IO[bytes]]
    cp437_path: str | None = None  # See `SourceFile`.

    @property
    def rejection_reason(self) -> str | None:
        if self.is_encrypted:
            return "encrypted; extract the archive with its password and add the directory"
        if self.size > MAX_MEMBER_BYTES:
            return f"{self.size:,} bytes exceeds the member limit of {MAX_MEMBER_BYTES:,}; extract it"
        return None

    def read(self) -> bytes:
        if self.rejection_reason:
            raise SourceError(f"{self.path}: {self.rejection_reason}")
        with translate_read_errors(self.path), self.open() as stream:
            return stream.read(self.size)


class _StrictTarInfo(tarfile.TarInfo):
    """Raises on a truncated or corrupt header, which tarfile treats as the end of the archive."""

    @classmethod
    def fromtarfile(cls, tar_file: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(tar_file)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]  # The end-of-archive marker.
            raise
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(str(error)) from error


def _classify_member(member: _Member) -> ListedFile:
    read = member.read
    if not (has_image_suffix(member.path) or member.is_encrypted):
        try:
            stream = member.open()
            header = stream.read(FILE_HEADER_BYTES)
        except READ_ERRORS as error:
            return make_unreadable_file(member.path, error)
        if not is_image_header(header):
            return SkippedFile(member.path)
        # Reopening the member would decompress a tar again from its start.
        read = partial(_read_after_header, member, header, stream)
    if member.rejection_reason:
        return make_unreadable_file(member.path, member.rejection_reason)
    return SourceFile(member.path, member.size, member.mtime_ns, read, member.cp437_path)


def _read_after_header(member: _Member, header: bytes, stream: IO[bytes]) -> bytes:
    with translate_read_errors(member.path), stream:
        return header + stream.read(member.size - len(header))


@contextmanager
def _open_archive(archive_path: str) -> Iterator[Iterator[_Member]]:
    """Provide the non-directory members in stored order. Each can be opened until the context exits."""
    with open_binary_file(archive_path) as file:
        if read_header(archive_path).startswith(ZIP_MAGIC_NUMBERS):
            if not zipfile.is_zipfile(file):
                raise zipfile.BadZipFile("the central directory is missing")
            with zipfile.ZipFile(file) as zip_file:
                yield _iter_zip_members(archive_path, zip_file)
        else:
            with tarfile.open(fileobj=file, tarinfo=_StrictTarInfo) as tar_file:
                yield _iter_tar_members(archive_path, tar_file)


def _iter_zip_members(archive_path: str, zip_file: zipfile.ZipFile) -> Iterator[_Member]:
    names = list(map(_decode_zip_name, zip_file.infolist()))
    distinct_names = set(names)
    for name, info in zip(names, zip_file.infolist(), strict=True):
        if info.filename.endswith(("/", "\\")):
            continue
        year, month, *day_and_time = info.date_time
        has_alias = info.filename not in distinct_names
        yield _Member(
            _make_member_path(archive_path, name),
            info.file_size,
            # Zip timestamps have no time zone; UTC is the same on every machine. Some writers store month 0.
            timegm((year, min(max(month, 1), 12), *day_and_time)) * 10**9,
            is_regular=not stat.S_ISLNK(info.external_attr >> 16),
            is_encrypted=bool(info.flag_bits & _ZIP_ENCRYPTED_FLAG),
            open=partial(zip_file.open, info),
            cp437_path=_make_member_path(archive_path, info.filename) if has_alias else None,
        )


def _decode_zip_name(info: zipfile.ZipInfo) -> str:
    """Info-ZIP and macOS write UTF-8 without the flag. Real code page 437 text is rarely valid UTF-8."""
    if not info.flag_bits & _ZIP_UTF8_FLAG:
        with suppress(UnicodeError):
            return info.filename.encode("cp437").decode()
    return info.filename


def _iter_tar_members(archive_path: str, tar_file: tarfile.TarFile) -> Iterator[_Member]:
    while info := tar_file.next():
        tar_file.members.clear()  # type: ignore[attr-defined]  # tarfile would cache every header.
        if not info.isdir():
            yield _Member(
                _make_member_path(archive_path, info.name),
                info.size,
                int(info.mtime * 10**9),
                is_regular=info.isreg(),
                is_encrypted=False,
                open=cast("Callable[[], IO[bytes]]", partial(tar_file.extractfile, info)),
            )
    # The checksum of a compressed stream is verified only at its end.
    while tar_file.fileobj.read(tarfile.RECORDSIZE):
        pass


def _make_member_path(archive_path: str, name: str) -> str:
    # Normalizing against "/" removes every ".." that would escape the archive.
    return archive_path + os.path.normpath("/" + name.replace("\\", "/").lstrip("/"))
