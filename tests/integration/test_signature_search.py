"""Wavelet signature search, through `Collection`."""

from tempfile import TemporaryDirectory

import faiss
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support.images import encode_multipage_tiff, make_random_signatures, make_test_image

from qbli_faiss import Collection, QbliError, query_signature
from qbli_faiss.storage.columns import dense_vector


def compute_reference_distances(vectors, query, metric):
    difference = vectors.astype(float) - query
    return np.abs(difference).sum(1) if metric == "l1" else (difference**2).sum(1)


@settings(max_examples=25)
@given(
    st.sampled_from(["l1", "l2"]),
    st.lists(st.integers(1, 30), min_size=1, max_size=4),
    st.sets(st.integers(0, 40), max_size=6),
    st.integers(1, 9),
    st.integers(1, 50),
)
def test_search_signature_equals_numpy_reference(metric, batch_sizes, removed_rows, decile, k):
    vectors, query = (
        make_random_signatures(sum(batch_sizes), shape=(9, 19)),
        make_random_signatures(1, 1)[0, 0],
    )
    with (
        TemporaryDirectory() as directory,
        Collection.create(directory, metric=metric, step=10) as collection,
    ):
        for rows in np.split(np.arange(len(vectors)), np.cumsum(batch_sizes)[:-1]):
            collection.add_signatures(map(str, rows), vectors[rows])
        for row in removed_rows & set(range(len(vectors))):
            collection.remove(str(row))
        hits = collection.search_signature(query, 10 * decile, k)
    distances = compute_reference_distances(vectors[:, decile - 1], query, metric)
    expected = [row for row in distances.argsort() if row not in removed_rows][:k]
    assert [int(hit.id) for hit in hits] == expected
    assert [hit.distance for hit in hits] == pytest.approx(distances[expected], rel=1e-4)


@pytest.mark.parametrize("metric", ["l1", "l2"])
def test_merged_ivf_index_returns_exact_distances(tmp_path, monkeypatch, metric):
    monkeypatch.setattr(dense_vector, "MIN_IVF_ROWS", 2000)
    vectors = make_random_signatures(6000, shape=(9, 19))
    collection = Collection.create(tmp_path, metric=metric, step=10)
    for rows in np.split(np.arange(6000), 2):
        collection.add_signatures(map(str, rows), vectors[rows])
    collection.rebuild()
    (file,) = tmp_path.glob("segments/*/p30.faiss")
    assert isinstance(faiss.read_index(str(file)), faiss.IndexIVFFlat)
    distances = compute_reference_distances(vectors[:, 2], vectors[4321, 2], metric)
    hits = collection.search_signature(vectors[4321, 2], 30, exact=True)
    assert [int(hit.id) for hit in hits] == distances.argsort()[:10].tolist()
    assert [hit.distance for hit in hits] == pytest.approx(np.sort(distances)[:10], rel=1e-4)
    assert collection.search_signature(vectors[4321, 2], 30)[0].id == "4321"
    assert len(collection.search_signature(vectors[0, 2], 30, k=10**12)) == 6000


def test_rebuild_writes_99_standard_faiss_files(collection, image_directory):
    collection.add_many(image_directory)
    collection.add(make_test_image(50), id="late")
    collection.remove(str(image_directory / "03.png"))
    collection.rebuild()
    files = sorted(collection.path.glob("segments/*/p*.faiss"))
    assert [file.name for file in files] == [f"p{percent:02}.faiss" for percent in range(1, 100)]
    index = faiss.read_index(str(files[49]))
    assert (index.ntotal, index.d, index.metric_type) == (12, 19, faiss.METRIC_L1)


def test_signature_method_equals_search_of_query_signature(collection, image_directory):
    collection.add_many(image_directory)
    query_image = make_test_image(7).convert("L").point(lambda intensity: 255 * (intensity > 120))
    hits = collection.search(query_image, method="signature")
    assert hits[0].id == str(image_directory / "07.png")
    assert (hits[0].score, hits[0].match) == (None, None)
    expected_hits = collection.search_signature(*query_signature(query_image))
    assert [(hit.id, hit.distance) for hit in hits] == [(hit.id, hit.distance) for hit in expected_hits]


def test_search_covers_all_pages_except_blank_ones(collection, image_directory):
    collection.add_many(image_directory, relative_to=image_directory)
    query = encode_multipage_tiff(make_test_image(3), Image.new("L", (300, 200), 255), make_test_image(9))
    result = collection.search(query, k=1, method="signature")
    assert {(hit.page, hit.id) for hit in result} == {(1, "03.png"), (3, "09.png")}
    assert [picture.page for picture in result.pictures] == [1, 3]


@pytest.mark.parametrize(
    ("vector", "percent", "k"),
    [
        (np.full(19, np.nan), 50, 1),
        (np.full(19, 1e30), 50, 1),
        (np.zeros(18), 50, 1),
        (["a"] * 19, 50, 1),
        ([[1], [1, 2]], 50, 1),
        (np.zeros(19), 101, 1),
        (np.zeros(19), float("nan"), 1),
        (np.zeros(19), 50, 0),
        (np.zeros(19), 50, 1.5),
    ],
)
def test_search_signature_rejects_invalid_arguments(collection, vector, percent, k):
    with pytest.raises(QbliError):
        collection.search_signature(vector, percent, k)


def test_add_signatures_rejects_invalid_batch_atomically(collection):
    vectors = make_random_signatures(2)
    with_nan = vectors.copy()
    with_nan[1, 50, 3] = np.nan
    for ids, array in [(["a", "b"], with_nan), (["a"], vectors), (["a", "a"], vectors), (["a", ""], vectors)]:
        with pytest.raises(QbliError):
            collection.add_signatures(ids, array)
    assert len(collection) == 0
