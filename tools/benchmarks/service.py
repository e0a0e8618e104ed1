"""Load-test the service with 16 clients on loopback."""

import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import numpy as np
import uvloop

from qbli_faiss import Collection
from tools.arguments import create_parser
from tools.benchmarks.local_server import list_process_tree, run_cli, run_server
from tools.benchmarks.measurement import Targets, get_anonymous_mb, measure_seconds
from tools.benchmarks.query_sets import list_image_paths

CLIENT_COUNT = 16
QUERY_COUNT = 1400
REPEAT_COUNT = 3


def _encode_request(path):
    part_header = f'--cut\r\nContent-Disposition: form-data; name="image"; filename="{path.name}"\r\n\r\n'
    body = part_header.encode() + path.read_bytes() + b"\r\n--cut--\r\n"
    header = "POST /search HTTP/1.1\r\nHost: localhost\r\nContent-Type: multipart/form-data; boundary=cut\r\n"
    return f"{header}Content-Length: {len(body)}\r\n\r\n".encode() + body


def _send_requests(url, requests):
    """Return the count of each status. The clients use raw streams, as they share the server's cores."""
    status_counts, pending_requests = Counter(), iter(requests)

    async def run_client():
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
        for request in pending_requests:
            writer.write(request)
            header = await reader.readuntil(b"\r\n\r\n")
            await reader.readexactly(int(header.partition(b"content-length:")[2].split()[0]))
            status_counts[int(header.split()[1])] += 1
        writer.close()

    async def run_clients():
        await asyncio.gather(*(run_client() for _ in range(CLIENT_COUNT)))

    uvloop.run(run_clients())
    return status_counts


def _add_and_rebuild(collection_path, image_paths):
    for batch in batched(image_paths, 200, strict=False):
        run_cli("add", collection_path, *batch)
    run_cli("rebuild", collection_path, "--metric", "l2")


def _check_throughput(collection, url, query_paths, requests, targets):
    timings = [
        (
            measure_seconds(lambda: list(collection.search_many(query_paths))),
            measure_seconds(_send_requests, url, requests),
        )
        for _ in range(REPEAT_COUNT)
    ]
    library_rate, http_rate = len(query_paths) / np.min(timings, 0)
    print(f"queries per second: search_many {library_rate:.0f}, HTTP {http_rate:.0f}")
    targets.check_minimum("HTTP / search_many, throughput", http_rate / library_rate, 0.95)


def main():
    """Run the benchmark."""
    parser = create_parser(__doc__)
    parser.add_argument("image_directory", type=Path)
    parser.add_argument("query_directory", type=Path)
    parser.add_argument(
        "--soak", type=int, default=20_000, help="number of requests during adds and a rebuild"
    )
    args, targets = parser.parse_args(), Targets()
    all_paths = list_image_paths(args.query_directory)
    query_paths = [
        all_paths[index] for index in np.random.default_rng(0).permutation(len(all_paths))[:QUERY_COUNT]
    ]
    unqueried_paths = [path for path in all_paths if path not in query_paths][:2000]
    requests = list(map(_encode_request, query_paths))
    status_counts, memory_mb = Counter(), []
    with TemporaryDirectory() as directory, Collection.create(directory) as collection:
        collection.add_many(list_image_paths(args.image_directory))
        with run_server(directory) as (url, server), ThreadPoolExecutor(1) as executor:
            _check_throughput(collection, url, query_paths, requests, targets)
            if not args.soak:
                targets.exit_process()
            writes = executor.submit(_add_and_rebuild, directory, unqueried_paths)
            for indices in np.array_split(np.arange(args.soak), 10):
                status_counts += _send_requests(url, (requests[index % len(requests)] for index in indices))
                memory_mb.append(sum(get_anonymous_mb(process.pid) for process in list_process_tree(server)))
            assert writes.done(), f"the requests ended before the writes: increase --soak from {args.soak}"
            writes.result()
    print("anonymous MB after each tenth of the requests:", *map(round, memory_mb))
    request_count = status_counts.total()
    targets.check_maximum(f"failures in {request_count:,} requests", request_count - status_counts[200], 0)
    targets.check_maximum("memory at the end / after 30% of the requests", memory_mb[-1] / memory_mb[2], 1.1)
    targets.exit_process()


if __name__ == "__main__":
    main()
