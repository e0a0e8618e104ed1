"""The stage loop: retrieve and verify candidates until every picture on the page is matched."""

from collections.abc import Iterator

from qbli_faiss.features.registry import METHODS
from qbli_faiss.geometry.quadrilateral import (
    Quadrilateral,
    compute_area,
    compute_corner_distance,
    is_overlapping,
)
from qbli_faiss.search.config import CascadeConfig, Stage
from qbli_faiss.search.context import PageContext
from qbli_faiss.search.proposals.generator import ProposalGenerator
from qbli_faiss.verification.candidate import Candidate, VerifiedCandidate
from qbli_faiss.verification.covered_copies import MIN_RIVAL_ENTRY_COUNT, find_covered_copy
from qbli_faiss.verification.line_art import is_plain_mark, shares_only_an_element
from qbli_faiss.verification.partial_match import verify_partial_match
from qbli_faiss.verification.verifier import Verifier


class SearchCascade:
    """Runs the stages of a `CascadeConfig` on one page, and appends to `context.results`."""

    def __init__(self, context: PageContext, config: CascadeConfig) -> None:
        """Prepare a run. The instance is used once."""
        self._context, self._config = context, config
        self._verifier = Verifier(context.pyramid, context.snapshot.entry_count, config.verification)
        self._aligned_regions = _RegionSet(config.min_corner_distance)
        self._scored_regions = _RegionSet(config.min_corner_distance / 2)
        self._keypoint_candidates: list[Candidate] = []

    def run_stages(self) -> None:
        """Run the configured stages, then those of registered methods, until the page is resolved."""
        context = self._context
        for stage in (*self._config.stages, *self._iter_registered_stages()):
            if context.has_columns(stage.retriever.required_columns) and stage.should_run(context):
                if context.check_timeout():
                    return
                self._run_stage(stage)
                if context.matched_regions and (stage.is_final_on_match or self._is_page_resolved()):
                    return
        self._accept_covered_copy()

    def _accept_covered_copy(self) -> None:
        context = self._context
        if context.snapshot.entry_count >= MIN_RIVAL_ENTRY_COUNT and not any(
            r.is_match for r in context.results
        ):
            candidate = find_covered_copy(self._keypoint_candidates, context.page.grayscale_image)
            if candidate and not self._is_generic_shape(candidate):
                context.results.append(VerifiedCandidate(candidate, logit=0, is_covered=True))

    def _iter_registered_stages(self) -> Iterator[Stage]:
        for name in self._context.settings.methods:
            if retriever := METHODS[name].retriever:
                yield Stage(
                    name, retriever, ProposalGenerator.propose_full_page, self._config.registered_max_failures
                )

    def _is_page_resolved(self) -> bool:
        context, proposals = self._context, self._context.proposals
        matched_area = sum(map(compute_area, context.matched_regions))
        if matched_area > self._config.full_page_fraction * context.page.grayscale_image.size:
            return True
        return proposals.is_segmented and all(map(context.is_matched, proposals.probable_pictures))

    def _run_stage(self, stage: Stage) -> None:
        context, proposals = self._context, []
        if stage.propose_regions:
            proposals = [p for p in stage.propose_regions(context.proposals) if not context.is_matched(p)]
            if not proposals:
                return
        failure_count = 0
        for candidate in stage.retriever.retrieve_candidates(context, proposals):
            if candidate and self._is_redundant(candidate):
                continue
            failure_count += 1
            result = self._verify_candidate(candidate) if candidate else None
            if (
                result
                and result.logit >= self._config.early_exit_logit
                and not self._is_matched(result.candidate)
            ):
                self._mark_region_matched(result.candidate)
                failure_count = 0
            if failure_count == stage.max_failures:
                return

    def _is_generic_shape(self, candidate: Candidate) -> bool:
        pyramid, page_area = self._context.pyramid, self._context.page_area
        return shares_only_an_element(candidate, pyramid) or is_plain_mark(candidate, pyramid, page_area)

    def _is_matched(self, candidate: Candidate) -> bool:
        return self._context.is_matched(candidate.homography)

    def _mark_region_matched(self, match: Candidate) -> None:
        self._context.matched_regions.append(match.corners)
        for candidate in self._config.near_duplicates.retrieve_near_duplicates(self._context, match):
            if not self._is_redundant(candidate):
                self._verify_candidate(candidate._replace(window=match.window))

    def _is_redundant(self, candidate: Candidate) -> bool:
        """Return whether the row was already matched in this region or aligned from it. Record it if not."""
        if candidate.inliers is None:
            return not self._aligned_regions.add_region(candidate)
        return any(
            result.row_id == candidate.entry.row_id
            and result.logit >= self._config.early_exit_logit
            and is_overlapping(result.candidate.corners, candidate.corners)
            for result in self._context.results
        )

    def _verify_candidate(self, candidate: Candidate) -> VerifiedCandidate | None:
        """Align and score `candidate`, and record the result."""
        if candidate.inliers is not None:
            self._keypoint_candidates.append(candidate)
            result = verify_partial_match(self._verifier, candidate, self._context.proposals.windows)
        else:
            result, config = self._verifier.align_candidate(candidate), self._config.verification
            is_promising = (
                result.edge_correlation >= config.min_coarse_correlation
                or candidate.similarity >= config.force_verify_similarity
            )
            if is_promising and self._scored_regions.add_region(result.candidate):
                result = self._verifier.score_candidate(result.candidate, result.edge_correlation)
        if result and result.is_match and self._is_generic_shape(result.candidate):
            result = result._replace(logit=self._config.verification.early_reject_logit)
        if result:
            self._context.results.append(result)
        return result


class _RegionSet:
    """The query regions at which each row has been processed."""

    def __init__(self, min_corner_distance: float) -> None:
        self._min_corner_distance = min_corner_distance
        self._regions: dict[int, list[Quadrilateral]] = {}

    def add_region(self, candidate: Candidate) -> bool:
        """Add the candidate's region unless its row has a nearby one, and return whether it was added."""
        corners, regions = candidate.corners, self._regions.setdefault(candidate.entry.row_id, [])
        if any(compute_corner_distance(corners, region) < self._min_corner_distance for region in regions):
            return False
        regions.append(corners)
        return True
