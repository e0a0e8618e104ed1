"""Find the original of a faxed, photocopied, thumbnailed or photographed picture.

The exports are lazy imports, so importing the package loads neither FAISS nor numba.
"""

from qbli_faiss import opencv_threads  # noqa: F401  # It must observe every later fork.
from qbli_faiss.errors import (
    ArgumentError,
    CollectionError,
    DamageError,
    ImageError,
    MissingEntryError,
    PruneRefusedError,
    QbliError,
    ServiceError,
    ShardError,
    SourceError,
    UnreadPicturesError,
)
lazy from qbli_faiss.collection import Collection
lazy from qbli_faiss.features.signature_api import query_signature, signatures
lazy from qbli_faiss.models.duplicates import DuplicateEntry
lazy from qbli_faiss.models.entry import Entry, Item
lazy from qbli_faiss.models.reports import AddReport, CheckReport, Failure, RebuildReport
lazy from qbli_faiss.models.results import (
    Difference,
    Hit,
    ImageComparison,
    SearchResult,
    SeenPicture,
    Verdict,
)
lazy from qbli_faiss.search.pairwise import compare_images

__version__ = "0.2.0"

__all__ = [
    "AddReport",
    "ArgumentError",
    "CheckReport",
    "Collection",
    "CollectionError",
    "DamageError",
    "Difference",
    "DuplicateEntry",
    "Entry",
    "Failure",
    "Hit",
    "ImageComparison",
    "ImageError",
    "Item",
    "MissingEntryError",
    "PruneRefusedError",
    "QbliError",
    "RebuildReport",
    "SearchResult",
    "SeenPicture",
    "ServiceError",
    "ShardError",
    "SourceError",
    "UnreadPicturesError",
    "Verdict",
    "compare_images",
    "query_signature",
    "signatures",
]
