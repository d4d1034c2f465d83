"""Decorators that compile functions with numba.

This module uses private numba APIs: `Dispatcher._cache`, the `_nrt` option, and `FunctionCache._load_overload`,
`_index_key` and `_py_func`. tests/scoring/test_jit.py checks each, and pyproject.toml bounds numba's version.
"""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba
import xxhash
from numba.core.caching import FunctionCache

# Callers allocate every array, so kernels need no reference counting, which costs more than tokenizing a short word.
_OPTIONS: dict[str, Any] = {"nogil": True, "_nrt": False, "no_cfunc_wrapper": True, "error_model": "numpy"}
_HELPER_OPTIONS: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True}


class _KernelCache(FunctionCache):
    """Loads machine code without importing numba's whole compiler (and SciPy, if installed).

    Kernels that allocate nothing do not need it. This saves each process up to 0.25 s and 50 MB.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return self._load_overload(sig, target_context)  # type: ignore[no-untyped-call]
        except AttributeError, OSError:  # a changed private API, or an I/O error that numba handles
            return super().load_overload(sig, target_context)  # type: ignore[no-untyped-call]

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        """numba tracks only the kernel's source file, but a kernel may call helpers in sibling modules."""
        numba_key = super()._index_key(sig, codegen)  # type: ignore[no-untyped-call]
        return numba_key, _hash_sources(Path(self._py_func.__code__.co_filename).parent)


@cache
def _hash_sources(directory: Path) -> str:
    """Hash the modules in `directory`, and this module, which holds the compiler options."""
    paths = [Path(__file__), *sorted(directory.glob("*.py"))]
    return xxhash.xxh3_128_hexdigest(b"".join(path.read_bytes() for path in paths))


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python calls. It is cached in `__pycache__`, or else in the user's cache directory."""
    try:
        compiled: Any = numba.njit(cache=True, **_OPTIONS)(function)
        compiled._cache = _KernelCache(function)  # type: ignore[no-untyped-call]
    except RuntimeError:  # neither directory is writable, so each process compiles the kernel
        compiled = numba.njit(**_OPTIONS)(function)
    return cast(Function, compiled)


def compile_helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only kernels call."""
    return cast(Function, numba.njit(**_HELPER_OPTIONS)(function))
