"""Coarse-to-fine alignment and scoring of candidates."""

from dataclasses import dataclass, field

import numpy as np

from qbli_faiss.geometry.array_types import FloatArray
from qbli_faiss.geometry.homography import Homography
from qbli_faiss.geometry.pyramid import Pyramid
from qbli_faiss.geometry.quadrilateral import (
    UNIT_SQUARE,
    get_exif_orientation,
    is_plausible_homography,
    project_corners,
)
from qbli_faiss.verification.alignment import align_coarse_affine, align_fine_perspective
from qbli_faiss.verification.candidate import Candidate, VerifiedCandidate
from qbli_faiss.verification.classifier import predict_match_logit
from qbli_faiss.verification.compositing import MIN_FOREGROUND_CORRELATION, composite_candidate
from qbli_faiss.verification.config import VerificationConfig
from qbli_faiss.verification.pair_features import FEATURES_PER_SCALE, compute_pair_features

NO_KEYPOINTS = np.zeros(4, np.float32)  # the classifier inputs that only `verify_partial_match` has
MAX_FRAMING_OFFSET = 0.1  # of the page size
LOGIT_PER_FOREGROUND_CORRELATION = 20  # above `MIN_FOREGROUND_CORRELATION`

type _Pair = tuple[Pyramid, Homography, Pyramid, Homography, bool]


@dataclass(frozen=True)
class Verifier:
    """Verifies candidates against one query image."""

    query: Pyramid
    entry_count: int
    config: VerificationConfig = field(default_factory=VerificationConfig)

    def align_candidate(self, candidate: Candidate) -> VerifiedCandidate:
        """Align coarsely, without scoring. An implausible alignment keeps the initial homography."""
        homography, correlation = align_coarse_affine(*self._get_unaligned_pair(candidate))
        if not is_plausible_homography(homography):
            return VerifiedCandidate(candidate)
        return VerifiedCandidate(candidate._replace(homography=homography), correlation)

    def refine_candidate(self, candidate: Candidate) -> Candidate:
        """Align finely. An implausible alignment keeps the initial homography."""
        homography = align_fine_perspective(*self._get_unaligned_pair(candidate))
        return candidate._replace(homography=homography) if is_plausible_homography(homography) else candidate

    def score_candidate(
        self,
        candidate: Candidate,
        coarse_correlation: float = 1,
        keypoint_features: FloatArray = NO_KEYPOINTS,
    ) -> VerifiedCandidate:
        """Align finely and classify, unless a weak `coarse_correlation` and a preliminary score reject."""
        config, box_index = self.config, candidate.box_index
        if coarse_correlation < config.skip_prescreen_correlation and not candidate.entry.alpha_layer:
            features = compute_pair_features(*self._get_pair(candidate, box_index))
            logit = predict_match_logit(
                np.concatenate([features, features, keypoint_features]), self.entry_count
            )
            if logit < config.early_reject_logit:
                return VerifiedCandidate(candidate, coarse_correlation, logit)
        candidate = self.refine_candidate(candidate)
        composite, foreground_correlation = composite_candidate(candidate, self.query)
        candidate = candidate._replace(homography=composite.homography)
        # Unrelated images may share a frame or a color chart, so the innermost box has its own features.
        outer = inner = compute_pair_features(*self._get_pair(composite, box_index))
        if box_index != (innermost_index := len(candidate.entry.boxes) - 1):
            inner = compute_pair_features(*self._get_pair(composite, innermost_index))
        features = np.concatenate([outer, inner, keypoint_features])
        correlation = float(outer[0] + outer[FEATURES_PER_SCALE]) / 2
        logit = predict_match_logit(features, self.entry_count)
        if foreground_correlation is not None:  # Agreement of the background is no evidence.
            margin = foreground_correlation - MIN_FOREGROUND_CORRELATION
            logit = min(logit, LOGIT_PER_FOREGROUND_CORRELATION * margin)
            correlation = min(correlation, foreground_correlation)
        if logit > 0:
            correlation -= self._compute_tie_break_penalty(candidate)
        return VerifiedCandidate(candidate, correlation, logit, features)

    def _get_unaligned_pair(self, candidate: Candidate) -> _Pair:
        composite = composite_candidate(candidate, self.query, is_aligned=False).candidate
        return self._get_pair(composite, candidate.box_index)

    def _get_pair(self, candidate: Candidate, box_index: int) -> _Pair:
        entry, homography = candidate.entry, candidate.locate_box(box_index)
        return self.query, homography, entry.pyramid, entry.boxes[box_index], candidate.is_negative

    def _compute_tie_break_penalty(self, candidate: Candidate) -> float:
        """Of two duplicates, the likelier original has the orientation and framing of the query."""
        corners, page = project_corners(candidate.locate_box(0)), UNIT_SQUARE * self.query.levels[0, 1:]
        is_reoriented = candidate.is_negative or get_exif_orientation(corners) != 1
        offset = float(np.abs(np.sort(corners, 0) - np.sort(page, 0)).max() / page.max())
        config = self.config
        return config.orientation_penalty * is_reoriented + config.framing_penalty * min(
            offset, MAX_FRAMING_OFFSET
        )
