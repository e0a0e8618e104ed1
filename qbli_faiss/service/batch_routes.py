"""The routes that search for, add or remove many images. One item's failure does not affect the others."""

from collections.abc import Iterator
from typing import Annotated, Any

from fastapi import UploadFile
from starlette.responses import Response

from qbli_faiss.collection import Collection
from qbli_faiss.deadline import iter_until_deadline
from qbli_faiss.errors import ArgumentError, ImageError, QbliError
from qbli_faiss.models.entry import Item, validate_ids
from qbli_faiss.service import schemas
from qbli_faiss.service.auth import AccessLevel
from qbli_faiss.service.routes import search_upload
from qbli_faiss.service.routing import MULTIPART, RouteRegistry
from qbli_faiss.service.scheduling import JobScheduler
from qbli_faiss.service.schemas import create_json_response, parse_json_model


class _ImageRequiredError(QbliError):
    """An item has no image, and its id is new or its version differs."""


def add_batch_routes(
    routes: RouteRegistry,
    collection: Collection,
    read_scheduler: JobScheduler,
    write_scheduler: JobScheduler,
    default_timeout: float | None,
) -> None:
    """Add the routes. `default_timeout` applies to each query, in seconds."""

    @routes.register_route(
        "POST", "/search/batch", AccessLevel.READ, is_upload=True, response_model=schemas.BatchSearchResponse
    )
    async def search_batch(form: Annotated[schemas.BatchSearchForm, MULTIPART]) -> Response:
        """Search for several images. The results are in the order of the files."""

        def search_file(upload: UploadFile, options: dict[str, Any]) -> dict[str, Any]:
            try:
                return search_upload(
                    collection, _read_upload(upload), upload.filename, options, default_timeout
                ).to_json()
            except ImageError as error:
                return _serialize_error(error)

        def build_response() -> Response:
            options = dict(parse_json_model("options", form.options or "{}", schemas.SearchFields))
            uploads = iter_until_deadline(form.images)
            results = [{"query": upload.filename} | search_file(upload, options) for upload in uploads]
            return create_json_response({"results": results})

        return await read_scheduler.run_job(build_response)

    @routes.register_route(
        "POST", "/entries", AccessLevel.WRITE, is_upload=True, response_model=schemas.BatchResponse
    )
    async def add_entries(form: Annotated[schemas.BatchAddForm, MULTIPART]) -> Response:
        """Add or update several entries. The results are in the order of the items."""
        results = await write_scheduler.run_job(lambda: _add_items(collection, form))
        return create_json_response({"results": results})

    @routes.register_route(
        "POST", "/entries/remove", AccessLevel.WRITE, response_model=schemas.RemovalResponse
    )
    async def remove_entries(query: schemas.RemovalQuery) -> Response:
        """Remove entries and their later pages, in one commit."""

        def build_response() -> Response:
            ids = validate_ids(query.ids)
            results = [{"id": id, "status": "removed" if id in collection else "missing"} for id in ids]
            removed_count = collection.remove_many(ids, missing_ok=query.missing_ok)
            return create_json_response({"removed": removed_count, "results": results})

        return await write_scheduler.run_job(build_response)

    @routes.register_route(
        "POST", "/entries/remove-by-filter", AccessLevel.WRITE, response_model=schemas.RemovalResponse
    )
    async def remove_by_filter(query: schemas.FilterQuery) -> Response:
        """Remove the matching entries and their later pages. An empty filter is an error."""
        count = await write_scheduler.run_job(lambda: collection.remove_by_filter(**dict(query)))
        return create_json_response({"removed": count})


def _add_items(collection: Collection, form: schemas.BatchAddForm) -> list[dict[str, Any]]:
    items = _parse_items(form)
    results: dict[str, dict[str, Any]] = {}
    first_items = {item.id: item for item in reversed(items)}

    def record_outcome(id: str, outcome: str) -> None:
        results[id] = {"status": outcome}

    def iter_items() -> Iterator[Item]:
        for item in iter_until_deadline(item for item in items if first_items[item.id] is item):
            image = _require_image if item.image is None else _read_upload(form.images[item.image])
            yield Item(item.id, image, item.metadata, item.version)

    report = collection.add_many(iter_items(), replace=form.replace, on_outcome=record_outcome)
    for failure in report.failures:
        is_image_required = isinstance(failure.error, _ImageRequiredError)
        results[failure.name] = (
            {"status": "image_required"} if is_image_required else _serialize_failure(failure.error)
        )
    return [
        {"id": item.id}
        | (
            results[item.id]
            if first_items[item.id] is item
            else _serialize_failure(ArgumentError(f"duplicate id {item.id!r}"))
        )
        for item in items
    ]


def _parse_items(form: schemas.BatchAddForm) -> list[schemas.BatchItem]:
    if not form.items:
        if not form.images:
            raise ArgumentError("send images, items or both, as multipart/form-data")
        return [
            schemas.BatchItem(id=file.filename or "", image=n, version=None)
            for n, file in enumerate(form.images)
        ]
    items = parse_json_model("items", form.items.file.read(), schemas.BatchItems).root
    for item in items:
        if item.image is not None and item.image >= len(form.images):
            raise ArgumentError(
                f"{item.id!r:.80}: image is {item.image}, but there are {len(form.images)} files"
            )
    return items


def _read_upload(upload: UploadFile) -> bytes:
    upload.file.seek(0)
    return upload.file.read()


def _require_image() -> bytes:
    raise _ImageRequiredError


def _serialize_error(error: QbliError) -> dict[str, Any]:
    return {"error": str(error), "type": type(error).__name__}


def _serialize_failure(error: QbliError) -> dict[str, Any]:
    return {"status": "failed"} | _serialize_error(error)
