"""Comparison of query regions with stored DCT layouts, in 8 orientations and both polarities."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qbli_faiss.features.global_descriptors.dct_layout import (
    LAYOUT_DIMENSION,
    LAYOUT_QUANTIZATION_SCALE,
    TRANSPOSE_PERMUTATION,
    compute_layout,
)
from qbli_faiss.geometry.array_types import FloatArray
from qbli_faiss.geometry.homography import ORIENTATION_HOMOGRAPHIES, Homography, compose_homographies
from qbli_faiss.geometry.pyramid import Pyramid
from qbli_faiss.jit.compiler import kernel
from qbli_faiss.models.settings import LAYOUTS
from qbli_faiss.storage.protocols import SnapshotReader
from qbli_faiss.verification.candidate import Candidate, EntryFeatures

# Most copies are upright positives, so the other 15 variants need this much more correlation.
ORIENTATION_PENALTY, NEGATIVE_PENALTY = 0.04, 0.04
# A region of bare borders resembles many entries, so neighbors are ranked by their lead over the k-th.
KTH_SIMILARITY_WEIGHT = 0.85
# For each flip, the signs of the four parity groups of a layout.
_FLIP_SIGNS = np.array([[1, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]], np.float32)


class LayoutNeighbor(NamedTuple):
    """An entry whose layout resembles that of a proposal."""

    similarity: float
    proposal_index: int
    row_id: int


def compute_probes(pyramid: Pyramid, proposals: Sequence[Homography]) -> FloatArray:
    """Return shape (proposal, 2, dimension): each layout and its transpose, scaled to score a correlation."""
    layouts = np.array([compute_layout(pyramid, proposal) for proposal in proposals])
    layouts /= np.float32(LAYOUT_QUANTIZATION_SCALE)
    return np.stack([layouts, layouts[:, TRANSPOSE_PERMUTATION]], 1)


def search_layouts(
    snapshot: SnapshotReader, probes: FloatArray, k: int, *, exact: bool = False
) -> list[LayoutNeighbor]:
    """Return the `k` nearest entries of each probe, merged into one list with the most distinctive first."""
    k = max(1, min(k, snapshot.entry_count))
    similarities, rows = snapshot.search_quantized_vectors(
        LAYOUTS, probes, k, ORIENTATION_PENALTY, exact=exact
    )
    kth_similarity = np.where(rows[:, -1:] >= 0, similarities[:, -1:], 0)
    order = np.argsort(KTH_SIMILARITY_WEIGHT * kth_similarity - similarities, axis=None, kind="stable")
    order = order[: np.count_nonzero(rows >= 0)]
    columns = similarities.flat[order].tolist(), (order // k).tolist(), rows.flat[order].tolist()
    return list(map(LayoutNeighbor, *columns, strict=True))


def score_layouts(layouts: FloatArray, probes: FloatArray) -> FloatArray:
    """Return each layout's best similarity to any of `probes`, in any orientation and polarity."""
    variants = probes.reshape(-1, 1, 4, LAYOUT_DIMENSION // 4) * _FLIP_SIGNS[:, :, None]
    return np.asarray(np.abs(layouts @ variants.reshape(-1, LAYOUT_DIMENSION).T).max(1), np.float32)


def orient_candidate(entry: EntryFeatures, proposal: Homography, probe: FloatArray) -> Candidate:
    """Return the box, orientation and polarity in which `entry` best resembles `proposal`."""
    similarity, box_index, variant = _find_best_variant(entry.layouts, probe)
    homography = compose_homographies(proposal, ORIENTATION_HOMOGRAPHIES[variant % 8])
    return Candidate(entry, box_index, homography, variant >= 8, similarity)


@kernel
def _find_best_variant(layouts: FloatArray, probe: FloatArray) -> tuple[float, int, int]:
    """Return the best similarity, its box, and its orientation index, plus 8 for a negative."""
    best, group = (-np.inf, 0, 0), LAYOUT_DIMENSION // 4
    for box_index, layout in enumerate(layouts):
        for transposed in range(2):
            a = b = c = d = 0.0
            terms = probe[transposed]
            for i in range(group):
                a, b = a + layout[i] * terms[i], b + layout[i + group] * terms[i + group]
                c, d = (
                    c + layout[i + 2 * group] * terms[i + 2 * group],
                    d + layout[i + 3 * group] * terms[i + 3 * group],
                )
            for flips, similarity in enumerate((a + b + c + d, a - b + c - d, a + b - c - d, a - b - c + d)):
                orientation = 4 * transposed + flips
                penalty = ORIENTATION_PENALTY * (orientation > 0)
                if similarity - penalty > best[0]:
                    best = (similarity - penalty, box_index, orientation)
                if -similarity - penalty - NEGATIVE_PENALTY > best[0]:
                    best = (-similarity - penalty - NEGATIVE_PENALTY, box_index, orientation + 8)
    return best
