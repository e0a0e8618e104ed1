"""Search kernels for quantized vectors: a Hamming prefilter on the sign bits, then exact rescoring.

`quantized_vector` defines the 16 variants. In the kernels, a, b, c, d are the partial scores of the four
groups in the probe's first arrangement, and e, f, g, h are those in its second.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from qbli_faiss.jit.allocation import aligned_zeros, empty, zeros
from qbli_faiss.jit.compiler import inlined, kernel, subroutine
from qbli_faiss.jit.simd import (
    LANE_COUNT,
    broadcast_scalar,
    compute_abs,
    compute_greater_mask,
    count_differing_bits,
    count_trailing_zeros,
    load_vector,
    prefetch_element,
    select_max,
    store_vector,
)
from qbli_faiss.storage.columns.quantized_vector import (
    GROUP_COUNT,
    GROUP_DIMENSION,
    SIGN_BLOCK_VECTORS,
    VECTOR_DIMENSION,
    QuantizedVectorColumn,
    QuantizedVectorData,
    VectorBlocks,
)
from qbli_faiss.storage.columns.row_mask import RowMask
from qbli_faiss.storage.prefetching import prefetch_ranges

type FloatArray = NDArray[np.float32]
type IntArray = NDArray[np.int64]

MAX_FLAT_SCAN_VECTORS = 1 << 15  # larger segments are prefiltered, because a collection can have many
# Lists scanned for `BASE_DEPTH` hits when every row is allowed, so the work grows with the root of the size.
BASE_NPROBE, BASE_DEPTH = 128, 12
# The prefilter keeps about CANDIDATES_PER_HIT * k + CANDIDATES_PER_SQRT_SIZE * sqrt(scanned count) vectors.
CANDIDATES_PER_HIT, CANDIDATES_PER_SQRT_SIZE = 8, 1.0
# A probe's sign bit is reliable if the component's magnitude exceeds this fraction of the probe's RMS.
MIN_RELIABLE_MAGNITUDE = 0.6
WORDS_PER_SIGN_BLOCK, PREFETCH_BLOCKS = SIGN_BLOCK_VECTORS * VECTOR_DIMENSION // 32, 3
SIGN_SCORE_SCALE = 64  # the approximate sign score of two identical vectors, whose exact score is 1


def search_quantized_segment(
    data: QuantizedVectorData,
    row_ids: IntArray,
    row_mask: RowMask,
    probes: FloatArray,
    variant_penalty: float,
    exact: bool,
    top_k: tuple[FloatArray, IntArray],
) -> None:
    """Merge a segment's best rows for each probe into `top_k`.

    Args:
        data: The segment's vectors.
        row_ids: The row id at each position of the segment.
        row_mask: The rows that may be returned.
        probes: Shape (n, 2, VECTOR_DIMENSION), C-contiguous: both arrangements of each probe.
        variant_penalty: Subtracted from the score of every variant but the identity.
        exact: Whether to skip the prefilter and score every allowed vector.
        top_k: Scores and row ids of shape (n, k), by descending score. Updated in place.
    """
    top_scores, top_row_ids = top_k

    def score_blocks(blocks: VectorBlocks, subset: slice = slice(None)) -> None:
        scores = _score_lanes(blocks[0], probes[subset], variant_penalty)
        _merge_lanes(scores, blocks[1], row_ids, row_mask.mask, top_scores[subset], top_row_ids[subset])

    vector_count, k = len(data.records), top_scores.shape[1]
    if vector_count <= MAX_FLAT_SCAN_VECTORS:
        if not data.block_cache:
            data.block_cache.append(_gather_vectors(data, np.arange(vector_count)))
        score_blocks(data.block_cache[0])
    elif exact:
        allowed_indexes = np.flatnonzero(row_mask.mask[data.index.row_positions])
        for start in range(0, len(allowed_indexes), MAX_FLAT_SCAN_VECTORS):
            score_blocks(_gather_vectors(data, allowed_indexes[start : start + MAX_FLAT_SCAN_VECTORS]))
    else:
        depth_ratio = max(1, k / BASE_DEPTH) * len(row_ids) / row_mask.row_count
        ranges = _select_ranges(data, probes, variant_penalty, round(BASE_NPROBE * depth_ratio))
        block_ranges = ranges // SIGN_BLOCK_VECTORS
        prefetch_ranges(data.index.sign_bits, block_ranges[..., 0], block_ranges[..., 1] + 1)
        scanned_count = np.diff(ranges).sum() / max(1, len(probes))
        candidates, counts = _select_candidates(
            *data.index,
            ranges,
            row_mask.mask,
            row_mask.row_count == len(row_ids),
            probes,
            round(variant_penalty * SIGN_SCORE_SCALE),
            CANDIDATES_PER_HIT * k + round(CANDIDATES_PER_SQRT_SIZE * scanned_count**0.5),
        )
        for n, count in enumerate(counts.tolist()):
            score_blocks(_gather_vectors(data, candidates[n, :count]), slice(n, n + 1))


def _select_ranges(data: QuantizedVectorData, probes: FloatArray, penalty: float, nprobe: int) -> IntArray:
    """Return shape (probe, n, 2): the bounds in the sign index of the nearest lists, or of all vectors."""
    if data.inverted_file is None or nprobe >= len(data.inverted_file.centroids):
        return np.tile([0, len(data.records)], (len(probes), 1, 1))
    centroids, list_offsets, _ = data.inverted_file
    list_ids = np.arange(len(centroids))
    if not data.block_cache:
        data.block_cache.append(_gather_blocks(centroids, list_ids, list_ids.astype(np.int32)))
    scores = _score_lanes(data.block_cache[0][0], probes, penalty)[:, : len(centroids)]
    nearest = np.argsort(-scores)[:, :nprobe]
    return np.stack([list_offsets[nearest], list_offsets[nearest + 1]], 2)


def _gather_vectors(data: QuantizedVectorData, indexes: IntArray) -> VectorBlocks:
    """Return the vectors at `indexes` of the sign index."""
    lists = data.inverted_file
    record_indexes = lists.record_indexes[indexes].astype(np.int64) if lists else indexes
    prefetch_ranges(data.records, record_indexes, record_indexes + 1)
    return _gather_blocks(data.records, record_indexes, data.index.row_positions[indexes])


def compile_sign_scan() -> None:
    """Compile the kernels that only segments of more than `MAX_FLAT_SCAN_VECTORS` vectors use."""
    row_count, record_bytes = MAX_FLAT_SCAN_VECTORS + 1, VECTOR_DIMENSION + 4
    data = QuantizedVectorColumn("", record_bytes).build_in_memory([bytes(record_bytes)] * row_count)
    row_ids, probes = np.arange(row_count), np.zeros((1, 2, VECTOR_DIMENSION), np.float32)
    row_ids.flags.writeable = False
    top_k = np.zeros((1, 1), np.float32), np.zeros((1, 1), np.int64)
    search_quantized_segment(data, row_ids, RowMask(np.ones(row_count, bool)), probes, 0.0, False, top_k)


@kernel
def _gather_blocks(
    records: NDArray[np.int8], indexes: IntArray, row_positions: NDArray[np.int32]
) -> VectorBlocks:
    """Transpose the vectors at `indexes` into blocks of 16 SIMD lanes, labeled with `row_positions`."""
    block_count = (len(indexes) + LANE_COUNT - 1) // LANE_COUNT
    blocks = zeros((block_count, VECTOR_DIMENSION, LANE_COUNT), np.int8)
    lane_positions = empty(block_count * LANE_COUNT, np.int32)
    lane_positions[:] = -1
    gathered = empty((len(indexes), VECTOR_DIMENSION), np.int8)
    for n in range(len(indexes)):  # a separate, short loop lets many cache misses overlap
        record, vector = records[indexes[n]], gathered[n]
        for i in range(VECTOR_DIMENSION):
            vector[i] = record[i]
        lane_positions[n] = row_positions[n]
    for n in range(len(indexes)):
        block, vector, lane = blocks[n // LANE_COUNT], gathered[n], np.uintp(n % LANE_COUNT)
        for i in range(VECTOR_DIMENSION):
            block[i, lane] = vector[i]
    return blocks, lane_positions


@subroutine
def _encode_probe_signs(probes: FloatArray) -> NDArray[np.uint32]:
    """Return shape (probe, 3, 32): sign bytes, reliability mask bytes, and reliable bits per group.

    Each sign byte and mask byte is repeated in the four bytes of a word.
    """
    words = zeros((len(probes), 3, 2 * VECTOR_DIMENSION // 8), np.uint32)
    for n in range(len(probes)):
        components, energy = probes[n].ravel(), 0.0
        for component in components:
            energy += component * component
        for i, component in enumerate(components):
            # The last component is always masked, so that a sign score fits in an int8.
            is_reliable = (
                component * component * len(components) > MIN_RELIABLE_MAGNITUDE**2 * energy
                and i % VECTOR_DIMENSION < VECTOR_DIMENSION - 1
            )
            words[n, 0, i // 8] |= (component < 0) * 0x01010101 << i % 8
            words[n, 1, i // 8] |= is_reliable * 0x01010101 << i % 8
            words[n, 2, i // GROUP_DIMENSION] += is_reliable
    return words


@inlined
def _score_group_signs(
    sign_bits: NDArray[np.uint32], block: int, words: NDArray[np.uint32], n: int, group: int
) -> Any:
    """Return, for each vector of `block`, the matching minus the differing reliable bits of probe `n`."""
    offset, i = (block * GROUP_COUNT + group % GROUP_COUNT) * SIGN_BLOCK_VECTORS, 4 * group
    distance = (
        count_differing_bits(sign_bits, offset, words[n, 0, i], words[n, 1, i])
        + count_differing_bits(sign_bits, offset + LANE_COUNT, words[n, 0, i + 1], words[n, 1, i + 1])
    ) + (
        count_differing_bits(sign_bits, offset + 2 * LANE_COUNT, words[n, 0, i + 2], words[n, 1, i + 2])
        + count_differing_bits(sign_bits, offset + 3 * LANE_COUNT, words[n, 0, i + 3], words[n, 1, i + 3])
    )
    return broadcast_scalar(np.int8(words[n, 2, group])) - distance - distance


@kernel
def _select_candidates(
    sign_bits: NDArray[np.uint32],
    row_positions: NDArray[np.int32],
    ranges: IntArray,
    mask: NDArray[np.bool_],
    all_allowed: bool,  # saves two cache misses per candidate
    probes: FloatArray,
    variant_penalty: int,
    target_count: int,
) -> tuple[IntArray, IntArray]:
    """Return for each probe a buffer of the best indexes in `ranges` by sign score, and its length.

    The length is from one to two times `target_count`, if that many vectors are allowed.
    """
    words, capacity = _encode_probe_signs(probes), 4 * target_count
    candidates, counts = empty((len(probes), capacity), np.int64), empty(len(probes), np.int64)
    candidate_scores, histogram = empty(capacity, np.int64), empty(VECTOR_DIMENSION + 2, np.int64)
    lane_scores = empty(SIGN_BLOCK_VECTORS, np.int8)
    for n in range(len(probes)):
        histogram[:] = 0
        count = threshold = count_above_threshold = 0
        for index in range(ranges.shape[1]):
            start, stop = ranges[n, index, 0], ranges[n, index, 1]
            for first_vector in range(start - start % SIGN_BLOCK_VECTORS, stop, SIGN_BLOCK_VECTORS):
                block = first_vector // SIGN_BLOCK_VECTORS
                for word in range(0, WORDS_PER_SIGN_BLOCK, LANE_COUNT):
                    prefetch_element(sign_bits, (block + PREFETCH_BLOCKS) * WORDS_PER_SIGN_BLOCK + word)
                a = _score_group_signs(sign_bits, block, words, n, 0)
                e = _score_group_signs(sign_bits, block, words, n, 4)
                b = _score_group_signs(sign_bits, block, words, n, 1)
                f = _score_group_signs(sign_bits, block, words, n, 5)
                c = _score_group_signs(sign_bits, block, words, n, 2)
                g = _score_group_signs(sign_bits, block, words, n, 6)
                d = _score_group_signs(sign_bits, block, words, n, 3)
                h = _score_group_signs(sign_bits, block, words, n, 7)
                variant_scores = select_max(_score_best_variant(a, b, c, d), _score_best_variant(e, f, g, h))
                penalized_scores = variant_scores - broadcast_scalar(np.int8(variant_penalty))
                scores = select_max((a + b) + (c + d), penalized_scores)
                lane_mask = compute_greater_mask(scores, broadcast_scalar(np.int8(threshold - 1)))
                if lane_mask:
                    store_vector(lane_scores, 0, scores)
                while lane_mask:
                    lane, lane_mask = count_trailing_zeros(lane_mask), lane_mask & lane_mask - 1
                    score, vector = int(lane_scores[lane]), first_vector + lane
                    # At most target_count vectors that tie with the threshold are accepted.
                    if (
                        start <= vector < stop
                        and score >= threshold
                        and (score > threshold or histogram[score] < target_count)
                        and (all_allowed or mask[row_positions[vector]])
                    ):
                        if count == capacity:
                            count = _prune_candidates(candidates[n], candidate_scores, count, threshold)
                        candidates[n, count], candidate_scores[count] = vector, score
                        count += 1
                        histogram[score] += 1
                        count_above_threshold += score > threshold
                        while count_above_threshold >= target_count:
                            threshold += 1
                            count_above_threshold -= histogram[threshold]
        counts[n] = _prune_candidates(candidates[n], candidate_scores, count, threshold)
    return candidates, counts


@inlined
def _score_best_variant(a: Any, b: Any, c: Any, d: Any) -> Any:
    """Return the maximum of +-(a + s b + t c + s t d) over all signs s and t."""
    return select_max(compute_abs(a + b) + compute_abs(c + d), compute_abs(a - b) + compute_abs(c - d))


@inlined
def _prune_candidates(candidates: IntArray, scores: IntArray, count: int, threshold: int) -> int:
    """Remove, in place, the candidates that score below `threshold`, and return the new count."""
    new_count = 0
    for i in range(count):
        candidates[new_count], scores[new_count] = candidates[i], scores[i]
        new_count += scores[i] >= threshold
    return new_count


@kernel
def _score_lanes(blocks: NDArray[np.int8], probes: FloatArray, variant_penalty: float) -> FloatArray:
    """Return shape (probe, lane): the exact scores for the output of `_gather_blocks`."""
    dimension = blocks.shape[1]
    group_dimension = dimension // 4
    block, result = (
        aligned_zeros(dimension * LANE_COUNT),
        empty((len(probes), len(blocks) * LANE_COUNT), np.float32),
    )
    for block_index in range(len(blocks)):
        for offset in range(0, dimension * LANE_COUNT, LANE_COUNT):
            store_vector(block, offset, load_vector(blocks, block_index * dimension * LANE_COUNT + offset))
        for n in range(len(probes)):
            first, second = probes[n, 0], probes[n, 1]
            a = b = c = d = e = f = g = h = broadcast_scalar(0)
            for i in range(group_dimension):
                j = np.uintp(i + group_dimension)
                k = np.uintp(i + 2 * group_dimension)
                m = np.uintp(i + 3 * group_dimension)
                p = load_vector(block, i * LANE_COUNT)
                q = load_vector(block, (i + group_dimension) * LANE_COUNT)
                r = load_vector(block, (i + 2 * group_dimension) * LANE_COUNT)
                s = load_vector(block, (i + 3 * group_dimension) * LANE_COUNT)
                a, e = a + p * broadcast_scalar(first[i]), e + p * broadcast_scalar(second[i])
                b, f = b + q * broadcast_scalar(first[j]), f + q * broadcast_scalar(second[j])
                c, g = c + r * broadcast_scalar(first[k]), g + r * broadcast_scalar(second[k])
                d, h = d + s * broadcast_scalar(first[m]), h + s * broadcast_scalar(second[m])
            variant_scores = select_max(_score_best_variant(a, b, c, d), _score_best_variant(e, f, g, h))
            penalized_scores = variant_scores - broadcast_scalar(variant_penalty)
            scores = select_max((a + b) + (c + d), penalized_scores)
            store_vector(result, (n * len(blocks) + block_index) * LANE_COUNT, scores)
    return result


@kernel
def _merge_lanes(
    scores: FloatArray,
    lane_positions: NDArray[np.int32],
    row_ids: IntArray,
    mask: NDArray[np.bool_],
    top_scores: FloatArray,
    top_row_ids: IntArray,
) -> None:
    """Merge the output of `_score_lanes` into the top k."""
    for n in range(len(scores)):
        for first_lane in range(0, len(lane_positions), LANE_COUNT):
            lane_scores = load_vector(scores, n * len(lane_positions) + first_lane)
            lane_mask = compute_greater_mask(lane_scores, broadcast_scalar(top_scores[n, -1]))
            while lane_mask:
                lane, lane_mask = first_lane + count_trailing_zeros(lane_mask), lane_mask & lane_mask - 1
                position = lane_positions[lane]
                if scores[n, lane] > top_scores[n, -1] and position >= 0 and mask[position]:
                    _insert_row(top_scores[n], top_row_ids[n], scores[n, lane], row_ids[position])


@inlined
def _insert_row(scores: FloatArray, row_ids: IntArray, score: float, row_id: int) -> None:
    """Insert into a list sorted by descending score, keeping only the best score of each row."""
    rank = len(row_ids) - 1
    for i in range(len(row_ids)):
        if row_ids[i] == row_id:
            if scores[i] >= score:
                return
            rank = i
            break
    while rank and scores[rank - 1] < score:
        scores[rank], row_ids[rank] = scores[rank - 1], row_ids[rank - 1]
        rank -= 1
    scores[rank], row_ids[rank] = score, row_id
