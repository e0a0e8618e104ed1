"""A `Storage` that consists of several stores, each with the entry ids that hash to it.

A shard is either in the collection's `shards/` directory or on a cluster worker.
"""

import functools
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from qbli_faiss.concurrency import ProgressCallback
from qbli_faiss.errors import CollectionError, QbliError, ShardError, UnreadPicturesError
from qbli_faiss.sharding import commit_log
from qbli_faiss.sharding.commit_log import LEADER_SHARD_INDEX
from qbli_faiss.sharding.manifest import (
    SHARDS_DIRECTORY,
    ShardManifest,
    compute_shard_index,
    get_local_shard_path,
)
from qbli_faiss.sharding.operations import (
    BroadcastRequest,
    PartitionRequest,
    ShardExecutor,
    ShardRequest,
)
from qbli_faiss.sharding.queries import StaleSnapshotError
from qbli_faiss.sharding.scatter_gather import ReadContext, ShardedSnapshot
from qbli_faiss.sharding.shard_store import RebuildPendingError, ShardStore
from qbli_faiss.storage.local_store import (
    SHARD_MANIFEST_FILE_NAME,
    ItemsRequest,
    LocalStore,
    StoreRequest,
    StoreWriter,
    is_sharded,
    is_store,
    translate_storage_error,
)
from qbli_faiss.storage.locks import FileLock
from qbli_faiss.storage.protocols import SnapshotReader

READ_RESPONSE_TIMEOUT_SECONDS = 60  # Allows for a worker's first read, which compiles the kernels.
WORKER_RESTART_TIMEOUT_SECONDS = 60  # How long a write retries an unreachable shard.
# Each restart needs a new conflicting commit or shard failure, so one writer rarely causes more than a few.
# Not tuned: it only has to end a livelock.
MAX_READ_ATTEMPTS = 20


class ShardedStore:
    """Routes requests to local shards directly, and to the others through a `ShardExecutor`."""

    def __init__(self, path: Path, executor: ShardExecutor | None, *, readonly: bool = False) -> None:
        self.path = path
        self._executor = executor
        self._readonly = readonly
        self._local_stores: dict[int, ShardStore] | None = {}  # None after `close`.
        self._manifest_cache: dict[object, ShardManifest] = {}  # One item, keyed by file identity.
        self._lock_owner: int | None = None  # The id of the thread that is in `lock_collection`.
        self.load_manifest()

    def load_manifest(self) -> ShardManifest:
        """Return the current manifest. Each call resolves `path`, which can be a retargeted symlink."""
        try:
            status = (self.path / SHARD_MANIFEST_FILE_NAME).stat()
            # The file is not kept open, so its replacement can have the same inode number.
            file_identity = status.st_dev, status.st_ino, status.st_ctime_ns
            manifest = self._manifest_cache.get(file_identity) or ShardManifest.load(self.path)
        except OSError as error:
            raise translate_storage_error(self.path, error) from error
        self._manifest_cache = {file_identity: manifest}
        return manifest

    @property
    def shard_count(self) -> int:
        """The number of shards in the current manifest."""
        return self.load_manifest().shards

    def close(self) -> None:
        """Release the local shards, and reject further requests."""
        self._local_stores = None

    def require_writable(self) -> None:
        """Raise `CollectionError` if the collection was opened read-only."""
        if self._readonly:
            raise CollectionError(f"{self.path} was opened read-only")

    def read[Result](
        self,
        reader: Callable[[SnapshotReader], Result],
        *,
        partial: bool = False,
        wait_for_shards: bool = False,
    ) -> Result:
        """Call `reader` in this process, and call it again if a concurrent change invalidates the read.

        Raises:
            CollectionError: All `MAX_READ_ATTEMPTS` attempts were invalidated.
            ShardError: A shard is unreachable and cannot be skipped.
        """
        for _ in range(MAX_READ_ATTEMPTS):
            manifest = self.load_manifest()
            run_requests = functools.partial(self._run_requests, manifest, wait_for_shards=wait_for_shards)
            context = ReadContext(str(self.path), manifest.shards, run_requests, allow_partial=partial)
            try:
                result = reader(ShardedSnapshot(context))
            except StaleSnapshotError as error:
                conflict = str(error)
                continue
            except CollectionError:  # The cause can be the shards of a replacement with another count.
                if self.load_manifest() == manifest:
                    raise
            else:
                if self.load_manifest() == manifest:
                    return result
            conflict = f"{SHARD_MANIFEST_FILE_NAME} was replaced"
        raise CollectionError(
            f"{self.path} changed during each of {MAX_READ_ATTEMPTS} read attempts; in the last, {conflict}. "
            "Retry when there are fewer concurrent writes."
        )

    def map_shards[Result](
        self, request: StoreRequest[Result], progress: ProgressCallback | None = None
    ) -> list[Result]:
        """Run `request` on every shard, and return the results in shard order.

        `progress` counts the local shards that have finished.
        """
        broadcast_request = BroadcastRequest(request, self._get_committed_id())
        return self._gather_results(dict.fromkeys(range(self.shard_count), broadcast_request), progress)

    def map_partitions[Item, Result](
        self, request: ItemsRequest[Item, Result], items: Sequence[Item], get_id: Callable[[Item], str] = str
    ) -> list[Result]:
        """Partition `items` by entry id, and run the idempotent `request` on each non-empty partition."""
        self.require_writable()
        partitions, shard_count = self._partition_items(items, get_id), self.shard_count
        return self._gather_results(
            {
                index: PartitionRequest(request, partition, index, shard_count)
                for index, partition in partitions.items()
            }
        )

    def get_local_stores(self) -> list[LocalStore]:
        """Return the stores of all shards.

        Raises:
            CollectionError: A shard is not in the collection's directory.
        """
        stores = list(map(self._get_local_store, range(self.shard_count)))
        committed_id = self._get_committed_id()
        return [store.get_view(committed_id) for store in stores]

    def has_remote_shards(self) -> bool:
        """Return whether a shard is not in the collection's directory."""
        return not all(is_store(get_local_shard_path(self.path, index)) for index in range(self.shard_count))

    @contextmanager
    def acquire_local_writers(self, ids: Sequence[str]) -> Iterator[list[tuple[StoreWriter, list[str]]]]:
        """Hold the write locks of all shards that own `ids`, and yield each one's writer and ids.

        If the block succeeds, the shards are then compacted.
        """
        self.require_writable()
        # Every process locks in shard order, which prevents deadlock.
        partitions = sorted(self._partition_items(ids, str).items())
        stores = [(self._get_local_store(index), partition) for index, partition in partitions]
        while True:
            with ExitStack() as stack:
                try:
                    writers = [
                        (stack.enter_context(store.acquire_writer()), partition)
                        for store, partition in stores
                    ]
                except RebuildPendingError:
                    pass
                else:
                    yield writers
                    for writer, _ in writers:
                        writer.compact_after_commit()
                    return
            self.resolve_rebuilds()

    @contextmanager
    def lock_collection(self) -> Iterator[None]:
        """Exclude rebuilds and the other holders of this lock. Reentrant, and needs no write access."""
        if self._lock_owner == threading.get_ident():
            yield
            return
        with ExitStack() as stack:
            key = self.load_manifest().key
            stack.enter_context(FileLock(self.path / SHARD_MANIFEST_FILE_NAME))
            if self._executor and self.has_remote_shards():
                stack.enter_context(self._executor.lock_collection(key))
            try:
                self._lock_owner = threading.get_ident()
                yield
            finally:
                self._lock_owner = None

    def rebuild_atomically[Result](
        self, create_request: Callable[[str], ShardRequest[Result]], progress: ProgressCallback | None
    ) -> list[Result]:
        """Prepare a rebuild on every shard, commit it, and install it.

        Args:
            create_request: Given the rebuild's id, returns the request that prepares a shard.
            progress: Counts the local shards that have prepared.

        Raises:
            UnreadPicturesError: With the failures of all shards. Like any error before the commit, it leaves
                every shard unchanged.
        """
        rebuild_id = uuid.uuid4().hex
        with self.lock_collection():
            self.resolve_rebuilds()
            self._run_on_leader(commit_log.BeginRebuild(rebuild_id))
            try:
                requests = dict.fromkeys(range(self.shard_count), create_request(rebuild_id))
                results = self._gather_results(requests, progress, rebuild_id)
                if not self._run_on_leader(commit_log.DecideRebuild(rebuild_id, commit=True)):
                    raise CollectionError(
                        f"{self.path} is unchanged: another writer aborted the rebuild after its lock expired"
                    )
            except Exception:
                with suppress(QbliError):  # Otherwise the next writer resolves it.
                    self.resolve_rebuilds()
                raise
            self.resolve_rebuilds()
        return results

    def resolve_rebuilds(self, active_id: str | None = None) -> None:
        """Wait for a running rebuild, then roll each one except `active_id` forward or back."""
        with self.lock_collection():
            statuses = self._gather_results(
                dict.fromkeys(range(self.shard_count), commit_log.GetRebuildStatus())
            )
            record = statuses[LEADER_SHARD_INDEX].record
            rebuild_ids = {status.prepared_id for status in statuses} | {
                record.rebuild_id if record else None
            }
            for rebuild_id in filter(None, rebuild_ids - {active_id}):
                is_committed = self._run_on_leader(commit_log.DecideRebuild(rebuild_id, commit=False))
                request = commit_log.FinishRebuild(rebuild_id, install=is_committed)
                self._gather_results(dict.fromkeys(range(self.shard_count), request))
                self._run_on_leader(commit_log.EndRebuild(rebuild_id))

    def _get_committed_id(self) -> str | None:
        return self._run_on_leader(commit_log.GetRebuildStatus()).committed_id

    def _run_on_leader[Result](self, request: ShardRequest[Result]) -> Result:
        return self._gather_results({LEADER_SHARD_INDEX: request})[0]

    def _partition_items[Item](
        self, items: Sequence[Item], get_id: Callable[[Item], str]
    ) -> dict[int, list[Item]]:
        shard_count, partitions = self.shard_count, defaultdict(list)
        for item in items:
            partitions[compute_shard_index(get_id(item), shard_count)].append(item)
        return partitions

    def _gather_results[Result](
        self,
        requests: Mapping[int, ShardRequest[Result]],
        progress: ProgressCallback | None = None,
        rebuild_id: str | None = None,
    ) -> list[Result]:
        """Run all requests, then raise the first exception or return the results in request order.

        A write that meets a prepared rebuild other than `rebuild_id` is repeated after that is resolved.
        """
        run_requests = functools.partial(self._run_requests, self.load_manifest(), wait_for_shards=True)
        responses = run_requests(requests, progress=progress)
        while blocked := [index for index in requests if isinstance(responses[index], RebuildPendingError)]:
            self.resolve_rebuilds(rebuild_id)
            responses |= run_requests({index: requests[index] for index in blocked})
        results: list[Result] = []
        for shard_index in requests:
            response = responses[shard_index]
            if rebuild_id and isinstance(response, UnreadPicturesError):
                errors = (error for error in responses.values() if isinstance(error, UnreadPicturesError))
                failures = [failure for error in errors for failure in error.failures]
                raise UnreadPicturesError(str(self.path), failures)
            if isinstance(response, Exception):
                raise response
            results.append(response)
        return results

    def _run_requests[Result](
        self,
        manifest: ShardManifest,
        requests: Mapping[int, ShardRequest[Result]],
        *,
        wait_for_shards: bool,
        progress: ProgressCallback | None = None,
    ) -> dict[int, Result | Exception]:
        if self._local_stores is None:
            raise CollectionError(f"{self.path} is closed")
        results: dict[int, Result | Exception] = {}
        for shard_index, request in requests.items():
            try:
                if store := self._open_local_store(shard_index):
                    results[shard_index] = request(store)
            except QbliError as error:
                results[shard_index] = error
            if progress:
                progress(len(results), len(requests))
        if remote_requests := {index: request for index, request in requests.items() if index not in results}:
            remote_results = self._run_remote_requests(manifest, remote_requests, wait_for_shards)
            for shard_index, result in remote_results.items():
                results[shard_index] = (
                    ShardError(f"shard {shard_index} of {self.path} cannot be reached: {result}")
                    if isinstance(result, ShardError)
                    else result
                )
        return results

    def _run_remote_requests[Result](
        self, manifest: ShardManifest, requests: Mapping[int, ShardRequest[Result]], wait_for_shards: bool
    ) -> dict[int, Result | Exception]:
        if not self._executor:
            error = ShardError(f"it is not in {self.path / SHARDS_DIRECTORY}, and no scheduler was given")
            return dict.fromkeys(requests, error)
        return self._executor.run_requests(
            manifest,
            requests,
            retry_timeout=WORKER_RESTART_TIMEOUT_SECONDS if wait_for_shards else 0,
            response_timeout=None if wait_for_shards else READ_RESPONSE_TIMEOUT_SECONDS,
        )

    def _get_local_store(self, shard_index: int) -> ShardStore:
        if store := self._open_local_store(shard_index):
            return store
        raise CollectionError(
            f"{self.path}: this operation needs every shard in {self.path / SHARDS_DIRECTORY}, "
            f"and shard {shard_index} is not there"
        )

    def _open_local_store(self, shard_index: int) -> ShardStore | None:
        if (stores := self._local_stores) is None:
            raise CollectionError(f"{self.path} is closed")
        if shard_index not in stores and is_store(path := get_local_shard_path(self.path, shard_index)):
            stores[shard_index] = ShardStore(path, readonly=self._readonly)
        return stores.get(shard_index)


def open_storage(
    path: Path, executor: ShardExecutor | None = None, *, readonly: bool = False
) -> LocalStore | ShardedStore:
    """Open the collection at `path`, sharded or not. `executor` gives access to remote shards."""
    if is_sharded(path):
        return ShardedStore(path, executor, readonly=readonly)
    return LocalStore(path, readonly=readonly)
