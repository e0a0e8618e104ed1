"""Time each operation through the library, the CLI, HTTP and the client, in median milliseconds."""

import json
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from itertools import count, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx2
import numpy as np
from PIL import Image
lazy import pillow_heif

from qbli_faiss import Collection
from qbli_faiss.client import Client
from qbli_faiss.evaluation.degradations import degrade
from tools.arguments import create_parser
from tools.benchmarks.ingest import write_large_jpegs
from tools.benchmarks.local_server import run_cli, run_server
from tools.benchmarks.measurement import measure_seconds, print_table_row
from tools.benchmarks.query_sets import list_image_paths

IMAGE_SUFFIXES = ("jpg", "png", "tif", "webp", "avif", "jp2", "gif", "bmp", "pdf", "heic")
METADATA_FILTER = {"bucket": {"$lt": 50}}
ENTRY_ID = "original"
HEADER, REPEAT_COUNTS = "Library / CLI / HTTP / client", (9, 1, 9, 9)
SMALL_ENTRY_COUNT = 100


def _measure_median_ms(call, repeat_count):
    return 1000 * np.median([measure_seconds(call, repeat) for repeat in range(repeat_count)])


def _format_ms(value):
    return f"{value:.{2 if value < 1 else 1 if value < 10 else 0}f}"


def _make_operations(collection, http, client, image_path, fax_path, directory):
    """Map each operation to its call for each interface, which takes the repeat index or is None."""
    path, where, file_indices = collection.path, json.dumps(METADATA_FILTER), count()
    image_bytes, fax_bytes, vector = image_path.read_bytes(), fax_path.read_bytes(), [1.0] * 19

    def send_request(method, url, **options):
        return http.request(method, url, **options).raise_for_status()

    def copy_image():
        return image_path.copy(directory / f"copy{next(file_indices)}{image_path.suffix}")

    # The first call receives the collection or the client.
    operations = {
        "info": (
            lambda target, _: target.info(),
            lambda _: run_cli("info", path),
            lambda _: send_request("GET", "info"),
        ),
        "get": (
            lambda target, _: target.get(ENTRY_ID),
            lambda _: run_cli("get", path, ENTRY_ID),
            lambda _: send_request("GET", f"entries/{ENTRY_ID}"),
        ),
        "list 100, filtered": (
            lambda target, _: list(islice(target.list(where=METADATA_FILTER), 100)),
            lambda _: run_cli("list", path, "--where", where, "--limit", 100),
            lambda _: send_request("GET", "entries", params={"where": where}),
        ),
        "count, filtered": (
            lambda target, _: target.count_entries(where=METADATA_FILTER),
            lambda _: run_cli("count", path, "--where", where),
            lambda _: send_request("POST", "entries/count", json={"where": METADATA_FILTER}),
        ),
        "search a fax page": (
            lambda target, _: target.search(fax_path),
            lambda _: run_cli("search", path, fax_path),
            lambda _: send_request("POST", "search", files={"image": fax_bytes}),
        ),
        "search by signature": (
            lambda target, _: target.search_signature(vector, 50),
            lambda _: run_cli("search", path, image_path, "--method", "signature"),
            lambda _: send_request("POST", "search/signature", json={"vector": vector, "percent": 50}),
        ),
        "like": (
            lambda target, _: target.search_like(ENTRY_ID),
            lambda _: run_cli("like", path, ENTRY_ID),
            lambda _: send_request("POST", "search/like", json={"id": ENTRY_ID}),
        ),
        "compare": (
            lambda target, _: target.compare(image_path, fax_path),
            lambda _: run_cli("compare", image_path, fax_path),
            lambda _: send_request("POST", "compare", files={"a": image_bytes, "b": fax_bytes}),
        ),
        "preview": (
            lambda target, repeat: target.preview(ENTRY_ID, 300 + repeat),
            None,
            lambda repeat: send_request("GET", f"previews/{ENTRY_ID}?side={200 + repeat}"),
        ),
        "add one": (
            lambda target, repeat: target.add(image_bytes, f"{target!r}{repeat}"),
            lambda _: run_cli("add", path, copy_image()),
            lambda repeat: send_request("PUT", f"entries/http{repeat}", files={"image": image_bytes}),
        ),
        "update": (
            lambda target, repeat: target.update(ENTRY_ID, {"repeat": repeat}),
            lambda _: run_cli("update", path, ENTRY_ID, "--metadata", where),
            lambda _: send_request("PUT", f"entries/{ENTRY_ID}", data={"metadata": where}),
        ),
        "remove": (
            lambda target, repeat: target.remove(f"{target!r}{repeat}"),
            lambda repeat: run_cli("remove", path, directory / f"copy{repeat}{image_path.suffix}"),
            lambda repeat: send_request("DELETE", f"entries/http{repeat}"),
        ),
    }
    return {
        name: (partial(call, collection), cli_call, http_call, partial(call, client))
        for name, (call, cli_call, http_call) in operations.items()
    }


def _make_maintenance_operations(collection, directory):
    """Each is timed once, through the library: the CLI adds only its startup time."""
    return {
        "rebuild": collection.rebuild,
        "check": collection.check,
        "backup": partial(collection.backup, directory / "backup"),
        "export": partial(collection.export, directory / "export"),
        "import": partial(Collection.import_from, directory / "export", directory / "import"),
    }


def _report_latency_by_size(collection_paths, image_path, fax_path):
    table = defaultdict(list)
    for collection_path in collection_paths:
        with ExitStack() as stack:
            directory = Path(stack.enter_context(TemporaryDirectory()))
            Collection.open(collection_path, readonly=True).backup(directory / "copy")
            collection = stack.enter_context(Collection.open(directory / "copy"))
            table[HEADER].append(f"{len(collection):,} entries")
            collection.add(image_path, ENTRY_ID, {"bucket": 0})
            url, _ = stack.enter_context(run_server(collection.path, "--writable", QBLI_WRITE_TOKEN="token"))
            http = stack.enter_context(
                httpx2.Client(base_url=url, headers={"Authorization": "Bearer token"}, trust_env=False)
            )
            client = stack.enter_context(Client(url, "token"))
            for name, calls in _make_operations(
                collection, http, client, image_path, fax_path, directory
            ).items():
                latencies = (
                    _format_ms(_measure_median_ms(call, repeat_count)) if call else "-"
                    for call, repeat_count in zip(calls, REPEAT_COUNTS, strict=True)
                )
                table[name].append(" / ".join(latencies))
            for name, call in _make_maintenance_operations(collection, directory).items():
                table[name].append(f"{1000 * measure_seconds(call):,.0f}")
    for name, cells in table.items():
        print_table_row(name, *cells)


def _report_latency_by_format(image_paths, directory):
    def measure_file(path):
        """Use a new collection, because each further copy of the image would be verified too."""
        with TemporaryDirectory() as collection_path, Collection.create(collection_path) as collection:
            collection.add_many(image_paths[:SMALL_ENTRY_COUNT])
            add_ms = _measure_median_ms(lambda repeat: collection.add(path.read_bytes(), repeat), 3)
            collection.remove_many([1, 2])
            return add_ms, _measure_median_ms(lambda _: collection.search(path), 3)

    pillow_heif.register_heif_opener()
    large_image = Image.open(write_large_jpegs(image_paths, directory, 1)[0])
    print_table_row("Format", "Add, 0.1 MP", "Search", "Add, 12 MP", "Search")
    for suffix in IMAGE_SUFFIXES:
        latencies = []
        for image in (large_image.resize((365, 274)), large_image):
            image.save(path := directory / f"image.{suffix}", speed=10, enc_params={"preset": "ultrafast"})
            latencies += measure_file(path)
        print_table_row(suffix, *(f"{latency:,.0f}" for latency in latencies))


def main():
    """Run the benchmark."""
    parser = create_parser(__doc__)
    parser.add_argument("image_directory", type=Path)
    parser.add_argument("collection_paths", type=Path, nargs="*", help="larger collections; copies are timed")
    args = parser.parse_args()
    image_path, *other_paths = list_image_paths(args.image_directory)
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        Collection.create(directory / "small").add_many(other_paths[:SMALL_ENTRY_COUNT])
        fax = degrade(Image.open(image_path), "page", np.random.default_rng(1)).image
        fax.save(fax_path := directory / "fax.tif", compression="group4", dpi=(204, 98))
        for command, path in (("add", image_path), ("search", fax_path)):
            seconds = measure_seconds(
                run_cli, command, directory / "cold", path, NUMBA_CACHE_DIR=directory_name
            )
            print(f"first {command} after an install: {seconds:.1f} s")
        _report_latency_by_size([directory / "small", *args.collection_paths], image_path, fax_path)
        (directory / "images").mkdir()
        _report_latency_by_format(other_paths, directory / "images")


if __name__ == "__main__":
    main()
