"""The order and budgets of the search stages.

The values were tuned on simulated copies of the tuning images.
`tools.benchmarks.ablation` measures each stage.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from qbli_faiss.geometry.homography import Homography
from qbli_faiss.models.settings import KEYPOINTS
from qbli_faiss.search.context import PageContext
from qbli_faiss.search.proposals.generator import ProposalGenerator
from qbli_faiss.search.rerankers.base import Reranker
from qbli_faiss.search.rerankers.verdicts import VerdictReranker
from qbli_faiss.search.retrievers.base import Retriever
from qbli_faiss.search.retrievers.layout import LayoutRetriever, NearDuplicateRetriever
from qbli_faiss.search.retrievers.local_features import (
    STRONG_VOTE,
    BilevelKeypointRetriever,
    KeypointRetriever,
)
from qbli_faiss.search.retrievers.signature import SignatureRetriever
from qbli_faiss.verification.config import VerificationConfig

MIN_TEXTURED_KEYPOINTS = 120  # detections
MIN_LARGE_ENTRY_COUNT = 30_000  # from here, chance neighbors can fill the first stages' shortlists


@dataclass(frozen=True)
class Stage:
    """One retriever, applied to one set of proposals."""

    name: str
    retriever: Retriever
    propose_regions: Callable[[ProposalGenerator], list[Homography]] | None = None
    """None for a retriever that locates pictures itself."""
    max_failures: int | None = None
    """Rejected candidates after which the stage ends. A certain match restores the budget."""
    should_run: Callable[[PageContext], bool] = lambda _: True
    is_final_on_match: bool = False


def _has_no_certain_match(context: PageContext) -> bool:
    return not context.matched_regions


def _has_paper(context: PageContext) -> bool:
    """Segmentation is cheaper than keypoints on a plain background, and unreliable in clutter."""
    return context.proposals.paper_level is not None or not context.has_columns(
        KeypointRetriever.required_columns
    )


def _is_unsegmented(context: PageContext) -> bool:
    return not context.proposals.is_segmented


def _is_unmatched_and_saturated(context: PageContext) -> bool:
    return not context.matched_regions and context.proposals.is_saturated


def _is_unmatched_in_large_collection(context: PageContext) -> bool:
    is_large = context.snapshot.entry_count >= MIN_LARGE_ENTRY_COUNT
    return is_large and not context.matched_regions and _is_hard_for_keypoints(context)


def _is_unmatched_and_bilevel(context: PageContext) -> bool:
    return not context.matched_regions and context.proposals.is_bilevel and not context.proposals.is_document


def _may_hold_more_pictures(context: PageContext) -> bool:
    """One match in clutter is most often the only picture."""
    return len(context.matched_regions) != 1 or context.proposals.is_segmented


def _is_hard_for_keypoints(context: PageContext) -> bool:
    if not context.has_columns(KeypointRetriever.required_columns) or context.proposals.is_bilevel:
        return True
    return context.proposals.has_text or context.keypoint_lookup.detection_count < MIN_TEXTURED_KEYPOINTS


_STRONG_KEYPOINTS = Stage("strong keypoints", KeypointRetriever(240, min_vote=STRONG_VOTE), max_failures=5)
_KEYPOINTS = Stage("keypoints", KeypointRetriever(), max_failures=10, should_run=_may_hold_more_pictures)
_MIRRORED_KEYPOINTS = Stage(
    "mirrored keypoints",
    KeypointRetriever(240, is_mirrored=True, min_vote=0.35),
    max_failures=3,
    should_run=_has_no_certain_match,
)
STAGES = (
    Stage("page", LayoutRetriever(), ProposalGenerator.propose_trimmed_page, max_failures=5),
    Stage(
        "regions on paper",
        LayoutRetriever(),
        ProposalGenerator.propose_regions,
        max_failures=12,
        should_run=_has_paper,
    ),
    _STRONG_KEYPOINTS,
    Stage(
        "signature",
        SignatureRetriever(3),
        ProposalGenerator.propose_full_page,
        should_run=_has_no_certain_match,
    ),
    _KEYPOINTS,
    Stage(
        "regions in clutter",
        LayoutRetriever(),
        ProposalGenerator.propose_regions,
        max_failures=6,
        should_run=_is_unsegmented,
    ),
    _MIRRORED_KEYPOINTS,
    Stage(
        "deep",
        SignatureRetriever(depth=24, layout_depth=96, max_candidates=12),
        ProposalGenerator.propose_full_page,
        should_run=_is_unmatched_and_saturated,
        is_final_on_match=True,
    ),
    Stage(
        "variations",
        LayoutRetriever(),
        ProposalGenerator.propose_variations,
        max_failures=24,
        should_run=_is_hard_for_keypoints,
    ),
    Stage(
        "deep layouts",
        LayoutRetriever(depth=48),
        ProposalGenerator.repeat_likely_regions,
        max_failures=16,
        should_run=_is_unmatched_in_large_collection,
    ),
    Stage(
        "bilevel keypoints", BilevelKeypointRetriever(), max_failures=16, should_run=_is_unmatched_and_bilevel
    ),
)


@dataclass(frozen=True)
class CascadeConfig:
    """The pipeline of the verifying methods."""

    stages: tuple[Stage, ...] = STAGES
    near_duplicates: NearDuplicateRetriever = field(default_factory=NearDuplicateRetriever)
    verification: VerificationConfig = field(default_factory=VerificationConfig)
    rerankers: tuple[Reranker, ...] = (VerdictReranker(),)
    early_exit_logit: float = 2.5
    """Logit of a certain match, whose region needs no further stages."""
    min_corner_distance: float = 0.04
    """Fraction of a region's size. Alignment converges to one result from closer starting points."""
    full_page_fraction: float = 0.6
    """Matched fraction of the page's area that leaves no space for another picture."""
    registered_max_failures: int = 8
    """The budget of a retriever from the method registry, as for the first stage."""


CASCADES = {
    "auto": CascadeConfig(),
    KEYPOINTS: CascadeConfig(stages=(_STRONG_KEYPOINTS, _KEYPOINTS, _MIRRORED_KEYPOINTS)),
}
