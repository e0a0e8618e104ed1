"""Measure search on simulated pages with many pictures, drawn from an existing collection."""

import argparse
import time
from collections import Counter
from io import BytesIO
from pathlib import Path

import numpy as np

from qbli_faiss import Collection
from qbli_faiss.evaluation.datasets import PAGE_ORIGINAL_SIZE, simulate_page_queries
from qbli_faiss.evaluation.synthetic.pages import MAX_PICTURE_COUNT, PAGE_RENDERERS
from tools.benchmarks.measurement import Targets, print_table_row

# A false match is another entry that matches the page, but none of its undegraded pictures.
COLUMNS = (
    "pages",
    "pictures",
    "matched",
    "other matches",
    "false matches",
    "unmatched listed",
    "truncated",
    "CPU ms",
)


def encode_image(image):
    buffer = BytesIO()
    image.save(
        buffer, "TIFF" if image.mode == "1" else "JPEG", **({} if image.mode == "1" else {"quality": 92})
    )
    return buffer.getvalue()


def measure_search(collection, query, **options):
    """Return the result and the CPU time in milliseconds."""
    start = time.process_time()
    result = collection.search(query, **options)
    return result, 1000 * (time.process_time() - start)


def get_matched_ids(result):
    return {hit.id for hit in result if hit.match}


def count_outcomes(collection, query, absent_fraction):
    """Search one page, with `absent_fraction` of its originals excluded from the collection."""
    absent_ids = query.original_ids[: round(absent_fraction * len(query.original_ids))]
    expected_ids = set(query.original_ids) - set(absent_ids)
    result, cpu_time_ms = measure_search(collection, encode_image(query.load_image()), exclude=absent_ids)
    false_ids = get_matched_ids(result) - expected_ids
    unrelated_ids = set(false_ids)
    for entry_id in query.original_ids if false_ids else ():  # a collection may hold second copies
        unrelated_ids -= get_matched_ids(collection.search(collection.original(entry_id, PAGE_ORIGINAL_SIZE)))
    counts = (
        1,
        len(expected_ids),
        len(get_matched_ids(result) & expected_ids),
        len(false_ids),
        len(unrelated_ids),
        sum(not picture.found for picture in result.pictures),
        int(result.truncated),
        round(cpu_time_ms),
    )
    return Counter(dict(zip(COLUMNS, counts, strict=True)))


def measure_cost_ratio(collection, kind, seed):
    """Return the CPU time of a page of 60, divided by that of 60 pages of the same kind with one picture."""
    rng, entry_ids = np.random.default_rng(seed), [entry.id for entry in collection]
    originals = [
        collection.original(one, PAGE_ORIGINAL_SIZE).convert("RGB")
        for one in rng.choice(entry_ids, MAX_PICTURE_COUNT)
    ]
    page_ms = measure_search(collection, encode_image(PAGE_RENDERERS[kind](originals, rng)))[1]
    if kind in ("faxed_sheet", "scattered_prints"):  # other kinds show the originals undistorted
        originals = [PAGE_RENDERERS[kind]([original], rng) for original in originals]
    return page_ms / sum(measure_search(collection, encode_image(image))[1] for image in originals)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("collection", type=Path, help="with its originals available")
    parser.add_argument("--pages", type=int, default=30, help="of each kind")
    parser.add_argument("--kind", action="append", choices=PAGE_RENDERERS)
    parser.add_argument(
        "--absent", type=float, default=0, help="fraction of each page's originals to exclude"
    )
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    totals, ratios = Counter(), {}
    with Collection.open(args.collection, readonly=True) as collection:
        print_table_row("Kind", *COLUMNS, "cost ratio of 60")
        for kind in args.kind or PAGE_RENDERERS:
            queries = simulate_page_queries(collection, [kind], args.pages, args.seed, None)
            counts = sum((count_outcomes(collection, query, args.absent) for query in queries), Counter())
            totals, ratios[kind] = totals + counts, measure_cost_ratio(collection, kind, args.seed)
            print_table_row(kind, *(counts[column] for column in COLUMNS), ratios[kind])
    targets = Targets()
    targets.check_minimum("pictures matched, %", 100 * totals["matched"] / max(1, totals["pictures"]), 97)
    targets.check_maximum("false matches", totals["false matches"], 0)
    for kind, ratio in ratios.items():
        targets.check_maximum(f"{kind}: cost ratio of 60", ratio, 2)
    targets.exit_process()


if __name__ == "__main__":
    main()
