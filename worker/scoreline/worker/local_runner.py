"""Score one job without a broker, in scoring processes that exit when the job ends."""

import math
import time
from contextlib import suppress
from functools import partial

from scoreline.db import batches, jobs
from scoreline.db.database import Database, retry_on_outage
from scoreline.errors import ScorelineError
from scoreline.worker.supervisor import Supervisor

_POLL_INTERVAL_SECONDS = 0.01
# Limits the backlog, so that the database never holds the whole input.
_MAX_BACKLOG_BATCHES_PER_PROCESS = 2


class LocalRunner:
    """The scoring processes are spawned and reaped only while one of the `wait_for_*` methods runs."""

    def __init__(self, database: Database, supervisor: Supervisor) -> None:
        self._database = database
        self._supervisor = supervisor
        batches.expire_dead_local_process_leases(database)

    @property
    def _max_backlog(self) -> int:
        return _MAX_BACKLOG_BATCHES_PER_PROCESS * self._supervisor.process_count

    def wait_for_capacity(self, job_id: int, timeout: float = math.inf) -> bool:
        """Wait until the job's backlog is short enough for another batch. Return False after `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while self._scale_processes(job_id) >= self._max_backlog:
            time.sleep(_POLL_INTERVAL_SECONDS)
            if time.monotonic() >= deadline:
                return False
        return True

    def wait_for_completion(self, job_id: int, timeout: float = math.inf) -> bool:
        """Wait until the job has no pending review. Return False after `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while (
            self._scale_processes(job_id)
            or retry_on_outage(partial(jobs.get_job_status, self._database, job_id)).pending
        ):
            time.sleep(_POLL_INTERVAL_SECONDS)
            if time.monotonic() >= deadline:
                return False
        return True

    def close(self) -> None:
        with suppress(ScorelineError):  # leases that are not released expire
            batches.release_leases(
                self._database, batches.match_lease_owners(self._supervisor.stop_processes(grace_seconds=0))
            )

    def _scale_processes(self, job_id: int) -> int:
        """Run one process per claimable batch, up to `process_count`. Return the number of claimable batches."""
        claimable_count = retry_on_outage(
            partial(batches.count_claimable_batches, self._database, self._max_backlog, job_id)
        )
        self._supervisor.configure_processes(self._database.url.render_as_string(hide_password=False), job_id=job_id)
        self._supervisor.maintain_processes(max_count=max(1, claimable_count))
        retry_on_outage(
            partial(self._supervisor.expire_orphaned_leases, partial(batches.expire_owner_leases, self._database))
        )
        return claimable_count
