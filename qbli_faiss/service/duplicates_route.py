"""The route that streams duplicate groups as JSON Lines, because a scan can outlast any proxy's timeout."""

import asyncio
import json
import time
from collections.abc import Callable
from typing import override

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from qbli_faiss.collection import Collection
from qbli_faiss.deadline import yield_to_other_work
from qbli_faiss.errors import DeadlineError
from qbli_faiss.service import schemas
from qbli_faiss.service.auth import AccessLevel
from qbli_faiss.service.routing import RouteRegistry
from qbli_faiss.service.scheduling import JobScheduler

JSON_LINES_MEDIA_TYPE = "application/x-ndjson"
PROGRESS_INTERVAL_SECONDS = 0.5
SEND_TIMEOUT_SECONDS = 300  # A client that stops reading must not keep its slot.

type _WriteLine = Callable[[object], None]


class _JobStreamResponse(Response):
    """Sends the lines that a job writes. An error before the first is an ordinary error response."""

    def __init__(self, scheduler: JobScheduler, write_lines: Callable[[_WriteLine], None]) -> None:
        super().__init__()
        self._scheduler, self._write_lines = scheduler, write_lines

    @override
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop = asyncio.get_running_loop()
        headers = [(b"content-type", JSON_LINES_MEDIA_TYPE.encode()), (b"x-accel-buffering", b"no")]
        unsent: list[Message] = [{"type": "http.response.start", "status": 200, "headers": headers}]

        async def send_body(body: bytes) -> None:
            if unsent:
                await send(unsent.pop())
            async with asyncio.timeout(SEND_TIMEOUT_SECONDS):
                await send({"type": "http.response.body", "body": body, "more_body": bool(body)})

        def write_line(value: object) -> None:
            asyncio.run_coroutine_threadsafe(send_body(f"{json.dumps(value)}\n".encode()), loop).result()

        try:
            await self._scheduler.run_job(lambda: self._write_lines(write_line))
        except DeadlineError:  # The client has disconnected.
            if unsent:
                raise
        await send_body(b"")


def add_duplicates_route(routes: RouteRegistry, collection: Collection, read_scheduler: JobScheduler) -> None:
    """Add /duplicates, which uses one thread of `read_scheduler`."""

    @routes.register_route(
        "POST",
        "/duplicates",
        AccessLevel.READ,
        response_class=Response,
        responses={200: {"content": {JSON_LINES_MEDIA_TYPE: {}}}},
    )
    async def find_duplicates(query: schemas.DuplicatesQuery) -> Response:
        """Lines with `members` are groups. The others have the progress, and the last has `finished`."""

        def write_lines(write_line: _WriteLine) -> None:
            next_progress_time = 0.0

            def write_progress(completed_count: int, total_count: int | None) -> None:
                nonlocal next_progress_time
                yield_to_other_work()
                if time.monotonic() >= next_progress_time:
                    write_line({"completed": completed_count, "total": total_count})
                    next_progress_time = time.monotonic() + PROGRESS_INTERVAL_SECONDS

            for group in collection.duplicates(**dict(query), workers=1, progress=write_progress):
                write_line({"members": [member.to_json() for member in group]})
                yield_to_other_work()
            write_line({"finished": True})

        return _JobStreamResponse(read_scheduler, write_lines)
