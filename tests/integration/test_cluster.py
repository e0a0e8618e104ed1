import dataclasses
import inspect
import io
import json
import pickle
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
from support.commands import invoke_command
from support.images import encode_image, make_random_signatures, make_test_image

from qbli_faiss import (
    Collection,
    CollectionError,
    DamageError,
    Item,
    MissingEntryError,
    ShardError,
    UnreadPicturesError,
)
from qbli_faiss.cluster import connection, executor, shard_actor, wire_format
from qbli_faiss.deadline import deadline_scope
from qbli_faiss.ingest import batch_writer
from qbli_faiss.sharding import sharded_store
from qbli_faiss.sharding.manifest import compute_shard_index
from tools.benchmarks.local_cluster import LocalCluster, wait_until

ITEM_COUNT = 96


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start_workers(0, 1)
        yield cluster


@pytest.fixture(scope="module")
def items():
    """Items with lazily loaded images, which the pipeline groups into tasks of 16."""
    return [
        Item(f"{index:03}", partial(bytes, encode_image(make_test_image(index), "JPEG")), {"n": index})
        for index in range(ITEM_COUNT)
    ]


@pytest.fixture
def remote_collection(cluster, tmp_path):
    with Collection.create(tmp_path / "sharded", shards=4, scheduler=cluster.address) as collection:
        yield collection


def find_pickled_globals(payload):
    """Return the classes and functions that a pickle refers to."""
    pickled_globals = set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            pickled_globals.add(value := super().find_class(module, name))
            return value

    RecordingUnpickler(io.BytesIO(payload)).load()
    return pickled_globals


def test_shard_requests_are_frozen_dataclasses_in_standard_pickle(cluster, items, tmp_path, monkeypatch):
    pickled_globals = set()

    def serialize_and_record(requests):
        payload = wire_format.serialize_message(requests)
        pickled_globals.update(find_pickled_globals(payload))
        return payload

    monkeypatch.setattr(executor, "serialize_message", serialize_and_record)
    options = {"shards": 2, "methods": ["keypoints"], "scheduler": cluster.address}
    with Collection.create(tmp_path / "sharded", **options) as collection:
        collection.add_many(items[:12])
        collection.sync(items[:11])
        collection.add_signatures(["signature-only"], make_random_signatures(1))
        collection.declare(["year"])
        collection.update("001", {"year": 1900})
        collection.remove("002")
        collection.search(make_test_image(99), where={"n": {"$gt": 0}}, exclude=["003"])
        collection.search_like("004", method="signature", max_fraction=0.8)
        collection.rebuild(metric="l2")
        collection.backup(tmp_path / "backup")
        assert collection.check().ok
        assert len(list(collection)) == collection.info().count == 11

    request_classes = {
        value for value in pickled_globals if inspect.isclass(value) and "__call__" in vars(value)
    }
    assert {"ReadRequest", "BroadcastRequest", "PartitionRequest"} <= {
        cls.__name__ for cls in request_classes
    }
    for cls in request_classes:
        assert dataclasses.is_dataclass(cls) and cls.__dataclass_params__.frozen, cls
    # A function here is a callback, a method reference or a cloudpickle payload. NumPy's rebuild its arrays.
    functions = {value for value in pickled_globals if not inspect.isclass(value)}
    assert not [function for function in functions if not function.__module__.startswith("numpy")]


def test_rebuild_runs_load_closure_on_workers(remote_collection):
    class DownloadError(Exception):
        pass

    images = {str(index): encode_image(make_test_image(index), "PNG") for index in range(6)}

    def download_image(entry_id):
        if entry_id == "5":
            raise DownloadError("status 503")
        return images[entry_id]

    remote_collection.add_many(Item(entry_id, image) for entry_id, image in images.items())
    report = remote_collection.rebuild(
        levels=4, load=lambda entry: download_image(entry.id), drop_missing=True
    )
    assert (report.count, remote_collection.settings.levels) == (5, 4)
    assert [failure.name for failure in report.dropped] == ["5"]
    assert "status 503" in str(report.dropped[0].error)


def test_failed_rebuild_leaves_remote_shards_unchanged(remote_collection, items):
    remote_collection.add_many(items[:8])
    images = {item.id: item.image for item in items[:7]}
    with pytest.raises(UnreadPicturesError) as exception_info:
        remote_collection.rebuild(levels=4, load=lambda entry: images.get(entry.id, bytes)())
    assert [failure.name for failure in exception_info.value.failures] == ["007"]
    assert remote_collection.settings.levels == 6
    with pytest.raises(MissingEntryError, match="unknown"):
        remote_collection.remove_many(["000", "001", "002", "unknown"])
    assert remote_collection.remove_many(["000", "001", "002"]) == 3


def test_write_from_another_client_waits_for_rebuild(cluster, remote_collection, tmp_path, monkeypatch):
    remote_collection.add_signatures(list("abcdefgh"), make_random_signatures(8))
    other_path = shutil.copytree(remote_collection.path, tmp_path / "other-machine")
    writer_is_blocked = threading.Event()
    run_on_leader = remote_collection._store._run_on_leader

    with (
        Collection.open(other_path, scheduler=cluster.address) as other,
        ThreadPoolExecutor(1) as thread_pool,
    ):
        resolve_rebuilds, futures = other._store.resolve_rebuilds, []

        def signal_and_resolve(*args):
            writer_is_blocked.set()
            resolve_rebuilds(*args)

        def write_before_commit(request):
            if getattr(request, "commit", False):
                futures.append(
                    thread_pool.submit(other.add_signatures, ["new"], make_random_signatures(1, 1))
                )
                assert writer_is_blocked.wait(60)
                time.sleep(0.5)  # A writer that ignored the lock would abort the rebuild meanwhile.
                assert other.settings.metric == "l1"
            return run_on_leader(request)

        monkeypatch.setattr(other._store, "resolve_rebuilds", signal_and_resolve)
        monkeypatch.setattr(remote_collection._store, "_run_on_leader", write_before_commit)
        remote_collection.rebuild(metric="l2")
        assert futures[0].result().added == 1
        assert (other.settings.metric, len(other)) == ("l2", 9)
        assert other.search_signature(make_random_signatures(1, 1)[0, 0], 1)[0].id == "new"


def test_search_names_or_skips_shards_of_frozen_worker(cluster, remote_collection, monkeypatch):
    ids, signatures = list("abcdefgh"), make_random_signatures(8)
    remote_collection.add_signatures(ids, signatures)
    even_shard_ids = {id for id in ids if compute_shard_index(id, 4) % 2 == 0}

    def search_partially(collection):
        result = collection.search_signature(signatures[0, 0], 1, allow_partial=True)
        return {hit.id for hit in result}, result.missing_shards

    with cluster.freeze_process(1):
        with deadline_scope(0), pytest.raises(ShardError, match=r"shard 1 of .* did not respond in"):
            remote_collection.search_signature(signatures[0, 0], 1)
        with pytest.raises(ShardError, match=r"shard 1 of .* since an earlier timeout"):
            len(remote_collection)
        assert search_partially(remote_collection) == (even_shard_ids, (1, 3))
        monkeypatch.setattr(connection, "LIVENESS_TIMEOUT_SECONDS", 2)
        with Collection.open(remote_collection.path, scheduler=cluster.address) as new_client:
            assert search_partially(new_client) == (even_shard_ids, (1, 3))
        monkeypatch.undo()
    wait_until(lambda: search_partially(remote_collection) == (set(ids), ()), "the worker to recover")


def test_rebuild_waits_for_slow_worker_but_not_for_frozen_one(cluster, remote_collection, items, monkeypatch):
    remote_collection.add_many(items[:1])
    load_image = items[0].image
    monkeypatch.setattr(connection, "WRITE_LIVENESS_TIMEOUT_SECONDS", 2)
    monkeypatch.setattr(sharded_store, "WORKER_RESTART_TIMEOUT_SECONDS", 0)
    remote_collection.rebuild(levels=4, load=lambda _: time.sleep(2.5) or load_image())
    with cluster.freeze_process(1), pytest.raises(ShardError, match=r"shard 1 of .* did not respond in"):
        remote_collection.rebuild(metric="l2")
    with Collection.open(remote_collection.path, scheduler=cluster.address) as collection:
        assert (collection.settings.levels, collection.settings.metric) == (4, "l1")


def test_add_many_avoids_frozen_worker_and_fails_without_another(cluster, tmp_path, items, monkeypatch):
    monkeypatch.setattr(connection, "WRITE_LIVENESS_TIMEOUT_SECONDS", 2)
    with (
        Collection.create(tmp_path / "unsharded", scheduler=cluster.address) as collection,
        cluster.freeze_process(1),
    ):
        assert collection.add_many(items[:33]).added == 33  # Three tasks, of which each worker gets one.
        with (
            cluster.freeze_process(0),
            pytest.raises(CollectionError, match="no worker has responded for 2 s"),
        ):
            collection.add_many(items[33:34])


def test_add_many_rejects_frozen_scheduler(cluster, remote_collection, items, monkeypatch):
    len(remote_collection)
    monkeypatch.setattr(connection, "LIVENESS_TIMEOUT_SECONDS", 1)
    with (
        cluster.freeze_process("scheduler"),
        pytest.raises(CollectionError, match=r"scheduler .* does not respond"),
    ):
        remote_collection.add_many(items[:1])


def test_add_many_survives_worker_restart(cluster, remote_collection, collection, items, monkeypatch):
    monkeypatch.setattr(batch_writer, "BATCH_PAGES", 20)
    restart_timer = threading.Timer(1, cluster.start_workers, [1])

    def restart_worker_once(completed_count, _):
        if completed_count >= 40 and not restart_timer.ident:
            cluster.kill_worker(1)
            restart_timer.start()

    report = remote_collection.add_many(items, progress=restart_worker_once)
    restart_timer.join()
    assert (report.added, report.failures) == (ITEM_COUNT, ())
    collection.add_many(items)
    assert list(remote_collection) == list(collection)
    assert remote_collection.check().ok
    options = {"method": "signature", "exact": True, "where": {"n": {"$ne": 80}}}
    for query in map(make_test_image, range(0, ITEM_COUNT, 16)):
        assert remote_collection.search(query, **options) == collection.search(query, **options)
        assert remote_collection.search(query)[0] == collection.search(query)[0]
    assert remote_collection.add_many(items).unchanged == ITEM_COUNT
    assert [path.name for path in remote_collection.path.iterdir()] == ["shards.json"]


def test_search_is_correct_or_names_shard_when_worker_is_killed(cluster, remote_collection, items):
    remote_collection.add_many(items[:40])
    # Worker 0 hosts the even shards, and keeps running.
    index = next(index for index in range(40) if compute_shard_index(f"{index:03}", 4) % 2 == 0)
    query, expected_id = make_test_image(index), f"{index:03}"
    first_search_finished = threading.Event()

    def search_until_shard_error():
        with pytest.raises(ShardError, match=r"shard [13] of"):
            while True:
                assert remote_collection.search(query)[0].id == expected_id
                first_search_finished.set()

    with ThreadPoolExecutor(2) as thread_pool:
        futures = [thread_pool.submit(search_until_shard_error) for _ in range(2)]
        assert first_search_finished.wait(120)
        cluster.kill_worker(1)
        for future in futures:
            future.result()
    result = remote_collection.search(query, allow_partial=True)
    assert (result[0].id, result.missing_shards) == (expected_id, (1, 3))
    cluster.start_workers(1)
    assert len({hit.id for hit in remote_collection.search(query, k=100)}) == len(remote_collection) == 40


def test_add_many_retries_extraction_on_another_worker(cluster, tmp_path, items):
    def kill_worker_once(*_):
        if 1 in cluster.processes:
            cluster.kill_worker(1)

    with Collection.create(tmp_path / "unsharded", scheduler=cluster.address) as collection:
        assert collection.add_many(items, progress=kill_worker_once).added == len(collection) == ITEM_COUNT
    cluster.start_workers(1)


def test_write_rejects_shard_duplicated_on_two_workers(cluster, remote_collection, monkeypatch):
    monkeypatch.setattr(sharded_store, "WORKER_RESTART_TIMEOUT_SECONDS", 0)
    key = json.loads((remote_collection.path / "shards.json").read_text())["key"]
    shutil.copytree(cluster.directory / "worker0" / key / "000", cluster.directory / "worker1" / key / "000")
    with pytest.raises(ShardError, match=r"shard 0 .* in both"):
        remote_collection.declare(["year"])


def test_read_rejects_shard_count_that_omits_a_remote_shard(remote_collection):
    manifest_path = remote_collection.path / "shards.json"
    manifest_path.write_text(manifest_path.read_text().replace('"shards": 4', '"shards": 2'))
    with pytest.raises(DamageError, match=r"records 2 shards, but shard 3 of .* exists"):
        len(remote_collection)


def test_cli_commands_use_scheduler(cluster, image_directory, tmp_path, monkeypatch):
    def run_command(*arguments):
        result = invoke_command(*arguments)
        assert result.exit_code == 0, result.exception
        return result

    monkeypatch.chdir(tmp_path)
    run_command("create", "sharded", "--shards", 2, "--scheduler", cluster.address)
    add_arguments = (image_directory, "--relative-to", image_directory, "--scheduler", cluster.address)
    assert "12 added" in run_command("add", "sharded", *add_arguments).stdout
    assert "no scheduler was given" in str(invoke_command("info", "sharded").exception)
    monkeypatch.setenv("QBLI_SCHEDULER", cluster.address)
    run_command("backup", "sharded", "backup")
    run_command("rebuild", "backup", "--metric", "l2")
    result = json.loads(run_command("search", "backup", image_directory / "04.png", "-k", 1, "--json").stdout)
    assert [(hit["id"], hit["match"]) for hit in result["hits"]] == [("04.png", True)]
    for name, expected_metric in (("sharded", "l1"), ("backup", "l2")):
        with Collection.open(tmp_path / name, scheduler=cluster.address) as collection:
            assert collection.settings.metric == expected_metric


def test_local_cluster_listens_only_on_loopback(cluster):
    for process in cluster.processes.values():
        connections = psutil.Process(process.pid).net_connections()
        addresses = {connection.laddr.ip for connection in connections if connection.status == "LISTEN"}
        assert addresses == {"127.0.0.1"}


def test_create_shards_rejects_network_file_system(tmp_path, monkeypatch):
    mounts = psutil.disk_partitions(all=True)
    nfs_mount = mounts[0]._replace(mountpoint=str(tmp_path.resolve()), fstype="nfs4")
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [*mounts, nfs_mount])
    monkeypatch.setenv("QBLI_SHARD_DIR", str(tmp_path / "shards"))
    created_paths = []
    with pytest.raises(CollectionError, match=r"network file system \(nfs4\)"):
        shard_actor.create_shards("key", [0], created_paths.append)
    assert created_paths == []


def test_failed_connection_leaves_no_thread_running(cluster, tmp_path):
    initial_threads = set(threading.enumerate())
    # `exception_info` references the client, so that garbage collection cannot be what stops its thread.
    with pytest.raises(CollectionError) as exception_info:
        Collection.create(tmp_path / "sharded", shards=2, scheduler=cluster.address.replace("tcp", "tls"))
    assert "IO loop" not in [thread.name for thread in set(threading.enumerate()) - initial_threads]
    exception_info.match("TLS")
