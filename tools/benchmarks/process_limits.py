"""Write, search, export and import a collection of many shards under default process limits. Linux only."""

import resource
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from qbli_faiss import Collection
from qbli_faiss.sharding.manifest import MAX_SHARD_COUNT, compute_shard_index
from qbli_faiss.storage.transaction import MAX_PENDING_ROWS_PER_COMMIT
from tools.arguments import create_parser

DEFAULT_DESCRIPTOR_LIMIT = 1024


def measure_usage():
    """Return this process's file descriptor count, memory map count and address space in GiB."""
    process_directory = Path("/proc/self")
    page_count = int((process_directory / "statm").read_text().split()[0])
    return {
        "descriptors": len(list((process_directory / "fd").iterdir())),
        "maps": (process_directory / "maps").read_bytes().count(b"\n"),
        "address_space_gib": page_count * resource.getpagesize() >> 30,
    }


def _generate_ids(prefix, shard_count):
    """Return ids that make one commit write a segment in every shard."""
    ids_by_shard, index = [[] for _ in range(shard_count)], 0
    while min(map(len, ids_by_shard)) <= MAX_PENDING_ROWS_PER_COMMIT:
        entry_id, index = f"{prefix}-{index}", index + 1
        ids_by_shard[compute_shard_index(entry_id, shard_count)].append(entry_id)
    return [entry_id for ids in ids_by_shard for entry_id in ids[: MAX_PENDING_ROWS_PER_COMMIT + 1]]


def run_limits_test(directory, shard_count, segment_count, step):
    """Search every index of every segment, and return the usage with a second collection also open."""
    with Collection.create(directory / "collection", shards=shard_count, step=step) as collection:
        for segment_index in range(segment_count):
            ids = _generate_ids(segment_index, shard_count)
            signatures = np.random.default_rng(segment_index).random((len(ids), *collection.settings.shape))
            collection.add_signatures(ids, signatures)
        assert collection.info().segments == shard_count * segment_count
        collection.export(directory / "export")
        with Collection.import_from(directory / "export", directory / "copy", shards=shard_count) as copy:
            assert len(copy) == len(collection)
            for signature, percent in zip(signatures[0], collection.settings.percents, strict=True):
                assert collection.search_signature(signature, percent, 1)[0].id == ids[0]
            return measure_usage()


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--shards", type=int, default=MAX_SHARD_COUNT)
    parser.add_argument("--segments", type=int, default=3, help="in each shard; at most 7")
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (DEFAULT_DESCRIPTOR_LIMIT, DEFAULT_DESCRIPTOR_LIMIT))
    with TemporaryDirectory() as directory:
        print(run_limits_test(Path(directory), arguments.shards, arguments.segments, step=1))


if __name__ == "__main__":
    main()
