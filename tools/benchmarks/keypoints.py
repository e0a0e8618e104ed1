"""Measure the keypoint index against the `sift` baseline, and again with distractors."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from qbli_faiss import Collection
from tools.arguments import add_image_directories_option, create_parser
from tools.benchmarks.distractors import DistractorGenerator
from tools.benchmarks.ingest import measure_add_ms, measure_mean_ms
from tools.benchmarks.measurement import Targets, compute_percent, track_peak_anonymous_mb
from tools.benchmarks.query_sets import QuerySet
from tools.benchmarks.search_runs import (
    check_hits,
    group_by_class,
    make_baseline_search_function,
    make_search_function,
    run_queries,
)

MIN_TOP_1_PERCENTS = {"desk": 99, "gallery": 97, "detail": 90}
PHOTO_CLASSES = ("desk", "gallery")
TIMED_ADD_COUNT = 10_000


def _measure_accuracy(collection, queries):
    """Print a summary of each class, and return the top-1 percentage by class and the results."""
    all_results, top_1 = run_queries(make_search_function(collection), queries), {}
    for class_name, results in group_by_class(all_results).items():
        if class_name in MIN_TOP_1_PERCENTS:
            correct_flags = [check_hits(result)[0] for result in results]
            top_1[class_name] = compute_percent(correct_flags)
        else:
            correct_flags = [not result.hits[0].match for result in results]
        failed_names = [
            result.query.path.name
            for result, is_correct in zip(results, correct_flags, strict=True)
            if not is_correct
        ]
        mean_ms = np.mean([result.cpu_ms for result in results])
        match_percent = compute_percent([result.hits[0].match for result in results])
        summary = f"{len(results)} {class_name}: {mean_ms:.1f} ms, {match_percent:.1f}% match"
        print(f"{len(collection):,} entries, {summary}; incorrect:", *failed_names[:8])
    return {class_name: top_1.get(class_name, float("nan")) for class_name in MIN_TOP_1_PERCENTS}, all_results


def _compute_mean_photo_ms(results):
    return np.mean([result.cpu_ms for result in results if result.query.class_name in PHOTO_CLASSES])


def _run_in_new_process(function, *args):
    """Keep the memory use of `function` separate from that of this process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *args).result()


def _measure_sift_ms(paths_by_id, queries):
    """Return the milliseconds per added image and per photo query."""
    search_functions = []
    build_ms = measure_mean_ms(
        lambda images: search_functions.append(make_baseline_search_function("sift", images)), [paths_by_id]
    )
    return build_ms / len(paths_by_id), _compute_mean_photo_ms(run_queries(search_functions[0], queries))


def _measure_search_mb(collection_path, queries):
    with track_peak_anonymous_mb() as memory:
        list(Collection.open(collection_path, readonly=True).search_many(query.path for query in queries))
    return memory.value


def _check_speed(photo_set, results, targets):
    add_ms = measure_add_ms(list(photo_set.indexed_images.values()), 1)
    sift_add_ms, sift_search_ms = _run_in_new_process(
        _measure_sift_ms, photo_set.indexed_images, photo_set.queries
    )
    for name, mean_ms, sift_ms, min_speedup in (
        ("add", add_ms, sift_add_ms, 3),
        ("photos", _compute_mean_photo_ms(results), sift_search_ms, 2),
    ):
        targets.check_minimum(
            f"{name}: {mean_ms:.2f} ms, sift {sift_ms:.1f} ms; speedup", sift_ms / mean_ms, min_speedup
        )


def _add_distractors(collection, distractors, distractor_count, targets):
    untimed_count = distractor_count - TIMED_ADD_COUNT
    with track_peak_anonymous_mb() as memory:
        collection.add_many(distractors.generate_items(0, untimed_count))
        empty_rate, full_rate = distractors.measure_add_rates(collection, untimed_count, distractor_count)
        collection.rebuild()
    targets.check_minimum(
        f"add rate, full / empty collection ({empty_rate:.0f}/s)", full_rate / empty_rate, 0.7
    )
    targets.check_maximum("anonymous MB in add and rebuild", memory.value, 1000)


def main():
    """Run the benchmark."""
    parser = create_parser(__doc__)
    add_image_directories_option(parser)
    for option, description in {
        "--photos": "real camera photos, with a truth.csv",
        "--details": "output of `generate_queries --cases detail`",
        "--unqueried": "source images of the distractors, which no query shows",
    }.items():
        parser.add_argument(option, metavar="DIR", type=Path, required=True, help=description)
    parser.add_argument("--count", type=int, default=200_000, help="entry count with distractors")
    parser.add_argument("--parts", default="speed,large", help="default: %(default)s")
    args, targets = parser.parse_args(), Targets()
    photo_set = QuerySet(args.photos, args.image_directories)
    queries = photo_set.queries + QuerySet(args.details, args.image_directories).queries
    with TemporaryDirectory() as directory:
        collection = photo_set.build_collection(directory)
        index_bytes = sum(path.stat().st_size for path in collection.path.rglob("keypoints.*"))
        targets.check_maximum("KB per image for keypoints", index_bytes / len(collection) / 1000, 10)
        small_top_1, results = _measure_accuracy(collection, queries)
        for class_name, minimum in MIN_TOP_1_PERCENTS.items():
            targets.check_minimum(f"top-1, {class_name}", small_top_1[class_name], minimum)
        if "speed" in args.parts:
            _check_speed(photo_set, results, targets)
        if "large" in args.parts:
            distractors = DistractorGenerator(args.unqueried)
            _add_distractors(collection, distractors, args.count - len(collection), targets)
            large_top_1, results = _measure_accuracy(collection, queries)
            for class_name, top_1 in large_top_1.items():
                targets.check_maximum(
                    f"points lost, {class_name} ({top_1:.1f})", small_top_1[class_name] - top_1, 2
                )
            targets.check_maximum("p95, ms", np.quantile([result.cpu_ms for result in results], 0.95), 1000)
            search_mb = _run_in_new_process(_measure_search_mb, collection.path, queries[::4])
            targets.check_maximum("anonymous MB in search", search_mb, 400)
    targets.exit_process()


if __name__ == "__main__":
    main()
