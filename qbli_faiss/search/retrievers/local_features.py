"""Retrieval by keypoints: descriptor lookup, geometric voting, then RANSAC for the leading entries."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from qbli_faiss.features.local_descriptors.hessian_detector import X, Y
from qbli_faiss.features.local_descriptors.patch_descriptor import (
    ANGLE,
    binarize_descriptors,
    unpack_angles,
    unpack_keypoints,
)
from qbli_faiss.geometry.array_types import FloatArray
from qbli_faiss.geometry.homography import Homography, compose_homographies, make_box_homography
from qbli_faiss.geometry.quadrilateral import is_plausible_homography
from qbli_faiss.jit.allocation import empty, zeros
from qbli_faiss.jit.compiler import kernel
from qbli_faiss.models.settings import KEYPOINTS
from qbli_faiss.search.context import PageContext
from qbli_faiss.search.keypoint_lookup import (
    KeypointLookup,
    KeypointNeighbors,
    concatenate_neighbors,
    search_descriptors,
)
from qbli_faiss.verification.candidate import Candidate, EntryFeatures
from qbli_faiss.verification.ransac import (
    IndexArray,
    KeypointSet,
    compute_similarity_transform,
    is_consistent_pair,
    match_keypoints,
)

MAX_SEEDS_PER_ENTRY = 200  # bounds the quadratic cost of voting
# Most chance fits have a weaker vote and fewer inliers, and no original among 850 tuning queries had both.
STRONG_VOTE, MIN_WEAK_VOTE_INLIERS = 0.5, 8


@dataclass(frozen=True)
class KeypointRetriever:
    """Finds entries anywhere on the page, so it needs no proposals. Tuned on real photos and crops."""

    keypoint_count: int = 700
    """Detections to use. Those that an earlier stage looked up cost nothing more."""
    is_mirrored: bool = False
    min_similarity: float = 0.6
    """Descriptor correlation below which a neighbor does not vote."""
    max_rotation: float = math.pi
    """Angle, in radians, between two keypoints above which a neighbor does not vote."""
    max_candidates: int = 100
    min_vote: float = 0.2
    min_relative_vote: float = 0.1
    sufficient_vote: float = 1.0
    """An entry needs `min_vote`, and either `min_relative_vote` of the best vote or `sufficient_vote`."""

    required_columns = frozenset({KEYPOINTS})

    def retrieve_candidates(
        self, context: PageContext, proposals: Sequence[Homography]
    ) -> Iterator[Candidate | None]:
        """Yield entries by descending vote, or None for one whose keypoints fit no homography."""
        lookup, is_mirrored = context.keypoint_lookup, self.is_mirrored
        if neighbors := lookup.search_neighbors(self.keypoint_count, is_mirrored=is_mirrored):
            yield from self.fit_entries(
                context, neighbors, lookup.get_page_homography(is_mirrored=is_mirrored)
            )

    def fit_entries(
        self, context: PageContext, neighbors: KeypointNeighbors, to_page: Homography
    ) -> Iterator[Candidate | None]:
        """Fit the entries that `neighbors` vote for. `to_page` maps their query keypoints to the page."""
        keypoints, descriptors, similarities, rows, packed_keypoints = neighbors
        # A neighbor that is no closer than the last one is a common pattern or a chance match.
        baseline = np.maximum(similarities[:, -1:] - np.float32(0.02), np.float32(self.min_similarity))
        weights = similarities - baseline
        order = np.flatnonzero(weights > 0)
        if self.max_rotation < math.pi:
            rotations = unpack_angles(packed_keypoints.flat[order]) - keypoints[order // rows.shape[1], ANGLE]
            order = order[np.cos(rotations) > math.cos(self.max_rotation)]
        order = order[np.argsort(rows.flat[order], kind="stable")]
        reference, observed = (
            unpack_keypoints(packed_keypoints.flat[order]),
            keypoints[order // rows.shape[1]],
        )
        if self.max_rotation < math.pi:  # no rotation is a better estimate than that of one noisy pair
            observed[:, ANGLE] = reference[:, ANGLE]
        votes = _compute_votes(rows.flat[order], weights.flat[order], reference, observed)
        query_set = KeypointSet(keypoints, binarize_descriptors(descriptors).view("<u4").T.copy())
        min_vote = max(
            self.min_vote, min(self.min_relative_vote * votes.max(initial=0), self.sufficient_vote)
        )
        for seed in np.argsort(-votes)[: self.max_candidates].tolist():
            if votes[seed] < min_vote:
                return
            entry = context.get_entry(int(rows.flat[order[seed]]))
            fit = match_keypoints(entry.keypoint_set, query_set, reference[seed], observed[seed])
            is_supported = fit and (votes[seed] >= STRONG_VOTE or len(fit[1]) >= MIN_WEAK_VOTE_INLIERS)
            yield _make_candidate(entry, to_page, *fit) if fit and is_supported else None


@dataclass(frozen=True)
class BilevelKeypointRetriever(KeypointRetriever):
    """A second attempt for a thresholded page, whose descriptors rank far from their originals.

    It takes more neighbors, and offsets their chance votes by assuming an upright picture.
    """

    keypoint_count: int = 250
    min_similarity: float = 0.5
    max_rotation: float = 0.35
    neighbor_count: int = 96
    pixel_counts: tuple[int, ...] = (45_000, 18_000)
    """Reduction turns speckle into gray levels. The descriptors of all sizes vote together."""

    def retrieve_candidates(
        self, context: PageContext, proposals: Sequence[Homography]
    ) -> Iterator[Candidate | None]:
        """Like the base method, with keypoints of the reduced page."""
        lookups = (
            KeypointLookup(context.snapshot, context.page.grayscale_image, self.neighbor_count, pixel_count)
            for pixel_count in self.pixel_counts
        )
        batches = (lookup.search_neighbors(self.keypoint_count, is_mirrored=False) for lookup in lookups)
        if neighbors := list(filter(None, batches)):
            yield from self.fit_entries(context, concatenate_neighbors(neighbors), np.eye(3))


def retrieve_template_sharers(context: PageContext, match: Candidate) -> Iterator[Candidate]:
    """Yield the other entries that share keypoints with the entry of `match`, located through it."""
    entry, (width, height) = match.entry, match.entry.reference_size
    keypoints, codes = entry.keypoint_set
    bits = np.unpackbits(np.ascontiguousarray(codes.T).view(np.uint8), 1, bitorder="little")
    neighbors = search_descriptors(context.snapshot, keypoints, 1 - 2 * bits.astype(np.float32))
    to_page = compose_homographies(match.locate_box(0), make_box_homography(0.0, 0.0, 1 / width, 1 / height))
    for candidate in KeypointRetriever(max_candidates=8, min_vote=STRONG_VOTE).fit_entries(
        context, neighbors, to_page
    ):
        if candidate and candidate.entry.row_id != entry.row_id:
            yield candidate


def _make_candidate(
    entry: EntryFeatures, to_page: Homography, homography: Homography, inliers: FloatArray
) -> Candidate | None:
    width, height = entry.reference_size
    homography = compose_homographies(homography, make_box_homography(0.0, 0.0, float(width), float(height)))
    homography = compose_homographies(to_page, homography)
    return Candidate(entry, 0, homography, inliers=inliers) if is_plausible_homography(homography) else None


@kernel
def _compute_votes(
    rows: IndexArray, weights: FloatArray, reference: FloatArray, observed: FloatArray
) -> FloatArray:
    """Give each row's best pair the total weight of the row's consistent pairs, and the other pairs 0."""
    votes, motions = zeros(len(rows), np.float32), empty((len(rows), 2), np.float32)
    for n in range(len(rows)):
        motions[n, 0], motions[n, 1] = compute_similarity_transform(reference[n], observed[n])
    start = 0
    while start < len(rows):
        end, best, seed = start + 1, 0.0, start
        while end < len(rows) and rows[end] == rows[start]:
            end += 1
        for i in range(start, end, 1 + (end - start) // MAX_SEEDS_PER_ENTRY):
            vote, motion = 0.3 * weights[i], (motions[i, 0], motions[i, 1])
            for j in range(start, end):
                reference_offset = (reference[j, X] - reference[i, X], reference[j, Y] - reference[i, Y])
                observed_offset = (observed[j, X] - observed[i, X], observed[j, Y] - observed[i, Y])
                if abs(reference_offset[0]) + abs(reference_offset[1]) > 3 and is_consistent_pair(
                    motion, (motions[j, 0], motions[j, 1]), reference_offset, observed_offset, 0.08
                ):
                    vote += 0.03 + (weights[i] + weights[j]) / 2
            if vote > best:
                best, seed = vote, i
        votes[seed], start = best, end
    return votes
