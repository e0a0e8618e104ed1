"""Fill the kernel cache by running every method on the bundled photographs."""

from tempfile import TemporaryDirectory

import numpy as np

from qbli_faiss.collection import Collection
from qbli_faiss.evaluation.datasets import list_sample_images
from qbli_faiss.evaluation.degradations import degrade
from qbli_faiss.features.registry import METHODS
from qbli_faiss.storage.columns.quantized_search import compile_sign_scan


def compile_kernels() -> None:
    """Call every kernel once, so that no later add or search waits for the compiler."""
    paths, rng = list_sample_images(), np.random.default_rng(0)
    with (
        TemporaryDirectory() as directory,
        Collection.create(directory, methods=METHODS) as collection,
    ):
        collection.add_many(paths)
        original = collection.original(str(paths[0]), 512)
        for method in ("signature", *METHODS):
            collection.search(original, method=method)
        for kind in ("page", "photo", "fax", "framed"):
            if query := degrade(original, kind, rng):
                collection.search(query.image)
                collection.search(query.image, exclude=[str(paths[0])])  # A miss runs every stage.
        collection.search(np.tri(256, dtype=bool))  # A binary miss retrieves more candidates.
    compile_sign_scan()
