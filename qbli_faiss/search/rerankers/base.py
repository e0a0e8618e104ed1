"""The extension point for re-ranking."""

from collections.abc import Sequence
from typing import Protocol

from qbli_faiss.search.context import PageContext
from qbli_faiss.verification.candidate import VerifiedCandidate


class Reranker(Protocol):
    """Revises the verified candidates of one picture."""

    @property
    def required_columns(self) -> frozenset[str]:
        """The cascade skips this re-ranker in a collection that lacks one of these columns."""

    def rerank_matches(
        self, context: PageContext, matches: Sequence[VerifiedCandidate]
    ) -> list[VerifiedCandidate]:
        """Return the revised candidates, best first. `matches` is sorted, and its first item is a match."""
