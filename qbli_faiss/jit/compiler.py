"""Decorators that compile each numba kernel exactly once.

`numba.njit` compiles a function again for every literal argument, and optimizes and emits it again inside
its Python wrapper and inside every direct or indirect caller. Here a call between kernels is an ordinary
call to a symbol. These classes extend numba's internals, so `pyproject.toml` bounds its minor version.
"""

import gc
import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numba
from numba.core import codegen, compiler, registry, types

from qbli_faiss.jit.cache import KernelCache

_OPTIONS = {
    "nopython": True,
    "nogil": True,
    "no_cfunc_wrapper": True,
    "error_model": "numpy",
    # Sums may be reordered and fused, but NaN and infinity keep their meaning.
    "fastmath": {"reassoc", "contract", "nsz", "arcp"},
}


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile a module-level function on its first call, from Python or a kernel. It releases the GIL."""
    return cast(F, _KernelDispatcher(function, _OPTIONS))


def subroutine[F: Callable[..., Any]](function: F) -> F:
    """Like `kernel`, but callable only from kernels, which saves compiling a Python wrapper."""
    return cast(F, _KernelDispatcher(function, _OPTIONS | {"no_cpython_wrapper": True}))


def inlined[F: Callable[..., Any]](function: F) -> F:
    """Compile a small function into each calling kernel, for use in inner loops."""
    return cast(
        F,
        numba.extending.register_jitable(
            forceinline=True, error_model="numpy", fastmath=_OPTIONS["fastmath"]
        )(function),
    )


def _load_kernel(name: str, argument_types: tuple[Any, ...]) -> None:
    pkgutil.resolve_name(name).compile(argument_types)


class _KernelLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    def add_ir_module(self, ir_module: Any) -> None:
        for function in ir_module.functions:
            if not function.is_declaration and not function.linkage:
                function.attributes.add("noinline")
        super().add_ir_module(ir_module)

    def add_linking_library(self, library: Any) -> None:
        if load_callee := getattr(library, "load_kernel", None):
            self._reload_init.add(load_callee)  # numba calls these before it loads the cached caller
        else:
            super().add_linking_library(library)

    def _optimize_functions(self, ll_module: Any) -> None:
        """Skip declarations, for each of which numba builds a pipeline, and Python wrappers."""
        ll_module.data_layout = self._codegen._data_layout
        for function in ll_module.functions:
            if not function.is_declaration and "cpython" not in function.name:
                pass_manager, pass_builder = self._codegen._function_pass_manager()
                pass_manager.run(function, pass_builder)


class _KernelFlags(compiler.Flags):  # type: ignore[misc]
    def get_mangle_string(self) -> str:
        return "kernel"  # numba's string includes a set, whose order varies with the hash seed


class _KernelCompiler(compiler.Compiler):  # type: ignore[misc]
    def _compile_bytecode(self) -> Any:
        state = self.state
        # The symbol encodes both, and cached callers refer to it by name.
        state.func_id.unique_id, state.flags = 0, _KernelFlags(state.flags)
        state.library = _KernelLibrary(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        is_collecting = gc.isenabled()
        gc.disable()  # the compiler's millions of objects make collections take 7% of its time
        try:
            return super()._compile_bytecode()
        finally:
            if not gc.get_freeze_count():  # moves those objects to the oldest generation without a traversal
                gc.freeze()
                gc.unfreeze()
            if is_collecting:
                gc.enable()


class _KernelDispatcher(registry.CPUDispatcher):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        super().__init__(function, targetoptions=options, pipeline_class=_KernelCompiler)
        self._cache = KernelCache(function)

    def get_call_template(self, args: Any, kws: Any) -> Any:
        return super().get_call_template(tuple(map(types.unliteral, args)), kws)

    def add_overload(self, result: Any) -> None:
        name = f"{self.__module__}:{self.__name__}"
        result.library.load_kernel = partial(_load_kernel, name, result.signature.args)
        super().add_overload(result)
