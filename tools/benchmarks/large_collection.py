"""Compare the collections of `build_large_collection`, given in ascending order of size."""

import math
import os
import time
from contextlib import suppress
from itertools import batched, islice
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import numpy as np

from qbli_faiss import Collection, Item
from tools.arguments import create_parser
from tools.benchmarks.distractors import BUCKET_COUNT
from tools.benchmarks.local_server import run_cli
from tools.benchmarks.measurement import (
    Targets,
    measure_seconds,
    print_table_row,
    track_peak_anonymous_mb,
)
from tools.benchmarks.query_sets import QuerySet, add_query_options, group_queries
from tools.benchmarks.search_runs import group_by_class, make_search_function, run_queries

TIMED_QUERIES_PER_GROUP, TIMED_BATCH_SIZE, TIMED_ADD_COUNT = 150, 5, 2000
COLD_QUERIES_PER_GROUP = 25


def _sample_evenly(queries, count):
    return queries[:: len(queries) // count or 1][:count]


def _time_searches(variants, queries):
    """Return the mean CPU ms of each `(collection, options)`. They alternate, as a machine's speed drifts."""
    seconds = np.zeros(len(variants))
    for batch in batched(queries, TIMED_BATCH_SIZE, strict=False):
        for index, (collection, options) in enumerate(variants):
            start = time.process_time()
            for query in batch:
                collection.search(query.path, **options)
            seconds[index] += time.process_time() - start
    return 1000 * seconds / len(queries)


def _evict_from_page_cache(directory):
    """The files must not be mapped."""
    for path in directory.rglob("*.*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class LargeCollectionBenchmark:
    """Has one method `measure_PART` for each value of `--parts`."""

    def __init__(self, args):
        self.targets, self._args = Targets(), args
        self._query_set = QuerySet(args.queries, args.image_directories)
        self._groups = group_queries(self._query_set, args)
        self._collections = [Collection.open(path, readonly=True) for path in args.collection_paths]

    def measure_speed(self):
        """Check the mean CPU time of an even mix of groups, with a warm page cache."""
        cpu_ms = self._time_groups([(collection, {}) for collection in self._collections])
        for collection, group_ms in zip(self._collections, cpu_ms, strict=True):
            print_table_row(f"{len(collection):,}", *group_ms, fmean(group_ms))
        for collection, group_ms in zip(self._collections[1:], cpu_ms[1:], strict=True):
            ratio, maximum = fmean(group_ms) / fmean(cpu_ms[0]), 1.2 if len(collection) <= 100_000 else 1.5
            self.targets.check_maximum(f"mean CPU time at {len(collection):,}, ratio", ratio, maximum)

    def measure_recall(self):
        """Check the matches that each class loses, and the false matches that the distractors add."""
        queries = [*queries for queries in self._groups.values()]
        runs = [group_by_class(run_queries(make_search_function(c), queries)) for c in self._collections]
        print_table_row("Class", "Queries", *(f"{len(collection):,}" for collection in self._collections))
        absent_runs, losses = [run.pop("absent") for run in runs], {}
        for name, results in runs[0].items():
            counts = [
                sum(r.hits[0].match and r.hits[0].id in r.query.original_ids for r in run[name])
                for run in runs
            ]
            print_table_row(name, len(results), *counts)
            losses[name] = 100 * (counts[0] - counts[-1]) / len(results)
        worst_class = max(losses, key=losses.get)
        self.targets.check_maximum(f"points lost by {worst_class}", losses[worst_class], 2)
        self.targets.check_maximum("mean points lost", fmean(losses.values()), 1)
        matches = [{r.query.path: r.hits[0].id for r in run if r.hits[0].match} for run in absent_runs]
        print_table_row("absent", len(absent_runs[0]), *map(len, matches))
        for path in (new_paths := sorted(matches[-1].keys() - matches[0].keys())):
            print(f"{path} matches {matches[-1][path]}")
        percent = 100 * len(new_paths) / len(absent_runs[0])
        self.targets.check_maximum("% of absent queries that match only in the largest", percent, 0.5)

    def measure_filters(self):
        """Check a filter that passes the real images, and time two that pass only distractors."""
        collection, query = self._collections[-1], self._groups["degraded"][0]
        filters = {"none": None, "real": {"real": True}}
        filters |= {f"{p}%": {"bucket": {"$lt": p * BUCKET_COUNT // 100}} for p in (1, 50)}
        collection.search(query.path)
        first_ms = [1000 * measure_seconds(collection.search, query.path, where=w) for w in filters.values()]
        cpu_ms = self._time_groups([(collection, {"where": where}) for where in filters.values()], 50)
        for name, group_ms, first in zip(filters, cpu_ms, first_ms, strict=True):
            print_table_row(name, *group_ms, fmean(group_ms), f"first use {first:.0f}")
        self.targets.check_maximum("filter for real images / none", fmean(cpu_ms[1]) / fmean(cpu_ms[0]), 1)

    def measure_cold(self):
        """Check the latency of a first query, with the collection evicted from the page cache for each."""
        path, latencies = self._args.collection_paths[-1], []
        queries = [*_sample_evenly(queries, COLD_QUERIES_PER_GROUP) for queries in self._groups.values()]
        for query in queries[::10]:
            self._collections[-1].search(query.path)  # loads the kernels
        self._collections.pop().close()
        for query in queries:
            _evict_from_page_cache(path)
            with Collection.open(path, readonly=True) as collection:
                latencies.append(measure_seconds(collection.search, query.path))
        print(f"median of {len(queries)} cold queries: {np.median(latencies):.2f} s")
        self.targets.check_maximum("p99 of cold queries, s", np.quantile(latencies, 0.99), 1)
        _evict_from_page_cache(path)
        with Collection.open(path, readonly=True) as collection:
            order = np.random.default_rng(0).permutation(len(queries))
            latencies = [measure_seconds(collection.search, queries[index].path) for index in order]
        print(f"median of the same in sequence: {np.median(latencies):.2f} s")
        self.targets.check_maximum("p99 of a sequence that starts cold, s", np.quantile(latencies, 0.99), 1)
        for cache_state in ("cold", "warm"):
            if cache_state == "cold":
                _evict_from_page_cache(path)
            seconds = measure_seconds(run_cli, "search", path, queries[0].path)
            print(f"qbli search, {cache_state}: {seconds:.2f} s")
        self._collections.append(Collection.open(path, readonly=True))

    def measure_duplicates(self):
        """Check the time per entry against that of adding real images, and the memory."""
        items = [Item(*pair) for pair in islice(self._query_set.indexed_images.items(), TIMED_ADD_COUNT)]
        with TemporaryDirectory() as directory, Collection.create(directory) as empty_collection:
            empty_collection.add_many(items[:50])  # loads the kernels
            add_ms = 1000 * measure_seconds(empty_collection.add_many, items[50:]) / len(items[50:])
        for collection in self._collections:
            with track_peak_anonymous_mb() as memory:
                entry_count, group_count, seconds = self._run_duplicates(collection)
            label = f"{entry_count:,} of {len(collection):,}, {group_count} groups"
            print(f"{label}: {1000 * seconds / entry_count:.2f} ms per entry, against {add_ms:.2f} to add")
            self.targets.check_maximum(f"{label}: time / add", 1000 * seconds / entry_count / add_ms, 1)
            self.targets.check_maximum(f"{label}: anonymous MB", memory.value, 2000)

    def _run_duplicates(self, collection):
        entry_count, group_count, start = 0, 0, time.perf_counter()

        def record_progress(completed_count, _total_count):
            nonlocal entry_count
            entry_count = completed_count
            if time.perf_counter() - start > self._args.duplicates_timeout:
                raise TimeoutError

        with suppress(TimeoutError):
            for _ in collection.duplicates(progress=record_progress):
                group_count += 1
        return entry_count, group_count, time.perf_counter() - start

    def _time_groups(self, variants, query_count=TIMED_QUERIES_PER_GROUP):
        """Return the mean CPU ms with shape (variant, group), from the second of two passes."""
        print_table_row("CPU ms", *self._groups, "mean")
        samples = [_sample_evenly(queries, query_count) for queries in self._groups.values()]
        passes = [[_time_searches(variants, queries) for _ in range(2)] for queries in samples]
        return np.transpose([second_pass for _, second_pass in passes])


def main():
    """Run the benchmark."""
    parser = create_parser(__doc__)
    parser.add_argument("collection_paths", type=Path, nargs="+")
    add_query_options(parser)
    parser.add_argument(
        "--parts", default="speed,recall,filters,cold,duplicates", help="default: %(default)s"
    )
    parser.add_argument(
        "--duplicates-timeout", type=float, default=math.inf, help="seconds after which a scan is stopped"
    )
    args = parser.parse_args()
    benchmark = LargeCollectionBenchmark(args)
    for part in args.parts.split(","):
        getattr(benchmark, f"measure_{part}")()
    benchmark.targets.exit_process()


if __name__ == "__main__":
    main()
