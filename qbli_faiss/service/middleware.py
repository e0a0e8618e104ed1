"""Behavior common to all requests: default denial, security headers, error logging and latency metrics."""

import logging
import time

from prometheus_client import Histogram
from starlette.routing import Match, Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from qbli_faiss.service.routing import ProtectedRoute
from qbli_faiss.service.schemas import create_error_response

CONTENT_SECURITY_POLICY = (
    b"default-src 'self'; img-src 'self' data: blob:; base-uri 'none'; frame-ancestors 'self'"
)
SECURITY_HEADERS = [
    (b"content-security-policy", CONTENT_SECURITY_POLICY),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"private, no-cache"),
]

logger = logging.getLogger("qbli_faiss")


class ServiceMiddleware:
    """ASGI middleware that wraps every route of the service."""

    def __init__(self, app: ASGIApp, router: Router, latency_histogram: Histogram) -> None:
        self._app, self._router, self._latency_histogram = app, router, latency_histogram

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Handle one connection, and record its latency in the histogram."""
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] != "http":  # Only HTTP routes can declare an access level.
            return await WebSocketClose()(scope, receive, send)
        start_time, status = time.monotonic(), None

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, message["headers"] = message["status"], [*message["headers"], *SECURITY_HEADERS]
            await send(message)

        try:
            if self._is_unprotected_route(scope):
                response = create_error_response(403, "the route declares no access level")
                await response(scope, receive, send_with_headers)
            else:
                await self._app(scope, receive, send_with_headers)
        except Exception:
            logger.exception("%s %r failed", scope["method"], scope["path"])
            if status is None:
                response = create_error_response(500, "the request failed; see the service's log")
                await response(scope, receive, send_with_headers)
        # If no route matched, scope["route"] can be the parent application's mount.
        route = scope.get("route")
        route_name = route.name if isinstance(route, ProtectedRoute) else "none"
        self._latency_histogram.labels(route_name, status).observe(time.monotonic() - start_time)

    def _is_unprotected_route(self, scope: Scope) -> bool:
        """Checked per request, because routes and mounts can be added after `create_app` returns."""
        return any(
            not isinstance(route, ProtectedRoute) and route.matches(scope)[0] is not Match.NONE
            for route in self._router.routes
        )
