"""Run timed searches with a collection or a baseline, and check them against the ground truth."""

import time
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from qbli_faiss import Hit
from tools.benchmarks.baselines import HIT_COUNT, INDEX_FACTORIES
from tools.benchmarks.query_sets import Query, map_in_processes

NEGATIVE_CLASSES = ("absent", "text")  # The general classes of queries that have no original.


@dataclass(frozen=True)
class QueryResult:
    """The result of one timed search.

    Attributes:
        query: The query and its ground truth.
        cpu_ms: The CPU time, including decoding.
        top_ids: The id of the first hit for each picture in the query, best first.
        hits: All hits. A baseline's have only an id and a score.
    """

    query: Query
    cpu_ms: float
    top_ids: list[str]
    hits: tuple


def make_search_function(collection, method="auto"):
    """Return a function from a query path to `(top_ids, hits)`."""

    def search_file(path):
        hits, top_ids = collection.search(path, method=method).hits, {}
        for hit in hits:
            top_ids.setdefault(hit.picture, hit.id)
        return list(top_ids.values()), hits

    return search_file


def make_baseline_search_function(name, paths_by_id):
    """Index the images with a baseline, and return a function like that of `make_search_function`."""
    entry_ids, index = list(paths_by_id), INDEX_FACTORIES[name](list(paths_by_id.values()))

    def search_file(path):
        (scores, labels), hits = index.search_file(path), {}
        for position in np.argsort(-scores, None, "stable"):
            if (label := labels.flat[position]) >= 0:
                hits.setdefault(label, Hit(entry_ids[label], {}, score=float(scores.flat[position])))
        best_hits = tuple(hits.values())[:HIT_COUNT]
        return [hit.id for hit in best_hits[:1]] or [None], best_hits

    return search_file


def run_queries(search_file, queries):
    """Return a `QueryResult` for each query, using every core."""

    def run_query(query):
        start = time.process_time()
        top_ids, hits = search_file(query.path)
        return QueryResult(query, 1000 * (time.process_time() - start), top_ids, hits)

    return map_in_processes(run_query, queries)


def group_by_class(results):
    """Map each query class to its results."""
    results_by_class = defaultdict(list)
    for result in results:
        results_by_class[result.query.class_name].append(result)
    return dict(results_by_class)


def check_hits(result):
    """Return whether each outlined original was found or, without outlines, whether the first hit is one."""
    query = result.query
    found_flags = [id in result.top_ids[: max(1, len(query.outlines))] for id in query.original_ids]
    return found_flags if query.outlines else [any(found_flags)]
