"""Start scoring processes, replace those that exit or stay suspended, and stop them within a grace period."""

import logging
import os
import secrets
import socket
import subprocess
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from scoreline.db.lease_owner import build_lease_owner_id
from scoreline.errors import ScorelineError
from scoreline.logs import get_service_log_format
from scoreline.scoring.cpu_quota import count_usable_cores
from scoreline.worker import timeouts
from scoreline.worker.ipc import ChildProcess
from scoreline.worker.messages import (
    BatchReport,
    ProcessConfig,
    ProcessFailure,
    ProcessReady,
    get_default_process_count,
)

log = logging.getLogger(__name__)

# After this many consecutive exits during start-up, the cause is assumed to be permanent.
_MAX_STARTUP_FAILURES = 3
# A clean exit, SIGKILL and SIGTERM: the process was stopped externally, and did not fail.
_EXTERNAL_STOP_EXIT_CODES = (0, -9, -15)


class _SupervisedProcess(ChildProcess):
    def __init__(self, on_report: Callable[[BatchReport], None]) -> None:
        self.is_configured = False
        self.ready_message: ProcessReady | None = None
        self.failure: ProcessFailure | None = None
        self._on_report = on_report
        self._suspended_at: float | None = None
        super().__init__("scoreline.worker.process", self._handle_message)

    def kill_if_suspended(self) -> None:
        """Kill a process that has been suspended for too long, because the worker would look healthy but be idle."""
        is_suspended = False
        with suppress(AttributeError, ChildProcessError):  # not every platform has os.waitid
            is_suspended = bool(os.waitid(os.P_PID, self.popen.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT))
        self._suspended_at = (self._suspended_at or time.monotonic()) if is_suspended else None
        if self._suspended_at and time.monotonic() - self._suspended_at > timeouts.MAX_SUSPENSION_SECONDS:
            self.popen.kill()

    def _handle_message(self, message: BatchReport | ProcessReady | ProcessFailure) -> None:
        match message:
            case BatchReport():
                self._on_report(message)
            case ProcessReady():
                self.ready_message = message
            case ProcessFailure():
                self.failure = message


class Supervisor:
    """Starts one process immediately, so that its imports overlap with the caller's own start-up."""

    def __init__(
        self,
        process_count: int | None = None,
        device: str = "auto",
        on_report: Callable[[BatchReport], None] = lambda _: None,
    ) -> None:
        self.name = f"{socket.gethostname()}-{secrets.token_hex(3)}"
        self.device: str | None = None  # set when the first process is ready
        self._requested_process_count = process_count
        self._requested_device = device
        self._on_report = on_report
        self._core_count = count_usable_cores()
        self._config: ProcessConfig | None = None
        self._startup_failure_count = 0
        self._exited_lease_owners: deque[str] = deque()
        self._processes = [_SupervisedProcess(on_report)]

    @property
    def process_count(self) -> int:
        """The target number of processes."""
        return self._requested_process_count or get_default_process_count(self.device, self._core_count)

    @property
    def is_ready(self) -> bool:
        return len(self._processes) == self.process_count and all(process.ready_message for process in self._processes)

    def configure_processes(self, database_url: str, broker_url: str | None = None, job_id: int | None = None) -> None:
        """Set the configuration that `maintain_processes` sends to each new process."""
        self._config = ProcessConfig(
            database_url=database_url,
            broker_url=broker_url,
            job_id=job_id,
            device=self._requested_device,
            process_count=self._requested_process_count,
            worker_name=self.name,
            log_format=get_service_log_format() if job_id is None else "plain",
        )

    def maintain_processes(self, max_count: int | None = None) -> None:
        """Reap exited processes and spawn replacements, up to `process_count` and `max_count`.

        Raise `ScorelineError` if a process reports a permanent error, or if processes repeatedly fail to start.
        """
        for process in list(self._processes):
            if self.device is None and process.ready_message:
                self.device = process.ready_message.device
                if process.ready_message.device_warning:
                    log.warning("%s", process.ready_message.device_warning)
            process.kill_if_suspended()
            if process.popen.poll() is not None:
                self._reap_process(process)
        while len(self._processes) < min(self.process_count, max_count or self.process_count):
            self._processes.append(_SupervisedProcess(self._on_report))
        for process in self._processes:
            if self._config and not process.is_configured:
                process.is_configured = True
                process.send_message(self._config)

    def expire_orphaned_leases(self, expire_owner_leases: Callable[[str], None]) -> None:
        """Call `expire_owner_leases` for each reaped process, so that its batch is reclaimed without delay."""
        while self._exited_lease_owners:
            expire_owner_leases(self._exited_lease_owners[0])  # if this raises, the next call retries the same owner
            self._exited_lease_owners.popleft()

    def stop_processes(self, grace_seconds: float | None = None) -> list[str]:
        """Let each process finish its batch, and kill it after `grace_seconds` (by default, the shutdown grace period).

        Return the processes' lease owner ids, so that the caller can release any remaining leases.
        """
        for process in self._processes:
            process.close_input()
        deadline = time.monotonic() + (timeouts.SHUTDOWN_GRACE_SECONDS if grace_seconds is None else grace_seconds)
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):
                process.popen.wait(max(0, deadline - time.monotonic()) if process.ready_message else 0)
            process.kill()
        stopped_processes, self._processes = self._processes, []
        return [build_lease_owner_id(process.popen.pid, self.name) for process in stopped_processes]

    def _reap_process(self, process: _SupervisedProcess) -> None:
        self._processes.remove(process)
        process.close_input()
        process.reader_thread.join(1)  # its last message may be a ProcessFailure
        exit_code = process.popen.returncode
        self._exited_lease_owners.append(build_lease_owner_id(process.popen.pid, self.name))
        if process.failure:
            raise ScorelineError(process.failure.error_message)
        if process.ready_message:
            self._startup_failure_count = 0
        elif exit_code not in _EXTERNAL_STOP_EXIT_CODES:
            self._startup_failure_count += 1
        if self._startup_failure_count >= _MAX_STARTUP_FAILURES:
            raise ScorelineError(
                f"Scoring processes failed to start {_MAX_STARTUP_FAILURES} consecutive times: exit code {exit_code}. "
                "See their output above for the cause."
            )
        if exit_code:
            log.warning("Scoring process %d exited with code %d. Starting another.", process.popen.pid, exit_code)
