"""The multi-probe hash index of binary descriptors, against a NumPy reference."""

import numpy as np
import pytest

from qbli_faiss.storage.columns import multi_probe
from qbli_faiss.storage.columns.binary_descriptor import BinaryDescriptorColumn

DESCRIPTOR_BITS, PROBE_COUNT, K = 96, 200, 3
DESCRIPTOR_COUNTS = [0, 512, 1, *np.random.default_rng(0).integers(0, 513, 100).tolist(), 0]
ROW_POSITIONS = np.repeat(np.arange(len(DESCRIPTOR_COUNTS)), DESCRIPTOR_COUNTS)
ROW_IDS = 10 + 2 * np.arange(len(DESCRIPTOR_COUNTS))
ROW_IDS.flags.writeable = False
HASH_BITS = 9  # for 48 to 96 descriptors per list
PLANTED_INDEXES = np.linspace(0, len(ROW_POSITIONS) - 1, PROBE_COUNT).astype(int)


@pytest.fixture(scope="module")
def components():
    """The descriptors before binarization."""
    return np.random.default_rng(1).normal(size=(len(ROW_POSITIONS), DESCRIPTOR_BITS)).astype(np.float32)


@pytest.fixture(scope="module")
def column_data(components):
    return build_column_data(components)


def pack_records(components):
    """Return records of four uint32: the sign bits, then the descriptor's index as its tag."""
    sign_bits = np.packbits(components < 0, 1, bitorder="little").view("<u4")
    return np.c_[sign_bits, np.arange(len(components), dtype="<u4")]


def build_column_data(components):
    rows = np.split(pack_records(components), np.cumsum(DESCRIPTOR_COUNTS)[:-1])
    return BinaryDescriptorColumn("keypoints").build_in_memory([row.tobytes() for row in rows])


def search_segment(column_data, probes, mask=None):
    shape = len(probes), K
    top_k = np.zeros(shape, np.float32), np.full(shape, -1), np.zeros(shape, np.uint32)
    mask = np.ones(len(ROW_IDS), bool) if mask is None else mask
    multi_probe.search_binary_segment(column_data, ROW_IDS, mask, probes, top_k)
    return top_k


@pytest.mark.parametrize("postings_per_chunk", [1 << 25, 1000, 30])
def test_build_inverted_lists_equals_reference(components, monkeypatch, postings_per_chunk):
    monkeypatch.setattr(multi_probe, "POSTINGS_PER_CHUNK", postings_per_chunk)
    first_64_bits = pack_records(components).view("<u8")[:, 0]
    hash_keys = (first_64_bits % 2**HASH_BITS).astype(int)
    indexes_in_row = np.concatenate([np.arange(count) for count in DESCRIPTOR_COUNTS])
    locations = (512 * ROW_POSITIONS + indexes_in_row).astype(np.uint64)
    expected_postings = (first_64_bits >> HASH_BITS) % 2**32 + (locations << 32)

    list_offsets, postings = build_column_data(components).get_inverted_lists()

    np.testing.assert_array_equal(list_offsets, np.r_[0, np.bincount(hash_keys).cumsum()])
    np.testing.assert_array_equal(postings, expected_postings[hash_keys.argsort(kind="stable")])


@pytest.mark.parametrize("allowed_fraction", [1, 0.5])
def test_search_finds_noisy_neighbors_with_reference_similarity(column_data, components, allowed_fraction):
    rng = np.random.default_rng(2)
    probes = (components[PLANTED_INDEXES] + rng.normal(0, 0.4, (PROBE_COUNT, DESCRIPTOR_BITS))).astype(
        np.float32
    )
    mask = rng.random(len(ROW_IDS)) < allowed_fraction
    reference = probes @ np.sign(components).T / np.abs(probes).sum(1, keepdims=True)

    similarities, row_ids, tags = search_segment(column_data, probes, mask)

    is_hit, is_allowed = row_ids >= 0, mask[ROW_POSITIONS[PLANTED_INDEXES]]
    assert np.mean((is_hit[:, 0] & (tags[:, 0] == PLANTED_INDEXES))[is_allowed]) >= 0.9
    assert mask[ROW_POSITIONS[tags[is_hit]]].all()
    assert (np.diff(similarities) <= 0).all()
    np.testing.assert_array_equal(row_ids[is_hit], ROW_IDS[ROW_POSITIONS[tags[is_hit]]])
    np.testing.assert_allclose(
        similarities[is_hit], np.take_along_axis(reference, tags, 1)[is_hit], atol=1e-5
    )


@pytest.mark.parametrize("flipped_bit_count", [0, 1, 2, 3])
def test_search_probes_lists_across_least_reliable_bits(column_data, components, flipped_bit_count):
    rng = np.random.default_rng(3)
    probes = np.sign(components[PLANTED_INDEXES])
    for probe in probes:
        probe[rng.choice(HASH_BITS, flipped_bit_count, replace=False)] *= -0.1

    _, row_ids, tags = search_segment(column_data, probes)

    np.testing.assert_array_equal(tags[:, 0], PLANTED_INDEXES)
    np.testing.assert_array_equal(row_ids[:, 0], ROW_IDS[ROW_POSITIONS[PLANTED_INDEXES]])


@pytest.mark.parametrize(("duplicate_count", "expected_hit_count"), [(1000, K), (5000, 0)])
def test_search_skips_lists_above_scan_budget(components, duplicate_count, expected_hit_count):
    duplicated = components.copy()
    duplicated[:duplicate_count] = components[0]

    similarities, _, _ = search_segment(build_column_data(duplicated), components[:1])

    assert np.count_nonzero(similarities == 1) == expected_hit_count


@pytest.mark.parametrize(("size_ratio", "length_ratio"), [(1, 1), (16, 4), (256, 16)])
def test_lists_grow_with_the_root_of_the_size(column_data, monkeypatch, size_ratio, length_ratio):
    base_offsets, _ = multi_probe.build_inverted_lists(column_data)
    monkeypatch.setattr(multi_probe, "BASE_RECORD_COUNT", int(base_offsets[-1]) / size_ratio)

    list_offsets, _ = multi_probe.build_inverted_lists(column_data)

    assert len(base_offsets) - 1 == length_ratio * (len(list_offsets) - 1)
