"""Measure verdicts on simulated families and edits, among any directory of pictures."""

import argparse
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from qbli_faiss import Collection, Item, compare_images
from qbli_faiss.evaluation.degradations import degrade
from qbli_faiss.evaluation.family_queries import MEMBER_COUNT, generate_family, simulate_family_queries
from qbli_faiss.evaluation.synthetic.edits import EDITS
from qbli_faiss.evaluation.synthetic.families import FAMILIES, make_family
from tools.benchmarks.measurement import Targets, print_table_row
from tools.benchmarks.query_sets import list_image_paths, map_in_processes

FAMILY_TARGETS = {"recompressed": (95, 5), "fax": (90, 10), "snapshot": (90, 10)}
TEMPLATES = ("stamp", "package", "coin", "banknote")
COPY_KINDS = ("fax", "halftone", "tiny32", "tiny64", "recompressed")


def make_members(family_index, paths, seed):
    return generate_family(Image.open(paths[family_index]), family_index, seed)


def get_matched_ids(collection, image, **options):
    return {hit.id for hit in collection.search(image, **options) if hit.match}


def run_family(family_index, collection, paths, seed):
    """Return (degradation, family kind, measure, outcome) for one present and one absent member."""
    family, outcomes = make_members(family_index, paths, seed), []
    for kind, index, image in simulate_family_queries(family, family_index, seed):
        entry_ids = [f"{family_index}/{index}"] if index < MEMBER_COUNT else []
        if entry_ids:
            outcomes.append((kind, family.kind, "only", get_matched_ids(collection, image) == set(entry_ids)))
        outcomes.append(
            (kind, family.kind, "other", bool(get_matched_ids(collection, image, exclude=entry_ids)))
        )
    return outcomes


def run_copies(index, collection, paths, seed):
    """Return the verdict of the first hit, if that is the original, for each edit and kind of copy."""
    image, rng, verdicts = Image.open(paths[index]).convert("RGB"), np.random.default_rng([seed, index]), {}
    has_color = np.asarray(image.convert("YCbCr"))[..., 1:].std((0, 1)).max() > 5
    for name in (*EDITS, *COPY_KINDS):
        copy = (
            degrade(EDITS[name](image, rng), "recompressed", rng)
            if name in EDITS
            else degrade(image, name, rng)
        )
        if copy and (has_color or name != "filter"):
            hit = collection.search(copy.image, 1)[0]
            if hit.id == str(paths[index]) and (hit.match or name in EDITS):
                verdicts[name] = str(hit.verdict)
    return verdicts


def run_template(index, paths, seed):
    """Return the verdict for two different, faded and blurred pictures in one template."""
    rng, kind, images = np.random.default_rng([seed, index]), TEMPLATES[index % len(TEMPLATES)], []
    for path in rng.choice(paths, 2, replace=False):
        photo = Image.open(path).convert("RGB").filter(ImageFilter.GaussianBlur(rng.uniform(0, 4)))
        images += make_family(kind, ImageEnhance.Contrast(photo).enhance(rng.uniform(0.2, 0.8)), index, 1)
    return compare_images(*images).verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", type=Path)
    parser.add_argument("--families", type=int, default=20, help="of each kind")
    parser.add_argument("--copies", type=int, default=300, help="of each edit and kind of copy")
    parser.add_argument("--background", type=int, default=3000, help="other pictures to index")
    parser.add_argument("--no-keypoints", action="store_true")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    paths = list_image_paths(args.pictures)
    paths = [paths[index] for index in np.random.default_rng(args.seed).permutation(len(paths))]
    family_indexes = range(args.families * len(FAMILIES))
    background = paths[len(family_indexes) :][: args.background]
    drop_methods = ["keypoints"] if args.no_keypoints else []
    with (
        TemporaryDirectory() as directory,
        Collection.create(directory, drop_methods=drop_methods) as collection,
    ):
        collection.add_many(background)
        collection.add_many(
            Item(f"{family_index}/{index}", member)
            for family_index in family_indexes
            for index, member in enumerate(make_members(family_index, paths, args.seed)[1][:MEMBER_COUNT])
        )
        collection.rebuild()
        families = map_in_processes(
            partial(run_family, collection=collection, paths=paths, seed=args.seed), family_indexes
        )
        copies = map_in_processes(
            partial(run_copies, collection=collection, paths=background, seed=args.seed), range(args.copies)
        )
    counts, targets = defaultdict(list), Targets()
    for kind, family, measure, outcome in (outcome for outcomes in families for outcome in outcomes):
        counts[kind, family, measure].append(outcome)
        counts[kind, "all", measure].append(outcome)
    columns = [(kind, measure) for kind in FAMILY_TARGETS for measure in ("only", "other")]
    print_table_row("Family", *(f"{kind}: {measure}" for kind, measure in columns))
    for family in (*FAMILIES, "all"):
        print_table_row(
            family, *(f"{sum(v := counts[kind, family, measure])}/{len(v)}" for kind, measure in columns)
        )
    for kind, (min_only, max_other) in FAMILY_TARGETS.items():
        targets.check_minimum(
            f"{kind}: only the right member matches, %", 100 * np.mean(counts[kind, "all", "only"]), min_only
        )
        targets.check_maximum(
            f"{kind}: another member matches, %", 100 * np.mean(counts[kind, "all", "other"]), max_other
        )
    for name in (*EDITS, *COPY_KINDS):
        verdicts, expected = (
            Counter(one[name] for one in copies if name in one),
            "edited" if name in EDITS else "same",
        )
        print(name, dict(verdicts))
        targets.check_minimum(
            f"{name}: {expected}, %", 100 * verdicts[expected] / max(1, verdicts.total()), 95
        )
    verdicts = map_in_processes(partial(run_template, paths=paths, seed=args.seed), range(2 * args.copies))
    print("another faint picture in the template", dict(Counter(map(str, verdicts))))
    targets.exit_process()


if __name__ == "__main__":
    main()
