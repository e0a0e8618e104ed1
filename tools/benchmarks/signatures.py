"""Time `search_signature` against a FAISS Flat scan of the same vectors.

`--copy-to` first creates a collection of signatures only, with step 10, and measures that one. Beyond the
source collection's size, each vector is a blend of two source vectors, the second weighted up to 0.25.
"""

from collections import defaultdict
from pathlib import Path

import faiss
import numpy as np

from qbli_faiss import Collection, query_signature
from qbli_faiss.models.settings import SIGNATURES
from tools.arguments import create_parser
from tools.benchmarks.measurement import Targets, measure_seconds, pin_to_cores
from tools.benchmarks.query_sets import list_image_paths

BATCH_SIZE = 250_000
QUERY_COUNT = 300
HIT_COUNT = 10
FAISS_METRICS = {"l1": faiss.METRIC_L1, "l2": faiss.METRIC_L2}


def _read_signatures(collection, percent):
    def read_vectors(snapshot):
        column, index = snapshot.cache.columns[SIGNATURES], collection.settings.get_percent_index(percent)
        return np.concatenate(
            [
                segment.get_column_data(column).read_vectors(index)[row_mask.mask]
                for segment, row_mask in snapshot.masked_segments
            ]
        )

    return collection._store.read(read_vectors)


def _copy_signatures(collection, output_directory, entry_count, metric):
    copy = Collection.create(
        output_directory, step=10, metric=metric, drop_methods=["keypoints"], exist_ok=True
    )
    rng = np.random.default_rng(1)
    if len(copy) < entry_count:
        sources = np.stack([_read_signatures(collection, percent) for percent in copy.settings.percents], 1)
        for start in range(len(copy), entry_count, BATCH_SIZE):
            rows = np.arange(start, min(start + BATCH_SIZE, entry_count))
            weights = (rng.uniform(0, 0.25, len(rows)) * (rows >= len(sources))).astype(np.float32)[
                :, None, None
            ]
            second_rows = rng.integers(len(sources), size=len(rows))
            vectors = (1 - weights) * sources[rows % len(sources)] + weights * sources[second_rows]
            copy.add_signatures((f"{row:08}" for row in rows), vectors)
    copy.rebuild(metric=metric)
    return copy


def _check_search(collection, query_paths, targets):
    settings, vectors_by_percent = collection.settings, defaultdict(list)
    for path in query_paths[:: max(1, len(query_paths) // QUERY_COUNT)]:
        vector, percent = query_signature(path, step=settings.step)
        vectors_by_percent[percent].append(vector)
    flat_seconds, recalls = [], []
    for percent, vectors in vectors_by_percent.items():
        flat_index = faiss.IndexFlat(len(vectors[0]), FAISS_METRICS[settings.metric])
        flat_index.add(_read_signatures(collection, percent))
        collection.search_signature(vectors[0][::-1], percent)  # Maps the index file.
        results = [collection.search_signature(vector, percent, HIT_COUNT) for vector in vectors]
        for vector, hits in zip(vectors, results, strict=True):
            flat_seconds.append(
                min(measure_seconds(flat_index.search, vector[None], HIT_COUNT) for _ in range(2))
            )
            # Recall compares distances, because ties may come in any order.
            max_distance = flat_index.search(vector[None], HIT_COUNT)[0][0, -1] * (1 + 1e-5)
            recalls.append(np.mean(np.array([hit.distance for hit in hits]) <= max_distance))
    queries = [(vector, percent) for percent, vectors in vectors_by_percent.items() for vector in vectors]
    queries = [queries[index] for index in np.random.default_rng(0).permutation(len(queries))]
    # The Flat index is in memory, so take the best of five runs, which has a warm page cache.
    mean_seconds = min(
        np.mean([measure_seconds(collection.search_signature, *query, HIT_COUNT) for query in queries])
        for _ in range(5)
    )
    label = f"{len(collection):,}, {settings.metric}"
    print(f"{label}: {1000 * mean_seconds:.3f} ms, Flat {1000 * np.mean(flat_seconds):.2f} ms")
    targets.check_minimum(f"{label}: speedup over Flat", np.mean(flat_seconds) / mean_seconds, 15)
    targets.check_minimum(f"{label}: recall@{HIT_COUNT}", np.mean(recalls), 0.99)


def main():
    """Run the benchmark."""
    parser = create_parser(__doc__)
    parser.add_argument("collection_path", type=Path)
    parser.add_argument("query_directory", type=Path)
    parser.add_argument("--copy-to", metavar="DIR", type=Path)
    parser.add_argument("--count", type=int, help="entry count of the copy")
    parser.add_argument("--metric", choices=FAISS_METRICS, default="l1", help="metric of the copy")
    args, targets = parser.parse_args(), Targets()
    collection = Collection.open(args.collection_path, readonly=True)
    if args.copy_to:
        collection = _copy_signatures(collection, args.copy_to, args.count or len(collection), args.metric)
    faiss.omp_set_num_threads(1)
    with pin_to_cores(1):
        _check_search(collection, list_image_paths(args.query_directory), targets)
    targets.exit_process()


if __name__ == "__main__":
    main()
