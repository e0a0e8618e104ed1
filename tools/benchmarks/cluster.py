"""Time adding to and searching a sharded collection, with a Dask cluster on loopback."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from qbli_faiss import Collection, Item, query_signature
from tools.arguments import create_parser
from tools.benchmarks.ingest import write_large_jpegs
from tools.benchmarks.local_cluster import LocalCluster
from tools.benchmarks.measurement import Targets, measure_seconds, print_table_row
from tools.benchmarks.query_sets import list_image_paths

SHARD_COUNTS = (2, 8, 32)
QUERY_COUNT = 140
LARGE_IMAGE_COUNT = 1200


def _measure_add_rates(directory, worker_count, workloads):
    """Yield images per second for each workload. Workers are pinned; the caller and scheduler are not."""
    with LocalCluster(directory, pin_workers=True) as cluster:
        cluster.start_workers(*range(worker_count))
        for name, items in workloads.items():
            with Collection.create(directory / name, shards=2, scheduler=cluster.address) as collection:
                for offset in (0, 1):
                    collection.add_many(
                        Item(f"warm-up {item.id}", item.image) for item in items[offset:600:4]
                    )
                yield len(items) / measure_seconds(collection.add_many, items)


def _check_add_scaling(directory, image_paths, targets):
    (directory / "large").mkdir()
    large_paths = write_large_jpegs(image_paths, directory / "large", 8)
    workloads = {
        "input images": [Item(str(path), path) for path in image_paths],
        "12 MP JPEGs": [
            Item(str(index), large_paths[index % len(large_paths)]) for index in range(LARGE_IMAGE_COUNT)
        ],
    }
    rates = [list(_measure_add_rates(directory / f"{count} workers", count, workloads)) for count in (1, 2)]
    for name, one_worker_rate, two_worker_rate in zip(workloads, *rates, strict=True):
        label = f"{name}: {two_worker_rate:.0f}/s on two workers / {one_worker_rate:.0f}/s on one"
        targets.check_minimum(label, two_worker_rate / one_worker_rate, 1.7)


def _measure_latency_ms(search, argument_tuples):
    """Return the lower mean of two runs."""
    return 1000 * min(
        np.mean([measure_seconds(search, *arguments) for arguments in argument_tuples]) for _ in range(2)
    )


def _report_search_latency(directory, image_paths, query_paths):
    signatures = list(map(query_signature, query_paths))

    def print_latency(label, collection):
        auto_ms = _measure_latency_ms(collection.search, [(path,) for path in query_paths])
        print_table_row(label, auto_ms, f"{_measure_latency_ms(collection.search_signature, signatures):.2f}")

    print_table_row("Shards", "auto, ms", "search_signature, ms")
    with Collection.create(directory / "unsharded") as collection:
        collection.add_many(image_paths)
        collection.rebuild()
        collection.export(directory / "export")
        print_latency("None", collection)
    with LocalCluster(directory / "cluster") as cluster:
        cluster.start_workers(0, 1)
        for shard_count in SHARD_COUNTS:
            path = directory / str(shard_count)
            with Collection.import_from(directory / "export", path, shards=shard_count) as collection:
                collection.rebuild()
                print_latency(f"{shard_count}, in one process", collection)
            key = json.loads((path / "shards.json").read_text())["key"]
            for shard_index, shard_directory in enumerate(sorted((path / "shards").iterdir())):
                worker_directory = cluster.directory / f"worker{shard_index % 2}" / key
                worker_directory.mkdir(parents=True, exist_ok=True)
                shard_directory.move_into(worker_directory)
            with Collection.open(path, scheduler=cluster.address) as collection:
                print_latency(f"{shard_count}, on two workers", collection)


def main():
    """Run the benchmark."""
    parser = create_parser(__doc__)
    parser.add_argument("image_directory", type=Path)
    parser.add_argument("query_directory", type=Path)
    parser.add_argument("--parts", default="build,search", help="default: %(default)s")
    args, targets = parser.parse_args(), Targets()
    image_paths, query_paths = list_image_paths(args.image_directory), list_image_paths(args.query_directory)
    with TemporaryDirectory() as directory:
        if "build" in args.parts:
            _check_add_scaling(Path(directory), image_paths, targets)
        if "search" in args.parts:
            query_paths = query_paths[:: max(1, len(query_paths) // QUERY_COUNT)]
            _report_search_latency(Path(directory), image_paths, query_paths)
    targets.exit_process()


if __name__ == "__main__":
    main()
