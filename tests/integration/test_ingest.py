import io
import os
import pickle
import threading
import zipfile
from functools import partial
from unittest.mock import Mock
from uuid import UUID

import numpy as np
import pytest
from PIL import Image
from support.images import encode_image, encode_multipage_tiff, make_test_image

from qbli_faiss import ArgumentError, Collection, CollectionError, ImageError, Item, MissingEntryError
from qbli_faiss.ingest import pipeline, worker
from qbli_faiss.storage.local_store import LocalStore


def get_counts(report):
    return report.added, report.updated, report.unchanged, report.failed


@pytest.fixture
def disable_decoding(monkeypatch):
    return lambda: monkeypatch.setattr(worker, "extract_pages", None)


def test_add_records_source_size_and_metadata(collection, image_directory):
    id = collection.add(image_directory / "01.png", metadata={"title": "Vase", "year": 1760})
    entry = Collection.open(collection.path).get(id)
    assert (entry.id, entry.source) == (str(image_directory / "01.png"),) * 2
    assert (entry.width, entry.height, entry.metadata) == (300, 220, {"title": "Vase", "year": 1760})


def test_add_accepts_every_image_input_type(collection):
    data = encode_image(make_test_image(1))
    image_inputs = [
        data,
        bytearray(data),
        io.BytesIO(data),
        Image.open(io.BytesIO(data)),
        np.asarray(make_test_image(1)),
    ]
    for index, image in enumerate([*image_inputs, lambda: data]):
        collection.add(image, id=str(index))
    assert len({hit.distance for hit in collection.search(data, method="signature")}) == 1
    assert len(collection) == 6


@pytest.mark.parametrize("id", ["007", "a/b#c", "器物 ✓", "x" * 4000, "nul\0", "bad\udcff"])
def test_add_accepts_any_string_id(collection, id):
    collection.add(make_test_image(1), id=id)
    assert [entry.id for entry in collection] == [id]
    assert id in collection and id + "x" not in collection
    collection.remove(id)
    with pytest.raises(MissingEntryError):
        collection.get(id)


def test_add_many_skips_decoding_unchanged_files(collection, image_directory, disable_decoding):
    assert get_counts(collection.add_many(image_directory)) == (12, 0, 0, 0)
    disable_decoding()
    os.utime(image_directory / "01.png", (0, 0))  # The content digest is unchanged.
    assert get_counts(collection.add_many(image_directory)) == (0, 0, 12, 0)


def test_add_replaces_metadata_without_decoding_and_keeps_it_if_omitted(
    collection, image_directory, disable_decoding
):
    id = collection.add(image_directory / "01.png", metadata={"a": 1})
    make_test_image(40).save(image_directory / "01.png")
    assert get_counts(collection.add_many([id])) == (0, 1, 0, 0)
    assert collection.get(id).metadata == {"a": 1}
    disable_decoding()
    collection.add(id, metadata={"a": True})
    assert collection.get(id).metadata["a"] is True


def test_add_keeps_stored_entry_on_failed_update(collection, image_directory):
    id = collection.add(image_directory / "01.png", metadata={"a": 1})
    (image_directory / "01.png").write_bytes(b"")
    with pytest.raises(ImageError, match=r"01\.png"):
        collection.add(id, metadata={"a": 2})
    assert collection.get(id).metadata == {"a": 1}


def test_add_many_fetches_on_worker_only_for_new_version(collection):
    threads = []

    def fetch():
        threads.append(threading.current_thread())
        return encode_image(make_test_image(len(threads)))

    for version, expected in [("v1", (1, 0, 0, 0)), ("v1", (0, 0, 1, 0)), ("v2", (0, 1, 0, 0))]:
        assert get_counts(collection.add_many([Item("a", fetch, version=version)], workers=2)) == expected
    assert len(threads) == 2 and threading.main_thread() not in threads


def test_add_requires_replace_for_conflicting_id(collection, image_directory):
    collection.add(image_directory / "01.png", id="a")
    with pytest.raises(ArgumentError, match=r"01\.png"):
        collection.add(image_directory / "02.png", id="a")
    duplicate_items = [Item("b", make_test_image(3)), Item("b", make_test_image(4, (50, 60)))]
    assert get_counts(collection.add_many(duplicate_items)) == (1, 0, 0, 1)
    collection.add_many([*duplicate_items, Item("a", image_directory / "02.png")], replace=True)
    assert (collection.get("a").source, collection.get("b").width) == (str(image_directory / "02.png"), 50)


def test_add_many_reports_invalid_inputs_and_adds_valid_ones(collection, image_directory):
    (image_directory / "partial.jpg").write_bytes(encode_image(make_test_image(0), "JPEG")[:3000])
    (image_directory / "notes.txt").write_text("not an image")
    invalid_inputs = [
        Item("fetch-error", lambda: 1 / 0),
        Item("inf", make_test_image(0), {"x": float("inf")}),
        image_directory / "missing.png",
        7,
    ]
    report = collection.add_many([image_directory, *invalid_inputs])
    assert (report.added, report.passed_over, len(collection)) == (12, 1, 12)
    errors = " ".join(str(failure.error) for failure in report.failures)
    assert all(
        substring in errors
        for substring in ("partial.jpg", "truncated", "ZeroDivision", "inf:", "missing.png", "int")
    )


def test_add_rejects_invalid_metadata(collection):
    cyclic_metadata = {}
    cyclic_metadata["self"] = cyclic_metadata
    for metadata in ({"text": "x" * 2**21}, cyclic_metadata, ["a"], {"when": object()}):
        with pytest.raises(ArgumentError, match="metadata"):
            collection.add(make_test_image(0), id="a", metadata=metadata)


def test_add_replaces_and_removes_all_pages_together(collection):
    collection.add(encode_multipage_tiff(*map(make_test_image, range(3))), id="book", metadata={"a": 1})
    assert [entry.id for entry in collection] == ["book", "book#page=2", "book#page=3"]
    assert collection.search(make_test_image(2))[0].id == "book#page=3"
    collection.add(encode_multipage_tiff(make_test_image(5), make_test_image(6)), id="book")
    assert [entry.metadata for entry in collection] == [{"a": 1}] * 2
    collection.remove("book")
    assert len(collection) == 0


def test_add_many_joins_metadata_file_and_reports_unmatched_rows(collection, image_directory, tmp_path):
    with zipfile.ZipFile(tmp_path / "more.zip", "w") as archive:
        archive.writestr("jugs/1.png", encode_image(make_test_image(20)))
    (tmp_path / "rows.csv").write_text(
        "Path;ID;title\n01.png;007;Vase\njugs/1.png;;Jug\nmissing.png;9;Missing\n"
    )
    sources = [image_directory, tmp_path / "more.zip"]
    report = collection.add_many(sources, metadata_file=tmp_path / "rows.csv", relative_to=tmp_path)
    assert (collection.get("007").source, collection.get("007").metadata) == (
        "scans/01.png",
        {"title": "Vase"},
    )
    assert collection.get("more.zip/jugs/1.png").metadata == {"title": "Jug"}
    assert report.added == 13 and "line 4" in str(report.failures[0].error)


@pytest.mark.parametrize("error", [ConnectionError, KeyboardInterrupt])
def test_add_many_commits_inputs_before_listing_error(collection, error):
    def iter_items():
        frame = np.empty((220, 300, 3), np.uint8)
        for index in range(3):
            frame[:] = make_test_image(index)  # Reuses one buffer.
            yield Item(str(index), frame)
        raise error

    with pytest.raises(error):
        collection.add_many(iter_items(), workers=1 if error is KeyboardInterrupt else 2)
    assert [collection.search(make_test_image(index))[0].id for index in range(3)] == ["0", "1", "2"]


def test_create_and_open_reject_invalid_directories(tmp_path, image_directory, collection):
    for path, cause in [
        (image_directory, "other files"),
        (image_directory / "01.png", "is a file"),
        (collection.path, "already"),
    ]:
        with pytest.raises(CollectionError, match=cause):
            Collection.create(path)
    for path, cause in [(image_directory, "not a collection"), (tmp_path / "none", "does not exist")]:
        with pytest.raises(CollectionError, match=cause):
            Collection.open(path)
    assert len(list(image_directory.iterdir())) == 12


def test_create_persists_settings(tmp_path):
    Collection.create(tmp_path, metric="L2", wavelet="haar", levels=3, step=0.5).add(
        make_test_image(0), id="a"
    )
    collection = Collection.open(tmp_path)
    assert (collection.settings.metric, collection.settings.shape) == ("l2", (199, 10))
    assert collection.search(make_test_image(0))[0].id == "a"


@pytest.mark.parametrize("key", [0, np.int64(7), UUID(int=9)])
def test_sync_converts_integer_and_uuid_ids_to_strings(collection, key):
    assert get_counts(collection.sync([Item(key, make_test_image(1))])) == (1, 0, 0, 0)
    assert get_counts(collection.sync([Item(key, make_test_image(1))])) == (0, 0, 1, 0)
    collection.update(key, {"a": 1})
    assert key in collection and collection.get(key).id == str(key) and collection.preview(key)
    collection.remove(key)
    assert key not in collection and None not in collection


def test_add_many_runs_initial_fetches_concurrently_and_preserves_order(collection, monkeypatch):
    monkeypatch.setattr(pipeline, "UNKNOWN_SIZE_RAMP_INTERVAL", 4)
    barrier = threading.Barrier(4, timeout=20)

    def fetch(index):
        if index < 4:
            barrier.wait()
        return make_test_image(index, (64 + index, 64))

    assert (
        collection.add_many((Item(index, partial(fetch, index)) for index in range(30)), workers=4).added
        == 30
    )
    assert [collection.get(index).width for index in range(30)] == list(range(64, 94))


def test_add_many_reextracts_unchanged_file_only_after_removal(collection, image_directory, monkeypatch):
    id = collection.add(image_directory / "01.png")
    extract_pages = Mock(wraps=worker.extract_pages)
    monkeypatch.setattr(worker, "extract_pages", extract_pages)

    collection.add_many([id], replace=True)
    os.utime(id, (0, 0))
    collection.add_many([id], replace=True)
    assert extract_pages.call_count == 0

    collection.remove(id)
    collection.add_many([id])
    assert extract_pages.call_count == 1


def test_write_requests_survive_pickling(collection, monkeypatch):
    def pickle_requests(method):
        return lambda store, request, *args: method(store, pickle.loads(pickle.dumps(request)), *args)

    for name in ("map_shards", "map_partitions"):
        monkeypatch.setattr(LocalStore, name, pickle_requests(getattr(LocalStore, name)))

    collection.declare(["title"])
    collection.add_signatures(["b", "c"], np.zeros((2, *collection.settings.shape)))
    collection.remove("b")
    assert collection.sync([Item("a", make_test_image(1))], force=True).removed == ("c",)
    collection.update("a", {"title": "Vase"})
    assert [(entry.id, entry.metadata) for entry in collection] == [("a", {"title": "Vase"})]
