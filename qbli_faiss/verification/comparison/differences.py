"""Detection of local differences between an aligned query and entry."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from qbli_faiss.features.thumbnail import THUMBNAIL_SIZE, ColorImage
from qbli_faiss.geometry.array_types import FloatArray, GrayscaleImage
from qbli_faiss.geometry.homography import (
    Homography,
    compose_homographies,
    invert_homography,
    make_box_homography,
)
from qbli_faiss.geometry.quadrilateral import (
    UNIT_SQUARE,
    compute_area,
    compute_intersection_area,
    project_corners,
)
from qbli_faiss.models.results import Difference, DifferenceKind
from qbli_faiss.verification.candidate import Candidate, EntryFeatures
from qbli_faiss.verification.classifier import load_weights
from qbli_faiss.verification.comparison.cells import CELL_SIZE, resize_to_cells
from qbli_faiss.verification.comparison.registration import Grid, Patch, Sampler, choose_grid
from qbli_faiss.verification.comparison.replacement import detect_replaced_area
from qbli_faiss.verification.comparison.residuals import Residuals, fit_tone_model

MAX_FLOW_STEPS, CONVERGED_FLOW_PIXELS = 3, 0.4
KINDS: tuple[DifferenceKind, ...] = ("content", "color")
MIN_DIFFERENCE_LOGIT = 0.0  # the trainer sets the detector's bias for this threshold
IGNORED_CELL_LOGIT = -20.0
MIN_REFIT_FRACTION = 0.08  # of the cells; fewer outliers hardly affect the fit
MIN_EXTENT_LOGIT = -2.0  # neighboring cells above this belong to a difference's region
MIN_TEXTURE_ENERGY, MIN_SHARED_CORRELATION = 10, 0.75
MIN_EDGE_CONTRAST, MIN_RELATIVE_EDGE_CONTRAST = 1.5, 0.02  # gray levels, and a fraction of their range
MIN_STRUCTURED_CELLS = 5  # of 49; a speck covers up to 4
MIN_WHOLE_COPY_OVERLAP = 0.85  # of both the page and the entry
COLOR_MISMATCH_WEIGHT = 0.1
# Outside the innermost box: the fractions of differing cells and shared texture that mean another surround.
MAX_SURROUND_DIFFERENCE, MIN_SURROUND_SHARED_FRACTION = 0.3, 0.35


class Comparison:
    """The content of a query region and an entry, compared after allowing for what copying does."""

    def __init__(self, query: ColorImage, candidate: Candidate, grid: Grid) -> None:
        """Register `query` with the candidate's entry on `grid`, and compute the residuals."""
        entry, self.candidate, self.grid = candidate.entry, candidate, grid
        reference = create_entry_sampler(entry, grid.to_thumbnail, grid).sample_patch()
        reference = reference.invert_tones() if candidate.is_negative else reference
        to_query = compose_homographies(candidate.thumbnail_to_query, grid.to_thumbnail)
        self.is_content = mask_box(entry.boxes[-1], grid)
        # The query may lack the entry's border or backdrop, so the first fit relies on the innermost box.
        weights = np.where(self.is_content, np.float32(1), np.float32(0.02))
        flow_weights = np.maximum(weights, 0.4)
        if entry.content_mask is not None:
            reference = _restrict_patch(reference, entry.content_mask, grid)
            flow_weights *= resize_to_cells(reference.valid_mask, grid.shape) / np.float32(255)
        patch = register_patch(Sampler(query, to_query, grid, candidate.window), reference, flow_weights)
        self.residuals = fit_residuals(patch, reference, weights)

    @cached_property
    def features(self) -> tuple[FloatArray, FloatArray]:
        """The per-cell and global inputs of the detector."""
        cell_features, global_features = self.residuals.compute_features()
        return cell_features, np.append(global_features, np.float32(math.log(self.grid.oversampling)))

    @cached_property
    def logits(self) -> FloatArray:
        """For each of `KINDS` and each cell, the logit that it differs."""
        (cell_features, global_features), weights = self.features, load_weights("difference_detector.npz")
        bias = global_features @ weights["global"] + weights["hidden_bias"]
        # One product per row of cells: a larger one wakes the BLAS threads, which then spin for 0.1 s.
        hidden = np.maximum(cell_features.transpose(1, 2, 0) @ weights["cell"] + bias, 0)
        hidden = np.maximum(hidden @ weights["second"] + weights["second_bias"], 0)
        logits = (hidden @ weights["output"] + weights["output_bias"]).transpose(2, 0, 1)
        is_compared = self.residuals.is_valid
        is_surround = is_compared & ~self.is_content
        if (
            is_surround.any()
            and (logits[:, is_surround].max(0) > MIN_EXTENT_LOGIT).mean() > MAX_SURROUND_DIFFERENCE
            and self._measure_shared_texture(is_surround) < MIN_SURROUND_SHARED_FRACTION
        ):
            is_compared = is_compared & self.is_content  # another frame or backdrop, or none
        is_replaced, evidence = detect_replaced_area(self.residuals, self.is_content)
        if evidence:
            peak_logit = logits[0, is_compared].max() + evidence
            logits[0, is_replaced] = np.maximum(logits[0, is_replaced], peak_logit)
        return np.where(
            is_compared, np.maximum(logits, IGNORED_CELL_LOGIT + 1), np.float32(IGNORED_CELL_LOGIT)
        )

    @property
    def is_same(self) -> bool:
        """Whether some cells were compared, and none differs."""
        return bool(IGNORED_CELL_LOGIT < self.logits.max() < MIN_DIFFERENCE_LOGIT)

    @cached_property
    def shared_fraction(self) -> float:
        """The fraction of the entry's textured cells whose texture the query has too."""
        return self._measure_shared_texture(self.residuals.is_valid & self.is_content)

    @cached_property
    def mismatch(self) -> float:
        """The residual energy relative to the query's, plus a term for the area that differs in color."""
        residuals, color_probability = self.residuals, 0.5 + 0.5 * np.tanh(self.logits[1] / 2)
        residual, observed = (
            energy[:3, residuals.is_valid].sum()
            for energy in (residuals.residual_energy, residuals.observed_energy)
        )
        return float((residual + 1) / (observed + 1) + COLOR_MISMATCH_WEIGHT * color_probability.mean())

    def _measure_shared_texture(self, mask: NDArray[np.bool_]) -> float:
        energy, observed, covariance = self.residuals.sum_bands(slice(1, 3))
        weights = energy / (energy + np.float32(MIN_TEXTURE_ENERGY)) * mask
        is_shared = covariance > MIN_SHARED_CORRELATION * np.sqrt(energy * observed)
        return float(weights[is_shared].sum() / (weights.sum() + 1))

    def list_differences(self) -> tuple[Difference, ...]:
        """Return the bounding box of each connected difference, largest first."""
        if self.is_same:
            return ()
        return _list_regions(self.logits >= MIN_DIFFERENCE_LOGIT, self.logits > MIN_EXTENT_LOGIT, self.grid)


def _list_regions(seeds: NDArray[np.bool_], extents: NDArray[np.bool_], grid: Grid) -> tuple[Difference, ...]:
    """Return the components of `extents` that contain one of `seeds`. Both have one layer per kind."""
    row_count, column_count = grid.shape
    differences = []
    for kind, seed_mask, extent_mask in zip(KINDS, seeds, extents, strict=True):
        if not seed_mask.any():
            continue
        # Dilation joins the letters of a caption.
        _, labels = cv2.connectedComponents(
            cv2.dilate(np.ascontiguousarray(extent_mask, np.uint8), np.ones((3, 3), np.uint8))
        )
        for label in np.unique(labels[seed_mask]).tolist():
            x, y, width, height = cv2.boundingRect(
                np.ascontiguousarray((labels == label) & extent_mask, np.uint8)
            )
            box = np.array([[[x, y], [x + width, y + height]]]) / (column_count, row_count)
            region = cv2.perspectiveTransform(box, grid.to_thumbnail).ravel() / THUMBNAIL_SIZE
            differences.append((width * height, Difference(kind, tuple(region.round(3).tolist()))))
    return tuple(difference for _, difference in sorted(differences, key=lambda pair: -pair[0]))


def compare_content(query: ColorImage, candidate: Candidate) -> Comparison | None:
    """Compare the query with an aligned candidate. Return None if they do not overlap."""
    page = np.asarray(UNIT_SQUARE * query.luma.shape[::-1], np.float32)
    outline = project_corners(candidate.locate_box(0))
    min_area = MIN_WHOLE_COPY_OVERLAP * max(compute_area(outline), query.luma.size)
    if compute_intersection_area(outline, page) > min_area:
        candidate = candidate._replace(window=None)  # in a whole copy, a window is the edge of a caption
    grid = choose_grid(candidate, page if candidate.window is None else candidate.window)
    return Comparison(query, candidate, grid) if grid else None


def compare_entries(query_entry: EntryFeatures, candidate: Candidate) -> Comparison | None:
    """Like `compare_content`, for a `candidate` that is aligned with the thumbnail of `query_entry`."""
    (luma, chroma), (width, height) = query_entry.color_image, get_comparison_size(query_entry)
    image = ColorImage(np.asarray(cv2.resize(luma, (width, height), interpolation=cv2.INTER_AREA)), chroma)
    to_image = make_box_homography(0.0, 0.0, width / THUMBNAIL_SIZE, height / THUMBNAIL_SIZE)
    return compare_content(
        image,
        candidate._replace(homography=compose_homographies(to_image, candidate.homography), window=None),
    )


def get_comparison_size(entry: EntryFeatures) -> tuple[int, int]:
    """Return the resolution that an entry's thumbnail really has, which a small original limits."""
    width, height = (min(max(length, CELL_SIZE), len(entry.color_image.luma)) for length in entry.size)
    return width, height


def has_structure(entry: EntryFeatures) -> bool:
    """Return whether an entry has more than a solid color, a gradient or a smooth wash."""
    image = cv2.pyrDown(cv2.resize(entry.color_image.luma, (THUMBNAIL_SIZE,) * 2).astype(np.float32))
    band = np.abs(image - cv2.GaussianBlur(image, (0, 0), 1.5))[4:-4, 4:-4]
    is_edge = band > max(MIN_EDGE_CONTRAST, MIN_RELATIVE_EDGE_CONTRAST * np.ptp(image))
    return bool(is_edge.reshape(7, 8, 7, 8).any((1, 3)).sum() >= MIN_STRUCTURED_CELLS)


def create_entry_sampler(entry: EntryFeatures, to_thumbnail: Homography, grid: Grid) -> Sampler:
    """Return a sampler of the region of `entry` that `to_thumbnail` gives at `THUMBNAIL_SIZE`."""
    scale = len(entry.color_image.luma) / THUMBNAIL_SIZE
    return Sampler(
        entry.color_image,
        compose_homographies(make_box_homography(0.0, 0.0, scale, scale), to_thumbnail),
        grid,
    )


def register_patch(sampler: Sampler, reference: Patch, weights: FloatArray) -> Patch:
    """Return the sampler's image, after refining its flow toward `reference`."""
    patch = sampler.sample_patch()
    weights = weights * resize_to_cells(patch.valid_mask, weights.shape) / np.float32(255)
    predicted = _extract_flow_band(fit_tone_model(patch, reference.luma, weights).predict_luma())
    luma = patch.luma
    for _ in range(MAX_FLOW_STEPS):
        step_length = sampler.refine_flow(_extract_flow_band(luma), predicted, weights)
        luma = sampler.sample_luma()
        if step_length < CONVERGED_FLOW_PIXELS:
            break
    return replace(patch, luma=luma)


def fit_residuals(query: Patch, entry: Patch, weights: FloatArray) -> Residuals:
    """Fit the copying model, and fit it again without the cells that it does not explain."""
    residuals = Residuals(query, entry, weights)
    inlier_weights = residuals.compute_inlier_weights()
    changed_count = np.count_nonzero((np.abs(weights - inlier_weights) > 0.5) & residuals.is_valid)
    if changed_count < MIN_REFIT_FRACTION * weights.size:
        return residuals
    return Residuals(query, entry, inlier_weights)


def _restrict_patch(patch: Patch, mask: GrayscaleImage, grid: Grid) -> Patch:
    """Invalidate the pixels of an entry's `patch` that are 0 in `mask`, which covers the whole entry."""
    scale = len(mask) / THUMBNAIL_SIZE
    to_mask = compose_homographies(make_box_homography(0.0, 0.0, scale, scale), grid.to_thumbnail)
    is_content = Sampler(ColorImage(mask, None), to_mask, grid).sample_luma() > 127
    return replace(patch, valid_mask=patch.valid_mask * is_content)


def _extract_flow_band(image: NDArray[Any]) -> FloatArray:
    half = np.asarray(cv2.pyrDown(image), np.float32)
    return np.asarray(half - cv2.blur(half, (7, 7)), np.float32)


def mask_box(box: Homography, grid: Grid) -> NDArray[np.bool_]:
    """Return which cells of `grid` have their center in a box of the thumbnail."""
    (left, top), _, (right, bottom), _ = project_corners(
        compose_homographies(invert_homography(grid.to_thumbnail), box)
    ).tolist()
    y, x = ((np.arange(count) + 0.5) / count for count in grid.shape)
    return np.outer((y > top) & (y < bottom), (x > left) & (x < right))
