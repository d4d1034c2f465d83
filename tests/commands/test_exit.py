"""Command output during interpreter shutdown."""

import subprocess
import sys
from importlib.util import find_spec

import pytest


@pytest.mark.skipif(find_spec("triton") is None, reason="PyTorch installs triton only on Linux")
def test_a_command_that_loaded_triton_prints_no_leak_report():
    """`import` and `train` load triton through PyTorch. Loading it directly is faster."""
    code = "import triton; from scoreline.cli import main; main(['predict', 'It works.'])"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
