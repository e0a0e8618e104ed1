"""Check the accuracy of each class, the outlines and the speed against their targets.

Each query directory has a truth.csv, such as `generate_queries` writes.
"""

from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from qbli_faiss.evaluation.degradations import CORE_KINDS
from qbli_faiss.geometry.quadrilateral import compute_area, compute_intersection_area
from tools.arguments import add_image_directories_option, create_parser
from tools.benchmarks.baselines import INDEX_FACTORIES
from tools.benchmarks.measurement import Targets, compute_percent, print_table_row
from tools.benchmarks.query_sets import QuerySet
from tools.benchmarks.search_runs import (
    NEGATIVE_CLASSES,
    check_hits,
    group_by_class,
    make_baseline_search_function,
    make_search_function,
    run_queries,
)

# 0 means that the class has no target.
MIN_TOP_1_PERCENTS = dict.fromkeys(CORE_KINDS, 99.5) | {
    "page": 95,
    "crop": 97,
    "gallery": 90,
    "mixed": 0,
}
DEFAULT_MIN_TOP_1_PERCENT = 95
MAX_POINTS_BELOW_BASELINE = 0.3
MAX_FALSE_MATCH_PERCENT = 0.5


def _compute_ious(result):
    """Yield the intersection over union of each correct hit's corners and the true outline."""
    for original_id, outline in zip(result.query.original_ids, result.query.outlines, strict=False):
        for hit in [hit for hit in result.hits if hit.id == original_id][:1]:
            predicted, expected = np.float32(hit.corners), np.float32(outline)
            intersection = compute_intersection_area(predicted, expected)
            yield intersection / (compute_area(predicted) + compute_area(expected) - intersection)


def _check_top_1(results_by_system, classes, targets):
    def compute_top_1(results):
        return compute_percent([*check_hits(result) for result in results])

    print_table_row("Class", "Queries", *results_by_system, "auto, ms")
    top_1_by_class = {}
    for class_name in classes:
        top_1 = top_1_by_class[class_name] = {
            system: compute_top_1(results_by_class[class_name])
            for system, results_by_class in results_by_system.items()
            if class_name in results_by_class
        }
        auto_results = results_by_system["auto"][class_name]
        print_table_row(
            class_name,
            len(auto_results),
            *(top_1.get(system, "") for system in results_by_system),
            np.mean([result.cpu_ms for result in auto_results]),
        )
    for class_name, top_1 in top_1_by_class.items():
        minimums = [MIN_TOP_1_PERCENTS.get(class_name, DEFAULT_MIN_TOP_1_PERCENT)]
        if class_name in CORE_KINDS:
            minimums += [top_1[name] - MAX_POINTS_BELOW_BASELINE for name in INDEX_FACTORIES if name in top_1]
        if minimum := max(minimums):
            targets.check_minimum(f"top-1, {class_name}", top_1["auto"], round(minimum, 2))


def _check_matches(results, targets):
    match_flags = [
        result.hits[0].match for result in results if result.top_ids[0] in result.query.original_ids
    ]
    targets.check_minimum("correct first hits that match, %", compute_percent(match_flags), 97)
    if ious := [*_compute_ious(result) for result in results]:
        targets.check_minimum("median IoU of outlines", np.median(ious), 0.9)


def _check_false_matches(label, results, targets):
    match_count = sum(any(hit.match for hit in result.hits) for result in results)
    targets.check_maximum(
        f"false matches, {label}, % of {len(results)}",
        100 * match_count / len(results),
        MAX_FALSE_MATCH_PERCENT,
    )


def _check_speed(label, results_by_system, classes, min_speedup, targets):
    mean_ms = {
        system: np.mean([result.cpu_ms for class_name in classes for result in results_by_class[class_name]])
        for system, results_by_class in results_by_system.items()
        if classes and all(class_name in results_by_class for class_name in classes)
    }
    print(f"CPU ms, {label}:", ", ".join(f"{system} {value:.1f}" for system, value in mean_ms.items()))
    if "sift" in mean_ms:
        targets.check_minimum(f"speedup over sift, {label}", mean_ms["sift"] / mean_ms["auto"], min_speedup)


def _check_results(results_by_system, targets):
    auto_results = results_by_system["auto"]
    positive_classes = [name for name, results in auto_results.items() if results[0].query.original_ids]
    negative_classes = [name for name in auto_results if name not in positive_classes]
    _check_top_1(results_by_system, positive_classes, targets)
    _check_matches([*auto_results[name] for name in positive_classes], targets)
    for class_name in negative_classes:
        _check_false_matches(class_name, auto_results[class_name], targets)
    _check_speed("core classes", results_by_system, set(positive_classes) & set(CORE_KINDS), 10, targets)
    _check_speed("no original", results_by_system, negative_classes, 4, targets)


def _run_systems(query_sets, systems, drop_methods, directory):
    """Return the results by system and class, and the maximum disk bytes per entry."""
    results, baseline_functions, entry_bytes = defaultdict(list), {}, []
    for query_set in query_sets:
        collection = query_set.build_collection(directory, drop_methods=drop_methods)
        entry_bytes.append(collection.info().disk_bytes / len(collection))
        for system in systems:
            queries = query_set.queries
            if system in INDEX_FACTORIES:
                # A baseline indexes all images once, so on a set that withholds some it is only timed.
                if system not in baseline_functions:
                    baseline_functions[system] = make_baseline_search_function(system, query_set.all_images)
                search_file = baseline_functions[system]
                if query_set.indexed_images != query_set.all_images:
                    queries = [query for query in queries if not query.original_ids][::5]
            else:
                search_file = make_search_function(collection, system)
            results[system] += run_queries(search_file, queries)
    return {system: group_by_class(results[system]) for system in results}, max(entry_bytes)


def _search_ten_entries(query_sets, drop_methods, directory):
    """Run negative queries on a collection so small that each query is aligned with every entry."""
    query_set = max(query_sets, key=lambda item: sum(not query.original_ids for query in item.queries))
    images = list(query_set.indexed_images.items())
    query_set.name, query_set.indexed_images = "ten", dict(images[:: len(images) // 10 or 1][:10])
    search_file = make_search_function(query_set.build_collection(directory, drop_methods=drop_methods))
    return run_queries(
        search_file, [query for query in query_set.queries if query.class_name in NEGATIVE_CLASSES]
    )


def main():
    """Run the benchmark."""
    parser = create_parser(__doc__)
    add_image_directories_option(parser)
    parser.add_argument("--queries", metavar="DIR", type=Path, nargs="+", required=True)
    parser.add_argument(
        "--systems",
        nargs="*",
        default=["signature", "phash", "pdq", "sift"],
        help="methods and baselines besides auto",
    )
    parser.add_argument("--no-keypoints", action="store_true", help="drop the keypoint index")
    args, targets = parser.parse_args(), Targets()
    query_sets = [
        QuerySet(path, args.image_directories, str(index)) for index, path in enumerate(args.queries)
    ]
    drop_methods = ["keypoints"] if args.no_keypoints else []
    with TemporaryDirectory() as directory:
        results_by_system, entry_bytes = _run_systems(
            query_sets, ["auto", *args.systems], drop_methods, directory
        )
        ten_entry_results = _search_ten_entries(query_sets, drop_methods, directory)
    _check_results(results_by_system, targets)
    if ten_entry_results:
        _check_false_matches("10 entries", ten_entry_results, targets)
    targets.check_maximum("KB per image on disk", entry_bytes / 1000, 14 if args.no_keypoints else 24)
    targets.exit_process()


if __name__ == "__main__":
    main()
