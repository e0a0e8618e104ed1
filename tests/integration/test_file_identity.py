"""One entry for one file, whichever id a later ingestion would give it."""

import shutil
import zipfile
from unittest.mock import Mock

import pytest
from support.images import encode_image, encode_multipage_tiff, make_test_image

from qbli_faiss import Collection, Item
from qbli_faiss.ingest import source_index
from qbli_faiss.sources import archive


def make_png(seed):
    return encode_image(make_test_image(seed, (64 + seed, 48)))


def write_source(path, contents):
    """Write a zip archive if `path` has that suffix, or else a directory."""
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as zip_file:
            for name, data in contents.items():
                zip_file.writestr(name, data)
    else:
        path.mkdir(exist_ok=True)
        for name, data in contents.items():
            (path / name).write_bytes(data)
    return path


def write_rows(directory, *rows):
    (directory / "rows.csv").write_text("\n".join(["path,id,title", *rows]), "utf-8")
    return directory / "rows.csv"


def get_metadata(collection):
    return {entry.id: entry.metadata for entry in collection}


def get_counts(report):
    return report.added, report.updated, report.unchanged, report.failed, report.removed


@pytest.fixture
def scans(tmp_path):
    return write_source(tmp_path / "scans", {"a.png": make_png(0)})


@pytest.mark.parametrize(
    ("name", "shards", "is_relative"),
    [("scans", None, False), ("scans", 3, True), ("scans.zip", None, True), ("scans.zip", 3, False)],
)
def test_corrected_row_renames_entry_and_later_adds_keep_it(tmp_path, name, shards, is_relative):
    pages = [make_test_image(seed, (64, 48)) for seed in range(3)]
    source = write_source(tmp_path / name, {"a.tif": encode_multipage_tiff(*pages[:2])})
    options = {"relative_to": tmp_path} if is_relative else {}
    default_id = f"{name}/a.tif" if is_relative else f"{source}/a.tif"
    with Collection.create(tmp_path / "collection", shards=shards) as collection:
        collection.add_many(source, metadata_file=write_rows(tmp_path, "a.tiff,A,Vase"), **options)
        collection.update(default_id, {"room": 1})
        collection.update(f"{default_id}#page=2", {"side": "back"})

        rows = write_rows(tmp_path, "a.tif,A,Vase")
        for dry_run in (True, False):
            report = collection.add_many(source, metadata_file=rows, prune=True, dry_run=dry_run, **options)
            assert get_counts(report) == (0, 1, 0, 0, ())
            assert (default_id in collection) == dry_run
        expected = {"A": {"room": 1, "title": "Vase"}, "A#page=2": {"side": "back", "title": "Vase"}}
        assert get_metadata(collection) == expected

        for report in (
            collection.add_many(source, **options),
            collection.add_many(source),
            collection.add_many(source, prune=True, dry_run=True, **options),
            collection.sync(source, **options),
        ):
            assert get_counts(report) == (0, 0, 1, 0, ())
        write_source(source, {"a.tif": encode_multipage_tiff(*pages)})
        assert get_counts(collection.add_many(source, **options)) == (0, 1, 0, 0, ())
        assert get_metadata(collection) == expected | {"A#page=3": expected["A"]}
        assert collection.get("A").source == default_id and collection.check().ok


def test_explicit_ids_of_one_file_are_all_kept_and_updated(collection, scans):
    for id in (str(scans / "a.png"), "A", "B"):
        collection.add(scans / "a.png", id, {"id": id})
    expected = get_metadata(collection)
    write_source(scans, {"a.png": make_png(1)})
    assert get_counts(collection.sync(scans, force=True)) == (0, 3, 0, 0, ())
    assert get_metadata(collection) == expected and [entry.width for entry in collection] == [65] * 3


def test_row_merges_existing_duplicate(collection, scans, tmp_path):
    collection.add(scans / "a.png", metadata={"room": 1})
    collection.add(scans / "a.png", "A", {"title": "Vase"})
    collection.add_many(scans, metadata_file=write_rows(tmp_path, "a.png,A,Vase"))
    assert get_metadata(collection) == {"A": {"room": 1, "title": "Vase"}}


def test_row_without_id_adds_fields_to_existing_entry(collection, scans, tmp_path):
    collection.add(scans / "a.png", "A", {"room": 1})
    rows = write_rows(tmp_path, "a.png,,Vase")
    assert [collection.add_many(scans, metadata_file=rows).updated for _ in range(2)] == [1, 0]
    assert get_metadata(collection) == {"A": {"room": 1, "title": "Vase"}}


def test_failed_rename_keeps_entry(collection, scans, tmp_path):
    id = collection.add(scans / "a.png", metadata={"room": 1})
    write_source(scans, {"a.png": b""})
    report = collection.sync(scans, metadata_file=write_rows(tmp_path, "a.png,A,Vase"), force=True)
    assert report.failed == 1 and get_metadata(collection) == {id: {"room": 1}}


@pytest.mark.parametrize("name", ["scans", "scans.zip"])
def test_row_moved_to_another_file_requires_replace(collection, tmp_path, name):
    source = write_source(tmp_path / name, {"a.png": make_png(0), "b.png": make_png(1)})
    collection.add_many(source, metadata_file=write_rows(tmp_path, "a.png,A,Vase"), relative_to=source)
    rows = write_rows(tmp_path, "b.png,A,Vase")
    for replace, expected in [(False, {"A": 64, "b.png": 65}), (True, {"A": 65, "a.png": 64})]:
        report = collection.add_many(source, metadata_file=rows, relative_to=source, replace=replace)
        assert report.failed == (not replace)
        assert {entry.id: entry.width for entry in collection} == expected


def test_relative_to_renames_entry_and_omitting_it_does_not(collection, scans):
    collection.add(scans / "a.png", metadata={"room": 1})
    collection.add_many(scans, relative_to=scans)
    assert collection.add(scans / "a.png") == "a.png"
    assert get_metadata(collection) == {"a.png": {"room": 1}}


@pytest.mark.parametrize("is_mounted", [True, False])
def test_same_relative_path_under_other_root_is_another_file(collection, scans, tmp_path, is_mounted):
    collection.add(scans / "a.png", "A", relative_to=scans)
    other_root = write_source(tmp_path / "other", {"a.png": make_png(1)})
    if not is_mounted:
        shutil.rmtree(scans)
    collection.add_many(other_root, relative_to=other_root, prune=True, force=True)
    assert {entry.id: entry.width for entry in collection} == {"A": 64, "a.png": 65}


def test_copied_root_keeps_assigned_id(collection, scans, tmp_path):
    collection.add(scans / "a.png", "A", relative_to=scans)
    new_root = write_source(tmp_path / "copy", {"a.png": make_png(0)})
    collection.add_many(new_root, relative_to=new_root)
    assert [entry.id for entry in collection] == ["A"]


def test_collection_is_scanned_once_and_only_for_new_default_ids(collection, tmp_path, monkeypatch):
    scans = write_source(tmp_path / "scans", {f"{seed}.png": make_png(seed) for seed in range(4)})
    scan = Mock(wraps=source_index.ScanFileEntriesRequest)
    monkeypatch.setattr(source_index, "ScanFileEntriesRequest", scan)
    collection.add(scans / "0.png")
    collection.add_many([Item("A", scans / "0.png")])
    assert scan.call_count == 0
    for _ in range(2):
        collection.add_many(scans)
    assert scan.call_count == 1


@pytest.mark.parametrize("is_relative", [False, True])
def test_entries_with_cp437_names_stay_readable_and_are_renamed(
    collection, tmp_path, monkeypatch, is_relative
):
    source = write_source(tmp_path / "a.zip", {"cafXX.png": make_png(0), "thXX.png": make_png(1)})
    source.write_bytes(source.read_bytes().replace(b"XX.png", "é.png".encode()))
    options, prefix = ({"relative_to": tmp_path}, "a.zip") if is_relative else ({}, source)
    with monkeypatch.context() as patch:  # Decodes names as format 1 entries have them.
        patch.setattr(archive, "_decode_zip_name", lambda info: info.filename)
        collection.add_many(source, metadata_file=write_rows(tmp_path, "th├⌐.png,T,Tea"), **options)
    collection.update(f"{prefix}/caf├⌐.png", {"room": 1})
    assert [collection.original(entry.id, 100).width for entry in collection] in ([64, 65], [65, 64])

    assert get_counts(collection.add_many(source, prune=True, **options)) == (0, 2, 0, 0, ())
    assert get_metadata(collection) == {f"{prefix}/café.png": {"room": 1}, "T": {"title": "Tea"}}
    assert collection.get("T").source == f"{prefix}/thé.png"
