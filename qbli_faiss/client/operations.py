"""The methods of both clients, other than adding. `Collection` documents their arguments and errors."""

import io
import json
from collections.abc import Iterable, Sequence
from itertools import batched
from typing import Any, Unpack

from numpy.typing import ArrayLike
from PIL import Image

from qbli_faiss.client.effects import Emit, Operation, ReadLine, Request, StreamOperation, map_operations
from qbli_faiss.client.wire_format import (
    UPLOAD_NAME,
    encode_json,
    encode_upload,
    make_entry_path,
    make_json_body,
    parse_comparison,
    parse_duplicate_entry,
    parse_entry,
    parse_info,
    parse_item_error,
    parse_search_result,
    quote_text,
)
from qbli_faiss.concurrency import ProgressCallback, resolve_worker_count
from qbli_faiss.errors import ImageError, QbliError, ServiceError
from qbli_faiss.imaging import ImageLike, copy_image_input, get_display_name
from qbli_faiss.models.duplicates import DuplicateEntry, parse_included_verdicts
from qbli_faiss.models.entry import Entry, Id, Metadata, validate_id, validate_ids, validate_metadata
from qbli_faiss.models.reports import CollectionInfo
from qbli_faiss.models.results import ImageComparison, SearchResult
from qbli_faiss.models.search_options import (
    DEFAULT_K,
    RankingArguments,
    SearchArguments,
    SearchOptions,
    Where,
    validate_query_batch,
)

DEFAULT_SEARCH_CONCURRENCY = 4
FIRST_LIST_PAGE_SIZE, LIST_PAGE_SIZE = 100, 1000
REMOVAL_BATCH_SIZE = 900  # of the longest ids, to fit the body limit


def search(
    image: ImageLike, k: int = DEFAULT_K, **options: Unpack[SearchArguments]
) -> Operation[SearchResult]:
    """Return the best `k` hits for each picture in the query."""
    outcome = yield from _search_image(image, get_display_name(image), _validate_options(k, options))
    if isinstance(outcome, QbliError):
        raise outcome
    return outcome


def search_many(
    images: Iterable[ImageLike],
    k: int = DEFAULT_K,
    *,
    workers: int | None = None,
    **options: Unpack[SearchArguments],
) -> StreamOperation[SearchResult | QbliError]:
    """Yield in order each query's result or its read error. `workers` requests run at once."""
    validate_query_batch(images)
    fields = _validate_options(k, options)

    def start_search(image: ImageLike) -> Operation[list[SearchResult | QbliError]]:
        name = get_display_name(image)
        try:
            content: ImageLike | QbliError = copy_image_input(image, name)  # The caller may close it next.
        except QbliError as error:
            content = error

        def run_search() -> Operation[list[SearchResult | QbliError]]:
            return [
                content
                if isinstance(content, QbliError)
                else (yield from _search_image(content, name, fields))
            ]

        return run_search()

    concurrency = resolve_worker_count(DEFAULT_SEARCH_CONCURRENCY if workers is None else workers)
    yield from map_operations(map(start_search, images), concurrency, lambda outcomes: [Emit(outcomes)])


def search_signature(
    vector: ArrayLike, percent: float, k: int = DEFAULT_K, **options: Unpack[RankingArguments]
) -> Operation[SearchResult]:
    """Return the `k` entries whose signatures are nearest to `vector`."""
    fields = _validate_options(k, options)
    return parse_search_result(
        (yield from _post_json("search/signature", vector=vector, percent=percent, **fields))
    )


def search_like(
    id: Id, k: int = DEFAULT_K, *, method: str | None = None, **options: Unpack[RankingArguments]
) -> Operation[SearchResult]:
    """Return the `k` other entries that are nearest to the entry `id`."""
    fields = _validate_options(k, options)
    return parse_search_result(
        (yield from _post_json("search/like", id=validate_id(id), method=method, **fields))
    )


def compare(a: ImageLike, b: ImageLike) -> Operation[ImageComparison]:
    """Compare the suspected copy `b` with the reference `a`, as `compare_images` does."""
    images = {"a": a, "b": b}
    names = {key: f"image {key} ({get_display_name(image)})" for key, image in images.items()}
    files = {key: (UPLOAD_NAME, encode_upload(image, names[key])) for key, image in images.items()}
    try:
        return parse_comparison((yield Request("POST", "compare", {"files": files})).json())
    except ImageError as error:
        message = str(error)
        for key, name in names.items():
            message = message.replace(f"image {key} ({UPLOAD_NAME})", name, 1)
        raise ImageError(message) from None


def duplicates(
    *,
    where: Where | None = None,
    text: str | None = None,
    include: Iterable[str] = (),
    progress: ProgressCallback | None = None,
) -> StreamOperation[Sequence[DuplicateEntry]]:
    """Yield each group of copies, best copy first. Nothing is deleted."""
    body = make_json_body(where=where, text=text, include=parse_included_verdicts(include))
    lines = yield Request("POST", "duplicates", body, is_stream=True)
    while (line := (yield ReadLine(lines))) is not None:
        match json.loads(line):
            case {"members": members}:
                yield Emit([list(map(parse_duplicate_entry, members))])
            case {"completed": completed_count, "total": total_count} if progress:
                progress(completed_count, total_count)
            case {"finished": True}:
                return
    raise ServiceError("the scan for duplicates ended early; see the service's log")


def get(id: Id) -> Operation[Entry]:
    """Return the entry with this id, or raise `MissingEntryError`."""
    return parse_entry((yield Request("GET", make_entry_path("entries", id))).json())


def list_entries(
    *, where: Where | None = None, text: str | None = None, after: str | None = None
) -> StreamOperation[Entry]:
    """Yield the entries that match `where` and `text` in order of id, starting after the id `after`."""
    limit = FIRST_LIST_PAGE_SIZE  # Many callers stop early.
    while True:
        values = {"where": None if where is None else encode_json(where), "text": text, "after": after}
        query = "".join(f"&{name}={quote_text(value)}" for name, value in values.items() if value is not None)
        page = (yield Request("GET", f"entries?limit={limit}{query}")).json()
        yield Emit(list(map(parse_entry, page["entries"])))
        if (after := page["next"]) is None:
            return
        limit = LIST_PAGE_SIZE


def count_entries(*, where: Where | None = None, text: str | None = None) -> Operation[int]:
    """Return the number of entries that match `where` and `text`."""
    return int((yield from _post_json("entries/count", where=where, text=text))["count"])


def update(id: Id, metadata: Metadata, *, merge: bool = False) -> Operation[None]:
    """Replace the metadata of an entry and its later pages; with `merge`, only the given fields."""
    body = make_json_body(metadata=validate_metadata(metadata, validate_id(id)), merge=merge)
    yield Request("PATCH", make_entry_path("entries", id), body)


def remove(id: Id) -> Operation[None]:
    """Remove an entry and its later pages, or raise `MissingEntryError`."""
    yield Request("DELETE", make_entry_path("entries", id))


def remove_many(ids: Iterable[Id], *, missing_ok: bool = False) -> Operation[int]:
    """Remove entries, and return the count. Without `missing_ok`, they must fit one request."""
    id_list, removed_count = validate_ids(ids), 0
    for batch in batched(id_list, REMOVAL_BATCH_SIZE, strict=False) if missing_ok else [id_list]:
        removed_count += (yield from _post_json("entries/remove", ids=batch, missing_ok=missing_ok))[
            "removed"
        ]
    return removed_count


def remove_by_filter(*, where: Where | None = None, text: str | None = None) -> Operation[int]:
    """Remove the matching entries and their later pages, and return the count. The filter is required."""
    return int((yield from _post_json("entries/remove-by-filter", where=where, text=text))["removed"])


def preview(id: Id, longest: int = 512) -> Operation[Image.Image]:
    """Return an entry's image, or else its stored thumbnail, at most `longest` pixels a side."""
    response = yield Request("GET", f"{make_entry_path('previews', id)}?side={longest}")
    return Image.open(io.BytesIO(response.content))


def info() -> Operation[CollectionInfo]:
    """Return the entry count, the settings and the disk usage."""
    return parse_info((yield Request("GET", "info")).json())


def _post_json(path: str, **values: object) -> Operation[Any]:
    return (yield Request("POST", path, make_json_body(**values))).json()


def _validate_options(k: int, arguments: Any) -> dict[str, Any]:
    options = SearchOptions(k, **arguments)
    return {name: getattr(options, name) for name in ("k", *arguments)}


def _search_image(image: ImageLike, name: str, fields: dict[str, Any]) -> Operation[SearchResult | QbliError]:
    """Return an error that concerns only this image, and raise any other."""
    try:
        files = {"images": (UPLOAD_NAME, encode_upload(image, name))}
    except QbliError as error:
        return error
    body = {"files": files, "data": {"options": encode_json(fields)}}
    try:
        (result,) = (yield Request("POST", "search/batch", body, fields.get("timeout") or 0)).json()[
            "results"
        ]
    except ServiceError as error:
        if error.status != 413:
            raise
        return ImageError(f"{name}: {error}")
    return parse_item_error(result, UPLOAD_NAME, name) if "error" in result else parse_search_result(result)
