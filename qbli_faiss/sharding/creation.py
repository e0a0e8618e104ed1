"""Creation of the storage of an empty collection, which can be repeated after an interruption."""

import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from qbli_faiss.errors import ArgumentError, CollectionError
from qbli_faiss.sharding.manifest import (
    MAX_SHARD_COUNT,
    SHARDS_DIRECTORY,
    ShardManifest,
    get_local_shard_path,
)
from qbli_faiss.sharding.operations import CreateStoreRequest, ShardExecutor
from qbli_faiss.sharding.records import get_temporary_path
from qbli_faiss.storage.columns.base import Column
from qbli_faiss.storage.environment import CATALOG_DIRECTORY_NAME, DATA_FILE_NAME, LOCK_FILE_NAMES
from qbli_faiss.storage.local_store import (
    IGNORED_FILE_NAMES,
    SEGMENTS_DIRECTORY_NAME,
    SHARD_MANIFEST_FILE_NAME,
    TEMPORARY_CATALOG_DIRECTORY_NAME,
    LocalStore,
    is_store,
    lock_empty_directory,
)
from qbli_faiss.storage.locks import FileLock
from qbli_faiss.storage.serialization import ExtractorVersions

_CATALOG_DIRECTORY_NAMES = (CATALOG_DIRECTORY_NAME, TEMPORARY_CATALOG_DIRECTORY_NAME)
# The paths that creation writes in a shard's directory.
_EMPTY_STORE_PATHS = frozenset(
    {*map(Path, (*_CATALOG_DIRECTORY_NAMES, SEGMENTS_DIRECTORY_NAME))}
    | {
        Path(parent, name)
        for parent in _CATALOG_DIRECTORY_NAMES
        for name in (DATA_FILE_NAME, *LOCK_FILE_NAMES)
    }
)


def create_storage(
    path: Path,
    settings: dict[str, Any],
    columns: Sequence[Column],
    extractor_versions: ExtractorVersions,
    shard_count: int | None,
    executor: ShardExecutor | None = None,
    *,
    exist_ok: bool = False,
) -> None:
    """Create the storage of an empty collection.

    Args:
        path: The collection's directory.
        settings: Serialized `Settings`.
        columns: The columns of each store.
        extractor_versions: Extractor version by column name.
        shard_count: Number of shards, or None for an unsharded store.
        executor: Creates the shards on cluster workers. If None, they are created under `path`.
        exist_ok: Do nothing if `path` already is a collection.

    Raises:
        ArgumentError: `shard_count` is not in 1..`MAX_SHARD_COUNT`.
    """
    _delete_unfinished_shards(path)
    if shard_count is None:
        LocalStore.create(path, settings, columns, extractor_versions, exist_ok=exist_ok)
        return
    if not (isinstance(shard_count, int) and 1 <= shard_count <= MAX_SHARD_COUNT):
        raise ArgumentError(f"shards must be an integer from 1 to {MAX_SHARD_COUNT}, not {shard_count!r}")
    manifest = ShardManifest(shard_count)
    request = CreateStoreRequest(settings, columns, extractor_versions)
    with lock_empty_directory(path, exist_ok) as is_empty:
        if not is_empty:
            return
        if executor:
            executor.create_shards(manifest.key, shard_count, request)
        else:
            for shard_index in range(shard_count):
                request(get_local_shard_path(path, shard_index))
        manifest.save(path)


def _delete_unfinished_shards(path: Path) -> None:
    """Delete what an interrupted sharded creation left in `path`, provided that it contains nothing else."""
    shards_directory = path / SHARDS_DIRECTORY
    temporary_manifest = get_temporary_path(path / SHARD_MANIFEST_FILE_NAME)
    # After an error here, `lock_empty_directory` reports why `path` is unusable.
    with suppress(OSError, CollectionError), FileLock(path):
        names = {child.name for child in path.iterdir()} - IGNORED_FILE_NAMES
        if not names <= {SHARDS_DIRECTORY, temporary_manifest.name}:
            return
        if SHARDS_DIRECTORY in names:
            if not all(map(_is_unused_shard, shards_directory.iterdir())):
                return
            shutil.rmtree(shards_directory)  # Rejects a symbolic link.
        temporary_manifest.unlink(missing_ok=True)


def _is_unused_shard(path: Path) -> bool:
    return (
        bool(re.fullmatch("[0-9]{3}", path.name))
        and path.is_dir(follow_symlinks=False)
        and all(child.relative_to(path) in _EMPTY_STORE_PATHS for child in path.rglob("*"))
        and not (is_store(path) and LocalStore(path).read(lambda snapshot: snapshot.state.next_row_id))
    )
