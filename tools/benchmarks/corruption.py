"""Flip one random bit at a time in a small collection, and count the flips that go undetected.

Each trial runs its queries in one forked process, and `check` in another. The trials cycle through three
distributions: any byte, any file and then any of its bytes, and any nonzero byte of a catalog.
"""

import json
import os
import random
import signal
import traceback
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from qbli_faiss import Collection, Item, QbliError
from tools.arguments import create_parser

TRIAL_TIMEOUT_SECONDS = 60
SEGMENT_ENTRY_COUNT, ENTRY_COUNT = 20, 22
FAILURE_NAMES = (
    "changed result, check passed",
    "query error, check passed",
    "query crash, check passed",
    "tracebacks",
    "check crashes",
)


def _make_image(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (12, 12, 3), np.uint8)
    return Image.fromarray(pixels).resize((128, 128), Image.Resampling.BICUBIC)


def _create_collection(path, shard_count):
    """Create a collection that has segments, deleted rows and pending rows."""
    items = [
        Item(f"scans/{seed}.png", _make_image(seed), {"title": f"Vase {seed}", "year": 1700 + seed})
        for seed in range(ENTRY_COUNT)
    ]
    with Collection.create(path, step=10, shards=shard_count) as collection:
        collection.add_many(items[:SEGMENT_ENTRY_COUNT], workers=1)
        collection.rebuild()
        collection.remove("scans/3.png")
        collection.add_many(items[SEGMENT_ENTRY_COUNT:], workers=1)


def _run_queries(path):
    with Collection.open(path, readonly=True) as collection:
        entries, query_signature = list(collection), np.zeros(collection.settings.shape[1])
        results = [
            collection.info(),
            entries,
            [collection.get(entry.id) for entry in entries],
            [[entry.id for entry in collection.list(where=other.metadata)] for other in entries],
            [entry.id for entry in collection.list(text="vase")],
        ]
        for percent in collection.settings.percents:
            results.append(collection.search_signature(query_signature, percent, ENTRY_COUNT).to_json())
        for seed in (1, ENTRY_COUNT - 1):
            results.append(collection.search(_make_image(seed), 1).to_json())
        results.append(collection.search(_make_image(2), 1, method="keypoints").to_json())
    return repr(results)


def _run_check(path):
    with Collection.open(path) as collection:
        return collection.check().ok


def _run_in_child(function, path):
    """Return the status ("returned", "error", "traceback" or "crash") and the result of `function(path)`."""
    read_descriptor, write_descriptor = os.pipe()
    if not (process_id := os.fork()):
        try:
            signal.alarm(TRIAL_TIMEOUT_SECONDS)
            try:
                outcome = "returned", function(path)
            except QbliError as error:
                outcome = "error", str(error)
            except Exception:
                outcome = "traceback", traceback.format_exc()
            with os.fdopen(write_descriptor, "w") as pipe:
                json.dump(outcome, pipe)
        finally:
            os._exit(0)
    os.close(write_descriptor)
    with os.fdopen(read_descriptor) as pipe:
        output = pipe.read()
    exit_code = os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
    return ("crash", exit_code) if exit_code else tuple(json.loads(output))


def _sample_byte(contents, trial_index, rng):
    paths = list(contents)
    if trial_index % 3 == 2:
        path = rng.choice([path for path in paths if path.suffix == ".mdb"])
        return path, int(rng.choice(np.flatnonzero(np.frombuffer(contents[path], np.uint8))))
    [path] = rng.choices(paths, None if trial_index % 3 else [len(contents[path]) for path in paths])
    return path, rng.randrange(len(contents[path]))


def _write_byte(path, offset, value):
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([value]), offset)


def run_bit_flip_test(directory, trial_count, seed, shard_count=None):
    """Return the counts of the outcomes. Those of `FAILURE_NAMES` should be zero."""
    collection_path, rng = directory / "collection", random.Random(seed)
    _create_collection(collection_path, shard_count)
    expected_outcome = "returned", _run_queries(collection_path)
    assert _run_in_child(_run_queries, collection_path) == expected_outcome
    assert _run_in_child(_run_check, collection_path) == ("returned", True)
    paths = sorted(path for path in collection_path.rglob("*") if path.is_file() and path.stat().st_size)
    contents, counts = {path: path.read_bytes() for path in paths}, Counter(dict.fromkeys(FAILURE_NAMES, 0))
    for trial_index in range(trial_count):
        (path, offset), bit = _sample_byte(contents, trial_index, rng), rng.randrange(8)
        _write_byte(path, offset, contents[path][offset] ^ 1 << bit)
        query, check = (
            _run_in_child(_run_queries, collection_path),
            _run_in_child(_run_check, collection_path),
        )
        _write_byte(path, offset, contents[path][offset])
        effect = "changed result" if query[0] == "returned" else f"query {query[0]}"
        effect = "same result" if query == expected_outcome else effect
        verdict = "passed" if check == ("returned", True) else "failed"
        names = [f"{effect}, check {verdict}", f"flips in {path.suffix} files"]
        names += ["tracebacks"] * ("traceback" in (query[0], check[0])) + ["check crashes"] * (
            check[0] == "crash"
        )
        counts.update(names)
        if set(names) & set(FAILURE_NAMES):
            print(f"{path}, {offset=}, {bit=}: {names}\n{str(query[1])[-600:]}\n{check[1]}", flush=True)
    return counts


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--flips", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shards", type=int)
    arguments = parser.parse_args()
    with TemporaryDirectory() as directory:
        counts = run_bit_flip_test(Path(directory), arguments.flips, arguments.seed, arguments.shards)
    for name, count in sorted(counts.items()):
        print(f"{count:6,}  {name}")
    raise SystemExit(any(counts[name] for name in FAILURE_NAMES))


if __name__ == "__main__":
    main()
