"""Several server processes on one port."""

import os
import re
import signal
import sys
import time
from urllib.parse import urlsplit

import httpx2
import psutil
import pytest
from support.images import encode_image, make_test_image

from tools.benchmarks.local_server import run_server


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def list_server_processes(supervisor):
    children = psutil.Process(supervisor.pid).children()
    return [
        child
        for child in children
        if "--multiprocessing-fork" in (child.as_dict(["cmdline"])["cmdline"] or ())
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="connections are balanced only on Linux")
def test_processes_share_the_port_and_metrics_and_are_restarted(collection, qbli):
    collection.add(make_test_image(0), "a")
    with run_server(collection.path, "--processes", "2") as (url, supervisor):

        def send_requests(count):
            for _ in range(count):  # Each has a connection of its own.
                assert httpx2.get(f"{url}entries/a", trust_env=False).json()["id"] == "a"
            metrics = httpx2.get(f"{url}metrics", trust_env=False).text
            assert "qbli_entries 1.0" in metrics and "process_resident_memory_bytes" in metrics
            return float(re.search(r'_count\{route="get_entry",status="200"\} (.*)', metrics)[1])

        first, second = list_server_processes(supervisor)
        assert send_requests(20) == 20
        response = httpx2.post(
            f"{url}search", files={"image": encode_image(make_test_image(0))}, trust_env=False
        )
        assert response.json()["hits"][0]["match"]
        assert "in use" in qbli("serve", collection.path, "--port", urlsplit(url).port, status=1).stderr

        first.kill()
        wait_until(lambda: len(set(list_server_processes(supervisor)) - {first}) == 2)
        with httpx2.Client(trust_env=False, timeout=60, headers={"Connection": "close"}) as client:
            assert {client.get(f"{url}health").status_code for _ in range(20)} == {200}
        assert send_requests(5) == 25

        processes = list_server_processes(supervisor)
        assert second in processes
        supervisor.terminate()
        assert supervisor.wait(60) == 0
        assert not any(process.is_running() for process in processes)


def test_processes_exit_when_the_supervisor_is_killed(collection):
    with run_server(collection.path, "--processes", "2") as (_, supervisor):
        processes = list_server_processes(supervisor)
        os.kill(supervisor.pid, signal.SIGKILL)

        assert len(processes) == 2
        wait_until(lambda: all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in processes))


def test_startup_error_is_reported_once(qbli):
    assert qbli("serve", "missing", "--processes", 2, "--port", 0, status=1).stderr.count("qbli:") == 1
