"""Environment variables that patch a command and all of its child processes, through `sitecustomize`."""

import os
from pathlib import Path


def _prepend_to_python_path(directory):
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(directory), os.environ.get("PYTHONPATH")]))}


SHORT_TIMEOUTS = _prepend_to_python_path(Path(__file__).with_name("short_timeouts"))


def write_startup_patch(directory, source):
    """Return the environment variables that make each Python process run `source` at start-up."""
    (directory / "sitecustomize.py").write_text(source)
    return _prepend_to_python_path(directory)
