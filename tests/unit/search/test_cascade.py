import numpy as np
from support.images import make_test_image

from qbli_faiss import Collection, Item
from qbli_faiss.features.base import FeatureExtractor
from qbli_faiss.features.registry import METHODS, Method
from qbli_faiss.models.column_spec import DenseVectorSpec
from qbli_faiss.search.config import CASCADES, CascadeConfig, Stage
from qbli_faiss.verification.candidate import Candidate


def compute_histogram(pixels):
    return (np.bincount(pixels.ravel() // 8, minlength=32) / pixels.size).astype(np.float32)


class HistogramExtractor(FeatureExtractor):
    name, version = "intensity", 1

    def get_column_spec(self, settings):
        return DenseVectorSpec((self.name,), dimension=32, metric="l1")

    def extract_features(self, page, settings):
        return compute_histogram(page.picture.grey(128, 128)).tobytes()


class HistogramRetriever:
    required_columns = frozenset({"intensity"})

    def retrieve_candidates(self, context, proposals):
        vector = compute_histogram(context.page.grayscale_image)
        for _, row_id in context.snapshot.search_vectors("intensity", 0, vector, 3):
            yield Candidate(context.get_entry(row_id), 0, proposals[0])


def test_registered_method_joins_cascade(tmp_path, monkeypatch):
    monkeypatch.setitem(METHODS, "intensity", Method(HistogramExtractor(), HistogramRetriever()))
    monkeypatch.setitem(CASCADES, "auto", CascadeConfig(stages=()))  # no built-in retriever can find it
    for methods, expected_ids in (([], []), (["intensity"], ["7"])):
        with Collection.create(tmp_path / str(len(methods)), methods=methods) as collection:
            collection.add_many(Item(index, make_test_image(index)) for index in range(20))
            assert [hit.id for hit in collection.search(make_test_image(7)) if hit.match] == expected_ids


def test_stage_stops_at_failure_budget_and_cascade_at_match(collection, monkeypatch):
    retrieved_rows = []

    class SequentialRetriever:
        required_columns = frozenset()

        def retrieve_candidates(self, context, proposals):
            for row_id in range(10):
                retrieved_rows.append(row_id)
                yield Candidate(context.get_entry(row_id), 0, context.proposals.full_page)

    collection.add_many(Item(index, make_test_image(index)) for index in range(10))
    counting_stage = Stage("sequential", SequentialRetriever(), max_failures=3)
    monkeypatch.setitem(
        CASCADES, "auto", CascadeConfig(stages=(counting_stage, CascadeConfig().stages[0], counting_stage))
    )
    assert collection.search(make_test_image(7))[0].match
    assert retrieved_rows == [0, 1, 2]
