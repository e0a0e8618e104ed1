"""Build collections of increasing size through the public interface, and time it.

OUTPUT_DIRECTORY/real contains the images that the query set `--cases` indexes, with the metadata field
`real`. OUTPUT_DIRECTORY/COUNT adds distractors, for each of `--counts`. With `--fairness` nothing is built:
the script only checks that distractors reduce top-1 accuracy as much as real images do.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from qbli_faiss import Collection, Item
from qbli_faiss.imaging.blank_pages import decode_query_pages
from qbli_faiss.search.context import PageContext
from qbli_faiss.search.layout_matching import compute_probes
from qbli_faiss.search.preprocessing import QUERY_DECODE_SIZE, QueryPage
from tools.arguments import add_image_directories_option, create_parser
from tools.benchmarks.distractors import DistractorGenerator
from tools.benchmarks.measurement import Targets, measure_seconds, track_peak_anonymous_mb, track_peak_disk_gb
from tools.benchmarks.query_sets import QuerySet, map_in_processes

FAIRNESS_IMAGE_COUNT = 5000
MAX_TIMED_ADD_COUNT = 100_000


def _search_by_layout(collection, query_path):
    """Return the id of the entry whose layout is nearest to that of the full page, without verification."""
    page = QueryPage.from_picture(next(decode_query_pages(query_path, QUERY_DECODE_SIZE)))

    def find_nearest_id(snapshot):
        context = PageContext(snapshot, page)
        proposals = context.proposals.propose_full_page()
        *_, row_id = context.search_layouts(proposals, compute_probes(context.pyramid, proposals), 1)[0]
        return snapshot.get_entries([row_id])[0].id

    return collection._store.read(find_nearest_id)


def _measure_retrieval_top_1(query_set, extra_items, *, accept_duplicates=False):
    """Return the top-1 percentages of signature and layout retrieval, with `extra_items` indexed too."""
    with TemporaryDirectory() as directory:
        collection = query_set.build_collection(directory)
        collection.add_many(extra_items)
        groups = (
            [{entry.id for entry in group} for group in collection.duplicates()] if accept_duplicates else []
        )

        def check_top_hits(query):
            expected_ids = next(
                (group for group in groups if query.original_ids[0] in group), query.original_ids
            )
            signature_id = collection.search(query.path, 1, method="signature")[0].id
            return signature_id in expected_ids, _search_by_layout(collection, query.path) in expected_ids

        return 100 * np.mean(map_in_processes(check_top_hits, query_set.queries[::2]), 0)


def _check_fairness(args, distractors, targets):
    query_set = QuerySet(args.fairness, args.image_directories)
    for path in distractors.source_paths:
        query_set.indexed_images.pop(path.relative_to(args.unqueried.absolute()).as_posix(), None)
    real_items = [Item(str(path), path) for path in distractors.source_paths[:FAIRNESS_IMAGE_COUNT]]
    base_top_1 = _measure_retrieval_top_1(query_set, [])
    # A real duplicate of the original is a correct hit.
    real_losses = base_top_1 - _measure_retrieval_top_1(query_set, real_items, accept_duplicates=True)
    losses = base_top_1 - _measure_retrieval_top_1(
        query_set, distractors.generate_items(0, FAIRNESS_IMAGE_COUNT)
    )
    for retriever, loss, real_loss in zip(("signature", "layout"), losses, real_losses, strict=True):
        targets.check_minimum(f"points of {retriever} top-1 lost to distractors", loss, round(real_loss, 3))


def _build_collections(args, distractors, targets):
    *smaller_counts, count = sorted(args.counts)
    images = QuerySet(args.cases, args.image_directories).indexed_images
    collection = Collection.create(path := args.output_directory / str(count))
    collection.add_many(Item(entry_id, source, {"real": True}) for entry_id, source in images.items())
    for name, size in {"real": len(images), **{str(size): size for size in smaller_counts}}.items():
        collection.add_many(distractors.generate_items(len(collection) - len(images), size - len(images)))
        collection.rebuild()
        collection.backup(args.output_directory / name)
    start, stop = len(collection) - len(images), count - len(images)
    timed_start = stop - min(MAX_TIMED_ADD_COUNT, (stop - start) // 2)
    with track_peak_anonymous_mb() as memory:
        collection.add_many(distractors.generate_items(start, timed_start))
        empty_rate, full_rate = distractors.measure_add_rates(collection, timed_start, stop)
    print(f"images per second: {empty_rate:.0f} into an empty collection, {full_rate:.0f} into the full one")
    targets.check_minimum("add rate, full / empty collection", full_rate / empty_rate, 0.8)
    targets.check_maximum("anonymous MB in add", memory.value, 1000)
    with track_peak_anonymous_mb() as memory, track_peak_disk_gb(path) as disk:
        print(f"rebuild: {measure_seconds(collection.rebuild):.0f} s, peak extra disk {disk.value:.1f} GB")
    targets.check_maximum("anonymous MB in rebuild", memory.value, 1000)
    targets.check_maximum("KB per image", collection.info().disk_bytes / len(collection) / 1000, 24)


def main():
    """Build the collections, or check the distractors."""
    parser = create_parser(__doc__)
    parser.add_argument("output_directory", type=Path)
    add_image_directories_option(parser)
    for option, description in {
        "--cases": "output of `generate_queries`",
        "--unqueried": "source images of the distractors, which no query shows",
    }.items():
        parser.add_argument(option, metavar="DIR", type=Path, required=True, help=description)
    parser.add_argument("--counts", type=int, nargs="+", default=[100_000, 1_000_000], help="entry counts")
    parser.add_argument("--fairness", type=Path, metavar="QUERY_DIR")
    args, targets = parser.parse_args(), Targets()
    (_check_fairness if args.fairness else _build_collections)(
        args, DistractorGenerator(args.unqueried), targets
    )
    targets.exit_process()


if __name__ == "__main__":
    main()
