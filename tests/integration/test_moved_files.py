"""Files that were moved or renamed keep their entries."""

import shutil

import pytest
from support.images import encode_multipage_tiff, make_test_image

from qbli_faiss import Collection, Item


@pytest.fixture
def old_directory(tmp_path):
    (directory := tmp_path / "old").mkdir()
    for seed in range(2):
        make_test_image(seed).save(directory / f"{seed}.png")
    return directory


def get_entries(collection, root):
    return {
        e.id.removeprefix(f"{root}/"): (e.source.removeprefix(f"{root}/"), e.metadata) for e in collection
    }


@pytest.mark.parametrize("shards", [None, 2])
@pytest.mark.parametrize("is_relative", [False, True])
def test_renamed_directory_keeps_metadata_and_assigned_ids(old_directory, tmp_path, shards, is_relative):
    options = {"relative_to": tmp_path} if is_relative else {}
    shutil.copy(old_directory / "0.png", old_directory / "copy.png")
    (old_directory / "book.tif").write_bytes(encode_multipage_tiff(make_test_image(2), make_test_image(3)))
    with Collection.create(tmp_path / "collection", shards=shards) as collection:
        for name in ("0.png", "copy.png", "book.tif"):
            collection.add(old_directory / name, None, {"name": name}, **options)
        collection.add(old_directory / "1.png", "C.1", {"title": "Vase"}, **options)
        new_directory = old_directory.rename(tmp_path / "new")
        (new_directory / "1.png").rename(new_directory / "vase.png")

        report = collection.sync(new_directory, **options)

        assert (report.added, report.updated, report.removed, report.failures) == (0, 4, (), ())
        assert get_entries(collection, tmp_path) == {
            "C.1": ("new/vase.png", {"title": "Vase"}),
            "new/book.tif#page=2": ("new/book.tif", {"name": "book.tif"}),
            **{f"new/{name}": (f"new/{name}", {"name": name}) for name in ("0.png", "copy.png", "book.tif")},
        }
        assert collection.add_many(new_directory, **options).unchanged == 4


def test_copy_is_a_new_entry(collection, old_directory, tmp_path):
    collection.add_many(old_directory)
    assert collection.add_many(shutil.copytree(old_directory, tmp_path / "copy")).added == 2
    assert len(collection) == 4


def test_file_that_fits_two_entries_takes_neither(collection, old_directory, tmp_path):
    collection.add_many(
        [old_directory / "0.png", shutil.copy(old_directory / "0.png", tmp_path / "copy.png")]
    )
    (tmp_path / "copy.png").unlink()
    assert collection.add_many([(old_directory / "0.png").rename(tmp_path / "other.png")]).added == 1
    assert len(collection) == 3


def test_assigned_id_follows_only_the_same_content(collection, old_directory, tmp_path):
    for name, seed in (("a", 0), ("b", 1)):
        make_test_image(seed).save(old_directory / f"{name}.bmp")
    collection.add_many(Item(name, old_directory / f"{name}.bmp") for name in "ab")
    new_directory = old_directory.rename(tmp_path / "new")
    make_test_image(2).save(new_directory / "b.bmp")

    report = collection.add_many(Item(name, new_directory / f"{name}.bmp") for name in "ab")

    assert report.updated == 1 and "already has the source" in str(report.failures[0].error)
    assert get_entries(collection, tmp_path) == {"a": ("new/a.bmp", {}), "b": ("old/b.bmp", {})}


def test_scan_continues_across_reads(collection, old_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("qbli_faiss.ingest.source_index.MAX_BATCHES_PER_READ", 1)
    for seed in range(2, 5):
        make_test_image(seed).save(old_directory / f"{seed}.png")
    collection.add_many(old_directory)
    assert collection.add_many(old_directory.rename(tmp_path / "new")).updated == len(collection) == 5
