"""An executor of extraction tasks that avoids frozen workers."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, override

from qbli_faiss.cluster import connection
from qbli_faiss.cluster.connection import ClusterConnection, WorkerTimeoutError
from qbli_faiss.errors import CollectionError

MONITOR_INTERVAL_SECONDS = 1.0


class ClusterFailedError(CollectionError):
    """The scheduler or all workers have stopped responding."""


class ClusterTaskExecutor(Executor):
    """Runs idempotent tasks on any worker.

    Dask itself reruns the tasks of a worker that exits, but waits minutes for a frozen one. So all unfinished
    tasks are submitted again, to the other workers. They can raise `ClusterFailedError`.
    """

    def __init__(self, cluster: ClusterConnection) -> None:
        self._cluster, self._loop = cluster, cluster.client.loop.asyncio_loop
        self._allowed_workers: list[str] | None = None  # None allows all.
        self._workers_changed = asyncio.Event()
        self._failure_reason: str | None = None
        self._futures: set[Future[Any]] = set()
        self._monitor = asyncio.run_coroutine_threadsafe(self._monitor_workers(), self._loop)

    @override
    def submit[**Arguments, Result](
        self, function: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Future[Result]:
        future = asyncio.run_coroutine_threadsafe(self._run_task(function, args, kwargs), self._loop)
        self._futures.add(future)
        future.add_done_callback(self._futures.discard)
        return future

    @override
    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Cancel the unfinished tasks, whatever the arguments."""
        for future in (self._monitor, *self._futures.copy()):
            future.cancel()

    async def _run_task(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        while not self._failure_reason:
            future = self._cluster.client.submit(
                function, *args, **kwargs, pure=False, workers=self._allowed_workers
            )
            result_task = asyncio.ensure_future(future)
            change_task = asyncio.create_task(self._workers_changed.wait())
            try:
                await asyncio.wait([result_task, change_task], return_when=asyncio.FIRST_COMPLETED)
                if result_task.done():
                    return result_task.result()
            finally:
                result_task.cancel()
                change_task.cancel()
                future.release()
        raise ClusterFailedError(self._failure_reason)

    async def _monitor_workers(self) -> None:
        timeout, last_response_time = connection.WRITE_LIVENESS_TIMEOUT_SECONDS, time.monotonic()
        while not self._failure_reason:
            await asyncio.sleep(MONITOR_INTERVAL_SECONDS)
            try:
                errors = await self._cluster.ping_workers(timeout)
            except OSError:
                self._failure_reason = "its scheduler does not respond"
                break
            if responsive_workers := sorted(worker for worker, error in errors.items() if not error):
                last_response_time = time.monotonic()
                has_frozen_worker = any(isinstance(error, WorkerTimeoutError) for error in errors.values())
                allowed_workers = responsive_workers if has_frozen_worker else None
                if allowed_workers != self._allowed_workers:
                    self._allowed_workers = allowed_workers
                    self._workers_changed.set()
                    self._workers_changed = asyncio.Event()
            elif time.monotonic() - last_response_time > timeout:
                self._failure_reason = f"no worker has responded for {timeout:g} s"
        self._workers_changed.set()
