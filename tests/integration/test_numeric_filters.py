"""Numeric comparisons with stored text that has number formatting."""

import re
from unittest.mock import Mock

import pytest
from support.images import make_random_signatures

from qbli_faiss import ArgumentError, Collection
from qbli_faiss.storage.filtering import formatted_numbers

READINGS = [
    ("12,50", 12.5),
    ("-0,125", -0.125),
    ("1.300", 1300),
    ("1,300", 1300),
    ("1,300", 1.3),
    (" 1.300", 1300),
    ("1234,5", 1234.5),
    ("1.234,5", 1234.5),
    ("12,345.50", 12345.5),
    ("1.300.000", 1_300_000),
    ("1\u00a0234,5", 1234.5),
    ("1'300", 1300),
    ("1,23,456", 123_456),
    ("$12.50", 12.5),
    ("12.50 €", 12.5),
    ("12\u00a0", 12),
    ("\u22125", -5),
    ("\uff11\uff12", 12),
]
PLAIN_VALUES = ["0.125", "1.5", "1234.567", "1.3000", 1.3, 1300, "c. 1,830", "1.2.3", "é" * 300, ""]


def add_prices(collection, field_values):
    ids = [f"{index:03}" for index in range(len(field_values))]
    collection.add_signatures(ids, make_random_signatures(len(ids), shape=(9, 19)), field_values)


def list_indexes(collection, where):
    return [int(entry.id) for entry in collection.list(where=where)]


@pytest.fixture(scope="module", params=[None, 2], ids=["unsharded", "sharded"])
def collection(request, tmp_path_factory):
    with Collection.create(tmp_path_factory.mktemp("c"), step=10, shards=request.param) as collection:
        plain_rows = [{"plain": value} for value in PLAIN_VALUES]
        add_prices(collection, [*plain_rows, {f"f{n}": text for n, (text, _) in enumerate(READINGS)}])
        yield collection


def test_comparison_that_would_misread_text_names_field_and_value(collection):
    for index, (text, number) in enumerate(READINGS):
        operands = (number, {"$ne": number}, {"$in": ["x", 7e99, number]}, {"$gte": number, "$lte": number})
        for operand in operands:
            with pytest.raises(ArgumentError, match=rf"f{index}: .*{re.escape(repr(text))}.*JSON numbers"):
                list_indexes(collection, {f"f{index}": operand})
        assert list_indexes(collection, {f"f{index}": text}) == [len(PLAIN_VALUES)]
    with pytest.raises(ArgumentError, match=r"'1\.300' \(1\.3 or 1300\)"):
        collection.search_signature([0] * 19, 50, where={"f2": {"$lt": 100}})


def test_comparison_works_if_all_readings_agree(collection):
    assert list_indexes(collection, {"plain": {"$lt": 100}}) == [0, 1, 3, 4]
    assert list_indexes(collection, {"plain": {"$gte": 100}}) == [2, 5]
    assert list_indexes(collection, {"f2": {"$lt": 5000}}) == [len(PLAIN_VALUES)]
    assert list_indexes(collection, {"$or": [{"f0": {"$gt": 100}}, {"f2": 5}]}) == []


def test_check_skips_plain_numbers_and_sees_corrections(tmp_path, monkeypatch):
    decode = Mock(wraps=formatted_numbers.decode_text_bytes)
    parse = Mock(wraps=formatted_numbers.parse_number_readings)
    monkeypatch.setattr(formatted_numbers, "decode_text_bytes", decode)
    monkeypatch.setattr(formatted_numbers, "parse_number_readings", parse)
    monkeypatch.setattr(formatted_numbers, "SCAN_BATCH_KEYS", 16)
    with Collection.create(tmp_path, step=10) as collection:
        add_prices(collection, [{"n": text} for text in ("99,0", *map(str, range(1, 300)))])
        with pytest.raises(ArgumentError, match="'99,0'"):
            list_indexes(collection, {"n": 99})
        assert decode.call_count == 2  # The field prefix and one key: equality does not scan the field.
        with pytest.raises(ArgumentError, match="'99,0'"):
            list_indexes(collection, {"n": {"$gt": 0}})
        collection.update("000", {"n": "99.0"})
        assert list_indexes(collection, {"n": {"$gte": 99, "$lt": 100}}) == [0, 99]
    assert parse.call_count == 2
