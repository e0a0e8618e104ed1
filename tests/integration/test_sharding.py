import json
import shutil

import numpy as np
import pytest
from support.commands import invoke_command
from support.images import encode_multipage_tiff, make_random_signatures, make_test_image

from qbli_faiss import (
    ArgumentError,
    Collection,
    CollectionError,
    Item,
    MissingEntryError,
    ShardError,
)
from qbli_faiss.evaluation.degradations import degrade
from qbli_faiss.sharding.manifest import compute_shard_index
from qbli_faiss.sharding.scatter_gather import ShardedSnapshot
from qbli_faiss.sharding.sharded_store import MAX_READ_ATTEMPTS, open_storage
from qbli_faiss.storage.local_store import LocalStore

pytestmark = pytest.mark.usefixtures("disabled_fsync")


def make_items(count=40):
    return [
        Item(f"{index:02}", make_test_image(index), {"n": index} | ({"rare": 1} if index == 7 else {}))
        for index in range(count)
    ]


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    with Collection.create(tmp_path_factory.mktemp("template"), shards=3, step=10) as collection:
        collection.add_many(make_items())
        return collection.path


@pytest.fixture
def sharded_collection(template_directory, tmp_path):
    with Collection.open(shutil.copytree(template_directory, tmp_path / "sharded")) as collection:
        yield collection


def test_search_results_equal_those_of_unsharded_collection(tmp_path):
    unsharded, sharded = (
        Collection.create(tmp_path / str(shard_count), shards=shard_count, methods=["regions", "keypoints"])
        for shard_count in (None, 5)
    )
    rng = np.random.default_rng(0)
    for collection in (unsharded, sharded):
        collection.add_many(make_items())
        collection.remove("05")
    for options in ({}, {"where": {"rare": 1}}, {"where": {"n": {"$gt": 20}}, "exclude": ["30", "33"]}):
        for method in ("signature", "regions"):
            expected = unsharded.search(make_test_image(3), method=method, **options)
            assert sharded.search(make_test_image(3), method=method, **options) == expected
            expected = unsharded.search_like("07", method=method, max_fraction=0.8, **options)
            assert sharded.search_like("07", method=method, max_fraction=0.8, **options) == expected
    for kind in ("page", "photo", "detail"):
        query = degrade(make_test_image(9), kind, rng).image
        hit, expected_score = sharded.search(query)[0], unsharded.search(query)[0].score
        assert (hit.id, hit.match, hit.score) == ("09", True, pytest.approx(expected_score, abs=0.01))
    assert list(sharded) == list(unsharded)
    assert list(sharded.list(where={"rare": 1})) == [unsharded.get("07")]
    with pytest.raises(ArgumentError, match="Did you mean 'rare'"):
        sharded.search(make_test_image(3), where={"rar": 1})


def test_list_is_ordered_across_batches(tmp_path):
    ids = [f"{index:04}" for index in range(2500)]
    with Collection.create(tmp_path / "sharded", shards=4, step=10) as collection:
        assert collection.add_signatures(ids, make_random_signatures(2500, shape=(9, 19))).added == 2500
        assert [entry.id for entry in collection.list(after="0003")] == ids[4:]


def test_writes_are_routed_to_owning_shard(sharded_collection):
    collection = sharded_collection
    collection.add(encode_multipage_tiff(make_test_image(50), make_test_image(51)), "book")
    collection.update("book", {"title": "Book"})
    assert collection.get("book#page=2").metadata == {"title": "Book"}
    with pytest.raises(MissingEntryError):
        collection.remove_many(["00", "01", "02", "none"])
    assert collection.remove_many(["00", "book"]) == 3
    report = collection.sync(make_items(38))
    assert (report.added, report.unchanged, report.removed) == (1, 37, ("38", "39"))
    collection.add(make_test_image(4), "duplicate")
    assert [[entry.id for entry in group] for group in collection.duplicates()] == [["04", "duplicate"]]
    assert (collection.info().shards, collection.info().count) == (3, 39)
    with pytest.raises(CollectionError, match="read-only"):
        Collection.open(collection.path, readonly=True).remove("01")


@pytest.mark.parametrize("shard_count", [None, 3])
def test_remove_many_checks_ids_inside_its_commit(tmp_path, monkeypatch, shard_count):
    collection, ids = Collection.create(tmp_path / "collection", shards=shard_count), list("012345")
    collection.add_signatures(ids, make_random_signatures(6))
    acquire_writer = LocalStore.acquire_writer

    def remove_concurrently_and_acquire(store):
        monkeypatch.undo()
        Collection.open(collection.path).remove("5")
        return acquire_writer(store)

    monkeypatch.setattr(LocalStore, "acquire_writer", remove_concurrently_and_acquire)
    with pytest.raises(MissingEntryError, match="collection has no entry with the id '5'"):
        collection.remove_many(ids)
    assert [entry.id for entry in collection] == ids[:5]
    collection.rebuild()
    assert collection.remove_many(["0", *ids[:5]]) == 5
    assert collection.info().segments == 0


def test_maintenance_operations_cover_all_shards(sharded_collection, tmp_path):
    report = sharded_collection.rebuild(wavelet="haar", load=lambda entry: make_test_image(int(entry.id)))
    assert report.count == 40
    expected = sharded_collection.search(make_test_image(3), method="signature")
    sharded_collection.backup(tmp_path / "backup")
    sharded_collection.export(tmp_path / "export")
    for copy in (
        Collection.open(tmp_path / "backup"),
        Collection.import_from(tmp_path / "export", tmp_path / "resharded", shards=2),
    ):
        assert copy.check().ok
        assert list(copy) == list(sharded_collection)
        assert copy.search(make_test_image(3), method="signature") == expected
    next((sharded_collection.path / "shards/001").rglob("p50.faiss")).write_bytes(b"")
    assert "shards/001" in sharded_collection.check().damage[0]


def test_search_rejects_shards_with_different_settings(sharded_collection):
    Collection.open(sharded_collection.path / "shards/000").rebuild(metric="l2")
    with pytest.raises(CollectionError, match="different settings"):
        sharded_collection.search(make_test_image(3))
    sharded_collection.rebuild(metric="l2")
    assert sharded_collection.search(make_test_image(3))[0].id == "03"


def test_search_restarts_if_candidate_is_removed(sharded_collection, monkeypatch):
    get_value = ShardedSnapshot.get_value

    def remove_candidate_and_get_value(*args):
        monkeypatch.undo()
        sharded_collection.remove("03")
        sharded_collection.rebuild()
        return get_value(*args)

    monkeypatch.setattr(ShardedSnapshot, "get_value", remove_candidate_and_get_value)
    result = sharded_collection.search(make_test_image(3))
    assert result.hits
    assert not any(hit.match or hit.id == "03" for hit in result)


def make_conflicting_reader(collection, conflict_count):
    """Return a reader whose entry is removed between its two queries, in its first `conflict_count` calls."""
    entry_ids = []

    def read_entry_id(snapshot):
        entry_ids.append(f"{len(entry_ids):02}")
        row_id = snapshot.get_row_id(entry_ids[-1])
        if len(entry_ids) <= conflict_count:
            collection.remove(entry_ids[-1])
        return snapshot.get_entries([row_id])[0].id

    return read_entry_id


def test_read_succeeds_on_last_attempt(sharded_collection):
    reader = make_conflicting_reader(sharded_collection, MAX_READ_ATTEMPTS - 1)
    assert open_storage(sharded_collection.path).read(reader) == f"{MAX_READ_ATTEMPTS - 1:02}"


def test_read_fails_after_max_attempts(sharded_collection):
    reader = make_conflicting_reader(sharded_collection, MAX_READ_ATTEMPTS)
    expected_message = f"sharded changed during each of {MAX_READ_ATTEMPTS} read attempts.*entry was removed"
    with pytest.raises(CollectionError, match=expected_message):
        open_storage(sharded_collection.path).read(reader)


def test_search_rejects_missing_shard_unless_allow_partial(sharded_collection, tmp_path):
    missing_shard = (compute_shard_index("03", 3) + 1) % 3
    shutil.rmtree(sharded_collection.path / f"shards/00{missing_shard}")
    make_test_image(3).save(tmp_path / "query.png")
    with pytest.raises(ShardError, match=f"shard {missing_shard} of"):
        Collection.open(sharded_collection.path).search(make_test_image(3))
    assert Collection.open(sharded_collection.path).get("03").metadata == {"n": 3}
    result = json.loads(
        invoke_command(
            "search", sharded_collection.path, tmp_path / "query.png", "--allow-partial", "--json"
        ).stdout
    )
    assert (result["hits"][0]["id"], result["missing_shards"]) == ("03", [missing_shard])


def test_open_collection_follows_retargeted_symlink(sharded_collection, tmp_path):
    Collection.create(tmp_path / "next", shards=2).add(make_test_image(99), "new")
    (tmp_path / "current").symlink_to(sharded_collection.path)
    collection = Collection.open(tmp_path / "current", readonly=True)
    assert len(collection) == 40
    (tmp_path / "link").symlink_to("next")
    (tmp_path / "link").rename(tmp_path / "current")
    assert [hit.id for hit in collection.search(make_test_image(99))] == ["new"]


def test_read_restarts_if_symlink_is_retargeted_to_fewer_shards(sharded_collection, tmp_path):
    with Collection.create(tmp_path / "next", shards=1, step=10) as replacement:
        replacement.add_signatures(["00"], make_random_signatures(1, shape=(9, 19)), [{"n": "new"}])
    (link := tmp_path / "current").symlink_to(sharded_collection.path)

    def retarget_and_read(snapshot):
        link.unlink()
        link.symlink_to("next")
        return snapshot.entry_count, snapshot.find_entries(["00"])[0].metadata

    assert open_storage(link).read(retarget_and_read) == (1, {"n": "new"})
