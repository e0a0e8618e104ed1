"""Photometric and geometric alignment of an entry's thumbnail with a query region.

Geometry follows the enhanced correlation coefficient method of Evangelidis and Psarakis (2008): the query is
regressed on the thumbnail and on its derivative under each motion parameter. This regression also has an
illumination gradient, and downweights outliers such as glare.
"""

import numpy as np
from numpy.typing import NDArray

from qbli_faiss.geometry.array_types import FloatArray
from qbli_faiss.geometry.homography import Homography, compose_homographies, make_box_homography
from qbli_faiss.geometry.pyramid import Pyramid, warp_region
from qbli_faiss.jit.allocation import empty, zeros
from qbli_faiss.jit.compiler import inlined, kernel, subroutine

PHOTOMETRIC_TERMS, AFFINE_TERMS, PERSPECTIVE_TERMS = 4, 10, 12  # cumulative regressor counts
MAX_STEP_PIXELS = 1.5  # the range of the linearization
CONVERGED_STEP_PIXELS = 0.08
MIN_INITIAL_CORRELATION = 0.27  # almost no true match is below this after the 16 x 16 pass
DAMPING = 0.02  # suppresses unconstrained motion, such as translation along a horizon


@subroutine
def downsample_image(values: FloatArray) -> FloatArray:
    """Halve a square image with the filter 1 3 3 1."""
    size = len(values) // 2
    result, line = empty((size, size), np.float32), empty(2 * size + 2, np.float32)
    three = np.float32(3)
    for y in range(size):
        a, b, c, d = (
            values[max(2 * y - 1, 0)],
            values[2 * y],
            values[2 * y + 1],
            values[min(2 * y + 2, 2 * size - 1)],
        )
        for x in range(2 * size):
            line[x + 1] = a[x] + three * (b[x] + c[x]) + d[x]
        line[0], line[-1] = line[1], line[-2]
        row = result[y]
        for x in range(size):
            row[x] = (
                line[2 * x] + three * (line[2 * x + 1] + line[2 * x + 2]) + line[2 * x + 3]
            ) * np.float32(1 / 64)
    return result


@kernel
def match_histogram(
    reference: FloatArray, patch: FloatArray, valid_mask: FloatArray, negative: bool, border_width: int
) -> FloatArray:
    """Map `reference` to the histogram of `patch`, which generalizes thresholding at an equal black fraction.

    Args:
        reference: Shape (size, size), values in 0..255.
        patch: The query region, of the same shape.
        valid_mask: 1 where `patch` lies inside the query, else 0.
        negative: Whether to reverse the tone curve.
        border_width: Pixels to ignore on each side, where the patch may show its surroundings.
    """
    size = len(reference)
    counts = zeros((2, 256), np.int32)
    for y in range(border_width, size - border_width):
        for x in range(border_width + (y & 1), size - border_width, 2):
            if valid_mask[y, x]:
                counts[0, np.uint8(reference[y, x])] += 1
                counts[1, np.uint8(patch[y, x])] += 1
    # Each reference level maps to the mean of the query pixels of the same ranks.
    curve = empty(256, np.float32)
    query_level = 0
    while query_level < 255 and not counts[1, query_level]:
        query_level += 1
    for n in range(256):
        level = 255 - n if negative else n
        remaining_count, total = counts[0, level], 0
        while remaining_count:
            while not counts[1, query_level]:
                query_level += 1
            matched_count = min(remaining_count, counts[1, query_level])
            counts[1, query_level] -= matched_count
            remaining_count, total = remaining_count - matched_count, total + matched_count * query_level
        curve[level] = total / counts[0, level] if counts[0, level] else query_level
    result, flat = empty(size * size, np.float32), reference.ravel()
    for i in range(size * size):
        result[i] = curve[np.uint8(flat[i])]
    return result.reshape(size, size)


@subroutine
def _build_regressors(template: FloatArray, term_count: int, border_width: int) -> FloatArray:
    size = len(template)
    terms = zeros((term_count, size, size), np.float32)
    total = np.float32(0)
    for value in template.ravel():
        total += value
    mean, half = np.float32(total / template.size), np.float32(0.5)
    for y in range(border_width, size - border_width):
        v, above, row, below = (
            np.float32((2 * y + 1) / size - 1),
            template[y - 1],
            template[y],
            template[y + 1],
        )
        for x in range(border_width - 1, size - border_width - 1):
            u = np.float32(2 * x + 3) / np.float32(size) - np.float32(1)
            du, dv = (row[x + 2] - row[x]) * half, (below[x + 1] - above[x + 1]) * half
            radial_gradient = u * du + v * dv
            values = (
                row[x + 1] - mean,
                np.float32(1),
                u,
                v,
                du,
                dv,
                u * du,
                v * du,
                u * dv,
                v * dv,
                -u * radial_gradient,
                -v * radial_gradient,
            )
            for term in range(term_count):
                terms[term, y, x + 1] = values[term]
    return terms.reshape(term_count, size * size)


@inlined
def _compute_dot_product(left: FloatArray, right: FloatArray) -> float:
    total = np.float32(0)
    for i in range(len(left)):
        total += left[i] * right[i]
    return float(total)


@subroutine
def _solve_weighted_regression(
    terms: FloatArray, observed: FloatArray, weights: FloatArray
) -> NDArray[np.float64]:
    term_count = len(terms)
    system, weighted = empty((term_count, term_count + 1), np.float64), empty(len(observed), np.float32)
    for i in range(term_count):
        term = terms[i]
        for n in range(len(weighted)):
            weighted[n] = term[n] * weights[n]
        for j in range(i, term_count):
            system[i, j] = system[j, i] = _compute_dot_product(weighted, terms[j])
        system[i, term_count] = _compute_dot_product(weighted, observed)
    damping = (
        DAMPING
        * (
            system[PHOTOMETRIC_TERMS, PHOTOMETRIC_TERMS]
            + system[PHOTOMETRIC_TERMS + 1, PHOTOMETRIC_TERMS + 1]
        )
        / 6
    )
    for i in range(term_count):
        system[i, i] += 1e-3 + (damping if i >= PHOTOMETRIC_TERMS else 0)
    for i in range(term_count):  # positive definite, so no pivoting
        for other in range(term_count):
            if other != i:
                factor = system[other, i] / system[i, i]
                for j in range(i, term_count + 1):
                    system[other, j] -= factor * system[i, j]
    solution = empty(term_count, np.float64)
    for i in range(term_count):
        solution[i] = system[i, term_count] / system[i, i]
    return solution


@subroutine
def _apply_motion(homography: Homography, motion: NDArray[np.float64], scale: float) -> Homography:
    """Undo a small motion, given in coordinates that put the sides at -1 and 1."""
    step = make_box_homography(0.0, 0.0, 1.0, 1.0)
    for term, (i, j) in enumerate(((0, 2), (1, 2), (0, 0), (0, 1), (1, 0), (1, 1), (2, 0), (2, 1))):
        if term < len(motion):
            step[i, j] -= motion[term] * scale
    to_centered, from_centered = (
        make_box_homography(-1.0, -1.0, 1.0, 1.0),
        make_box_homography(0.5, 0.5, 1.0, 1.0),
    )
    return compose_homographies(
        homography, compose_homographies(from_centered, compose_homographies(step, to_centered))
    )


@subroutine
def refine_homography(
    query: Pyramid,
    homography: Homography,
    template: FloatArray,
    term_count: int,
    max_iterations: int,
    border_width: int,
) -> Homography:
    """Adjust `homography` by Gauss-Newton steps until its query region fits `template`."""
    size = len(template)
    terms = _build_regressors(template, term_count, border_width)
    robust_weights, residuals = terms[1].copy(), empty(size * size, np.float32)
    # Clip the query, or bright paper beside a dark picture would dominate the regression.
    min_intensity, max_intensity = np.float32(255), np.float32(0)
    for value in template.ravel():
        min_intensity, max_intensity = (
            value if value < min_intensity else min_intensity,
            value if value > max_intensity else max_intensity,
        )
    margin = np.float32(0.15) * (max_intensity - min_intensity) + np.float32(2)
    min_intensity, max_intensity = min_intensity - margin, max_intensity + margin
    for _ in range(max_iterations):
        values, valid_mask = warp_region(query, homography, size)
        observed, weights = values.ravel(), valid_mask.ravel()
        for n in range(len(weights)):
            weights[n] *= robust_weights[n]
            value = observed[n]
            observed[n] = (
                min_intensity if value < min_intensity else max_intensity if value > max_intensity else value
            )
        fit = _solve_weighted_regression(terms, observed, weights)
        step_length = 0.0
        for term in range(PHOTOMETRIC_TERMS, term_count):
            step_length += fit[term] ** 2
        gain = max(fit[0], 0.3)
        step_length = np.sqrt(step_length) / gain
        if not step_length < 1e6:
            break
        homography = _apply_motion(
            homography,
            fit[PHOTOMETRIC_TERMS:],
            2 / size / gain * min(1, MAX_STEP_PIXELS / max(step_length, 1e-9)),
        )
        if step_length < CONVERGED_STEP_PIXELS:
            break
        for n in range(len(residuals)):
            residuals[n] = observed[n]
        for term in range(term_count):
            factor, row = np.float32(fit[term]), terms[term]
            for n in range(len(residuals)):
                residuals[n] -= factor * row[n]
        for n in range(len(residuals)):
            residuals[n] *= residuals[n]
        residual_scale, interior = (
            np.float32(
                4
                * _compute_dot_product(residuals, weights)
                / (_compute_dot_product(weights, terms[1]) + 1e-6)
                + 1
            ),
            terms[1],
        )
        for n in range(len(residuals)):
            robust_weights[n] = interior[n] * residual_scale / (residual_scale + residuals[n])
    return homography


@subroutine
def compute_edge_correlation(reference: FloatArray, patch: FloatArray, valid_mask: FloatArray) -> float:
    """Correlate two gradient fields, saturating strong edges so that no single edge dominates."""
    size = len(reference)
    energy = np.float32(0)
    for y in range(1, size - 2):
        row, below = reference[y], reference[y + 1]
        for x in range(1, size - 2):
            energy += (row[x + 1] - row[x]) ** 2 + (below[x] - row[x]) ** 2
    regularizer = np.float32(energy / size**2 + 1)
    covariance = reference_energy = query_energy = np.float32(0)
    for y in range(1, size - 2):
        a, b, c, d, upper, lower = (
            reference[y],
            reference[y + 1],
            patch[y],
            patch[y + 1],
            valid_mask[y],
            valid_mask[y + 1],
        )
        for x in range(1, size - 2):
            ox, oy, cx, cy = a[x + 1] - a[x], b[x] - a[x], c[x + 1] - c[x], d[x] - c[x]
            is_valid = upper[x] * upper[x + 1] * lower[x]
            o, q = ox * ox + oy * oy, cx * cx + cy * cy
            covariance += is_valid * (ox * cx + oy * cy) / np.sqrt((o + regularizer) * (q + regularizer))
            reference_energy, query_energy = (
                reference_energy + is_valid * o / (o + regularizer),
                query_energy + is_valid * q / (q + regularizer),
            )
    return float(covariance / np.sqrt(reference_energy * query_energy + 1))


@kernel
def compute_unaligned_correlation(
    query: Pyramid, homography: Homography, entry: Pyramid, box: Homography, negative: bool
) -> float:
    """Return the edge correlation at 32 x 32 without refining `homography`, as a cheap ranking score."""
    patch, valid_mask = warp_region(query, homography, 32)
    return compute_edge_correlation(
        match_histogram(warp_region(entry, box, 32)[0], patch, valid_mask, negative, 1), patch, valid_mask
    )


@kernel
def align_coarse_affine(
    query: Pyramid, homography: Homography, entry: Pyramid, box: Homography, negative: bool
) -> tuple[Homography, float]:
    """Refine an initial homography by affine alignment at 16 x 16, then 32 x 32.

    Args:
        query: The query page.
        homography: From the unit square to the query region.
        entry: The entry's thumbnail.
        box: From the unit square to the part of the thumbnail that the region shows.
        negative: Whether the query's tones are reversed.

    Returns:
        The refined homography and its edge correlation.
    """
    reference = warp_region(entry, box, 64)[0]
    patch, valid_mask = warp_region(query, homography, 64)
    template = downsample_image(match_histogram(reference, patch, valid_mask, negative, 6))
    initial_homography, initial_correlation = (
        homography,
        compute_edge_correlation(template, downsample_image(patch), downsample_image(valid_mask)),
    )
    homography = refine_homography(query, homography, downsample_image(template), AFFINE_TERMS, 5, 2)
    patch, valid_mask = warp_region(query, homography, 64)
    rematched = downsample_image(match_histogram(reference, patch, valid_mask, negative, 3))
    correlation = compute_edge_correlation(rematched, downsample_image(patch), downsample_image(valid_mask))
    if correlation > initial_correlation:
        template = rematched
    else:  # the 16 x 16 pass diverged, as it can under an illumination gradient
        homography, correlation = initial_homography, initial_correlation
    if correlation < MIN_INITIAL_CORRELATION:
        return homography, correlation
    homography = refine_homography(query, homography, template, AFFINE_TERMS, 4, 2)
    patch, valid_mask = warp_region(query, homography, 32)
    return homography, compute_edge_correlation(template, patch, valid_mask)


@kernel
def align_fine_perspective(
    query: Pyramid, homography: Homography, entry: Pyramid, box: Homography, negative: bool
) -> Homography:
    """Refine a homography in perspective at 32 x 32, then 64 x 64. See `align_coarse_affine`."""
    patch, valid_mask = warp_region(query, homography, 128)
    template = downsample_image(
        match_histogram(warp_region(entry, box, 128)[0], patch, valid_mask, negative, 4)
    )
    homography = refine_homography(query, homography, downsample_image(template), PERSPECTIVE_TERMS, 8, 1)
    return refine_homography(query, homography, template, PERSPECTIVE_TERMS, 4, 2)
