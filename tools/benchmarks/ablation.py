"""Measure what each stage of the cascade contributes: matched recall in percent, and CPU time."""

import argparse
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

from qbli_faiss.search.config import CASCADES, CascadeConfig
from tools.benchmarks.measurement import compute_percent, print_table_row
from tools.benchmarks.query_sets import QuerySet, map_in_processes


def iter_configs():
    """Yield the default configuration, then one without verdicts, and one without each stage."""
    default = CascadeConfig()
    yield "All stages", default
    yield "Without verdicts", replace(default, rerankers=())
    for omitted in default.stages:
        stages = tuple(stage for stage in default.stages if stage is not omitted)
        yield f"Without `{omitted.name}`", replace(default, stages=stages)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pictures", type=Path, nargs="+", required=True)
    parser.add_argument("--queries", type=Path, required=True)
    parser.add_argument("--classes", default="fax,turned,framed,crop,page,photo,detail")
    args = parser.parse_args()
    query_set, class_names = QuerySet(args.queries, args.pictures), args.classes.split(",")
    queries = [query for query in query_set.queries if query.class_name in class_names]

    def run_query(query):
        start = time.process_time()
        hit = collection.search(query.path, 1)[0]
        return query.class_name, hit.match and hit.id in query.original_ids, time.process_time() - start

    print_table_row("Configuration", *class_names, "CPU ms")
    with TemporaryDirectory() as directory:
        collection = query_set.build_collection(directory)
        for name, config in iter_configs():
            with patch.dict(CASCADES, auto=config):
                outcomes = map_in_processes(run_query, queries)
            recalls = (
                compute_percent([is_hit for kind, is_hit, _ in outcomes if kind == c]) for c in class_names
            )
            mean_ms = 1000 * np.mean([seconds for *_, seconds in outcomes])
            print_table_row(name, *(f"{value:.1f}" for value in (*recalls, mean_ms)))


if __name__ == "__main__":
    main()
