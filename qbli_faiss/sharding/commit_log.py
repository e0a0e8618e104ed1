# ruff: noqa: D102 - the class docstrings describe the `__call__` methods
"""The requests of a rebuild's two-phase commit, and its log record.

The record is in the leader shard, because each client of a cluster has its own copy of `shards.json`.
A prepared store is valid only while the record names its rebuild. Setting `is_committed` is the commit point.
Every request is idempotent, and one that arrives late cannot affect a later rebuild.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from qbli_faiss.errors import CollectionError
from qbli_faiss.sharding.records import load_record, save_record
from qbli_faiss.sharding.shard_store import ShardStore
from qbli_faiss.storage.filesystem import sync_path
from qbli_faiss.storage.local_store import translate_storage_error
from qbli_faiss.storage.locks import FileLock

LEADER_SHARD_INDEX = 0
LOG_FILE_NAME = "rebuild.json"


class LogRecord(NamedTuple):
    """The rebuild in progress."""

    rebuild_id: str
    is_committed: bool


class RebuildStatus(NamedTuple):
    """What one shard stores about unfinished rebuilds. Only the leader has a `record`."""

    record: LogRecord | None
    prepared_id: str | None

    @property
    def committed_id(self) -> str | None:
        """The id of the rebuild in `record`, if it is committed."""
        return self.record.rebuild_id if self.record and self.record.is_committed else None


@dataclass(frozen=True)
class GetRebuildStatus:
    """Return the `RebuildStatus`, without waiting for a lock."""

    def __call__(self, store: ShardStore) -> RebuildStatus:
        return RebuildStatus(load_record(store.path / LOG_FILE_NAME, LogRecord), store.get_prepared_id())


@dataclass(frozen=True)
class BeginRebuild:
    """Log a new rebuild."""

    rebuild_id: str

    def __call__(self, store: ShardStore) -> None:
        with _lock_log(store.path) as record:
            if record is None:
                _replace_record(store.path, LogRecord(self.rebuild_id, is_committed=False))
            elif record.rebuild_id != self.rebuild_id:
                raise CollectionError(f"{store.path}: another rebuild is in progress")


@dataclass(frozen=True)
class DecideRebuild:
    """Commit or abort a rebuild, unless it is already decided. Return whether it is committed."""

    rebuild_id: str
    commit: bool

    def __call__(self, store: ShardStore) -> bool:
        with _lock_log(store.path) as record:
            if not (record and record.rebuild_id == self.rebuild_id):
                return False
            if not record.is_committed:
                _replace_record(store.path, record._replace(is_committed=True) if self.commit else None)
            return record.is_committed or self.commit


@dataclass(frozen=True)
class FinishRebuild:
    """See `ShardStore.finish_rebuild`."""

    rebuild_id: str
    install: bool

    def __call__(self, store: ShardStore) -> None:
        store.finish_rebuild(self.rebuild_id, install=self.install)


@dataclass(frozen=True)
class EndRebuild:
    """Delete the record of a rebuild that every shard has installed."""

    rebuild_id: str

    def __call__(self, store: ShardStore) -> None:
        with _lock_log(store.path) as record:
            if record and record.rebuild_id == self.rebuild_id:
                _replace_record(store.path, None)


@contextmanager
def _lock_log(directory: Path) -> Iterator[LogRecord | None]:
    try:
        with FileLock(directory):
            yield load_record(directory / LOG_FILE_NAME, LogRecord)
    except OSError as error:
        raise translate_storage_error(directory, error) from error


def _replace_record(directory: Path, record: LogRecord | None) -> None:
    if record:
        save_record(directory / LOG_FILE_NAME, record._asdict())
    else:
        (directory / LOG_FILE_NAME).unlink()
        sync_path(directory)
