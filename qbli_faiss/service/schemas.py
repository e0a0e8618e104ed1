"""Request and response schemas. Results have the same JSON structure as the CLI's output."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from fastapi import UploadFile
from pydantic import BaseModel, ConfigDict, Field, RootModel, ValidationError, create_model
from starlette.responses import Response

from qbli_faiss.errors import ArgumentError
from qbli_faiss.features.registry import get_search_methods
from qbli_faiss.models.results import Hit, ImageComparison, SeenPicture
from qbli_faiss.models.search_options import (
    DEFAULT_K,
    OPTION_SPECS,
    RankingArguments,
    SearchArguments,
    Where,
    get_option_declarations,
)

MAX_K = 1000
MAX_LIST_LIMIT = 1000
MAX_BATCH_ITEMS = 999  # Starlette's form parser accepts 1,000 files.


class RequestModel(BaseModel):
    """Rejects unknown fields, so that a misspelled filter does not result in an unfiltered search."""

    model_config = ConfigDict(extra="forbid")


def _create_options_model(arguments_type: type) -> Any:
    """Create a base model with `k` and a field for each search option that `arguments_type` declares."""
    json_types = {Iterable[str]: list[str], Where | None: dict[str, Any] | None}
    fields: dict[str, Any] = {
        name: (
            json_types.get(value_type, value_type),
            Field(spec.default, max_length=spec.max_request_length),
        )
        for name, (value_type, spec) in get_option_declarations(arguments_type).items()
    }
    return create_model(
        arguments_type.__name__, __base__=RequestModel, k=(int, Field(DEFAULT_K, ge=1, le=MAX_K)), **fields
    )


if TYPE_CHECKING:  # A type checker cannot subclass a generated class.
    RankingFields = RequestModel
    SearchFields = RequestModel
else:
    RankingFields = _create_options_model(RankingArguments)
    SearchFields = _create_options_model(SearchArguments)


class SearchForm(SearchFields):
    """A search by image. `where` is a string, because a form field cannot contain an object."""

    image: UploadFile
    method: str = Field(
        OPTION_SPECS["method"].default, json_schema_extra={"enum": list(get_search_methods())}
    )
    where: str | None = Field(None, description='A filter in JSON, such as {"year": {"$lt": 1800}}')
    timeout: float | None = Field(None, description="In seconds; the service has a default")
    pages: bool = Field(False, description="Also return the query's pages as JPEG data URLs")


class CompareForm(RequestModel):
    """Two images to compare."""

    a: UploadFile = Field(description="The reference. `region` and `differences` are in 0..1 of it")
    b: UploadFile = Field(description="The suspected copy. `corners` are in its pixels")


class SignatureQuery(RankingFields):
    """A search by a precomputed signature."""

    vector: list[float] = Field(max_length=100)
    percent: float


class LikeQuery(RankingFields):
    """A search by the id of a stored entry."""

    id: str
    method: str | None = None


class EntryForm(RequestModel):
    """The image and the metadata of an entry."""

    image: UploadFile | None = Field(None, description="Omit it to change only the metadata")
    metadata: str | None = Field(None, description="A JSON object. Omit it to keep the stored metadata")
    version: str | None = Field(None, max_length=1000)


class MetadataPatch(RequestModel):
    """New values of metadata fields."""

    metadata: dict[str, Any]
    merge: bool = Field(True, description="Keep the fields that are not given")


class FilterQuery(RequestModel):
    """A filter on metadata."""

    where: dict[str, Any] | None = None
    text: str | None = Field(None, max_length=OPTION_SPECS["text"].max_request_length)


class DuplicatesQuery(FilterQuery):
    """The entries to compare, and the verdicts to list besides `same`."""

    include: list[Literal["edited", "variant", "possible"]] = []


class RemovalQuery(RequestModel):
    """The entries to remove."""

    ids: list[str]
    missing_ok: bool = Field(True, description="If false, an unknown id is a 404, and nothing is removed")


class BatchSearchForm(RequestModel):
    """Several searches by image."""

    images: list[UploadFile] = Field(max_length=MAX_BATCH_ITEMS)
    options: str | None = Field(None, description='The search options in JSON, such as {"k": 3}')


class BatchItem(RequestModel):
    """One entry to add or update."""

    id: str
    image: int | None = Field(None, ge=0, description="An index in `images`")
    metadata: dict[str, Any] | None = None
    version: str | None = Field(None, max_length=1000)


class BatchItems(RootModel[list[BatchItem]]):
    """The content of `BatchAddForm.items`."""

    root: list[BatchItem] = Field(max_length=MAX_BATCH_ITEMS)


class BatchAddForm(RequestModel):
    """Several entries."""

    images: list[UploadFile] = Field([], max_length=MAX_BATCH_ITEMS)
    items: UploadFile | None = Field(
        None, description="A JSON list of {id, image, metadata, version}. Without it, ids are the file names"
    )
    replace: bool = Field(False, description="Require the image of an item without a version")


@dataclass
class RenderedPage:
    """A query page: its number, its size in pixels, and a downscaled image as a data URL."""

    page: int
    width: int
    height: int
    image: str


class SearchResponse(BaseModel):
    """The hits, best first, and the pictures detected in the query."""

    query: str | None = None
    hits: list[Hit]
    pictures: list[SeenPicture]
    truncated: bool
    missing_shards: list[int] | None = None
    pages: list[RenderedPage] | None = None


class QueryFailure(BaseModel):
    """A query that cannot be read."""

    query: str | None
    error: str
    type: str


class BatchSearchResponse(BaseModel):
    """One result for each file."""

    results: list[SearchResponse | QueryFailure]


class ItemResult(BaseModel):
    """The outcome for one id. `error` and `type` are present if it failed."""

    id: str
    status: Literal["added", "updated", "unchanged", "image_required", "failed", "removed", "missing"]
    error: str | None = None
    type: str | None = None


class BatchResponse(BaseModel):
    """One result for each item."""

    results: list[ItemResult]


class RemovalResponse(BaseModel):
    """The number of entries removed, including later pages, and the result for each id that was given."""

    removed: int
    results: list[ItemResult] | None = None


class CountResponse(BaseModel):
    """The number of matching entries."""

    count: int


@dataclass(frozen=True)
class CompareResponse(ImageComparison):
    """How image `b` relates to image `a`. `match` is true for the verdicts `same` and `edited`."""

    match: bool = field(kw_only=True)


class EntryResponse(BaseModel):
    """One page of one original."""

    id: str
    metadata: dict[str, Any]
    source: str | None
    width: int | None
    height: int | None
    page: int
    pages: int
    version: str | None


class EntryListResponse(BaseModel):
    """One batch of entries, in order of id."""

    entries: list[EntryResponse]
    next: str | None = Field(description="Pass it as `after` for the next page; null on the last")


class InfoResponse(BaseModel):
    """The collection's size and settings."""

    count: int
    metric: str
    wavelet: str
    levels: int
    step: float
    methods: list[str]
    colours: int
    dropped_methods: list[str] = Field(description="Default methods that were explicitly disabled")
    missing_methods: list[str] = Field(description="Default methods that `qbli rebuild --refresh` adds")
    shards: int
    segments: int
    pending: int
    deleted: int
    outdated: int
    disk_bytes: int
    format_version: int


class HealthResponse(BaseModel):
    """The collection is readable."""

    status: Literal["ok"]


class ErrorResponse(BaseModel):
    """The cause of a failed request."""

    error: str
    id: str | None = Field(None, description="The id that no entry has")


def create_json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """Serialize `value` with ASCII escapes, because an id from a file name can be invalid Unicode."""
    return Response(json.dumps(value, separators=(",", ":")), status, headers, "application/json")


def create_error_response(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    """Create a response whose body is an `ErrorResponse`."""
    return create_json_response({"error": message}, status, headers)


def parse_json_field(name: str, text: str | bytes | None) -> Any:
    """Parse the request field `name`. Return None if it is empty, and raise `ArgumentError` if invalid."""
    try:
        return json.loads(text) if text else None
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{name} is not JSON: {error}") from None


def parse_json_model[Model: BaseModel](name: str, text: str | bytes, model: type[Model]) -> Model:
    """Parse the request field `name` as `model`, or raise `ArgumentError`."""
    try:
        return model.model_validate(parse_json_field(name, text))
    except ValidationError as error:
        raise ArgumentError(format_validation_errors(error.errors(), 0, name)) from None


def format_validation_errors(details: Sequence[Any], skipped_part_count: int, name: str) -> str:
    """Describe the first errors. Each location loses `skipped_part_count` parts, and is `name` if empty."""
    return "; ".join(
        f"{'.'.join(map(str, detail['loc'][skipped_part_count:])) or name:.80}: {detail['msg']}"
        for detail in details[:5]
    )
