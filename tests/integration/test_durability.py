"""A collection survives kills, write errors, concurrent access and incomplete copies."""

import multiprocessing
import os
import resource
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import lmdb
import pytest
from support.images import make_random_signatures, make_test_image

from qbli_faiss import Collection, CollectionError, DamageError, Item
from tools.benchmarks.durability import run_kill_test, run_migration_kill_test

fork_context = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def get_disk_bytes(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


def make_small_image(seed):
    """The query, with seed 0, has the default size. The others only have to fill segments."""
    return make_test_image(seed, (64, 48)) if seed else make_test_image(0)


def read_files(path):
    return {file: (file.stat().st_mtime_ns, file.is_file() and file.read_bytes()) for file in path.rglob("*")}


@pytest.mark.parametrize(("shard_count", "kill_count"), [(None, 25), (3, 6)])
def test_killed_writer_loses_no_acknowledged_write(tmp_path, shard_count, kill_count):
    assert run_kill_test(tmp_path, kill_count, shard_count=shard_count)[0] == 0


def test_killed_migration_loses_no_entry(tmp_path):
    assert run_migration_kill_test(tmp_path, 2)[0] == 0


def test_open_accepts_catalog_of_writer_killed_before_padding(tmp_path, monkeypatch):
    collection = Collection.create(tmp_path / "collection", step=10)
    for prefix, count in (("a", 8), ("b", 240)):
        collection.add_signatures(
            [f"{prefix}{n}" for n in range(count)], make_random_signatures(count, shape=(9, 19))
        )
    # This commit ends in free pages, which LMDB does not write. The writer pads the file afterwards.
    monkeypatch.setattr(
        os, "truncate", lambda *_: shutil.copytree(collection.path, tmp_path / "killed", dirs_exist_ok=True)
    )
    collection.remove_many([entry.id for entry in collection])
    monkeypatch.undo()
    with Collection.open(tmp_path / "killed") as killed:
        assert len(killed) == 0 and killed.check().ok
        killed.backup(tmp_path / "backup")
        killed.add_signatures(["later"], make_random_signatures(1, shape=(9, 19)))
        assert [entry.id for entry in killed] == ["later"]


def test_open_rejects_catalog_truncated_inside_overflow_value(tmp_path):
    collection = Collection.create(tmp_path / "collection", step=10)
    collection.add_signatures(map(str, range(200)), make_random_signatures(200, shape=(9, 19)))
    for id in "123":  # These free enough pages that only the large value extends the file.
        collection.update(id, {"n": 1})
    collection.update("100", {"text": "." * 60_000})
    data_path = shutil.copytree(collection.path, tmp_path / "truncated") / "catalog/data.mdb"
    assert data_path.read_bytes()[-8192:-4096] == b"." * 4096
    os.truncate(data_path, data_path.stat().st_size - 4096)
    with pytest.raises(DamageError, match="truncated"):
        Collection.open(tmp_path / "truncated")


def test_add_signatures_rolls_back_on_write_error(collection):
    collection.add_signatures(["kept"], make_random_signatures(1))
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    original_handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, original_limits[1]))
    try:
        for count in (3, 100):  # pending rows, then a segment
            with pytest.raises(CollectionError):
                collection.add_signatures(map(str, range(count)), make_random_signatures(count))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
        signal.signal(signal.SIGXFSZ, original_handler)
    assert collection.check().ok and not list(collection.path.glob("segments/*"))
    collection.add_signatures(["later"], make_random_signatures(1))
    assert [entry.id for entry in collection] == ["kept", "later"]


@pytest.mark.usefixtures("disabled_fsync")
def test_search_succeeds_during_compaction_rebuild_and_directory_swap(tmp_path):
    symlink, initial_collection = tmp_path / "current", Collection.create(tmp_path / "0", step=10)
    initial_collection.add(make_test_image(0), "always", {"seed": 0})
    initial_collection.search(make_test_image(0))
    symlink.symlink_to("0")
    stop_event, search_count = fork_context.Event(), fork_context.Value("i", 0)

    def search_until_stopped():
        collection = Collection.open(symlink, readonly=True)
        while not stop_event.is_set():
            assert collection.search(make_test_image(0), 3, where={"seed": {"$gte": 0}})[0].id == "always"
            search_count.value += 1

    readers = [fork_context.Process(target=search_until_stopped) for _ in range(2)]
    for reader in readers:
        reader.start()
    try:
        for generation in range(4):
            writer = Collection.open(tmp_path / str(generation))
            for batch in range(10):
                seeds = range(1 + 9 * batch, 10 + 9 * batch)
                writer.add_many(
                    Item(str(n), make_small_image(n + generation), {"seed": n + generation}) for n in seeds
                )
            writer.rebuild(metric=f"l{1 + generation % 2}")
            writer.rebuild(
                levels=3 + generation % 2, load=lambda entry: make_small_image(entry.metadata["seed"])
            )
            writer.backup(tmp_path / str(generation + 1))
            (tmp_path / "next").symlink_to(str(generation + 1))
            (tmp_path / "next").replace(symlink)
            shutil.rmtree(writer.path)
    finally:
        stop_event.set()
        for reader in readers:
            reader.join(60)
    assert [reader.exitcode for reader in readers] == [0, 0] and search_count.value > 20


def test_add_signatures_serializes_threads_and_forked_processes(collection):
    def add_entries(name):
        for index in range(10):
            collection.add_signatures([f"{name}{index}"], make_random_signatures(1))
            assert collection.search_signature(make_random_signatures(1)[0, 0], 1)

    add_entries("before")
    children = [fork_context.Process(target=add_entries, args=(name,)) for name in "ab"]
    for child in children:
        child.start()
    with ThreadPoolExecutor() as executor:
        list(executor.map(add_entries, "cd"))
    for child in children:
        child.join(60)
    assert [child.exitcode for child in children] == [0, 0]
    assert len(collection) == 50 and collection.check().ok


@pytest.mark.usefixtures("disabled_fsync")
def test_compaction_bounds_disk_usage_under_repeated_replacement(collection):
    sizes = []
    for generation in range(11):
        for start in range(0, 600, 150):
            metadata = [{"generation": f"{generation} {n}"} for n in range(150)]
            collection.add_signatures(
                map(str, range(start, start + 150)), make_random_signatures(150, generation), metadata
            )
        sizes.append(get_disk_bytes(collection.path))
    assert max(sizes) < 2 * sizes[0]


def test_open_readonly_writes_nothing_and_follows_symlink(collection, image_directory, tmp_path):
    collection.add_many(image_directory)
    collection.backup(tmp_path / "monday")
    collection.add(make_test_image(50), "new")
    (link := tmp_path / "current").symlink_to("monday")
    expected_files = read_files(tmp_path / "monday")
    first, second = (Collection.open(link, readonly=True) for _ in range(2))
    assert first.search(make_test_image(3))[0].match and second.check().ok
    for mutate in (lambda: first.add(make_test_image(1)), lambda: first.remove("new"), first.rebuild):
        with pytest.raises(CollectionError, match="read-only"):
            mutate()
    assert read_files(tmp_path / "monday") == expected_files
    link.unlink()
    link.symlink_to(collection.path)
    assert "new" in first


def test_backup_is_consistent_during_writes_and_never_overwrites(tmp_path):
    collection = Collection.create(tmp_path / "collection", step=10)
    signatures = make_random_signatures(10, shape=(9, 19))
    with ThreadPoolExecutor(1) as executor:
        for batch in range(20):
            executor.submit(collection.add_signatures, [f"{batch} {n}" for n in range(10)], signatures)
        for index in range(4):
            time.sleep(0.02)
            collection.backup(tmp_path / f"copy{index}")
            assert len(Collection.open(tmp_path / f"copy{index}", readonly=True)) % 10 == 0
    (tmp_path / "empty").mkdir()
    for invalid_destination in (tmp_path / "empty", tmp_path / "copy0", collection.path / "inside"):
        with pytest.raises(CollectionError):
            collection.backup(invalid_destination)
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("pattern", ["catalog/data.mdb", "segments/*/p50.faiss", "segments/*/thumbnails.npy"])
@pytest.mark.parametrize("corruption", ["missing", "truncated", "zero_filled"])
def test_incomplete_copy_raises_collection_error(collection, image_directory, tmp_path, pattern, corruption):
    collection.add_many(image_directory)
    file = next(shutil.copytree(collection.path, tmp_path / "incomplete").glob(pattern))
    size = file.stat().st_size
    os.truncate(file, size // 2)
    if corruption == "zero_filled":
        os.truncate(file, size)
    elif corruption == "missing":
        file.unlink()
    with (
        pytest.raises(CollectionError),
        Collection.open(tmp_path / "incomplete", readonly=True) as incomplete,
    ):
        incomplete.search_signature(make_random_signatures(1)[0, 0], 50)
        incomplete.search(make_test_image(1))


def test_open_rejects_unknown_format_version(tmp_path):
    Collection.create(tmp_path / "c").backup(tmp_path / "newer")
    with (
        lmdb.open(str(tmp_path / "newer/catalog"), lock=False) as environment,
        environment.begin(write=True) as transaction,
    ):
        transaction.put(b"s", b'{"format": 99}')
    with pytest.raises(CollectionError, match="format version 99") as exception_info:
        Collection.open(tmp_path / "newer")
    assert not isinstance(exception_info.value, DamageError)
