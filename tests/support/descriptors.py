"""Descriptors of the optional methods, computed without a collection."""

import numpy as np

from qbli_faiss.features.extraction import extract_columns
from qbli_faiss.models.settings import Settings

HISTOGRAM_METHODS = ("histogram-median", "histogram-edges", "histogram-laplacian")
VECTOR_METHODS = ("regions", *HISTOGRAM_METHODS)


def compute_descriptor(method, image, **settings):
    _, values = next(extract_columns(image, "image", Settings(step=10, methods=(method,), **settings)))
    return np.frombuffer(values[method], np.float32)
