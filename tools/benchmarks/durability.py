"""Check that no acknowledged write is lost when writers are killed at random times, or the disk is full."""

import json
import os
import random
import shutil
import signal
import tarfile
import time
import traceback
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from qbli_faiss import Collection, CollectionError, Item, signatures
from qbli_faiss.schema import change_methods
from qbli_faiss.sharding.commit_log import LOG_FILE_NAME
from qbli_faiss.sharding.manifest import compute_shard_index
from tools.arguments import create_parser
from tools.benchmarks.measurement import Targets

FORMAT_1_ARCHIVE = Path(__file__).parents[2] / "tests/compatibility/format_1.tar.xz"
OPERATION_WEIGHTS = {"add": 6, "remove": 2, "rebuild": 1}
SHARDED_OPERATION_WEIGHTS = {"add": 2, "remove": 1, "rebuild": 3}
SHARD_COUNT = 3

# Throughout, `model` is the expected content of the collection: entry id to the seed of its image.


def _make_image(seed):
    return np.random.default_rng(seed).integers(0, 256, (24, 24), np.uint8)


def _load_original(entry):
    return _make_image(entry.metadata["seed"])


def _sample_operation(model, rng, weights=OPERATION_WEIGHTS):
    """Return an operation name and its argument."""
    name = rng.choices(list(weights), list(weights.values()))[0]
    if name == "add":
        return name, {str(rng.randrange(300)): rng.getrandbits(40) for _ in range(rng.choice([1, 3, 12, 30]))}
    if name == "remove":
        return name, rng.sample(sorted(model), min(len(model), rng.choice([1, 20])))
    return name, rng.choice(
        [
            {},
            {"metric": rng.choice(["l1", "l2"])},
            {"levels": rng.choice([4, 5, 6])},
            {"methods": ["keypoints"], "refresh": rng.random() < 0.5},
            {"drop_methods": ["keypoints"]},
        ]
    )


def _apply_to_collection(collection, name, argument):
    if name == "add":
        items = (Item(entry_id, _make_image(seed), {"seed": seed}) for entry_id, seed in argument.items())
        collection.add_many(items, workers=1)
    elif name == "remove":
        collection.remove_many(argument)
    else:
        collection.rebuild(**argument, load=_load_original, workers=1)


def _apply_to_model(model, name, argument):
    if name == "remove":
        return {entry_id: seed for entry_id, seed in model.items() if entry_id not in argument}
    return model | argument if name == "add" else model


def _apply_to_settings(settings, name, argument):
    if name != "rebuild":
        return settings
    settings = change_methods(settings, argument.get("methods", ()), argument.get("drop_methods", ()))
    return replace(settings, **{key: argument[key] for key in argument.keys() & {"metric", "levels"}})


def _get_settings(path):
    with Collection.open(path, readonly=True) as collection:
        return collection.settings


def _get_rebuild_phase(path):
    """Return how far the two-phase commit of a sharded collection had come."""
    try:
        record = json.loads((path / "shards/000" / LOG_FILE_NAME).read_text())
    except FileNotFoundError:
        return None
    return "committed" if record["is_committed"] else "uncommitted"


def _wait_for_commit(path, delay_seconds):
    """Aim at the installation of prepared stores, which is too short for random delays to hit."""
    deadline = time.monotonic() + 2
    while time.monotonic() < deadline:
        if _get_rebuild_phase(path) == "committed" and any(path.glob("shards/*/prepared")):
            break
        time.sleep(0.001)
    time.sleep(delay_seconds)


def _read_verified_contents(path, rng):
    with Collection.open(path, readonly=True) as collection:
        assert (report := collection.check()).ok, report
        contents = {entry.id: entry.metadata["seed"] for entry in collection}
        for entry_id in rng.sample(sorted(contents), min(5, len(contents))):
            vector = signatures(_make_image(contents[entry_id]), levels=collection.settings.levels, step=10)[
                4
            ]
            hits = collection.search_signature(vector, 50, 1)
            assert [(hit.id, hit.distance) for hit in hits] == [(entry_id, 0)]
    return contents


def _write_until_killed(path, model, weights, rng, log_operation):
    collection = Collection.open(path)
    while True:
        operation = _sample_operation(model, rng, weights)
        log_operation(operation)
        _apply_to_collection(collection, *operation)
        model = _apply_to_model(model, *operation)


def _run_and_kill_writer(write, wait_before_kill, rng):
    """Fork `write(log_operation)`, kill it after `wait_before_kill()`, and return its logged operations.

    Logging an operation also acknowledges the previous one.
    """
    read_descriptor, write_descriptor = os.pipe()
    if not (child_pid := os.fork()):
        try:
            write(lambda operation: os.write(write_descriptor, json.dumps(operation).encode() + b"\n"))
            os._exit(0)
        except KeyboardInterrupt:
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    os.close(write_descriptor)
    with os.fdopen(read_descriptor) as log:
        first_line = log.readline()
        wait_before_kill()
        if rng.random() < 0.25:
            os.kill(child_pid, signal.SIGINT)
            time.sleep(0.1)
        os.kill(child_pid, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]) != 1, "the writer raised an exception"
        return list(map(json.loads, [first_line, *log]))


def _load_kernels(directory):
    """Load the kernels before the forks."""
    with TemporaryDirectory(dir=directory) as path, Collection.create(path, step=10) as collection:
        collection.add(_make_image(0))


def _select_shard(model, shard_index, shard_count):
    return {id: seed for id, seed in model.items() if compute_shard_index(id, shard_count) == shard_index}


def run_kill_test(directory, kill_count, seed=1, shard_count=None):
    """Kill `kill_count` successive writers of one collection.

    Returns:
        The number of kills that lost a write or a change of settings, and the count of interrupted
        operations by name.
    """
    path, rng = Path(directory) / f"killed-{shard_count}", random.Random(seed)
    model, loss_count, interruption_counts = {}, 0, Counter()
    weights = SHARDED_OPERATION_WEIGHTS if shard_count else OPERATION_WEIGHTS
    Collection.create(path, step=10, shards=shard_count).close()
    settings = _get_settings(path)
    _load_kernels(directory)
    for _ in range(kill_count):
        write = partial(_write_until_killed, path, model, weights, random.Random(rng.random()))
        if shard_count and rng.random() < 0.4:
            wait = partial(_wait_for_commit, path, rng.uniform(0, 0.01))
        else:
            wait = partial(time.sleep, rng.uniform(0, 0.3))
        *acknowledged_operations, (name, argument) = _run_and_kill_writer(write, wait, rng)
        for operation in acknowledged_operations:
            model, settings = _apply_to_model(model, *operation), _apply_to_settings(settings, *operation)
        contents, completed_model = _read_verified_contents(path, rng), _apply_to_model(model, name, argument)
        if name == "add":  # SIGINT commits the part of a batch that was already extracted.
            is_intact = all(
                contents.get(entry_id) in (model.get(entry_id), completed_model.get(entry_id))
                for entry_id in contents | completed_model
            )
        else:  # A commit is atomic within a shard.
            selectors = [
                partial(_select_shard, shard_index=index, shard_count=shard_count or 1)
                for index in range(shard_count or 1)
            ]
            is_intact = all(
                select(contents) in (select(model), select(completed_model)) for select in selectors
            )
        allowed_settings = (settings, _apply_to_settings(settings, name, argument))
        model, settings = contents, _get_settings(path)
        loss_count += not (is_intact and settings in allowed_settings)
        if allowed_settings[0] != allowed_settings[1]:
            phase = _get_rebuild_phase(path)
            name = f"settings change, {phase}" if phase else "settings change"
        interruption_counts[name] += 1
    with Collection.open(path) as collection:
        collection.rebuild()
    for store_path in sorted(path.glob("shards/*")) or [path]:
        assert _get_settings(store_path) == settings, f"{store_path} has other settings"
        leftovers = [*sorted(store_path.glob("segments/*"))[1:], *store_path.glob("*prepared*")]
        assert not leftovers, f"orphan files were not deleted: {leftovers}"
    return loss_count, interruption_counts


def _migrate_collection(path, name, log_operation):
    with Collection.open(path) as collection:
        log_operation(name)
        if name == "add":
            collection.add(_make_image(0), "new")
        else:
            collection.rebuild(metric="l2")
        log_operation("finished")


def _read_migration_state(path, query):
    """Return the entries, and the ids and distances of a signature search."""
    with Collection.open(path, readonly=True) as collection:
        assert (report := collection.check()).ok, report
        hits = collection.search_signature(query, 50, 100)
        return list(collection), {hit.id: round(hit.distance, 3) for hit in hits}


def run_migration_kill_test(directory, kill_count, seed=1):
    """Kill the first write to each of `kill_count` copies of collections that release 0.1.0 wrote.

    Returns:
        The number of kills after which a copy is in neither its initial nor its final state, or does not
        reach the final one on a second attempt; and the count of kills by operation and resulting formats.
    """
    directory, rng, query = Path(directory) / "migration", random.Random(seed), np.zeros(19)
    with tarfile.open(FORMAT_1_ARCHIVE) as archive:
        prefixes = ("collections/plain", "collections/sharded")
        archive.extractall(directory, (member for member in archive if member.name.startswith(prefixes)))
    _load_kernels(directory)
    cases = list(product(sorted(directory.glob("collections/*")), ["add", "rebuild"]))
    loss_count, interruption_counts = 0, Counter()
    for case_index, (source, name) in enumerate(cases[:kill_count]):
        reference = shutil.copytree(source, directory / f"reference-{case_index}")
        initial_state, timestamps = _read_migration_state(reference, query), []
        _migrate_collection(
            reference, name, lambda _, timestamps=timestamps: timestamps.append(time.monotonic())
        )
        final_state = _read_migration_state(reference, query)
        for _ in range(case_index, kill_count, len(cases)):
            path = shutil.copytree(source, directory / "killed")
            # A forked writer is slower than the reference, and a rebuild migrates in its first commits.
            delay_seconds = 2 * (timestamps[1] - timestamps[0]) * rng.random() ** (1 if name == "add" else 3)
            operations = _run_and_kill_writer(
                partial(_migrate_collection, path, name), partial(time.sleep, delay_seconds), rng
            )
            is_finished = "finished" in operations
            is_intact = _read_migration_state(path, query) in (
                final_state,
                *[initial_state] * (not is_finished),
            )
            with Collection.open(path, readonly=True) as collection:
                outcome = "finished" if is_finished else f"left format {collection.info().format_version}"
            _migrate_collection(path, name, lambda _: None)
            loss_count += not (is_intact and _read_migration_state(path, query) == final_state)
            interruption_counts[f"{source.name} {name}, {outcome}"] += 1
            shutil.rmtree(path)
    return loss_count, interruption_counts


def run_full_disk_test(directory, write_count=300, seed=1):
    """Fill the file system of `directory` to a random level before each write.

    Returns:
        The number of lost writes, and the number of writes that raised `CollectionError`.
    """
    path, filler_path, rng = Path(directory) / "full", Path(directory) / "filler", random.Random(seed)
    collection, model, loss_count, error_count = Collection.create(path, step=10), {}, 0, 0
    for _ in range(write_count):
        filler_path.unlink(missing_ok=True)
        stats, remaining_bytes = os.statvfs(directory), int(10 ** rng.uniform(3, 6.8))
        filler_path.write_bytes(bytes(max(0, stats.f_bavail * stats.f_frsize - remaining_bytes)))
        operation = _sample_operation(model, rng)
        try:
            _apply_to_collection(collection, *operation)
            model = _apply_to_model(model, *operation)
        except CollectionError:
            error_count += 1
        loss_count += _read_verified_contents(path, rng) != model
    return loss_count, error_count


def main():
    """Run the stress tests."""
    parser = create_parser(__doc__)
    parser.add_argument(
        "--kills",
        type=int,
        default=200,
        help="number of writers to kill: 40%% unsharded, 40%% sharded, 20%% migrating",
    )
    parser.add_argument(
        "--small-disk",
        metavar="DIR",
        type=Path,
        help="directory on a file system of a few tens of MB, such as a tmpfs, which will be filled",
    )
    args, targets = parser.parse_args(), Targets()
    sharded_count, migration_count = args.kills * 2 // 5, args.kills // 5
    for name, run_test, kill_count in (
        ("unsharded", run_kill_test, args.kills - sharded_count - migration_count),
        ("sharded", partial(run_kill_test, shard_count=SHARD_COUNT), sharded_count),
        ("migration", run_migration_kill_test, migration_count),
    ):
        with TemporaryDirectory() as directory:
            loss_count, interruption_counts = run_test(directory, kill_count)
        description = (
            f"{name}: kills that lost a write, of {kill_count} {dict(sorted(interruption_counts.items()))}"
        )
        targets.check_maximum(description, loss_count, 0)
    if args.small_disk:
        with TemporaryDirectory(dir=args.small_disk) as directory:
            loss_count, error_count = run_full_disk_test(directory)
        targets.check_minimum("writes that failed on a full disk", error_count, 1)
        targets.check_maximum("writes lost on a full disk", loss_count, 0)
    targets.exit_process()


if __name__ == "__main__":
    main()
