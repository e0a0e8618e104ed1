import gc
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, settings
from support.images import make_test_image

from qbli_faiss import Collection
from qbli_faiss.__main__ import GC_ALLOCATION_THRESHOLD

settings.register_profile("quick", deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
settings.load_profile("quick")


def pytest_collection_finish():
    """Keep the imported modules out of every later garbage collection."""
    gc.freeze()
    gc.set_threshold(GC_ALLOCATION_THRESHOLD)


@pytest.fixture
def collection(tmp_path):
    with Collection.create(tmp_path / "collection") as collection:
        yield collection


@pytest.fixture
def image_directory(tmp_path):
    """A directory of twelve images, 00.png to 11.png."""
    directory = tmp_path / "scans"
    directory.mkdir()
    for seed in range(12):
        make_test_image(seed).save(directory / f"{seed:02}.png", compress_level=1)
    return directory


@pytest.fixture
def qbli(tmp_path):
    """A function that runs the `qbli` command in `tmp_path`, and asserts its exit status."""

    def run_command(*args, status=0):
        command = [sys.executable, "-m", "qbli_faiss", *map(str, args)]
        process = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert "Traceback" not in process.stderr and "unexpected" not in process.stderr, process.stderr
        assert process.returncode == status, process.stderr
        return process

    return run_command
