"""The settings, retry policy and error translation that both clients share."""

import email.utils
import ipaddress
import math
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx2

from qbli_faiss.client.effects import Request
from qbli_faiss.client.wire_format import parse_error
from qbli_faiss.errors import ERROR_TYPE_HEADER, ArgumentError, MissingEntryError, ServiceError

DEFAULT_TIMEOUT_SECONDS, DEFAULT_RETRIES = 60.0, 5
# Below the 5 s after which uvicorn closes a connection, which a request would race with.
KEEPALIVE_SECONDS = 3
MAX_TIMEOUT_SECONDS = 2_000_000  # A longer one overflows the argument of `poll`.


class Connection[HttpClient: (httpx2.Client, httpx2.AsyncClient)]:
    """An httpx2 client of one service. `Client` documents the arguments."""

    def __init__(
        self,
        client_type: type[HttpClient],
        url: str,
        token: str | None,
        timeout: float | None,
        retries: int,
        http_options: dict[str, Any],
    ) -> None:
        try:
            base_url = httpx2.URL(url)
        except httpx2.InvalidURL, TypeError:
            base_url = httpx2.URL()
        if base_url.scheme not in ("http", "https") or not base_url.host:
            raise ArgumentError("url must be like http://127.0.0.1:8000 or https://example.org/find")
        token = (token or "").strip()
        if not (token.isascii() and token.isprintable()):
            raise ArgumentError("token must be printable ASCII")
        self.url = str(base_url.copy_with(username=None, password=None))
        self._timeout, self._retries = math.inf if timeout is None else timeout, retries
        defaults: dict[str, Any] = {
            "limits": httpx2.Limits(max_connections=100, keepalive_expiry=KEEPALIVE_SECONDS),
            "trust_env": not _is_loopback(base_url.host),  # A proxy cannot reach it, and would see the token.
        }
        self.http: HttpClient = client_type(base_url=base_url, **defaults | http_options)
        if token:
            self.http.headers["Authorization"] = f"Bearer {token}"

    def build_request(self, request: Request) -> httpx2.Request:
        """Return the HTTP request, with its timeout."""
        timeout = self._timeout + request.work_seconds
        with self.translate_errors():
            return self.http.build_request(
                request.method,
                request.path,
                timeout=None if timeout > MAX_TIMEOUT_SECONDS else timeout,
                **request.options,
            )

    def get_retry_delay(self, response: httpx2.Response, attempt: int) -> float:
        """Return the seconds to wait after a failed response, or raise its error. `attempt` starts at 0."""
        if response.status_code == 503 and attempt < self._retries:
            delay = _parse_retry_after(response.headers.get("Retry-After", str(2**attempt)))
            if delay <= self._timeout:
                return delay * random.uniform(1, 1.25)  # Clients that were refused together retry apart.
        body = {}
        with suppress(ValueError, TypeError):
            body = dict(response.json())
        message = str(body.get("error", f"{response.status_code} {response.reason_phrase}"))
        if response.status_code == 404 and "id" in body:
            raise MissingEntryError.for_id(self.url, body["id"])
        raise parse_error(response.headers.get(ERROR_TYPE_HEADER), message) or ServiceError(
            f"{self.url}: {message}", response.status_code
        )

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert the errors of httpx2."""
        try:
            yield
        except httpx2.InvalidURL as error:
            raise ArgumentError(f"the id or filter does not fit in a URL: {error}") from None
        except httpx2.TimeoutException as error:
            raise ServiceError(
                f"{self.url}: no response within the timeout of {self._timeout:g} s"
            ) from error
        except httpx2.HTTPError as error:
            raise ServiceError(f"{self.url}: {error or type(error).__name__}") from error


def _parse_retry_after(value: str) -> float:
    with suppress(ValueError):
        return max(0, float(value))
    with suppress(ValueError):
        return max(0, email.utils.parsedate_to_datetime(value).timestamp() - time.time())
    return 1


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
