"""The deadline of the current operation, which long loops poll. It is also how an operation is cancelled."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from qbli_faiss.errors import DeadlineError


@dataclass
class Deadline:
    """A `time.monotonic` value, bounded by that of the enclosing scope."""

    expiry: float = math.inf
    parent: Deadline | None = None
    preempt: Callable[[], None] | None = None
    """Called between pages, while no lock or snapshot is held. It may block, to let other work run."""

    @property
    def remaining_seconds(self) -> float:
        """Infinite without a timeout, and negative once expired."""
        remaining = self.expiry - time.monotonic()
        return min(remaining, self.parent.remaining_seconds) if self.parent else remaining

    def cancel(self) -> None:
        """Expire now. Any thread may call it."""
        self.expiry = -math.inf


_current_deadline: ContextVar[Deadline | None] = ContextVar("deadline", default=None)


@contextmanager
def deadline_scope(timeout: float | None, preempt: Callable[[], None] | None = None) -> Iterator[Deadline]:
    """Limit the enclosed code of this context to `timeout` seconds. None sets no further limit."""
    expiry, parent = math.inf if timeout is None else time.monotonic() + timeout, _current_deadline.get()
    deadline = Deadline(expiry, parent, preempt or (parent.preempt if parent else None))
    with _current_deadline.set(deadline):
        yield deadline


def get_remaining_seconds() -> float:
    """Return the `remaining_seconds` of the innermost scope."""
    return deadline.remaining_seconds if (deadline := _current_deadline.get()) else math.inf


def is_deadline_expired() -> bool:
    """Return whether the current operation has timed out or was cancelled."""
    return get_remaining_seconds() <= 0


def require_unexpired_deadline() -> None:
    """Raise `DeadlineError` if `is_deadline_expired`."""
    if is_deadline_expired():
        raise DeadlineError("the operation timed out or was cancelled")


def yield_to_other_work() -> None:
    """Call `Deadline.preempt`, and then `require_unexpired_deadline`. Hold no lock or snapshot."""
    if (deadline := _current_deadline.get()) and deadline.preempt:
        deadline.preempt()
    require_unexpired_deadline()


def iter_until_deadline[T](items: Iterable[T]) -> Iterator[T]:
    """Yield `items`. Before any but the first, call `yield_to_other_work`."""
    for index, item in enumerate(items):
        if index:
            yield_to_other_work()
        yield item
