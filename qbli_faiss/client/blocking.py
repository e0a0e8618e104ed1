"""`Client`, which runs operations on the calling thread."""

import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import count
from typing import Any, Concatenate, Self

import httpx2

from qbli_faiss.client import adding, operations
from qbli_faiss.client.connection import DEFAULT_RETRIES, DEFAULT_TIMEOUT_SECONDS, Connection
from qbli_faiss.client.effects import (
    Effect,
    Emit,
    Finished,
    Operation,
    ReadLine,
    Request,
    Start,
    StreamOperation,
    Wait,
    advance_operation,
    wrap_operation,
)
from qbli_faiss.errors import ArgumentError, MissingEntryError, QbliError
from qbli_faiss.models.entry import Entry

MAX_THREADS = 100


def _bind_call[**P, T](function: Callable[P, Operation[T]]) -> Callable[Concatenate[Client, P], T]:
    def call(self: Client, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._run_operation(function(*args, **kwargs))

    return wrap_operation(call, function)


def _bind_iterator[**P, T](
    function: Callable[P, StreamOperation[T]],
) -> Callable[Concatenate[Client, P], Iterator[T]]:
    def iterate(self: Client, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        return self._iter_operation(function(*args, **kwargs))

    return wrap_operation(iterate, function)


class Client:
    """The search and entry methods of `Collection`, on a service. Thread-safe.

    Args:
        url: The service's address, with the path that it is mounted at.
        token: Its read or write token.
        timeout: The seconds to wait for a connection, and for each part of a response. None waits forever.
        retries: How often to repeat a request that gets a 503, after its `Retry-After`.
        **http_options: Passed to the httpx2 client, such as `verify` or `proxy`.
    """

    def __init__(
        self,
        url: str,
        token: str | None = None,
        *,
        timeout: float | None = DEFAULT_TIMEOUT_SECONDS,
        retries: int = DEFAULT_RETRIES,
        **http_options: Any,
    ) -> None:
        self._connection = Connection(httpx2.Client, url, token, timeout, retries, http_options)
        self._executor = ThreadPoolExecutor(MAX_THREADS, "qbli-client")

    def close(self) -> None:
        """Close the connections."""
        self._executor.shutdown(wait=False, cancel_futures=True)
        self._connection.http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Client({self._connection.url!r})"

    def __len__(self) -> int:
        return self.count_entries()

    def __contains__(self, id: Any) -> bool:
        try:
            return bool(self.get(id))
        except MissingEntryError, ArgumentError:
            return False

    def __iter__(self) -> Iterator[Entry]:
        return self.list()

    def _run_operation[T](self, operation: Operation[T]) -> T:
        try:
            raise AssertionError(next(self._iter_operation(operation)))  # Only a stream has values.
        except StopIteration as stop:
            result: T = stop.value
            return result

    def _iter_operation(self, operation: Generator[Any, Any, Any]) -> Generator[Any, None, Any]:
        outcome = None
        with closing(operation), ExitStack() as resources:
            while not isinstance(effect := advance_operation(operation, outcome), Finished):
                if isinstance(effect, Emit):
                    yield from effect.values
                    outcome = None
                    continue
                try:
                    with self._connection.translate_errors():
                        outcome = self._perform_effect(effect, resources)
                except QbliError as error:
                    outcome = error
            return effect.value

    def _perform_effect(self, effect: Effect, resources: ExitStack) -> Any:
        match effect:
            case Start():
                return self._executor.submit(self._run_operation, effect.operation)
            case Wait():
                return effect.handle.result()
            case ReadLine():
                return next(effect.lines, None)
            case Request():
                for attempt in count():
                    request = self._connection.build_request(effect)
                    response = self._connection.http.send(request, stream=effect.is_stream)
                    if response.is_success and effect.is_stream:
                        return resources.enter_context(closing(response)).iter_lines()
                    if response.is_success:
                        return response
                    response.read()
                    time.sleep(self._connection.get_retry_delay(response, attempt))

    add = _bind_call(adding.add)
    add_many = _bind_call(adding.add_many)
    compare = _bind_call(operations.compare)
    count_entries = _bind_call(operations.count_entries)
    duplicates = _bind_iterator(operations.duplicates)
    get = _bind_call(operations.get)
    info = _bind_call(operations.info)
    list = _bind_iterator(operations.list_entries)
    preview = _bind_call(operations.preview)
    remove = _bind_call(operations.remove)
    remove_by_filter = _bind_call(operations.remove_by_filter)
    remove_many = _bind_call(operations.remove_many)
    search = _bind_call(operations.search)
    search_like = _bind_call(operations.search_like)
    search_many = _bind_iterator(operations.search_many)
    search_signature = _bind_call(operations.search_signature)
    update = _bind_call(operations.update)
