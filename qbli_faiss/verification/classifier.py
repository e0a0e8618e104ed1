"""The match classifier: a perceptron with one hidden layer, fitted by `tools.training.fit_classifier`."""

from functools import cache
from importlib.resources import files
from math import log, tanh

import numpy as np

from qbli_faiss.geometry.array_types import FloatArray

# A larger collection holds more chance agreements, so the threshold rises with the log of its size.
# At a million entries, a slope of 0.5 loses 33 of 2,230 tuning matches, and saves at most 1 false in 400.
CALIBRATED_ENTRY_COUNT, LOGIT_PER_LOG_ENTRY_COUNT = 10_000, 0.1
MATCH_SCORE = 0.5


@cache
def load_weights(file_name: str) -> dict[str, FloatArray]:
    """Return the arrays of a weights file of this package."""
    with files(__package__).joinpath(file_name).open("rb") as file, np.load(file) as arrays:
        return dict(arrays)


def predict_match_logit(features: FloatArray, entry_count: int) -> float:
    """Return the logit that the entry is the original, in a collection of `entry_count`. A match has >= 0."""
    weights = load_weights("classifier.npz")
    hidden = np.maximum(features @ weights["hidden"] + weights["hidden_bias"], 0)
    logit = float(hidden @ weights["output"] + weights["output_bias"])
    return logit - LOGIT_PER_LOG_ENTRY_COUNT * log(max(1, entry_count / CALIBRATED_ENTRY_COUNT))


def compute_score(logit: float, edge_correlation: float) -> float:
    """Map a logit to 0..1. Among certain matches, a higher `edge_correlation` scores higher."""
    if logit < 0:
        return MATCH_SCORE * (1 + tanh(logit / 8))
    return MATCH_SCORE + (1 - MATCH_SCORE) * min(logit / 3, 1) * (1 + min(max(edge_correlation, 0), 1)) / 2
