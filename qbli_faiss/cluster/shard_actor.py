"""Worker side of the cluster: lists, creates and serves the shards in the worker's shard directory."""

import asyncio
import os
import pickle
import socket
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import psutil

from qbli_faiss.cluster.wire_format import serialize_message
from qbli_faiss.errors import CollectionError, ShardError
from qbli_faiss.sharding.manifest import MAX_SHARD_COUNT, format_shard_name
from qbli_faiss.sharding.operations import CreateStoreRequest, ShardRequest
from qbli_faiss.sharding.shard_store import ShardStore
from qbli_faiss.storage.local_store import is_store

SHARD_DIRECTORY_VARIABLE = "QBLI_SHARD_DIR"
NETWORK_FILE_SYSTEM_PREFIXES = (
    "nfs",
    "cifs",
    "smb",
    "afs",
    "ceph",
    "glusterfs",
    "lustre",
    "gpfs",
    "beegfs",
    "sshfs",
    "s3fs",
)


class ShardInventory(NamedTuple):
    """The shards of one collection that a worker can open."""

    shard_location: str  # "host:directory"; equal for workers that use the same directory on one host
    shard_indices: list[int]


def list_shards(key: str) -> ShardInventory | None:
    """Return this worker's shards of the collection `key`, or None if it has no shard directory."""
    if not os.environ.get(SHARD_DIRECTORY_VARIABLE):
        return None
    root_directory = _get_root_directory()
    shard_paths = (root_directory / key).glob("[0-9][0-9][0-9]")
    shard_indices = [int(path.name) for path in shard_paths if is_store(path)]
    return ShardInventory(f"{socket.gethostname()}:{root_directory}", shard_indices)


def create_shards(key: str, shard_indices: list[int], request: CreateStoreRequest) -> None:
    """Create empty shards of the collection `key` on this worker.

    Raises:
        CollectionError: The shard directory is on a network file system.
    """
    _check_local_file_system(_get_root_directory())
    for shard_index in shard_indices:
        request(_get_shard_path(key, shard_index))


class ShardActor:
    """A Dask actor. Its calls bypass the scheduler, so their latency is a tenth of a task's."""

    async def run_requests(self, key: str, payload: bytes) -> bytes:
        """Run serialized requests on the shards of the collection `key`.

        Args:
            key: `ShardManifest.key` of the collection.
            payload: Pickled mapping of shard index to request.

        Returns:
            Pickled mapping of shard index to the request's result or exception.
        """
        return await asyncio.to_thread(_run_requests, key, payload)


def _run_requests(key: str, payload: bytes) -> bytes:
    requests: dict[int, ShardRequest[object]] = pickle.loads(payload)
    results: dict[int, object] = {}
    for shard_index, request in requests.items():
        try:
            results[shard_index] = request(_open_shard(key, shard_index))
        except Exception as error:
            results[shard_index] = error
    return serialize_message(results)


def _get_root_directory() -> Path:
    return Path(os.environ[SHARD_DIRECTORY_VARIABLE]).resolve()


def _get_shard_path(key: str, shard_index: int) -> Path:
    return _get_root_directory() / key / format_shard_name(shard_index)


@lru_cache(MAX_SHARD_COUNT)
def _open_shard(key: str, shard_index: int) -> ShardStore:
    path = _get_shard_path(key, shard_index)
    if not is_store(path):
        raise ShardError(f"{path} no longer exists on its worker")
    _check_local_file_system(path)
    return ShardStore(path)


def _check_local_file_system(path: Path) -> None:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    # The longest mount point applies, and the last one mounted if there are several.
    file_system = max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""
    if file_system.removeprefix("fuse.").startswith(NETWORK_FILE_SYSTEM_PREFIXES):
        raise CollectionError(
            f"{path} is on a network file system ({file_system}), where LMDB is unsafe. "
            f"Set {SHARD_DIRECTORY_VARIABLE} to a directory on a local disk."
        )
