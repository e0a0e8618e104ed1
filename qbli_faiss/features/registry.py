"""The registry of extractors. Columns, versions, validation and method names derive from it at call time.

To add a method, add an entry to `METHODS`. One with a single-index `DenseVectorSpec` supports distance
search with no further code. Importing this module loads neither numba nor OpenCV.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from qbli_faiss.features.base import FeatureExtractor
from qbli_faiss.features.extractors import (
    ColorMomentsExtractor,
    KeypointExtractor,
    LayoutExtractor,
    RefinedHistogramExtractor,
    SignatureExtractor,
    ThumbnailExtractor,
)
from qbli_faiss.models.column_spec import DenseVectorSpec
from qbli_faiss.models.settings import Settings

if TYPE_CHECKING:
    from qbli_faiss.search.retrievers.base import Retriever


@dataclass(frozen=True)
class Method:
    """An optional method.

    Attributes:
        extractor: Computes the column of the method.
        retriever: A `Retriever` that the `auto` cascade runs if the method is enabled.
    """

    extractor: FeatureExtractor
    retriever: Retriever | None = None


# The columns of every collection.
CORE_EXTRACTORS: tuple[FeatureExtractor, ...] = (
    SignatureExtractor(),
    ThumbnailExtractor(),
    LayoutExtractor(),
)

# Keyed by extractor name. The order is the persisted order of `Settings.methods` and of the columns.
METHODS: dict[str, Method] = {
    method.extractor.name: method
    for method in (
        Method(ColorMomentsExtractor()),
        Method(RefinedHistogramExtractor("median")),
        Method(RefinedHistogramExtractor("edges")),
        Method(RefinedHistogramExtractor("laplacian")),
        Method(KeypointExtractor()),
    )
}


def get_search_methods() -> tuple[str, ...]:
    """Return every valid `method` of a search: the two that need no optional column, then `METHODS`."""
    return ("auto", "signature", *METHODS)


def get_all_extractors() -> dict[str, FeatureExtractor]:
    """Return the extractor of every known column, by column name."""
    core_extractors = {extractor.name: extractor for extractor in CORE_EXTRACTORS}
    return core_extractors | {name: method.extractor for name, method in METHODS.items()}


def get_enabled_extractors(settings: Settings) -> list[FeatureExtractor]:
    """Return the extractors of a collection with `settings`, in column order."""
    return [*CORE_EXTRACTORS, *(METHODS[name].extractor for name in settings.methods)]


def get_vector_specs(settings: Settings) -> dict[str, DenseVectorSpec]:
    """Return the enabled optional methods that support distance search, with their column specs.

    Their "l2" distances are reported as Euclidean, whereas those of signatures are squared.
    """
    specs = {name: METHODS[name].extractor.get_column_spec(settings) for name in settings.methods}
    return {name: spec for name, spec in specs.items() if isinstance(spec, DenseVectorSpec)}
