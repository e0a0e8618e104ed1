"""A directory with one catalog and its segments: creation, snapshot reads and serialized writes."""

import logging
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lmdb

from qbli_faiss.concurrency import ProgressCallback
from qbli_faiss.errors import CollectionError, DamageError, QbliError
from qbli_faiss.storage.catalog import EXTRACTOR_VERSIONS_KEY, STATE_KEY, Catalog, CatalogState
from qbli_faiss.storage.columns.base import Column
from qbli_faiss.storage.compaction import select_merge_run
from qbli_faiss.storage.environment import (
    CATALOG_DIRECTORY_NAME,
    DATA_FILE_NAME,
    CatalogEnvironment,
)
from qbli_faiss.storage.filesystem import sync_path
from qbli_faiss.storage.handles import get_file_identity
from qbli_faiss.storage.locks import FileLock
from qbli_faiss.storage.migration import migrate_catalog
from qbli_faiss.storage.segment import serialize_columns
from qbli_faiss.storage.serialization import ExtractorVersions
from qbli_faiss.storage.snapshot import Snapshot, SnapshotCache
from qbli_faiss.storage.transaction import WriteTransaction

SEGMENTS_DIRECTORY_NAME = "segments"
TEMPORARY_CATALOG_DIRECTORY_NAME = ".catalog.new"
SHARD_MANIFEST_FILE_NAME = "shards.json"
# A directory that contains only these counts as empty.
IGNORED_FILE_NAMES = frozenset({"lost+found", ".DS_Store", TEMPORARY_CATALOG_DIRECTORY_NAME})
# Each retry requires another replacement of the directory during a read, so a deployment needs only one.
MAX_READ_ATTEMPTS = 10

_DAMAGE_ERROR_TYPES = (
    FileNotFoundError,
    lmdb.BadTxnError,
    lmdb.CorruptedError,
    lmdb.CursorFullError,
    lmdb.InvalidError,
    lmdb.PageNotFoundError,
    lmdb.VersionMismatchError,
)

type StoreRequest[Result] = Callable[[LocalStore, ProgressCallback | None], Result]
type ItemsRequest[Item, Result] = Callable[[LocalStore, list[Item]], Result]

logger = logging.getLogger("qbli_faiss")


def is_store(path: Path) -> bool:
    """Return whether `path` contains a catalog."""
    return os.path.lexists(path / CATALOG_DIRECTORY_NAME / DATA_FILE_NAME)


def is_sharded(path: Path) -> bool:
    """Return whether `path` contains a shard manifest."""
    return os.path.lexists(path / SHARD_MANIFEST_FILE_NAME)


def translate_storage_error(path: Path, error: OSError | lmdb.Error) -> CollectionError:
    """Return the library error for a failure in the store at `path`: `DamageError` if data is lost."""
    if isinstance(error, _DAMAGE_ERROR_TYPES):
        return DamageError(f"{path} is incomplete or corrupt ({error}). Copy it again, or restore a backup.")
    if isinstance(error, lmdb.MapFullError | lmdb.MapResizedError):
        return CollectionError(f"{path}: the catalog has outgrown its memory map. Close and reopen it.")
    reason = error.strerror if isinstance(error, OSError) and error.strerror else error
    return CollectionError(f"{path}: {reason}")


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, lmdb.Error) as error:
        raise translate_storage_error(path, error) from error


@contextmanager
def lock_empty_directory(path: Path, exist_ok: bool) -> Iterator[bool]:
    """Create and lock the directory of a new collection.

    Yields:
        True if `path` is empty, or False if it is already a collection and `exist_ok` is set.

    Raises:
        CollectionError: `path` is a file, contains other files, or is a collection and not `exist_ok`.
    """
    with _translate_errors(path):
        try:
            path.mkdir(parents=True, exist_ok=True)
            with FileLock(path):
                if is_collection := is_store(path) or is_sharded(path):
                    if not exist_ok:
                        raise CollectionError(f"{path} is already a collection")
                elif {child.name for child in path.iterdir()} - IGNORED_FILE_NAMES:
                    raise CollectionError(f"{path} contains other files. Choose a new or empty directory.")
                yield not is_collection
        except FileExistsError:
            raise CollectionError(f"{path} is a file. Choose a new or empty directory.") from None


class StoreDirectory:
    """An open store directory, unaffected by later changes to the symbolic links that led to it.

    Attributes:
        path: The resolved path.
        name: The path as given, for error messages.
        environment: The LMDB environment of the catalog.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        if not is_store(self.path):
            problem = "is not a collection" if self.path.exists() else "does not exist"
            raise CollectionError(f"{path} {problem}. Create a collection with `qbli create` or `qbli add`.")
        self.name = str(path)
        self.environment = CatalogEnvironment(
            self.path / CATALOG_DIRECTORY_NAME, initial_keys=(STATE_KEY, EXTRACTOR_VERSIONS_KEY)
        )
        self._cache: SnapshotCache | None = None

    @property
    def state(self) -> CatalogState:
        """The latest committed state."""
        return self.read(lambda snapshot: snapshot.state)

    def read[Result](self, reader: Callable[[Snapshot], Result]) -> Result:
        """Call `reader` once, with a snapshot of the latest commit."""
        with self.environment.begin_read() as transaction:
            catalog, cache = Catalog(transaction, self.name), self._cache
            if cache is None or cache.transaction_id != transaction.id():
                cache = self._cache = SnapshotCache(catalog, self.path / SEGMENTS_DIRECTORY_NAME, cache)
            catalog.has_checksums = cache.has_checksums
            try:
                return reader(Snapshot(catalog, cache))
            except (LookupError, OSError, RuntimeError, ValueError) as error:
                if not isinstance(error, QbliError):  # The cause can be a corrupt payload in a large file.
                    cache.verify_open_segments()
                raise

    def copy_to(self, output_directory: Path, progress: ProgressCallback | None) -> None:
        """Copy the latest commit. The caller blocks writers, and syncs the copy.

        Args:
            output_directory: An existing, empty directory.
            progress: Called with the number of copied segments and the total.
        """
        self.environment.copy_to(output_directory / CATALOG_DIRECTORY_NAME)
        segments = self.state.segments
        source, destination = self.path / SEGMENTS_DIRECTORY_NAME, output_directory / SEGMENTS_DIRECTORY_NAME
        destination.mkdir()
        for copied_count, segment in enumerate(segments, 1):
            shutil.copytree(source / segment.name, destination / segment.name, copy_function=shutil.copyfile)
            if progress:
                progress(copied_count, len(segments))


class StoreWriter:
    """The operations that require the write lock. `LocalStore.acquire_writer` provides it."""

    def __init__(self, directory: StoreDirectory) -> None:
        self.directory = directory

    @contextmanager
    def begin_transaction(self) -> Iterator[WriteTransaction]:
        """Yield a transaction, which is committed if the block succeeds and rolled back otherwise.

        The commit includes the migration of a format 1 catalog.
        """
        cache = self.directory.read(lambda snapshot: snapshot.cache)
        with self.directory.environment.begin_write() as lmdb_transaction:
            transaction = WriteTransaction(Catalog(lmdb_transaction, self.directory.name), cache)
            if not cache.has_checksums:
                migrate_catalog(transaction.get_initial_snapshot())
            yield transaction
            transaction.prepare_commit()

    def compact_segments(self) -> None:
        """Run the merges that the merge policy selects, one commit each."""
        while run := select_merge_run(self.directory.state.segments):
            with self.begin_transaction() as transaction:
                transaction.merge_segments(run)
            self.delete_orphan_segments()

    def compact_after_commit(self) -> None:
        """Like `compact_segments`, but only log a failure, which must not look like a failed write."""
        try:
            self.compact_segments()
        except (OSError, lmdb.Error, DamageError) as error:
            logger.warning("%s: segment compaction failed: %s", self.directory.name, error)

    def delete_orphan_segments(self) -> None:
        """Delete the directories of segments that were replaced or never committed."""
        live_names = {segment.name for segment in self.directory.state.segments}
        segment_paths = (self.directory.path / SEGMENTS_DIRECTORY_NAME).glob("[0-9]*")
        if orphan_paths := [path for path in segment_paths if path.name not in live_names]:
            self.directory.environment.wait_for_old_readers()
            for path in orphan_paths:
                shutil.rmtree(path, ignore_errors=True)


class LocalStore:
    """The `Storage` of one directory. It follows `path` if that is replaced or its link is repointed.

    Raises:
        CollectionError: `path` is not a collection, or has an unsupported format version.
        DamageError: The catalog is corrupt or, if `readonly`, a segment is incomplete.
    """

    shard_count = 1

    def __init__(self, path: Path, *, readonly: bool = False) -> None:
        self.path = path
        self.readonly = readonly
        self._data_path = str(path / CATALOG_DIRECTORY_NAME / DATA_FILE_NAME)
        with _translate_errors(path):
            self._directory: StoreDirectory | None = StoreDirectory(path)
        # A server must not start on an incomplete copy, but a writer has to open one to repair it.
        self.read(lambda snapshot: snapshot.masked_segments if readonly else None)

    @staticmethod
    def create(
        path: Path,
        settings: dict[str, Any],
        columns: Sequence[Column],
        extractor_versions: ExtractorVersions,
        *,
        exist_ok: bool = False,
    ) -> None:
        """Create an empty store atomically. Raises the errors of `lock_empty_directory`."""
        with lock_empty_directory(path, exist_ok) as is_empty:
            if not is_empty:
                return
            temporary_directory = path / TEMPORARY_CATALOG_DIRECTORY_NAME
            shutil.rmtree(temporary_directory, ignore_errors=True)
            with CatalogEnvironment(temporary_directory, create=True).begin_write() as transaction:
                state = CatalogState(settings, serialize_columns(columns), extractor_versions)
                Catalog(transaction, str(path)).put_state(state)
            sync_path(temporary_directory)
            temporary_directory.rename(path / CATALOG_DIRECTORY_NAME)
            (path / SEGMENTS_DIRECTORY_NAME).mkdir()
            sync_path(path)
            sync_path(path.parent)

    def close(self) -> None:
        """Close the store. Its files are released when the reads in progress finish."""
        self._directory = None

    def require_writable(self) -> None:
        """Raise `CollectionError` if the store was opened read-only."""
        if self.readonly:
            raise CollectionError(f"{self.path} was opened read-only")

    def read[Result](
        self, reader: Callable[[Snapshot], Result], *, partial: bool = False, wait_for_shards: bool = False
    ) -> Result:
        """Call `reader` with a snapshot, and retry if it fails after the directory was replaced.

        Args:
            reader: Must be short, because it blocks writers, and must not write.
            partial: Ignored, because there is one shard.
            wait_for_shards: Ignored, because there is one shard.

        Raises:
            CollectionError: The directory was replaced during each of `MAX_READ_ATTEMPTS` attempts.
        """
        for _ in range(MAX_READ_ATTEMPTS):
            directory = None
            try:
                directory = self._resolve_directory()
                return directory.read(reader)
            except (OSError, lmdb.Error, DamageError, RuntimeError) as error:  # FAISS raises RuntimeError
                if directory and self._is_replaced(directory):
                    continue
                if isinstance(error, OSError | lmdb.Error):
                    raise translate_storage_error(self.path, error) from error
                raise
        raise CollectionError(f"{self.path} was replaced during each of {MAX_READ_ATTEMPTS} read attempts")

    def map_shards[Result](
        self, request: StoreRequest[Result], progress: ProgressCallback | None = None
    ) -> list[Result]:
        """Run `request` on this store, which is the only shard."""
        return [request(self, progress)]

    def map_partitions[Item, Result](
        self, request: ItemsRequest[Item, Result], items: Sequence[Item], get_id: Callable[[Item], str] = str
    ) -> list[Result]:
        """Run the write `request` on all `items` as one partition, unless there are none."""
        self.require_writable()
        return [request(self, list(items))] if items else []

    @contextmanager
    def block_writers(self) -> Iterator[StoreDirectory]:
        """Hold the write lock in shared mode, for a long read of one state."""
        with _translate_errors(self.path):
            directory = self._resolve_directory()
            with directory.environment.acquire_write_lock(shared=True):
                yield directory

    @contextmanager
    def acquire_writer(self) -> Iterator[StoreWriter]:
        """Hold the write lock for any number of transactions. Deletes orphan segments before and after."""
        self.require_writable()
        with _translate_errors(self.path):
            directory = self._resolve_directory()
            with directory.environment.acquire_write_lock():
                writer = StoreWriter(directory)
                writer.delete_orphan_segments()
                try:
                    yield writer
                finally:
                    writer.delete_orphan_segments()

    @contextmanager
    def begin_transaction(self) -> Iterator[WriteTransaction]:
        """Yield a transaction under the write lock. If the block succeeds, commit it and then compact."""
        with self.acquire_writer() as writer:
            with writer.begin_transaction() as transaction:
                yield transaction
            writer.compact_after_commit()

    def _resolve_directory(self) -> StoreDirectory:
        """Return the directory that `path` refers to now, reopening it if it has changed."""
        directory = self._directory
        if directory is None:
            raise CollectionError(f"{self.path} is closed")
        try:
            if get_file_identity(self._data_path) == directory.environment.file_identity:
                return directory
        except FileNotFoundError:
            if is_store(directory.path):  # `ln -sfn` is not atomic, so the link can be briefly absent
                return directory
        directory = self._directory = StoreDirectory(self.path)
        return directory

    def _is_replaced(self, directory: StoreDirectory) -> bool:
        """Return whether `path` no longer refers to `directory`, and reopen it if so."""
        if directory.path != self.path.resolve() and is_store(self.path):
            self._directory = StoreDirectory(self.path)
        return self._resolve_directory() is not directory
