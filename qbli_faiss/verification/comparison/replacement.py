"""Evidence that a large area has other content, such as another picture in the same template.

The difference detector's tolerance follows the measured noise, so it mistakes such an area for noise.
"""

import cv2
import numpy as np
from numpy.typing import NDArray

from qbli_faiss.verification.comparison.cells import average_band_products, decompose_bands
from qbli_faiss.verification.comparison.residuals import Residuals

MAX_CORRELATION = 0.5
MIN_TOTAL_ENERGY, MIN_MUTUAL_ENERGY = 10, 25  # squared gray levels: of both images together, and of each
# The fraction of the cells that is free, and the logit per further fraction. Tuned on templates and faxes.
# Moire and glare add texture to one image, so unrelated texture in both is the stronger evidence.
UNEXPLAINED_ALLOWANCE, UNEXPLAINED_SLOPE = 0.1, 3
CONFLICT_ALLOWANCE, CONFLICT_SLOPE = 0.03, 10
# In a clean copy, faint texture is evidence too. It is clean below the first noise floor of the finest band,
# or below the second if its shared texture has less than the relative noise.
MIN_FAINT_ENERGY, FAINT_SLOPE = 2, 30
MAX_GRAIN_RATIO = 4  # of the finest residual to the coarser texture; above it, that texture is dithering
CLEAN_NOISE_FLOORS, CLEAN_RELATIVE_NOISE = (1.5, 8), 0.015
MIN_CLEANNESS = 0.01
MIN_LOST_ENERGY, MAX_LOST_GAIN, MAX_MIDTONE_OFFSET = 5, 0.15, 104  # the gain is relative to the image's


def detect_replaced_area(residuals: Residuals, mask: NDArray[np.bool_]) -> tuple[NDArray[np.bool_], float]:
    """Return the cells in `mask` whose coarse texture disagrees, and the logit that their area adds."""
    mask = mask & residuals.is_valid
    predicted, observed, covariance = (cv2.blur(sums, (3, 3)) for sums in residuals.sum_bands(slice(1, None)))
    total = predicted + observed
    is_uncorrelated = mask & (2 * covariance < MAX_CORRELATION * total)
    is_unexplained = _erase_thin_areas(is_uncorrelated & (total > MIN_TOTAL_ENERGY))
    is_conflict = _erase_thin_areas(
        is_unexplained
        & (covariance < MAX_CORRELATION * np.sqrt(np.abs(predicted * observed)))
        & (np.minimum(predicted, observed) > MIN_MUTUAL_ENERGY)
    )

    def measure_excess(cells: NDArray[np.bool_], allowance: float) -> float:
        return max(0, int(cells.sum()) / max(1, int(mask.sum())) - allowance)

    logit = UNEXPLAINED_SLOPE * measure_excess(is_unexplained, UNEXPLAINED_ALLOWANCE)
    logit += CONFLICT_SLOPE * measure_excess(is_conflict, CONFLICT_ALLOWANCE)
    if (cleanness := _measure_cleanness(residuals)) < MIN_CLEANNESS:
        return is_unexplained, logit
    is_grain = cv2.blur(residuals.residual_energy[0], (3, 3)) > MAX_GRAIN_RATIO * total
    is_faint = is_uncorrelated & (total > MIN_FAINT_ENERGY) & ~is_grain
    is_faint = _erase_thin_areas(is_faint | mask & _detect_lost_texture(residuals))
    faint_logit = FAINT_SLOPE * cleanness * measure_excess(is_faint, UNEXPLAINED_ALLOWANCE)
    return is_faint if faint_logit > logit else is_unexplained, logit + faint_logit


def _detect_lost_texture(residuals: Residuals) -> NDArray[np.bool_]:
    """Return the midtone cells that lack the entry's texture. The fitted tone curve would flatten it away."""
    bands = decompose_bands(residuals.entry.luma.astype(np.float32))
    _, covariance, energy = average_band_products(residuals.observed_bands, bands)[:, 1:].sum(1)
    gain = covariance[residuals.is_valid].sum() / (energy[residuals.is_valid].sum() + 1)
    covariance, energy = (cv2.blur(values, (3, 3)) for values in (covariance, energy))
    is_midtone = np.abs(residuals.query.cell_luma - 128) < MAX_MIDTONE_OFFSET
    return np.asarray(is_midtone & (energy > MIN_LOST_ENERGY) & (covariance < MAX_LOST_GAIN * gain * energy))


def _measure_cleanness(residuals: Residuals) -> float:
    """Return a weight near 1 for a digital copy, and near 0 for a noisy or photographed one."""
    floor, relative = residuals.noise_floor.item(0), residuals.relative_noise.item(1)
    noise = min(
        floor / CLEAN_NOISE_FLOORS[0], max(floor / CLEAN_NOISE_FLOORS[1], relative / CLEAN_RELATIVE_NOISE)
    )
    return 1 / (1 + noise**4)


def _erase_thin_areas(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    opened = cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_OPEN, np.ones((3, 3), np.uint8))
    return np.asarray(opened, np.bool_)
