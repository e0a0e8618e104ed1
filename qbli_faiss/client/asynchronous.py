"""`AsyncClient`, which sends requests from the event loop, and reads and encodes images on threads."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Generator
from contextlib import AsyncExitStack, aclosing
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
from qbli_faiss.errors import QbliError
from qbli_faiss.models.entry import Entry


def _bind_call[**P, T](
    function: Callable[P, Operation[T]],
) -> Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, T]]:
    async def call(self: AsyncClient, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._run_operation(function(*args, **kwargs))

    return wrap_operation(call, function)


def _bind_iterator[**P, T](
    function: Callable[P, StreamOperation[T]],
) -> Callable[Concatenate[AsyncClient, P], AsyncIterator[T]]:
    def iterate(self: AsyncClient, /, *args: P.args, **kwargs: P.kwargs) -> AsyncIterator[T]:
        return self._iter_operation(function(*args, **kwargs), [])

    return wrap_operation(iterate, function)


async def _cancel_tasks(tasks: set[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


class AsyncClient:
    """`Client` for asyncio. `list`, `search_many` and `duplicates` are asynchronous iterators."""

    def __init__(
        self,
        url: str,
        token: str | None = None,
        *,
        timeout: float | None = DEFAULT_TIMEOUT_SECONDS,
        retries: int = DEFAULT_RETRIES,
        **http_options: Any,
    ) -> None:
        self._connection = Connection(httpx2.AsyncClient, url, token, timeout, retries, http_options)

    async def close(self) -> None:
        """Close the connections."""
        await self._connection.http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception_info: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"AsyncClient({self._connection.url!r})"

    def __aiter__(self) -> AsyncIterator[Entry]:
        return self.list()

    async def _run_operation[T](self, operation: Operation[T]) -> T:
        results: list[T] = []
        await anext(self._iter_operation(operation, results), None)  # Only a stream has values.
        return results[0]

    async def _iter_operation(self, operation: Generator[Any, Any, Any], results: Any) -> AsyncGenerator[Any]:
        """Append the return value to `results`, because an asynchronous generator has none."""
        outcome = None
        tasks: set[asyncio.Task[Any]] = set()
        async with AsyncExitStack() as resources:
            resources.push_async_callback(_cancel_tasks, tasks)
            while not isinstance(
                effect := await asyncio.to_thread(advance_operation, operation, outcome), Finished
            ):
                outcome = None
                if isinstance(effect, Emit):
                    for value in effect.values:
                        yield value
                    continue
                try:
                    with self._connection.translate_errors():
                        outcome = await self._perform_effect(effect, resources, tasks)
                except QbliError as error:
                    outcome = error
            results.append(effect.value)

    async def _perform_effect(
        self, effect: Effect, resources: AsyncExitStack, tasks: set[asyncio.Task[Any]]
    ) -> Any:
        match effect:
            case Start():
                task = asyncio.create_task(self._run_operation(effect.operation))
                tasks.add(task)
                return task
            case Wait():
                tasks.remove(effect.handle)
                return await effect.handle
            case ReadLine():
                return await anext(effect.lines, None)
            case Request():
                for attempt in count():
                    request = self._connection.build_request(effect)
                    response = await self._connection.http.send(request, stream=effect.is_stream)
                    if response.is_success and effect.is_stream:
                        return (await resources.enter_async_context(aclosing(response))).aiter_lines()
                    if response.is_success:
                        return response
                    await response.aread()
                    await asyncio.sleep(self._connection.get_retry_delay(response, attempt))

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
