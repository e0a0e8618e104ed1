import json
from collections import Counter

import pytest
from support.images import make_random_signatures

from qbli_faiss import Collection, DamageError
from qbli_faiss.sharding.manifest import compute_shard_index

SHA256_PREFIX_OF_A = 0xCA978112CA1BBDCA


def test_compute_shard_index_is_sha256_prefix_modulo_shard_count():
    assert compute_shard_index("a", 251) == SHA256_PREFIX_OF_A % 251


def test_compute_shard_index_ignores_page_suffix():
    assert compute_shard_index("a#page=2", 251) == SHA256_PREFIX_OF_A % 251


def test_compute_shard_index_distributes_ids_uniformly():
    shard_sizes = Counter(compute_shard_index(f"scan/{index}", 8) for index in range(4000))
    assert min(shard_sizes[shard_index] for shard_index in range(8)) > 430


def create_collection(path, shard_count, recorded_count):
    """Create a collection of the ids "0" to "15", and change the shard count in its manifest."""
    with Collection.create(path, shards=shard_count, step=10) as collection:
        collection.add_signatures(list(map(str, range(16))), make_random_signatures(16, shape=(9, 19)))
    manifest_path = path / "shards.json"
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | {"shards": recorded_count}))


def test_open_rejects_shard_count_that_omits_a_shard(tmp_path):
    create_collection(tmp_path, 3, recorded_count=1)

    with pytest.raises(DamageError, match=r"records 1 shards, but .*shards/001 exists"):
        Collection.open(tmp_path)


def test_calls_by_id_reject_shard_count_that_is_too_high(tmp_path):
    create_collection(tmp_path, 2, recorded_count=3)
    misrouted_id = next(
        id for id in map(str, range(16)) if (compute_shard_index(id, 2), compute_shard_index(id, 3)) == (1, 0)
    )

    with Collection.open(tmp_path) as collection:
        for call in (collection.get, lambda id: collection.remove_many([id], missing_ok=True)):
            with pytest.raises(DamageError, match="records 3 shards, which puts"):
                call(misrouted_id)
