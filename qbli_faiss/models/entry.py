"""Entries, ingest items, and the validation of ids and metadata."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import date, time
from decimal import Decimal
from numbers import Integral, Number
from typing import TYPE_CHECKING, Any, NamedTuple
from uuid import UUID

from qbli_faiss.errors import ArgumentError

if TYPE_CHECKING:
    from qbli_faiss.imaging import ImageLike

MAX_ID_LENGTH = 4096  # PATH_MAX on Linux.
MAX_METADATA_BYTES = 1 << 20
MAX_METADATA_DEPTH = 32

Id = str | int | UUID
Metadata = dict[str, Any]
type PathLike = str | os.PathLike[str]
type Fetch = Callable[[], ImageLike]


@dataclass(frozen=True, slots=True)
class Item:
    """An image with a caller-assigned id.

    `image` may be a function that fetches the image. It runs on a worker, and only if the id is new or
    `version` (an ETag, a revision or a timestamp) differs from the stored one.
    """

    id: Id | None
    image: ImageLike | Fetch
    metadata: Mapping[str, Any] | None = None
    version: object = None


class Fingerprint(NamedTuple):
    """The values that change detection compares, in order of cost."""

    version: str | None = None
    size: int | None = None
    mtime_ns: int | None = None
    digest: str | None = None


@dataclass(frozen=True, slots=True)
class Entry:
    """One page of one original. `width` and `height` are None for an entry from `add_signatures`."""

    id: str
    metadata: Metadata
    source: str | None = None
    width: int | None = None
    height: int | None = None
    page: int = 1
    pages: int = 1
    fingerprint: Fingerprint = field(default=Fingerprint(), repr=False)

    @property
    def version(self) -> str | None:
        """The caller-assigned version, as a string."""
        return self.fingerprint.version

    @property
    def original_id(self) -> str:
        """The id of the original's first page."""
        return self.id.removesuffix(make_page_id("", self.page))

    def to_json(self) -> dict[str, Any]:
        """Return the JSON object that the CLI and the service output."""
        return {
            "id": self.id,
            "metadata": self.metadata,
            "source": self.source,
            "width": self.width,
            "height": self.height,
            "page": self.page,
            "pages": self.pages,
            "version": self.version,
        }


def make_page_id(id: str, page: int) -> str:
    """Return the entry id of page number `page` (from 1) of the original `id`."""
    return id if page == 1 else f"{id}#page={page}"


def get_metadata_field(metadata: Metadata, name: str) -> Any:
    """Return the value of the field `name`, or None. Dots in `name` select nested objects."""
    for key, value in metadata.items():
        if key == name:
            return value
        if isinstance(value, dict) and name.startswith(key + "."):
            return get_metadata_field(value, name[len(key) + 1 :])
    return None


def validate_id(id: object) -> str:
    """Return `id` as a string. Integers and UUIDs are converted.

    Raises:
        ArgumentError: `id` is empty, longer than `MAX_ID_LENGTH`, or of another type.
    """
    if isinstance(id, Integral | UUID) and not isinstance(id, bool):
        id = str(id)
    if not isinstance(id, str) or not id:
        raise ArgumentError(f"an id must be a non-empty string, an integer or a UUID, not {id!r:.80}")
    if len(id) > MAX_ID_LENGTH:
        raise ArgumentError(f"{id:.40}...: an id may have at most {MAX_ID_LENGTH:,} characters")
    return str(id)


def validate_ids(ids: Iterable[Id]) -> list[str]:
    """Apply `validate_id` to each of `ids`, which must not be one string."""
    if isinstance(ids, str):
        raise ArgumentError(f"ids must be an iterable of ids, not the string {ids!r:.80}")
    return list(map(validate_id, ids))


def is_image_content(value: object) -> bool:
    """Return whether `value` is one image in memory, whose bytes, lines or rows are not a batch of images."""
    if getattr(getattr(value, "dtype", None), "kind", "O") in "buif":
        shape = getattr(value, "shape", ())
        return len(shape) == 2 or shape[2:] in ((1,), (3,), (4,))
    return isinstance(value, bytes | bytearray | memoryview) or any(
        hasattr(type(value), name) for name in ("readline", "getbands")
    )


def validate_metadata(metadata: object, name: str) -> Metadata:
    """Return a copy of `metadata` that has only JSON values.

    Dates become ISO 8601 text, and NumPy scalars and decimals become numbers. NaN, NaT and NA are omitted.

    Raises:
        ArgumentError: `metadata` is not a JSON object, or exceeds a limit. The message starts with `name`.
    """
    if not isinstance(metadata, Mapping):
        raise ArgumentError(f"{name}: metadata must be a JSON object, not {type(metadata).__name__}")
    try:
        json_text = json.dumps(
            _convert_value(metadata, MAX_METADATA_DEPTH), allow_nan=False, ensure_ascii=False
        )
    except RecursionError:
        raise ArgumentError(
            f"{name}: metadata is nested deeper than the limit of {MAX_METADATA_DEPTH}"
        ) from None
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{name}: metadata is not JSON: {error}") from None
    if len(json_text.encode(errors="surrogatepass")) > MAX_METADATA_BYTES:
        raise ArgumentError(f"{name}: metadata exceeds the limit of {MAX_METADATA_BYTES:,} bytes")
    metadata_copy: Metadata = json.loads(json_text)
    return metadata_copy


def is_missing_value(value: object) -> bool:
    """Return whether `value` is NaN, or NaT or NA of NumPy or pandas. None is JSON's null instead."""
    if isinstance(value, Number | date) or type(value).__name__ == "datetime64":
        return bool(value != value)
    return type(value).__name__ == "NAType"


def _convert_value(value: Any, max_depth: int) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping | list | tuple):
        if not max_depth:
            raise RecursionError
        if isinstance(value, Mapping):
            return {k: _convert_value(v, max_depth - 1) for k, v in value.items() if not is_missing_value(v)}
        return [_convert_value(item, max_depth - 1) for item in value if not is_missing_value(item)]
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, UUID) or type(value).__name__ == "datetime64":
        return str(value)
    if isinstance(value, Decimal):
        return int(value) if value.is_finite() and value == value.to_integral_value() else float(value)
    if type(value).__module__ != "numpy" or type(value).__name__ == "timedelta64":
        return value
    if value.ndim:
        return _convert_value(list(value), max_depth)
    # Through text, because float32(0.1) would become 0.10000000149.
    return float(str(value)) if value.dtype.kind == "f" else value.item()
