"""Local paths and fsspec URLs, as strings."""

import os
import re
from pathlib import Path

from qbli_faiss.errors import ArgumentError
from qbli_faiss.models.entry import PathLike

# Paths are strings, because pathlib would dominate the run time on a million files.
# ruff: noqa: PTH100, PTH118

# `Path` collapses "s3://bucket" to "s3:/bucket", so one slash suffices. "::" chains the schemes of fsspec.
_URL_PREFIX_PATTERN = re.compile(r"([a-z][a-z0-9+.-]+(?:::[a-z][a-z0-9+.-]+)*):(/+)", re.IGNORECASE)
# A password, or a query with a signature or token.
_CREDENTIAL_PATTERN = re.compile(
    r"(?<=://)[^/@:]*:[^/]*(?=@)|(?<=\?)(?:.*&)?[\w.-]*(?:sig|signature|token|key|secret|password|auth)=.*",
    re.IGNORECASE,
)


def is_url(path: object) -> bool:
    """Return whether `path` is a string or path object that starts with a scheme."""
    return isinstance(path, str | os.PathLike) and bool(_URL_PREFIX_PATTERN.match(os.fsdecode(path)))


def make_absolute(path: PathLike) -> str:
    """Return an absolute path or a URL, without a trailing slash. Credentials in a URL become `***`."""
    text = os.fspath(path)
    if not (match := _URL_PREFIX_PATTERN.match(text)):
        return os.path.abspath(text)
    scheme, slashes = match.groups()
    if slashes == "/":
        slashes = "///" if scheme.lower() == "file" else "//"
    return _CREDENTIAL_PATTERN.sub("***", f"{scheme}:{slashes}{text[match.end() :].rstrip('/')}")


def has_redacted_credentials(url: str) -> bool:
    """Return whether `make_absolute` has removed credentials from `url`."""
    return "://***@" in url or url.endswith("?***")


def is_absolute(path: str) -> bool:
    """Return whether `path` is an absolute path or a URL."""
    return path.startswith("/") or is_url(path)


def join_source(root: str, source: str) -> str:
    """Resolve an entry's source against a root directory or URL."""
    return source if is_absolute(source) else os.path.join(root, source)


def split_url_chain(url: str) -> tuple[str, str]:
    """Split after the first link that has a path, which addresses the file: "zip://a", "::s3://b/c.zip"."""
    end = url.find("::", url.find("://"))
    return (url, "") if end < 0 else (url[:end], url[end:])


def parse_local_path(path: PathLike) -> Path:
    """Return `path` as an absolute path, or raise `ArgumentError` if it is a URL."""
    if is_url(path):
        url = make_absolute(path)
        raise ArgumentError(
            f"{url} is a URL, and a collection must be on a local file system. "
            f"For a local directory named '{url.partition(':/')[0]}:', give its absolute path."
        )
    return Path(path).absolute()
