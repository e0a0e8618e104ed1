"""The thresholds of verification."""

from dataclasses import dataclass


@dataclass(frozen=True)
class VerificationConfig:
    """Unless stated otherwise, each value was tuned on simulated copies of the tuning images."""

    min_coarse_correlation: float = 0.42
    """Edge correlation after coarse alignment below which a candidate is not scored."""
    force_verify_similarity: float = 0.8
    """Layout similarity that overrides `min_coarse_correlation`: coarse alignment fails on fine patterns."""
    skip_prescreen_correlation: float = 0.75
    """Edge correlation from which a candidate is finely aligned without a preliminary score."""
    early_reject_logit: float = -10
    """Preliminary logit that fine alignment does not lift to 0."""
    min_possible_logit: float = -2.0
    """Logit from which a rejected candidate is `possible`; under 5% of queries with no original reach it."""
    orientation_penalty: float = 0.02
    framing_penalty: float = 0.3
    """Subtracted from a match's edge correlation, the second per page size of offset, to order duplicates."""
    min_trusted_inliers: int = 14
    """Inliers from which a keypoint homography needs neither coarse alignment nor its threshold."""
