"""Timeouts, cancellation, and the isolation of small requests from large and stalled ones."""

import asyncio
import json
import os
import threading
from contextlib import asynccontextmanager
from itertools import count

import httpx2
import pytest
from fastapi.testclient import TestClient
from support.images import encode_image, encode_multipage_tiff, make_test_image

from qbli_faiss import Collection, deadline
from qbli_faiss.features import extraction
from qbli_faiss.search import preprocessing
from qbli_faiss.service import create_app, scheduling

WAIT_SECONDS = 60
DOCUMENT = encode_multipage_tiff(*map(make_test_image, range(4)))
TWO_PAGES = encode_multipage_tiff(*map(make_test_image, range(2)))
SMALL_QUERY = encode_image(make_test_image(1))


@pytest.fixture
def populated_collection(collection):
    for seed in range(4):
        collection.add(make_test_image(seed), seed)
    return collection


@pytest.fixture
def one_second_per_page(monkeypatch):
    """Replace the deadline's clock with one that advances only when a query page is decoded."""

    class Clock:
        now = 0

        def monotonic(self):
            return self.now

    def slow_down(decode):
        def decode_pages(*args, **options):
            for picture in decode(*args, **options):
                clock.now += picture.page > 1
                yield picture

        return decode_pages

    monkeypatch.setattr(deadline, "time", clock := Clock())
    monkeypatch.setattr(preprocessing, "decode_layers", slow_down(preprocessing.decode_layers))
    monkeypatch.setattr(extraction, "decode", slow_down(extraction.decode))


@pytest.mark.parametrize("method", ["auto", "signature"])
@pytest.mark.parametrize(("timeout", "page_count"), [(1.5, 2), (3.5, 4), (None, 4)])
def test_timeout_returns_the_completed_pages(
    populated_collection, one_second_per_page, method, timeout, page_count
):
    result = populated_collection.search(DOCUMENT, 1, method=method, timeout=timeout)

    assert sorted((hit.page, hit.id) for hit in result) == [(n + 1, str(n)) for n in range(page_count)]
    assert result.truncated == (page_count < 4)


def test_timeout_within_a_page_claims_no_match(populated_collection):
    result = populated_collection.search(SMALL_QUERY, timeout=0)

    assert result.truncated and not any(hit.match for hit in result)


def test_timeout_among_blank_pages_is_not_an_error(populated_collection, one_second_per_page):
    blank_page = make_test_image(0).point(lambda _: 255)
    result = populated_collection.search(
        encode_multipage_tiff(blank_page, blank_page, make_test_image(0)), timeout=0.5
    )

    assert (len(result), result.truncated) == (0, True)


def test_each_query_of_a_batch_has_its_own_timeout(populated_collection, one_second_per_page):
    results = populated_collection.search_many([DOCUMENT] * 2, 1, timeout=1.5, workers=1)

    assert [len(result) for result in results] == [2, 2]


def test_service_applies_a_default_timeout(populated_collection, one_second_per_page):
    client = TestClient(create_app(populated_collection, search_timeout=1.5))
    responses = [
        client.post("/search", files={"image": DOCUMENT}, data=data | {"pages": True}).json()
        for data in ({}, {"timeout": 10})
    ]

    assert [(len(body["pages"]), body["truncated"]) for body in responses] == [(2, True), (4, False)]


class Connection:
    """One ASGI request, whose messages the test controls."""

    def __init__(self, app, method, path, content, *, is_stalled=False):
        request = httpx2.Request(method, f"http://localhost{path}", files={"image": content})
        self._messages, self.status = asyncio.Queue(), None
        body = request.read()
        self._messages.put_nowait(
            {"type": "http.request", "body": body[:100] if is_stalled else body, "more_body": is_stalled}
        )
        headers = [(name.lower(), value) for name, value in request.headers.raw]
        scope = {"type": "http", "method": method, "path": path, "headers": headers, "query_string": b""}
        self._task = asyncio.create_task(app(scope, self._messages.get, self._send_message))

    async def _send_message(self, message):
        self.status = message.get("status", self.status)

    def disconnect(self):
        self._messages.put_nowait({"type": "http.disconnect"})

    async def get_status(self):
        await asyncio.wait_for(self._task, WAIT_SECONDS)
        return self.status


@asynccontextmanager
async def start_endless_document(app, method, path, monkeypatch):
    """Yield a connection whose upload decodes to pages without end, once its second page is read."""
    has_started, is_finished = threading.Event(), threading.Event()

    def repeat_pages(decode):
        def decode_pages(image, *args):
            if image != DOCUMENT:
                yield from decode(image, *args)
                return
            for index in count():
                yield next(decode(image, *args))
                if index:
                    has_started.set()
                if is_finished.wait(0.02):
                    return

        return decode_pages

    monkeypatch.setattr(scheduling, "FOREGROUND_SECONDS", 0)
    for module in (preprocessing, extraction):
        monkeypatch.setattr(module, "decode_layers", repeat_pages(module.decode_layers))
    try:
        connection = Connection(app, method, path, DOCUMENT)
        assert await asyncio.to_thread(has_started.wait, WAIT_SECONDS)
        yield connection
    finally:
        is_finished.set()


@pytest.mark.parametrize(("method", "path"), [("POST", "/search"), ("PUT", "/entries/book")])
def test_long_upload_blocks_no_request_and_stops_on_disconnect(
    populated_collection, monkeypatch, method, path
):
    app = create_app(populated_collection, writable=True, workers=1, search_timeout=None)

    async def run_requests():
        async with start_endless_document(app, method, path, monkeypatch) as first:
            second = Connection(app, method, path, DOCUMENT)
            assert await Connection(app, "POST", "/search", SMALL_QUERY).get_status() == 200
            assert await Connection(app, "PUT", "/entries/small", SMALL_QUERY).get_status() == 200
            assert await Connection(app, "POST", "/search", TWO_PAGES).get_status() == 200
            assert first.status is second.status is None
            for connection in (second, first):
                connection.disconnect()
                await connection.get_status()

    asyncio.run(run_requests())
    assert [entry.id for entry in populated_collection] == ["0", "1", "2", "3", "small"]


def test_stalled_uploads_take_no_admission_slot(populated_collection, monkeypatch):
    monkeypatch.setattr(scheduling, "MAX_UPLOAD_COUNT", 100)
    app = create_app(populated_collection, workers=1)

    async def run_requests():
        stalled = [Connection(app, "POST", "/search", SMALL_QUERY, is_stalled=True) for _ in range(105)]
        assert [await connection.get_status() for connection in stalled[:5]] == [408] * 5
        assert await Connection(app, "POST", "/search", SMALL_QUERY).get_status() == 200
        assert [connection.status for connection in stalled[6:]] == [None] * 99

    asyncio.run(run_requests())


def test_service_accepts_an_id_that_is_not_utf_8(tmp_path):
    ids = [os.fsdecode(b"caf\xe9/\xff.png"), "caf\ufffd/\ufffd.png"]
    with Collection.create(tmp_path / "collection") as collection:
        for seed, id in enumerate(ids):
            collection.add(make_test_image(seed), id)
        client = TestClient(create_app(collection, writable=True))
        paths = ["caf%E9%2F%FF.png", "caf%EF%BF%BD/%EF%BF%BD.png"]

        assert [client.get(f"/entries/{path}").json()["id"] for path in paths] == ids
        assert client.get(f"/previews/{paths[0]}").status_code == 200
        assert [entry["id"] for entry in client.get(f"/entries?after={paths[0]}").json()["entries"]] == ids[
            1:
        ]
        headers = {"Content-Type": "application/json"}
        for body, expected_ids in (({"id": ids[0]}, ids[1:]), ({"id": ids[1], "exclude": ids[:1]}, [])):
            response = client.post("/search/like", content=json.dumps(body), headers=headers)
            assert [hit["id"] for hit in response.json()["hits"]] == expected_ids
        assert client.delete(f"/entries/{paths[0]}").status_code == 204
        assert [entry.id for entry in collection] == ids[1:]
