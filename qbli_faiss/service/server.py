"""The HTTP server of `qbli serve`: one process, or a supervisor of several that share a port."""

import multiprocessing
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import uvicorn
from prometheus_client.multiprocess import mark_process_dead

from qbli_faiss.collection import Collection
from qbli_faiss.errors import QbliError
from qbli_faiss.service.app import create_app
from qbli_faiss.service.metrics import METRICS_DIRECTORY_VARIABLE
from qbli_faiss.service.middleware import logger

BACKLOG = 1024

type Address = tuple[Any, ...]


@dataclass(frozen=True)
class ServerConfig:
    """What each process serves. `app_options` are the keyword arguments of `create_app`."""

    collection_path: Path
    scheduler: str | None
    app_options: dict[str, Any]

    def create_server(self) -> uvicorn.Server:
        """Open the collection, and load the kernels so that the first request does not wait for them."""
        is_readonly = not self.app_options["writable"]
        collection = Collection.open(self.collection_path, readonly=is_readonly, scheduler=self.scheduler)
        app = create_app(collection, **self.app_options)
        collection.search(np.tri(64, dtype=bool), allow_partial=True)
        return uvicorn.Server(uvicorn.Config(app, log_level="warning", server_header=False))


def run_server(
    config: ServerConfig,
    family: socket.AddressFamily,
    address: Address,
    process_count: int,
    on_ready: Callable[[int], None],
) -> None:
    """Serve until SIGTERM or SIGINT, and finish the requests in flight. `on_ready` receives the port.

    Raises:
        QbliError: A process cannot start.
    """
    with _open_listeners(family, address, process_count) as listeners:
        port = listeners[0].getsockname()[1]
        if process_count == 1:
            server = config.create_server()
            on_ready(port)
            server.run(listeners)
            return
        with TemporaryDirectory(prefix="qbli-metrics-") as directory:
            os.environ[METRICS_DIRECTORY_VARIABLE] = directory
            _Supervisor(config, listeners).run_processes(lambda: on_ready(port))


@contextmanager
def _open_listeners(
    family: socket.AddressFamily, address: Address, count: int
) -> Iterator[list[socket.socket]]:
    """Yield a socket for each process. With one shared socket, one process can accept a whole burst."""
    with ExitStack() as stack:
        # This fails if the port is in use, whereas SO_REUSEPORT would join another server's sockets.
        listener = stack.enter_context(socket.create_server(address, family=family, backlog=BACKLOG))
        if count == 1 or sys.platform != "linux":  # Only Linux balances connections over sockets.
            yield [listener] * count
            return
        address = listener.getsockname()
        listener.close()
        yield [
            stack.enter_context(
                socket.create_server(address, family=family, backlog=BACKLOG, reuse_port=True)
            )
            for _ in range(count)
        ]


class _Supervisor:
    """Keeps one process running for each listener."""

    def __init__(self, config: ServerConfig, listeners: list[socket.socket]) -> None:
        self._config, self._listeners = config, listeners
        self._processes: dict[int, BaseProcess] = {}

    def run_processes(self, on_ready: Callable[[], None]) -> None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            with suppress(KeyboardInterrupt):
                self._start_processes(list(range(len(self._listeners))))
                on_ready()
                while True:
                    self._restart_exited_processes()
        finally:
            for signal_number in (signal.SIGTERM, signal.SIGINT):  # A second signal ends the wait.
                signal.signal(signal_number, signal.SIG_DFL)
            for listener in self._listeners:
                listener.close()
            for process in self._processes.values():
                process.terminate()
            for process in self._processes.values():
                process.join()

    def _start_processes(self, indexes: list[int]) -> None:
        """Return when the processes accept requests, or raise the error of the first that fails."""
        context, receivers = multiprocessing.get_context("spawn"), []
        for index in indexes:
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(
                target=_run_process, args=(self._config, self._listeners[index], sender)
            )
            process.start()
            self._processes[index] = process
            sender.close()
            receivers.append(receiver)
        for receiver in receivers:
            try:
                if error := receiver.recv():
                    raise error
            except EOFError:
                raise QbliError("a server process exited while it was starting") from None

    def _restart_exited_processes(self) -> None:
        sentinels = wait([process.sentinel for process in self._processes.values()])
        exited = {
            index: process for index, process in self._processes.items() if process.sentinel in sentinels
        }
        for process in exited.values():
            process.join()
            logger.error(
                "server process %s exited with status %s; restarting it", process.pid, process.exitcode
            )
            mark_process_dead(process.pid)  # type: ignore[no-untyped-call]
        self._start_processes(list(exited))


def _run_process(config: ServerConfig, listener: socket.socket, sender: Connection) -> None:
    """Send None or the startup error to the supervisor, and serve until it signals or exits."""
    with suppress(KeyboardInterrupt):
        try:
            server = config.create_server()
        except (QbliError, OSError) as error:
            sender.send(error)
            return

        def stop_without_supervisor() -> None:
            if supervisor := multiprocessing.parent_process():
                supervisor.join()
                server.should_exit = True

        threading.Thread(target=stop_without_supervisor, daemon=True).start()
        sender.send(None)
        server.run([listener])
