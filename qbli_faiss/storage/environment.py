"""One LMDB environment, shared safely between threads and processes, including read-only ones.

LMDB's reader table needs write access, has few slots, and is keyed by process id, which is not unique
across containers. It is therefore disabled, and file locks enforce the two rules that LMDB then requires:
one writer at a time, and no reader of an older transaction while a writer is active.

A reader of transaction n holds a shared lock on reader lock n % 2. Before it begins transaction n + 2, the
writer acquires and releases that lock exclusively, which waits for exactly those readers. Readers never
wait for a commit.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import lmdb

from qbli_faiss.errors import CollectionError, DamageError
from qbli_faiss.storage.catalog_pages import verify_all_pages, verify_lookup_paths, verify_short_file
from qbli_faiss.storage.handles import get_shared_handle
from qbli_faiss.storage.locks import FileLock

CATALOG_DIRECTORY_NAME = "catalog"
DATA_FILE_NAME = "data.mdb"
LOCK_FILE_NAMES = ("even.lock", "odd.lock", "write.lock")


class CatalogEnvironment:
    """The LMDB environment and the lock files in a catalog directory.

    Args:
        directory: The catalog directory.
        create: Create `directory` with an empty environment.
        initial_keys: The keys that opening a store reads. Their pages are verified first, so that a corrupt
            page cannot end the process before a check reports it.

    Raises:
        DamageError: The data file is empty, truncated or corrupt.
    """

    def __init__(self, directory: Path, *, create: bool = False, initial_keys: Sequence[bytes] = ()) -> None:
        self._data_path = directory / DATA_FILE_NAME
        *self._reader_lock_paths, self._write_lock_path = (directory / name for name in LOCK_FILE_NAMES)
        if create:
            directory.mkdir()
            for name in (*LOCK_FILE_NAMES, DATA_FILE_NAME):
                (directory / name).touch()
        elif self._data_path.stat().st_size == 0:  # LMDB would initialize a new database in it
            raise DamageError(f"{self._data_path} is empty. Copy the collection again.")
        else:
            # With both reader locks, at most the commit in progress completes, and it overwrites no page.
            even_lock_path, odd_lock_path = self._reader_lock_paths
            with FileLock(even_lock_path, shared=True), FileLock(odd_lock_path, shared=True):
                verify_lookup_paths(self._data_path, initial_keys)
        self._handle = get_shared_handle(self._data_path)
        self.file_identity = self._handle.file_identity
        self._last_transaction_id = 0
        if self._count_missing_bytes():  # also opens the handle, which initializes a new file
            with self.acquire_write_lock(shared=True):
                # A writer that is killed before it pads the file leaves it short of only free pages.
                if self._count_missing_bytes():
                    verify_short_file(self._data_path)  # reading past the end raises SIGBUS

    @contextmanager
    def begin_read(self) -> Iterator[lmdb.Transaction]:
        """Yield a transaction that reads the latest commit, under its reader lock."""
        with self._handle.use_environment(self._data_path) as environment:
            while True:
                expected_id = self._last_transaction_id
                reader_lock = FileLock(self._reader_lock_paths[expected_id % 2], shared=True)
                with reader_lock, environment.begin() as transaction:
                    if transaction.id() == expected_id:
                        yield transaction
                        return
                    self._last_transaction_id = transaction.id()

    def acquire_write_lock(self, *, shared: bool = False) -> FileLock:
        """Wait for the write lock. A `shared` lock blocks writers, but does not permit writing."""
        return FileLock(self._write_lock_path, shared=shared)

    @contextmanager
    def begin_write(self) -> Iterator[lmdb.Transaction]:
        """Yield a transaction, and commit it durably on success. The caller holds the write lock.

        Raises:
            CollectionError: The data file is read-only, or this process was forked during a write.
        """
        if not self._handle.is_writable:
            raise CollectionError(f"{self._data_path} is read-only")
        if self._handle.is_writing:
            raise CollectionError(
                f"{self._data_path}: this process was forked during a write, so it can only read"
            )
        self.wait_for_old_readers()
        try:
            self._handle.is_writing = True
            with (
                self._handle.use_environment(self._data_path) as environment,
                environment.begin(write=True) as transaction,
            ):
                yield transaction
        finally:
            self._handle.is_writing = False
            if missing_bytes := self._count_missing_bytes():  # LMDB does not write unused trailing pages
                os.truncate(self._data_path, self._data_path.stat().st_size + missing_bytes)

    def verify_pages(self) -> None:
        """Raise `DamageError` if a page is corrupt, without calling LMDB. The caller blocks writers."""
        verify_all_pages(self._data_path)

    def copy_to(self, output_directory: Path) -> None:
        """Write a copy without the free pages to a new directory. The caller blocks writers, and syncs it."""
        self.verify_pages()  # LMDB can crash while it copies a corrupt page
        output_directory.mkdir()
        for name in LOCK_FILE_NAMES:
            (output_directory / name).touch()
        with (
            (output_directory / DATA_FILE_NAME).open("xb") as file,
            self._handle.use_environment(self._data_path) as environment,
        ):
            environment.copyfd(file.fileno(), compact=True)

    def wait_for_old_readers(self) -> None:
        """Block until no reader uses a transaction older than the latest commit."""
        with self._handle.use_environment(self._data_path) as environment:
            last_transaction_id = environment.info()["last_txnid"]
        FileLock(self._reader_lock_paths[(last_transaction_id + 1) % 2]).release()

    def _count_missing_bytes(self) -> int:
        with self._handle.use_environment(self._data_path) as environment:
            expected_bytes: int = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
        return max(0, expected_bytes - self._data_path.stat().st_size)
