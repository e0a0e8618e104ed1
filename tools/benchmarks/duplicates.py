"""Measure `duplicates` on copies and on families of distinct items, both planted among the images.

A copy is found if it is in the group of its source. A distinct item is lost if keeping only the first entry
of each group deletes it. The images may already contain duplicates, so groups that join two of them are only
counted, and `--groups` writes them for inspection.
"""

import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from qbli_faiss import Collection, Item
from qbli_faiss.evaluation.synthetic import transforms
from qbli_faiss.evaluation.synthetic.families import FAMILIES, make_family
from tools.arguments import create_parser
from tools.benchmarks.measurement import Targets
from tools.benchmarks.query_sets import list_image_paths

COPY_CLASSES = {
    "resized": lambda image, rng: transforms.resize_long_side(image, max(image.size) * rng.uniform(0.4, 0.9)),
    "recompressed": lambda image, rng: transforms.compress_jpeg(image, int(rng.integers(30, 85))),
    "gray": lambda image, _: image.convert("L"),
    "turned": lambda image, rng: image.transpose(Image.Transpose(int(rng.integers(7)))),
    "framed": lambda image, rng: transforms.add_frames(image, rng, int(rng.integers(1, 3)))[0],
    "cropped": lambda image, rng: transforms.crop_randomly(image, rng, 0.01, 0.06),
}
FAMILY_PREFIX = "family:"


def _load_photo(path):
    with Image.open(path) as image:
        return image.convert("RGB")


def _make_copy(source_id, image, rng):
    class_name = str(rng.choice(list(COPY_CLASSES)))
    return Item(f"{source_id}|{class_name}", COPY_CLASSES[class_name](image, rng))


def _generate_families(paths, rng):
    """Yield the members of one family per path, and a copy of one member of each."""
    for index, path in enumerate(paths):
        kind = list(FAMILIES)[index % len(FAMILIES)]
        images = make_family(kind, _load_photo(path), int(rng.integers(2**31)))
        items = [Item(f"{FAMILY_PREFIX}{kind}:{index}:{n}", image) for n, image in enumerate(images)]
        yield from items
        yield _make_copy(items[0].id, images[0], rng)


def _get_source_id(entry_id):
    return entry_id.partition("|")[0]


def _print_counts(label, counts, totals):
    print(f"{label}: {counts.total()} of {totals.total()}")
    print("  " + ", ".join(f"{name} {counts[name]}/{total}" for name, total in sorted(totals.items())))
    return 100 * counts.total() / max(totals.total(), 1)


def _check_targets(ids, groups):
    best_ids = {id: id for id in ids} | {id: group[0] for group in groups for id in group}
    copy_ids = [id for id in ids if "|" in id]
    found_ids = {id for id in copy_ids if best_ids[id] == best_ids[_get_source_id(id)]}
    member_ids = [id for id in ids if id.startswith(FAMILY_PREFIX) and "|" not in id]
    lost_ids = [id for id in member_ids if _get_source_id(best_ids[id]) != id]

    def count_kinds(selected_ids):
        return Counter(id.split(":")[1] for id in selected_ids)

    def count_classes(selected_ids):
        return Counter(id.partition("|")[2] for id in selected_ids)

    targets = Targets()
    percent = _print_counts("distinct family members grouped", count_kinds(lost_ids), count_kinds(member_ids))
    targets.check_maximum("distinct family members grouped, %", percent, 1)
    for label, is_family in (("copies of images found", False), ("copies of family members found", True)):
        selected_ids = {id for id in copy_ids if id.startswith(FAMILY_PREFIX) == is_family}
        _print_counts(label, count_classes(selected_ids & found_ids), count_classes(selected_ids))
    targets.check_minimum("planted copies found, %", 100 * len(found_ids) / len(copy_ids), 98)
    return targets


def main():
    """Run the benchmark."""
    parser = create_parser(__doc__)
    parser.add_argument("image_directory", type=Path)
    parser.add_argument("--images", type=int, help="number of images to sample; by default all")
    parser.add_argument("--copies", type=int, default=1000, help="number of images to copy")
    parser.add_argument("--families", type=int, default=120, help="number of families of four")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--groups", type=Path, help="output file, with one tab-separated group per line")
    args = parser.parse_args()
    paths, rng = list(list_image_paths(args.image_directory)), np.random.default_rng(args.seed)
    paths = [paths[index] for index in rng.permutation(len(paths))]
    # The photos that families are drawn from are not indexed.
    family_paths, paths = paths[: args.families], paths[args.families :][: args.images]
    with TemporaryDirectory() as directory, Collection.create(directory) as collection:
        collection.add_many(Item(str(path), path) for path in paths)
        collection.add_many(_make_copy(path, _load_photo(path), rng) for path in paths[: args.copies])
        collection.add_many(_generate_families(family_paths, rng))
        start = time.perf_counter()
        groups = [[entry.id for entry in group] for group in collection.duplicates()]
        print(f"{len(collection):,} entries in {time.perf_counter() - start:.1f} s")
        ids = [entry.id for entry in collection.list()]
    mixed_groups = [group for group in groups if len(set(map(_get_source_id, group))) > 1]
    print(f"{len(mixed_groups)} groups join different sources")
    print(f"{sum('|' in group[0] for group in groups)} of {len(groups)} groups start with a planted copy")
    if args.groups:
        args.groups.write_text("".join("\t".join(group) + "\n" for group in mixed_groups))
    _check_targets(ids, groups).exit_process()


if __name__ == "__main__":
    main()
