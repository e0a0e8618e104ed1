"""The layout descriptor: 128 low-frequency DCT coefficients of the intensity ranks of a region.

Ranks make it robust to monotonic tone curves. A flip negates the coefficients that are odd along its
axis and a transposition permutes them, so they are stored in four groups by parity: even in both axes,
odd in x, odd in y, odd in both. Each orientation is then a choice of signs for four partial dot products.
"""

import numpy as np
from numpy.typing import NDArray

from qbli_faiss.features.borders import detect_content_boxes
from qbli_faiss.geometry.array_types import FloatArray, GrayscaleImage
from qbli_faiss.geometry.homography import Homography, make_box_homography
from qbli_faiss.geometry.pyramid import Pyramid, build_pyramid, warp_region
from qbli_faiss.jit.allocation import empty, zeros
from qbli_faiss.jit.compiler import kernel, subroutine
from qbli_faiss.jit.simd import LANE_COUNT, broadcast_scalar, load_vector, store_vector

GRID_SIZE = 32
BORDER_TOLERANCE = 10  # Gray levels; above paper grain and JPEG ringing at thumbnail size.
LAYOUT_DIMENSION = 128
FREQUENCY_EXPONENT = 0.85  # Whitens the spectrum, short of favoring shift-sensitive coefficients.
# Ranks are smoothed over this fraction of the intensity range. Exact ranks would amplify background noise
# and attenuate the darkest and lightest areas, which may be all that a fax preserves.
RANK_SMOOTHING_FRACTION = 0.5
TAPER_CELLS = 4  # Width of the edge taper; crops, frames and inexact regions change the edge most.

# Scales the largest coefficients observed to the int8 range.
LAYOUT_QUANTIZATION_SCALE = 160
LAYOUT_DTYPE = np.dtype([("code", np.int8, LAYOUT_DIMENSION), ("box", np.uint8, 4)])


def _select_frequencies() -> NDArray[np.intp]:
    """Return the lowest frequencies (v, u) of each parity group, as a set closed under transposition."""

    def select_lowest(parity_v: int, parity_u: int) -> list[tuple[int, int]]:
        frequencies = [
            (v, u) for v in range(parity_v, LANE_COUNT, 2) for u in range(parity_u, LANE_COUNT, 2) if u or v
        ]
        frequencies.sort(key=lambda frequency: (frequency[0] ** 2 + frequency[1] ** 2, min(frequency)))
        selected = frequencies[: LAYOUT_DIMENSION // 4]
        # Replace an unpaired frequency with a diagonal one.
        if parity_v == parity_u and selected[-1][::-1] not in selected:
            selected[-1] = next(
                frequency
                for frequency in frequencies[LAYOUT_DIMENSION // 4 :]
                if frequency[0] == frequency[1]
            )
        return selected

    return np.array(
        [
            *select_lowest(0, 0),
            *select_lowest(0, 1),
            *(frequency[::-1] for frequency in select_lowest(0, 1)),
            *select_lowest(1, 1),
        ]
    )


FREQUENCIES = _select_frequencies()
TRANSPOSE_PERMUTATION = np.array([FREQUENCIES.tolist().index([u, v]) for v, u in FREQUENCIES.tolist()])
_WEIGHTS = (
    np.hypot(*FREQUENCIES.T) ** FREQUENCY_EXPONENT / np.where(FREQUENCIES.min(1) == 0, 2**0.5, 1)
).astype(np.float32)
_CELL_CENTERS = np.arange(GRID_SIZE) + 0.5
_TAPER = np.minimum(1, np.minimum(_CELL_CENTERS, GRID_SIZE - _CELL_CENTERS) / TAPER_CELLS)
_WINDOW = np.outer(_TAPER, _TAPER).astype(np.float32).ravel()
_COSINES = (
    np.cos(np.pi * np.outer(_CELL_CENTERS, np.arange(LANE_COUNT)) / GRID_SIZE) * _TAPER[:, None]
).astype(np.float32)


@subroutine
def _compute_soft_ranks(values: FloatArray, valid_mask: FloatArray) -> FloatArray:
    """Return the zero-mean smoothed rank of each intensity, and 0 where `valid_mask` is 0."""
    low, high = np.float32(255), np.float32(0)
    for i in range(len(values)):
        if valid_mask[i]:
            low, high = min(low, values[i]), max(high, values[i])
    bin_count = 64
    scale = np.float32((bin_count - 1) / max(float(high - low), 1))
    histogram = zeros(bin_count + 1, np.float32)
    for i in range(len(values)):
        if valid_mask[i]:
            histogram[np.uintp((values[i] - low) * scale + 0.5)] += _WINDOW[i]
    radius = RANK_SMOOTHING_FRACTION * bin_count
    rank_table = zeros(bin_count + 1, np.float32)
    for source_bin in range(bin_count):
        for target_bin in range(bin_count + 1):
            rank_table[target_bin] += histogram[source_bin] * min(
                max(np.float32(target_bin - source_bin) / np.float32(radius), -1), 1
            )
    ranks = zeros(len(values), np.float32)
    for i in range(len(values)):
        if valid_mask[i]:
            position = (values[i] - low) * scale
            lower_bin = np.uintp(position)
            ranks[i] = rank_table[lower_bin] + (
                rank_table[lower_bin + np.uintp(1)] - rank_table[lower_bin]
            ) * (position - np.float32(lower_bin))
    total = weight = np.float32(0)
    for i in range(len(values)):
        total, weight = total + ranks[i] * _WINDOW[i], weight + valid_mask[i] * _WINDOW[i]
    for i in range(len(values)):
        ranks[i] -= valid_mask[i] * total / (weight + np.float32(1e-3))
    return ranks


@kernel
def compute_layout(pyramid: Pyramid, homography: Homography) -> FloatArray:
    """Return the unit-length descriptor of a region, of `LAYOUT_DIMENSION`, or zeros if it is uniform."""
    values, valid_mask = warp_region(pyramid, homography, GRID_SIZE)
    ranks = _compute_soft_ranks(values.ravel(), valid_mask.ravel())
    spectrum = zeros((LANE_COUNT, LANE_COUNT), np.float32)
    for y in range(GRID_SIZE):
        row_spectrum = broadcast_scalar(0)
        for x in range(GRID_SIZE):
            row_spectrum = row_spectrum + broadcast_scalar(ranks[y * GRID_SIZE + x]) * load_vector(
                _COSINES, x * LANE_COUNT
            )
        for v in range(LANE_COUNT):
            store_vector(
                spectrum,
                v * LANE_COUNT,
                load_vector(spectrum, v * LANE_COUNT) + broadcast_scalar(_COSINES[y, v]) * row_spectrum,
            )
    coefficients, energy = empty(LAYOUT_DIMENSION, np.float32), 0.0
    for i in range(LAYOUT_DIMENSION):
        coefficients[i] = spectrum[FREQUENCIES[i, 0], FREQUENCIES[i, 1]] * _WEIGHTS[i]
        energy += coefficients[i] ** 2
    for i in range(LAYOUT_DIMENSION):
        coefficients[i] = coefficients[i] / np.sqrt(energy) if energy > 1e4 else 0
    return coefficients


def extract_layout_records(thumbnail: GrayscaleImage) -> bytes:
    """Return one `LAYOUT_DTYPE` record for each content box of `thumbnail`, the full image first."""
    return _compute_records(thumbnail, build_pyramid(thumbnail)).tobytes()


def has_valid_records(value: bytes, image_size: int) -> bool:
    """Return whether `value` is whole records whose boxes are non-empty and within `image_size` pixels."""
    if not value or len(value) % LAYOUT_DTYPE.itemsize:
        return False
    boxes = np.frombuffer(value, LAYOUT_DTYPE)["box"]
    return bool((boxes[:, :2] < boxes[:, 2:]).all() and boxes.max() <= image_size)


@kernel
def _compute_records(thumbnail: GrayscaleImage, pyramid: Pyramid) -> NDArray[np.int8]:
    boxes = detect_content_boxes(thumbnail, BORDER_TOLERANCE)
    records = empty((len(boxes), LAYOUT_DIMENSION + 4), np.int8)
    for record, box in zip(records, boxes):  # noqa: B905 - numba has no `strict`
        homography = make_box_homography(float(box[0]), float(box[1]), float(box[2]), float(box[3]))
        layout = compute_layout(pyramid, homography)
        for i in range(LAYOUT_DIMENSION):
            record[i] = min(max(round(layout[i] * LAYOUT_QUANTIZATION_SCALE), -127), 127)
        for side in range(4):
            record[LAYOUT_DIMENSION + side] = box[side]
    return records
