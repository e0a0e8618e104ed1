"""File descriptors, memory maps, address space and cached filters do not grow with shards and segments."""

import resource
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.images import make_random_signatures

from qbli_faiss.storage import handles
from qbli_faiss.storage.bounded_cache import BoundedCache, Budget
from qbli_faiss.storage.columns.row_mask import RowMask
from qbli_faiss.storage.local_store import LocalStore
from qbli_faiss.storage.segment_files import MAP_BUDGET
from qbli_faiss.storage.snapshot import FILTER_BUDGET
from tools.benchmarks.process_limits import measure_usage, run_limits_test

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def create_stores(directory, count):
    for index in range(count):
        LocalStore.create(directory / str(index), {"index": index}, [], {})
    return [LocalStore(directory / str(index)) for index in range(count)]


@requires_linux
def test_sharded_collection_works_under_proportionally_lower_limits(tmp_path, monkeypatch):
    """A thirty-second of the maximum shard count, and of the limits."""
    initial_usage, original_limits = measure_usage(), resource.getrlimit(resource.RLIMIT_NOFILE)
    monkeypatch.setattr(handles, "MAX_OPEN_HANDLES", 8)
    monkeypatch.setattr(MAP_BUDGET, "limit", 40)
    resource.setrlimit(resource.RLIMIT_NOFILE, (initial_usage["descriptors"] + 32, original_limits[1]))
    try:
        run_limits_test(tmp_path, shard_count=8, segment_count=2, step=10)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, original_limits)


@requires_linux
def test_memory_maps_stay_within_their_budget(collection, monkeypatch):
    monkeypatch.setattr(MAP_BUDGET, "limit", 20)
    signatures = make_random_signatures(10)
    collection.add_signatures(map(str, range(10)), signatures)

    for signature, percent in zip(signatures[3], collection.settings.percents, strict=True):
        assert collection.search_signature(signature, percent, 1)[0].id == "3"

    maps = Path("/proc/self/maps").read_text()
    assert 0 < maps.count(str(collection.path / "segments")) <= 21  # with the row ids


@requires_linux
def test_address_space_of_catalogs_stays_near_its_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(handles, "MAP_BUDGET_BYTES", 512 << 30)
    initial_gib = measure_usage()["address_space_gib"]

    stores = create_stores(tmp_path, 16)

    assert measure_usage()["address_space_gib"] - initial_gib <= 512 + len(stores) + 1


def test_threads_read_and_write_while_handles_are_evicted(tmp_path, monkeypatch):
    monkeypatch.setattr(handles, "MAX_OPEN_HANDLES", 1)
    stores = create_stores(tmp_path, 4)

    def append_root(index):
        with stores[index % 4].begin_transaction() as transaction:
            assert stores[(index + 1) % 4].read(lambda snapshot: snapshot.list_fields()) == []
            transaction.state.roots.append(str(index))

    with ThreadPoolExecutor(3) as executor:
        list(executor.map(append_root, range(40)))

    assert [store.read(lambda snapshot: len(snapshot.roots)) for store in stores] == [10] * 4


def test_budget_is_shared_and_refunded_by_collected_caches():
    budget = Budget(10)
    first, second, third = (BoundedCache(budget) for _ in range(3))
    first.insert_value("key", 1, 5)
    second.insert_value("key", 2, 5)
    del second

    third.insert_value("key", 3, 5)
    assert (first.values, third.values) == ({"key": 1}, {"key": 3})
    assert third.insert_value("too large", 4, 11) == 4
    third.insert_value("large", 5, 10)
    assert (first.values, third.values) == ({}, {"large": 5})


def test_filter_cache_is_bounded_by_bytes(collection, monkeypatch):
    monkeypatch.setattr(FILTER_BUDGET, "limit", 5000)
    metadata = [{"number": number} for number in range(8)]
    collection.add_signatures(map(str, range(8)), make_random_signatures(8), metadata)

    for number in range(8):
        assert [entry.id for entry in collection.list(where={"number": number})] == [str(number)]

    assert 1 <= len(collection._store.read(lambda snapshot: snapshot.cache._segments_by_filter.values)) <= 2


def test_row_mask_retains_at_most_its_declared_bytes():
    tracemalloc.start()
    try:
        row_mask = RowMask(np.arange(10_000) % 32 == 31)
        assert len(row_mask.subset_positions) == 312 and row_mask.faiss_selector
        assert tracemalloc.get_traced_memory()[0] <= row_mask.max_bytes < 60_000
    finally:
        tracemalloc.stop()
