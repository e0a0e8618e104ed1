"""The entry point of duplicate detection."""

import logging
from collections.abc import Iterator, Sequence, Set
from itertools import batched

from qbli_faiss.concurrency import ProgressCallback, map_ordered
from qbli_faiss.ingest.originals import OriginalLoader, load_original
from qbli_faiss.models.duplicates import DuplicateEntry
from qbli_faiss.models.results import Verdict
from qbli_faiss.search.deduplication.candidates import COPY_THRESHOLDS, RELATIVE_THRESHOLDS, link_neighbors
from qbli_faiss.search.deduplication.clusters import ClusterBuilder, find_identical_entries
from qbli_faiss.search.deduplication.grouping import ClusterResult, group_cluster
from qbli_faiss.search.deduplication.loading import FeatureLoader
from qbli_faiss.search.deduplication.original_pages import OriginalPages
from qbli_faiss.sources.files import SourceReader
from qbli_faiss.storage.filtering.expressions import Filter
from qbli_faiss.storage.protocols import Storage, iter_entries

BATCH_SIZE = 32  # entries searched at once, in one snapshot
BATCHES_PER_WORKER = 8  # between two outputs

_logger = logging.getLogger(__name__)


def find_duplicate_groups(
    store: Storage,
    row_filter: Filter | None,
    include: Set[Verdict],
    *,
    load: OriginalLoader | None,
    workers: int,
    progress: ProgressCallback | None,
) -> Iterator[list[DuplicateEntry]]:
    """Yield the groups of `Collection.duplicates`, as soon as the cluster of each is complete."""
    total_count, identical_ids = find_identical_entries(store, row_filter)
    clusters, omitted_pair_count = ClusterBuilder(identical_ids), 0
    thresholds = RELATIVE_THRESHOLDS if include & {Verdict.EDITED, Verdict.VARIANT} else COPY_THRESHOLDS

    def link_batch(ids: Sequence[str]) -> int:
        store.read(
            lambda snapshot: link_neighbors(snapshot.apply_filter(row_filter), ids, clusters, thresholds)
        )
        clusters.finish_ids(ids)
        return len(ids)

    def judge_cluster(ids: Sequence[str]) -> ClusterResult:
        entries = filter(None, store.read(lambda snapshot: snapshot.find_entries(ids)))
        return group_cluster(entries, FeatureLoader(store, originals), include)

    all_ids = (entry.id for entry in iter_entries(store, None, row_filter))
    roots = store.read(lambda snapshot: snapshot.roots)
    with SourceReader() as reader:
        originals = OriginalPages(lambda entry: load_original(entry, roots, load, reader))
        for seed_ids in batched(all_ids, BATCHES_PER_WORKER * BATCH_SIZE * workers, strict=False):
            clusters.enqueue_ids(seed_ids)
            while ids := clusters.take_queued_ids():
                completed_count = clusters.seen_count - len(ids)
                for count in map_ordered(link_batch, batched(ids, BATCH_SIZE, strict=False), workers):
                    completed_count += count
                    if progress:
                        progress(completed_count, max(completed_count, total_count))
            for result in map_ordered(judge_cluster, clusters.close_clusters(), workers):
                clusters.mark_grouped(member.id for group in result.groups for member in group)
                omitted_pair_count += result.omitted_pair_count
                yield from result.groups
    if omitted_pair_count:
        _logger.warning(
            "Possible duplicate pairs omitted: %d. Their comparison is inconclusive, or needs an "
            'unavailable original. List them with `--include possible`, or include=["possible"] in Python.',
            omitted_pair_count,
        )
