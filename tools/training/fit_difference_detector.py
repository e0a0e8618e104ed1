"""Fit the difference detector on simulated copies of edited images and of siblings.

A cell is labeled from the true difference between the entry and the image that the query was made from. A
verdict depends on the highest logit, so each step trains on the highest cells of each class in each image.
"""

import argparse
import pickle
from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from qbli_faiss import Collection, Item
from qbli_faiss.errors import ImageError
from qbli_faiss.evaluation.degradations import degrade
from qbli_faiss.evaluation.synthetic.edits import EDITS
from qbli_faiss.evaluation.synthetic.families import FAMILIES, make_family
from qbli_faiss.features.thumbnail import ColorImage, decode_thumbnail
from qbli_faiss.geometry.quadrilateral import project_corners
from qbli_faiss.search.cascade import SearchCascade
from qbli_faiss.search.config import CascadeConfig
from qbli_faiss.search.context import PageContext
from qbli_faiss.search.layout_matching import compute_probes, search_layouts
from qbli_faiss.search.preprocessing import iter_query_pages
from qbli_faiss.storage.filtering.expressions import parse_filter
from qbli_faiss.verification import classifier
from qbli_faiss.verification.candidate import EntryFeatures
from qbli_faiss.verification.comparison.cells import resize_to_cells
from qbli_faiss.verification.comparison.differences import compare_content
from tools.benchmarks.query_sets import QuerySet, list_image_paths, map_in_processes
from tools.training.perceptron import Perceptron

WEIGHTS_PATH = Path(classifier.__file__).with_name("difference_detector.npz")
KIND_WEIGHTS = {
    "recompressed": 12,
    "snapshot": 4,
    "scan": 3,
    "fax": 4,
    "halftone": 2,
    "screen": 1,
    "page": 1,
    "crop": 1,
    "photo": 1,
    "photocopy": 1,
    "exposure": 1,
    "jpeg": 1,
    "tiny32": 1,
    "tiny64": 1.5,
    "quantised": 1,
    "noise": 1,
    "blur": 1,
    "framed": 1,
    "negative": 0.5,
    "detail": 1,
}
MIN_VISIBLE_DIFFERENCE, MAX_UNCHANGED_DIFFERENCE = 9, 2  # levels, as the root mean square of a cell
FALSE_DIFFERENCE_RATES = (0.015, 0.005)  # of unchanged copies, for content and for color


def make_pair(index, paths, seed):
    """Return an entry's image, the image that its query is made from, and how they are related."""
    rng = np.random.default_rng([seed, index])
    image = Image.open(paths[rng.integers(len(paths))]).convert("RGB")
    if rng.random() < 0.5:
        kind = rng.choice(list(FAMILIES))
        image, sibling = make_family(kind, image, int(rng.integers(1 << 30)), 2)
        if rng.random() < 0.5:
            return image, sibling, kind
    if rng.random() < 0.3:
        kind = rng.choice(list(EDITS))
        return image, EDITS[kind](image, rng), kind
    return image, image, None


def locate_entry(snapshot, page, entry_id):
    """Return the thumbnail, layouts and best alignment of one entry on a page, or None."""
    context = PageContext(snapshot.apply_filter(parse_filter({"id": entry_id}, None)), page, k=1)
    SearchCascade(context, CascadeConfig()).run_stages()
    best = min(context.results, key=lambda result: result.sort_key, default=None)
    return best.candidate._replace(entry=best.row_id) if best and best.logit > -3 else None


def simulate_example(index, paths, seed, store):
    image, source, relation = make_pair(index, paths, seed)
    rng, probabilities = np.random.default_rng([seed, index, 1]), np.array(list(KIND_WEIGHTS.values()))
    kind = rng.choice(list(KIND_WEIGHTS), p=probabilities / probabilities.sum())
    if not (copy := degrade(source, kind, rng)):
        return None
    try:
        page = next(iter_query_pages(copy.image))
    except ImageError:
        return None
    candidate = store.read(lambda snapshot: locate_entry(snapshot, page, str(index)))
    squares = (
        [np.asarray(one.convert("YCbCr").resize((256, 256))) for one in (image, source)] if relation else None
    )
    return candidate and (page, candidate, squares, relation, kind)


def label_cells(comparison, squares, relation, page):
    """Return, for content and color, 1 where a cell visibly differs, 0 where it is unchanged, and else -1."""
    grid, labels = comparison.grid, np.zeros((2, *comparison.grid.shape), np.int8)
    if relation is None:
        return labels
    left, top, right, bottom = (2 * project_corners(grid.to_thumbnail)[::2].ravel()).round().astype(int)
    first, second = (
        cv2.resize(square[top:bottom, left:right], (grid.width, grid.height), interpolation=cv2.INTER_AREA)
        for square in squares
    )

    def measure(difference):
        blurred = cv2.GaussianBlur(np.float32(difference), (0, 0), 0.5 * grid.oversampling)
        return np.sqrt(resize_to_cells(np.atleast_3d(blurred**2).sum(2), grid.shape))

    curve, has_color = (
        comparison.residuals.tone_model.curve,
        page.chroma is not None and np.ptp(page.chroma) > 8,
    )
    luma, chroma = (
        measure(first[..., 0] - np.float32(second[..., 0])),
        measure(first[..., 1:] - np.float32(second[..., 1:])),
    )
    visible_luma = np.minimum(luma, 2 * measure(curve[first[..., 0]] - curve[second[..., 0]]))
    is_recolored = relation in ("filter", "colorway", "product_color")
    labels[:, cv2.dilate(np.maximum(luma, chroma), np.ones((5, 5))) > MAX_UNCHANGED_DIFFERENCE] = -1
    labels[0, (visible_luma > MIN_VISIBLE_DIFFERENCE) & (not is_recolored)] = 1
    labels[1, chroma > MIN_VISIBLE_DIFFERENCE] = 1 if is_recolored else -1
    if is_recolored and relation != "product_color":
        labels[labels == 0] = -1
    if not has_color:
        labels[1] = 0
    return labels


def extract_example(example, snapshot):
    page, candidate, squares, relation, kind = example
    entry = EntryFeatures(snapshot, candidate.entry)
    if candidate.entry % 12 == 1 and relation is None:  # pairs the query with the most similar other entry
        probes = compute_probes(entry.pyramid, entry.boxes[:1])
        other = EntryFeatures(
            snapshot, search_layouts(snapshot.exclude_rows([entry.row_id]), probes, 1)[0].row_id
        )
        squares = [
            np.dstack([luma, cv2.resize(chroma, luma.shape)])
            for luma, chroma in (other.color_image, entry.color_image)
        ]
        homography = candidate._replace(entry=entry).locate_box(0)
        entry, relation, candidate = (
            other,
            "unrelated",
            candidate._replace(box_index=0, homography=homography),
        )
    elif candidate.entry % 12 == 0:  # stands for a thumbnail of format 1
        entry.color_image = ColorImage(decode_thumbnail(entry.thumbnail), None)
        page = replace(page, chroma=None)
    comparison = compare_content(page.color_image, candidate._replace(entry=entry))
    if comparison is None:
        return None
    labels, (cells, summary) = label_cells(comparison, squares, relation, page), comparison.features
    # A query may rightly lack the area outside the innermost box.
    is_used = comparison.residuals.is_valid & (
        comparison.is_content | (relation is not None) | (kind == "recompressed")
    )
    return (
        (np.float16(cells[:, is_used].T), summary, labels[:, is_used].T, relation, kind)
        if is_used.any()
        else None
    )


def join_inputs(cells, summary):
    return np.hstack([cells, np.broadcast_to(summary, (len(cells), len(summary)))], dtype=np.float32)


def fit_detector(examples, epoch_count):
    rng = np.random.default_rng(0)
    sample = np.vstack([join_inputs(cells[::20], summary) for cells, summary, *_ in examples])
    mean, deviation, cell_count = sample.mean(0), sample.std(0) + 1e-3, examples[0][0].shape[1]
    network, batch_size = Perceptron([len(mean), 48, 24, 2]), 24
    for epoch in range(epoch_count):
        order = rng.permutation(len(examples))
        for start in range(0, len(order), batch_size):
            batch = []
            for cells, summary, labels, *_ in (
                examples[index] for index in order[start : start + batch_size]
            ):
                inputs = (join_inputs(cells, summary) - mean) / deviation
                logits = network.compute_activations(inputs)[-1]
                weights = np.zeros(labels.shape, np.float32)
                for head, label in product((0, 1), (0, 1)):
                    if len(indexes := np.flatnonzero(labels[:, head] == label)):
                        highest = indexes[np.argsort(-logits[indexes, head])[: 2 if label else 3]]
                        weights[highest, head] += 0.5
                        weights[rng.choice(indexes, 3), head] += 0.1 if label else 0.3
                selected = weights.any(1)
                batch.append((inputs[selected], labels[selected] > 0, weights[selected]))
            inputs, labels, weights = map(np.concatenate, zip(*batch, strict=True))
            inputs += 0.1 * rng.standard_normal(
                inputs.shape, np.float32
            )  # regularizes toward unseen degradations
            network.train_step(inputs, labels, weights, 0.006 * (1 - epoch / epoch_count))
    network.absorb_standardization(mean, deviation)
    peaks = np.array(
        [network.compute_activations(join_inputs(*example[:2]))[-1].max(0) for example in examples]
    )
    is_unchanged = np.array([relation is None for *_, relation, _ in examples])
    thresholds = [
        np.quantile(peaks[is_unchanged, head], 1 - rate) for head, rate in enumerate(FALSE_DIFFERENCE_RATES)
    ]
    (first, second, output), biases = network.weights, network.biases
    arrays = {"cell": first[:cell_count], "global": first[cell_count:], "second": second, "output": output}
    arrays |= {
        "hidden_bias": biases[0],
        "second_bias": biases[1],
        "output_bias": np.float32(biases[2] - thresholds),
    }
    return arrays, (peaks > thresholds).any(1)


def collect_examples(args, directory):
    """Return the store of the entries, and for each query its page, alignment, ground truth and kind."""
    paths, collection = (
        list_image_paths(*args.pictures),
        Collection.create(directory / "entries", exist_ok=True),
    )
    store, cache_path = collection._store, directory / "examples.pickle"
    if not cache_path.exists():
        items = (
            Item(index, lambda index=index: make_pair(index, paths, args.seed)[0], {"id": str(index)})
            for index in range(args.count)
        )
        collection.add_many(items)
        examples = map_in_processes(
            partial(simulate_example, paths=paths, seed=args.seed, store=store), range(args.count)
        )
        for query_directory in args.photos:
            for query in QuerySet(query_directory, [query_directory.parent / "originals"]).queries[::2]:
                if len(query.original_ids) == 1:
                    entry_id, page = query.original_ids[0], next(iter_query_pages(query.path))
                    collection.add(query.source_paths[0], entry_id, {"id": entry_id})
                    if candidate := store.read(partial(locate_entry, page=page, entry_id=entry_id)):
                        examples.append((page, candidate, None, None, "real"))
        cache_path.write_bytes(pickle.dumps(list(filter(None, examples))))
    return store, pickle.loads(cache_path.read_bytes())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="keeps the simulated examples for the next run")
    parser.add_argument("--pictures", type=Path, nargs="+", required=True)
    parser.add_argument(
        "--photos",
        type=Path,
        nargs="*",
        default=[],
        help="real queries beside `originals`; every other one is used",
    )
    parser.add_argument("--count", type=int, default=6000)
    parser.add_argument("--epochs", type=int, default=14)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    store, examples = collect_examples(args, args.directory)
    examples = list(
        filter(
            None, map_in_processes(lambda example: store.read(partial(extract_example, example)), examples)
        )
    )
    arrays, is_detected = fit_detector(examples, args.epochs)
    np.savez(WEIGHTS_PATH, **arrays)
    outcomes = defaultdict(list)
    for (_, _, labels, relation, kind), outcome in zip(examples, is_detected, strict=True):
        if relation is None or labels.max() > 0:
            outcomes[f"changed {relation}" if relation else f"unchanged {kind}"].append(outcome)
    for name, values in sorted(outcomes.items()):
        print(f"{name}: {sum(values)} of {len(values)} differ")


if __name__ == "__main__":
    main()
