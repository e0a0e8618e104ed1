"""The application factory, the monitoring and static routes, and the exception handler."""

from collections.abc import Iterable
from json import JSONDecodeError
from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.staticfiles import StaticFiles

from qbli_faiss.collection import Collection
from qbli_faiss.concurrency import resolve_worker_count
from qbli_faiss.errors import (
    ERROR_TYPE_HEADER,
    ArgumentError,
    CollectionError,
    DeadlineError,
    MissingEntryError,
    QbliError,
)
from qbli_faiss.ingest.originals import OriginalLoader
from qbli_faiss.models.search_options import DEFAULT_SERVICE_TIMEOUT_SECONDS, MAX_PREVIEW_SIZE
from qbli_faiss.service.auth import AccessLevel, Authorizer
from qbli_faiss.service.batch_routes import add_batch_routes
from qbli_faiss.service.duplicates_route import add_duplicates_route
from qbli_faiss.service.metrics import ServiceMetrics
from qbli_faiss.service.middleware import ServiceMiddleware, logger
from qbli_faiss.service.review_routes import add_review_routes
from qbli_faiss.service.routes import add_compare_route, add_entry_routes, add_search_routes
from qbli_faiss.service.routing import RouteRegistry
from qbli_faiss.service.scheduling import AdmissionController, JobScheduler
from qbli_faiss.service.schemas import (
    ErrorResponse,
    HealthResponse,
    create_error_response,
    create_json_response,
    format_validation_errors,
)

STATIC_DIRECTORY = Path(__file__).with_name("static")
MAX_UPLOAD_BYTES = 100_000_000
MAX_REQUESTS_PER_WORKER = 32  # About one second of work.


def create_app(
    collection: Collection,
    *,
    read_token: str | None = None,
    writable: bool = False,
    write_token: str | None = None,
    allowed_hosts: Iterable[str] = (),
    load: OriginalLoader | None = None,
    workers: int | None = None,
    max_upload_bytes: int = MAX_UPLOAD_BYTES,
    max_preview_side: int = MAX_PREVIEW_SIZE,
    search_timeout: float | None = DEFAULT_SERVICE_TIMEOUT_SECONDS,
) -> FastAPI:
    """Create an ASGI application to serve, or to mount in another one.

    Without tokens, the parent application is responsible for authentication.

    Args:
        collection: The collection to serve.
        read_token: If set, reads require it or `write_token`.
        writable: Allow the routes that add, update and remove entries.
        write_token: If set, writes require it.
        allowed_hosts: Host names to accept besides localhost and IP addresses.
        load: Fetches an original that is not a file, for previews.
        workers: The search thread count. Defaults to the CPU count.
        max_upload_bytes: The maximum size of a multipart request body.
        max_preview_side: The longest side of a preview in pixels, which bounds what a reader can copy.
        search_timeout: The `timeout` of a search by image that sets none, in seconds.

    Raises:
        ArgumentError: The two tokens are equal.
    """
    if write_token and write_token == read_token:
        raise ArgumentError("the write token must differ from the read token")
    thread_count = resolve_worker_count(workers)
    # FastAPI's built-in routes declare no access level, and its interactive docs load third-party scripts.
    app = FastAPI(
        title="qbli",
        openapi_url=None,
        redirect_slashes=False,
        responses={"default": {"model": ErrorResponse}},
    )
    metrics = ServiceMetrics(collection.__len__)
    admission_controller = AdmissionController(MAX_REQUESTS_PER_WORKER * thread_count, metrics.request_gauge)
    read_scheduler = JobScheduler(admission_controller, thread_count, "qbli-search")
    write_scheduler = JobScheduler(admission_controller, 1, "qbli-write")
    authorizer = Authorizer(allowed_hosts, read_token, write_token, writable)
    routes = RouteRegistry(app, authorizer, admission_controller, max_upload_bytes)
    add_search_routes(routes, collection, read_scheduler, search_timeout)
    add_compare_route(routes, read_scheduler)
    add_entry_routes(routes, collection, read_scheduler, write_scheduler, load, max_preview_side)
    add_batch_routes(routes, collection, read_scheduler, write_scheduler, search_timeout)
    add_review_routes(routes, collection, read_scheduler, max_preview_side)
    add_duplicates_route(routes, collection, read_scheduler)
    _add_monitoring_routes(routes, collection, metrics)
    _add_static_routes(routes)
    for error_type in (QbliError, HTTPException, RequestValidationError):
        app.add_exception_handler(error_type, _handle_error)
    app.add_middleware(ServiceMiddleware, router=app.router, latency_histogram=metrics.latency_histogram)
    return app


def _add_monitoring_routes(routes: RouteRegistry, collection: Collection, metrics: ServiceMetrics) -> None:
    """Add the routes that bypass admission control, because they must respond under overload."""

    @routes.register_route(
        "GET",
        "/health",
        AccessLevel.PUBLIC,
        bypass_admission=True,
        name="health",
        response_model=HealthResponse,
    )
    def check_health() -> Response:
        """200 while the collection can be read, else 503."""
        len(collection)
        return create_json_response({"status": "ok"})

    @routes.register_route(
        "GET",
        "/metrics",
        AccessLevel.READ,
        bypass_admission=True,
        name="metrics",
        response_class=PlainTextResponse,
    )
    def get_metrics() -> Response:
        """Metrics in the Prometheus text format."""
        return Response(metrics.render_text(), media_type=CONTENT_TYPE_LATEST)


def _add_static_routes(routes: RouteRegistry) -> None:
    static_files = StaticFiles(directory=STATIC_DIRECTORY)

    @routes.register_route("GET", "/", AccessLevel.ASSET, name="page", include_in_schema=False)
    async def get_page() -> Response:
        return FileResponse(STATIC_DIRECTORY / "index.html")

    @routes.register_route(
        "GET", "/static/{filename}", AccessLevel.ASSET, name="static", include_in_schema=False
    )
    async def get_static_file(filename: str, request: Request) -> Response:
        return await static_files.get_response(filename, request.scope)

    @routes.register_route("GET", "/openapi.json", AccessLevel.READ, name="openapi", include_in_schema=False)
    async def get_openapi_schema(request: Request) -> Response:
        root_path = request.scope.get("root_path", "").rstrip("/")
        servers = {"servers": [{"url": root_path}]} if root_path else {}
        return create_json_response(routes.app.openapi() | servers)


async def _handle_error(request: Request, error: Exception) -> Response:
    match error:
        case HTTPException():
            return create_error_response(error.status_code, error.detail, error.headers)
        case RequestValidationError(body=bytes()):  # FastAPI parses only a body that is declared as JSON.
            error = ArgumentError("the body must be JSON, with `Content-Type: application/json`")
        case RequestValidationError(__cause__=JSONDecodeError() as cause):
            error = ArgumentError(f"the body is not JSON: {cause}")
        case RequestValidationError():
            error = ArgumentError(format_validation_errors(error.errors(), 1, "the body"))
        case CollectionError():
            logger.error("%s", error)  # The message contains server paths, so clients do not receive it.
            return create_error_response(
                503, "the collection is unavailable; see the service's log", {"Retry-After": "5"}
            )
        case DeadlineError():  # No client receives it, but the metrics record nginx's status for this.
            return create_error_response(499, "the client disconnected")
        case MissingEntryError():
            return create_json_response({"error": f"no entry has the id {error.id!r}", "id": error.id}, 404)
    return create_error_response(422, str(error), {ERROR_TYPE_HEADER: type(error).__name__})
