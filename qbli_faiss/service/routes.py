"""The routes: each calls one function of the library, on a worker thread."""

from dataclasses import asdict
from functools import lru_cache
from itertools import islice
from typing import Annotated, Any

from fastapi import Query
from starlette.exceptions import HTTPException
from starlette.responses import Response

from qbli_faiss.collection import Collection
from qbli_faiss.deadline import iter_until_deadline
from qbli_faiss.errors import ERROR_TYPE_HEADER, ArgumentError, ImageError
from qbli_faiss.imaging import get_display_name
from qbli_faiss.imaging.decoder import decode_preview
from qbli_faiss.ingest.originals import OriginalLoader
from qbli_faiss.models.results import SearchResult
from qbli_faiss.models.search_options import MAX_PREVIEW_SIZE
from qbli_faiss.reporting.rendering import encode_data_url, encode_jpeg
from qbli_faiss.search.pairwise import compare_loaded_images, load_compared_image
from qbli_faiss.service import schemas
from qbli_faiss.service.auth import AccessLevel
from qbli_faiss.service.entry_ids import Cursor, PathId
from qbli_faiss.service.routing import MULTIPART, RouteRegistry
from qbli_faiss.service.scheduling import JobScheduler
from qbli_faiss.service.schemas import create_json_response, parse_json_field

DEFAULT_PREVIEW_SIZE = 512  # Pixels on the longest side. Larger previews are not cached.
RENDERED_PAGE_SIZE = 900  # Pixels on the longest side.
MAX_CACHED_PREVIEWS = 256
MAX_RENDERED_PAGES = 20


def add_search_routes(
    routes: RouteRegistry,
    collection: Collection,
    read_scheduler: JobScheduler,
    default_timeout: float | None,
) -> None:
    """Add the routes under /search, which run on `read_scheduler`. `default_timeout` is in seconds."""

    @routes.register_route(
        "POST", "/search", AccessLevel.READ, is_upload=True, response_model=schemas.SearchResponse
    )
    async def search(form: Annotated[schemas.SearchForm, MULTIPART]) -> Response:
        """Find the original of a copy."""

        def build_response() -> Response:
            options: dict[str, Any] = dict(form) | {"where": parse_json_field("where", form.where)}
            del options["image"], options["pages"]
            image_bytes = form.image.file.read()
            result = search_upload(collection, image_bytes, form.image.filename, options, default_timeout)
            pages = {"pages": _render_query_pages(image_bytes, result)} if form.pages else {}
            return create_json_response({"query": form.image.filename} | result.to_json() | pages)

        return await read_scheduler.run_job(build_response)

    @routes.register_route(
        "POST", "/search/signature", AccessLevel.READ, response_model=schemas.SearchResponse
    )
    async def search_signature(query: schemas.SignatureQuery) -> Response:
        """Rank by a precomputed signature."""
        return create_json_response(
            await read_scheduler.run_job(lambda: collection.search_signature(**dict(query)).to_json())
        )

    @routes.register_route("POST", "/search/like", AccessLevel.READ, response_model=schemas.SearchResponse)
    async def search_like(query: schemas.LikeQuery) -> Response:
        """Find the entries nearest to a stored one."""
        return create_json_response(
            await read_scheduler.run_job(lambda: collection.search_like(**dict(query)).to_json())
        )


def add_compare_route(routes: RouteRegistry, read_scheduler: JobScheduler) -> None:
    """Add /compare, which runs on `read_scheduler`."""

    @routes.register_route(
        "POST", "/compare", AccessLevel.READ, is_upload=True, response_model=schemas.CompareResponse
    )
    async def compare(form: Annotated[schemas.CompareForm, MULTIPART]) -> Response:
        """Compare two images. The collection is not read."""

        def build_response() -> Response:
            a = load_compared_image(form.a.file, "a", form.a.filename)
            b = load_compared_image(form.b.file, "b", form.b.filename)
            return create_json_response(compare_loaded_images(a, b).to_json())

        return await read_scheduler.run_job(build_response)


def add_entry_routes(
    routes: RouteRegistry,
    collection: Collection,
    read_scheduler: JobScheduler,
    write_scheduler: JobScheduler,
    load: OriginalLoader | None,
    max_preview_side: int,
) -> None:
    """Add the routes under /entries and /previews, and /info.

    Writes use a separate scheduler: a rebuild can block them, and must not block searches.
    """

    @lru_cache(MAX_CACHED_PREVIEWS)
    def render_preview(id: str, content_digest: str | None, side: int) -> bytes:
        return encode_jpeg(collection.preview(id, side, load=load))

    @routes.register_route("GET", "/entries", AccessLevel.READ, response_model=schemas.EntryListResponse)
    async def list_entries(
        after: Cursor,
        limit: Annotated[int, Query(ge=1, le=schemas.MAX_LIST_LIMIT)] = 100,
        where: Annotated[str | None, Query(description="A filter in JSON")] = None,
        text: str | None = None,
    ) -> Response:
        """List the entries in order of id."""

        def build_response() -> Response:
            entries = list(
                islice(
                    collection.list(where=parse_json_field("where", where), text=text, after=after), limit + 1
                )
            )
            next_cursor = entries[limit - 1].id if len(entries) > limit else None
            return create_json_response(
                {"entries": [entry.to_json() for entry in entries[:limit]], "next": next_cursor}
            )

        return await read_scheduler.run_job(build_response)

    @routes.register_route(
        "GET", "/entries/{id:qbli_id}", AccessLevel.READ, response_model=schemas.EntryResponse
    )
    async def get_entry(id: PathId) -> Response:
        return create_json_response(await read_scheduler.run_job(lambda: collection.get(id).to_json()))

    @routes.register_route(
        "PUT",
        "/entries/{id:qbli_id}",
        AccessLevel.WRITE,
        is_upload=True,
        response_model=schemas.EntryResponse,
    )
    async def put_entry(id: PathId, form: Annotated[schemas.EntryForm, MULTIPART]) -> Response:
        """Add or replace an entry."""

        def write_entry() -> Response:
            metadata = parse_json_field("metadata", form.metadata)
            if form.image:
                image_bytes = form.image.file.read()
                collection.add(image_bytes, id, metadata, version=form.version, replace=True)
            elif metadata is None:
                raise ArgumentError("send an image, metadata or both, as multipart/form-data")
            else:
                collection.update(id, metadata)
            return create_json_response(collection.get(id).to_json())

        return await write_scheduler.run_job(write_entry)

    @routes.register_route(
        "PATCH", "/entries/{id:qbli_id}", AccessLevel.WRITE, response_model=schemas.EntryResponse
    )
    async def patch_entry(id: PathId, patch: schemas.MetadataPatch) -> Response:
        """Set the given metadata fields, and keep the others unless `merge` is false."""

        def update_entry() -> Response:
            collection.update(id, patch.metadata, merge=patch.merge)
            return create_json_response(collection.get(id).to_json())

        return await write_scheduler.run_job(update_entry)

    @routes.register_route("POST", "/entries/count", AccessLevel.READ, response_model=schemas.CountResponse)
    async def count_entries(query: schemas.FilterQuery) -> Response:
        """Count the entries that match a filter."""
        count = await read_scheduler.run_job(lambda: collection.count_entries(**dict(query)))
        return create_json_response({"count": count})

    @routes.register_route("DELETE", "/entries/{id:qbli_id}", AccessLevel.WRITE, status_code=204)
    async def delete_entry(id: PathId) -> Response:
        await write_scheduler.run_job(lambda: collection.remove(id))
        return Response(status_code=204)

    @routes.register_route(
        "GET",
        "/previews/{id:qbli_id}",
        AccessLevel.READ,
        name="preview",
        response_class=Response,
        responses={200: {"content": {"image/jpeg": {}}}},
    )
    async def get_preview(
        id: PathId, side: Annotated[int, Query(ge=16, le=MAX_PREVIEW_SIZE)] = DEFAULT_PREVIEW_SIZE
    ) -> Response:
        """An entry's image, downscaled and re-encoded."""
        render = render_preview if side <= DEFAULT_PREVIEW_SIZE else render_preview.__wrapped__
        try:
            image_bytes = await read_scheduler.run_job(
                lambda: render(id, collection.get(id).fingerprint.digest, min(side, max_preview_side))
            )
        except ImageError as error:
            raise HTTPException(404, str(error), {ERROR_TYPE_HEADER: ImageError.__name__}) from None
        return Response(image_bytes, media_type="image/jpeg")

    @routes.register_route("GET", "/info", AccessLevel.READ, name="info", response_model=schemas.InfoResponse)
    async def get_info() -> Response:
        return create_json_response(await read_scheduler.run_job(lambda: collection.info().to_json()))


def search_upload(
    collection: Collection,
    content: bytes,
    filename: str | None,
    options: dict[str, Any],
    default_timeout: float | None,
) -> SearchResult:
    """Search for an uploaded file. An `ImageError` names `filename`."""
    if options["timeout"] is None:
        options = options | {"timeout": default_timeout}
    try:
        return collection.search(content, **options)
    except ImageError as error:
        raise ImageError(str(error).replace(get_display_name(content), filename or "the image", 1)) from None


def _render_query_pages(image_bytes: bytes, result: SearchResult) -> list[dict[str, Any]]:
    """Render the query's pages as JPEG, because browsers display neither TIFF nor PDF as images."""
    sorted_pictures = sorted(result.pictures, key=lambda picture: not picture.found)
    page_numbers = set(islice(dict.fromkeys(picture.page for picture in sorted_pictures), MAX_RENDERED_PAGES))
    all_pages = iter_until_deadline(decode_preview(image_bytes, RENDERED_PAGE_SIZE // 2))
    pages = (page for page in islice(all_pages, max(page_numbers, default=0)) if page.page in page_numbers)
    return [
        asdict(schemas.RenderedPage(page.page, *page.size, encode_data_url(page.scaled(RENDERED_PAGE_SIZE))))
        for page in pages
    ]
