"""Fit the match classifier, starting from its current weights.

Every query is searched twice, once with its original excluded, and each scored candidate becomes an example.
The search depends on the logits, so run this again after a fit that changed them much.
"""

import argparse
import pickle
from functools import partial
from pathlib import Path

import numpy as np

from qbli_faiss.search.cascade import SearchCascade
from qbli_faiss.search.config import CascadeConfig
from qbli_faiss.search.context import PageContext
from qbli_faiss.search.preprocessing import iter_query_pages
from qbli_faiss.verification import classifier
from qbli_faiss.verification.config import VerificationConfig
from tools.benchmarks.query_sets import QuerySet, map_in_processes
from tools.training.perceptron import Perceptron

WEIGHTS_PATH = Path(classifier.__file__).with_name("classifier.npz")
FALSE_MATCH_RATE = 0.003  # of the searches with no original: a margin under the target of 0.005
MIN_ALIGNED_CORRELATION = 0.2  # an original below this was not aligned, and is no positive example
# Without early rejection, the previous weights do not select the new examples.
CONFIG = CascadeConfig(verification=VerificationConfig(early_reject_logit=-np.inf))


def score_candidates(snapshot, page):
    context = PageContext(snapshot, page)
    SearchCascade(context, CONFIG).run_stages()
    return [result for result in context.results if result.features is not None]


def collect_examples(query, snapshot):
    """Return the features of the best alignment of each original, and those of each negative candidate."""
    page, row_ids = (
        [*iter_query_pages(query.path)][-1],
        [snapshot.get_row_id(one) for one in query.original_ids],
    )
    others = snapshot.exclude_rows(row_ids)
    negatives = score_candidates(others, page)
    if any(result.logit > -3 for result in negatives):
        # What matches the clean original is a duplicate or a sibling, which verdicts deal with.
        related_rows = {
            r.row_id
            for path in query.source_paths
            for r in score_candidates(others, next(iter_query_pages(path)))
            if r.logit > 1
        }
        negatives = [result for result in negatives if result.row_id not in related_rows]
    positives = {
        (result.row_id, result.candidate.inliers is None): result.features
        for result in sorted(
            score_candidates(snapshot, page) if row_ids else [], key=lambda result: result.logit
        )
        if result.row_id in row_ids and result.edge_correlation > MIN_ALIGNED_CORRELATION
    }
    return list(positives.values()), [result.features for result in negatives]


def fit_weights(examples, epoch_count=20):
    positives, negatives = (
        np.array([features for example in examples for features in example[n]]) for n in (0, 1)
    )
    inputs, rng = np.r_[positives, negatives], np.random.default_rng(0)
    labels = (np.arange(len(inputs)) < len(positives))[:, None]
    mean, deviation, initial = (
        inputs.mean(0),
        inputs.std(0) + 1e-3,
        classifier.load_weights(WEIGHTS_PATH.name),
    )
    network = Perceptron([*initial["hidden"].shape, 1])
    network.weights = [initial["hidden"] * deviation[:, None], initial["output"][:, None].copy()]
    network.biases = [
        initial["hidden_bias"] + mean @ initial["hidden"],
        initial["output_bias"].reshape(1).copy(),
    ]
    for epoch in range(epoch_count):
        for batch in np.array_split(rng.permutation(len(inputs)), 1 + len(inputs) // 256):
            noisy = (inputs[batch] - mean) / deviation + 0.1 * rng.standard_normal(
                (len(batch), len(mean)), np.float32
            )
            network.train_step(noisy, labels[batch], 1, 0.001 * (1 - epoch / epoch_count), 0.02)
    network.absorb_standardization(mean, deviation)

    def predict_logits(features):
        return network.compute_activations(np.array(features))[-1][:, 0]

    highest = [predict_logits(features).max() if features else -np.inf for _, features in examples]
    threshold = np.quantile(highest, 1 - FALSE_MATCH_RATE, method="higher")
    matched_count = np.sum(predict_logits(positives) > threshold)
    print(f"{len(negatives):,} negatives; {matched_count:,} of {len(positives):,} match; {threshold=:.2f}")
    (hidden, output), (hidden_bias, output_bias) = network.weights, network.biases
    return {
        "hidden": hidden,
        "hidden_bias": hidden_bias,
        "output": output[:, 0],
        "output_bias": np.float32(output_bias[0] - threshold),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="keeps the collection and the examples for the next run")
    parser.add_argument("--pictures", type=Path, nargs="+", required=True)
    parser.add_argument("--queries", type=Path, required=True, help="the output of generate_queries")
    parser.add_argument(
        "--photos", type=Path, nargs="*", default=[], help="real queries; every other one is used"
    )
    args = parser.parse_args()
    if not (cache_path := args.directory / "examples.pickle").exists():
        query_set = QuerySet(args.queries, args.pictures)
        store = query_set.build_collection(args.directory, methods=["keypoints"])._store
        queries = query_set.queries + [
            query for path in args.photos for query in QuerySet(path, args.pictures).queries[::2]
        ]
        cache_path.write_bytes(
            pickle.dumps(
                map_in_processes(lambda query: store.read(partial(collect_examples, query)), queries)
            )
        )
    np.savez(WEIGHTS_PATH, **fit_weights(pickle.loads(cache_path.read_bytes())))


if __name__ == "__main__":
    main()
