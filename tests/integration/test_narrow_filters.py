"""A narrow filter is searched through indexes of only its rows."""

import pytest
from support.images import make_test_image

from qbli_faiss import Collection, Item
from qbli_faiss.storage.columns.binary_descriptor import BinaryDescriptorColumn


@pytest.fixture(scope="module")
def populated_collection(tmp_path_factory):
    with Collection.create(tmp_path_factory.mktemp("collection"), step=10) as collection:
        collection.add_many(Item(seed, make_test_image(seed), {"room": seed % 40}) for seed in range(120))
        collection.rebuild()
        yield collection


@pytest.mark.parametrize("box", [(0, 0, 300, 220), (20, 30, 200, 190)], ids=["whole", "part"])
def test_narrow_filter_returns_only_its_rows(populated_collection, box):
    def search_copy(seed, **options):
        result = populated_collection.search(make_test_image(seed).crop(box), where={"room": 7}, **options)
        return [hit.id for hit in result if hit.match], sorted(hit.id for hit in result)

    assert search_copy(47) == (["47"], ["47", "7", "87"])
    assert search_copy(48) == ([], ["47", "7", "87"])
    assert search_copy(47, exclude=["47"]) == ([], ["7", "87"])


def test_subset_is_built_once_per_filter(populated_collection, monkeypatch):
    row_counts, build_subset = [], BinaryDescriptorColumn.build_subset
    monkeypatch.setattr(
        BinaryDescriptorColumn,
        "build_subset",
        lambda *args: row_counts.append(len(args[2])) or build_subset(*args),
    )
    for excluded_ids in ([], ["9"], []):
        populated_collection.search(make_test_image(500), where={"room": 9}, exclude=excluded_ids)
    populated_collection.search(make_test_image(500), where={"room": {"$lt": 9}})

    assert row_counts == [3]
