import json
import shutil

import numpy as np
import pytest
from support.images import encode_multipage_tiff, make_test_image

from qbli_faiss import Item, MissingEntryError, PruneRefusedError
from qbli_faiss.ingest import worker


def make_items(indices):
    return (
        Item(str(index), lambda index=index: make_test_image(index), {"n": index}, version=1)
        for index in indices
    )


def test_sync_removes_unlisted_entries_without_fetching_unchanged(collection, monkeypatch):
    collection.sync(make_items(range(20)))
    monkeypatch.setattr(worker, "fetch_image", None)
    report = collection.sync(make_items(range(2, 20)))
    assert (report.unchanged, report.removed, len(collection)) == (18, ("0", "1"), 18)


def test_sync_removes_nothing_on_item_or_listing_error(collection):
    def iter_items_then_fail():
        yield from make_items(range(19))
        raise ConnectionError

    collection.sync(make_items(range(20)))
    with pytest.raises(ConnectionError):
        collection.sync(iter_items_then_fail())
    report = collection.sync(
        [*make_items(range(18)), Item("18", b"invalid"), Item("19", make_test_image(19), {"a": object()})]
    )
    assert (report.failed, report.removed, len(collection)) == (2, (), 20)


def test_sync_requires_force_above_max_prune_fraction(collection):
    collection.sync(make_items(range(20)))
    with pytest.raises(PruneRefusedError, match="3 of its 21") as exception_info:
        collection.sync(make_items(range(3, 21)))
    assert (exception_info.value.report.added, len(collection)) == (1, 21)
    assert len(collection.sync([], force=True).removed) == 21


def test_sync_keeps_concurrently_added_entry(collection):
    def iter_items():
        yield from make_items(range(20))
        collection.add(make_test_image(50), "concurrent")

    assert not collection.sync(iter_items()).removed


def test_prune_removes_only_entries_under_listed_sources(collection, image_directory, qbli, tmp_path):
    (image_directory / "book.tif").write_bytes(
        encode_multipage_tiff(make_test_image(20), make_test_image(21))
    )
    sibling_directory = shutil.copytree(image_directory, tmp_path / "scans2")
    collection.add_many([image_directory, sibling_directory, *make_items([1])])
    (image_directory / "00.png").unlink()
    (image_directory / "01.png").write_bytes(b"")
    (sibling_directory / "05.png").unlink()
    make_test_image(30).save(image_directory / "new.png")
    for flags in (["--dry-run"], []):
        report = json.loads(
            qbli(
                "add", collection.path, image_directory, "--prune", "--json", *flags, status=int(not flags)
            ).stdout
        )
        assert (report["removed"], report["added"], len(collection)) == (
            [str(image_directory / "00.png")],
            1,
            29,
        )
        assert (str(image_directory / "00.png") in collection) == bool(flags)


@pytest.mark.parametrize("has_empty_mount_point", [False, True])
def test_prune_removes_nothing_from_unmounted_volume(
    collection, image_directory, qbli, has_empty_mount_point
):
    collection.add_many(image_directory)
    collection.add_signatures(range(200), np.zeros((200, *collection.settings.shape)))
    shutil.rmtree(image_directory)
    if has_empty_mount_point:
        image_directory.mkdir()
    qbli("add", collection.path, image_directory, "--prune", status=1)
    assert len(collection) == 212


def test_prune_keeps_relative_sources_of_other_root(collection, image_directory, tmp_path):
    (other_root := tmp_path / "other").mkdir()
    make_test_image(40).save(other_root / "other.png")
    collection.add_many(other_root, relative_to=other_root)
    collection.add_many(image_directory, relative_to=image_directory)
    (image_directory / "00.png").unlink()
    assert collection.add_many(image_directory, relative_to=image_directory, prune=True).removed == (
        "00.png",
    )


def test_remove_many_is_atomic(collection):
    collection.add_many(make_items(range(3)))
    with pytest.raises(MissingEntryError, match="'7'"):
        collection.remove_many(["0", "7"])
    assert collection.remove_many(["0", "0", "2"]) == 2 and len(collection) == 1
