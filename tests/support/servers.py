"""Servers on loopback, for the duration of a test."""

import os
import shutil
import socket
import threading
from contextlib import contextmanager

import pytest
import uvicorn


@contextmanager
def serve_in_thread(app, port=0):
    """Serve an ASGI application from this process, and yield its URL."""
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off"))
    with socket.create_server(("127.0.0.1", port)) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


def require_program(name):
    """Return the path of a program. Without it, skip the test, or fail in CI."""
    if not (path := shutil.which(name)):
        (pytest.fail if os.environ.get("QBLI_REQUIRE_PROGRAMS") else pytest.skip)(f"{name} is not installed")
    return path
