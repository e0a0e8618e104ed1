"""A connection to a Dask scheduler and its workers, on which no call waits for a frozen process.

Dask's own calls have no timeout, so each runs as a coroutine on the client's event loop, and is cancelled.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from distributed import Actor, Client, Semaphore

from qbli_faiss.cluster.shard_actor import ShardActor
from qbli_faiss.deadline import get_remaining_seconds
from qbli_faiss.errors import CollectionError, ShardError

CONNECT_TIMEOUT_SECONDS = 10
# How long a process may leave a ping unanswered. A worker's first call imports this package meanwhile.
LIVENESS_TIMEOUT_SECONDS = 15.0
# Giving up on a write or a rebuild wastes more, and a codec can hold the worker's GIL.
WRITE_LIVENESS_TIMEOUT_SECONDS = 60.0
DEADLINE_GRACE_SECONDS = 2.0  # A search still fetches its hits after its deadline.
POLL_INTERVAL_SECONDS = 0.2
ACTOR_POLL_INTERVAL_SECONDS = 0.01
ACTOR_PRIORITY = 1000  # Starts an actor ahead of queued extraction tasks, whose priority is 0.

type RemoteCall = Callable[[], Awaitable[Any]]


class WorkerTimeoutError(ShardError):
    """A worker is connected, but does not respond."""


class _Client(Client):  # type: ignore[misc]
    def start(self, **options: Any) -> None:
        """Close the client if it cannot connect: Dask leaves it running, which delays interpreter exit."""
        try:
            super().start(**options)
        except BaseException:
            self.close()
            raise


def limit_timeout(timeout: float) -> float:
    """Shorten `timeout` to the current deadline, but not below `DEADLINE_GRACE_SECONDS`."""
    return min(timeout, max(get_remaining_seconds(), DEADLINE_GRACE_SECONDS))


class ClusterConnection:
    """A Dask client, with its actors and its unresponsive workers.

    Raises:
        CollectionError: The scheduler is unreachable.
    """

    def __init__(self, address: str) -> None:
        self._address = address
        try:
            self.client: Any = _Client(
                address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False, direct_to_workers=True
            )
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise CollectionError(f"the scheduler {address} cannot be reached: {error}") from error
        # Both are keyed by worker address, and used only on the event loop.
        self._actors: dict[str, tuple[Any, Any]] = {}  # An actor's future, and its `run_requests`.
        self._recovery_tasks: dict[str, asyncio.Task[None]] = {}

    def call_scheduler(self, call: RemoteCall) -> Any:
        """Return the result of `call`, or raise `CollectionError` if the scheduler does not respond."""
        timeout = limit_timeout(LIVENESS_TIMEOUT_SECONDS)
        try:
            return self._run_on_loop(call, timeout)
        except OSError as error:
            reason = str(error) or f"no response in {timeout:.3g} s"
            raise CollectionError(f"the scheduler {self._address} does not respond: {reason}") from error

    def call_workers(self, calls: Mapping[str, RemoteCall], timeout: float | None) -> dict[str, Any]:
        """Run one call per worker address concurrently, and return each result or `ShardError`.

        A worker that times out fails its later calls at once, until it answers a ping or leaves the cluster.

        Args:
            calls: Calls by worker address.
            timeout: Seconds, further limited by the current deadline. None waits while pings are answered.
        """
        liveness_timeout = WRITE_LIVENESS_TIMEOUT_SECONDS if timeout is None else LIVENESS_TIMEOUT_SECONDS
        call_timeout = math.inf if timeout is None else limit_timeout(timeout)

        async def call_all() -> list[Any]:
            return await asyncio.gather(
                *(
                    self._call_worker(worker, call, call_timeout, liveness_timeout)
                    for worker, call in calls.items()
                )
            )

        try:
            return dict(zip(calls, self._run_on_loop(call_all, None), strict=True))
        except OSError as error:
            return dict.fromkeys(calls, ShardError(error))

    async def ping_workers(self, timeout: float) -> dict[str, ShardError | None]:
        """Return each worker's error, or None if it responds. Raise `OSError` if the scheduler does not."""
        workers = await asyncio.wait_for(self.client.nthreads(), timeout)
        errors = await asyncio.gather(
            *(
                self._call_worker(worker, partial(self._ping_worker, worker, timeout), math.inf, timeout)
                for worker in workers
            )
        )
        return dict(zip(workers, errors, strict=True))

    async def call_actor(self, worker: str, key: str, payload: bytes) -> Any:
        """Call `ShardActor.run_requests` on `worker`, and start the actor first if necessary."""
        # An actor's future has the status "finished" for as long as its worker is running.
        self._actors = {
            address: actor for address, actor in self._actors.items() if actor[0].status == "finished"
        }
        if worker not in self._actors:
            future = self.client.submit(
                ShardActor, actor=True, workers=[worker], pure=False, priority=ACTOR_PRIORITY
            )
            while future.status == "pending":
                await asyncio.sleep(ACTOR_POLL_INTERVAL_SECONDS)
            if future.status != "finished":
                raise ConnectionError(f"its actor has the status {future.status!r}")
            with self.client.as_current():  # Otherwise the actor binds to the program's default client.
                self._actors.setdefault(worker, (future, Actor(ShardActor, worker, future.key).run_requests))
        _, run_requests = self._actors[worker]
        return await run_requests(key, payload)

    @contextmanager
    def acquire_lock(self, name: str) -> Iterator[None]:
        """Wait for a lock on the scheduler. Dask renews its lease, which expires after this process exits."""

        async def create_semaphore() -> Any:
            return await Semaphore(1, name, scheduler_rpc=self.client.scheduler, loop=self.client.loop)

        semaphore = self.call_scheduler(create_semaphore)
        while not self.call_scheduler(lambda: semaphore.acquire(timeout=POLL_INTERVAL_SECONDS)):
            pass
        try:
            yield
        finally:
            with suppress(CollectionError):
                self.call_scheduler(semaphore.release)

    def _run_on_loop(self, call: RemoteCall, timeout: float | None) -> Any:
        async def run_call() -> Any:
            return await asyncio.wait_for(call(), timeout)

        future = asyncio.run_coroutine_threadsafe(run_call(), self.client.loop.asyncio_loop)
        try:
            while not wait([future], POLL_INTERVAL_SECONDS).done:
                if self.client.status == "closed":  # Its event loop has stopped.
                    raise ConnectionError(f"the connection to {self._address} was closed")
            return future.result()
        finally:
            future.cancel()

    async def _call_worker(
        self, worker: str, call: RemoteCall, timeout: float, liveness_timeout: float
    ) -> Any:
        if worker in self._recovery_tasks:
            return WorkerTimeoutError(f"its worker {worker} has not responded since an earlier timeout")
        start_time = time.monotonic()
        call_task = asyncio.ensure_future(call())
        monitor_task = asyncio.create_task(self._monitor_worker(worker, liveness_timeout))
        try:
            async with asyncio.timeout(None if math.isinf(timeout) else timeout):
                await asyncio.wait([call_task, monitor_task], return_when=asyncio.FIRST_COMPLETED)
            return (call_task if call_task.done() else monitor_task).result()
        except TimeoutError:
            if worker not in self._recovery_tasks:
                self._recovery_tasks[worker] = asyncio.create_task(self._wait_for_recovery(worker))
            elapsed_seconds = time.monotonic() - start_time
            return WorkerTimeoutError(f"its worker {worker} did not respond in {elapsed_seconds:.3g} s")
        except OSError as error:
            return ShardError(f"its worker {worker} does not respond: {error}")
        finally:
            call_task.cancel()
            monitor_task.cancel()

    async def _monitor_worker(self, worker: str, liveness_timeout: float) -> None:
        """Raise `TimeoutError` if the worker freezes, or `ConnectionError` if it exits."""
        while True:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
            await self._ping_worker(worker, liveness_timeout)

    async def _ping_worker(self, worker: str, timeout: float) -> None:
        async def ping() -> None:
            while True:
                with suppress(OSError):  # Dask's connect timeout can be shorter than `timeout`.
                    await self.client.rpc(worker).identity()
                    return
                await asyncio.sleep(POLL_INTERVAL_SECONDS)

        ping_task = asyncio.create_task(ping())
        try:
            async with asyncio.timeout(timeout):
                while not (await asyncio.wait([ping_task], timeout=POLL_INTERVAL_SECONDS))[0]:
                    if not await self.client.nthreads([worker]):
                        raise ConnectionError("it has left the cluster")
        finally:
            ping_task.cancel()

    async def _wait_for_recovery(self, worker: str) -> None:
        with suppress(OSError):
            while self.client.status == "running":
                with suppress(TimeoutError):
                    await self._ping_worker(worker, LIVENESS_TIMEOUT_SECONDS)
                    break
        del self._recovery_tasks[worker]
