import json
import os
import subprocess
import sys

import pytest

CALLER = """
from helper import scale
from qbli_faiss.jit.compiler import kernel

@kernel
def scale_twice(value):
    return scale(value) + scale(0)
"""
HELPER = """
from constants import FACTOR
from qbli_faiss.jit.compiler import subroutine

@subroutine
def scale(value):
    return value * FACTOR + {offset}
"""
PROGRAM = """
import caller, helper
result = caller.scale_twice(10)
print([result, sum(caller.scale_twice.stats.cache_misses.values()), len(helper.scale.signatures)])
"""
COUNT_SPECIALIZATIONS = """
import gc, importlib, json, pkgutil
import qbli_faiss
from qbli_faiss.evaluation.precompilation import compile_kernels
from qbli_faiss.jit.compiler import _KernelDispatcher

compile_kernels()
for module in pkgutil.walk_packages(qbli_faiss.__path__, "qbli_faiss."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
kernels = [item for item in gc.get_objects() if type(item) is _KernelDispatcher]
print(json.dumps({f"{kernel.__module__}.{kernel.__name__}": len(kernel.signatures) for kernel in kernels}))
"""


def run_python(program, **options):
    process = subprocess.run([sys.executable, "-B", "-c", program], capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.fixture
def run_kernel(tmp_path):
    """Return a function that gives the kernel's result, its cache misses and the helper's specializations."""

    def run(factor=2, offset=0, prelude="", hash_seed=0):
        (tmp_path / "constants.py").write_text(f"FACTOR = {factor}")
        (tmp_path / "helper.py").write_text(HELPER.format(offset=offset))
        (tmp_path / "caller.py").write_text(CALLER)
        search_path = os.pathsep.join([str(tmp_path), *sys.path])
        variables = {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": search_path}
        variables["PYTHONHASHSEED"] = str(hash_seed)
        return run_python(prelude + PROGRAM, env=os.environ | variables)

    return run


def test_cache_is_invalidated_by_imported_constant_and_helper(run_kernel):
    assert run_kernel() == [20, 1, 1]
    assert run_kernel() == [20, 0, 1]
    assert run_kernel(factor=3) == [30, 1, 1]
    assert run_kernel(factor=3, offset=1) == [32, 1, 1]


def test_read_only_cache_is_used(run_kernel):
    # Permission bits do not restrict root, so an audit hook rejects the writes.
    reject_writes = """
import os, sys
def reject_writes(event, arguments):
    if event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        raise PermissionError("read-only file system")
import numba
sys.addaudithook(reject_writes)
"""
    assert run_kernel(prelude=reject_writes) == [20, 1, 1]
    assert run_kernel() == [20, 1, 1]
    assert run_kernel(prelude=reject_writes) == [20, 0, 1]


def test_cached_caller_links_to_callee_from_another_process(run_kernel, tmp_path):
    run_kernel()
    for hash_seed in (1, 2):
        next(tmp_path.glob("cache/*/scale-*.kernel")).unlink()
        assert run_kernel(hash_seed=hash_seed) == [20, 0, 1]


def test_truncated_cache_file_is_recompiled(run_kernel, tmp_path):
    run_kernel()
    for path in tmp_path.glob("cache/*/*.kernel"):
        path.write_bytes(path.read_bytes()[:1000])
    assert run_kernel() == [20, 1, 1]


def test_precompilation_specializes_every_kernel_once():
    counts = run_python(COUNT_SPECIALIZATIONS)
    assert len(counts) > 40
    assert {name: count for name, count in counts.items() if count != 1} == {}
