"""Score reviews in bulk. `Client` submits them to workers; `Scorer` scores them in the calling process."""

from importlib import import_module
from typing import TYPE_CHECKING

from scoreline.errors import ScorelineError
from scoreline.telemetry import disable_onnxruntime_telemetry

if TYPE_CHECKING:
    from scoreline.client import Client
    from scoreline.job import Job
    from scoreline.scorer import Scorer

__all__ = ["Client", "Job", "ScorelineError", "Scorer"]

# Called here because every process imports this module before any submodule.
disable_onnxruntime_telemetry()

# Imported on first access, so that `scoreline --help` does not import SQLAlchemy or NumPy.
_LAZY_EXPORTS = {"Client": "scoreline.client", "Job": "scoreline.job", "Scorer": "scoreline.scorer"}


def __getattr__(name: str) -> object:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'scoreline' has no attribute {name!r}")
    return getattr(import_module(_LAZY_EXPORTS[name]), name)
