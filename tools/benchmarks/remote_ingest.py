"""Compare the rate of adding a directory: embedded, through `Client`, and from an S3 server on loopback.

The servers share the cores with the caller. The three alternate, because a machine's speed drifts.
"""

import shutil
from collections import Counter
from contextlib import ExitStack
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory

import fsspec

from qbli_faiss import Collection
from qbli_faiss.client import Client
from tools.arguments import create_parser
from tools.benchmarks.local_s3 import run_s3_server
from tools.benchmarks.local_server import run_server
from tools.benchmarks.measurement import Targets, measure_seconds
from tools.benchmarks.query_sets import list_image_paths

WARM_UP_COUNT, TOKEN = 100, "benchmark"


def _copy_into_parts(paths, bucket_directory, part_count):
    """Return the names of the subdirectories. The first is only for loading the kernels."""
    parts = [paths[:WARM_UP_COUNT], *batched(paths, -(-len(paths) // part_count), strict=False)]
    for number, part in enumerate(parts):
        (directory := bucket_directory / str(number)).mkdir(parents=True)
        for index, path in enumerate(part):
            shutil.copy(path, directory / f"{index:06}{path.suffix}")
    return list(map(str, range(len(parts))))


def main():
    """Run the benchmark."""
    parser = create_parser(__doc__)
    parser.add_argument("image_directories", type=Path, nargs="+")
    parser.add_argument("--parts", type=int, default=2, help="number of `add_many` calls of each kind")
    args, targets, seconds = parser.parse_args(), Targets(), Counter()
    paths = list_image_paths(*args.image_directories)
    with ExitStack() as stack:
        root = Path(stack.enter_context(TemporaryDirectory()))
        names = _copy_into_parts(paths, bucket_directory := root / "s3/scans", args.parts)
        fsspec.config.conf["s3"] = stack.enter_context(run_s3_server(root / "s3"))
        embedded, served, downloaded = (Collection.create(root / name) for name in "abc")
        url, _ = stack.enter_context(run_server(served.path, "--writable", QBLI_WRITE_TOKEN=TOKEN))
        client = stack.enter_context(Client(url, TOKEN))
        runs = {
            "embedded": (embedded, bucket_directory),
            "Client": (client, bucket_directory),
            "S3": (downloaded, "s3://scans"),
        }
        for name in names:
            for label, (target, source) in runs.items():
                seconds[label] += measure_seconds(target.add_many, f"{source}/{name}") * (name != names[0])
        assert len(embedded) == len(served) == len(downloaded) > WARM_UP_COUNT
        print(f"the bucket again: {measure_seconds(downloaded.add_many, 's3://scans'):.1f} s")
    print(
        f"{len(paths):,} images, per second:", {label: round(len(paths) / s) for label, s in seconds.items()}
    )
    targets.check_minimum("Client / embedded", seconds["embedded"] / seconds["Client"], 0.8)
    targets.check_minimum("S3 / embedded", seconds["embedded"] / seconds["S3"], 0.7)
    targets.exit_process()


if __name__ == "__main__":
    main()
