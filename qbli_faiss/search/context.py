"""The state that the stages of one page's search share."""

import copy
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from qbli_faiss.deadline import is_deadline_expired
from qbli_faiss.features.global_descriptors.wavelet_signature import (
    SIGNATURE_IMAGE_SIZE,
    compute_query_signature,
)
from qbli_faiss.geometry.array_types import FloatArray
from qbli_faiss.geometry.homography import Homography
from qbli_faiss.geometry.pyramid import build_pyramid, warp_region
from qbli_faiss.geometry.quadrilateral import Quadrilateral, is_overlapping, project_corners
from qbli_faiss.models.settings import LAYOUTS, SIGNATURES, THUMBNAILS
from qbli_faiss.schema import load_settings
from qbli_faiss.search.keypoint_lookup import KeypointLookup
from qbli_faiss.search.layout_matching import LayoutNeighbor, compute_probes, search_layouts
from qbli_faiss.search.preprocessing import QueryPage
from qbli_faiss.search.proposals.generator import ProposalGenerator
from qbli_faiss.storage.protocols import SnapshotReader
from qbli_faiss.verification.candidate import EntryFeatures, VerifiedCandidate


class PageContext:
    """One query page and one snapshot, with cached lookups and the regions matched so far."""

    def __init__(
        self, snapshot: SnapshotReader, page: QueryPage, *, k: int = 10, exact: bool = False
    ) -> None:
        """`k` is the number of hits per picture, and `exact` disables approximate indexes."""
        self.snapshot, self.page, self.k, self.exact = snapshot, page, k, exact
        self.page_area: float = page.grayscale_image.size
        """In pixels of `page`. It is larger than `page` if that is a part of a crowded page."""
        self.settings = load_settings(snapshot)
        self.pyramid = build_pyramid(page.grayscale_image)
        self.proposals = ProposalGenerator(page.grayscale_image, self.pyramid)
        self.results: list[VerifiedCandidate] = []
        self.matched_regions: list[Quadrilateral] = []
        self.is_truncated = False
        """Whether work on this page was skipped."""
        self._entries: dict[int, EntryFeatures] = {}
        self._signatures: dict[bytes, tuple[FloatArray, int]] = {}
        self._nearest_rows: dict[bytes, list[int]] = {}

    def fork_unrestricted(self) -> PageContext:
        """Return a context of the same page without results, that also retrieves filtered-out entries."""
        context = copy.copy(self)
        context.snapshot, context.results, context.matched_regions = (
            self.snapshot.remove_restrictions(),
            [],
            [],
        )
        context._nearest_rows = self._nearest_rows if context.snapshot is self.snapshot else {}
        return context

    @cached_property
    def keypoint_lookup(self) -> KeypointLookup:
        """The page's keypoints."""
        return KeypointLookup(self.snapshot, self.page.grayscale_image)

    def check_timeout(self) -> bool:
        """Return whether the deadline has expired, and set `is_truncated` if so: the caller skips work."""
        self.is_truncated |= (is_expired := is_deadline_expired())
        return is_expired

    def has_columns(self, names: frozenset[str]) -> bool:
        """Return whether the collection stores all the named columns."""
        return names <= {SIGNATURES, THUMBNAILS, LAYOUTS, *self.settings.methods}

    def get_entry(self, row_id: int) -> EntryFeatures:
        """Return the cached features of a row."""
        if row_id not in self._entries:
            self._entries[row_id] = EntryFeatures(self.snapshot, row_id)
        return self._entries[row_id]

    def is_matched(self, proposal: Homography) -> bool:
        """Return whether `proposal` overlaps a region that has a certain match."""
        return any(is_overlapping(project_corners(proposal), region) for region in self.matched_regions)

    def get_signature(self, proposal: Homography) -> tuple[FloatArray, int]:
        """Return a region's wavelet signature, and the index of its black percentage."""
        if (key := proposal.tobytes()) not in self._signatures:
            image = warp_region(self.pyramid, proposal, SIGNATURE_IMAGE_SIZE)[0].astype(np.uint8)
            vector, percent = compute_query_signature(image, self.settings)
            self._signatures[key] = vector, self.settings.get_percent_index(percent)
        return self._signatures[key]

    def search_signature(self, proposal: Homography, k: int) -> list[tuple[float, int]]:
        """Return the distances and rows of the `k` signatures nearest to a region's."""
        vector, index = self.get_signature(proposal)
        return self.snapshot.search_vectors(SIGNATURES, index, vector, k, exact=self.exact)

    def search_layouts(
        self, proposals: Sequence[Homography], probes: FloatArray, k: int
    ) -> list[LayoutNeighbor]:
        """Search the layout index, and remember each proposal's rows for `get_nearest_rows`."""
        neighbors = search_layouts(self.snapshot, probes, k, exact=self.exact)
        rows: list[list[int]] = [[] for _ in proposals]
        for _, index, row_id in neighbors:
            rows[index].append(row_id)
        self._nearest_rows.update(zip((proposal.tobytes() for proposal in proposals), rows, strict=True))
        return neighbors

    def get_nearest_rows(self, proposal: Homography, k: int) -> list[int]:
        """Return the `k` rows nearest to a region by layout, reusing an earlier search if it was as deep."""
        if len(self._nearest_rows.get(proposal.tobytes(), ())) < min(k, self.snapshot.entry_count):
            self.search_layouts([proposal], compute_probes(self.pyramid, [proposal]), k)
        return self._nearest_rows[proposal.tobytes()][:k]
