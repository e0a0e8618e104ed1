"""Geometric verification of other entries against one entry's thumbnail."""

from qbli_faiss.geometry.homography import compose_homographies
from qbli_faiss.search.layout_matching import compute_probes, orient_candidate
from qbli_faiss.search.proposals.generator import CROPS, INSETS
from qbli_faiss.verification.candidate import Candidate, EntryFeatures, VerifiedCandidate
from qbli_faiss.verification.verifier import Verifier

MAX_ALIGNED_PROPOSALS = 3
EARLY_EXIT_CORRELATION = 0.9


class EntryAligner:
    """Uses the thumbnail of an entry as a query."""

    def __init__(self, entry: EntryFeatures, entry_count: int) -> None:
        """`entry` must have an image. `entry_count` sets the prior of the match classifier."""
        # Margins are both added and cut, so that either entry of a pair finds the other.
        self._proposals = entry.boxes + [
            compose_homographies(entry.boxes[0], change) for change in (*CROPS[:2], *INSETS[:2])
        ]
        self.entry, self.probes = entry, compute_probes(entry.pyramid, self._proposals)
        self._verifier = Verifier(entry.pyramid, entry_count)

    def verify_proposal(
        self, other: EntryFeatures, proposal_index: int, min_correlation: float
    ) -> VerifiedCandidate:
        """Align `other`, starting from one proposal, and score it if it reaches `min_correlation`."""
        result = self._verifier.align_candidate(self._orient_entry(other, proposal_index))
        return self._score_result(result) if result.edge_correlation >= min_correlation else result

    def verify_entry(self, other: EntryFeatures) -> VerifiedCandidate:
        """Align `other` from its most similar proposals, and score the best alignment."""
        candidates = [self._orient_entry(other, index) for index in range(len(self._proposals))]
        results = []
        for candidate in sorted(candidates, key=lambda c: -c.similarity)[:MAX_ALIGNED_PROPOSALS]:
            results.append(self._verifier.align_candidate(candidate))
            if results[-1].edge_correlation >= EARLY_EXIT_CORRELATION:
                break
        return self._score_result(max(results, key=lambda result: result.edge_correlation))

    def _orient_entry(self, other: EntryFeatures, proposal_index: int) -> Candidate:
        return orient_candidate(other, self._proposals[proposal_index], self.probes[proposal_index])

    def _score_result(self, result: VerifiedCandidate) -> VerifiedCandidate:
        if result.edge_correlation < self._verifier.config.min_coarse_correlation:
            return result
        return self._verifier.score_candidate(result.candidate, result.edge_correlation)
