"""Measure recall by group of classes, and the CPU time of an even mix of groups against a baseline."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from itertools import batched
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from qbli_faiss import Collection
from tools.arguments import create_parser
from tools.benchmarks.measurement import Targets, compute_percent, print_table_row
from tools.benchmarks.query_sets import QuerySet, add_query_options, group_queries
from tools.benchmarks.search_runs import (
    group_by_class,
    make_baseline_search_function,
    make_search_function,
    run_queries,
)

# The minimum percentages of queries whose original is first, and first as a match.
MIN_RECALL_PERCENTS = {"degraded": (99, 98), "edited": (98, 95), "real": (98, 95)}
MIN_CLASS_PERCENT, MAX_FALSE_MATCH_PERCENT, MAX_POSSIBLE_PERCENT = 95, 0.5, 5
TIMED_QUERIES_PER_GROUP = 300
ADD_BATCH_SIZE, SEARCH_BATCH_SIZE = 500, 10

PROGRAM = """
import json, sys, time
from qbli_faiss import Collection, Item

with Collection.create(sys.argv[1], methods=["keypoints"], exist_ok=True) as collection:
    for operation, values in map(json.loads, sys.stdin):
        start, hits = time.process_time(), []
        if operation == "add":
            collection.add_many([Item(*value) for value in values], workers=1)
        elif operation == "rebuild":
            collection.rebuild()
        else:
            hits = [collection.search(path)[0] for path in values]
        print(json.dumps([time.process_time() - start, [(hit.id, hit.match) for hit in hits]]), flush=True)
"""


@contextmanager
def start_checkout(checkout, directory):
    """Yield a function that runs an operation of `PROGRAM`, and returns its CPU seconds and first hits."""
    with subprocess.Popen(
        [sys.executable, "-P", "-c", PROGRAM, directory],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": str(checkout)},
    ) as process:

        def run_operation(operation, values):
            print(json.dumps([operation, values], default=str), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield run_operation


def time_checkouts(runners, images, queries_by_group):
    """Return for each of `runners` the mean CPU seconds of an add and of a query of each group.

    They alternate in small batches, because the speed of a shared machine drifts within seconds.
    """

    def measure_operation(operation, values, batch_size):
        seconds = [0] * len(runners)
        for batch in batched(values, batch_size, strict=False):
            for index, run_operation in enumerate(runners):
                seconds[index] += run_operation(operation, batch)[0] / len(values)
        return seconds

    items = list(images.items())
    measure_operation("add", items[:50], ADD_BATCH_SIZE)  # compiles the kernels
    seconds = {"add": measure_operation("add", items[50:], ADD_BATCH_SIZE)}
    measure_operation("rebuild", [None], 1)
    paths = {
        group: [query.path.absolute() for query in queries[:: len(queries) // TIMED_QUERIES_PER_GROUP or 1]]
        for group, queries in queries_by_group.items()
    }
    measure_operation("search", [path for group in paths for path in paths[group][::5]], SEARCH_BATCH_SIZE)
    seconds |= {group: measure_operation("search", paths[group], SEARCH_BATCH_SIZE) for group in paths}
    return [{name: values[index] for name, values in seconds.items()} for index in range(len(runners))]


def check_regressions(results, run_baseline, targets):
    """Compare the matched recall of each class with the baseline's."""
    for name, members in group_by_class(results).items():
        _, hits = run_baseline("search", [result.query.path.absolute() for result in members])
        baseline = [
            is_match and id in r.query.original_ids for r, (id, is_match) in zip(members, hits, strict=True)
        ]
        loss = compute_percent(baseline) - compute_percent(get_flags(members)[1])
        targets.check_maximum(f"{name}, points below the baseline's {sum(baseline)} matches", loss, 0.3)


def check_sift(results, images, query_count, targets):
    search_file = make_baseline_search_function("sift", images)
    for name, members in group_by_class(results).items():
        peer_results = run_queries(search_file, [result.query for result in members[:query_count]])
        peer_count = sum(result.top_ids[0] in result.query.original_ids for result in peer_results)
        label = (
            f"{name}, first of {len(peer_results)}; sift takes {fmean(r.cpu_ms for r in peer_results):.0f} ms"
        )
        targets.check_minimum(label, sum(get_flags(members[:query_count])[0]), peer_count)


def check_cost(baseline, current, targets):
    print_table_row("CPU ms", *current)
    for name, seconds in (("baseline", baseline), ("current", current)):
        print_table_row(name, *(1000 * value for value in seconds.values()))
    targets.check_maximum("add, relative to the baseline", current.pop("add") / baseline.pop("add"), 1)
    ratio = fmean(current.values()) / fmean(baseline.values())
    targets.check_maximum("mean query, relative to the baseline", ratio, 0.6)


def get_flags(results):
    """Return for each result whether the original is first, and whether it also matches."""
    first = [result.hits[0].id in result.query.original_ids for result in results]
    return first, [flag and result.hits[0].match for flag, result in zip(first, results, strict=True)]


def check_recall(group, results, targets):
    for name, members in (*group_by_class(results).items(), (group, results)):
        first, matched = get_flags(members)
        print_table_row(name, len(members), sum(first), sum(matched), fmean(r.cpu_ms for r in members))
        if name != group:
            targets.check_minimum(f"{name}, first", compute_percent(first), MIN_CLASS_PERCENT)
    for label, flags, minimum in zip(
        ("first", "matched"), get_flags(results), MIN_RECALL_PERCENTS[group], strict=True
    ):
        targets.check_minimum(f"{group}, {label}", compute_percent(flags), minimum)


def check_precision(results, targets):
    for label, verdicts, maximum in (
        ("false matches", {"same", "edited"}, MAX_FALSE_MATCH_PERCENT),
        ("possible", {"possible"}, MAX_POSSIBLE_PERCENT),
    ):
        flags = [any(hit.verdict in verdicts for hit in result.hits) for result in results]
        targets.check_maximum(f"{label}, {sum(flags)} of {len(flags)}", compute_percent(flags), maximum)
    for result in results:
        if result.hits[0].match:
            print(f"{result.query.path} matches {result.hits[0].id}")


def main():
    """Run the benchmark."""
    parser = create_parser(__doc__)
    parser.add_argument("baseline", type=Path, help="a checkout of the release to compare with")
    add_query_options(parser)
    parser.add_argument("--sift", type=int, default=0, help="queries per class to compare with the SIFT peer")
    args, targets = parser.parse_args(), Targets()
    query_set = QuerySet(args.queries, args.image_directories)
    groups = group_queries(query_set, args)
    with (
        TemporaryDirectory() as directory,
        start_checkout(args.baseline, Path(directory, "baseline")) as run_baseline,
    ):
        with start_checkout(Path(__file__).parents[2], Path(directory, "current")) as run_current:
            check_cost(
                *time_checkouts([run_baseline, run_current], query_set.indexed_images, groups), targets
            )
        collection = Collection.open(Path(directory, "current"))
        targets.check_maximum("KB per image", collection.info().disk_bytes / len(collection) / 1000, 24)
        print_table_row("Class", "Queries", "First", "Matched", "CPU ms")
        results = {group: run_queries(make_search_function(collection), groups[group]) for group in groups}
        check_precision(results.pop("absent"), targets)
        for group in results:
            check_recall(group, results[group], targets)
        check_regressions(results["degraded"] + results.get("real", []), run_baseline, targets)
    if args.sift:
        check_sift([*results[group] for group in results], query_set.indexed_images, args.sift, targets)
    targets.exit_process()


if __name__ == "__main__":
    main()
