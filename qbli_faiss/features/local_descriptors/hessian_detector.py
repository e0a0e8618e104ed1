"""Determinant-of-Hessian keypoint detector: blobs and saddles as peaks over position and scale."""

from itertools import pairwise

import numpy as np

from qbli_faiss.geometry.array_types import FloatArray, GrayscaleImage
from qbli_faiss.geometry.blur import blur_image
from qbli_faiss.jit.allocation import empty, zeros
from qbli_faiss.jit.compiler import inlined, kernel, subroutine
from qbli_faiss.jit.simd import count_trailing_zeros

SCALES_PER_OCTAVE = 3
BASE_SIGMA = 1.1  # In pixels, of each octave's first scale. Peaks start at the second.
SIGMAS = BASE_SIGMA * 2 ** (np.arange(SCALES_PER_OCTAVE + 2) / SCALES_PER_OCTAVE)
INPUT_SIGMA = 0.5  # The blur assumed for any sampled image.
MIN_OCTAVE_SIZE = 20
MIN_CONTRAST = 0.5  # In gray levels. JPEG artifacts alone reach this contrast.
MAX_EDGE_RATIO = 1.9  # An isotropic blob has 1.
BORDER_WIDTH = 3
GRID_SIZE = 6  # Cells per axis, for distributing the selected keypoints.

X, Y, SCALE, STRENGTH = range(4)


def detect_keypoints(image: GrayscaleImage, max_count: int, scale_exponent: float) -> FloatArray:
    """Detect the strongest keypoints, distributed over the image.

    Args:
        image: Shape (height, width).
        max_count: Maximum number of keypoints.
        scale_exponent: Selection weights a keypoint by `scale ** scale_exponent`.

    Returns:
        Shape (n, 4), with the columns `X`, `Y`, `SCALE` (all in pixels) and `STRENGTH`.
    """
    keypoints = _detect_all_keypoints(image)
    if len(keypoints) <= max_count:
        return keypoints
    priorities = _compute_priorities(keypoints, image.shape[1], image.shape[0], scale_exponent)
    return keypoints.compress(priorities > np.partition(priorities, -max_count - 1)[-max_count - 1], 0)


def rank_keypoints(image: GrayscaleImage, scale_exponent: float) -> FloatArray:
    """Like `detect_keypoints`, but return every keypoint, in the order of selection."""
    keypoints = _detect_all_keypoints(image)
    return np.asarray(
        keypoints[np.argsort(-_compute_priorities(keypoints, image.shape[1], image.shape[0], scale_exponent))]
    )


def _detect_all_keypoints(image: GrayscaleImage) -> FloatArray:
    octave_keypoints, pixel_spacing = [np.empty((0, 4), np.float32)], 1
    base_level = image.astype(np.float32, "C")
    while min(base_level.shape) >= MIN_OCTAVE_SIZE:
        levels = [_blur_to_sigma(base_level, INPUT_SIGMA, BASE_SIGMA) if pixel_spacing == 1 else base_level]
        for current_sigma, target_sigma in pairwise(SIGMAS.tolist()):
            levels.append(_blur_to_sigma(levels[-1], current_sigma, target_sigma))
        octave_keypoints.append(_find_peaks(tuple(levels), pixel_spacing))
        base_level, pixel_spacing = levels[SCALES_PER_OCTAVE][::2, ::2].copy(), 2 * pixel_spacing
    return np.concatenate(octave_keypoints)


def _blur_to_sigma(level: FloatArray, current_sigma: float, target_sigma: float) -> FloatArray:
    return blur_image(level, (target_sigma**2 - current_sigma**2) ** 0.5)


@subroutine
def _compute_response_row(level: FloatArray, y: int, sigma: float, response: FloatArray) -> None:
    # Finite differences add blur, which would favor the coarser scales of each octave.
    gain, two, quarter = np.float32((sigma**2 + 0.2) ** 2), np.float32(2), np.float32(0.25)
    above, row, below = level[y - 1], level[y], level[y + 1]
    for x in range(len(row) - 2):
        dxx, dyy = row[x] + row[x + 2] - two * row[x + 1], above[x + 1] + below[x + 1] - two * row[x + 1]
        dxy = (above[x] + below[x + 2] - above[x + 2] - below[x]) * quarter
        response[x + 1] = abs(dxx * dyy - dxy * dxy) * gain


@kernel
def _find_peaks(levels: tuple[FloatArray, ...], pixel_spacing: int) -> FloatArray:
    height, width = levels[0].shape
    peaks, count = empty((height * width // 8, 4), np.float32), 0
    responses = empty(
        (SCALES_PER_OCTAVE + 2, 3, width), np.float32
    )  # The last three rows, which stay in cache.
    is_peak, inner_width = zeros((width + 7) // 8 * 8, np.uint8), width - 2 * BORDER_WIDTH
    peak_words = is_peak.view(np.int64)
    for y in range(BORDER_WIDTH - 2, height - BORDER_WIDTH):
        for scale_index in range(SCALES_PER_OCTAVE + 2):
            _compute_response_row(
                levels[scale_index], y + 1, SIGMAS[scale_index], responses[scale_index, (y + 1) % 3]
            )
        for scale_index in range(1, SCALES_PER_OCTAVE + 1 if y >= BORDER_WIDTH else 0):
            a, b, c = (
                responses[scale_index, (y - 1) % 3],
                responses[scale_index, y % 3],
                responses[scale_index, (y + 1) % 3],
            )
            finer, coarser, level = (
                responses[scale_index - 1, y % 3],
                responses[scale_index + 1, y % 3],
                levels[scale_index],
            )
            for i in range(inner_width):
                w, x, z = i + BORDER_WIDTH - 1, i + BORDER_WIDTH, i + BORDER_WIDTH + 1
                v = b[x]
                is_peak[i] = (
                    (v > np.float32(MIN_CONTRAST**2)) & (v > finer[x]) & (v > coarser[x])
                    & (v > a[w]) & (v > a[x]) & (v > a[z]) & (v > b[w])
                    & (v >= b[z]) & (v >= c[w]) & (v >= c[x]) & (v >= c[z])
                )  # fmt: skip
            for index in range(len(peak_words)):
                word = peak_words[index]
                while word and count < len(peaks):
                    x, word = 8 * index + count_trailing_zeros(word) // 8 + BORDER_WIDTH, word & word - 1
                    strength, scale = (
                        np.sqrt(b[x]),
                        scale_index + interpolate_peak(finer[x], b[x], coarser[x]),
                    )
                    gradient = abs(level[y, x + 1] - level[y, x - 1]) + abs(level[y + 1, x] - level[y - 1, x])
                    laplacian = (
                        level[y, x + 1]
                        + level[y, x - 1]
                        + level[y + 1, x]
                        + level[y - 1, x]
                        - 4 * level[y, x]
                    )
                    # A point on an edge or a line is poorly localized and not distinctive.
                    edge_ratio = (
                        max(abs(laplacian) * SIGMAS[scale_index] ** 2 / 2, gradient * SIGMAS[scale_index] / 3)
                        / strength
                    )
                    peaks[count, X] = (x + interpolate_peak(b[x - 1], b[x], b[x + 1])) * pixel_spacing + 0.5
                    peaks[count, Y] = (y + interpolate_peak(a[x], b[x], c[x])) * pixel_spacing + 0.5
                    peaks[count, SCALE] = (
                        BASE_SIGMA * np.exp2(np.float32(scale / SCALES_PER_OCTAVE)) * pixel_spacing
                    )
                    peaks[count, STRENGTH] = strength
                    count += edge_ratio < MAX_EDGE_RATIO
    return peaks[:count]


@inlined
def interpolate_peak(before: float, peak: float, after: float) -> float:
    """Return the offset, from the middle sample, of the vertex of a parabola through three samples."""
    return 0.5 * (after - before) / (2 * peak - before - after + 1e-9)


@kernel
def _compute_priorities(keypoints: FloatArray, width: int, height: int, scale_exponent: float) -> FloatArray:
    """Normalize strength per grid cell, so that every part of the image retains keypoints."""
    cells, cell_totals = empty(len(keypoints), np.int64), zeros(GRID_SIZE * GRID_SIZE, np.float32)
    for index, keypoint in enumerate(keypoints):
        cells[index] = int(keypoint[Y] * GRID_SIZE / height) * GRID_SIZE + int(
            keypoint[X] * GRID_SIZE / width
        )
        cell_totals[cells[index]] += keypoint[STRENGTH]
    total = np.float32(0)
    for cell_total in cell_totals:
        total += cell_total
    priorities, mean_cell_strength = empty(len(keypoints), np.float32), total / len(cell_totals)
    for index, keypoint in enumerate(keypoints):
        border_factor = min(keypoint[X], keypoint[Y], width - keypoint[X], height - keypoint[Y]) / (
            4 * keypoint[SCALE]
        )
        priorities[index] = (
            keypoint[STRENGTH]
            * keypoint[SCALE] ** np.float32(scale_exponent)
            * min(border_factor, 1)
            / (cell_totals[cells[index]] + 0.4 * mean_cell_strength)
        )
    return priorities
