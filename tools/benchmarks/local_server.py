"""Run `qbli` commands and the HTTP service in subprocesses."""

import os
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import psutil


def run_cli(*arguments, **environment):
    """Run a `qbli` command with its output captured, and raise `CalledProcessError` if it fails."""
    command = [sys.executable, "-m", "qbli_faiss", *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | environment)


def _forward_errors(stream):
    with suppress(ValueError):  # The stream is closed when the server has exited.
        shutil.copyfileobj(stream, sys.stderr)


def list_process_tree(server):
    """Return the supervisor that `run_server` yields, and its child processes."""
    return [supervisor := psutil.Process(server.pid), *supervisor.children()]


@contextmanager
def run_server(collection_path, *options, **environment):
    """Run `qbli serve` on a free loopback port, and yield its URL and process."""
    command = [sys.executable, "-m", "qbli_faiss", "serve", collection_path, "--port", "0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | environment) as server:
        try:
            # With an empty kernel cache, a compilation notice precedes the URL.
            while not (line := server.stderr.readline()).startswith("Serving"):
                if not line:
                    raise RuntimeError(f"qbli serve exited with status {server.wait()} before it started")
                sys.stderr.write(line)
            threading.Thread(target=_forward_errors, args=(server.stderr,), daemon=True).start()
            yield line.split()[-1], server
        finally:
            server.terminate()
            server.wait()
