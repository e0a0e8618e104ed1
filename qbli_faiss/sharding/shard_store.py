"""One shard's side of a rebuild that changes all shards or none.

A shard prepares by building a complete store with the new settings in `prepared/`, and rejects writes from
then on. Installing moves the result into the shard's own catalog in one transaction.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, override

from qbli_faiss.errors import CollectionError, QbliError
from qbli_faiss.models.reports import Failure
from qbli_faiss.sharding.records import load_record, save_record
from qbli_faiss.storage.environment import CATALOG_DIRECTORY_NAME
from qbli_faiss.storage.filesystem import sync_path, sync_tree
from qbli_faiss.storage.local_store import SEGMENTS_DIRECTORY_NAME, LocalStore, StoreDirectory, StoreWriter
from qbli_faiss.storage.segment import deserialize_columns
from qbli_faiss.storage.snapshot import Snapshot
from qbli_faiss.storage.staging import STAGING_DIRECTORY_NAME, CheckpointStore

PREPARED_DIRECTORY_NAME = "prepared"
TEMPORARY_DIRECTORY_NAME = ".prepared.tmp"  # A prepared store that is being built or deleted.
PREPARED_RECORD_FILE_NAME = "prepared.json"

type SettingsChange = Callable[[StoreWriter], list[Failure]]  # Commits, and returns the dropped entries.


class RebuildPendingError(CollectionError):
    """The shard has prepared a rebuild, which must be installed or discarded before the next write."""


class PreparedRecord(NamedTuple):
    """Describes a prepared store. `base_digest` identifies the state of the shard that it was built from."""

    rebuild_id: str
    base_digest: str
    errors_by_dropped_id: dict[str, str]


class ShardStore(LocalStore):
    """The store of a shard, which may contain a prepared store."""

    def __init__(self, path: Path, *, readonly: bool = False) -> None:
        super().__init__(path, readonly=readonly)
        self._view: _PreparedView | None = None

    def load_prepared_record(self) -> PreparedRecord | None:
        """Return the record of the prepared store, if there is one."""
        return load_record(self.path / PREPARED_DIRECTORY_NAME / PREPARED_RECORD_FILE_NAME, PreparedRecord)

    def get_prepared_id(self) -> str | None:
        """Return the id of the rebuild that this shard has prepared, if any."""
        if record := self.load_prepared_record():
            return record.rebuild_id
        self._view = None
        return None

    def get_view(self, committed_id: str | None) -> LocalStore:
        """Return the store as it is after the rebuild `committed_id`, whether or not that is installed."""
        if committed_id is None or self.get_prepared_id() != committed_id:
            return self
        view = self._view
        if not (view and view.rebuild_id == committed_id):
            view = self._view = _PreparedView(self, committed_id)
        return view

    @override
    @contextmanager
    def acquire_writer(self) -> Iterator[StoreWriter]:
        """Hold the write lock, or raise `RebuildPendingError`: a prepared store would lack the write."""
        with self._acquire_unchecked_writer() as writer:
            if self.load_prepared_record():
                raise RebuildPendingError(f"{self.path} has an unfinished rebuild. Run `qbli rebuild`.")
            yield writer

    def prepare_rebuild(
        self, writer: StoreWriter, rebuild_id: str, change_settings: SettingsChange
    ) -> list[Failure]:
        """Apply `change_settings`, which must replace every segment, to a durable copy of the shard."""
        directory, temporary_directory = writer.directory, writer.directory.path / TEMPORARY_DIRECTORY_NAME
        try:
            temporary_directory.mkdir()
            directory.environment.copy_to(temporary_directory / CATALOG_DIRECTORY_NAME)
            sync_tree(temporary_directory)
            for name in (SEGMENTS_DIRECTORY_NAME, STAGING_DIRECTORY_NAME):
                if (directory.path / name).exists():
                    _link_directory(directory.path / name, temporary_directory / name)
            with LocalStore(temporary_directory).acquire_writer() as prepared_writer:
                dropped = change_settings(prepared_writer)
            errors = {failure.name: str(failure.error) for failure in dropped}
            record = PreparedRecord(rebuild_id, _compute_digest(directory), errors)
            save_record(temporary_directory / PREPARED_RECORD_FILE_NAME, record._asdict())
            temporary_directory.rename(directory.path / PREPARED_DIRECTORY_NAME)
            sync_path(directory.path)
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)
        return dropped

    def finish_rebuild(self, rebuild_id: str, *, install: bool) -> None:
        """Install or discard the prepared store of `rebuild_id`, if it exists. Idempotent."""
        with self._acquire_unchecked_writer() as writer:
            record, path = self.load_prepared_record(), writer.directory.path
            if not (record and record.rebuild_id == rebuild_id):
                return
            if install:
                # The digest differs if it is installed already, or if the shard was written to directly.
                if record.base_digest == _compute_digest(writer.directory):
                    _install_store(
                        writer, LocalStore(path / PREPARED_DIRECTORY_NAME), record.errors_by_dropped_id
                    )
                CheckpointStore.delete_checkpoints(path)
            (path / PREPARED_DIRECTORY_NAME).rename(path / TEMPORARY_DIRECTORY_NAME)
            sync_path(path)
            shutil.rmtree(path / TEMPORARY_DIRECTORY_NAME, ignore_errors=True)

    @contextmanager
    def _acquire_unchecked_writer(self) -> Iterator[StoreWriter]:
        with super().acquire_writer() as writer:
            shutil.rmtree(writer.directory.path / TEMPORARY_DIRECTORY_NAME, ignore_errors=True)
            yield writer


class _PreparedView(ShardStore):
    """Reads a shard's prepared store while it exists, and then the shard. Both have the same row ids."""

    def __init__(self, shard: ShardStore, rebuild_id: str) -> None:
        self.rebuild_id = rebuild_id
        self._prepared_store: LocalStore | None = None
        super().__init__(shard.path, readonly=shard.readonly)

    @override
    def read[Result](
        self, reader: Callable[[Snapshot], Result], *, partial: bool = False, wait_for_shards: bool = False
    ) -> Result:
        try:
            if store := self._open_prepared_store():
                return store.read(reader)
        except QbliError, RuntimeError:  # FAISS raises RuntimeError for a deleted file.
            if self.get_prepared_id() == self.rebuild_id:
                raise
        return super().read(reader)

    @override
    @contextmanager
    def block_writers(self) -> Iterator[StoreDirectory]:
        with super().block_writers() as directory:
            if store := self._open_prepared_store():
                with store.block_writers() as prepared_directory:
                    yield prepared_directory
            else:
                yield directory

    def _open_prepared_store(self) -> LocalStore | None:
        if self.get_prepared_id() != self.rebuild_id:
            return None
        store = self._prepared_store or LocalStore(self.path / PREPARED_DIRECTORY_NAME, readonly=True)
        self._prepared_store = store
        return store


def _compute_digest(directory: StoreDirectory) -> str:
    state = directory.state
    segments = [(segment.name, segment.deleted_row_count) for segment in state.segments]
    fields = [state.settings, dict(state.extractor_versions), state.next_row_id, segments]
    return hashlib.sha256(json.dumps(fields).encode()).hexdigest()


def _install_store(writer: StoreWriter, prepared_store: LocalStore, dropped_ids: Iterable[str]) -> None:
    """Adopt the settings, image sizes and segments of `prepared_store`, whose segment names are all new."""

    def install_snapshot(snapshot: Snapshot) -> None:
        state, segments_directory = snapshot.state, writer.directory.path / SEGMENTS_DIRECTORY_NAME
        with writer.begin_transaction() as transaction:
            for id in dropped_ids:
                transaction.delete_catalog_entry(id)
            for row_id in snapshot.catalog.iter_row_ids():
                entry = snapshot.catalog.get_entry(row_id)
                transaction.set_image_size(row_id, entry.width, entry.height)
            for segment in transaction.state.segments:
                transaction.catalog.delete_segment(segment.name)
            for segment in state.segments:
                source = prepared_store.path / SEGMENTS_DIRECTORY_NAME / segment.name
                _link_directory(source, segments_directory / segment.name)
                transaction.catalog.put_manifest(segment.name, snapshot.catalog.get_manifest(segment.name))
            transaction.catalog.put_outdated_mask(snapshot.catalog.get_outdated_mask(state.next_row_id))
            transaction.state.segments = list(state.segments)
            transaction.state.next_segment_number = state.next_segment_number
            columns = deserialize_columns(state.columns)
            transaction.set_columns(state.settings, columns, state.extractor_versions)

    prepared_store.read(install_snapshot)


def _link_directory(source: Path, destination: Path) -> None:
    """Durably copy a tree of immutable files, as hard links if the file system has them."""

    def link_file(source_file: str, destination_file: str) -> None:
        try:
            os.link(source_file, destination_file)
        except OSError:
            sync_path(shutil.copyfile(source_file, Path(destination_file)))

    shutil.copytree(source, destination, copy_function=link_file)
    for directory, _, _ in destination.walk():
        sync_path(directory)
    sync_path(destination.parent)
