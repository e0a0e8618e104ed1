"""Ordered parallel map. It uses threads, because the kernels and the codecs release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import groupby

from qbli_faiss.errors import ArgumentError

type ProgressCallback = Callable[[int, int | None], object]
"""Called with the completed count and the total count, which is None if unknown."""

MAX_PENDING_TASKS_PER_WORKER = 8  # Keeps the workers busy while the caller commits.
MAX_PENDING_BYTES = 256 << 20
NETWORK_THREAD_COUNT = 16  # Hides the latency of an object store.


def resolve_worker_count(workers: int | None) -> int:
    """Return `workers`, or the number of usable CPUs if it is None.

    Raises:
        ArgumentError: `workers` is not a positive integer.
    """
    if workers is None:
        return os.process_cpu_count() or 1
    if not isinstance(workers, int) or workers < 1:
        raise ArgumentError(f"workers must be an integer of at least 1, not {workers!r}")
    return workers


@contextmanager
def unwrap_keyboard_interrupt() -> Iterator[None]:
    """Re-raise the `KeyboardInterrupt` that numba wraps in a `SystemError` when a kernel returns."""
    try:
        yield
    except SystemError as error:
        cause: BaseException | None = error
        while isinstance(cause, SystemError):
            cause = cause.__cause__
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        raise


def map_ordered[Task, Result](
    function: Callable[[Task], Result],
    tasks: Iterable[Task],
    workers: int,
    executor: Executor | None = None,
    get_bytes: Callable[[Task], int] = lambda _: 0,
) -> Iterator[Result]:
    """Yield `function(task)` for each task in order, consuming `tasks` incrementally.

    Args:
        function: The function to apply. Its exceptions propagate to the caller.
        tasks: At most `MAX_PENDING_TASKS_PER_WORKER * workers` are submitted and not yet yielded.
        workers: The thread count. With 1 and no `executor`, tasks run on the calling thread.
        executor: Replaces the internal thread pool, and is not shut down.
        get_bytes: The memory of a task's result. The pending tasks take about `MAX_PENDING_BYTES` at most.
    """
    if workers == 1 and not executor:
        with unwrap_keyboard_interrupt():
            yield from map(function, tasks)
        return
    active_executor = executor or ThreadPoolExecutor(workers, "qbli")
    pending_futures: deque[Future[Result]] = deque()
    pending_sizes: deque[int] = deque()
    try:
        for task in tasks:
            pending_futures.append(active_executor.submit(function, task))
            pending_sizes.append(get_bytes(task))
            while pending_futures and (
                pending_futures[0].done()
                or len(pending_futures) >= MAX_PENDING_TASKS_PER_WORKER * workers
                or sum(pending_sizes) > MAX_PENDING_BYTES
            ):
                pending_sizes.popleft()
                yield pending_futures.popleft().result()
        while pending_futures:
            yield pending_futures.popleft().result()
    finally:
        if not executor:
            active_executor.shutdown(wait=False, cancel_futures=True)


def map_network_tasks[Task, Result](
    function: Callable[[Task], Result],
    tasks: Iterable[Task],
    is_remote: Callable[[Task], bool],
    get_bytes: Callable[[Task], int] = lambda _: 0,
) -> Iterator[Result]:
    """Like `map_ordered` for each run of remote tasks. Any other runs before `tasks` is advanced again."""
    for is_concurrent, run in groupby(tasks, is_remote):
        yield from map_ordered(function, run, NETWORK_THREAD_COUNT if is_concurrent else 1, None, get_bytes)
