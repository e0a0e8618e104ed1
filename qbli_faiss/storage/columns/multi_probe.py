"""Kernels that build and search the multi-probe hash index of binary descriptors.

A probe is a query descriptor before binarization. It scans the inverted list of its own hash key, and those
of the keys that differ in its least reliable bits, where its components have the smallest magnitude. The
similarity of a stored descriptor is the correlation of its signs with the probe's components.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from qbli_faiss.jit.allocation import empty, zeros
from qbli_faiss.jit.compiler import inlined, kernel, subroutine
from qbli_faiss.jit.simd import (
    LANE_COUNT,
    broadcast_scalar,
    compute_greater_mask,
    compute_weighted_hamming,
    count_set_bits,
    count_trailing_zeros,
    prefetch_element,
    store_vector,
)
from qbli_faiss.storage.columns.binary_format import (
    DESCRIPTOR_BITS,
    MAX_RECORDS_PER_ROW,
    RECORD_BYTES,
    RECORD_INDEX_BITS,
    BinaryDescriptorData,
)
from qbli_faiss.storage.columns.blob import BlobData
from qbli_faiss.storage.prefetching import prefetch_ranges

type FloatArray = NDArray[np.float32]
type IntArray = NDArray[np.int64]
type WordArray = NDArray[np.uint32]

# The mean list length is at least this, and less than twice this, up to `BASE_RECORD_COUNT`. Above that it
# grows with the root of the count: a true match rarely shares a longer key, and scanning a list is cheap.
BASE_LIST_LENGTH, BASE_RECORD_COUNT = 48, 3_000_000
POSTINGS_PER_CHUNK = 1 << 25  # 270 MB; bounds the memory used to build an index
MAX_FLIPPED_BITS, MAX_PROBED_LISTS = 7, 24
# A record is read only if this weighted fraction of its posting's check bits matches the probe.
MIN_CHECK_BIT_AGREEMENT = 0.76
# A check bit has weight 3 instead of 1 if its component exceeds this fraction of the mean magnitude.
MIN_RELIABLE_MAGNITUDE = 0.7
# Per probe, or in mean list lengths if that is more. A longer list holds only common patterns.
MAX_SCANNED_POSTINGS, MAX_SCANNED_MEAN_LISTS = 4096, 42
MAX_SHORTLIST_RATIO = 8  # to k; more ties come only from many copies of one image
POSTINGS_PER_CACHE_LINE, PREFETCH_POSTINGS = 8, 160


def build_inverted_lists(blobs: BlobData) -> tuple[WordArray, Iterator[NDArray[np.uint64]]]:
    """Index the descriptor records in `blobs` by hash key.

    Returns:
        The list offsets, of shape (list count + 1,), and an iterator over the concatenated postings, in
        chunks of about `POSTINGS_PER_CHUNK`.
    """
    records = _view_records(blobs)
    min_length = round(BASE_LIST_LENGTH * max(1, len(records) / BASE_RECORD_COUNT) ** 0.5)
    list_count = 1 << max(0, (len(records) // min_length).bit_length() - 1)
    list_offsets = np.zeros(list_count + 1, np.uint32)
    _count_hash_keys(records, list_offsets)
    list_offsets.cumsum(out=list_offsets)
    list_offsets.flags.writeable = False
    chunk_offsets = np.arange(POSTINGS_PER_CHUNK, len(records), POSTINGS_PER_CHUNK, dtype=np.uint32)
    key_ranges = pairwise([0, *list_offsets.searchsorted(chunk_offsets).tolist(), list_count])
    return list_offsets, (
        _build_postings(records, blobs.offsets, list_offsets, *key_range) for key_range in key_ranges
    )


def search_binary_segment(
    data: BinaryDescriptorData,
    row_ids: IntArray,
    mask: NDArray[np.bool_],
    probes: FloatArray,
    top_k: tuple[FloatArray, IntArray, WordArray],
) -> None:
    """Merge a segment's most similar descriptors for each probe into `top_k`.

    Args:
        data: The segment's descriptors.
        row_ids: The row id at each position of the segment.
        mask: Whether the row at each position may be returned.
        probes: Shape (n, DESCRIPTOR_BITS). A negative component corresponds to a set bit.
        top_k: Similarities, row ids and tags of shape (n, k), by descending similarity. Updated in place.
    """
    list_offsets, postings = data.get_inverted_lists()
    key_bits, k = (len(list_offsets) - 2).bit_count(), top_k[0].shape[1]
    max_scanned = max(MAX_SCANNED_POSTINGS, MAX_SCANNED_MEAN_LISTS * len(postings) >> key_bits)
    words, list_bounds = _plan_probes(probes, list_offsets, max_scanned)
    prefetch_ranges(postings, list_bounds[:-1, :, 0], list_bounds[:-1, :, 1])
    indexes, locations = _shortlist_postings(words, list_bounds, postings, key_bits, mask, k, max_scanned)
    records, positions = _view_records(data), locations >> RECORD_INDEX_BITS
    record_indexes = data.offsets[positions] // RECORD_BYTES + (locations & MAX_RECORDS_PER_ROW - 1)
    prefetch_ranges(records, record_indexes, record_indexes + 1)
    # Clipped, because a large postings file is used without its full checksum.
    selected = records.take(record_indexes, 0, mode="clip")
    _score_records(selected, row_ids[positions], probes, words, indexes, *top_k)


def _view_records(blobs: BlobData) -> WordArray:
    return blobs.payload.view("<u4").reshape(-1, RECORD_BYTES // 4)


@kernel
def _count_hash_keys(records: WordArray, counts: WordArray) -> None:
    """Add the number of records with each hash key to `counts[key + 1]`."""
    for n in range(len(records)):
        counts[(records[n, 0] & len(counts) - 2) + 1] += 1


@inlined
def _extract_check_bits(low: int, high: int, key_bits: int) -> int:
    """Return the 32 bits that follow the hash key in a descriptor's first two words."""
    return (np.int64(low) >> key_bits | np.int64(high) << 32 - key_bits) & 0xFFFFFFFF  # type: ignore[return-value]


@kernel
def _build_postings(
    records: WordArray, row_offsets: IntArray, list_offsets: WordArray, start_key: int, stop_key: int
) -> NDArray[np.uint64]:
    """Return the concatenated inverted lists of the hash keys in `range(start_key, stop_key)`."""
    postings = empty(list_offsets[stop_key] - list_offsets[start_key], np.uint64)
    key_mask = len(list_offsets) - 2
    cursors, key_bits = list_offsets[start_key:stop_key].copy(), count_set_bits(key_mask)
    for position in range(len(row_offsets) - 1):
        first_record = row_offsets[position] // RECORD_BYTES
        for record_index in range(row_offsets[position + 1] // RECORD_BYTES - first_record):
            low, high = records[first_record + record_index, 0], records[first_record + record_index, 1]
            list_index = (low & key_mask) - start_key
            if list_index >= 0 and list_index < stop_key - start_key:
                location = position << RECORD_INDEX_BITS | record_index
                posting = _extract_check_bits(low, high, key_bits) | location << 32
                postings[cursors[list_index] - list_offsets[start_key]] = posting
                cursors[list_index] += 1
    return postings


@subroutine
def _generate_probe_keys(
    probe: FloatArray, key: int, key_bits: int, keys: IntArray, costs: FloatArray
) -> int:
    """Fill `keys` with the most probable hash keys of the probe's true match, and return their count."""
    keys[0], costs[0], count, flipped_bits = key, 0, 1, 0
    for _ in range(min(key_bits, MAX_FLIPPED_BITS)):
        weakest_bit, cost = 0, np.inf
        for bit in range(key_bits):
            if abs(probe[bit]) < cost and not flipped_bits >> bit & 1:
                weakest_bit, cost = bit, abs(probe[bit])
        flipped_bits |= 1 << weakest_bit
        # Merge the existing keys with their flipped copies in place, backwards. Both are sorted by cost.
        unflipped = flipped = count - 1
        for i in range(2 * count - 1, -1, -1):
            if flipped < 0:
                break
            if unflipped >= 0 and costs[unflipped] > costs[flipped] + cost:
                keys[i], costs[i], unflipped = keys[unflipped], costs[unflipped], unflipped - 1
            else:
                keys[i], costs[i] = keys[flipped] ^ 1 << weakest_bit, costs[flipped] + cost
                flipped -= 1
        count = min(2 * count, MAX_PROBED_LISTS)
    return count


@kernel
def _plan_probes(probes: FloatArray, list_offsets: WordArray, max_scanned: int) -> tuple[IntArray, IntArray]:
    """Return for each probe its words of sign bits and of reliable bits, and the bounds of its lists."""
    key_mask = len(list_offsets) - 2
    keys, costs = empty(2 * MAX_PROBED_LISTS, np.int64), empty(2 * MAX_PROBED_LISTS, np.float32)
    words = zeros((len(probes), 2, 3), np.int64)
    list_bounds = zeros((len(probes) + 1, MAX_PROBED_LISTS, 2), np.int64)  # the last row is only prefetched
    for n, probe in enumerate(probes):
        min_magnitude = MIN_RELIABLE_MAGNITUDE * _compute_l1_norm(probe) / DESCRIPTOR_BITS
        for word in range(3):
            sign_bits = reliable_bits = 0
            for i in range(32):
                sign_bits |= (probe[32 * word + i] < 0) << i
                reliable_bits |= (abs(probe[32 * word + i]) > min_magnitude) << i
            words[n, 0, word], words[n, 1, word] = sign_bits, reliable_bits
        list_count = _generate_probe_keys(
            probe, words[n, 0, 0] & key_mask, count_set_bits(key_mask), keys, costs
        )
        scan_budget = max_scanned
        for i in range(list_count):
            start, stop = int(np.int64(list_offsets[keys[i]])), int(np.int64(list_offsets[keys[i] + 1]))
            length = (stop - start) * (stop - start <= scan_budget)  # no branch, so cache misses overlap
            list_bounds[n, i, 0], list_bounds[n, i, 1] = start, start + length
            scan_budget -= length
    return words, list_bounds


@inlined
def _compute_l1_norm(probe: FloatArray) -> float:
    l1_norm = np.float32(1e-6)
    for i in range(DESCRIPTOR_BITS):
        l1_norm += abs(probe[i])
    return float(l1_norm)


@kernel
def _shortlist_postings(
    words: IntArray,
    list_bounds: IntArray,
    postings: NDArray[np.uint64],
    key_bits: int,
    mask: NDArray[np.bool_],
    k: int,
    max_scanned: int,
) -> tuple[IntArray, IntArray]:
    """Select the `k` postings of each probe, and their ties, by weighted Hamming distance on the check bits.

    Returns:
        The probe index and the location of each selected posting.
    """
    capacity = len(words) * k * MAX_SHORTLIST_RATIO
    probe_indexes, locations, total_count = empty(capacity, np.int64), empty(capacity, np.int64), 0
    candidates, candidate_distances = empty(max_scanned, np.int64), empty(max_scanned, np.int64)
    distances, histogram = empty(LANE_COUNT, np.float32), empty(DESCRIPTOR_BITS + 1, np.int64)
    for n in range(len(words)):
        check_bits = _extract_check_bits(words[n, 0, 0], words[n, 0, 1], key_bits)
        reliable_bits = _extract_check_bits(words[n, 1, 0], words[n, 1, 1], key_bits)
        max_distance = int((1 - MIN_CHECK_BIT_AGREEMENT) * (32 + 2 * count_set_bits(reliable_bits)))
        histogram[:], candidate_count, shortlist_size = 0, 0, 0
        for i in range(MAX_PROBED_LISTS):
            # Prefetch the start of the next probe's list now, and the rest of a list while it is scanned.
            next_start, next_stop = list_bounds[n + 1, i, 0], list_bounds[n + 1, i, 1]
            next_stop = min(next_stop, next_start + PREFETCH_POSTINGS)
            for offset in range(next_start, next_stop, POSTINGS_PER_CACHE_LINE):
                prefetch_element(postings, offset)
            stop = list_bounds[n, i, 1]
            for start in range(list_bounds[n, i, 0], stop, LANE_COUNT):
                if start + PREFETCH_POSTINGS < stop:
                    prefetch_element(postings, start + PREFETCH_POSTINGS)
                    prefetch_element(postings, start + PREFETCH_POSTINGS + POSTINGS_PER_CACHE_LINE)
                lane_count = min(LANE_COUNT, stop - start)
                lane_distances = compute_weighted_hamming(
                    postings, start, lane_count, check_bits, reliable_bits
                )
                lane_mask = compute_greater_mask(broadcast_scalar(max_distance + 0.5), lane_distances)
                lane_mask &= (1 << lane_count) - 1
                if lane_mask:
                    store_vector(distances, 0, lane_distances)
                while lane_mask:
                    lane, lane_mask = count_trailing_zeros(lane_mask), lane_mask & lane_mask - 1
                    distance, location = (
                        int(distances[lane]),
                        np.int64(postings[start + lane] >> np.uint64(32)),
                    )
                    position = location >> RECORD_INDEX_BITS  # out of range in a corrupt posting
                    if distance <= max_distance and position < len(mask) and mask[position]:
                        candidates[candidate_count], candidate_distances[candidate_count] = location, distance
                        histogram[distance] += 1
                        candidate_count, shortlist_size = candidate_count + 1, shortlist_size + 1
                        # Lower max_distance while at least k candidates remain within it.
                        while shortlist_size - histogram[max_distance] >= k:
                            shortlist_size -= histogram[max_distance]
                            max_distance -= 1
        tie_count = k * MAX_SHORTLIST_RATIO - (shortlist_size - histogram[max_distance])
        for j in range(candidate_count):
            tie_count -= candidate_distances[j] == max_distance
            if candidate_distances[j] < max_distance + (tie_count >= 0):
                probe_indexes[total_count], locations[total_count] = n, candidates[j]
                total_count += 1
    return probe_indexes[:total_count], locations[:total_count]


@kernel
def _score_records(
    records: WordArray,
    row_ids: IntArray,
    probes: FloatArray,
    words: IntArray,
    probe_indexes: IntArray,
    top_similarities: FloatArray,
    top_row_ids: IntArray,
    top_tags: WordArray,
) -> None:
    """Merge the shortlisted records, each with its row id and probe index, into the top k."""
    for j, n in enumerate(probe_indexes):
        probe, mismatch = probes[n], np.float32(0)
        for word in range(3):
            flipped_bits = np.uint32(records[j, word] ^ words[n, 0, word])
            for i in range(32):
                mismatch += abs(probe[32 * word + i]) if flipped_bits >> np.uint32(i) & 1 else np.float32(0)
        similarity, rank = 1 - 2 * mismatch / _compute_l1_norm(probe), top_similarities.shape[1] - 1
        if similarity > top_similarities[n, rank]:
            while rank and top_similarities[n, rank - 1] < similarity:
                top_similarities[n, rank] = top_similarities[n, rank - 1]
                top_row_ids[n, rank] = top_row_ids[n, rank - 1]
                top_tags[n, rank] = top_tags[n, rank - 1]
                rank -= 1
            top_similarities[n, rank] = similarity
            top_row_ids[n, rank] = row_ids[j]
            top_tags[n, rank] = records[j, 3]
