"""Candidate generation: a batched self-join of the layout index, verified by alignment."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from qbli_faiss.models.settings import LAYOUTS
from qbli_faiss.opencv_threads import single_threaded_opencv
from qbli_faiss.search.deduplication.clusters import ClusterBuilder
from qbli_faiss.search.entry_alignment import EntryAligner
from qbli_faiss.search.layout_matching import ORIENTATION_PENALTY
from qbli_faiss.storage.protocols import SnapshotReader
from qbli_faiss.verification.candidate import EntryFeatures

INITIAL_DEPTH = 6  # per proposal; increased while most neighbors align
# 99% of planted copies exceed both this and a correlation of 0.88; 99% of warped images reach neither.
CERTAIN_LOGIT = 11


@dataclass(frozen=True)
class LinkThresholds:
    """The layout similarity to align a pair, the edge correlation to score it, and the failure limit."""

    min_similarity: float
    min_correlation: float
    min_link_correlation: float
    """Of a match below `CERTAIN_LOGIT`. Related images match too, and are slow to judge."""
    max_failures: int


# The lowest values among 422 planted copies of the tuning images are 0.83 and 0.79.
COPY_THRESHOLDS = LinkThresholds(0.6, 0.7, 0.88, 3)
RELATIVE_THRESHOLDS = LinkThresholds(0.5, 0.42, -1, 6)


@single_threaded_opencv
def link_neighbors(
    snapshot: SnapshotReader, ids: Sequence[str], clusters: ClusterBuilder, thresholds: LinkThresholds
) -> None:
    """Link each entry of `ids` to its layout neighbors that align with it."""
    row_ids = {id: row_id for id in ids if (row_id := snapshot.get_row_id(id)) is not None}
    entries = {id: EntryFeatures(snapshot, row_id) for id, row_id in row_ids.items()}
    aligners = {id: EntryAligner(entry, snapshot.entry_count) for id, entry in entries.items() if entry.boxes}
    for (id, aligner), neighbors in zip(
        aligners.items(), _search_neighbors(snapshot, list(aligners.values()), INITIAL_DEPTH), strict=True
    ):
        depth, link_count = INITIAL_DEPTH, 0
        while True:
            failure_count = 0
            for row_id, (similarity, proposal_index) in neighbors.items():
                if similarity < thresholds.min_similarity or failure_count == thresholds.max_failures:
                    break
                if not clusters.needs_verification(id, other_id := snapshot.get_entries([row_id])[0].id):
                    continue
                other = EntryFeatures(snapshot, row_id)
                result = aligner.verify_proposal(other, proposal_index, thresholds.min_correlation)
                is_close = result.edge_correlation >= thresholds.min_link_correlation
                if result.is_match and (is_close or result.logit >= CERTAIN_LOGIT):
                    clusters.link_ids(id, other_id)
                    link_count += 1
                else:
                    failure_count += 1
                    if result.logit > -np.inf:  # An alignment that failed may succeed from the other side.
                        clusters.reject_pair(id, other_id)
            if link_count < depth / 2:
                break
            depth *= 4
            neighbors = next(_search_neighbors(snapshot, [aligner], depth))


def _search_neighbors(
    snapshot: SnapshotReader, aligners: Sequence[EntryAligner], depth: int
) -> Iterator[dict[int, tuple[float, int]]]:
    """Yield for each aligner the other rows by descending similarity, with that and its proposal index."""
    if not aligners:
        return
    probes, k = np.concatenate([aligner.probes for aligner in aligners]), min(depth, snapshot.entry_count)
    results = snapshot.search_quantized_vectors(LAYOUTS, probes, k, ORIENTATION_PENALTY)
    ends = np.cumsum([len(aligner.probes) for aligner in aligners])[:-1]
    for aligner, similarities, rows in zip(
        aligners, *(np.split(array, ends) for array in results), strict=True
    ):
        neighbors: dict[int, tuple[float, int]] = {}
        order = np.argsort(-similarities, axis=None, kind="stable")
        for index, similarity, row_id in zip(
            order.tolist(), similarities.flat[order].tolist(), rows.flat[order].tolist(), strict=True
        ):
            if row_id not in (-1, aligner.entry.row_id):
                neighbors.setdefault(row_id, (similarity, index // k))
        yield neighbors
