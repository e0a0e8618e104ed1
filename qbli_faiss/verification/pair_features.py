"""The input features of the match classifier, from an aligned thumbnail and query region.

One correlation is not enough: two low-texture images agree by chance, similar objects agree in outline but
not in detail, and unrelated images in one frame agree except in the center. So edges and corners are
correlated at three scales, cell by cell.
"""

import numpy as np

from qbli_faiss.geometry.array_types import FloatArray
from qbli_faiss.geometry.homography import Homography, compute_extent
from qbli_faiss.geometry.pyramid import Pyramid, warp_region
from qbli_faiss.jit.allocation import empty, zeros
from qbli_faiss.jit.compiler import kernel, subroutine
from qbli_faiss.verification.alignment import downsample_image, match_histogram

GRID_SIZE = 8  # cells per side
FEATURES_PER_SCALE = 14
FEATURE_COUNT = 3 * FEATURES_PER_SCALE + 4

# Indexes of the per-cell sums.
(
    EDGE_PRODUCT,
    REFERENCE_EDGE_ENERGY,
    QUERY_EDGE_ENERGY,
    SQUARED_PRODUCT,
    CORNER_PRODUCT,
    REFERENCE_CORNER_ENERGY,
    QUERY_CORNER_ENERGY,
    VALID_COUNT,
) = range(8)


@subroutine
def _accumulate_cell_sums(
    reference: FloatArray, patch: FloatArray, valid_mask: FloatArray, regularizer: float
) -> FloatArray:
    image_size = len(reference)
    cell_size, stride = image_size // GRID_SIZE, len(valid_mask) // image_size
    sums, column_sums = zeros((8, GRID_SIZE, GRID_SIZE), np.float32), zeros((8, image_size), np.float32)
    edge_regularizer, corner_regularizer, valid = (
        np.float32(regularizer),
        np.float32(regularizer / 8),
        empty(image_size, np.float32),
    )
    border_width = max(1, image_size // 32)
    for y in range(border_width, image_size - border_width - 1):
        for x in range(border_width, image_size - border_width - 1):
            top, left, bottom, right = y * stride - 1, x * stride - 1, (y + 2) * stride, (x + 2) * stride
            valid[x] = (
                valid_mask[top, left]
                * valid_mask[top, right]
                * valid_mask[bottom, left]
                * valid_mask[bottom, right]
            )
        a, b, c, d = reference[y], reference[y + 1], patch[y], patch[y + 1]
        for n in range(image_size - 2 * border_width - 1):
            w, z = np.uintp(n + border_width), np.uintp(n + border_width + 1)
            ou, ov, ow = a[w] - b[z], a[z] - b[w], a[w] - a[z] - b[w] + b[z]
            cu, cv, cw = c[w] - d[z], c[z] - d[w], c[w] - c[z] - d[w] + d[z]
            o, q = ou * ou + ov * ov, cu * cu + cv * cv
            product = (
                valid[w] * (ou * cu + ov * cv) / np.sqrt((o + edge_regularizer) * (q + edge_regularizer))
            )
            column_sums[EDGE_PRODUCT, w] += product
            column_sums[REFERENCE_EDGE_ENERGY, w] += valid[w] * o / (o + edge_regularizer)
            column_sums[QUERY_EDGE_ENERGY, w] += valid[w] * q / (q + edge_regularizer)
            column_sums[SQUARED_PRODUCT, w] += product * product
            o, q = ow * ow, cw * cw
            column_sums[CORNER_PRODUCT, w] += (
                valid[w] * ow * cw / np.sqrt((o + corner_regularizer) * (q + corner_regularizer))
            )
            column_sums[REFERENCE_CORNER_ENERGY, w] += valid[w] * o / (o + corner_regularizer)
            column_sums[QUERY_CORNER_ENERGY, w] += valid[w] * q / (q + corner_regularizer)
            column_sums[VALID_COUNT, w] += valid[w]
        if (y + 1) % cell_size == 0 or y == image_size - border_width - 2:
            for kind in range(8):
                for x in range(image_size):
                    sums[kind, y // cell_size, x // cell_size] += column_sums[kind, x]
                    column_sums[kind, x] = 0
    return sums


@subroutine
def _correlate_cells(sums: FloatArray, first: int, top: int, left: int, size: int, prior: float) -> float:
    """Correlate a square of cells. `prior` is added to all three sums, so that two flat areas give 1."""
    product_sum = reference = patch = prior
    for y in range(top, top + size):
        for x in range(left, left + size):
            product_sum, reference, patch = (
                product_sum + sums[first, y, x],
                reference + sums[first + 1, y, x],
                patch + sums[first + 2, y, x],
            )
    return float(product_sum / np.sqrt(reference * patch + 1e-3))


@subroutine
def _summarize_cells(sums: FloatArray, image_size: int) -> tuple[float, ...]:
    """Return the features of one scale.

    In order: edge and corner correlation, overall and in the center; the worst 3 x 3 cells; the significance
    of edges and of corners; matching edge and corner cells; mismatching cells; extra and missing edges;
    and the two edge densities.
    """
    area = (image_size / GRID_SIZE) ** 2
    matching = corner_matches = mismatching = extra = missing = 0.0
    product_sum = squares = corners = patch = reference = 0.0
    valid = 1.0
    for y in range(GRID_SIZE):
        for x in range(GRID_SIZE):
            reference_density, query_density = (
                sums[REFERENCE_EDGE_ENERGY, y, x] / area,
                sums[QUERY_EDGE_ENERGY, y, x] / area,
            )
            detail = min(1.0, 8 * min(reference_density, query_density))
            correlation = _correlate_cells(sums, EDGE_PRODUCT, y, x, 1, 0.0)
            matching += detail * min(max(4 * correlation - 2, 0), 1)
            mismatching += detail * min(max(2 - 4 * correlation, 0), 1)
            corner_matches += (
                min(1.0, 16 * max(sums[CORNER_PRODUCT, y, x], 0) / area)
                * max(_correlate_cells(sums, CORNER_PRODUCT, y, x, 1, 0.0), 0) ** 2
            )
            extra += max(query_density - 3 * reference_density, 0)
            missing += max(reference_density - 3 * query_density, 0)
            product_sum, squares, corners = (
                product_sum + sums[EDGE_PRODUCT, y, x],
                squares + sums[SQUARED_PRODUCT, y, x],
                corners + sums[CORNER_PRODUCT, y, x],
            )
            patch, reference, valid = (
                patch + sums[QUERY_EDGE_ENERGY, y, x],
                reference + sums[REFERENCE_EDGE_ENERGY, y, x],
                valid + sums[VALID_COUNT, y, x],
            )
    min_correlation = 1.0
    for top in range(GRID_SIZE - 2):
        for left in range(GRID_SIZE - 2):
            min_correlation = min(
                min_correlation, _correlate_cells(sums, EDGE_PRODUCT, top, left, 3, area / 8)
            )
    return (
        _correlate_cells(sums, EDGE_PRODUCT, 0, 0, GRID_SIZE, 0.0),
        _correlate_cells(sums, EDGE_PRODUCT, 2, 2, GRID_SIZE - 4, 0.0),
        _correlate_cells(sums, CORNER_PRODUCT, 0, 0, GRID_SIZE, 0.0),
        _correlate_cells(sums, CORNER_PRODUCT, 2, 2, GRID_SIZE - 4, 0.0),
        min_correlation,
        product_sum / np.sqrt(squares + 1) / image_size,
        np.sqrt(max(corners, 0)) / image_size,
        np.sqrt(matching) / GRID_SIZE,
        np.sqrt(corner_matches) / GRID_SIZE,
        mismatching / (matching + mismatching + 1),
        np.sqrt(extra * area / (patch + 1)),
        np.sqrt(missing * area / (reference + 1)),
        np.sqrt(patch / valid),
        np.sqrt(reference / valid),
    )


@kernel
def compute_pair_features(
    query: Pyramid, homography: Homography, entry: Pyramid, box: Homography, negative: bool
) -> FloatArray:
    """Return `FEATURE_COUNT` features. The arguments are those of `align_coarse_affine`.

    They are the `FEATURES_PER_SCALE` values of `_summarize_cells` at 64, 32 and 16 pixels, then the
    valid fraction, the resolutions of the query region and of the box, and its contrast.
    """
    patch, valid_mask = warp_region(query, homography, 128)
    reference = match_histogram(warp_region(entry, box, 128)[0], patch, valid_mask, negative, 4)
    valid = total = squares = np.float32(0)
    intensities, weights = patch.ravel(), valid_mask.ravel()
    for i in range(len(intensities)):
        valid, total, squares = (
            valid + weights[i],
            total + weights[i] * intensities[i],
            squares + weights[i] * intensities[i] ** 2,
        )
    variance = max(float(squares / (valid + 1e-3) - (total / (valid + 1e-3)) ** 2), 0.0)
    result = empty(FEATURE_COUNT, np.float32)
    for scale in range(3):
        reference, patch = downsample_image(reference), downsample_image(patch)
        # An edge saturates at a fixed fraction of the query's contrast.
        summary = _summarize_cells(
            _accumulate_cell_sums(reference, patch, valid_mask, 4 + variance * 0.08 * 1.5**scale), len(patch)
        )
        for n in range(FEATURES_PER_SCALE):
            result[scale * FEATURES_PER_SCALE + n] = summary[n]
    result[-4] = valid / valid_mask.size
    result[-3] = min(np.sqrt(compute_extent(homography)[0] * compute_extent(homography)[1]) / 128, 1)
    result[-2] = np.sqrt(compute_extent(box)[0] * compute_extent(box)[1]) / 128
    result[-1] = min(np.sqrt(variance) / 128, 1)
    return result
