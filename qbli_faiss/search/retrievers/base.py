"""The extension point for retrieval."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from qbli_faiss.geometry.homography import Homography
from qbli_faiss.search.context import PageContext
from qbli_faiss.verification.candidate import Candidate


class Retriever(Protocol):
    """Looks up candidates in an index. Implementations are frozen dataclasses that hold their budgets."""

    @property
    def required_columns(self) -> frozenset[str]:
        """The cascade skips this retriever in a collection that lacks one of these columns."""

    def retrieve_candidates(
        self, context: PageContext, proposals: Sequence[Homography]
    ) -> Iterator[Candidate | None]:
        """Yield candidates lazily, best first. None counts as a failed verification."""
