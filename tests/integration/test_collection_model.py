"""After any sequence of operations, a collection matches a model: a dict and a brute-force scan."""

import operator
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from support.images import make_random_signatures

from qbli_faiss import Collection

pytestmark = pytest.mark.usefixtures("disabled_fsync")

ids = st.integers(0, 40).map(str)
numbers, texts = (
    st.sampled_from([-2, 0, 1, 1.5, 10]),
    st.sampled_from(["", "1", "1.50", "a", "a b", "b\0", "b"]),
)
scalars = numbers | texts
metadata = st.fixed_dictionaries({}, optional={"x": scalars | st.lists(scalars, max_size=3), "y": scalars})
COMPARISONS = {
    "$eq": operator.eq,
    "$gt": operator.gt,
    "$gte": operator.ge,
    "$lt": operator.lt,
    "$lte": operator.le,
}
conditions = st.dictionaries(
    st.sampled_from([*COMPARISONS, "$ne"]), scalars, min_size=1, max_size=2
) | st.dictionaries(st.sampled_from(["$in", "$nin"]), st.lists(scalars, max_size=3), min_size=1)
filters = st.recursive(
    st.dictionaries(st.sampled_from("xy"), conditions),
    lambda subfilters: st.dictionaries(
        st.sampled_from(["$and", "$or"]), st.lists(subfilters, max_size=3), max_size=1
    ),
    max_leaves=4,
)


def get_field_values(fields, name):
    value = fields.get(name, [])
    return value if isinstance(value, list) else [value]


def evaluate_operator(values, name, operand):
    if name in ("$ne", "$nin"):
        return not evaluate_operator(values, {"$ne": "$eq", "$nin": "$in"}[name], operand)
    if name == "$in":
        return any(evaluate_operator(values, "$eq", element) for element in operand)
    if isinstance(operand, str):
        comparable = [value for value in values if isinstance(value, str)]
    else:
        comparable = [float(value) for value in values if not isinstance(value, str) or value[:1].isdigit()]
    return any(COMPARISONS[name](value, operand) for value in comparable)


def evaluate_where(fields, where):
    return all(
        {"$and": all, "$or": any}[name](evaluate_where(fields, element) for element in operand)
        if name.startswith("$")
        else all(evaluate_operator(get_field_values(fields, name), *pair) for pair in operand.items())
        for name, operand in where.items()
    )


class CollectionModel(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory, self.copy_count = Path(tempfile.mkdtemp()), 0
        self.collection = Collection.create(self.directory / "0", step=10, fields=["x", "y"])
        self.expected_entries, self.norm_order = {}, 1

    def teardown(self):
        assert self.collection.check().ok
        shutil.rmtree(self.directory)

    @rule(batch=st.dictionaries(ids, metadata, min_size=1, max_size=20), seed=st.integers(0, 10**6))
    def add_signatures(self, batch, seed):
        vectors = make_random_signatures(len(batch), seed, (9, 19))
        self.collection.add_signatures(batch, vectors, batch.values())
        self.expected_entries |= {
            id: (fields, vector) for (id, fields), vector in zip(batch.items(), vectors, strict=True)
        }

    @rule(id=ids, fields=metadata, merge=st.booleans())
    def update_metadata(self, id, fields, merge):
        if id in self.expected_entries:
            self.collection.update(id, fields, merge=merge)
            self.expected_entries[id] = (
                self.expected_entries[id][0] | fields if merge else fields,
                self.expected_entries[id][1],
            )

    @rule(removed_ids=st.sets(ids, max_size=15))
    def remove_entries(self, removed_ids):
        assert self.collection.remove_many(removed_ids, missing_ok=True) == len(
            removed_ids & self.expected_entries.keys()
        )
        self.expected_entries = {
            id: value for id, value in self.expected_entries.items() if id not in removed_ids
        }

    @rule(norm_order=st.sampled_from([1, 2]))
    def rebuild_with_metric(self, norm_order):
        self.collection.rebuild(metric=f"l{norm_order}")
        self.norm_order = norm_order

    @rule(copy_method=st.sampled_from(["backup", "export", "move"]))
    def switch_to_copy(self, copy_method):
        self.copy_count += 1
        path = self.directory / str(self.copy_count)
        if copy_method == "export":
            self.collection.export(f"{path}.export")
            Collection.import_from(f"{path}.export", path)
        elif copy_method == "backup":
            self.collection.backup(path)
        else:
            self.collection.path.rename(path)
        self.collection = Collection.open(path)

    @rule(where=filters, text=st.sampled_from([None, "A", "b a"]), k=st.integers(1, 12))
    def check_search(self, where, text, k):
        def has_words(fields):
            words = (
                " ".join(map(str, get_field_values(fields, "x") + get_field_values(fields, "y")))
                .replace("\0", " ")
                .split()
            )
            return set((text or "").lower().split()) <= set(words)

        expected_ids = sorted(
            id
            for id, (fields, _) in self.expected_entries.items()
            if evaluate_where(fields, where) and has_words(fields)
        )
        assert [entry.id for entry in self.collection.list(where=where, text=text)] == expected_ids
        distances = {
            id: (np.abs(self.expected_entries[id][1][2] - 0.5) ** self.norm_order).sum()
            for id in expected_ids
        }
        hits = self.collection.search_signature(np.full(19, 0.5), 30, k, where=where, text=text)
        np.testing.assert_allclose([hit.distance for hit in hits], sorted(distances.values())[:k], rtol=1e-4)
        np.testing.assert_allclose(
            [hit.distance for hit in hits], [distances[hit.id] for hit in hits], rtol=1e-4
        )

    @invariant()
    def check_entries(self):
        assert {e.id: e.metadata for e in self.collection} == {
            id: fields for id, (fields, _) in self.expected_entries.items()
        }
        assert len(self.collection) == len(self.expected_entries)


TestCollectionModel = CollectionModel.TestCase
TestCollectionModel.settings = settings(max_examples=60, stateful_step_count=40)
