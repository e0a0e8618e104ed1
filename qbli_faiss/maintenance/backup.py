"""Verified copy of a collection that is in use."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from qbli_faiss.concurrency import ProgressCallback
from qbli_faiss.errors import DamageError
from qbli_faiss.maintenance.check import find_integrity_issues
from qbli_faiss.sharding.manifest import SHARDS_DIRECTORY, ShardManifest
from qbli_faiss.sharding.sharded_store import ShardedStore
from qbli_faiss.storage.filesystem import check_free_space, create_directory_atomically, sync_tree
from qbli_faiss.storage.local_store import LocalStore
from qbli_faiss.storage.snapshot import Snapshot


@dataclass(frozen=True)
class _CopyShardRequest:
    """Copy a local shard into `backup_directory`, or a worker's shard to `backup_key` on that worker."""

    backup_directory: Path
    backup_key: str

    def __call__(self, store: LocalStore, progress: ProgressCallback | None) -> None:
        if store.path.parent.name == SHARDS_DIRECTORY:
            output_directory = self.backup_directory / SHARDS_DIRECTORY
        else:
            output_directory = store.path.parent.with_name(self.backup_key)
        _copy_store(store, output_directory / store.path.name, progress)


def create_backup(
    storage: LocalStore | ShardedStore, destination: Path, progress: ProgressCallback | None
) -> None:
    """Copy a collection to the new directory `destination`, which appears atomically.

    Raises:
        CollectionError: `destination` exists or is inside the collection, or disk space is insufficient.
        DamageError: The copy fails its integrity check.
    """
    if isinstance(storage, LocalStore):
        _copy_store(storage, destination, progress)
        return
    # A rebuild between the copies of two shards would give them different settings.
    with (
        storage.lock_collection(),
        create_directory_atomically(destination, storage.path) as temporary_directory,
    ):
        manifest = ShardManifest(storage.shard_count)
        storage.map_shards(_CopyShardRequest(temporary_directory, manifest.key), progress)
        manifest.save(temporary_directory)


def _copy_store(store: LocalStore, destination: Path, progress: ProgressCallback | None) -> None:
    with create_directory_atomically(destination, store.path) as temporary_directory:
        with store.block_writers() as store_directory:
            check_free_space(temporary_directory, store_directory.read(Snapshot.get_disk_bytes))
            store_directory.copy_to(temporary_directory, progress)
        with ThreadPoolExecutor(1) as executor:  # The check uses the CPU while the sync waits for the disk.
            sync_future = executor.submit(sync_tree, temporary_directory)
            issues = find_integrity_issues(LocalStore(temporary_directory), None)
            sync_future.result()
        if issues:
            problem = issues[0].problem.replace(f"{temporary_directory}/", "")
            raise DamageError(f"{store.path} was not backed up: {problem}", "Run `qbli check --repair`.")
