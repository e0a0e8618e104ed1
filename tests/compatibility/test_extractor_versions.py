"""Descriptors of different extractor versions are never mixed. The tests simulate a later release."""

import json

import numpy as np
import pytest
from format_1_fixtures import (
    assert_entries_match,
    assert_searches_match,
    extract_fixture,
    read_checksummed_catalog,
)

from qbli_faiss import Collection, CollectionError, SourceError, UnreadPicturesError
from qbli_faiss.features.registry import get_all_extractors


@pytest.fixture(params=["all_methods", "sharded"])
def fixture(request, tmp_path):
    return extract_fixture(request.param, tmp_path)


@pytest.fixture
def collection(fixture):
    with Collection.open(fixture.collection_path) as collection:
        yield collection


def expect_version_error(column, remedy="qbli rebuild"):
    message = f"column '{column}' has extractor version 1, and this release has version 2.*{remedy}"
    return pytest.raises(CollectionError, match=message)


@pytest.mark.parametrize(
    ("column", "rejected_method", "accepted_method"),
    [
        ("signatures", "signature", "regions"),
        ("signatures", "auto", "regions"),
        ("layouts", "auto", "signature"),
        ("keypoints", "auto", "signature"),
        ("keypoints", "keypoints", "regions"),
        ("regions", "regions", "auto"),
        ("histogram-edges", "histogram-edges", "histogram-median"),
    ],
)
def test_mismatch_rejects_adds_and_searches_of_the_column(
    fixture, collection, monkeypatch, column, rejected_method, accepted_method
):
    monkeypatch.setattr(get_all_extractors()[column], "version", 2)
    image = fixture.originals / "01.jpg"

    with expect_version_error(column):
        collection.search(image, method=rejected_method)
    with expect_version_error(column):
        collection.add(image, "new")

    assert collection.search(image, method=accepted_method)[0].id == "01.jpg"
    assert_entries_match(collection, fixture)


def test_thumbnails_are_rejected_if_their_version_is_not_readable(fixture, collection, monkeypatch):
    monkeypatch.setattr(get_all_extractors()["thumbnails"], "readable_versions", ())

    with expect_version_error("thumbnails"):
        collection.search(fixture.originals / "01.jpg")


def test_add_signatures_checks_only_the_signature_version(collection, monkeypatch):
    signatures = np.ones((1, *collection.settings.shape))
    monkeypatch.setattr(get_all_extractors()["keypoints"], "version", 2)
    collection.add_signatures(["first"], signatures)
    monkeypatch.setattr(get_all_extractors()["signatures"], "version", 2)

    with expect_version_error("signatures"):
        collection.add_signatures(["second"], signatures)


def test_duplicates_rejects_mismatch(collection, monkeypatch):
    monkeypatch.setattr(get_all_extractors()["layouts"], "version", 2)

    with expect_version_error("layouts"):
        collection.duplicates()


def test_rebuild_recomputes_the_column_and_records_its_version(fixture, collection, monkeypatch):
    monkeypatch.setattr(get_all_extractors()["keypoints"], "version", 2)
    loaded_ids = set()

    def load_original(entry):
        loaded_ids.add(entry.id)
        return fixture.originals / entry.source

    collection.rebuild(load=load_original)

    assert loaded_ids == {entry.original_id for entry in collection if entry.source}
    assert_entries_match(collection, fixture)
    assert_searches_match(collection, fixture)
    assert collection.check().ok
    monkeypatch.undo()
    with pytest.raises(CollectionError, match=r"version 2, and this release has version 1\. Upgrade"):
        collection.search(fixture.originals / "01.jpg")


def test_rebuild_does_not_keep_outdated_signatures(fixture, collection, monkeypatch):
    monkeypatch.setattr(get_all_extractors()["signatures"], "version", 2)

    with pytest.raises(UnreadPicturesError, match="signature-only"):
        collection.rebuild(relative_to=fixture.originals)

    # Another shard may have finished its rebuild.
    with expect_version_error("signatures"):
        collection.search(fixture.originals / "01.jpg")


def test_dropping_the_mismatched_method_needs_no_originals(fixture, collection, monkeypatch):
    monkeypatch.setattr(get_all_extractors()["keypoints"], "version", 2)

    collection.rebuild(drop_methods=["keypoints"])

    assert collection.search(fixture.originals / "01.jpg")[0].match


def test_repair_rejects_mismatch(fixture, collection, monkeypatch):
    next(fixture.collection_path.rglob("thumbnails.npy")).unlink()
    monkeypatch.setattr(get_all_extractors()["keypoints"], "version", 2)

    with expect_version_error("keypoints"):
        collection.check(repair=True, relative_to=fixture.originals)

    collection.rebuild(relative_to=fixture.originals, drop_missing=True)
    assert collection.check().ok


def test_export_keeps_recorded_versions_and_import_checks_them(fixture, collection, monkeypatch, tmp_path):
    monkeypatch.setattr(get_all_extractors()["keypoints"], "version", 2)
    collection.export(tmp_path / "export")

    for export_path in (fixture.export_path, tmp_path / "export"):
        with expect_version_error("keypoints", remedy="release that exported it"):
            Collection.import_from(export_path, tmp_path / "imported")

    assert not (tmp_path / "imported").exists()


def test_export_rejects_shards_with_different_versions(monkeypatch, tmp_path):
    fixture = extract_fixture("sharded", tmp_path)
    monkeypatch.setattr(get_all_extractors()["keypoints"], "version", 2)
    with Collection.open(fixture.collection_path / "shards/000") as shard:
        shard.rebuild(relative_to=fixture.originals)

    with pytest.raises(CollectionError, match="different extractor versions"):
        Collection.open(fixture.collection_path).export(tmp_path / "export")


@pytest.mark.parametrize("versions", [[1], {"keypoints": "1"}, None])
def test_import_rejects_malformed_versions(tmp_path, versions):
    header_path = extract_fixture("plain", tmp_path).export_path / "collection.json"
    header_path.write_text(json.dumps(json.loads(header_path.read_text()) | {"extractor_versions": versions}))

    with pytest.raises(SourceError, match="extractor_versions must map"):
        Collection.import_from(header_path.parent, tmp_path / "imported")


def test_new_collection_has_format_2(tmp_path):
    """Release 0.1.0 reads no extractor versions, but rejects format 2 with a request to upgrade."""
    with Collection.create(tmp_path / "collection") as collection:
        collection.export(tmp_path / "export")
        assert collection.info().format_version == 2

    assert json.loads(read_checksummed_catalog(tmp_path / "collection")[b"s"])["format"] == 2
    assert json.loads((tmp_path / "export/collection.json").read_text())["version"] == 2
    assert Collection.import_from(tmp_path / "export", tmp_path / "imported").info().format_version == 2
