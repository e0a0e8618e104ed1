"""The evaluation loop: runs labeled queries through each method and collects metrics and misses."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from qbli_faiss.collection import Collection
from qbli_faiss.concurrency import ProgressCallback, map_ordered, resolve_worker_count
from qbli_faiss.errors import ArgumentError, ImageError, QbliError, SourceError
from qbli_faiss.evaluation.baselines import BASELINES
from qbli_faiss.evaluation.datasets import (
    FAMILY_CLASS,
    ORIGINAL_SIZE,
    LabeledQuery,
    QueryImage,
    open_family_collection,
    read_answer_key,
    simulate_page_queries,
    simulate_queries,
)
from qbli_faiss.evaluation.degradations import CORE_KINDS, DEGRADATIONS, validate_kind
from qbli_faiss.evaluation.metrics import QueryOutcome, RetrievalMetrics, compute_metrics
from qbli_faiss.evaluation.synthetic.pages import PAGE_RENDERERS
from qbli_faiss.features.registry import get_search_methods
from qbli_faiss.imaging import decode
from qbli_faiss.imaging.blank_pages import decode_query_pages
from qbli_faiss.ingest.originals import OriginalLoader
from qbli_faiss.models.entry import PathLike
from qbli_faiss.models.reports import Failure
from qbli_faiss.models.results import Hit
from qbli_faiss.search.scope import VERIFYING_METHODS

MAX_RANK = 10
MAX_BASELINE_ENTRIES = 20_000  # Baseline features stay in memory; `pixel` takes 64 KB per entry.
_MAX_MISSES_PER_CLASS = 3  # Retained for each method.
_MISS_PREVIEW_SIZE = 260  # Long side, in pixels.
_ENTRIES_PER_PAGE = 20  # Of `sample`, for the classes in `PAGE_RENDERERS`.
_ALL_CLASSES = "all"


@dataclass(frozen=True)
class Miss:
    """A query whose original is not ranked first, or that another entry matches."""

    method: str
    query: LabeledQuery
    preview: Image.Image
    wrong_hit: Hit | None


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`.

    Attributes:
        entries: Number of entries in the collection.
        simulated: Whether the queries are simulated, rather than read from an answer key.
        figures: Metrics per method and class, and for the class "all" if there are several.
        failures: Originals and queries that could not be read.
        misses: The first few misses of each method and class.
    """

    entries: int
    simulated: bool
    figures: tuple[RetrievalMetrics, ...]
    failures: tuple[Failure, ...]
    misses: tuple[Miss, ...] = field(repr=False)

    def to_json(self) -> dict[str, Any]:
        """Return a JSON-serializable dict, without the misses. The `kind` field has the key "class"."""
        rows = [
            {"class" if name == "kind" else name: value for name, value in asdict(row).items()}
            for row in self.figures
        ]
        failures = [failure.to_json() for failure in self.failures]
        return {"entries": self.entries, "simulated": self.simulated, "figures": rows, "failures": failures}


def evaluate(
    collection: Collection,
    *,
    methods: Iterable[str] = (),
    classes: Iterable[str] = CORE_KINDS,
    sample: int = 100,
    seed: int = 1,
    answer_key: PathLike | None = None,
    load: OriginalLoader | None = None,
    workers: int | None = None,
    progress: ProgressCallback | None = None,
) -> Evaluation:
    """Measure search methods on simulated copies of the collection's images, or on an answer key.

    Args:
        collection: The collection to search. Simulation and baselines read its originals.
        methods: Search methods and baselines. Defaults to every method of the collection.
        classes: The degradations and kinds of page to simulate, and "family" for generated siblings.
        sample: Maximum number of entries to degrade.
        seed: Seed of the sampling and the degradations.
        answer_key: A CSV or JSON Lines file of real queries, which replace the simulated ones.
        load: Loader of originals, as in `Collection.original`.
        workers: Number of threads.
        progress: Called after each query with the completed count and the total count.

    Raises:
        ArgumentError: An argument is invalid, or a baseline is requested above `MAX_BASELINE_ENTRIES`.
        SourceError: The answer key is invalid, or the collection has no images to degrade.
    """
    method_names = list(dict.fromkeys(methods)) or ["auto", "signature", *collection.settings.methods]
    validate_names(method_names, kinds := list(classes))
    if sample < 1 or seed < 0:
        raise ArgumentError(f"sample must be at least 1 and seed at least 0, not {sample=} and {seed=}")
    queries: Iterable[LabeledQuery]
    if answer_key is None:
        copy_kinds = [kind for kind in kinds if kind in DEGRADATIONS]
        page_kinds = [kind for kind in kinds if kind in PAGE_RENDERERS]
        page_count = -(-sample // _ENTRIES_PER_PAGE)
        queries = chain(
            simulate_queries(collection, copy_kinds, sample, seed, load),
            simulate_page_queries(collection, page_kinds, page_count, seed, load),
        )
        query_count = min(sample, len(collection)) * len(copy_kinds) + page_count * len(page_kinds)
    else:
        queries = read_answer_key(collection, Path(answer_key))
        query_count = len(queries)
    evaluator = _Evaluator(collection, method_names, load, worker_count := resolve_worker_count(workers))
    evaluation = evaluator.run_queries(queries, query_count, progress, is_simulated=answer_key is None)
    if answer_key is not None or FAMILY_CLASS not in kinds:
        return evaluation
    with open_family_collection(collection, sample, seed, load) as (families, family_queries):
        search_methods = [method for method in method_names if method not in BASELINES]
        evaluator = _Evaluator(families, search_methods, None, worker_count)
        family_evaluation = evaluator.run_queries(
            family_queries, len(family_queries), progress, is_simulated=True
        )
    figures = (row for row in family_evaluation.figures if row.kind != _ALL_CLASSES)
    return replace(
        evaluation,
        figures=(*evaluation.figures, *figures),
        misses=evaluation.misses + family_evaluation.misses,
    )


def validate_names(methods: Iterable[str], classes: Iterable[str]) -> None:
    """Raise `ArgumentError` for an unknown method or class."""
    known_methods = [*get_search_methods(), *BASELINES]
    for method in methods:
        if method not in known_methods:
            raise ArgumentError(f"method must be one of {', '.join(known_methods)}, not {method!r}")
    for kind in classes:
        validate_kind(kind, [*DEGRADATIONS, *PAGE_RENDERERS, FAMILY_CLASS])


class _BaselineIndex:
    """In-memory features of every original, for each requested baseline."""

    def __init__(
        self, collection: Collection, methods: Sequence[str], load: OriginalLoader | None, worker_count: int
    ) -> None:
        self._entry_ids: list[str] = []
        self._features: dict[str, NDArray[Any]] = {}
        if not methods:
            return
        if len(collection) > MAX_BASELINE_ENTRIES:
            raise ArgumentError(
                f"baseline {methods[0]!r} supports up to {MAX_BASELINE_ENTRIES:,} entries, "
                f"not {len(collection):,}"
            )

        def extract_features(entry_id: str) -> list[NDArray[Any]]:
            picture = next(decode(collection.original(entry_id, ORIGINAL_SIZE, load=load)))
            return [BASELINES[method].extract_features(picture) for method in methods]

        self._entry_ids = [entry.id for entry in collection if entry.width]
        columns = zip(*map_ordered(extract_features, self._entry_ids, worker_count), strict=True)
        self._features = {method: np.stack(column) for method, column in zip(methods, columns, strict=False)}

    def rank_entries(self, method: str, image: QueryImage) -> list[Hit]:
        page = next(decode_query_pages(image, ORIGINAL_SIZE))
        distances = BASELINES[method].compute_distances(self._features[method], page)
        return [
            Hit(self._entry_ids[index], {}, distance=float(distances[index]))
            for index in np.argsort(distances)[:MAX_RANK]
        ]


type _Measurements = dict[str, tuple[QueryOutcome, Miss | None]]  # Keyed by method.


class _Evaluator:
    def __init__(
        self, collection: Collection, methods: Sequence[str], load: OriginalLoader | None, worker_count: int
    ) -> None:
        self._collection = collection
        self._methods = methods
        self._worker_count = worker_count
        baseline_methods = [method for method in methods if method in BASELINES]
        self._baseline_index = _BaselineIndex(collection, baseline_methods, load, worker_count)

    def run_queries(
        self,
        queries: Iterable[LabeledQuery],
        query_count: int,
        progress: ProgressCallback | None,
        *,
        is_simulated: bool,
    ) -> Evaluation:
        outcomes: dict[str, dict[str, list[QueryOutcome]]] = {
            method: defaultdict(list) for method in self._methods
        }
        misses: dict[tuple[str, str], list[Miss]] = defaultdict(list)
        failures: dict[str, Failure] = {}
        results = map_ordered(self._run_query, queries, self._worker_count)
        for completed_count, (query, measurements) in enumerate(results, 1):
            if isinstance(measurements, QbliError):
                failures[query.name] = Failure(query.name, measurements)
            else:
                for method, (outcome, miss) in measurements.items():
                    outcomes[method][query.kind].append(outcome)
                    if miss and len(misses[method, query.kind]) < _MAX_MISSES_PER_CLASS:
                        misses[method, query.kind].append(miss)
            if progress:
                progress(completed_count, query_count)
        metrics = []
        for method, outcomes_by_kind in outcomes.items():
            metrics += [compute_metrics(method, kind, group) for kind, group in outcomes_by_kind.items()]
            if len(outcomes_by_kind) > 1:
                metrics.append(compute_metrics(method, _ALL_CLASSES, list(chain(*outcomes_by_kind.values()))))
        sorted_misses = sorted(chain(*misses.values()), key=lambda miss: self._methods.index(miss.method))
        return Evaluation(
            len(self._collection),
            is_simulated,
            tuple(metrics),
            tuple(failures.values()),
            tuple(sorted_misses),
        )

    def _run_query(self, query: LabeledQuery) -> tuple[LabeledQuery, _Measurements | QbliError]:
        try:
            image = query.load_image()
            if image is None:
                return query, {}
            # The loader references the decoded original, which a retained miss must not keep in memory.
            query = replace(query, load_image=lambda: None)
            return query, {method: self._measure_method(method, query, image) for method in self._methods}
        except (ImageError, SourceError) as error:
            return query, error

    def _measure_method(
        self, method: str, query: LabeledQuery, image: QueryImage
    ) -> tuple[QueryOutcome, Miss | None]:
        collection, start_time = self._collection, time.thread_time()
        hits = (
            self._baseline_index.rank_entries(method, image)
            if method in BASELINES
            else collection.search(image, MAX_RANK, method=method)
        )
        cpu_time_ms = 1000 * (time.thread_time() - start_time)
        original_ids = set(query.original_ids)
        rank = next((rank for rank, hit in enumerate(hits[:MAX_RANK], 1) if hit.id in original_ids), None)
        if method in VERIFYING_METHODS:
            predicted_ids = {hit.id for hit in hits if hit.match}
            negative_hits = (
                collection.search(image, 1, method=method, exclude=original_ids) if original_ids else hits
            )
            has_false_match = any(hit.match for hit in negative_hits)
        else:
            predicted_ids = {hit.id for hit in hits[: len(original_ids)]}
            has_false_match = None
        outcome = QueryOutcome(
            rank=rank,
            original_count=len(original_ids),
            predicted_count=len(predicted_ids),
            true_positive_count=len(predicted_ids & original_ids),
            has_false_match=has_false_match,
            cpu_time_ms=cpu_time_ms,
            predictions=[(score, id in original_ids) for id, score in _get_best_scores(hits, method).items()],
        )
        wrong_matches = [hit for hit in hits if hit.match and hit.id not in original_ids]
        if not wrong_matches and (rank == 1 or not original_ids):
            return outcome, None
        page_number = hits[0].page if hits and hits[0].page else 1
        page = next(page for page in decode(image, colour=True) if page.page >= page_number)
        return outcome, Miss(
            method, query, page.scaled(_MISS_PREVIEW_SIZE), next(chain(wrong_matches, hits), None)
        )


def _get_best_scores(hits: Sequence[Hit], method: str) -> dict[str, float]:
    """An entry can be a hit for several pictures of a page."""
    scores: dict[str, float] = {}
    for hit in hits:
        score = hit.score or 0 if method in VERIFYING_METHODS else -(hit.distance or 0)
        scores[hit.id] = max(score, scores.get(hit.id, score))
    return scores
