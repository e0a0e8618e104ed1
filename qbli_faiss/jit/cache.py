"""A content-addressed cache of compiled kernels.

numba's own cache is keyed on a kernel's source file alone, so it keeps stale machine code when an imported
helper or constant changes. It also ignores a directory that is filled but read-only.
"""

import hashlib
import inspect
import logging
import os
import pickle
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import caching, compiler, serialize
from numba.core.runtime import rtsys
from numba.misc.appdirs import user_cache_dir

logger = logging.getLogger("qbli_faiss")
_save_errors: list[OSError] = []


def get_unsaved_kernel_error() -> OSError | None:
    """Return the error that kept a compiled kernel out of the cache in this process, if any."""
    return next(iter(_save_errors), None)


def get_cache_directories() -> list[Path]:
    """Return the directories that are read. A new kernel is saved in the first that is writable."""
    if configured_directory := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(configured_directory) / "qbli_faiss"]
    return [Path(__file__).parent / "__pycache__", Path(user_cache_dir("qbli_faiss", appauthor=False))]


class KernelCache(caching.NullCache):  # type: ignore[misc]
    """Stores one file per kernel, named by a digest of everything that its machine code depends on."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Return the cached compile result for the argument types in `signature`, or None."""
        # `context.refresh` would also import every implementation and SciPy, which only compiling needs.
        rtsys.initialize(context)
        file_name = self._get_file_name(signature, context)
        for directory in get_cache_directories():
            try:
                fields = pickle.loads((directory / file_name).read_bytes())
            except OSError, EOFError, ImportError, AttributeError, pickle.UnpicklingError:
                continue
            return compiler.CompileResult._rebuild(context, *fields)
        _log_first_cache_miss()
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        """Save a compile result atomically. If no directory is writable, it stays in memory only."""
        file_name = self._get_file_name(signature, result.target_context)
        for directory in get_cache_directories():
            temporary_path = directory / f"{uuid.uuid4().hex}.tmp"
            try:
                directory.mkdir(parents=True, exist_ok=True)
                temporary_path.write_bytes(serialize.dumps(result._reduce()))
                temporary_path.replace(directory / file_name)
                return
            except OSError as error:
                last_error = error
                with suppress(OSError):
                    temporary_path.unlink()
        _save_errors.append(last_error)

    def _get_file_name(self, signature: Any, context: Any) -> str:
        argument_types = [(str(argument), getattr(argument, "fields", None)) for argument in signature]
        target = context.codegen().magic_tuple()
        key = repr((_hash_toolchain(), target, argument_types, _hash_function(self._function)))
        return f"{self._function.__name__}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.kernel"


@cache
def _log_first_cache_miss() -> None:
    logger.info("compiling the image kernels for this processor; it takes about 20 s, once after an install")


@cache
def _hash_toolchain() -> str:
    """Hash the compiler's versions and options, and this package, which defines the intrinsics."""
    options = (numba.config.OPT, numba.config.BOUNDSCHECK, numba.config.LOOP_VECTORIZE)
    versions = (sys.version, numba.__version__, llvmlite.__version__, np.__version__)
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    return hashlib.sha256(repr((options, versions, sources)).encode()).hexdigest()


@cache
def _hash_function(function: FunctionType) -> str:
    """Hash a function's bytecode and, recursively, the globals that numba freezes into it."""
    description = (function.__module__, function.__qualname__, function.__defaults__)
    code = _describe_code(function.__code__, function.__globals__)
    return hashlib.sha256(repr((description, code)).encode()).hexdigest()


def _describe_code(code: CodeType, namespace: dict[str, Any]) -> object:
    constants = [_describe_code(c, namespace) if isinstance(c, CodeType) else c for c in code.co_consts]
    values = [_describe_value(namespace[name]) for name in code.co_names if name in namespace]
    return code.co_code, code.co_names, constants, values


def _describe_value(value: Any) -> object:
    if isinstance(value, np.ndarray):
        return value.dtype.descr, value.shape, hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, tuple):
        return [_describe_value(item) for item in value]
    if isinstance(value, ModuleType):
        if value.__name__.startswith("qbli_faiss"):
            raise TypeError(f"a kernel must import names from {value.__name__}, not the module itself")
        return value.__name__
    if isinstance(value, numba.extending._Intrinsic):
        return value.__name__
    if isinstance(function := inspect.unwrap(value), FunctionType):
        return _hash_function(function)
    return repr(value), getattr(value, "_fields", None)
