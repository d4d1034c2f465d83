"""The private numba APIs that `scoreline.jit` uses. Run these tests before raising numba's upper version bound."""

import inspect
import json
import os
import shutil
import subprocess
import sys

import numba
import numpy as np
import pytest
from numba.core.caching import FunctionCache
from numba.core.errors import TypingError

from scoreline import jit

KERNEL_SOURCE = f"""
import jit
from example_kernels.constants import INCREMENT

@jit.{jit.compile_kernel.__name__}
def increment_first(values):
    return values[0] + INCREMENT
"""
# numba imports `numba.np.arraymath` when it initializes its compiler, which the fast cache path skips.
SCRIPT = """
import json, sys
import numpy as np
from example_kernels.example import increment_first

print(json.dumps({
    "result": increment_first(np.ones(1, np.int64)),
    "cache_hits": increment_first.stats.cache_hits.total(),
    "imported_compiler": "numba.np.arraymath" in sys.modules,
}))
"""


def allocate_array():
    return np.zeros(3).sum()


def run_kernel(directory):
    """Call the kernel in a new process, with a numba cache in `directory`."""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(directory / "cache"), "PYTHONPATH": str(directory)}
    output = subprocess.check_output([sys.executable, "-Bc", SCRIPT], cwd=directory, env=environment)
    return json.loads(output)


@pytest.fixture
def project_directory(tmp_path):
    """A copy of jit.py, and a kernel in a subdirectory that is already compiled and cached."""
    shutil.copy(jit.__file__, tmp_path)
    (tmp_path / "example_kernels").mkdir()
    (tmp_path / "example_kernels/constants.py").write_text("INCREMENT = 1\n")
    (tmp_path / "example_kernels/example.py").write_text(KERNEL_SOURCE)
    assert run_kernel(tmp_path) == {"result": 2, "cache_hits": 0, "imported_compiler": True}
    return tmp_path


def test_numba_has_the_private_cache_attributes():
    cache = numba.njit(cache=True)(allocate_array)._cache
    assert type(cache) is FunctionCache
    assert cache._py_func is allocate_array
    assert list(inspect.signature(cache._load_overload).parameters) == ["sig", "target_context"]
    assert list(inspect.signature(cache._index_key).parameters) == ["sig", "codegen"]


def test_kernels_compile_without_the_numba_runtime():
    """With `_nrt=False`, a kernel cannot allocate an array."""
    assert numba.njit(allocate_array)() == 0
    with pytest.raises(TypingError, match="zeros"):
        jit.compile_kernel(allocate_array)()


def test_a_cached_kernel_loads_without_importing_the_compiler(project_directory):
    assert run_kernel(project_directory) == {"result": 2, "cache_hits": 1, "imported_compiler": False}


@pytest.mark.parametrize(("file_name", "expected_result"), [("example_kernels/constants.py", 6), ("jit.py", 2)])
def test_editing_a_sibling_module_or_jit_invalidates_the_cache(project_directory, file_name, expected_result):
    with (project_directory / file_name).open("a") as file:
        file.write("INCREMENT = 5\n")
    assert run_kernel(project_directory) == {"result": expected_result, "cache_hits": 0, "imported_compiler": True}
