"""Access to the files that generate_format_1.py wrote."""

import json
import tarfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import lmdb
import pytest

DATA_DIRECTORY = Path(__file__).parent
FIXTURE_NAMES = ["plain", "all_methods", "sharded", "custom_settings"]


@dataclass(frozen=True)
class Format1Fixture:
    name: str
    collection_path: Path
    export_path: Path
    originals: Path
    queries: Path
    expected: dict


def extract_fixture(name, directory):
    """Extract a writable copy of one collection into `directory`, with its export and the images."""
    prefixes = (f"collections/{name}", f"exports/{name}", "originals", "queries", "expected.json")
    with tarfile.open(DATA_DIRECTORY / "format_1.tar.xz") as archive:
        archive.extractall(directory, (member for member in archive if member.name.startswith(prefixes)))
    return Format1Fixture(
        name=name,
        collection_path=directory / "collections" / name,
        export_path=directory / "exports" / name,
        originals=directory / "originals",
        queries=directory / "queries",
        expected=json.loads((directory / "expected.json").read_text())[name],
    )


def read_catalog(store_path):
    """Return every raw record of a store that no `Collection` has open."""
    with lmdb.open(str(store_path / "catalog"), lock=False, readonly=True) as env, env.begin() as transaction:
        return dict(transaction.cursor())


def read_checksummed_catalog(store_path):
    """Return the records of a format 2 store, after asserting and removing their documented checksums."""
    records = {}
    for key, stored_value in read_catalog(store_path).items():
        records[key] = value = stored_value[: -8 if key == b"s" else -4]
        checksum = zlib.crc32(key + value)
        assert stored_value[len(value) :] == (b"%08x" % checksum if key == b"s" else checksum.to_bytes(4))
    return records


def assert_entries_match(collection, fixture):
    entries = [entry.to_json() for entry in collection]
    assert entries == fixture.expected["entries"]
    for case in fixture.expected["filters"]:
        assert [entry.id for entry in collection.list(**case["options"])] == case["ids"], case


def assert_searches_match(collection, fixture):
    """Compare everything except the verifier's scores."""
    for case in fixture.expected["rankings"]:
        hits = collection.search(fixture.queries / case["query"], 3, method=case["method"])
        expected_ids, expected_distances = zip(*case["hits"], strict=True)
        assert tuple(hit.id for hit in hits) == expected_ids, case
        assert [hit.distance for hit in hits] == pytest.approx(expected_distances, rel=1e-3, abs=1e-4), case
    for case in fixture.expected["matches"]:
        result = collection.search(fixture.queries / case["query"], 3, method=case["method"])
        matches = [hit for hit in result if hit.match]
        assert [hit.id for hit in matches] == [hit["id"] for hit in case["hits"]], case
        for hit, expected in zip(matches, case["hits"], strict=True):
            assert hit.orientation == expected["orientation"], case
            for corner, expected_corner in zip(hit.corners, expected["corners"], strict=True):
                assert corner == pytest.approx(expected_corner, abs=2), case  # pixels
