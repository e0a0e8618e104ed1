"""What an operation asks of its client. Operations do no network I/O, so both clients can run them."""

import inspect
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from qbli_faiss.errors import QbliError


@dataclass(frozen=True)
class Request:
    """Yields the successful response or, with `is_stream`, an iterator for `ReadLine`.

    Attributes:
        method: The HTTP method.
        path: Percent-encoded, and relative to the service's URL.
        options: The keyword arguments of httpx2's `build_request`.
        work_seconds: The time that the caller has allowed the service, which extends the timeout.
        is_stream: Whether to read the body line by line.
    """

    method: str
    path: str
    options: Mapping[str, Any] = field(default_factory=dict)
    work_seconds: float = 0
    is_stream: bool = False


@dataclass(frozen=True)
class ReadLine:
    """Yields the next line of a streamed response, or None at its end."""

    lines: Any


@dataclass(frozen=True)
class Start:
    """Runs `operation` concurrently, and yields a handle for `Wait`."""

    operation: Operation[Any]


@dataclass(frozen=True)
class Wait:
    """Yields the result of a started operation."""

    handle: Any


@dataclass(frozen=True)
class Emit[T]:
    """Passes values to the caller of an iterator."""

    values: Iterable[T]


@dataclass(frozen=True)
class Finished:
    """The return value of an operation."""

    value: Any


type Effect = Request | ReadLine | Start | Wait
type Operation[T] = Generator[Effect, Any, T]
type StreamOperation[T] = Generator[Effect | Emit[T], Any]


def wrap_operation[Method: Callable[..., Any]](method: Method, function: Callable[..., Any]) -> Method:
    """Give a client's `method` the name, docstring and parameters of the operation that it runs."""
    parameters = inspect.signature(function).parameters.values()
    method.__name__, method.__doc__ = function.__name__, function.__doc__
    method.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY), *parameters]
    )
    return method


def advance_operation(operation: Generator[Any, Any, Any], outcome: object) -> Effect | Emit[Any] | Finished:
    """Resume `operation` with the result or the error of its last effect, and return its next one."""
    try:
        effect: Effect = (
            operation.throw(outcome) if isinstance(outcome, QbliError) else operation.send(outcome)
        )
    except StopIteration as stop:
        return Finished(stop.value)
    return effect


def map_operations[T](
    operations: Iterable[Operation[T]], concurrency: int, handle_result: Callable[[T], Iterable[Any]]
) -> Generator[Any, Any]:
    """Run up to `concurrency` operations at once. `handle_result` maps each result to effects."""
    handles: deque[Any] = deque()
    for operation in operations:
        if len(handles) >= concurrency:
            yield from handle_result((yield Wait(handles.popleft())))
        handles.append((yield Start(operation)))
    while handles:
        yield from handle_result((yield Wait(handles.popleft())))
