"""Conversion of the library's arguments to requests, and of responses to its results and errors."""

import io
import json
import os
from collections.abc import Mapping
from dataclasses import fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any
from urllib.parse import quote

from numpy import ndarray
from PIL import Image

from qbli_faiss import errors
from qbli_faiss.errors import ArgumentError, ImageError, QbliError
from qbli_faiss.imaging import ImageLike
from qbli_faiss.imaging.bit_depth import convert_array_to_image
from qbli_faiss.ingest.worker import fetch_image
from qbli_faiss.models.duplicates import DuplicateEntry
from qbli_faiss.models.entry import Entry, Fetch, Fingerprint, Id, validate_id
from qbli_faiss.models.reports import CollectionInfo
from qbli_faiss.models.results import Difference, Hit, ImageComparison, SearchResult, SeenPicture, Verdict
from qbli_faiss.models.settings import Settings

UPLOAD_NAME = "<upload>"  # Stands for a file's name in the service's messages. The real one stays private.

type JsonObject = Mapping[str, Any]


def encode_json(value: object) -> str:
    """Serialize with ASCII escapes, because an id can be invalid Unicode. Raises `ArgumentError`."""

    def convert_value(value: object) -> object:
        if isinstance(value, Real):
            return int(value) if isinstance(value, Integral) else float(value)
        if isinstance(value, set | frozenset | ndarray | Mapping):
            return dict(value) if isinstance(value, Mapping) else list(value)
        raise TypeError(f"{value!r:.60} is not a JSON value")

    try:
        return json.dumps(value, default=convert_value)
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(str(error)) from None


def make_json_body(**values: object) -> dict[str, Any]:
    """Return the `Request.options` of a JSON object."""
    return {"content": encode_json(values), "headers": {"Content-Type": "application/json"}}


def quote_text(text: str) -> str:
    """Percent-encode a path segment or a query value. A segment of only dots would be resolved."""
    return quote(text, safe="", errors="surrogateescape").replace(".", "%2E")


def make_entry_path(prefix: str, id: Id) -> str:
    """Return the path of a route that has an id."""
    return f"{prefix}/{quote_text(validate_id(id))}"


def encode_upload(image: ImageLike | Fetch, name: str) -> bytes:
    """Return the bytes of a file, or a lossless encoding of pixels. Raises a `QbliError` with `name`."""
    content = fetch_image(image, name)
    try:
        if isinstance(content, ndarray):
            content = convert_array_to_image(content)
        if isinstance(content, Image.Image):
            content.save(buffer := io.BytesIO(), "PNG", compress_level=1)
            return buffer.getvalue()
        if isinstance(content, str | os.PathLike):
            return Path(content).read_bytes()
    except (ImageError, OSError) as error:
        raise ImageError(f"{name}: {error}") from error
    assert isinstance(content, bytes)
    return content


def parse_error(type_name: str | None, message: str) -> QbliError | None:
    """Return the error of a public type that the service has named, or None for any other name."""
    error_type = getattr(errors, type_name or "", None)
    return error_type(message) if isinstance(error_type, type) and issubclass(error_type, QbliError) else None


def parse_item_error(result: JsonObject, placeholder: str, name: str) -> QbliError:
    """Return the error of one item of a batch, with `name` instead of `placeholder`."""
    message = result["error"].replace(placeholder, name, 1)
    return parse_error(result["type"], message) or QbliError(message)


def parse_search_result(result: JsonObject) -> SearchResult:
    """Invert `SearchResult.to_json`."""
    return SearchResult(
        tuple(_parse_fields(Hit, hit) for hit in result["hits"]),
        tuple(_parse_fields(SeenPicture, picture) for picture in result["pictures"]),
        tuple(result.get("missing_shards", ())),
        result["truncated"],
    )


def parse_comparison(result: JsonObject) -> ImageComparison:
    """Invert `ImageComparison.to_json`."""
    return _parse_fields(ImageComparison, result)


def parse_entry(entry: JsonObject) -> Entry:
    """Invert `Entry.to_json`."""
    return _parse_fields(Entry, entry, fingerprint=Fingerprint(entry["version"]))


def parse_duplicate_entry(entry: JsonObject) -> DuplicateEntry:
    """Invert `DuplicateEntry.to_json`."""
    return _parse_fields(DuplicateEntry, entry, fingerprint=Fingerprint(entry["version"], entry["file_size"]))


def parse_info(info: JsonObject) -> CollectionInfo:
    """Invert `CollectionInfo.to_json`."""
    return _parse_fields(CollectionInfo, info, settings=_parse_fields(Settings, info))


def _parse_fields[T](result_type: type[T], values: JsonObject, **other_values: object) -> T:
    """Ignore unknown keys, which a newer service may send."""
    names = [field.name for field in fields(result_type) if field.name in values]  # type: ignore[arg-type]
    return result_type(**{name: _parse_value(name, values[name]) for name in names} | other_values)


def _parse_value(name: str, value: Any) -> Any:
    if name == "verdict":
        return value and Verdict(value)
    if name == "differences":
        return tuple(_parse_fields(Difference, difference) for difference in value)
    return tuple(_parse_value("", item) for item in value) if isinstance(value, list) else value
