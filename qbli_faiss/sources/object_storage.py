"""Access to fsspec URLs. Credentials come from the configuration of fsspec or of the storage's library."""

import io
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

from qbli_faiss.errors import QbliError, SourceError
from qbli_faiss.extras import import_extra
from qbli_faiss.models.paths import has_redacted_credentials, is_url, make_absolute, split_url_chain

LIST_PAGE_SIZE = 1000  # the maximum of S3
_VERSION_KEYS = ("ETag", "etag", "md5Hash", "Content-MD5", "sha")
_TIME_KEYS = ("mtime", "LastModified", "last_modified", "Last-Modified", "updated", "modify", "created")


class ObjectInfo(NamedTuple):
    """A file or directory. `version` is its ETag, or else its size and time. It changes with the content."""

    url: str
    size: int | None
    version: str
    is_directory: bool = False


@contextmanager
def connect_url(url: str) -> Iterator[tuple[Any, str]]:
    """Yield the file system and path of a result of `make_absolute`. Any failure becomes a `SourceError`."""
    if has_redacted_credentials(url):
        raise SourceError(f"{url}: credentials in a URL would be stored; put them in fsspec's configuration")
    if url.lower().startswith(("s3:", "s3a:")):
        import_extra("s3fs", url, SourceError)
    fsspec = import_extra("fsspec", url, SourceError)
    try:
        yield fsspec.core.url_to_fs(url)
    except QbliError:
        raise
    except Exception as error:  # Each storage library has exception types of its own.
        cause = "no such file" if isinstance(error, FileNotFoundError) else " ".join(str(error).split())
        raise SourceError(f"{url}: {cause or type(error).__name__}") from error


def get_object_info(url: str) -> ObjectInfo:
    """Describe the current state of a file or directory, or raise `SourceError`."""
    with connect_url(url) as (file_system, path):
        file_system.invalidate_cache()
        return _parse_info(url, file_system.info(path))


def iter_objects(url: str) -> Iterator[ObjectInfo]:
    """Yield the files below a directory, one page or subdirectory at a time. Raises `SourceError`."""
    with connect_url(url) as (file_system, root):
        prefix, suffix = split_url_chain(url)
        prefix += "" if prefix.endswith("/") else "/"
        for info in (_iter_s3_infos if _is_s3(file_system) else _iter_infos)(file_system, root):
            yield _parse_info(prefix + info["name"].removeprefix(root).removeprefix("/") + suffix, info)


def read_object(url: str, byte_count: int | None = None) -> bytes:
    """Return a file's content or its first `byte_count` bytes, or raise `SourceError`."""
    with connect_url(url) as (file_system, path):
        options = {"start": 0, "end": byte_count} if byte_count else {}
        if _is_s3(file_system):  # Otherwise s3fs first requests the size, to download in parts.
            options["max_concurrency"] = 1
        return bytes(file_system.cat_file(path, **options))


def download_if_url[T](image: T) -> T | IO[bytes]:
    """Return the content of a URL as a stream that has the URL as its name, and any other input as it is."""
    if not (isinstance(image, str | os.PathLike) and is_url(image)):
        return image
    stream = io.BytesIO(read_object(url := make_absolute(image)))
    stream.name = url
    return stream


def open_binary_file(path: str) -> io.BufferedReader:
    """Open a local file or a URL for reading, with random access."""
    if not is_url(path):
        return open(path, "rb")  # noqa: PTH123
    with connect_url(path) as (file_system, remote_path):
        return io.BufferedReader(_RemoteStream(path, file_system.open(remote_path, "rb")))


class _RemoteStream(io.RawIOBase):
    """Gives a failed read the error type of `connect_url`."""

    def __init__(self, url: str, file: IO[bytes]) -> None:
        self._url, self._file = url, file

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        try:
            content = self._file.read(len(buffer))
        except Exception:
            with connect_url(self._url):
                raise
        buffer[: len(content)] = content
        return len(content)

    def close(self) -> None:
        self._file.close()
        super().close()


def _is_s3(file_system: object) -> bool:
    return hasattr(type(file_system), "call_s3")


def _parse_info(url: str, info: Mapping[str, Any]) -> ObjectInfo:
    size = info.get("size")
    etag = next((str(info[key]).strip('"') for key in _VERSION_KEYS if info.get(key)), None)
    # Without a time either, the version is always new, so the content is compared by its digest.
    modified = next((info[key] for key in _TIME_KEYS if info.get(key)), time.time_ns())
    return ObjectInfo(url, size, etag or f"{size}:{modified}", info["type"] == "directory")


def _iter_infos(file_system: Any, directory: str) -> Iterator[Mapping[str, Any]]:
    infos = sorted(file_system.ls(directory, detail=True), key=lambda info: info["name"])
    file_system.invalidate_cache(directory)
    for info in infos:
        if info["type"] != "directory":
            yield info
        elif len(info["name"].rstrip("/")) > len(directory.rstrip("/")):
            yield from _iter_infos(file_system, info["name"])


def _iter_s3_infos(file_system: Any, directory: str) -> Iterator[Mapping[str, Any]]:
    """`ls` would load a whole directory at once, and a bucket often has only one."""
    bucket, _, prefix = directory.partition("/")
    request = {
        "Bucket": bucket,
        "Prefix": prefix and f"{prefix}/",
        "MaxKeys": LIST_PAGE_SIZE,
        **file_system.req_kw,
    }
    while True:
        page = file_system.call_s3("list_objects_v2", **request)
        for item in page.get("Contents", ()):
            if not item["Key"].endswith("/"):  # A placeholder for a directory.
                yield item | {"name": f"{bucket}/{item['Key']}", "size": item["Size"], "type": "file"}
        if not page.get("IsTruncated"):
            return
        request["ContinuationToken"] = page["NextContinuationToken"]
