"""The messages between a supervisor and its scoring processes."""

from dataclasses import dataclass

# Each process on a GPU holds its own CUDA context and copy of the model, and a few are enough to saturate the device.
_MAX_CUDA_PROCESS_COUNT = 4


def get_default_process_count(device: str | None, core_count: int) -> int:
    """`device` is None until a process has selected one."""
    return core_count if device == "cpu" else min(core_count, _MAX_CUDA_PROCESS_COUNT)


@dataclass(frozen=True)
class ProcessConfig:
    """The only message from the supervisor."""

    database_url: str
    broker_url: str | None  # if None, the process polls the database
    job_id: int | None  # if set, the process scores only this job, and exits if its model is unusable
    device: str
    process_count: int | None  # if None, the device's default
    worker_name: str
    log_format: str


@dataclass(frozen=True)
class ProcessReady:
    """The process has started, and is waiting for batches."""

    device: str
    device_warning: str | None  # why a GPU that is present is not used


@dataclass(frozen=True)
class ProcessFailure:
    """The process is exiting with an error that a restart would not fix."""

    error_message: str


@dataclass(frozen=True)
class BatchReport:
    """The process has committed a batch."""

    model_id: str
    scored_count: int
    rejection_counts: dict[str, int]  # by reason
    stage_seconds: dict[str, float]
