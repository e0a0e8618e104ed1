"""Authorization from the request headers and the access level of the matched route."""

import hashlib
import hmac
import ipaddress
from collections.abc import Iterable
from enum import Enum, auto
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import Scope


class AccessLevel(Enum):
    """The checks that a route requires. Each level includes those of the previous one."""

    PUBLIC = auto()  # No checks.
    ASSET = auto()  # An allowed Host. For files that contain no collection data.
    READ = auto()  # An allowed Origin, and either token if `read_token` is set.
    WRITE = auto()  # `writable`, and `write_token` if it is set.


class Authorizer:
    """Checks the Host, Origin and Authorization headers against the options of `create_app`."""

    def __init__(
        self, allowed_hosts: Iterable[str], read_token: str | None, write_token: str | None, writable: bool
    ) -> None:
        hosts = [allowed_hosts] if isinstance(allowed_hosts, str) else allowed_hosts
        self._allowed_hostnames = {_parse_hostname(host.rpartition("://")[2]) for host in hosts}
        self._read_digest = _hash_token(read_token) if read_token else None
        self._write_digest = _hash_token(write_token) if write_token else None
        self._writable = writable

    def authorize_request(self, scope: Scope, access_level: AccessLevel) -> None:
        """Raise `HTTPException` with status 401 or 403 unless the request satisfies `access_level`."""
        if access_level is AccessLevel.PUBLIC:
            return
        headers = Headers(scope=scope)
        self._check_host(scope, headers.get("host", ""))
        if access_level is AccessLevel.ASSET:
            return
        self._check_origin(headers)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        token_digest = _hash_token(token.strip() if scheme.lower() == "bearer" else "")
        has_read_token, has_write_token = (
            expected_digest is not None and hmac.compare_digest(token_digest, expected_digest)
            for expected_digest in (self._read_digest, self._write_digest)
        )
        if self._read_digest and not (has_read_token or has_write_token):
            raise _create_unauthorized_error("a token is required: send `Authorization: Bearer TOKEN`")
        if access_level is AccessLevel.READ:
            return
        if not self._writable:
            raise HTTPException(403, "the service is read-only")
        if self._write_digest and not has_write_token:
            message = "the write token is required"
            raise HTTPException(403, message) if has_read_token else _create_unauthorized_error(message)

    def _check_host(self, scope: Scope, host: str) -> None:
        """Prevent DNS rebinding, which is impossible with an IP address or `localhost`."""
        hostname, server_hostname = _parse_hostname(host), (scope.get("server") or ("",))[0]
        is_allowed = (
            hostname in self._allowed_hostnames
            or hostname in ("localhost", server_hostname)
            or _is_ip_address(hostname)
        )
        if not (hostname and is_allowed):
            raise HTTPException(
                403, f"the host {host!r:.80} is not allowed: add it with --allow-host or allowed_hosts"
            )

    def _check_origin(self, headers: Headers) -> None:
        origin = headers.get("origin")
        if origin is None:
            is_allowed = headers.get("sec-fetch-site", "none") in ("same-origin", "none")
        else:
            # A proxy may rewrite Host, so an origin in `allowed_hosts` is also accepted.
            origin_host = origin.partition("://")[2].lower()
            is_allowed = origin_host == headers.get("host", "").lower() or (
                bool(origin_host) and _parse_hostname(origin_host) in self._allowed_hostnames
            )
        if not is_allowed:
            raise HTTPException(403, "cross-origin requests are not allowed")


def _parse_hostname(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _is_ip_address(hostname: str) -> bool:
    try:
        ipaddress.ip_address(hostname)
    except ValueError:
        return False
    return True


def _hash_token(token: str) -> bytes:
    """Return a fixed-length digest, so that comparison time does not reveal the token's length."""
    return hashlib.sha256(token.encode(errors="surrogatepass")).digest()


def _create_unauthorized_error(message: str) -> HTTPException:
    return HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
