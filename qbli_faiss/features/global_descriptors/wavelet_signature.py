"""Wavelet signatures of the binarizations of an image.

The transform is linear, and consecutive binarizations differ in few pixels. Pixels are therefore set to
white in descending intensity order, each adding its impulse response to levels 1 and 2, and magnitudes
are summed at every threshold. The deeper levels are small, and are filtered 16 thresholds at a time.

The coefficients of levels 1 and 2 are stored in tiles of one SIMD vector: 2 x 2 positions of cA, cH, cV, cD.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pywt
from numpy.typing import NDArray

from qbli_faiss.geometry.array_types import FloatArray, GrayscaleImage
from qbli_faiss.jit.allocation import aligned_zeros, empty, zeros
from qbli_faiss.jit.compiler import inlined, kernel, subroutine
from qbli_faiss.jit.simd import (
    LANE_COUNT,
    broadcast_scalar,
    compute_abs,
    load_vector,
    select_even_lanes,
    select_odd_lanes,
    store_vector,
)
from qbli_faiss.models.settings import Settings

SIGNATURE_IMAGE_SIZE = 256
SLOT_STRIDE = 64 * 64 + LANE_COUNT  # Padded, so that the 16 slots do not map to one cache set.


class ImpulseResponses(NamedTuple):
    """The response of one level to a white pixel, separated into a row factor and a column factor."""

    rows: FloatArray  # Flattened (pixel phase within a tile, tile, lane).
    columns: FloatArray
    first_tiles: NDArray[np.intp]  # Per phase, relative to the tile of the pixel.
    tile_counts: NDArray[np.intp]  # Per phase, the number of tiles in the support.
    # Ranges as tuples, whose lengths are compile-time constants.
    phases: tuple[int, ...]  # One element per pixel along a tile.
    support: tuple[int, ...]  # One element per tile along the widest response.


class WaveletFilterBank(NamedTuple):
    """The impulse responses of levels 1 and 2, and the filter taps for the deeper levels."""

    fine: ImpulseResponses
    coarse: ImpulseResponses
    low: tuple[np.float32, ...]
    high: tuple[np.float32, ...]


def compute_signatures(image: GrayscaleImage, settings: Settings) -> FloatArray:
    """Return the signature of a 256 x 256 `image` at each of `settings.percents`, with `settings.shape`."""
    order, cumulative_counts = _sort_by_intensity(
        _flatten_read_only(image), _build_scan_order(settings.wavelet)
    )
    black_counts = cumulative_counts[_compute_thresholds(cumulative_counts, float(settings.step))]
    return _compute_binary_signatures(
        order, black_counts, settings.levels, *_build_filter_bank(settings.wavelet)
    )


def compute_query_signature(image: GrayscaleImage, settings: Settings) -> tuple[FloatArray, float]:
    """Binarize a 256 x 256 `image` at the midpoint of its intensity range.

    Returns:
        The signature, and the value of `settings.percents` closest to the percentage of black pixels.
    """
    order, cumulative_counts = _sort_by_intensity(
        _flatten_read_only(image), _build_scan_order(settings.wavelet)
    )
    black_counts = cumulative_counts[[(int(image.min()) + int(image.max()) + 1) // 2]]
    vectors = _compute_binary_signatures(
        order, black_counts, settings.levels, *_build_filter_bank(settings.wavelet)
    )
    return vectors[0], settings.percents[settings.get_percent_index(100 * int(black_counts[0]) / image.size)]


def _flatten_read_only(image: GrayscaleImage) -> GrayscaleImage:
    """Always pass read-only arrays: numba would compile a second specialization for writable ones."""
    pixels = image.ravel()
    pixels.flags.writeable = False
    return pixels


@cache
def _build_filter_bank(wavelet: str) -> WaveletFilterBank:
    filters = pywt.Wavelet(wavelet)
    low1, high1 = pywt.dwt(np.eye(SIGNATURE_IMAGE_SIZE), filters, "periodization")
    low2, high2 = pywt.dwt(low1, filters, "periodization")
    low, high = (tuple(np.array(taps, np.float32)) for taps in (filters.dec_lo, filters.dec_hi))
    return WaveletFilterBank(
        _tile_impulse_responses(low1, high1), _tile_impulse_responses(low2, high2), low, high
    )


@cache
def _build_scan_order(wavelet: str) -> NDArray[np.uint16]:
    """Return the order in which pixels of equal intensity are processed.

    It is scattered, because adjacent pixels update the same tiles and would stall on each other's stores.
    Impulse responses of equal shape are grouped, so that the loop exits are predictable branches.
    """
    positions = (
        np.arange(SIGNATURE_IMAGE_SIZE * SIGNATURE_IMAGE_SIZE)
        * 40503
        % (SIGNATURE_IMAGE_SIZE * SIGNATURE_IMAGE_SIZE)
    )  # 65,536 / golden ratio.
    tile_counts = _build_filter_bank(wavelet).coarse.tile_counts
    shapes = (
        tile_counts[positions // SIGNATURE_IMAGE_SIZE % len(tile_counts)] * SIGNATURE_IMAGE_SIZE
        + tile_counts[positions % len(tile_counts)]
    )
    return positions[shapes.argsort(kind="stable")].astype(np.uint16)


def _tile_impulse_responses(low: NDArray[np.float64], high: NDArray[np.float64]) -> ImpulseResponses:
    """Split single-pixel responses of shape (pixel, position) into tiles."""
    tile_count = low.shape[1] // 2
    phase_count = SIGNATURE_IMAGE_SIZE // tile_count
    middle = slice(
        SIGNATURE_IMAGE_SIZE // 2, SIGNATURE_IMAGE_SIZE // 2 + phase_count
    )  # Avoids the periodic boundary.
    responses = np.stack([low[middle], high[middle]], -1).reshape(phase_count, tile_count, 2, 2)
    is_nonzero = responses.any((2, 3))
    first_tiles, support = is_nonzero.argmax(1), int(is_nonzero.sum(1).max())
    cropped = np.stack([responses[phase, start : start + support] for phase, start in enumerate(first_tiles)])
    lane = np.arange(LANE_COUNT)
    rows, columns = (aligned_zeros(phase_count * support * LANE_COUNT) for _ in range(2))
    rows[:] = cropped[:, :, lane >> 3, lane & 1].ravel()
    columns[:] = cropped[:, :, lane >> 2 & 1, lane >> 1 & 1].ravel()
    return ImpulseResponses(
        rows,
        columns,
        first_tiles - tile_count // 2,
        is_nonzero.sum(1),
        tuple(range(phase_count)),
        tuple(range(support)),
    )


def _compute_thresholds(cumulative_counts: NDArray[np.intp], step: float) -> NDArray[np.intp]:
    """Return the lowest threshold that best approximates each black percentage.

    Pixels of equal intensity stay on one side of a threshold, so a uniform background is never split.
    """
    counts = 200 * cumulative_counts  # In half percents, so that ties are exact.
    targets = np.arange(1, round(100 / step)) * (round(2 * step) * cumulative_counts[-1])
    upper_indices = counts.searchsorted(targets)
    lower, upper = counts[upper_indices - 1], counts[upper_indices]
    return np.asarray(counts.searchsorted(np.where(upper - targets < targets - lower, upper, lower)))


@kernel
def _sort_by_intensity(
    pixels: GrayscaleImage, scan_order: NDArray[np.uint16]
) -> tuple[NDArray[np.uint16], NDArray[np.intp]]:
    """Return the pixel positions by ascending intensity, and the pixel count below each intensity."""
    # A counting sort. One histogram per quarter avoids stalls on runs of equal intensity.
    quarter = len(pixels) // 4
    histograms = zeros((4, 256), np.uint32)
    for i in range(quarter):
        for part in range(4):
            histograms[part, pixels[scan_order[np.uintp(part * quarter + i)]]] += 1
    cumulative_counts = zeros(257, np.intp)
    total = 0
    for intensity in range(256):
        for part in range(4):
            count = histograms[part, intensity]
            histograms[part, intensity] = total
            total += count
        cumulative_counts[intensity + 1] = total
    order = empty(len(pixels), np.uint16)
    for i in range(quarter):
        for part in range(4):
            position = scan_order[np.uintp(part * quarter + i)]
            order[histograms[part, pixels[position]]] = position
            histograms[part, pixels[position]] += 1
    return order, cumulative_counts


@inlined
def _add_white_pixels(tiles: FloatArray, positions: NDArray[np.uint16], responses: ImpulseResponses) -> Any:
    """Add the impulse responses of `positions` to a level; return the change in each lane's L1 norm."""
    rows, columns, first_tiles, tile_counts, phases, support = responses
    tile_size, tiles_per_row = len(phases), SIGNATURE_IMAGE_SIZE // len(phases)
    total_change = broadcast_scalar(0)
    for position in positions:
        y, x = np.intp(position) >> 8, np.intp(position) & 255
        phase_y, phase_x = y & (tile_size - 1), x & (tile_size - 1)
        top, left = y // tile_size + first_tiles[phase_y], x // tile_size + first_tiles[phase_x]
        height, width = tile_counts[phase_y], tile_counts[phase_x]
        change = broadcast_scalar(0)
        for i in range(len(support)):
            if i > 1 and i == height:
                break
            row = load_vector(rows, (phase_y * len(support) + i) * LANE_COUNT)
            row_offset = ((top + i) & (tiles_per_row - 1)) * tiles_per_row
            for j in range(len(support)):
                if j > 1 and j == width:
                    break
                offset = (row_offset + ((left + j) & (tiles_per_row - 1))) * LANE_COUNT
                before = load_vector(tiles, offset)
                after = before + row * load_vector(columns, (phase_x * len(support) + j) * LANE_COUNT)
                store_vector(tiles, offset, after)
                change = change + (compute_abs(after) - compute_abs(before))
        total_change = total_change + change
    return total_change


@subroutine
def _copy_approximation(tiles: FloatArray, slots: FloatArray, slot: int) -> Any:
    """Copy cA of level 2 into one of 16 slots, and return each lane's L1 norm."""
    total = broadcast_scalar(0)
    for offset in range(0, len(tiles), 4 * LANE_COUNT):
        a, b = load_vector(tiles, offset), load_vector(tiles, offset + LANE_COUNT)
        c, d = load_vector(tiles, offset + 2 * LANE_COUNT), load_vector(tiles, offset + 3 * LANE_COUNT)
        total = total + ((compute_abs(a) + compute_abs(b)) + (compute_abs(c) + compute_abs(d)))
        store_vector(
            slots,
            slot * SLOT_STRIDE + offset // 4,
            select_even_lanes(select_even_lanes(a, b), select_even_lanes(c, d)),
        )
    return total


@subroutine
def _interleave_slots(slots: FloatArray, batch: FloatArray, scratch: FloatArray) -> None:
    """Transpose 16 slots into one 64 x 64 image with one slot per lane."""
    for block in range(256):
        for slot in range(LANE_COUNT):
            store_vector(
                scratch, slot * LANE_COUNT, load_vector(slots, slot * SLOT_STRIDE + block * LANE_COUNT)
            )
        for step in range(4):  # Four deinterleaving passes transpose 16 x 16.
            for pair in range(8):
                offset = (16 * step + 2 * pair) * LANE_COUNT
                left, right = load_vector(scratch, offset), load_vector(scratch, offset + LANE_COUNT)
                store_vector(scratch, (16 * step + 16 + pair) * LANE_COUNT, select_even_lanes(left, right))
                store_vector(scratch, (16 * step + 24 + pair) * LANE_COUNT, select_odd_lanes(left, right))
        for lane in range(LANE_COUNT):
            y, x = block // 8 * 2 + lane // 2 % 2, block % 8 * 8 + lane // 4 * 2 + lane % 2
            store_vector(batch, (64 * y + x) * LANE_COUNT, load_vector(scratch, (64 + lane) * LANE_COUNT))


@subroutine
def _filter_level(
    batch: FloatArray,
    size: int,
    low: tuple[np.float32, ...],
    high: tuple[np.float32, ...],
    scratch: FloatArray,
    means: FloatArray,
) -> None:
    """Replace 16 interleaved images with their cA, and write the mean magnitudes of cA, cH, cV, cD."""
    half, wrap_mask, center = size // 2, size - 1, len(low) // 2
    row_offset = half * half * LANE_COUNT  # `scratch` is the new cA, then a low-pass and a high-pass row.
    sum_a = sum_h = sum_v = sum_d = broadcast_scalar(0)
    for y in range(half):
        for x in range(size):
            low_pass = high_pass = broadcast_scalar(0)
            for tap in range(len(low)):
                value = load_vector(batch, (((2 * y + center - tap) & wrap_mask) * size + x) * LANE_COUNT)
                low_pass = low_pass + broadcast_scalar(low[tap]) * value
                high_pass = high_pass + broadcast_scalar(high[tap]) * value
            store_vector(scratch, row_offset + 2 * x * LANE_COUNT, low_pass)
            store_vector(scratch, row_offset + (2 * x + 1) * LANE_COUNT, high_pass)
        for x in range(half):
            a = h = v = d = broadcast_scalar(0)
            for tap in range(len(low)):
                offset = row_offset + 2 * ((2 * x + center - tap) & wrap_mask) * LANE_COUNT
                low_pass, high_pass = load_vector(scratch, offset), load_vector(scratch, offset + LANE_COUNT)
                a, v = a + broadcast_scalar(low[tap]) * low_pass, v + broadcast_scalar(high[tap]) * low_pass
                h, d = h + broadcast_scalar(low[tap]) * high_pass, d + broadcast_scalar(high[tap]) * high_pass
            store_vector(scratch, (y * half + x) * LANE_COUNT, a)
            sum_a, sum_h = sum_a + compute_abs(a), sum_h + compute_abs(h)
            sum_v, sum_d = sum_v + compute_abs(v), sum_d + compute_abs(d)
    for offset in range(0, row_offset, LANE_COUNT):
        store_vector(batch, offset, load_vector(scratch, offset))
    for band, total in enumerate((sum_a, sum_h, sum_v, sum_d)):
        store_vector(means, band * LANE_COUNT, total * broadcast_scalar(1 / (half * half)))


@kernel
def _compute_binary_signatures(
    order: NDArray[np.uint16],
    black_counts: NDArray[np.intp],
    levels: int,
    fine: ImpulseResponses,
    coarse: ImpulseResponses,
    low: tuple[np.float32, ...],
    high: tuple[np.float32, ...],
) -> FloatArray:
    """Return one signature per ascending `black_counts` value: that many pixels of `order` are black."""
    level1, level2 = (
        aligned_zeros(SIGNATURE_IMAGE_SIZE * SIGNATURE_IMAGE_SIZE),
        aligned_zeros(SIGNATURE_IMAGE_SIZE * SIGNATURE_IMAGE_SIZE // 4),
    )
    slots, batch = aligned_zeros(SLOT_STRIDE * LANE_COUNT), aligned_zeros(64 * 64 * LANE_COUNT)
    scratch, means = aligned_zeros((32 * 32 + 2 * 64) * LANE_COUNT), empty((4, LANE_COUNT), np.float32)
    fine_sums = zeros(LANE_COUNT, np.float64)
    result = zeros((len(black_counts), 3 * levels + 1), np.float32)
    pending_rows = empty(LANE_COUNT, np.intp)
    pending_count, black_count = 0, len(order)
    for row in range(len(black_counts) - 1, -1, -1):
        if row == len(black_counts) - 1 or black_counts[row] != black_counts[row + 1]:
            white_positions = order[black_counts[row] : black_count]
            black_count = black_counts[row]
            # Level 1 is summed incrementally because of its size. Level 2 is read anyway.
            store_vector(means, 0, _add_white_pixels(level1, white_positions, fine))
            _add_white_pixels(level2, white_positions, coarse)
            store_vector(means, LANE_COUNT, _copy_approximation(level2, slots, pending_count))
            for lane in range(LANE_COUNT):
                fine_sums[lane] += means[0, lane]
            for position in range(0, LANE_COUNT, 4):
                for band in range(3):
                    result[row, band] += max(fine_sums[position + 1 + band], 0.0) / 128**2
                    result[row, 3 + band] += means[1, position + 1 + band] / 64**2
            pending_rows[pending_count] = row
            pending_count += 1
        if pending_count == LANE_COUNT or (pending_count and row == 0):
            _interleave_slots(slots, batch, scratch)
            for level in range(2, levels):
                _filter_level(batch, SIGNATURE_IMAGE_SIZE >> level, low, high, scratch, means)
                first_band = 0 if level == levels - 1 else 1  # Only the last level includes cA.
                for lane in range(pending_count):
                    for band in range(first_band, 4):
                        result[pending_rows[lane], 3 * level + band - first_band] = means[band, lane]
            pending_count = 0
    for row in range(len(black_counts) - 2, -1, -1):
        if black_counts[row] == black_counts[row + 1]:
            for i in range(result.shape[1]):
                result[row, i] = result[row + 1, i]
    return result
