"""Retrieval by DCT layout."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from qbli_faiss.geometry.homography import Homography
from qbli_faiss.models.settings import LAYOUTS
from qbli_faiss.search.context import PageContext
from qbli_faiss.search.layout_matching import compute_probes, orient_candidate
from qbli_faiss.verification.candidate import Candidate


@dataclass(frozen=True)
class LayoutRetriever:
    """Retrieves the nearest layouts of every proposal."""

    depth: int = 12
    """Entries per proposal."""

    required_columns = frozenset({LAYOUTS})

    def retrieve_candidates(
        self, context: PageContext, proposals: Sequence[Homography]
    ) -> Iterator[Candidate]:
        """Yield the most distinctive neighbors first, skipping proposals that were matched meanwhile."""
        probes = compute_probes(context.pyramid, proposals)
        for _, index, row_id in context.search_layouts(proposals, probes, self.depth):
            if not context.is_matched(proposals[index]):
                yield orient_candidate(context.get_entry(row_id), proposals[index], probes[index])


@dataclass(frozen=True)
class NearDuplicateRetriever:
    """Retrieves the entries that resemble a matched region almost as much as its match does."""

    depth: int = 12
    min_relative_similarity: float = 0.85
    """Of the match's own layout similarity. Near-identical entries score above this."""

    def retrieve_near_duplicates(self, context: PageContext, match: Candidate) -> Iterator[Candidate]:
        """Yield other entries for the region of `match`, and for its inner boxes."""
        proposals = [match.locate_box(index) for index in range(match.box_index, len(match.entry.boxes))]
        probes = compute_probes(context.pyramid, proposals)
        own = [
            orient_candidate(match.entry, *pair).similarity for pair in zip(proposals, probes, strict=True)
        ]
        min_similarity = self.min_relative_similarity * max(min(own), 0.8 * max(own))
        for similarity, index, row_id in context.search_layouts(
            proposals, probes, max(self.depth, context.k)
        ):
            if similarity >= min_similarity and row_id != match.entry.row_id:
                yield orient_candidate(context.get_entry(row_id), proposals[index], probes[index])
