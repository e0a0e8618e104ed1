"""The first commit to a format 1 catalog adds its checksums, atomically."""

import json
import os
import signal

import numpy as np
import pytest
from format_1_fixtures import (
    assert_entries_match,
    extract_fixture,
    read_catalog,
    read_checksummed_catalog,
)

from qbli_faiss import Collection, DamageError, MissingEntryError
from qbli_faiss.storage import catalog

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture
def fixture(tmp_path):
    return extract_fixture("plain", tmp_path)


def declare_known_field(path):
    """Commit without changing any record."""
    with Collection.open(path) as collection:
        collection.declare("title")


def test_migration_keeps_every_record(fixture):
    old_records = read_catalog(fixture.collection_path)

    declare_known_field(fixture.collection_path)

    records = read_checksummed_catalog(fixture.collection_path)
    assert json.loads(records.pop(b"s")) == json.loads(old_records.pop(b"s")) | {"format": 2}
    assert set(json.loads(records.pop(b"v")).values()) == {1}
    assert records == old_records


def test_migrated_state_gives_its_format_to_the_parser_of_release_0_1_0(fixture):
    declare_known_field(fixture.collection_path)

    text = read_catalog(fixture.collection_path)[b"s"].decode(errors="surrogatepass")

    assert json.JSONDecoder().raw_decode(text)[0]["format"] == 2


def test_rebuild_migrates_every_shard_under_an_open_reader(tmp_path):
    fixture = extract_fixture("sharded", tmp_path)
    with Collection.open(fixture.collection_path, readonly=True) as reader:
        assert reader.info().format_version == 1
        with Collection.open(fixture.collection_path) as collection:
            collection.rebuild()

        assert reader.info().format_version == 2
        assert_entries_match(reader, fixture)
        assert reader.check().ok
    for shard_path in fixture.collection_path.glob("shards/*"):
        assert read_checksummed_catalog(shard_path)


def test_export_of_migrated_collection_imports_with_outdated_entries(fixture, tmp_path):
    declare_known_field(fixture.collection_path)
    with Collection.open(fixture.collection_path) as collection:
        collection.export(tmp_path / "export")

    with Collection.import_from(tmp_path / "export", tmp_path / "imported") as imported:
        assert_entries_match(imported, fixture)
        assert imported.info().outdated == 11


def test_failed_write_and_backup_keep_format_1(fixture, tmp_path):
    expected_records = read_catalog(fixture.collection_path)
    with Collection.open(fixture.collection_path) as collection:
        with pytest.raises(MissingEntryError):
            collection.update("absent", {})
        assert collection.check(repair=True).ok
        collection.backup(tmp_path / "backup")

    assert read_catalog(fixture.collection_path) == read_catalog(tmp_path / "backup") == expected_records


def test_killed_migration_leaves_format_1(fixture):
    expected_records = read_catalog(fixture.collection_path)
    if not (process_id := os.fork()):
        try:
            compute_checksum = catalog.compute_checksum
            catalog.compute_checksum = lambda key, value: (
                os.kill(os.getpid(), signal.SIGKILL) if key[:1] == b"t" else compute_checksum(key, value)
            )
            declare_known_field(fixture.collection_path)
        finally:
            os._exit(0)

    assert os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]) == -signal.SIGKILL
    assert read_catalog(fixture.collection_path) == expected_records
    declare_known_field(fixture.collection_path)
    assert read_checksummed_catalog(fixture.collection_path).keys() == {*expected_records, b"v"}


def test_neither_migration_nor_repair_accepts_corrupt_metadata(fixture):
    data_path = fixture.collection_path / "catalog/data.mdb"
    data_path.write_bytes(corrupt_data := data_path.read_bytes().replace(b'"year":1901', b'"year":1801'))

    with Collection.open(fixture.collection_path) as collection:
        report = collection.check(repair=True)
        with pytest.raises(DamageError, match="posting lists do not match"):
            collection.add_signatures(["new"], np.ones((1, *collection.settings.shape)))

    assert (report.ok, report.repaired) == (False, ())
    assert data_path.read_bytes() == corrupt_data
