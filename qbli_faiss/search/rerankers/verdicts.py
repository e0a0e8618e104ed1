"""Verdicts: compare the content of each match, with the entries that resemble it as context.

Two images alone cannot tell an edit from a sibling. Entries that align with each other without being copies
form a family, and the cells in which they differ identify a member.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import NamedTuple

from qbli_faiss.models.results import Verdict
from qbli_faiss.models.settings import THUMBNAILS
from qbli_faiss.search.context import PageContext
from qbli_faiss.search.entry_alignment import EntryAligner
from qbli_faiss.search.retrievers.layout import NearDuplicateRetriever
from qbli_faiss.search.retrievers.local_features import KeypointRetriever, retrieve_template_sharers
from qbli_faiss.verification.candidate import Candidate, EntryFeatures, VerifiedCandidate
from qbli_faiss.verification.comparison.differences import (
    Comparison,
    compare_content,
    compare_entries,
    has_structure,
)
from qbli_faiss.verification.comparison.siblings import (
    MIN_SHARED_FRACTION,
    SiblingEvidence,
    is_copy_relation,
    relate_entries,
    weigh_sibling,
)
from qbli_faiss.verification.compositing import composite_candidate
from qbli_faiss.verification.verifier import Verifier

NEAREST_SIBLING_COUNT = 3
MIN_TEMPLATE_MISMATCH, MIN_TEMPLATE_DISTANCE, MAX_TEMPLATE_LOGIT_GAP = 0.5, 0.3, 3.0
VARIANT_LOGIT, POSSIBLE_LOGIT = -0.4, -0.8  # rank these verdicts just below the matches


class _Relative(NamedTuple):
    """How another entry relates to the anchor, the entry that fits the query best."""

    result: VerifiedCandidate
    is_copy: bool
    distance: float  # the mismatch of the two entries
    evidence: SiblingEvidence | None  # None for a copy, and for an entry that shares no design


@dataclass(frozen=True)
class VerdictReranker:
    """Assigns verdicts. The thresholds were tuned with `tools.benchmarks.verdicts`."""

    min_member_logit: float = -6.0
    """Classifier logit from which another candidate may belong to the family."""
    max_members: int = 24
    """Entries compared besides the matches, and the most that are compared before an anchor is chosen."""
    template_depth: int = 4
    """Further entries retrieved per index when the best match has differences."""
    min_exclusion_logit: float = 1.5
    """Preference for the anchor at which a sibling is a `variant`. Below it, the picture is ambiguous."""
    min_edited_shared_fraction: float = 0.12
    """Fraction of its texture that an entry must share with a query that differs from it."""
    max_anchor_changes: int = 2

    required_columns = frozenset({THUMBNAILS})

    def rerank_matches(
        self, context: PageContext, matches: Sequence[VerifiedCandidate]
    ) -> list[VerifiedCandidate]:
        """Return `matches` with verdicts. Filtered-out entries serve as context, but are not returned."""
        results = {result.row_id: result for result in reversed(matches)}

        @cache
        def compare(row_id: int) -> Comparison | None:
            return compare_content(context.page.color_image, members[row_id].candidate)

        best = matches[0]
        members = {
            row_id: _composite_result(context, result)
            for row_id, result in reversed(results.items())
            if result.logit >= self.min_member_logit
        }
        if (comparison := compare(best.row_id)) is None:
            return list(matches)
        if not has_structure(best.candidate.entry):
            return _sort_results(
                _reject_featureless(result, compare(row_id) if result.is_match else None)
                for row_id, result in results.items()
            )
        for result in self._retrieve_relatives(
            context, best.candidate, set(members), has_differences=not comparison.is_same
        ):
            if result.logit >= self.min_member_logit:
                members.setdefault(result.row_id, _composite_result(context, result))
        ranked = sorted(members.values(), key=lambda result: result.sort_key)
        ranked = [
            result for index, result in enumerate(ranked) if index < self.max_members or result.is_match
        ]
        for result in self._judge_family(ranked, compare):
            if result.row_id in results:
                results[result.row_id] = result
        return _sort_results(results.values())

    def _retrieve_relatives(
        self, context: PageContext, match: Candidate, known_rows: set[int], *, has_differences: bool
    ) -> Iterator[VerifiedCandidate]:
        """Yield the entries that align with the region of `match` but that the cascade did not verify."""
        unrestricted = context.fork_unrestricted()
        candidates: list[Candidate | None] = []
        if has_differences:
            retriever = NearDuplicateRetriever(self.template_depth + 1, min_relative_similarity=0.5)
            candidates += islice(
                retriever.retrieve_near_duplicates(unrestricted, match), 2 * self.template_depth
            )
            # If the query's keypoints located only `match`, the visible part of it is no shared template.
            keypoint_rows = {r.row_id for r in context.results if r.candidate.inliers is not None}
            is_unique = keypoint_rows == {match.entry.row_id}
            if context.has_columns(KeypointRetriever.required_columns) and not is_unique:
                candidates += islice(retrieve_template_sharers(unrestricted, match), self.template_depth)
        elif unrestricted.snapshot is not context.snapshot or match.inliers is not None:
            candidates += NearDuplicateRetriever().retrieve_near_duplicates(unrestricted, match)
        verifier = Verifier(context.pyramid, context.snapshot.entry_count)
        for candidate in filter(None, candidates):
            if candidate.entry.row_id not in known_rows:
                result = (
                    verifier.align_candidate(candidate)
                    if candidate.inliers is None
                    else VerifiedCandidate(candidate, 1)
                )
                if result.edge_correlation >= verifier.config.min_coarse_correlation:
                    known_rows.add(result.row_id)
                    yield verifier.score_candidate(result.candidate._replace(window=match.window))

    def _judge_family(
        self, members: list[VerifiedCandidate], compare: Callable[[int], Comparison | None]
    ) -> Iterator[VerifiedCandidate]:
        """Yield the members with their verdicts. The first member is a match, and can be compared."""
        contenders = [
            member for member in members[: self.max_members] if member.is_match and compare(member.row_id)
        ]
        anchor = min(contenders, key=lambda member: _measure_mismatch(compare(member.row_id)))
        relatives = _relate_members(anchor, members, compare)
        for _ in range(self.max_anchor_changes):
            rivals = [
                (r.evidence.preference_logit, index)
                for index, r in enumerate(relatives)
                if r.evidence and r.result.is_match and compare(r.result.row_id)
            ]
            if not rivals or min(rivals)[0] > -self.min_exclusion_logit:
                break
            anchor = relatives[min(rivals)[1]].result
            relatives = _relate_members(anchor, members, compare)

        comparison = compare(anchor.row_id)
        assert comparison is not None
        verdict, siblings = (
            Verdict.SAME if comparison.is_same else Verdict.EDITED,
            [r for r in relatives if r.evidence],
        )
        if _is_contradicted(siblings) or _matches_only_template(members[0].logit, comparison, relatives):
            verdict = Verdict.VARIANT
        elif anchor.is_covered:  # Without a difference, nothing explains the classifier's rejection.
            verdict = Verdict.POSSIBLE if comparison.is_same else verdict
        elif verdict is Verdict.EDITED and comparison.shared_fraction < self.min_edited_shared_fraction:
            verdict = Verdict.POSSIBLE
        tied_rows = {
            r.result.row_id
            for r in siblings
            if r.evidence and r.evidence.preference_logit < self.min_exclusion_logit and r.result.is_match
        }
        is_ambiguous = verdict.is_match and bool(tied_rows)
        logit = members[0].logit
        yield _assign_verdict(anchor._replace(logit=logit), verdict, comparison, is_ambiguous)
        for result, is_copy, _, evidence in relatives:
            if is_copy or result.row_id in tied_rows:
                tied = result if result.is_match else result._replace(logit=min(logit, 1))
                yield _assign_verdict(tied, verdict, compare(result.row_id), is_ambiguous)
            elif evidence:
                yield _assign_verdict(result, Verdict.VARIANT, compare(result.row_id), is_ambiguous)
            else:
                yield result._replace(
                    logit=min(result.logit, self.min_member_logit), verdict=Verdict.DIFFERENT
                )


def _composite_result(context: PageContext, result: VerifiedCandidate) -> VerifiedCandidate:
    composite = composite_candidate(result.candidate, context.pyramid, context.page.chroma)
    return result._replace(candidate=composite.candidate)


def _relate_members(
    anchor: VerifiedCandidate, members: list[VerifiedCandidate], compare: Callable[[int], Comparison | None]
) -> list[_Relative]:
    comparison, relatives = compare(anchor.row_id), []
    assert comparison is not None
    for member in members:
        if member.row_id == anchor.row_id:
            continue
        entry, relation = member.candidate.entry, relate_entries(anchor.candidate, member.candidate)
        is_copy = is_copy_relation(relation)
        if relation and not is_copy and entry.fidelity > anchor.candidate.entry.fidelity:
            # Only the better image predicts the worse.
            is_copy = is_copy_relation(relate_entries(member.candidate, anchor.candidate))
        evidence = None
        if relation and not is_copy and relation.shared_fraction >= MIN_SHARED_FRACTION:
            evidence = weigh_sibling(comparison, entry, relation)
        elif member.is_match and not is_copy:
            is_copy = _is_direct_copy(anchor.candidate.entry, entry)
        relatives.append(_Relative(member, is_copy, _measure_mismatch(relation), evidence))
    return relatives


def _is_direct_copy(first: EntryFeatures, second: EntryFeatures) -> bool:
    """Align two entries with each other, because the errors of their alignments with a query add up."""
    worse, better = sorted((first, second), key=lambda entry: entry.fidelity)
    result = EntryAligner(worse, 1).verify_entry(better)
    return result.is_match and is_copy_relation(compare_entries(worse, result.candidate))


def _is_contradicted(siblings: list[_Relative]) -> bool:
    """Average the estimates of the nearest siblings, whose differences locate what identifies a member."""
    nearest = sorted(siblings, key=lambda sibling: sibling.distance)[:NEAREST_SIBLING_COUNT]
    return sum(sibling.evidence.contradiction_logit for sibling in nearest if sibling.evidence) > 0


def _matches_only_template(logit: float, comparison: Comparison, relatives: list[_Relative]) -> bool:
    """Return whether the query fits the anchor poorly, and entries with other content score about as well.

    The classifier cannot tell replaced content from covered content, but a covered copy has one original.
    """
    logits = [r.result.logit for r in relatives if not r.is_copy and r.distance > MIN_TEMPLATE_DISTANCE]
    return (
        comparison.mismatch > MIN_TEMPLATE_MISMATCH
        and len(logits) > 1
        and max(logits) > logit - MAX_TEMPLATE_LOGIT_GAP
    )


def _measure_mismatch(comparison: Comparison | None) -> float:
    return math.inf if comparison is None else comparison.mismatch


def _assign_verdict(
    result: VerifiedCandidate, verdict: Verdict, comparison: Comparison | None, is_ambiguous: bool
) -> VerifiedCandidate:
    differences = comparison.list_differences() if comparison and verdict is not Verdict.SAME else ()
    logit = {Verdict.VARIANT: VARIANT_LOGIT, Verdict.POSSIBLE: POSSIBLE_LOGIT}.get(verdict, result.logit)
    return result._replace(logit=logit, verdict=verdict, differences=differences, is_ambiguous=is_ambiguous)


def _reject_featureless(result: VerifiedCandidate, comparison: Comparison | None) -> VerifiedCandidate:
    if comparison and comparison.is_same:
        return result._replace(logit=POSSIBLE_LOGIT, verdict=Verdict.POSSIBLE)
    return result._replace(logit=min(result.logit, 8 * POSSIBLE_LOGIT), verdict=Verdict.DIFFERENT)


def _sort_results(results: Iterable[VerifiedCandidate]) -> list[VerifiedCandidate]:
    return sorted(results, key=lambda result: result.sort_key)
