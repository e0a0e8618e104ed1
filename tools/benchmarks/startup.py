"""Time a cold create, add and search with keypoints, and warm adds and searches, against a baseline."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.benchmarks.measurement import Targets
from tools.benchmarks.query_sets import list_image_paths

PROGRAM = """
import json, sys, time
from qbli_faiss import Collection

directory, originals, queries, repeat_count = json.load(sys.stdin)
add_seconds, search_seconds = [], []
for repeat in range(repeat_count):
    with Collection.create(f"{directory}/{repeat}", methods=["keypoints"]) as collection:
        start = time.process_time()
        collection.add_many(originals, workers=1)
        add_seconds.append(time.process_time() - start)
        start = time.process_time()
        list(collection.search_many(queries, workers=1))
        search_seconds.append(time.process_time() - start)
print(json.dumps([min(add_seconds), min(search_seconds)]))
"""


def run_workload(checkout, cache_directory, originals, queries, repeat_count):
    """Return the process's wall time, and the best CPU time of adding and of searching, in seconds."""
    environment = os.environ | {"PYTHONPATH": str(checkout), "NUMBA_CACHE_DIR": cache_directory}
    with tempfile.TemporaryDirectory() as directory:
        arguments = json.dumps([directory, originals, queries, repeat_count], default=str)
        start = time.perf_counter()
        command = [sys.executable, "-c", PROGRAM]
        output = subprocess.check_output(command, input=arguments, text=True, cwd=directory, env=environment)
        return time.perf_counter() - start, *json.loads(output)


def main():
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", type=Path, help="a checkout of the release to compare with")
    parser.add_argument("originals", type=Path)
    parser.add_argument("queries", type=Path, nargs="+")
    arguments = parser.parse_args()
    originals, queries = list_image_paths(arguments.originals), list_image_paths(*arguments.queries)

    def measure_checkout(checkout):
        with tempfile.TemporaryDirectory() as cache_directory:
            cold_seconds, *_ = run_workload(checkout, cache_directory, originals[:20], queries[:3], 1)
            run_workload(checkout, cache_directory, originals[:20], queries[::10], 1)
            cold_runs_done.wait()
            _, *warm_seconds = run_workload(checkout, cache_directory, originals, queries, 3)
        print(f"{checkout.name}: cold {cold_seconds:.1f} s, warm add and search {warm_seconds} CPU s")
        return cold_seconds, *warm_seconds

    # Each checkout runs on one thread. Running them together exposes both to the same machine load.
    cold_runs_done = threading.Barrier(2)
    with ThreadPoolExecutor(2) as executor:
        checkouts = (arguments.baseline.resolve(), Path(__file__).resolve().parents[2])
        timings = list(executor.map(measure_checkout, checkouts))
    targets = Targets()
    for name, limit, baseline, current in zip(
        ("cold start", "warm add", "warm search"), (0.4, 1, 1), *timings, strict=True
    ):
        targets.check_maximum(f"{name}, relative to the baseline", current / baseline, limit)
    targets.exit_process()


if __name__ == "__main__":
    main()
