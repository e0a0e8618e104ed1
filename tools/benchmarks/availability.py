"""Measure the latency of small searches beside a 1,000-page upload and 100 stalled uploads."""

import socket
import time
from contextlib import ExitStack
from io import BytesIO
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import httpx2
import numpy as np
from PIL import Image

from qbli_faiss import Collection
from qbli_faiss.evaluation.degradations import degrade
from tools.arguments import create_parser
from tools.benchmarks.local_server import list_process_tree, run_server
from tools.benchmarks.measurement import Targets
from tools.benchmarks.query_sets import list_image_paths

PAGE_COUNT, STALLED_COUNT, QUERY_COUNT, MAX_LATENCY_RATIO = 1000, 100, 100, 3
TOKEN = "benchmark"


def encode_document(paths, rng):
    """Return a TIFF file of simulated fax pages."""
    copies = filter(None, (degrade(Image.open(path).convert("RGB"), "letter", rng) for path in paths))
    first_page, *pages = islice(cycle(copy.image for copy in copies), PAGE_COUNT)
    first_page.save(buffer := BytesIO(), "TIFF", save_all=True, append_images=pages, compression="group4")
    return buffer.getvalue()


def start_upload(url, method, path, content, *, is_stalled=False):
    """Send a request, or half of it, and return the socket without reading a response."""
    request = httpx2.Request(
        method, url + path, files={"image": content}, headers={"Authorization": f"Bearer {TOKEN}"}
    )
    headers = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    connection, body = socket.create_connection(("127.0.0.1", urlsplit(url).port)), request.read()
    connection.sendall(
        f"{method} /{path} HTTP/1.1\r\n{headers}\r\n".encode() + body[: len(body) >> is_stalled]
    )
    return connection


def measure_p95_ms(client, queries):
    latencies = []
    for content in queries:
        start = time.perf_counter()
        client.post("search", files={"image": content}).raise_for_status()
        latencies.append(time.perf_counter() - start)
    return 1000 * np.percentile(latencies, 95)


def measure_cpu_percent(processes):
    for process in processes:
        process.cpu_percent()
    time.sleep(1)
    return sum(process.cpu_percent() for process in processes)


def has_response(connection):
    try:
        return bool(connection.recv(1, socket.MSG_DONTWAIT))
    except BlockingIOError:
        return False


def main():
    """Run the benchmark."""
    parser = create_parser(__doc__)
    parser.add_argument("image_directory", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    args, targets = parser.parse_args(), Targets()
    rng = np.random.default_rng(args.seed)
    paths = rng.permutation(list_image_paths(args.image_directory))[:2000].tolist()
    queries, document = [path.read_bytes() for path in paths[:QUERY_COUNT]], encode_document(paths[-20:], rng)
    with TemporaryDirectory() as directory:
        with Collection.create(directory) as collection:
            collection.add_many(paths)
        with (
            run_server(directory, "--writable", QBLI_WRITE_TOKEN=TOKEN) as (url, server),
            httpx2.Client(base_url=url, trust_env=False, timeout=60) as client,
        ):
            measure_p95_ms(client, queries)
            for method, path in (("POST", "search"), ("PUT", "entries/book")):
                idle_ms = measure_p95_ms(client, queries)
                with ExitStack() as stack:
                    for _ in range(STALLED_COUNT):
                        stack.enter_context(start_upload(url, "POST", "search", queries[0], is_stalled=True))
                    upload = stack.enter_context(start_upload(url, method, path, document))
                    loaded_ms = measure_p95_ms(client, queries)
                    assert not has_response(upload), "the upload ended before the searches"
                label = f"{method}: p95 of {loaded_ms:.1f} ms / {idle_ms:.1f} ms when idle"
                targets.check_maximum(label, loaded_ms / idle_ms, MAX_LATENCY_RATIO)
                time.sleep(1)
                cpu_percent = measure_cpu_percent(list_process_tree(server))
                targets.check_maximum(f"{method}: CPU % one second after the disconnection", cpu_percent, 5)
    targets.exit_process()


if __name__ == "__main__":
    main()
