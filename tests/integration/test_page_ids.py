"""Collisions between the id of a later page and an id that the caller assigned."""

import subprocess
import sys

import pytest
from support.images import encode_multipage_tiff, make_random_signatures, make_test_image

from qbli_faiss import ArgumentError, Collection, Item
from qbli_faiss.ingest import worker


def make_image(seed):
    return make_test_image(seed, (64, 48))


def make_document(page_count):
    return encode_multipage_tiff(*map(make_image, range(page_count)))


def list_pages(collection):
    return [(entry.id, entry.page, entry.metadata) for entry in collection]


@pytest.fixture(params=[None, 3], ids=["unsharded", "sharded"])
def collection(request, tmp_path):
    with Collection.create(tmp_path / "collection", shards=request.param) as collection:
        yield collection


def test_update_and_remove_ignore_entry_with_id_of_removed_page(collection):
    collection.add(make_document(3), "a")
    collection.remove("a#page=2")
    collection.add(make_image(9), "a#page=2", {"owner": "user"})
    expected_page = ("a#page=2", 1, {"owner": "user"})

    collection.update("a", {"n": 1})
    collection.add(make_document(3), "a", {"n": 2})
    assert list_pages(collection) == [("a", 1, {"n": 2}), expected_page, ("a#page=3", 3, {"n": 2})]
    collection.remove("a")
    assert list_pages(collection) == [expected_page]


def test_add_many_refuses_document_whose_page_id_is_taken(collection):
    collection.add(make_image(8), "a", {"n": 1})
    collection.add(make_image(9), "a#page=2", {"owner": "user"})
    report = collection.add_many([Item("a", make_document(2), {}), Item("b", make_image(1))], replace=True)
    assert (report.added, report.updated, [failure.name for failure in report.failures]) == (1, 0, ["a"])
    assert "page 2 needs the id 'a#page=2'" in str(report.failures[0].error)
    assert list_pages(collection) == [("a", 1, {"n": 1}), ("a#page=2", 1, {"owner": "user"}), ("b", 1, {})]


@pytest.mark.parametrize("replace", [False, True])
def test_add_refuses_id_of_stored_page(collection, replace):
    collection.add(make_document(2), "a", {"n": 1})
    for image in (make_image(9), make_document(2)):  # The second has the digest of the stored page.
        with pytest.raises(ArgumentError, match="belongs to page 2 of 'a'"):
            collection.add(image, "a#page=2", {"n": 2}, replace=replace)
    assert collection.add_many([Item("a#page=2", make_image(9))], dry_run=True).failed == 1
    report = collection.add_signatures(["a#page=2", "b"], make_random_signatures(2), replace=replace)
    assert (report.added, report.updated, [failure.name for failure in report.failures]) == (
        1,
        0,
        ["a#page=2"],
    )
    assert list_pages(collection) == [("a", 1, {"n": 1}), ("a#page=2", 2, {"n": 1}), ("b", 1, {})]


def test_add_many_keeps_first_of_colliding_inputs(collection):
    document, image = make_document(2), make_image(9)
    report = collection.add_many(
        [Item("a", document), Item("a#page=2", image), Item("b#page=2", image), Item("b", document)]
    )
    assert (report.added, [failure.name for failure in report.failures]) == (2, ["a#page=2", "b"])
    assert list_pages(collection) == [("a", 1, {}), ("a#page=2", 2, {}), ("b#page=2", 1, {})]


def test_other_process_can_write_during_extraction(tmp_path, monkeypatch):
    extract_pages = worker.extract_pages

    def write_and_extract(*args):
        code = "import sys, qbli_faiss; qbli_faiss.Collection.open(sys.argv[1]).remove('other')"
        subprocess.run([sys.executable, "-c", code, tmp_path], check=True, timeout=120)
        return extract_pages(*args)

    with Collection.create(tmp_path) as collection:
        collection.add(make_image(9), "other")
        monkeypatch.setattr(worker, "extract_pages", write_and_extract)
        collection.add(make_document(2), "a")
        assert [entry.id for entry in collection] == ["a", "a#page=2"]
