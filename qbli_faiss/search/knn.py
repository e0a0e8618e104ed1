"""The distance methods: k-nearest-neighbor search without verification."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qbli_faiss.errors import ArgumentError, MissingEntryError
from qbli_faiss.features.registry import get_vector_specs
from qbli_faiss.models.results import Hit, SearchResult
from qbli_faiss.models.search_options import SearchOptions
from qbli_faiss.models.settings import SIGNATURES, validate_vectors
from qbli_faiss.schema import load_settings
from qbli_faiss.search.postprocessing import select_hits
from qbli_faiss.search.scope import VERIFYING_METHODS
from qbli_faiss.storage.protocols import SnapshotReader

REPRESENTATIVE_PERCENT = 50  # the black percentage at which stored entries are compared


@dataclass(frozen=True)
class Probe:
    """A query vector, and the index of a column that it is searched in."""

    column: str
    index: int
    vector: NDArray[np.float32]


def search_nearest(
    snapshot: SnapshotReader,
    probe: Probe,
    options: SearchOptions,
    page: int | None = None,
    picture: int | None = None,
) -> list[Hit]:
    """Return the hits nearest to `probe`, labeled with the query `page` and `picture`."""
    spec = get_vector_specs(load_settings(snapshot)).get(probe.column)
    is_euclidean = spec is not None and spec.metric == "l2"
    convert_distance = math.sqrt if is_euclidean else float
    max_distance = math.inf if options.max_distance is None else options.max_distance
    if options.max_fraction is not None:
        largest_distance = convert_distance(
            snapshot.compute_max_distance(probe.column, probe.index, probe.vector)
        )
        max_distance = min(max_distance, options.max_fraction * largest_distance)

    def fetch_hits(k: int) -> list[Hit]:
        neighbors = snapshot.search_vectors(probe.column, probe.index, probe.vector, k, exact=options.exact)
        entries = snapshot.get_entries([row_id for _, row_id in neighbors])
        return [
            Hit(entry.id, entry.metadata, entry.source, distance, page, picture)
            for entry, (raw_distance, _) in zip(entries, neighbors, strict=True)
            if (distance := convert_distance(raw_distance)) <= max_distance
        ]

    return select_hits(fetch_hits, options)


def search_signature(
    vector: ArrayLike, percent: float, options: SearchOptions, snapshot: SnapshotReader
) -> SearchResult:
    """Search the signature index of the black percentage `percent`."""
    settings = load_settings(snapshot)
    query = validate_vectors(vector, settings.shape[1:]).astype(np.float32)
    probe = Probe(SIGNATURES, settings.get_percent_index(percent), query)
    return SearchResult(tuple(search_nearest(snapshot, probe, options)))


def search_like(id: str, options: SearchOptions, snapshot: SnapshotReader) -> SearchResult:
    """Search for the other entries nearest to the stored entry `id`."""
    if options.method in VERIFYING_METHODS:
        raise ArgumentError(f"search_like needs a distance method, not {options.method}")
    if (row_id := snapshot.get_row_id(id)) is None:
        raise MissingEntryError.for_id(snapshot.name, id)
    other_entries = snapshot.exclude_rows([row_id])
    is_signature = options.method == "signature"
    column, index = (
        (SIGNATURES, load_settings(snapshot).get_percent_index(REPRESENTATIVE_PERCENT))
        if is_signature
        else (options.method, 0)
    )
    if not is_signature and snapshot.get_entries([row_id])[0].width is None:
        raise ArgumentError(f"{id}: was added as signatures, so it has no {options.method}")
    return SearchResult(
        tuple(
            search_nearest(
                other_entries, Probe(column, index, snapshot.get_vector(column, index, row_id)), options
            )
        )
    )
