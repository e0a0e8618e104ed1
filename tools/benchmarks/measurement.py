"""Measure time, memory and disk usage, and check the results against targets."""

import os
import shutil
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

SAMPLE_INTERVAL_SECONDS = 0.05


def measure_seconds(function, *args, **kwargs):
    """Return the wall time of one call."""
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start


def compute_percent(flags):
    """Return the percentage of true values, or NaN if `flags` is empty."""
    return 100 * np.mean(flags) if len(flags) else float("nan")


@contextmanager
def pin_to_cores(core_count):
    """Restrict the CPU affinity of this thread, and of the threads that it starts."""
    previous_affinity = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(previous_affinity)[:core_count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, previous_affinity)


@dataclass
class Peak:
    """The maximum of the samples taken so far."""

    value: float


@contextmanager
def _track_peak(read_sample):
    peak, stop_event = Peak(read_sample()), threading.Event()

    def poll_samples():
        while not stop_event.wait(SAMPLE_INTERVAL_SECONDS):
            peak.value = max(peak.value, read_sample())

    (sampler := threading.Thread(target=poll_samples)).start()
    try:
        yield peak
    finally:
        stop_event.set()
        sampler.join()


def get_anonymous_mb(pid="self"):
    """Return a process's resident memory in MB, excluding mapped files."""
    return int(Path(f"/proc/{pid}/status").read_text().partition("RssAnon:")[2].split()[0]) / 1000


def track_peak_anonymous_mb():
    """Return a context manager that yields the `Peak` of this process's anonymous memory."""
    return _track_peak(get_anonymous_mb)


def track_peak_disk_gb(directory):
    """Return a context manager that yields the `Peak` growth of the file system of `directory`."""
    initial_bytes = shutil.disk_usage(directory).used
    return _track_peak(lambda: (shutil.disk_usage(directory).used - initial_bytes) / 1e9)


def print_table_row(*cells):
    """Print one row of a Markdown table, with floats to one decimal place."""
    texts = (f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)


class Targets:
    """Prints each measurement with its target, and determines the exit status."""

    def __init__(self):
        self.missed_count = 0

    def check_minimum(self, name, value, minimum):
        """Record a missed target unless `value >= minimum`."""
        self._record_result(name, value, f">= {minimum:g}", value >= minimum)

    def check_maximum(self, name, value, maximum):
        """Record a missed target unless `value <= maximum`."""
        self._record_result(name, value, f"<= {maximum:g}", value <= maximum)

    def exit_process(self):
        """Exit with status 1 if a target was missed, and otherwise with 0."""
        sys.exit(int(self.missed_count > 0))

    def _record_result(self, name, value, target, is_met):
        self.missed_count += not is_met
        print(f"{name:58}{value:10.5g}  {target:10}{'ok' if is_met else 'MISSED'}", flush=True)
