"""This release writes the keys and file names of format 1, whatever the Python fields are called."""

import json

import pytest
from format_1_fixtures import extract_fixture, read_catalog, read_checksummed_catalog

from qbli_faiss import Collection
from qbli_faiss.models.settings import Settings
from qbli_faiss.schema import get_extractor_versions, serialize_settings
from qbli_faiss.storage.serialization import compute_staging_digest

SETTINGS_KEYS = ["metric", "wavelet", "levels", "step", "methods", "colours"]
EXTRACTOR_VERSIONS = {
    "signatures": 1,
    "thumbnails": 1,
    "layouts": 1,
    "regions": 1,
    "histogram-median": 1,
    "histogram-edges": 1,
    "histogram-laplacian": 1,
    "keypoints": 1,
}


@pytest.fixture
def fixture(tmp_path):
    return extract_fixture("all_methods", tmp_path)


@pytest.fixture
def imported_path(fixture, tmp_path):
    """A collection that this release wrote from the fixture's export."""
    Collection.import_from(fixture.export_path, tmp_path / "imported").close()
    return tmp_path / "imported"


def test_state_record_has_exact_keys(fixture, imported_path):
    catalog = read_checksummed_catalog(imported_path)
    state, old_state = json.loads(catalog[b"s"]), json.loads(read_catalog(fixture.collection_path)[b"s"])

    assert " ".join(state) == "settings columns segments pending roots count next_row next_segment format"
    assert list(state["settings"]) == SETTINGS_KEYS
    assert state["segments"] == [{"name": "000001", "first_row": 0, "rows": 12, "deleted": 0}]
    assert (old_state["format"], state["format"]) == (1, 2)
    for key in ("settings", "columns", "roots", "count"):
        assert state[key] == old_state[key]
    assert {column["kind"]: list(column) for column in state["columns"]} == {
        "blobs": ["name", "kind"],
        "codes": ["name", "record_bytes", "kind"],
        "points": ["name", "kind"],
        "vectors": ["name", "indexes", "length", "metric", "kind"],
    }
    assert json.loads(catalog[b"v"]) == EXTRACTOR_VERSIONS


def test_first_new_thumbnail_records_version_2_and_the_outdated_rows(fixture, imported_path):
    assert b"o" not in read_catalog(imported_path)
    with Collection.open(imported_path) as collection:
        collection.add(fixture.originals / "03.jpg", "new")

    catalog = read_checksummed_catalog(imported_path)

    assert json.loads(catalog[b"s"])["format"] == 2
    assert json.loads(catalog[b"v"]) == EXTRACTOR_VERSIONS | {"thumbnails": 2}
    assert catalog[b"o"] == bytes([0b11111111, 0b10110000])  # Row 9 has only signatures, and row 12 is new.


def test_entry_records_and_id_keys_are_unchanged(fixture, imported_path):
    new, old = read_checksummed_catalog(imported_path), read_catalog(fixture.collection_path)

    assert {new[key] for key in new if key[:1] == b"e"} == {old[key] for key in old if key[:1] == b"e"}
    assert {key for key in new if key[:1] in b"if"} == {key for key in old if key[:1] in b"if"}


def test_file_names_are_unchanged(fixture, imported_path):
    new_names, old_names = (
        {str(path.relative_to(root)) for path in root.rglob("*")}
        for root in (imported_path, fixture.collection_path)
    )

    assert new_names == old_names
    assert {"segments/000001/layouts.signs.npy", "segments/000001/layouts.owners.npy"} <= new_names


def test_shard_manifest_has_exact_keys(tmp_path):
    Collection.create(tmp_path / "sharded", shards=2).close()

    manifest = json.loads((tmp_path / "sharded/shards.json").read_text())

    assert manifest == {"shards": 2, "key": manifest["key"], "format": 1}
    assert sorted(path.name for path in (tmp_path / "sharded/shards").iterdir()) == ["000", "001"]


def test_export_has_exact_keys(fixture, tmp_path):
    with Collection.open(fixture.collection_path) as collection:
        collection.export(tmp_path / "export")

    header = json.loads((tmp_path / "export/collection.json").read_text())
    entry = json.loads((tmp_path / "export/entries.jsonl").read_text().splitlines()[0])

    assert list(header) == ["version", "count", "settings", "extractor_versions", "fields", "roots"]
    assert list(header["settings"]) == SETTINGS_KEYS
    assert header["extractor_versions"] == EXTRACTOR_VERSIONS
    assert " ".join(entry) == "id metadata source width height page pages version size mtime_ns digest"


def test_staging_digest_is_stable_and_depends_on_extractor_versions():
    record, versions = serialize_settings(Settings()), dict.fromkeys(get_extractor_versions(Settings()), 1)

    assert compute_staging_digest(record, versions) == "6e3762332388e9f3"
    assert compute_staging_digest(record, versions | {"layouts": 2}) != "6e3762332388e9f3"
