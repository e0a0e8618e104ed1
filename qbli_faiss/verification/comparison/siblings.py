"""The evidence for one of two similar entries, from the cells in which they differ from each other.

The entries predict different content there, so their residuals can be compared directly. That separates them
in a copy which is too degraded for an absolute threshold.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from qbli_faiss.features.thumbnail import THUMBNAIL_SIZE
from qbli_faiss.geometry.array_types import FloatArray
from qbli_faiss.geometry.homography import (
    Homography,
    compose_homographies,
    invert_homography,
    make_box_homography,
)
from qbli_faiss.geometry.quadrilateral import is_plausible_homography
from qbli_faiss.verification.candidate import Candidate, EntryFeatures
from qbli_faiss.verification.classifier import load_weights
from qbli_faiss.verification.comparison.differences import (
    IGNORED_CELL_LOGIT,
    MIN_EXTENT_LOGIT,
    Comparison,
    compare_entries,
    create_entry_sampler,
    get_comparison_size,
    register_patch,
)
from qbli_faiss.verification.comparison.registration import Grid
from qbli_faiss.verification.comparison.residuals import Residuals
from qbli_faiss.verification.verifier import Verifier

MIN_SHARED_FRACTION = 0.2  # of the texture, for two entries to share a design
MIN_COPY_SHARED_FRACTION = 0.6
NEIGHBORHOOD_FRACTION = 0.06  # of the image size: a third member may differ in the adjacent digit


class SiblingEvidence(NamedTuple):
    """What a query shows of the differences between an anchor entry and a sibling."""

    contradiction_logit: float  # that the query differs from both, and so is a third member of their family
    preference_logit: float  # that the query is the anchor rather than the sibling


def relate_entries(anchor: Candidate, other: Candidate) -> Comparison | None:
    """Compare two entries that are aligned with one query region. The result's entry is that of `anchor`."""
    homography = compose_homographies(invert_homography(other.thumbnail_to_query), anchor.homography)
    if not is_plausible_homography(homography):
        return None
    candidate = Candidate(anchor.entry, anchor.box_index, homography, anchor.is_negative != other.is_negative)
    return compare_entries(other.entry, Verifier(other.entry.pyramid, 1).refine_candidate(candidate))


def is_copy_relation(relation: Comparison | None) -> bool:
    """Return whether the result of `relate_entries` shows one image twice."""
    return relation is not None and relation.is_same and relation.shared_fraction >= MIN_COPY_SHARED_FRACTION


def weigh_sibling(anchor: Comparison, sibling: EntryFeatures, relation: Comparison) -> SiblingEvidence:
    """Classify the features of `compute_sibling_features`."""
    weights = load_weights("sibling_classifier.npz")
    hidden = np.maximum(
        compute_sibling_features(anchor, sibling, relation) @ weights["hidden"] + weights["hidden_bias"], 0
    )
    return SiblingEvidence(*(hidden @ weights["output"] + weights["output_bias"]).tolist())


def compute_sibling_features(anchor: Comparison, sibling: EntryFeatures, relation: Comparison) -> FloatArray:
    """Summarize how the query fits two entries where they differ.

    Args:
        anchor: The comparison of the query with the anchor entry.
        sibling: The other entry.
        relation: The result of `relate_entries` for the two.
    """
    grid, first = anchor.grid, anchor.residuals
    to_sibling = compose_homographies(_get_anchor_to_sibling(relation, sibling), grid.to_thumbnail)
    sampler = create_entry_sampler(sibling, to_sibling, grid)
    is_negative = anchor.candidate.is_negative != relation.candidate.is_negative
    relation_logits = _resample_cells(relation.logits, relation.grid, grid)
    is_distinct = (relation_logits.max(0) > MIN_EXTENT_LOGIT) & first.is_valid
    weights = first.weights * np.where(is_distinct, np.float32(0.1), np.float32(1))
    if is_negative:
        patch = sampler.sample_patch().invert_tones()
    else:
        patch = register_patch(sampler, first.entry, weights)
    second = Residuals(first.query, patch, first.weights)
    is_distinct &= second.is_valid

    noise = first.noise_floor + first.relative_noise * np.maximum(
        first.predicted_energy, second.predicted_energy
    )
    luma_maps = [
        (energy / noise).mean(0)
        for energy in (first.residual_energy, second.residual_energy, first.compute_separation(second))
    ]
    first_color, second_color = first.color_model, second.color_model
    color_separation = ((first_color.predicted - second_color.predicted) ** 2).sum(2)
    color_noise = 3 + 0.01 * first_color.energies[1]
    color_maps = [
        energy / color_noise
        for energy in (first_color.energies[0], second_color.energies[0], color_separation)
    ]
    radius = math.ceil(NEIGHBORHOOD_FRACTION * max(grid.shape))
    is_near = (
        cv2.dilate(is_distinct.view(np.uint8), np.ones((2 * radius + 1,) * 2, np.uint8)).view(np.bool_)
        & first.is_valid
    )
    distinct_count = int(is_distinct.sum())
    features = [
        math.log1p(distinct_count),
        distinct_count / is_distinct.size,
        math.log(is_distinct.size),
        math.log(grid.oversampling),
    ]
    for (own, other, separation), logits, distinct_logits in zip(
        (luma_maps, color_maps), anchor.logits, relation_logits, strict=True
    ):
        features += _summarize_errors(own[is_distinct], other[is_distinct], separation[is_distinct])
        features += _summarize_logits(logits, is_distinct, is_near)
        outside = own[first.is_valid & ~is_near]
        features += [math.log1p(outside.mean() if outside.size else 1), max(distinct_logits.max(), -8) / 4]
    features += [
        *np.log(first.noise_floor.ravel()),
        *np.log(first.relative_noise.ravel()),
        *first_color.parameters,
        *(second_color.parameters - first_color.parameters),
    ]
    return np.array(features, np.float32)


def _summarize_errors(own: FloatArray, other: FloatArray, separation: FloatArray) -> list[float]:
    """Summarize per-cell squared errors of the two entries, and the squared distance between them."""
    if not own.size:
        return [0.0] * 10
    total = separation.sum() + 1
    weights = separation / (separation + 6)
    weights /= weights.sum() + 0.1
    votes, excess = (other - own) / (np.maximum(separation, own + other) + 2), own / (own + separation + 2)
    return [
        math.log1p(separation.mean()),
        math.log1p(separation.max()),
        math.log1p(own.mean()),
        math.log1p(own.max()),
        math.log((other.sum() + 1) / (own.sum() + 1)),
        math.asinh((other - own).sum() / math.sqrt(total + own.sum())),
        float(np.clip((other - own).sum() / total, -2, 2)),
        float(weights @ votes),
        float(weights @ excess),
        float(weights @ (votes < 0)),
    ]


def _summarize_logits(
    logits: FloatArray, is_distinct: NDArray[np.bool_], is_near: NDArray[np.bool_]
) -> list[float]:
    """Summarize the detected differences between query and anchor: inside, near and far from the mask."""
    probabilities = 0.5 + 0.5 * np.tanh(logits / 2 + 0.5)
    distinct_count = is_distinct.sum() + 1
    return [
        *(float(logits[mask].max(initial=-10)) / 4 for mask in (is_distinct, is_near, ~is_near)),
        *(
            math.sqrt(min(probabilities[mask].sum() / distinct_count, 2))
            for mask in (is_distinct, is_near, ~is_near)
        ),
    ]


def _get_anchor_to_sibling(relation: Comparison, sibling: EntryFeatures) -> Homography:
    """Return the map between the two thumbnails. `compare_entries` aligned with the sibling's own size."""
    width, height = get_comparison_size(sibling)
    return compose_homographies(
        make_box_homography(0.0, 0.0, THUMBNAIL_SIZE / width, THUMBNAIL_SIZE / height),
        relation.candidate.thumbnail_to_query,
    )


def _resample_cells(logits: FloatArray, source: Grid, target: Grid) -> FloatArray:
    """Move per-cell values from one grid of an entry to another, keeping isolated peaks."""

    def get_cell_to_thumbnail(grid: Grid) -> Homography:
        rows, columns = grid.shape
        return compose_homographies(
            grid.to_thumbnail, make_box_homography(0.5 / columns, 0.5 / rows, 1.5 / columns, 1.5 / rows)
        )

    matrix = compose_homographies(
        invert_homography(get_cell_to_thumbnail(source)), get_cell_to_thumbnail(target)
    )
    element = np.ones((max(1, round(matrix[1, 1])), max(1, round(matrix[0, 0]))), np.uint8)
    flags = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
    return np.array(
        [
            cv2.warpAffine(
                cv2.dilate(layer, element),
                matrix[:2],
                target.shape[::-1],
                None,
                flags,
                cv2.BORDER_CONSTANT,
                (IGNORED_CELL_LOGIT,),
            )
            for layer in logits
        ],
        np.float32,
    )
