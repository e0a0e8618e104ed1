"""`serve`."""

import ipaddress
import os
import socket
from typing import Annotated

from typer import Option, Typer

from qbli_faiss.cli.options import CollectionPathArgument, SchedulerOption
from qbli_faiss.cli.output import print_stderr
from qbli_faiss.concurrency import resolve_worker_count
from qbli_faiss.errors import ArgumentError, QbliError
from qbli_faiss.models.search_options import DEFAULT_SERVICE_TIMEOUT_SECONDS, MAX_PREVIEW_SIZE

READ_TOKEN_VARIABLE, WRITE_TOKEN_VARIABLE = "QBLI_READ_TOKEN", "QBLI_WRITE_TOKEN"

app = Typer()


@app.command(epilog="Example: qbli serve indexes/museum --port 8000")
def serve(
    collection_path: CollectionPathArgument,
    host: Annotated[
        str, Option(metavar="ADDRESS", help=f"A non-loopback address requires {READ_TOKEN_VARIABLE}.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 selects an unused port.")] = 8000,
    writable: Annotated[
        bool, Option("--writable", help=f"Allow changes to entries, with {WRITE_TOKEN_VARIABLE}.")
    ] = False,
    allow_host: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="An allowed Host header value; may be repeated."),
    ] = None,
    max_upload_mb: Annotated[int, Option(min=1, metavar="N", help="The maximum upload size in MB.")] = 100,
    max_preview_side: Annotated[
        int, Option(min=16, max=MAX_PREVIEW_SIZE, metavar="PIXELS", help="The longest side of a preview.")
    ] = MAX_PREVIEW_SIZE,
    search_timeout: Annotated[
        float, Option(min=0, metavar="SECONDS", help="The timeout of a search that sets none.")
    ] = DEFAULT_SERVICE_TIMEOUT_SECONDS,
    processes: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Process count; by default one per core, or 1 with --workers."),
    ] = None,
    workers: Annotated[
        int | None, Option(min=1, metavar="N", help="Threads per process; by default cores / processes.")
    ] = None,
    scheduler: SchedulerOption = None,
) -> None:
    """Serve search over HTTP, with a web page for uploads."""
    try:
        from qbli_faiss.service.server import ServerConfig, run_server
    except ModuleNotFoundError as error:
        raise QbliError(
            f"serve requires the `service` extra ({error}): pip install 'qbli-faiss[service]'"
        ) from None
    read_token, write_token = (
        os.environ.get(name, "").strip() or None for name in (READ_TOKEN_VARIABLE, WRITE_TOKEN_VARIABLE)
    )
    if not all(token.isascii() and token.isprintable() for token in (read_token, write_token) if token):
        raise ArgumentError(f"{READ_TOKEN_VARIABLE} and {WRITE_TOKEN_VARIABLE} must be printable ASCII")
    if writable and not write_token:
        raise ArgumentError(f"--writable requires a token in the environment variable {WRITE_TOKEN_VARIABLE}")
    try:
        family, *_, address = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise ArgumentError(f"--host {host!r} cannot be resolved: {error}") from None
    if not (read_token or ipaddress.ip_address(address[0]).is_loopback):
        raise ArgumentError(f"--host {host} is not a loopback address; set {READ_TOKEN_VARIABLE}")
    cpu_count = resolve_worker_count(None)
    # A thread count alone describes one process, as it does for the other commands.
    process_count = processes or (1 if workers else cpu_count)
    app_options = {
        "read_token": read_token,
        "writable": writable,
        "write_token": write_token,
        # A literal address is always a valid Host, and listing it would allow its other ports as origins.
        "allowed_hosts": [*([] if host in ("localhost", address[0]) else [host]), *(allow_host or ())],
        "workers": workers or max(1, cpu_count // process_count),
        "max_upload_bytes": max_upload_mb * 1_000_000,
        "max_preview_side": max_preview_side,
        "search_timeout": search_timeout,
    }
    url_host = f"[{address[0]}]" if family == socket.AF_INET6 else address[0]
    run_server(
        ServerConfig(collection_path, scheduler, app_options),
        family,
        address,
        process_count,
        lambda port: print_stderr(f"Serving {collection_path} at http://{url_host}:{port}/"),
    )
