"""The access level and body limit of every route, tested through HTTP responses."""

import asyncio
import re
from dataclasses import dataclass

import pytest
from fastapi import APIRouter, FastAPI
from fastapi.testclient import TestClient
from starlette.responses import Response
from starlette.websockets import WebSocket, WebSocketDisconnect
from support.images import encode_image, make_random_signatures, make_test_image

from qbli_faiss.service import app as app_module
from qbli_faiss.service import create_app, request_body

MAX_JSON_BYTES = 4 * 1024 * 1024
MAX_UPLOAD_BYTES = 5_000_000
EXPECTED_POLICIES = {
    ("GET", "/health"): ("public", MAX_JSON_BYTES),
    ("GET", "/"): ("asset", MAX_JSON_BYTES),
    ("GET", "/static/{filename}"): ("asset", MAX_JSON_BYTES),
    ("GET", "/openapi.json"): ("read", MAX_JSON_BYTES),
    ("GET", "/metrics"): ("read", MAX_JSON_BYTES),
    ("GET", "/info"): ("read", MAX_JSON_BYTES),
    ("GET", "/entries"): ("read", MAX_JSON_BYTES),
    ("GET", "/entries/{id}"): ("read", MAX_JSON_BYTES),
    ("GET", "/previews/{id}"): ("read", MAX_JSON_BYTES),
    ("POST", "/search"): ("read", MAX_UPLOAD_BYTES),
    ("POST", "/compare"): ("read", MAX_UPLOAD_BYTES),
    ("POST", "/search/signature"): ("read", MAX_JSON_BYTES),
    ("POST", "/search/like"): ("read", MAX_JSON_BYTES),
    ("POST", "/search/batch"): ("read", MAX_UPLOAD_BYTES),
    ("GET", "/fields"): ("read", MAX_JSON_BYTES),
    ("POST", "/render"): ("read", MAX_UPLOAD_BYTES),
    ("POST", "/reports/search"): ("read", MAX_UPLOAD_BYTES),
    ("POST", "/reports/duplicates"): ("read", MAX_UPLOAD_BYTES),
    ("POST", "/duplicates"): ("read", MAX_JSON_BYTES),
    ("POST", "/entries/count"): ("read", MAX_JSON_BYTES),
    ("POST", "/entries"): ("write", MAX_UPLOAD_BYTES),
    ("POST", "/entries/remove"): ("write", MAX_JSON_BYTES),
    ("POST", "/entries/remove-by-filter"): ("write", MAX_JSON_BYTES),
    ("PATCH", "/entries/{id}"): ("write", MAX_JSON_BYTES),
    ("PUT", "/entries/{id}"): ("write", MAX_UPLOAD_BYTES),
    ("DELETE", "/entries/{id}"): ("write", MAX_JSON_BYTES),
}
READ_HEADERS = {"Authorization": "Bearer read"}
WRITE_HEADERS = {"Authorization": "Bearer write"}
TOKEN_OPTIONS = {"read_token": "read", "write_token": "write", "writable": True}


@dataclass
class Deployment:
    """Serves an application under `root_path` and `mount_path`, and counts the body bytes that it reads."""

    root_path: str = ""
    mount_path: str | None = None
    path_prefix: str = ""
    received_bytes: int = 0

    def create_client(self, app):
        if self.mount_path is not None:
            parent_app = FastAPI(openapi_url=None)
            parent_app.mount(self.mount_path, app, "parent_mount")
            app = parent_app

        async def serve_request(scope, receive, send):
            async def receive_message():
                message = await receive()
                self.received_bytes += len(message.get("body", b""))
                return message

            scope = scope | {"root_path": self.root_path, "path": self.path_prefix + scope["path"]}
            scope["server"] = ("127.0.0.1", 80)  # TestClient would take it from a redirect URL.
            await app(scope, receive_message, send)

        return TestClient(serve_request, base_url="http://127.0.0.1")


@pytest.fixture(
    params=[
        ("", None, ""),
        ("/", None, "/"),  # Uvicorn prepends root_path to the path.
        ("/en", None, ""),  # A prefix of "/entries" that does not end at a "/".
        ("/api", None, "/api"),
        ("/", "/", ""),
        ("/en", "/", ""),
        ("", "/find", "/find"),
        ("/api", "/find", "/api/find"),
    ],
    ids=str,
)
def deployment(request):
    return Deployment(*request.param)


@pytest.fixture
def populated_collection(collection):
    collection.add_signatures(["a"], make_random_signatures(1))
    return collection


def format_path(template):
    return template.format(id="a", filename="page.css")


def test_every_route_has_expected_policy(collection):
    routes = create_app(collection).routes
    actual_routes = [(method, route.path_format) for route in routes for method in route.methods]
    assert sorted(actual_routes) == sorted(EXPECTED_POLICIES)


def test_routes_enforce_access_level(populated_collection, deployment):
    client = deployment.create_client(create_app(populated_collection, **TOKEN_OPTIONS))
    read_only_client = deployment.create_client(create_app(populated_collection))
    requests = [
        (client, WRITE_HEADERS | {"Host": "other.example"}),
        (client, WRITE_HEADERS | {"Origin": "http://other.example"}),
        (client, {}),
        (client, READ_HEADERS),
        (read_only_client, WRITE_HEADERS),
        (client, WRITE_HEADERS),
    ]
    expected_denials = {
        "public": [None, None, None, None, None, None],
        "asset": [403, None, None, None, None, None],
        "read": [403, 403, 401, None, None, None],
        "write": [403, 403, 401, 403, 403, None],
    }
    # The requests have no body, and entry "a" has no image.
    success_statuses = {"GET": 200, "POST": 422, "PUT": 422, "PATCH": 422, "DELETE": 204}
    for (method, template), (access_level, _) in EXPECTED_POLICIES.items():
        success_status = 404 if template == "/previews/{id}" else success_statuses[method]
        expected_statuses = [status or success_status for status in expected_denials[access_level]]
        for request_method in ("GET", "HEAD") if method == "GET" else (method,):
            statuses = [
                request_client.request(request_method, format_path(template), headers=headers).status_code
                for request_client, headers in requests
            ]
            assert statuses == expected_statuses, (request_method, template)


def test_routes_check_token_then_content_length_before_reading_body(populated_collection, deployment):
    app = create_app(populated_collection, max_upload_bytes=MAX_UPLOAD_BYTES, **TOKEN_OPTIONS)
    client = deployment.create_client(app)
    for (method, template), (access_level, max_body_bytes) in EXPECTED_POLICIES.items():
        path, body = format_path(template), bytes(max_body_bytes + 1)
        deployment.received_bytes = 0
        expected_status = 401 if access_level in ("read", "write") else 413
        assert client.request(method, path, content=body).status_code == expected_status, (method, path)
        assert client.request(method, path, content=body, headers=WRITE_HEADERS).status_code == 413
        assert deployment.received_bytes == 0
        assert client.request(method, path, content=body[1:], headers=WRITE_HEADERS).status_code != 413


@pytest.mark.parametrize(
    ("method", "template"), [key for key in EXPECTED_POLICIES if key[0] in ("POST", "PUT", "PATCH")]
)
def test_routes_limit_chunked_body(collection, method, template):
    client = TestClient(create_app(collection, writable=True, max_upload_bytes=MAX_UPLOAD_BYTES))
    _, max_body_bytes = EXPECTED_POLICIES[method, template]
    headers = {"Content-Type": "multipart/form-data; boundary=boundary"}
    chunks = iter([bytes(max_body_bytes), b"0"])
    assert client.request(method, format_path(template), content=chunks, headers=headers).status_code == 413


def test_upload_times_out(collection, monkeypatch):
    monkeypatch.setattr(request_body, "UPLOAD_TIMEOUT_SECONDS", 0.01)
    app = create_app(collection)

    async def serve_stalled_upload(scope, receive, send):
        await app(scope, asyncio.Event().wait, send)

    assert TestClient(serve_stalled_upload).post("/search/like", json={}).status_code == 408


def test_only_monitoring_routes_bypass_admission(collection, deployment, monkeypatch):
    monkeypatch.setattr(app_module, "MAX_REQUESTS_PER_WORKER", 0)
    client = deployment.create_client(create_app(collection, writable=True))
    for method, template in EXPECTED_POLICIES:
        expected_status = 200 if template in ("/health", "/metrics") else 503
        assert client.request(method, format_path(template)).status_code == expected_status, template


def test_metrics_label_requests_by_route_name(collection, deployment):
    client = deployment.create_client(create_app(collection))
    client.delete("/entries/a")
    client.get("/static/page.css")
    client.get("/unknown")
    labels = re.findall(
        r'qbli_request_seconds_count\{route="(.*)",status="(.*)"', client.get("/metrics").text
    )
    assert sorted(labels) == [("delete_entry", "403"), ("none", "404"), ("static", "200")]


def test_routes_without_access_level_are_denied(collection, deployment):
    app, router = create_app(collection), APIRouter()
    client = deployment.create_client(app)
    assert client.get("/health").status_code == 200
    router.add_api_route("/included", lambda: "data")
    app.include_router(router)
    app.add_api_route("/added", lambda: "data")
    app.mount("/mounted", Response("data"))
    for path in ("/included", "/added", "/mounted/file"):
        assert client.get(path).status_code == 403, path
    assert client.get("/info").status_code == 200


def test_websocket_routes_are_denied(collection):
    app = create_app(collection)
    app.router.add_websocket_route("/socket", WebSocket.accept)
    with pytest.raises(WebSocketDisconnect), TestClient(app).websocket_connect("/socket"):
        pass


@pytest.mark.parametrize("filename", ["missing.js", "%2e%2e", "..%2fapp.py", "%00"])
def test_static_route_serves_only_static_files(collection, filename):
    assert TestClient(create_app(collection)).get(f"/static/{filename}").status_code == 404


def test_openapi_schema_reports_mount_path(collection):
    client = Deployment(mount_path="/find", path_prefix="/find").create_client(create_app(collection))
    assert client.get("/openapi.json").json()["servers"] == [{"url": "/find"}]


@pytest.mark.parametrize("root_path", ["/", "/en"])
@pytest.mark.parametrize("options", [{"writable": False}, {"writable": True, "write_token": "secret"}])
def test_delete_requires_authorization_under_root_path(populated_collection, root_path, options):
    client = Deployment(root_path, mount_path="/").create_client(create_app(populated_collection, **options))
    assert client.delete("/entries/a").status_code == (401 if options["writable"] else 403)
    assert "a" in populated_collection


def test_search_like_enforces_json_size_limit(populated_collection):
    client = TestClient(create_app(populated_collection))
    assert client.post("/search/like", json={"id": "a", "text": " " * 5_000_000}).status_code == 413


@pytest.mark.parametrize(("method", "path"), [("POST", "/search"), ("PUT", "/entries/a")])
def test_form_routes_reject_repeated_image_field(collection, method, path):
    files = [("image", encode_image(make_test_image(seed))) for seed in range(2)]
    response = TestClient(create_app(collection, writable=True)).request(method, path, files=files)
    assert (response.status_code, response.json()) == (
        422,
        {"error": "image: expected one value, received 2"},
    )
    assert len(collection) == 0


@pytest.mark.parametrize(
    ("method", "path", "field_name"),
    [("POST", "/search", "where"), ("POST", "/search", "k"), ("PUT", "/entries/a", "metadata")],
)
@pytest.mark.parametrize("files", [None, {"image": b"data"}], ids=["urlencoded", "multipart"])
def test_form_routes_reject_repeated_text_field(collection, method, path, field_name, files):
    client = TestClient(create_app(collection, writable=True))
    response = client.request(method, path, data={field_name: ["1", "2"]}, files=files)
    assert response.status_code == 422
    assert response.json() == {"error": f"{field_name}: expected one value, received 2"}


def test_search_accepts_repeated_exclude_field(collection):
    collection.add_signatures(["a", "b", "c"], make_random_signatures(3))
    response = TestClient(create_app(collection)).post(
        "/search",
        files={"image": encode_image(make_test_image(0))},
        data={"method": "signature", "exclude": ["a", "b"]},
    )
    assert [hit["id"] for hit in response.json()["hits"]] == ["c"]
