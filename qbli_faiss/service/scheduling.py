"""Admission control, and the threads that run the work of requests."""

import asyncio
import contextvars
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from prometheus_client import Gauge
from starlette.exceptions import HTTPException

from qbli_faiss.deadline import deadline_scope, require_unexpired_deadline

MAX_UPLOAD_COUNT = 256  # each holds a socket, and perhaps a temporary file
FOREGROUND_SECONDS = 0.25  # most queries take less


class AdmissionController:
    """Bounds the requests that are queued or running, and separately those that are uploading.

    A stalled upload therefore delays nothing. Only the event loop's thread may use an instance.
    """

    def __init__(self, max_job_count: int, request_gauge: Gauge) -> None:
        """`request_gauge` counts the requests that are uploading, queued or running."""
        self._request_gauge = request_gauge
        self.max_job_count, self._job_count = max_job_count, 0
        self._uploads: dict[asyncio.Timeout, None] = {}  # ordered by the time of their last data

    def require_capacity(self) -> None:
        """Raise `HTTPException` with status 503 if the queue is full."""
        if self._job_count >= self.max_job_count:
            raise HTTPException(503, "the service is busy; try again", {"Retry-After": "1"})

    @contextmanager
    def admit_job(self) -> Iterator[None]:
        """Count a job while it is queued or running. Errors are as in `require_capacity`."""
        self.require_capacity()
        self._job_count += 1
        try:
            with self._request_gauge.track_inprogress():
                yield
        finally:
            self._job_count -= 1

    @contextmanager
    def track_upload(self, timeout: asyncio.Timeout) -> Iterator[None]:
        """Count a wait for data. Above `MAX_UPLOAD_COUNT`, the `timeout` of the longest wait expires."""
        if len(self._uploads) >= MAX_UPLOAD_COUNT:
            del self._uploads[oldest := next(iter(self._uploads))]
            if not oldest.expired():
                oldest.reschedule(0)
        self._uploads[timeout] = None
        try:
            with self._request_gauge.track_inprogress():
                yield
        finally:
            self._uploads.pop(timeout, None)


class _FairSemaphore:
    """Serves waiters in order. With `threading.Semaphore`, a thread that releases can reacquire at once."""

    def __init__(self, slot_count: int) -> None:
        self._lock, self._free_count, self._waiters = threading.Lock(), slot_count, deque[threading.Event]()

    def __enter__(self) -> None:
        with self._lock:
            if self._free_count:
                self._free_count -= 1
                return
            self._waiters.append(waiter := threading.Event())
        waiter.wait()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            if self._waiters:
                self._waiters.popleft().set()
            else:
                self._free_count += 1


class JobScheduler:
    """Runs jobs on threads. Long jobs move to the background, where they alternate page by page."""

    def __init__(self, admission_controller: AdmissionController, slot_count: int, thread_name: str) -> None:
        """Up to `slot_count` jobs run in the foreground, and as many in the background."""
        self._admission_controller = admission_controller
        self._foreground_slots, self._background_slots = (
            _FairSemaphore(slot_count),
            _FairSemaphore(slot_count),
        )
        self._executor = ThreadPoolExecutor(max(1, admission_controller.max_job_count), thread_name)

    async def run_job[T](self, function: Callable[[], T]) -> T:
        """Await `function()`, which runs under the deadline of the calling context."""
        with self._admission_controller.admit_job():
            return await asyncio.get_running_loop().run_in_executor(
                self._executor, contextvars.copy_context().run, self._run_in_slot, function
            )

    def _run_in_slot[T](self, function: Callable[[], T]) -> T:
        with ExitStack() as slot:
            slot.enter_context(self._foreground_slots)
            demotion_time = time.monotonic() + FOREGROUND_SECONDS

            def requeue_in_background() -> None:
                if time.monotonic() > demotion_time:
                    slot.close()
                    slot.enter_context(self._background_slots)

            with deadline_scope(None, requeue_in_background):
                require_unexpired_deadline()
                return function()
