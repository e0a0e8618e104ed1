"""The Hamming prefilter and exact rescoring of large segments, against a NumPy reference."""

import itertools

import numpy as np
import pytest

from qbli_faiss.models.entry import Entry
from qbli_faiss.storage.columns import quantized_search, quantized_vector
from qbli_faiss.storage.columns.quantized_vector import QuantizedVectorColumn
from qbli_faiss.storage.columns.row_mask import RowMask
from qbli_faiss.storage.filtering.expressions import parse_filter
from qbli_faiss.storage.local_store import LocalStore
from qbli_faiss.storage.segment_files import SegmentFiles

DIMENSION, RECORD_BYTES = 128, 132
ROW_COUNT, VECTORS_PER_ROW = 17_011, 2  # 34,022 vectors: above the flat scan limit, with a partial last block
ROW_IDS = 100 + 3 * np.arange(ROW_COUNT)
ROW_IDS.flags.writeable = False
K, VARIANT_PENALTY, VECTOR_SCALE = 5, 0.05, 32
# Pairs of probe arrangement and per-component signs. The first is the identity.
VARIANTS = [
    (arrangement, sign * np.repeat([1, s, t, s * t], 32))
    for arrangement, sign, s, t in itertools.product((0, 1), (1, -1), (1, -1), (1, -1))
]
PROBE_COUNT = 2 * len(VARIANTS)
# Two noisy neighbors of each probe, the closer one first. They include the first and the last row.
PLANTED_POSITIONS = np.linspace(0, ROW_COUNT - 1, 2 * PROBE_COUNT).astype(int).reshape(PROBE_COUNT, 2)


@pytest.fixture(scope="module")
def probes():
    """Scaled so that an identical vector scores about 1."""
    components = np.random.default_rng(1).normal(size=(PROBE_COUNT, 2, DIMENSION))
    return (components / (VECTOR_SCALE * DIMENSION)).astype(np.float32)


@pytest.fixture(scope="module")
def vectors(probes):
    """Random vectors, with the neighbors of probe n planted in variant n % 16."""
    rng = np.random.default_rng(2)
    components = rng.normal(size=(ROW_COUNT, VECTORS_PER_ROW, DIMENSION))
    for index, positions in enumerate(PLANTED_POSITIONS):
        arrangement, signs = VARIANTS[index % len(VARIANTS)]
        target = signs * probes[index, arrangement] * VECTOR_SCALE * DIMENSION
        for position, correlation in zip(positions, (0.95, 0.7), strict=True):
            noise = (1 - correlation**2) ** 0.5 * rng.normal(size=DIMENSION)
            components[position, index % VECTORS_PER_ROW] = correlation * target + noise
    return np.clip(np.rint(VECTOR_SCALE * components), -127, 127).astype(np.int8)


@pytest.fixture(scope="module")
def row_values(vectors):
    records = np.pad(vectors, ((0, 0), (0, 0), (0, RECORD_BYTES - DIMENSION)), constant_values=-1)
    return [row.tobytes() for row in records]


@pytest.fixture(scope="module")
def column_data(row_values):
    return QuantizedVectorColumn("layouts", RECORD_BYTES).build_in_memory(row_values)


@pytest.fixture(scope="module")
def reference_scores(vectors, probes):
    """The exact score of each probe and row."""
    return compute_best_variant_scores(vectors, probes, VARIANT_PENALTY).max(2)


def compute_best_variant_scores(vectors, probes, penalty):
    """Return the maximum over all 16 variants, with shape (probe, row, vector)."""
    flat_vectors = vectors.reshape(-1, DIMENSION).astype(np.float32)
    scores = np.full((len(probes), len(flat_vectors)), -np.inf)
    for index, (arrangement, signs) in enumerate(VARIANTS):
        variant = (signs * probes[:, arrangement]).astype(np.float32)
        scores = np.maximum(scores, variant @ flat_vectors.T - (penalty if index else 0))
    return scores.reshape(len(probes), *vectors.shape[:2])


def make_mask(name):
    """Return a row mask. All but `all` exclude the closer neighbor of each probe."""
    fraction = {"all": 1, "deleted": 1, "half": 0.5, "sparse": 0.03, "tiny": 0.004}[name]
    mask = np.random.default_rng(3).random(ROW_COUNT) < fraction
    mask[PLANTED_POSITIONS] = name == "all", True
    return mask


def search_segment(column_data, mask, probes, *, exact=False):
    top_k = np.full((len(probes), K), -np.inf, np.float32), np.full((len(probes), K), -1)
    quantized_search.search_quantized_segment(
        column_data, ROW_IDS, RowMask(mask), probes, VARIANT_PENALTY, exact, top_k
    )
    return top_k


@pytest.mark.parametrize("mask_name", ["all", "deleted", "half", "sparse"])
def test_search_finds_planted_neighbors_in_all_variants(column_data, probes, reference_scores, mask_name):
    assert ROW_COUNT * VECTORS_PER_ROW > quantized_search.MAX_FLAT_SCAN_VECTORS
    mask = make_mask(mask_name)
    expected_positions = PLANTED_POSITIONS if mask_name == "all" else PLANTED_POSITIONS[:, 1:]

    scores, row_ids = search_segment(column_data, mask, probes)

    positions = ROW_IDS.searchsorted(row_ids)
    np.testing.assert_array_equal(positions[:, : expected_positions.shape[1]], expected_positions)
    assert mask[positions].all()
    assert all(len(set(probe_row_ids)) == K for probe_row_ids in row_ids.tolist())
    np.testing.assert_allclose(scores, np.take_along_axis(reference_scores, positions, 1), atol=1e-5)


@pytest.mark.parametrize("mask_name", ["all", "half", "tiny"])
def test_search_without_prefilter_equals_reference(column_data, probes, reference_scores, mask_name):
    mask = make_mask(mask_name)
    expected_positions = np.argsort(-np.where(mask, reference_scores, -np.inf), axis=1)[:, :K]

    _, row_ids = search_segment(column_data, mask, probes, exact=True)

    np.testing.assert_array_equal(row_ids, ROW_IDS[expected_positions])


@pytest.mark.parametrize("mask_name", ["all", "half"])
def test_prefilter_selects_highest_sign_scores(column_data, vectors, probes, mask_name):
    mask, penalty, target_count = make_mask(mask_name), 3, 100
    ranges = np.tile([[20_001, ROW_COUNT * VECTORS_PER_ROW], [70, 20_001]], (PROBE_COUNT, 1, 1))
    root_mean_square = np.sqrt((probes**2).mean((1, 2), keepdims=True))
    is_reliable = np.abs(probes) > quantized_search.MIN_RELIABLE_MAGNITUDE * root_mean_square
    is_reliable[..., -1] = False
    sign_scores = compute_best_variant_scores(
        np.where(vectors < 0, -1, 1), np.sign(probes) * is_reliable, penalty
    )
    sign_scores[:, ~mask] = sign_scores[:, : 70 // VECTORS_PER_ROW] = -np.inf

    candidates, counts = quantized_search._select_candidates(
        *column_data.index, ranges, mask, mask.all(), probes, penalty, target_count
    )

    for scores, buffer, count in zip(sign_scores.reshape(PROBE_COUNT, -1), candidates, counts, strict=True):
        selected = set(buffer[:count].tolist())
        above_cutoff = set(np.flatnonzero(scores > scores[buffer[:count]].min()).tolist())
        assert len(selected) == count >= target_count
        assert above_cutoff <= selected
        assert len(above_cutoff) < target_count


def test_inverted_file_finds_close_neighbors_in_half_of_its_lists(
    tmp_path, column_data, probes, reference_scores, monkeypatch
):
    monkeypatch.setattr(quantized_vector, "MIN_IVF_VECTORS", 1)
    monkeypatch.setattr(quantized_search, "BASE_NPROBE", 92)
    column, files = QuantizedVectorColumn("layouts", RECORD_BYTES), SegmentFiles(tmp_path, {})
    column.write(files, [(column_data, np.arange(ROW_COUNT))])
    data = column.open(files)

    scores, row_ids = search_segment(data, make_mask("all"), probes)
    _, exact_row_ids = search_segment(data, make_mask("all"), probes, exact=True)

    positions = ROW_IDS.searchsorted(row_ids)
    assert len(data.inverted_file.centroids) == 184
    assert np.count_nonzero(positions[:, 0] == PLANTED_POSITIONS[:, 0]) >= 0.85 * PROBE_COUNT
    np.testing.assert_allclose(scores, np.take_along_axis(reference_scores, positions, 1), atol=1e-5)
    np.testing.assert_array_equal(exact_row_ids, ROW_IDS[np.argsort(-reference_scores, axis=1)[:, :K]])


def test_search_handles_more_ties_than_candidate_capacity(row_values, probes):
    duplicate_data = QuantizedVectorColumn("layouts", RECORD_BYTES).build_in_memory(
        row_values[:1] * ROW_COUNT
    )

    scores, row_ids = search_segment(duplicate_data, make_mask("all"), probes[:1])

    assert len(set(row_ids[0].tolist())) == K
    assert scores.min() == scores.max() > 0.7


def test_snapshot_search_excludes_deleted_and_filtered_rows(tmp_path, row_values, probes):
    LocalStore.create(tmp_path / "store", {}, [QuantizedVectorColumn("layouts", RECORD_BYTES)], {})
    store = LocalStore(tmp_path / "store")
    # Exclude the closer neighbors: of probes 0 to 15 by deletion, and of the others by a filter.
    deleted_positions, filtered_positions = map(set, PLANTED_POSITIONS[:, 0].reshape(2, -1).tolist())
    with store.begin_transaction() as transaction:
        for position, value in enumerate(row_values):
            metadata = {"hidden": True} if position in filtered_positions else {}
            transaction.put_entry(Entry(str(position), metadata), {"layouts": value})
    with store.begin_transaction() as transaction:
        for position in deleted_positions:
            transaction.remove_entry(str(position))

    def find_nearest_positions(snapshot):
        filtered_snapshot = snapshot.apply_filter(parse_filter({"hidden": {"$ne": True}}, None))
        _, row_ids = filtered_snapshot.search_quantized_vectors("layouts", probes, K, VARIANT_PENALTY)
        return [int(snapshot.catalog.get_entry(row_id).id) for row_id in row_ids[:, 0].tolist()]

    assert store.read(find_nearest_positions) == PLANTED_POSITIONS[:, 1].tolist()
    (index_path,) = (tmp_path / "store").rglob("layouts.owners.npy")
    assert len(np.load(index_path)) > quantized_search.MAX_FLAT_SCAN_VECTORS
    store.close()
