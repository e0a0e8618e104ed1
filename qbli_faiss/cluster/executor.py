"""Client side of the cluster: shard discovery, requests and retries."""

import os
import pickle
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError, Executor
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from distributed import KilledWorker

from qbli_faiss.cluster.connection import (
    LIVENESS_TIMEOUT_SECONDS,
    POLL_INTERVAL_SECONDS,
    ClusterConnection,
    WorkerTimeoutError,
)
from qbli_faiss.cluster.shard_actor import (
    SHARD_DIRECTORY_VARIABLE,
    ShardInventory,
    create_shards,
    list_shards,
)
from qbli_faiss.cluster.task_executor import ClusterFailedError, ClusterTaskExecutor
from qbli_faiss.cluster.wire_format import serialize_message
from qbli_faiss.errors import CollectionError, ShardError
from qbli_faiss.sharding.manifest import ShardManifest
from qbli_faiss.sharding.operations import CreateStoreRequest, ShardRequest

type _ShardOwners = dict[int, str | ShardError]  # Shard index to worker address, or to why there is none.


class DaskShardExecutor:
    """A `ShardExecutor` for the workers of one Dask scheduler. Connects on first use."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._lock = threading.RLock()
        self._connection: ClusterConnection | None = None
        self._connection_pid = os.getpid()
        self._shard_owners: dict[str, _ShardOwners] = {}  # By collection key.

    def close(self) -> None:
        """Disconnect from the scheduler. A forked process does not close its parent's connection."""
        with self._lock:
            cluster, self._connection, self._shard_owners = self._connection, None, {}
            if cluster and self._connection_pid == os.getpid():
                cluster.client.close()

    @contextmanager
    def open_task_executor(self) -> Iterator[tuple[Executor, int]]:
        """Yield an executor for extraction tasks, and the cluster's thread count.

        Raises:
            CollectionError: The scheduler is unreachable or has no workers, or Dask abandoned a task.
        """
        cluster = self._get_connection()
        if not (thread_count := sum(cluster.call_scheduler(cluster.client.nthreads).values())):
            raise CollectionError(f"the scheduler {self._address} has no workers")
        executor = ClusterTaskExecutor(cluster)
        try:
            yield executor, thread_count
        except (CancelledError, KilledWorker, ClusterFailedError) as error:
            raise CollectionError(
                f"the cluster at {self._address} failed: {error}. Repeat the add to resume."
            ) from error
        finally:
            executor.shutdown(wait=False)

    def create_shards(self, key: str, shard_count: int, request: CreateStoreRequest) -> None:
        """Create the shards of a new collection, assigned round-robin to the workers' shard directories.

        Raises:
            CollectionError: No worker has a shard directory.
            ShardError: A worker does not respond.
        """
        workers_by_location = {
            inventory.shard_location: worker for worker, inventory in self._fetch_inventories(key).items()
        }
        if not workers_by_location:
            raise CollectionError(
                f"no worker of {self._address} has a shard directory. "
                f"Start the workers with {SHARD_DIRECTORY_VARIABLE} set."
            )
        for offset, (_, worker) in enumerate(sorted(workers_by_location.items())):
            shard_indices = list(range(offset, shard_count, len(workers_by_location)))
            cluster = self._get_connection()
            call = partial(cluster.client.run, create_shards, key, shard_indices, request, workers=[worker])
            if isinstance(error := cluster.call_workers({worker: call}, None)[worker], ShardError):
                raise ShardError(f"shard {offset} cannot be created: {error}")

    def lock_collection(self, key: str) -> AbstractContextManager[None]:
        """Wait for the lock of the collection `key`, which all clients of the scheduler share."""
        return self._get_connection().acquire_lock(f"qbli-{key}")

    def run_requests[Result](
        self,
        manifest: ShardManifest,
        requests: Mapping[int, ShardRequest[Result]],
        *,
        retry_timeout: float,
        response_timeout: float | None,
    ) -> dict[int, Result | Exception]:
        """Run one request per shard index, and return each shard's result or exception.

        An unreachable shard is retried until `retry_timeout` seconds have elapsed, and at least once unless
        its worker timed out. `response_timeout` is the `timeout` of `ClusterConnection.call_workers`.
        """
        results = self._send_requests(manifest, requests, response_timeout)
        deadline = time.monotonic() + retry_timeout
        retry_count = 0
        while failed := {i: request for i, request in requests.items() if isinstance(results[i], ShardError)}:
            if time.monotonic() >= deadline:
                failed = {
                    i: request
                    for i, request in failed.items()
                    if not isinstance(results[i], WorkerTimeoutError)
                }
                if retry_count > 0 or not failed:
                    break
            elif retry_count > 0:
                time.sleep(POLL_INTERVAL_SECONDS)
            self._shard_owners.pop(manifest.key, None)  # A restarted worker can have a different address.
            results |= self._send_requests(manifest, failed, response_timeout)
            retry_count += 1
        return results

    def _send_requests[Result](
        self,
        manifest: ShardManifest,
        requests: Mapping[int, ShardRequest[Result]],
        response_timeout: float | None,
    ) -> dict[int, Result | Exception]:
        try:
            cluster = self._get_connection()
            owners = self._shard_owners.get(manifest.key) or self._discover_shard_owners(manifest.key)
        except CollectionError as error:
            return dict.fromkeys(requests, ShardError(error))
        if (last_index := max(owners, default=0)) >= manifest.shards:
            raise manifest.make_omitted_shard_error(f"shard {last_index} of {manifest.key} on a worker")
        results: dict[int, Result | Exception] = {}
        requests_by_worker: dict[str, dict[int, ShardRequest[Result]]] = defaultdict(dict)
        for shard_index, request in requests.items():
            owner = owners.get(shard_index, ShardError(f"no responding worker of {self._address} hosts it"))
            if isinstance(owner, str):
                requests_by_worker[owner][shard_index] = request
            else:
                results[shard_index] = owner
        calls = {
            worker: partial(cluster.call_actor, worker, manifest.key, serialize_message(worker_requests))
            for worker, worker_requests in requests_by_worker.items()
        }
        for worker, response in cluster.call_workers(calls, response_timeout).items():
            if isinstance(response, ShardError):
                results |= dict.fromkeys(requests_by_worker[worker], response)
            else:
                results |= pickle.loads(response)
        return results

    def _discover_shard_owners(self, key: str) -> _ShardOwners:
        """Assign one worker to each shard. Reject a duplicated shard, as its copies could diverge."""
        workers_by_shard: dict[int, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for worker, inventory in sorted(self._fetch_inventories(key).items()):
            for shard_index in inventory.shard_indices:
                workers_by_shard[shard_index][inventory.shard_location].append(worker)
        owners: _ShardOwners = {}
        for offset, (shard_index, workers_by_location) in enumerate(sorted(workers_by_shard.items())):
            if len(workers_by_location) > 1:
                locations = " and ".join(workers_by_location)
                owners[shard_index] = ShardError(f"it exists in both {locations}; keep only one copy")
            else:
                (workers,) = workers_by_location.values()
                owners[shard_index] = workers[offset % len(workers)]
        self._shard_owners[key] = owners
        return owners

    def _fetch_inventories(self, key: str) -> dict[str, ShardInventory]:
        """Ask each worker separately: one `Client.run` for all of them would wait for a frozen one."""
        cluster = self._get_connection()
        calls = {
            worker: partial(cluster.client.run, list_shards, key, workers=[worker], on_error="ignore")
            for worker in cluster.call_scheduler(cluster.client.nthreads)
        }
        responses = cluster.call_workers(calls, LIVENESS_TIMEOUT_SECONDS)
        return {
            worker: response[worker]
            for worker, response in responses.items()
            if not isinstance(response, ShardError) and response.get(worker)
        }

    def _get_connection(self) -> ClusterConnection:
        with self._lock:
            if self._connection and self._connection_pid != os.getpid():
                raise CollectionError(
                    f"the connection to {self._address} belongs to the parent process. "
                    "Open the collection after the fork."
                )
            if self._connection and self._connection.client.status != "running":
                self.close()
            if not self._connection:
                self._connection, self._connection_pid = ClusterConnection(self._address), os.getpid()
            return self._connection
