"""The `where` and `text` filters, through `Collection` and the CLI."""

import json

import pytest
from support.images import make_random_signatures, make_test_image

from qbli_faiss import ArgumentError, Collection, Item, MissingEntryError

METADATA_BY_ID = {
    "a": {"title": "Vase de Sèvres", "year": 1760, "tags": ["blue", "gilt"], "room": {"floor": 1}},
    "b": {"title": "STRASSE in Łódź", "year": "1901.10", "tags": [], "lent": True},
    "c": {"title": "富士山の図", "year": "c. 1830", "makers": [{"name": "Hokusai"}], "lent": None},
    "d": {"number": 2**62 + 1, "year": "007"},
    "e": {},
}


@pytest.fixture(scope="module")
def populated_collection(tmp_path_factory):
    with Collection.create(tmp_path_factory.mktemp("collection"), fields=["planned"]) as collection:
        collection.add_many(
            Item(id, make_test_image(n), metadata) for n, (id, metadata) in enumerate(METADATA_BY_ID.items())
        )
        yield collection


@pytest.mark.parametrize(
    ("where", "text", "expected_ids"),
    [
        ({"year": 1760}, None, "a"),
        ({"year": "1901.10"}, None, "b"),
        ({"year": "1901.1"}, None, ""),
        ({"year": 1901.1}, None, "b"),
        ({"year": 7}, None, "d"),
        ({"year": {"$gte": 1760, "$lt": 2000}}, None, "ab"),
        ({"year": {"$gt": "b"}}, None, "c"),
        ({"year": {"$ne": 1760}}, None, "bcde"),
        ({"year": {"$nin": [1760, "007"]}}, None, "bce"),
        ({"year": {"$in": []}}, None, ""),
        ({"tags": "gilt"}, None, "a"),
        ({"room.floor": {"$lte": 1}}, None, "a"),
        ({"room": {"floor": 1}}, None, "a"),
        ({"makers.name": "Hokusai"}, None, "c"),
        ({"lent": True}, None, "b"),
        ({"lent": 1}, None, ""),
        ({"lent": None}, None, "c"),
        ({"number": 2**62}, None, ""),
        ({"number": {"$gt": 2**62}}, None, "d"),
        ({"planned": "x"}, None, ""),
        ({"$or": [{"lent": True}, {"$and": [{"tags": "blue"}, {"tags": "gilt"}]}]}, None, "ab"),
        ({"lent": {"$exists": True}}, None, "bc"),
        ({"tags": {"$exists": False}}, None, "bcde"),
        ({"room": {"$exists": True}, "number": {"$exists": False}}, None, "a"),
        ({"makers": {"$exists": True}}, None, "c"),
        ({"planned": {"$exists": True}}, None, ""),
        ({"year": {"$not": {"$gte": 1760, "$lt": 1800}}}, None, "bcde"),
        ({"$not": {"$or": [{"lent": True}, {"$not": {"year": {"$exists": True}}}]}}, None, "acd"),
        ({}, " ", "abcde"),
        (None, "SEVRES, vase", "a"),
        (None, "lodz straße", "b"),
        (None, "富士", "c"),
        (None, "hokusai 1830", "c"),
        (None, "vase hokusai", ""),
        ({"year": {"$lt": 1800}}, "vase", "a"),
    ],
)
def test_list_and_search_return_only_matching_entries(populated_collection, where, text, expected_ids):
    assert "".join(entry.id for entry in populated_collection.list(where=where, text=text)) == expected_ids
    assert populated_collection.count_entries(where=where, text=text) == len(expected_ids)
    for method in ("auto", "signature"):
        assert sorted(
            hit.id
            for hit in populated_collection.search(make_test_image(0), where=where, text=text, method=method)
        ) == list(expected_ids)


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"Yeer": 1}, "'Yeer'.*Did you mean 'year'"),
        ({"$or": [{"year": 1760}, {"room.flor": 1}]}, "room.flor"),
        ({"year": {"$near": 1}}, r"unknown operator \$near"),
        ({"$gt": 1}, "requires a field"),
        ({"year": {"$exists": "no"}}, "true or false"),
        ({"$not": [{"year": 1}]}, "must be an object"),
        ({"year": [1, 2]}, r"\$in"),
        ({"year": {"$in": "abc"}}, "requires a list"),
        ({"year": {"$lt": None}}, "number or a string"),
        ({"year": float("nan")}, "nan"),
        ({"year": {"$gt": "x" * 401}}, "400 bytes, not 401"),
        ({"$or": [{"year": 1}] * 1000, "lent": True}, "1,001 conditions"),
        ("year=1", "must be an object"),
        (json.loads('{"a":' * 40 + "1" + "}" * 40), "nested deeper"),
    ],
)
def test_invalid_filter_raises_before_iteration(populated_collection, where, message):
    for operation in (
        populated_collection.list,
        lambda where: populated_collection.search_many([], where=where),
    ):
        with pytest.raises(ArgumentError, match=message):
            operation(where=where)


def test_filters_on_ivf_segment_return_k_hits_and_sorted_ids(tmp_path):
    entry_count = 17_000
    with Collection.create(tmp_path, step=10) as collection:
        vectors = make_random_signatures(entry_count, shape=(9, 19))
        collection.add_signatures(
            [f"{entry_count - n:05}" for n in range(entry_count)],
            vectors,
            ({"n": n} for n in range(entry_count)),
        )
        hits = collection.search_signature(
            vectors[0, 0], 10, 5, where={"n": {"$in": [5, 999, 1000, 9999, 16_999]}}
        )
        assert len(hits) == 5
        ids = [entry.id for entry in collection.list(where={"n": {"$gte": 11_000}})]
        assert ids == [f"{n:05}" for n in range(1, 6001)]


def test_count_and_removal_cover_every_shard(tmp_path):
    with Collection.create(tmp_path, shards=3) as collection:
        collection.add_signatures(range(12), make_random_signatures(12), ({"n": n} for n in range(12)))
        collection.update(0, {"n": "1,300"})
        with pytest.raises(ArgumentError, match="ambiguous"):
            collection.remove_by_filter(where={"n": {"$lt": 9}})
        collection.update(0, {})

        assert collection.count_entries(where={"n": {"$lt": 9}}) == 8
        assert collection.remove_by_filter(where={"n": {"$lt": 9}}) == 8
        assert [entry.id for entry in collection] == ["0", "10", "11", "9"]


def test_update_reindexes_metadata(collection, qbli):
    collection.add(make_test_image(0), "a", {"year": 1, "title": "x" * 5000})
    qbli("update", collection.path, "a", "--metadata", '{"year": 2}', "--merge")
    assert qbli("list", collection.path, "--where", '{"year": 2}', "--text", "x" * 5000).stdout.startswith(
        "a\t"
    )
    assert not list(collection.list(where={"year": 1}))
    collection.update("a", {})
    assert not list(collection.list(where={"title": "x" * 5000}))
    with pytest.raises(MissingEntryError):
        collection.update("b", {})
    assert "not JSON" in qbli("list", collection.path, "--where", "{year}", status=2).stderr
