"""Run a Dask scheduler and its workers as separate processes, on loopback."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from distributed import Client

LOOPBACK_OPTIONS = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
WORKER_OPTIONS = ("--no-nanny", "--nthreads", "1", "--memory-limit", "0")
TIMEOUT_SECONDS = 60


class LocalCluster:
    """A context manager that starts a scheduler, and kills all its processes on exit.

    Args:
        directory: Holds the logs, and the shard directory `workerN` of each worker.
        pin_workers: Whether to pin worker N to core N.
    """

    def __init__(self, directory, *, pin_workers=False):
        self.directory, self.processes, self._pin_workers = Path(directory), {}, pin_workers
        self.directory.mkdir(exist_ok=True)

    def __enter__(self):
        scheduler_file = self.directory / "scheduler.json"
        self._start_process("scheduler", "scheduler", "--port", "0", "--scheduler-file", scheduler_file)
        try:
            wait_until(
                lambda: scheduler_file.exists() and scheduler_file.read_text().endswith("}"), scheduler_file
            )
            self.address = json.loads(scheduler_file.read_text())["address"]
            self._client = Client(self.address, set_as_default=False)
        except BaseException:
            self.processes["scheduler"].kill()
            raise
        return self

    def __exit__(self, *exception_info):
        self._client.close()
        for process in self.processes.values():
            process.kill()
            process.wait()

    def start_workers(self, *worker_indices):
        """Start single-threaded workers, and wait until the scheduler lists them."""
        for index in worker_indices:
            arguments = ("worker", self.address, *WORKER_OPTIONS, "--local-directory", self.directory)
            self._start_process(index, *arguments, QBLI_SHARD_DIR=str(self.directory / f"worker{index}"))
            if self._pin_workers:
                os.sched_setaffinity(self.processes[index].pid, [sorted(os.sched_getaffinity(0))[index]])
        self._wait_for_workers()

    def kill_worker(self, worker_index):
        """Send SIGKILL to a worker, and wait until the scheduler no longer lists it."""
        self.processes[worker_index].kill()
        self.processes.pop(worker_index).wait()
        self._wait_for_workers()

    @contextmanager
    def freeze_process(self, name):
        """Stop a worker, or "scheduler", with SIGSTOP for the duration of the block."""
        self.processes[name].send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.processes[name].send_signal(signal.SIGCONT)

    def _wait_for_workers(self):
        worker_count = len(self.processes) - 1
        wait_until(lambda: len(self._client.nthreads()) == worker_count, f"{worker_count=}")

    def _start_process(self, name, *arguments, **environment):
        with (self.directory / f"{name}.log").open("a") as log_file:
            command = [sys.executable, "-m", "dask", *arguments, *LOOPBACK_OPTIONS]
            self.processes[name] = subprocess.Popen(
                command, stdout=log_file, stderr=log_file, env=os.environ | environment
            )


def wait_until(condition, description):
    """Poll `condition`, and raise `TimeoutError` after `TIMEOUT_SECONDS`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"timed out after {TIMEOUT_SECONDS} s waiting for {description}")
        time.sleep(0.05)
