"""Collections and exports that release 0.1.0 wrote keep working."""

import json
import shutil

import numpy as np
import pytest
from format_1_fixtures import (
    FIXTURE_NAMES,
    assert_entries_match,
    assert_searches_match,
    extract_fixture,
)

from qbli_faiss import Collection


@pytest.fixture(params=FIXTURE_NAMES)
def fixture(request, tmp_path):
    return extract_fixture(request.param, tmp_path)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("readonly", [False, True])
def test_collection_opens_lists_and_searches_without_writing(fixture, readonly):
    expected_files = read_files(fixture.collection_path)

    with Collection.open(fixture.collection_path, readonly=readonly) as collection:
        info = json.loads(json.dumps(collection.info().to_json()))
        assert info.items() >= fixture.expected["info"].items()
        assert_entries_match(collection, fixture)
        assert_searches_match(collection, fixture)
        assert collection.check().ok

    assert read_files(fixture.collection_path) == expected_files


def test_collection_accepts_writes(fixture):
    with Collection.open(fixture.collection_path) as collection:
        report = collection.add_many(fixture.originals, relative_to=fixture.originals)
        assert (report.added, report.updated, report.failures) == (1, 0, ())  # only the deleted entry
        collection.add_signatures(["new"], np.ones((1, *collection.settings.shape)))
        collection.update("03.jpg", {"category": "new"})
        collection.remove_many(["00.jpg", "09.jpg"])  # one in a segment, one pending

        assert len(collection) == len(fixture.expected["entries"])
        assert [entry.id for entry in collection.list(where={"category": "new"})] == ["03.jpg"]
        for query, expected_id in [("deleted.jpg", "03.jpg"), ("resized.jpg", "01.jpg")]:
            hits = collection.search(fixture.queries / query)
            assert [hit.id for hit in hits if hit.match] == [expected_id]
        assert collection.check().ok


def test_rebuild_preserves_results_without_originals(fixture):
    shutil.rmtree(fixture.originals)
    with Collection.open(fixture.collection_path) as collection:
        collection.rebuild()

        assert (collection.info().pending, collection.info().deleted) == (0, 0)
        assert_entries_match(collection, fixture)
        assert_searches_match(collection, fixture)
        assert collection.check().ok


def test_reextracting_rebuild_preserves_results(fixture):
    with Collection.open(fixture.collection_path) as collection:
        collection.rebuild(drop_methods=["histogram-edges"])
        report = collection.rebuild(methods=["histogram-edges"], relative_to=fixture.originals)

        assert report.dropped == ()
        assert_entries_match(collection, fixture)
        assert_searches_match(collection, fixture)
        assert collection.search(fixture.originals / "01.jpg", method="histogram-edges")[0].id == "01.jpg"
        assert collection.check().ok


def test_export_imports(fixture, tmp_path):
    with Collection.import_from(fixture.export_path, tmp_path / "imported") as collection:
        assert_entries_match(collection, fixture)
        assert_searches_match(collection, fixture)
        assert collection.check().ok


def test_new_export_contains_the_old_export(fixture, tmp_path):
    with Collection.open(fixture.collection_path) as collection:
        collection.export(tmp_path / "export")

    for old_path in fixture.export_path.iterdir():
        old_bytes, new_bytes = old_path.read_bytes(), (tmp_path / "export" / old_path.name).read_bytes()
        if old_path.name == "collection.json":
            assert json.loads(new_bytes).items() >= json.loads(old_bytes).items()
        else:
            assert new_bytes == old_bytes, old_path.name
