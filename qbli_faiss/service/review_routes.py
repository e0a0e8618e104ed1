"""The routes that only the review page needs: field names, renditions of a query, and reports."""

import base64
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Literal

from fastapi import UploadFile
from PIL import Image
from pydantic import Field, FiniteFloat, RootModel
from starlette.responses import Response

from qbli_faiss.collection import Collection
from qbli_faiss.deadline import iter_until_deadline
from qbli_faiss.errors import ArgumentError, ImageError
from qbli_faiss.imaging import MAX_PAGES, Picture
from qbli_faiss.imaging.decoder import decode_preview
from qbli_faiss.models.results import Hit, ImageComparison, SearchResult, SeenPicture, Verdict
from qbli_faiss.models.search_options import MAX_PREVIEW_SIZE
from qbli_faiss.reporting.duplicates_report import write_duplicates_csv
from qbli_faiss.reporting.rendering import encode_jpeg
from qbli_faiss.reporting.search_report import open_search_report
from qbli_faiss.reporting.spooling import open_report_file
from qbli_faiss.service import schemas
from qbli_faiss.service.auth import AccessLevel
from qbli_faiss.service.routing import MULTIPART, RouteRegistry
from qbli_faiss.service.scheduling import JobScheduler
from qbli_faiss.service.schemas import RequestModel, create_json_response, parse_json_model
lazy from qbli_faiss.reporting.aligned_pair import warp_copy

REPORT_MEDIA_TYPES = {"csv": "text/csv", "html": "text/html"}

type _Coordinate = Annotated[FiniteFloat, Field(ge=-1e7, le=1e7)]
type _Point = tuple[_Coordinate, _Coordinate]
type _Side = Annotated[int, Field(ge=1, le=MAX_PREVIEW_SIZE)]


class Alignment(RequestModel):
    """The geometry of a hit or comparison, and the size at which its original is shown."""

    corners: tuple[_Point, _Point, _Point, _Point]
    region: tuple[_Coordinate, _Coordinate, _Coordinate, _Coordinate]
    negative: bool = False
    size: tuple[_Side, _Side]


class RenderForm(RequestModel):
    """One page of a file."""

    image: UploadFile
    page: int = Field(1, ge=1)
    alignment: str | None = Field(None, description="JSON with corners, region, negative and size")


class ReportedQuery(RequestModel):
    """A response of /search, or the name of a query and its error."""

    query: str
    error: str | None = None
    hits: tuple[Hit, ...] = ()
    pictures: tuple[SeenPicture, ...] = ()
    truncated: bool = False
    pages: tuple[schemas.RenderedPage, ...] = ()


class SearchReportContent(schemas.FilterQuery):
    """The queries of a report, and the filter that they were searched with."""

    queries: list[ReportedQuery]


class SearchReportForm(RequestModel):
    """A report of results that the caller already has."""

    content: UploadFile = Field(description="JSON with queries, where and text")
    format: Literal["csv", "html"]


class DecidedMember(RequestModel):
    """The columns of a duplicates report, and a person's decision."""

    id: str
    verdict: Verdict
    width: int | None
    height: int | None
    file_size: int | None
    source: str | None
    page: int
    decision: Literal["keep", "remove", "undecided"]


class DecidedGroups(RootModel[list[list[DecidedMember]]]):
    """Duplicate groups, each with its best copy first."""


class DecisionsForm(RequestModel):
    """The decisions to export."""

    content: UploadFile = Field(description="A JSON list of groups, whose members have a `decision`")


def add_review_routes(
    routes: RouteRegistry, collection: Collection, read_scheduler: JobScheduler, max_preview_side: int
) -> None:
    """Add the routes, which run on `read_scheduler` and change nothing."""

    def register_upload_route(path: str, *media_types: str) -> Callable[[Callable[..., object]], object]:
        return routes.register_route(
            "POST",
            path,
            AccessLevel.READ,
            is_upload=True,
            response_class=Response,
            responses={200: {"content": {media_type: {} for media_type in media_types}}},
        )

    @routes.register_route("GET", "/fields", AccessLevel.READ, response_model=dict[str, list[str]])
    async def list_fields() -> Response:
        """The metadata fields that a filter may name."""
        return create_json_response({"fields": await read_scheduler.run_job(collection.list_fields)})

    @register_upload_route("/render", "image/jpeg")
    async def render_page(form: Annotated[RenderForm, MULTIPART]) -> Response:
        """A page of a file as JPEG. With `alignment`, it is warped onto its original."""
        return await read_scheduler.run_job(lambda: _render_page(form))

    @register_upload_route("/reports/search", *REPORT_MEDIA_TYPES.values())
    async def report_search(form: Annotated[SearchReportForm, MULTIPART]) -> Response:
        """The report of `qbli search --report`."""

        def write_report(path: Path) -> None:
            content = parse_json_model("content", form.content.file.read(), SearchReportContent)
            with open_search_report(
                path, collection, where=content.where, text=content.text, max_preview_side=max_preview_side
            ) as report:
                for query in iter_until_deadline(content.queries):
                    if any(hit.picture not in range(len(query.pictures)) for hit in query.hits):
                        raise ArgumentError(f"{query.query}: a hit refers to a picture that is not listed")
                    result = SearchResult(query.hits, query.pictures, (), query.truncated)
                    report.add(
                        query.query,
                        ImageError(query.error) if query.error else result,
                        _decode_pages(query.pages),
                    )

        return await read_scheduler.run_job(lambda: _create_download("results", form.format, write_report))

    @register_upload_route("/reports/duplicates", REPORT_MEDIA_TYPES["csv"])
    async def report_decisions(form: Annotated[DecisionsForm, MULTIPART]) -> Response:
        """The CSV report of `qbli duplicates`, with a column of decisions. Nothing is deleted."""

        def write_report(path: Path) -> None:
            groups = parse_json_model("content", form.content.file.read(), DecidedGroups).root
            with open_report_file(path) as file:
                write_duplicates_csv(file, (list(map(dict, group)) for group in groups), ["decision"])

        return await read_scheduler.run_job(lambda: _create_download("decisions", "csv", write_report))


def _render_page(form: RenderForm) -> Response:
    pages = decode_preview(form.image.file.read(), MAX_PREVIEW_SIZE, form.image.filename)
    if not (page := next(islice(iter_until_deadline(pages), min(form.page, MAX_PAGES + 1) - 1, None), None)):
        raise ArgumentError(f"{form.image.filename} has no page {form.page}")
    image = _align_page(page, form.alignment) if form.alignment else page.scaled(MAX_PREVIEW_SIZE)
    return Response(encode_jpeg(image), 200, {"Qbli-Page-Size": "{}x{}".format(*page.size)}, "image/jpeg")


def _align_page(page: Picture, alignment_json: str) -> Image.Image:
    alignment = parse_json_model("alignment", alignment_json, Alignment)
    left, top, right, bottom = alignment.region
    if min(right - left, bottom - top) < 1e-6:
        raise ArgumentError(f"region must have an area, not {alignment.region}")
    match = ImageComparison(
        Verdict.SAME, 1, alignment.corners, (), alignment.region, None, alignment.negative
    )
    return warp_copy(page, match, alignment.size)


def _decode_pages(pages: Sequence[schemas.RenderedPage]) -> Iterator[Picture]:
    for page in pages:
        try:
            content = base64.b64decode(page.image.partition(",")[2])
        except ValueError as error:
            raise ImageError(f"page {page.page}: {error}") from None
        if min(page.width, page.height) > 0:
            yield replace(next(decode_preview(content, 512)), size=(page.width, page.height), page=page.page)


def _create_download(stem: str, suffix: str, write_file: Callable[[Path], None]) -> Response:
    with TemporaryDirectory() as directory:
        write_file(path := Path(directory, f"{stem}.{suffix}"))
        headers = {"Content-Disposition": f'attachment; filename="{path.name}"'}
        return Response(path.read_bytes(), headers=headers, media_type=REPORT_MEDIA_TYPES[suffix])
