"""One suite for a collection and both clients, and the behavior that only a client has."""

import asyncio
import inspect
import io
import json
import os
import socket
import threading
from collections.abc import AsyncIterator
from datetime import date
from decimal import Decimal
from zipfile import ZipFile

import httpx2
import numpy as np
import pytest
from fastapi import FastAPI
from support.images import encode_image, encode_multipage_tiff, make_test_image
from support.servers import serve_in_thread

from qbli_faiss import (
    ArgumentError,
    CollectionError,
    DuplicateEntry,
    ImageError,
    Item,
    MissingEntryError,
    ServiceError,
    Verdict,
    compare_images,
    query_signature,
)
from qbli_faiss.client import AsyncClient, Client, adding, operations
from qbli_faiss.service import create_app

UNUSUAL_IDS = ["..", ".", "a/../b", "/Ōita/図 1?#%.jpg", os.fsdecode(b"caf\xe9.png"), "count"]


class BlockingAdapter:
    """Calls the methods of an `AsyncClient` like those of a `Client`."""

    def __init__(self, client, runner):
        self._client, self._runner = client, runner

    def __getattr__(self, name):
        async def call(*args, **kwargs):
            result = getattr(self._client, name)(*args, **kwargs)
            return [value async for value in result] if isinstance(result, AsyncIterator) else await result

        return lambda *args, **kwargs: self._runner.run(call(*args, **kwargs))


@pytest.fixture(params=["collection", "client", "async_client"])
def backend(request, collection):
    if request.param == "collection":
        yield collection
        return
    parent_app = FastAPI()
    parent_app.mount("/find", create_app(collection, read_token="read", write_token="write", writable=True))
    with serve_in_thread(parent_app) as url:
        if request.param == "client":
            with Client(f"{url}/find", token="write") as client:
                yield client
        else:
            with asyncio.Runner() as runner:
                yield (adapter := BlockingAdapter(AsyncClient(f"{url}/find", token="write"), runner))
                adapter.close()


def get_counts(report):
    return report.added, report.updated, report.unchanged, report.passed_over, report.failed


def list_ids(backend, **options):
    return [entry.id for entry in backend.list(**options)]


def test_searches_return_the_results_of_the_library(backend, collection, image_directory):
    backend.add_many(Item(seed, make_test_image(seed), {"year": 1700 + seed}) for seed in range(4))
    image, path = make_test_image(2), image_directory / "02.png"
    options = {"where": {"year": {"$in": {1701, np.int64(1702)}}}, "exclude": "1", "timeout": 60}
    for query in (path, path.read_bytes(), io.BytesIO(path.read_bytes()), image, np.asarray(image) / 255):
        assert backend.search(query, 3, **options) == collection.search(query, 3, **options)
    assert backend.search(path)[0].verdict is Verdict.SAME
    signature = query_signature(image)
    assert backend.search_signature(*signature, 2) == collection.search_signature(*signature, 2)
    assert backend.search_like(2, exclude=[3]) == collection.search_like(2, exclude=[3])
    assert backend.compare(path, image.rotate(90, expand=True)) == compare_images(
        path, image.rotate(90, expand=True)
    )
    assert backend.info() == collection.info()
    assert backend.preview(2, 100).size == (100, 73)

    first, junk, missing, last = backend.search_many([path, b"junk", "missing.png", make_test_image(0)], 1)
    assert (first[0].id, last[0].id) == ("2", "0")
    assert isinstance(junk, ImageError) and str(junk).startswith("<bytes>: ")
    assert isinstance(missing, ImageError) and str(missing).startswith("missing.png: ")


def test_entry_methods(backend, monkeypatch):
    monkeypatch.setattr(operations, "FIRST_LIST_PAGE_SIZE", 2)
    for id in UNUSUAL_IDS:
        assert backend.add(make_test_image(0), id, {"name": id}, version=7) == id
        entry = backend.get(id)
        assert (entry.id, entry.metadata, entry.width, entry.version) == (id, {"name": id}, 300, "7")
    assert sorted(list_ids(backend)) == sorted(UNUSUAL_IDS)
    assert list_ids(backend, where={"name": "."}) == ["."]
    assert len(backend.search(make_test_image(0), exclude=UNUSUAL_IDS[1:])) == 1

    backend.update("..", {"day": date(1901, 5, 3), "price": Decimal("1.5")}, merge=True)
    backend.update(".", {"day": None})
    assert backend.get("..").metadata == {"name": "..", "day": "1901-05-03", "price": 1.5}
    assert backend.count_entries(where={"name": {"$exists": True}}) == 5
    backend.add(encode_multipage_tiff(make_test_image(1), make_test_image(2)), "book", {"kind": "book"})
    assert backend.remove_by_filter(where={"kind": "book"}) == 2
    backend.remove("..")
    assert backend.remove_many([".", "absent"], missing_ok=True) == 1
    assert backend.count_entries() == 4


def test_errors_have_the_same_types(backend, tmp_path):
    backend.add(make_test_image(0), "a", {"title": "Vase"})
    (tmp_path / "junk.png").write_text("junk")
    for call in (
        lambda: backend.get("b"),
        lambda: backend.update("b", {}),
        lambda: backend.remove("b"),
        lambda: backend.remove_many(["a", "b"]),
        lambda: backend.search_like("b"),
    ):
        with pytest.raises(MissingEntryError) as error:
            call()
        assert error.value.id == "b"
    for call, message in (
        (lambda: backend.search(make_test_image(0), where={"titel": 1}), "Did you mean 'title'"),
        (lambda: backend.search(make_test_image(0), 0), "k must be"),
        (lambda: list(backend.search_many("a.png")), "iterable of queries"),
        (lambda: list(backend.search_many(np.asarray(make_test_image(0)))), "iterable of queries"),
        (lambda: backend.add_many(np.asarray(make_test_image(0))), "not ndarray; use add"),
        (lambda: backend.add_many(b"content"), "not bytes; use add"),
        (lambda: backend.preview("a", 0), "at least 1|greater than"),
        (lambda: list(backend.duplicates(where={"titel": 1})), "Did you mean"),
        (lambda: backend.remove_by_filter(where={}), "requires a filter"),
        (lambda: backend.remove_by_filter(where={"$or": [{}, {"title": "Jug"}]}), "requires a filter"),
        (lambda: backend.remove_many("a"), "iterable of ids"),
        (lambda: backend.update("a", {"x": object()}), "not JSON"),
    ):
        with pytest.raises(ArgumentError, match=message):
            call()
    for call in (
        backend.search,
        lambda path: backend.add(path, "id"),
        lambda path: backend.compare(path, path),
    ):
        with pytest.raises(ImageError, match=r"junk\.png"):
            call(tmp_path / "junk.png")
    with pytest.raises(TypeError, match="wher"):
        backend.search(make_test_image(0), wher={})
    assert list_ids(backend) == ["a"]


def test_add_many_reads_sources_and_a_metadata_file(backend, image_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(adding, "MAX_BATCH_ITEMS", 5)
    (image_directory / "notes.txt").write_text("notes")
    (image_directory / "cut.png").write_bytes(encode_image(make_test_image(0))[:100])
    (tmp_path / "objects.csv").write_text("File,Number,Title\nscans/03.png,C.3,Vase\n")
    with ZipFile(tmp_path / "more.zip", "w") as archive:
        archive.writestr("jug.png", encode_image(make_test_image(20)))
    options = {"metadata_file": tmp_path / "objects.csv", "path_column": "file", "id_column": "number"}
    sources, counts = [image_directory, tmp_path / "more.zip"], []

    report = backend.add_many(sources, relative_to=tmp_path, progress=lambda *c: counts.append(c), **options)

    assert get_counts(report) == (13, 0, 0, 1, 1) and counts[-1] == (14, 14)
    assert report.failures[0].name == "scans/cut.png" and isinstance(report.failures[0].error, ImageError)
    assert backend.get("C.3").metadata == {"Title": "Vase"} and backend.get("more.zip/jug.png").width == 300
    assert get_counts(backend.add_many(sources, relative_to=tmp_path, **options)) == (0, 0, 13, 1, 1)


def test_add_many_fetches_only_new_versions(backend):
    fetched = []

    def make_item(id, version, **metadata):
        return Item(id, lambda: fetched.append(id) or make_test_image(version), metadata, version)

    backend.add_many([make_item("a", 1), make_item("b", 1), make_item("c", 1)])
    fetched.clear()
    report = backend.add_many(
        [make_item("a", 1), make_item("b", 2), make_item("c", 1, x=1), make_item("a", 3)]
    )

    assert fetched == ["b"] and get_counts(report) == (0, 2, 1, 0, 1)
    assert "duplicate id" in str(report.failures[0].error)
    backend.add_many([make_item("a", 4), make_item("a", 5)], replace=True)
    assert backend.get("a").version == "5"


def test_add_many_commits_the_inputs_before_an_error_of_the_iterable(backend):
    def iter_items():
        yield Item("a", make_test_image(0))
        raise KeyError("row")

    with pytest.raises(KeyError):
        backend.add_many(iter_items())
    assert list_ids(backend) == ["a"]


def test_duplicates(backend):
    image, counts = make_test_image(0), []
    backend.add_many(
        [Item("small", image.resize((200, 147))), Item("large", image), Item(1, make_test_image(1))]
    )

    (group,) = backend.duplicates(include=["edited"], progress=lambda *c: counts.append(c))

    assert [(type(m), m.id, m.verdict) for m in group] == [
        (DuplicateEntry, id, "same") for id in ("large", "small")
    ]
    assert counts == [(3, 3)]


def test_client_has_the_parameters_of_the_collection(collection):
    for name in vars(Client).keys() & vars(type(collection)).keys() - {"close"}:
        if not name.startswith("_"):
            expected = inspect.signature(getattr(collection, name)).parameters.keys()
            for client in (Client("http://127.0.0.1"), AsyncClient("http://127.0.0.1")):
                actual = inspect.signature(getattr(client, name)).parameters.keys()
                assert actual - {"replace", "progress"} <= expected, name


def test_batches_shrink_to_the_upload_limit(collection):
    content = encode_image(make_test_image(0))
    app = create_app(collection, writable=True, max_upload_bytes=2 * len(content) + 2000)
    with serve_in_thread(app) as url, Client(url) as client:
        report = client.add_many([Item("large", content * 3), *(Item(id, content) for id in range(5))])

        assert (report.added, len(client), "4" in client, "large" in client) == (5, 5, True, False)
        assert "large: " in str(report.failures[0].error) and "exceeds the limit" in str(
            report.failures[0].error
        )


def test_refusals_are_service_errors(collection):
    with serve_in_thread(create_app(collection, read_token="read")) as url:
        for token, expected_status in ((None, 401), ("read", 403)):
            with pytest.raises(CollectionError) as error, Client(url, token) as client:
                client.remove("a")
            assert error.value.status == expected_status
    with pytest.raises(ServiceError, match=url), Client(url) as client:
        client.info()
    with pytest.raises(ArgumentError, match="printable ASCII"):
        Client(url, "a\u2013b")
    with pytest.raises(ArgumentError, match="url must be like"):
        Client("indexes/museum")


def test_request_times_out():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://user:password@127.0.0.1:{listener.getsockname()[1]}"
        with (
            pytest.raises(ServiceError, match=r"timeout of 0\.05 s") as error,
            Client(url, timeout=0.05) as client,
        ):
            client.info()
    assert "password" not in str(error.value)


@pytest.mark.parametrize(
    ("retry_after", "retries", "expected_count"), [("2", 5, 3), ("2", 1, 2), ("900", 5, 1)]
)
def test_503_is_retried_after_the_stated_delay(monkeypatch, retry_after, retries, expected_count):
    delays, requests = [], []
    monkeypatch.setattr("time.sleep", delays.append)

    def respond(request):
        requests.append(json.loads(request.content))
        if len(requests) < 3:
            return httpx2.Response(503, json={"error": "busy"}, headers={"Retry-After": retry_after})
        return httpx2.Response(200, json={"count": 7})

    with Client("http://127.0.0.1", retries=retries, transport=httpx2.MockTransport(respond)) as client:
        if expected_count == 3:
            assert len(client) == 7
        else:
            with pytest.raises(ServiceError, match="busy"):
                len(client)
    assert len(requests) == expected_count == len(delays) + 1 and all(2 <= delay <= 2.5 for delay in delays)


def test_interrupted_duplicates_stream_is_an_error():
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, text='{"completed": 1, "total": 2}\n'))
    with pytest.raises(ServiceError, match="ended early"):
        list(Client("http://127.0.0.1", transport=transport).duplicates())


def test_client_reads_its_inputs_on_the_calling_thread(collection):
    """A database cursor may belong to that thread."""
    threads = set()
    with serve_in_thread(create_app(collection, writable=True)) as url, Client(url) as client:
        client.add_many(
            threads.add(threading.current_thread()) or Item(n, make_test_image(0)) for n in range(2)
        )
    assert threads == {threading.current_thread()}


def test_batch_routes_give_a_result_for_each_item_and_open_no_path(collection, image_directory):
    path = image_directory / "00.png"
    files = [("images", ("a.png", path.read_bytes())), ("images", ("b.png", str(path).encode()))]
    with (
        serve_in_thread(create_app(collection, writable=True)) as url,
        httpx2.Client(base_url=url, trust_env=False) as http,
    ):
        results = http.post("entries", files=[*files, files[0]]).json()["results"]
        assert [(r["id"], r["status"]) for r in results] == [
            ("a.png", "added"),
            ("b.png", "failed"),
            ("a.png", "failed"),
        ]
        found, failed = http.post("search/batch", files=files, data={"options": '{"k": 1}'}).json()["results"]
        assert found["hits"][0]["id"] == "a.png" and failed["error"].startswith("b.png: ")
        for item in (
            {"id": "c", "image": str(path)},
            {"id": "c", "path": str(path)},
            {"id": "c", "image": 0},
        ):
            assert http.post("entries", files={"items": json.dumps([item]).encode()}).status_code == 422
        (result,) = http.post("entries", files={"items": json.dumps([{"id": str(path)}]).encode()}).json()[
            "results"
        ]
        assert result["status"] == "image_required"
        assert http.post("entries/remove", json={"ids": ["a.png", "x"]}).json() == {
            "removed": 1,
            "results": [{"id": "a.png", "status": "removed"}, {"id": "x", "status": "missing"}],
        }
