"""Compare default settings with the hash, SIFT and learned baselines, on any directory of pictures.

It generates the queries, indexes the pictures with each system, and prints Markdown tables. The work is kept
in OUTPUT_DIRECTORY, with the plot accuracy.svg; delete a system's .json file there to run it again.

A baseline claims its first hit above the threshold that gives it the best F1 on these very queries.
"""

import json
import subprocess
import sys
import time
from collections import defaultdict
from functools import cache, partial
from pathlib import Path
from statistics import fmean

import numpy as np
from PIL import Image

from qbli_faiss.evaluation.family_queries import MEMBER_COUNT, generate_family, simulate_family_queries
from qbli_faiss.evaluation.metrics import compute_average_precision, compute_wilson_interval
from tools.arguments import create_parser
from tools.benchmarks.baselines import HIT_COUNT, INDEX_FACTORIES
from tools.benchmarks.measurement import print_table_row
from tools.benchmarks.query_sets import (
    DEGRADED_KINDS,
    EDITED_KINDS,
    Query,
    QuerySet,
    group_queries,
    map_in_processes,
)
from tools.benchmarks.search_runs import make_baseline_search_function, make_search_function
lazy from tools.figures.accuracy_plot import draw_accuracy_plot

OWN_SYSTEM, PLOTTED_ROW = "qbli", "The same without siblings"
POSITIVE_GROUPS, NEGATIVE_GROUPS = ("degraded", "edited", "real", "sibling"), ("absent sibling", "absent")


def _generate_queries(args, directory):
    if not directory.exists():
        options = ["--per-case", args.per_class, "--absent", args.absent, "--seed", args.seed]
        options += ["--cases", ",".join([*DEGRADED_KINDS, *EDITED_KINDS, "absent"])]
        command = [
            sys.executable,
            "-m",
            "tools.benchmarks.generate_queries",
            args.pictures,
            directory,
            *options,
        ]
        subprocess.run(list(map(str, command)), check=True)


def _write_family(index, photo_paths, directory, seed):
    """Return the members' paths by id, and the queries."""
    family = generate_family(Image.open(photo_paths[index]), index, seed)
    paths, queries = {f"family/{index}/{n}": directory / f"{index}-{n}.png" for n in range(MEMBER_COUNT)}, []
    for path, image in zip(paths.values(), family.members, strict=False):
        image.save(path, compress_level=1)
    for degradation, member_index, image in simulate_family_queries(family, index, seed):
        path = directory / f"{index}-{member_index}-{degradation}.png"
        image.save(path, compress_level=1, dpi=image.info.get("dpi"))
        original_ids = (f"family/{index}/{member_index}",) if member_index < MEMBER_COUNT else ()
        queries.append(Query(path, f"sibling, {degradation}", original_ids, [], []))
    return paths, queries


def _load_queries(args):
    """Return the query set, whose indexed images include the families, and the queries by group."""
    _generate_queries(args, queries_directory := args.output_directory / "generated")
    args.image_directories = [args.pictures, *args.distractors]
    query_set = QuerySet(queries_directory, args.image_directories, "collection")
    groups = defaultdict(list, group_queries(query_set, args))
    # The families are based on pictures that are neither indexed nor shown by another query.
    shown_paths = {path for queries in groups.values() for query in queries for path in query.source_paths}
    unused_ids = [id for id, path in query_set.indexed_images.items() if path not in shown_paths]
    photo_paths = [
        query_set.indexed_images.pop(id)
        for id in unused_ids[:: len(unused_ids) // args.families or 1][: args.families]
    ]
    (family_directory := args.output_directory / "families").mkdir(exist_ok=True)
    write_family = partial(_write_family, photo_paths=photo_paths, directory=family_directory, seed=args.seed)
    for paths, queries in map_in_processes(write_family, range(len(photo_paths))):
        query_set.indexed_images |= paths
        for query in queries:
            groups["sibling" if query.original_ids else "absent sibling"].append(query)
    return query_set, {name: groups[name] for name in (*POSITIVE_GROUPS, *NEGATIVE_GROUPS) if groups[name]}


def _run_system(search_file, queries):
    """Return for each query its CPU ms, and the id, score and claim of each hit."""

    def run_query(query):
        start = time.process_time()
        _, hits = search_file(query.path)
        cpu_ms = 1000 * (time.process_time() - start)
        return {"cpu_ms": cpu_ms, "hits": [(hit.id, hit.score, hit.match) for hit in hits]}

    return map_in_processes(run_query, queries)


def _choose_threshold(queries, results):
    """Return the score of a first hit that maximizes F1."""
    pairs = zip(queries, results, strict=True)
    firsts = sorted(
        ((r["hits"][0][1], r["hits"][0][0] in q.original_ids) for q, r in pairs if r["hits"]), reverse=True
    )
    scores, flags = np.transpose(firsts)
    f1_scores = (
        2 * flags.cumsum() / (np.arange(1, len(flags) + 1) + sum(bool(q.original_ids) for q in queries))
    )
    return scores[np.where(np.diff(scores, append=-np.inf) < 0, f1_scores, 0).argmax()]


def _label_results(system, queries, results):
    """Add the fields that the tables count."""
    threshold = None if system == OWN_SYSTEM else _choose_threshold(queries, results)
    for query, result in zip(queries, results, strict=True):
        hits, original_ids = result["hits"], set(query.original_ids)
        if threshold is None:
            claimed_ids = {id for id, _, is_match in hits if is_match}
        else:
            claimed_ids = {id for id, score, _ in hits[:1] if score >= threshold}
        result |= {
            "query": query,
            "first": bool(hits) and hits[0][0] in original_ids,
            "matched": bool(claimed_ids & original_ids),
            "wrong": sorted(claimed_ids - original_ids),
            "exact": bool(claimed_ids) and claimed_ids <= original_ids,
        }
    return threshold


def _format_count(flags):
    flags = list(map(bool, flags))
    low, high = compute_wilson_interval(sum(flags), len(flags))
    return f"{sum(flags):,} ({low:.1f}-{high:.1f})"


def _compute_micro_precision(results):
    """A query with several originals counts as one, because a baseline claims at most one."""
    predictions = []
    for result in results:
        hits, ids = result["hits"][:HIT_COUNT], result["query"].original_ids
        predictions += [(score, False) for id, score, _ in hits if id not in ids]
        predictions += [(score, True) for id, score, _ in hits if id in ids][:1]
    return 100 * compute_average_precision(predictions, sum(bool(r["query"].original_ids) for r in results))


def _compute_summary(results, groups):
    true_count = sum(result["matched"] for result in results)
    positive_count = sum(bool(result["query"].original_ids) for result in results)
    cpu_ms = {group: fmean(r["cpu_ms"] for r in results if r["group"] == group) for group in groups}
    return {
        "Precision, %": 100 * true_count / (true_count + sum(len(result["wrong"]) for result in results)),
        "Recall, %": 100 * true_count / positive_count,
        "Micro average precision, %": _compute_micro_precision(results),
        PLOTTED_ROW: _compute_micro_precision([r for r in results if "sibling" not in r["group"]]),
        "CPU ms per query": fmean(result["cpu_ms"] for result in results),
        **{f"CPU ms, {group}": value for group, value in cpu_ms.items()},
    }


def _print_tables(results_by_system, groups):
    print_table_row("Count (95% interval, %)", "Queries", *results_by_system)
    for field in ("first", "matched", "exact", "wrong"):
        for group in (name for name in groups if field == "wrong" or name in POSITIVE_GROUPS):
            cells = (
                _format_count(r[field] for r in rs if r["group"] == group)
                for rs in results_by_system.values()
            )
            print_table_row(f"{field}: {group}", len(groups[group]), *cells)
    summaries = {system: _compute_summary(results, groups) for system, results in results_by_system.items()}
    for name in summaries[OWN_SYSTEM]:
        print_table_row(name, "", *(summary[name] for summary in summaries.values()))
    print_table_row("First / matched, by class", "Queries", *results_by_system, "Baselines that lead")
    for kind in dict.fromkeys(
        query.class_name for group in POSITIVE_GROUPS for query in groups.get(group, ())
    ):
        counts = {
            system: np.sum(
                [
                    (1, r["first"], r["matched"])
                    for r in results
                    if r["query"].class_name == kind and r["query"].original_ids
                ],
                0,
            )
            for system, results in results_by_system.items()
        }
        leaders = [system for system in counts if (counts[system] > counts[OWN_SYSTEM]).any()]
        cells = (f"{first} / {matched}" for _, first, matched in counts.values())
        print_table_row(kind, counts[OWN_SYSTEM][0], *cells, ", ".join(leaders))
    return summaries


def _print_confirmed_matches(results, search_sift, min_inlier_count):
    """A collection may hold second copies. SIFT decides that, from the undegraded picture."""

    def is_confirmed(result):
        hits = (hit for path in result["query"].source_paths for hit in search_sift(path)[1])
        return set(result["wrong"]) <= {hit.id for hit in hits if hit.score >= min_inlier_count}

    results = [result for result in results if result["wrong"] and "sibling" not in result["group"]]
    flags = map_in_processes(is_confirmed, results)
    for group in dict.fromkeys(result["group"] for result in results):
        group_flags = [flag for flag, result in zip(flags, results, strict=True) if result["group"] == group]
        print(f"{group}: sift confirms the wrong entries in {sum(group_flags)} of {len(group_flags)}")


def main():
    """Run the benchmark."""
    parser = create_parser(__doc__)
    parser.add_argument("pictures", type=Path, help="the pictures to index and to make queries from")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--distractors", type=Path, nargs="*", default=[], help="more pictures to index")
    parser.add_argument(
        "--photos", type=Path, nargs="*", default=[], help="real queries; every second is used"
    )
    parser.add_argument("--per-class", type=int, default=200)
    parser.add_argument("--absent", type=int, default=1000, help="number of queries with no original")
    parser.add_argument("--families", type=int, default=120)
    parser.add_argument("--baselines", nargs="*", choices=INDEX_FACTORIES, default=list(INDEX_FACTORIES))
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    query_set, groups = _load_queries(args)
    queries, results_by_system, thresholds = [*queries for queries in groups.values()], {}, {}
    print(f"{len(query_set.indexed_images):,} entries, {len(queries):,} queries")

    @cache
    def get_search_function(system):
        start = time.perf_counter()
        if system == OWN_SYSTEM:
            search_file = make_search_function(query_set.build_collection(args.output_directory))
        else:
            search_file = make_baseline_search_function(system, query_set.indexed_images)
        print(f"{system}: indexed in {time.perf_counter() - start:.0f} s")
        return search_file

    for system in (OWN_SYSTEM, *args.baselines):
        if not (path := args.output_directory / f"{system}.json").exists():
            path.write_text(json.dumps(_run_system(get_search_function(system), queries)))
        results = results_by_system[system] = json.loads(path.read_text())
        for result, group in zip(results, (name for name in groups for _ in groups[name]), strict=True):
            result["group"] = group
        thresholds[system] = _label_results(system, queries, results)
    print("thresholds:", thresholds)
    summaries = _print_tables(results_by_system, groups)
    points = {name: (row["CPU ms per query"], row[PLOTTED_ROW]) for name, row in summaries.items()}
    draw_accuracy_plot(points, OWN_SYSTEM, args.output_directory / "accuracy.svg")
    if "sift" in thresholds:
        _print_confirmed_matches(
            results_by_system[OWN_SYSTEM], get_search_function("sift"), thresholds["sift"]
        )


if __name__ == "__main__":
    main()
