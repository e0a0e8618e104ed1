"""The HTTP service, through a test client and a real server."""

import base64
import io
import json
import re
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote, urlsplit

import httpx2
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from PIL import Image
from support.commands import invoke_command
from support.images import encode_image, encode_multipage_tiff, make_random_signatures, make_test_image

from qbli_faiss import ArgumentError, Collection, query_signature
from qbli_faiss.service import app as app_module
from qbli_faiss.service import create_app
from tools.benchmarks.local_server import run_server

SPECIAL_CHARACTER_ID = "/Ōita/図 1?#%\n.jpg"


def make_upload(seed):
    return {"image": ("copy.png", encode_image(make_test_image(seed)))}


def make_auth_header(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.fixture
def populated_collection(collection, image_directory):
    collection.add_many(image_directory, relative_to=image_directory)
    collection.update("03.png", {"title": "Vase"})
    return collection


@pytest.fixture
def client(populated_collection):
    return TestClient(create_app(populated_collection))


def test_search_routes_return_library_results(client, populated_collection):
    options = {"k": 2, "text": "vase", "min_score": 0.5}
    response_body = client.post(
        "/search", files=make_upload(3), data=options | {"where": '{"title": "Vase"}'}
    ).json()
    assert response_body == json.loads(
        json.dumps(
            {"query": "copy.png"} | populated_collection.search(make_test_image(3), **options).to_json()
        )
    )
    vector, percent = query_signature(make_test_image(4))
    assert (
        client.post("/search/signature", json={"vector": vector.tolist(), "percent": percent}).json()["hits"][
            0
        ]["id"]
        == "04.png"
    )
    assert len(client.post("/search/like", json={"id": "04.png", "k": 3}).json()["hits"]) == 3
    pages = client.post(
        "/search",
        files={"image": encode_multipage_tiff(make_test_image(1), make_test_image(2))},
        data={"pages": True},
    ).json()["pages"]
    assert [(page["page"], page["width"]) for page in pages] == [(1, 300), (2, 300)]


@pytest.mark.parametrize(
    ("request_options", "expected_cause"),
    [
        ({"files": {"image": ("fax.tif", b"junk")}}, "fax.tif: "),
        ({"data": {"image": "/etc/hostname"}}, "image"),
        ({"files": make_upload(0), "data": {"where": "{"}}, "where is not JSON"),
        ({"files": make_upload(0), "data": {"where": '{"titel": 1}'}}, "Did you mean 'title'"),
        ({"files": make_upload(0), "data": {"wher": "{}"}}, "wher"),
        ({"files": make_upload(0), "data": {"k": 0}}, "k: "),
        ({"files": make_upload(0), "data": {"method": "regions"}}, "no index for regions"),
    ],
)
def test_search_reports_cause_of_invalid_request(client, request_options, expected_cause):
    response = client.post("/search", **request_options)
    assert response.status_code == 422 and expected_cause in response.json()["error"]


def test_misplaced_option_or_malformed_body_is_explained(collection):
    client, json_header = (
        TestClient(create_app(collection, writable=True)),
        {"Content-Type": "application/json"},
    )
    collection.add(make_test_image(0), "a")
    for response, expected_cause in (
        (client.get("/entries?limit=1&after=a&wher={}"), "wher: this route has no such query parameter"),
        (client.post("/search?text=vase", files=make_upload(0)), "text: this route has no such"),
        (client.delete("/entries/a?dry_run=true"), "dry_run: this route has no such"),
        (client.post("/entries/count", data={"text": "vase"}), "Content-Type: application/json"),
        (client.post("/entries/count", content='{"te', headers=json_header), "the body is not JSON: "),
        (client.post("/search", data={"x" * 10_000: "1"}), "image: Field required"),
    ):
        assert response.status_code == 422 and expected_cause in response.json()["error"]
        assert len(response.text) < 200
    assert "a" in collection


def test_html_report_obeys_max_preview_side(collection):
    collection.add(make_test_image(0), "a")
    client = TestClient(create_app(collection, max_preview_side=32))
    content = json.dumps({"queries": [client.post("/search", files=make_upload(0)).json()]})
    html = client.post("/reports/search", files={"content": content}, data={"format": "html"}).text
    [preview] = re.findall(r'base64,([^"]+)', html)
    assert max(Image.open(io.BytesIO(base64.b64decode(preview))).size) == 32


def test_entry_routes_accept_special_characters_in_id(populated_collection):
    client, address = (
        TestClient(create_app(populated_collection, writable=True)),
        f"/entries/{quote(SPECIAL_CHARACTER_ID, safe='')}",
    )
    assert (
        client.put(address, files=make_upload(40), data={"metadata": '{"a": 1}'}).json()["id"]
        == SPECIAL_CHARACTER_ID
    )
    assert client.put(address, data={"metadata": '{"a": 2}'}).json()["metadata"] == {"a": 2}
    assert client.get(f"/entries/{quote(SPECIAL_CHARACTER_ID)}").json()["width"] == 300
    first_batch = client.get("/entries", params={"limit": 10}).json()
    second_batch = client.get("/entries", params={"limit": 3, "after": first_batch["next"]}).json()
    assert [entry["id"] for entry in first_batch["entries"] + second_batch["entries"]] == [
        entry.id for entry in populated_collection
    ]
    assert second_batch["next"] is None
    assert [client.delete(address).status_code for _ in range(2)] == [204, 404]


def test_preview_is_downscaled_reencoded_indexed_content(populated_collection, tmp_path):
    original_path = tmp_path / "master.jpg"
    make_test_image(30, (1500, 1000)).save(original_path, comment="not for the public")
    populated_collection.add(original_path, "master")
    populated_collection.add(original_path, "swapped", replace=True)
    populated_collection.add_signatures(["signatures-only"], make_random_signatures(1))
    client = TestClient(create_app(populated_collection))
    data = client.get("/previews/master").content
    assert Image.open(io.BytesIO(data)).size == (512, 341) and b"public" not in data
    make_test_image(31).save(original_path)
    assert Image.open(io.BytesIO(client.get("/previews/swapped").content)).mode == "RGB"
    for address in ("signatures-only", quote(str(original_path), safe=""), "master?side=2049"):
        assert client.get(f"/previews/{address}").status_code in (404, 422)


def test_service_reads_changes_of_another_process(client, populated_collection, qbli):
    qbli("remove", populated_collection.path, "00.png")
    qbli("rebuild", populated_collection.path, "--step", 5)
    assert [client.get("/info").json()[name] for name in ("count", "step")] == [11, 5]
    assert client.post("/search", files=make_upload(1)).json()["hits"][0]["match"]
    metrics = client.get("/metrics").text
    assert (
        "qbli_entries 11.0" in metrics
        and 'qbli_request_seconds_count{route="search",status="200"} 1.0' in metrics
    )


def test_routes_enforce_tokens_and_read_only_mode(client, populated_collection):
    assert client.delete("/entries/00.png").status_code == 403
    protected_client = TestClient(
        create_app(populated_collection, read_token="read", writable=True, write_token="write")
    )
    assert [protected_client.get(path).status_code for path in ("/health", "/", "/static/page.js")] == [
        200
    ] * 3
    for path in ("/info", "/metrics", "/entries", "/previews/00.png", "/openapi.json"):
        statuses = [
            protected_client.get(path, headers=make_auth_header(token)).status_code
            for token in ("x", "rea", "read", "write")
        ]
        assert statuses == [401, 401, 200, 200]
    statuses = [
        protected_client.delete("/entries/00.png", headers=make_auth_header(token)).status_code
        for token in ("x", "read", "write")
    ]
    assert statuses == [401, 403, 204]


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "127.0.0.1", "Origin": "https://Search.museum.example"}, 200),
        ({"Host": "search.museum.example"}, 200),
        ({"Host": "other.example", "Origin": "http://other.example"}, 403),
        ({"Host": "localhost:8000", "Origin": "http://localhost:9000"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
    ],
)
def test_service_rejects_foreign_host_and_origin(populated_collection, headers, expected_status):
    client = TestClient(create_app(populated_collection, allowed_hosts=["search.museum.example"]))
    assert [client.get(path, headers=headers).status_code for path in ("/info", "/health")] == [
        expected_status,
        200,
    ]


def test_mounted_app_enforces_authorization(populated_collection):
    parent_app = FastAPI()
    parent_app.mount("/find", create_app(populated_collection, read_token="read"))
    client = TestClient(parent_app)
    assert (
        client.post("/find/search", files=make_upload(1), headers=make_auth_header("read")).json()["hits"][0][
            "id"
        ]
        == "01.png"
    )
    assert client.delete("/find/entries/00.png", headers=make_auth_header("read")).status_code == 403
    assert [
        client.get(f"/find/{path}").status_code for path in ("", "health", "static/page.css", "info")
    ] == [200, 200, 200, 401]


def test_full_queue_returns_503_with_retry_after(populated_collection, monkeypatch):
    monkeypatch.setattr(app_module, "MAX_REQUESTS_PER_WORKER", 1)
    started, release = threading.Event(), threading.Event()

    def load_blocking(entry):
        started.set()
        release.wait(30)

    with (
        TestClient(create_app(populated_collection, workers=1, load=load_blocking)) as client,
        ThreadPoolExecutor() as executor,
    ):
        blocked_request = executor.submit(client.get, "/previews/00.png")
        started.wait(30)
        rejected_response, health_response = client.get("/info"), client.get("/health")
        release.set()
        assert (
            rejected_response.status_code,
            rejected_response.headers["Retry-After"],
            health_response.status_code,
        ) == (503, "1", 200)
        assert blocked_request.result().status_code == client.get("/info").status_code == 200


def test_internal_error_hides_traceback(client, monkeypatch):
    monkeypatch.setattr(Collection, "info", lambda self: 1 / 0)
    response = client.get("/info")
    assert response.status_code == 500 and "Zero" not in response.text


def test_serve_rejects_missing_or_equal_tokens(collection, monkeypatch):
    def get_error_message(*options):
        error = invoke_command("serve", collection.path, "--port=0", "--processes=1", *options).exception
        assert isinstance(error, ArgumentError)
        return str(error)

    assert "QBLI_READ_TOKEN" in get_error_message("--host", "0.0.0.0")
    assert "QBLI_WRITE_TOKEN" in get_error_message("--writable")
    for name in ("QBLI_READ_TOKEN", "QBLI_WRITE_TOKEN"):
        monkeypatch.setenv(name, "same")
    assert "must differ" in get_error_message("--writable")


def test_server_limits_origin_and_upload_size_and_finishes_request_on_shutdown(populated_collection):
    with run_server(populated_collection.path, "--max-upload-mb=1", "--processes=1") as (address, server):
        other_port = {"Origin": "http://127.0.0.1:9"}
        assert httpx2.get(f"{address}info", headers=other_port, trust_env=False).status_code == 403

        def send_request_headers(request, length_header):
            content_type = request.headers["Content-Type"]
            connection = socket.create_connection(("127.0.0.1", urlsplit(address).port), 30)
            header_lines = f"POST /search HTTP/1.1\r\nHost: localhost\r\nContent-Type: {content_type}\r\n"
            connection.sendall(f"{header_lines}{length_header}\r\n\r\n".encode())
            return connection

        request = httpx2.Request("POST", address, files=make_upload(2))
        body = request.read()
        with send_request_headers(request, "Content-Length: 2000000") as connection:
            assert b" 413 " in connection.recv(100)
        with send_request_headers(request, "Transfer-Encoding: chunked") as connection:
            connection.sendall(b"200000\r\n" + body[:-60] + bytes(1_000_100 - len(body)))
            assert b" 413 " in connection.recv(100)
        with send_request_headers(request, f"Content-Length: {len(body)}") as connection:
            connection.sendall(body[:100])
            while "qbli_requests_admitted 1.0" not in httpx2.get(f"{address}metrics", trust_env=False).text:
                time.sleep(0.02)
            server.terminate()
            time.sleep(0.4)
            connection.sendall(body[100:])
            assert b'"02.png"' in connection.makefile("rb").read()


def test_schemathesis_finds_no_server_error(populated_collection, tmp_path):
    with run_server(populated_collection.path, "--writable", QBLI_WRITE_TOKEN="write") as (address, _):
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{address}openapi.json",
            "--seed=1",
            "--max-examples=25",
        ]
        checks = [
            "--checks=not_a_server_error,response_schema_conformance",
            "--header=Authorization: Bearer write",
        ]
        process = subprocess.run([*command, *checks], capture_output=True, text=True, cwd=tmp_path)
    assert process.returncode == 0, process.stdout
