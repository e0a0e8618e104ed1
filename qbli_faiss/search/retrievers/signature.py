"""Retrieval by wavelet signature, in the index of the proposal's black percentage."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from qbli_faiss.geometry.homography import Homography
from qbli_faiss.geometry.pyramid import Pyramid
from qbli_faiss.models.settings import LAYOUTS, SIGNATURES
from qbli_faiss.search.context import PageContext
from qbli_faiss.search.layout_matching import compute_probes, orient_candidate
from qbli_faiss.verification.alignment import compute_unaligned_correlation
from qbli_faiss.verification.candidate import Candidate


@dataclass(frozen=True)
class SignatureRetriever:
    """Retrieves the nearest signatures, optionally merged with a deep list of layouts."""

    depth: int = 6
    """Entries from the signature index."""
    layout_depth: int = 0
    """Entries from the layout index. A saturated copy ranks its original low in both indexes."""
    max_candidates: int | None = None
    """If set, the entries are re-ranked by unaligned edge correlation, and only this many are kept."""

    required_columns = frozenset({SIGNATURES, LAYOUTS})

    def retrieve_candidates(
        self, context: PageContext, proposals: Sequence[Homography]
    ) -> Iterator[Candidate]:
        """Yield the neighbors of each proposal until it is matched."""
        for proposal, probe in zip(proposals, compute_probes(context.pyramid, proposals), strict=True):
            row_ids = context.get_nearest_rows(proposal, self.layout_depth) if self.layout_depth else []
            row_ids += [row_id for _, row_id in context.search_signature(proposal, self.depth)]
            entries = map(context.get_entry, dict.fromkeys(row_ids))
            candidates = [orient_candidate(entry, proposal, probe) for entry in entries if entry.boxes]
            if self.max_candidates:
                candidates.sort(key=partial(_correlate_unaligned, context.pyramid), reverse=True)
            for candidate in candidates[: self.max_candidates]:
                if not context.is_matched(proposal):
                    yield candidate


def _correlate_unaligned(query: Pyramid, candidate: Candidate) -> float:
    entry, box_index, homography, is_negative, *_ = candidate
    return compute_unaligned_correlation(
        query, homography, entry.pyramid, entry.boxes[box_index], is_negative
    )
