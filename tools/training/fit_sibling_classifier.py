"""Fit the sibling classifier on simulated copies of family members. Fit the difference detector first."""

import argparse
import pickle
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from qbli_faiss import Collection, Item
from qbli_faiss.evaluation.degradations import degrade
from qbli_faiss.evaluation.synthetic.edits import EDITS
from qbli_faiss.evaluation.synthetic.families import COLOR_FAMILIES, FAMILIES, make_family
from qbli_faiss.search.preprocessing import iter_query_pages
from qbli_faiss.verification import classifier
from qbli_faiss.verification.candidate import Candidate, EntryFeatures
from qbli_faiss.verification.comparison.differences import compare_content
from qbli_faiss.verification.comparison.siblings import (
    compute_sibling_features,
    is_copy_relation,
    relate_entries,
)
from tools.benchmarks.query_sets import list_image_paths, map_in_processes
from tools.training.fit_difference_detector import locate_entry
from tools.training.perceptron import Perceptron, merge_networks

WEIGHTS_PATH = Path(classifier.__file__).with_name("sibling_classifier.npz")
KINDS = (
    *["recompressed"] * 4,
    *["fax", "snapshot"] * 2,
    "halftone",
    "scan",
    "photo",
    "tiny64",
    "jpeg",
    "noise",
    "photocopy",
    "blur",
)
MEMBER_COUNT, QUERIES_PER_FAMILY = 4, 5
# Without evidence either way, a member must stay a match, so that the picture is reported as ambiguous.
CONTRADICTION_WEIGHT = 0.6


def make_members(index, paths, seed):
    rng = np.random.default_rng([seed, index])
    photo = Image.open(paths[rng.integers(len(paths))]).convert("RGB")
    return make_family(list(FAMILIES)[index % len(FAMILIES)], photo, int(rng.integers(1 << 30)), MEMBER_COUNT)


def simulate_queries(index, paths, seed, store):
    """Return each query's page, and the alignments of its source and then of the other members."""
    members, rng, queries = make_members(index, paths, seed), np.random.default_rng([seed, index, 1]), []
    for _ in range(QUERIES_PER_FAMILY):
        order = rng.permutation(MEMBER_COUNT)
        source = (
            EDITS[rng.choice(["caption", "sticker", "watermark"])](members[order[0]], rng)
            if rng.random() < 0.1
            else members[order[0]]
        )
        if copy := degrade(source, rng.choice(KINDS), rng):
            page = next(iter_query_pages(copy.image))
            queries.append(
                (page, [store.read(partial(locate_entry, page=page, entry_id=f"{index}/{n}")) for n in order])
            )
    return queries


def extract_pairs(query, snapshot):
    """Return (features, contradiction label, preference label) for pairs of members. -1 is no label."""
    page, located = query
    source, *others = [c and c._replace(entry=EntryFeatures(snapshot, c.entry)) for c in located]
    if not (source and any(others)):
        return []
    family_index = int(snapshot.get_entries([source.entry.row_id])[0].id.split("/")[0])
    is_color_lost = page.chroma is None and list(FAMILIES)[family_index % len(FAMILIES)] in COLOR_FAMILIES
    comparisons = [c for other in filter(None, others) if (c := compare_content(page.color_image, other))]
    comparisons.sort(key=lambda comparison: comparison.mismatch)
    pairs = [(comparisons[0], other.candidate, 1, -1) for other in comparisons[1:]]
    if comparisons and (anchor := compare_content(page.color_image, source)):
        pairs += [(anchor, other.candidate, 0, 1) for other in comparisons[:2]]
        pairs.append((comparisons[0], source, -1, 0))
        # A member of another family of this kind stands for a sibling that shares only the template.
        if distant_row := snapshot.get_row_id(f"{family_index + len(FAMILIES)}/0"):
            pairs.append(
                (anchor, Candidate(EntryFeatures(snapshot, distant_row), 0, source.locate_box(0)), 0, 1)
            )
    examples = []
    for anchor, sibling, *labels in pairs:
        if (relation := relate_entries(anchor.candidate, sibling)) and not is_copy_relation(relation):
            labels = (0, 0.5) if is_color_lost else labels  # ambiguous
            examples.append(np.append(compute_sibling_features(anchor, sibling.entry, relation), labels))
    return examples


def fit_classifier(examples, epoch_count=40, network_count=3):
    rng, inputs, labels = np.random.default_rng(0), np.float32(examples[:, :-2]), examples[:, -2:]
    mean, deviation = inputs.mean(0), inputs.std(0) + 1e-3
    weights = (labels >= 0) * np.where(labels == 1, [CONTRADICTION_WEIGHT, 1], 1)
    networks = [Perceptron([len(mean), 24, 2], seed) for seed in range(network_count)]
    for network in networks:
        for epoch in range(epoch_count):
            for batch in np.array_split(rng.permutation(len(inputs)), 1 + len(inputs) // 128):
                noisy = (inputs[batch] - mean) / deviation + 0.15 * rng.standard_normal(
                    (len(batch), len(mean)), np.float32
                )
                network.train_step(
                    noisy, labels[batch].clip(0), weights[batch], 0.006 * (1 - epoch / epoch_count), 0.1
                )
        network.absorb_standardization(mean, deviation)
        errors = (network.compute_activations(inputs)[-1] > 0) != labels.round()
        print(
            "training errors:",
            [f"{errors[used, n].sum()} of {used.sum()}" for n, used in enumerate((labels >= 0).T)],
        )
    return merge_networks(networks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="keeps the simulated queries for the next run")
    parser.add_argument("--pictures", type=Path, nargs="+", required=True)
    parser.add_argument("--families", type=int, default=360)
    parser.add_argument("--seed", type=int, default=2)
    args = parser.parse_args()
    paths, cache_path = list_image_paths(*args.pictures), args.directory / "queries.pickle"
    collection = Collection.create(args.directory / "entries", exist_ok=True)
    store, indexes = collection._store, range(args.families)
    if not cache_path.exists():
        members = (
            (f"{i}/{n}", image) for i in indexes for n, image in enumerate(make_members(i, paths, args.seed))
        )
        collection.add_many(Item(entry_id, image, {"id": entry_id}) for entry_id, image in members)
        batches = map_in_processes(
            partial(simulate_queries, paths=paths, seed=args.seed, store=store), indexes
        )
        cache_path.write_bytes(pickle.dumps([query for batch in batches for query in batch]))
    batches = map_in_processes(
        lambda query: store.read(partial(extract_pairs, query)), pickle.loads(cache_path.read_bytes())
    )
    np.savez(WEIGHTS_PATH, **fit_classifier(np.array([example for batch in batches for example in batch])))


if __name__ == "__main__":
    main()
