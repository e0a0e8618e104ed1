"""Reading of a request body within its limits, and detection of the client's disconnection after it."""

import asyncio

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import Message, Receive, Scope

from qbli_faiss.deadline import Deadline
from qbli_faiss.service.scheduling import AdmissionController

UPLOAD_TIMEOUT_SECONDS = 300


class BodyReceiver:
    """Wraps the ASGI `receive` of one request."""

    def __init__(
        self,
        scope: Scope,
        receive: Receive,
        max_body_bytes: int,
        admission_controller: AdmissionController,
        deadline: Deadline,
    ) -> None:
        """Check Content-Length. `deadline` is cancelled if the client disconnects after sending its body."""
        self._receive, self._max_body_bytes, self._received_bytes = receive, max_body_bytes, 0
        self._admission_controller, self._deadline = admission_controller, deadline
        self._upload_expiry = asyncio.get_running_loop().time() + UPLOAD_TIMEOUT_SECONDS
        self._disconnect_watcher: asyncio.Task[None] | None = None
        if (content_length := Headers(scope=scope).get("content-length", "")).isdecimal():
            self._check_body_size(float(content_length))  # int() raises above 4,300 digits.

    async def receive_message(self) -> Message:
        """Return the next message, or raise `HTTPException` with status 408 or 413."""
        try:
            async with asyncio.timeout_at(self._upload_expiry) as timeout:
                with self._admission_controller.track_upload(timeout):
                    message = await self._receive()
        except TimeoutError:
            raise HTTPException(408, "the upload timed out", {"Connection": "close"}) from None
        self._received_bytes += len(message.get("body", b""))
        self._check_body_size(self._received_bytes)
        if message["type"] == "http.request" and not message.get("more_body"):
            self._disconnect_watcher = asyncio.create_task(self._watch_disconnect())
        return message

    def close(self) -> None:
        """Stop watching the connection."""
        if self._disconnect_watcher:
            self._disconnect_watcher.cancel()

    async def _watch_disconnect(self) -> None:
        if (await self._receive())["type"] == "http.disconnect":
            self._deadline.cancel()

    def _check_body_size(self, body_bytes: float) -> None:
        if body_bytes > self._max_body_bytes:
            raise HTTPException(413, f"the request body exceeds the limit of {self._max_body_bytes:,} bytes")
