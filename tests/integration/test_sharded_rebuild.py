"""A rebuild changes all shards or none."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from qbli_faiss import Collection, CollectionError, Item, UnreadPicturesError, signatures
from qbli_faiss.sharding.manifest import compute_shard_index
from qbli_faiss.sharding.shard_store import ShardStore
from qbli_faiss.sharding.sharded_store import ShardedStore

IDS = list("012345")
MISSING_IDS = ["0", "1"]
SHARD_FILE_NAMES = {"catalog", "segments"}


def make_image(id):
    return np.random.default_rng(int(id)).integers(0, 256, (24, 24), np.uint8)


def load_original(entry):
    return make_image(entry.id)


def load_unless_missing(entry):
    if entry.id in MISSING_IDS:
        raise FileNotFoundError(entry.id)
    return make_image(entry.id)


def search_ids(collection, id, **options):
    """Return the ids of all hits, after checking that the first is `id` at distance 0."""
    vector = signatures(make_image(id), levels=collection.settings.levels, step=10)[4]
    hits = collection.search_signature(vector, 50, 100, **options)
    assert (hits[0].id, hits[0].distance) == (id, 0)
    return sorted(hit.id for hit in hits)


def get_shard_settings(path):
    return {Collection.open(shard_path).settings for shard_path in path.glob("shards/*")}


def interrupt_after_install(collection, monkeypatch, shard_name, **settings):
    """Leave a committed rebuild that only the shards up to `shard_name` have installed."""
    finish_rebuild = ShardStore.finish_rebuild

    def finish_and_interrupt(store, *args, **options):
        finish_rebuild(store, *args, **options)
        if store.path.name == shard_name:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ShardStore, "finish_rebuild", finish_and_interrupt)
        collection.rebuild(**settings)


@pytest.fixture
def collection(tmp_path):
    assert {compute_shard_index(id, 3) for id in IDS} == {0, 1, 2}
    assert len({compute_shard_index(id, 3) for id in MISSING_IDS}) == 2
    with Collection.create(tmp_path / "sharded", shards=3, step=10) as collection:
        collection.add_many(Item(id, make_image(id)) for id in IDS)
        yield collection


@pytest.mark.parametrize("options", [{"levels": 4}, {"methods": ["regions"]}, {"levels": 4, "refresh": True}])
def test_failed_rebuild_changes_no_shard_and_resumes(collection, options):
    expected_settings, loaded_ids = collection.settings, []
    with pytest.raises(UnreadPicturesError, match="sharded is unchanged: 2 originals") as exception_info:
        collection.rebuild(**options, load=load_unless_missing)
    assert sorted(failure.name for failure in exception_info.value.failures) == MISSING_IDS
    assert get_shard_settings(collection.path) == {expected_settings}
    assert search_ids(collection, "0") == IDS

    collection.rebuild(**options, load=lambda entry: loaded_ids.append(entry.id) or make_image(entry.id))
    assert sorted(loaded_ids) == MISSING_IDS
    assert get_shard_settings(collection.path) == {collection.settings} != {expected_settings}


@pytest.mark.parametrize("options", [{"metric": "l2"}, {"methods": ["regions"], "refresh": True}])
def test_rebuild_changes_no_shard_if_one_is_corrupt(collection, options):
    collection.rebuild()
    expected_settings = collection.settings
    next(collection.path.glob("shards/002/segments/*/p10.faiss")).write_bytes(b"")
    with pytest.raises(CollectionError, match="p10"):
        collection.rebuild(**options, load=load_original)
    assert get_shard_settings(collection.path) == {expected_settings}


def test_every_crash_state_is_entirely_old_or_new(collection, tmp_path, monkeypatch):
    collection.rebuild()
    reader, crash_paths, observed_levels = Collection.open(collection.path, readonly=True), [], []
    expected_ids = {6: IDS, 4: IDS[2:]}
    rename = os.rename

    def copy_and_rename(source, destination):
        if "staging" not in str(source):
            crash_paths.append(shutil.copytree(collection.path, tmp_path / f"crash{len(crash_paths)}"))
            assert search_ids(reader, "3") == expected_ids[reader.settings.levels]
        rename(source, destination)

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", copy_and_rename)
        report = collection.rebuild(levels=4, load=load_unless_missing, drop_missing=True)
    assert (report.count, sorted(failure.name for failure in report.dropped)) == (4, MISSING_IDS)

    for path in crash_paths:
        with Collection.open(path, readonly=True) as crashed:
            observed_levels.append(levels := crashed.settings.levels)
            assert search_ids(crashed, "3") == [entry.id for entry in crashed] == expected_ids[levels]
            assert (crashed.info().count, "0" in crashed) == (len(expected_ids[levels]), levels == 6)
        with Collection.open(path) as recovered:
            recovered.declare(["year"])
            assert {settings.levels for settings in get_shard_settings(path)} == {levels}
            assert search_ids(recovered, "3") == expected_ids[levels] and recovered.check().ok
            assert not list(path.glob("shards/*/*prepared*"))
    # The log record, two renames in each prepare and the commit precede the installations.
    assert observed_levels == [6] * 8 + [4] * 3
    assert {path.name for path in collection.path.glob("shards/*/*")} == SHARD_FILE_NAMES


def test_write_between_prepare_and_commit_is_kept(collection, monkeypatch):
    other, writer_is_blocked, futures = Collection.open(collection.path), threading.Event(), []

    def signal_and_resolve(*args):
        writer_is_blocked.set()
        ShardedStore.resolve_rebuilds(other._store, *args)

    def write_to_every_shard():
        other.remove_many(["0", "1"])
        other.add_many(Item(id, make_image(id)) for id in "6789")

    def write_after_prepare(completed_count, _):
        if completed_count == 3:
            futures.append(thread_pool.submit(write_to_every_shard))
            assert writer_is_blocked.wait(60)

    monkeypatch.setattr(other._store, "resolve_rebuilds", signal_and_resolve)
    with ThreadPoolExecutor(1) as thread_pool:
        collection.rebuild(levels=4, load=load_original, progress=write_after_prepare)
        futures[0].result()
    assert (collection.settings.levels, search_ids(collection, "7")) == (4, list("23456789"))


def test_backup_and_export_contain_committed_rebuild(collection, tmp_path, monkeypatch):
    interrupt_after_install(collection, monkeypatch, "000", levels=4, load=load_original)
    with Collection.open(collection.path, readonly=True) as reader:
        reader.backup(tmp_path / "backup")
        reader.export(tmp_path / "export")
    for copy in (
        Collection.open(tmp_path / "backup"),
        Collection.import_from(tmp_path / "export", tmp_path / "new"),
    ):
        assert (copy.settings.levels, search_ids(copy, "3")) == (4, IDS)


def test_partial_search_reads_committed_rebuild_without_leader(collection, monkeypatch):
    interrupt_after_install(collection, monkeypatch, "001", metric="l2")
    shutil.rmtree(collection.path / "shards/000")
    expected_ids = [id for id in IDS if compute_shard_index(id, 3) != 0]
    reader = Collection.open(collection.path, readonly=True)
    result = reader.search_signature(np.zeros(19), 50, allow_partial=True)
    assert (sorted(hit.id for hit in result), result.missing_shards) == (expected_ids, (0,))


def test_rebuild_recovers_shards_with_different_settings(collection):
    Collection.open(collection.path / "shards/001").rebuild(levels=4, load=load_original)
    with pytest.raises(CollectionError, match=r"levels is 4 or 6\. Rebuild with an explicit levels"):
        collection.rebuild()
    collection.rebuild(levels=4, load=load_original)
    assert (collection.settings.levels, search_ids(collection, "3")) == (4, IDS)
