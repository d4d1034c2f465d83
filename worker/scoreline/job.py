"""`Job`: the status, results and controls of one submission."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import closing

from scoreline.db import aggregates, batches, heartbeats, jobs
from scoreline.db.database import retry_on_outage
from scoreline.db.jobs import Status
from scoreline.db.leases import LEASE_SECONDS
from scoreline.errors import InputError, JobError
from scoreline.ingest.submitter import Submitter
from scoreline.results import Results
from scoreline.worker.local_runner import LocalRunner
from scoreline.worker.supervisor import Supervisor

log = logging.getLogger(__name__)

# After this long without progress, `Job.wait` logs what blocks the job.
_STALL_SECONDS = 2.0
# The poll interval is a fraction of the elapsed time, so a short job returns promptly and a long one needs few queries.
_POLL_FRACTION = 0.04
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.002, 0.25


class Job:
    """A reference to a job in the database, as `Client.submit` and `Client.job` return it. It caches no state."""

    def __init__(self, submitter: Submitter, job_id: int) -> None:
        self.id = job_id
        self._database = submitter.database
        self._has_broker = submitter.settings.broker_url is not None

    def __repr__(self) -> str:
        return f"<scoreline.Job {self.id}>"

    def status(self) -> Status:
        """Return the job's current row of the view `scoreline_jobs`."""
        return jobs.get_job_status(self._database, self.id)

    def reasons(self) -> dict[str, int]:
        """Return the number of rejections so far for each reason."""
        return aggregates.count_rejection_reasons(self._database, self.id)

    def wait(self, timeout: float | None = None, *, on_status: Callable[[Status], None] | None = None) -> Status:
        """Poll until the job is done or cancelled, and return its final status. `on_status` receives the earlier ones.

        Raises `TimeoutError` after `timeout` seconds, and `JobError` if the job is incomplete.
        """
        start_time = last_progress_time = grace_deadline = now = time.monotonic()
        deadline = math.inf if timeout is None else start_time + timeout
        previous_status, logged_reason = None, None
        while not (status := retry_on_outage(self.status, deadline - time.monotonic())).ended:
            previous_poll_time, now = now, time.monotonic()
            if now - previous_poll_time > LEASE_SECONDS / 2:
                # The database was unavailable, so a live submitter needs time to renew its expired lease.
                grace_deadline = now + LEASE_SECONDS / 2
            if on_status:
                on_status(status)
            if status.state == "incomplete" and now >= grace_deadline:
                raise _build_incomplete_error(status)
            if now >= deadline:
                message = f"Job {self.id} still has {status.pending:,} reviews pending after timeout={timeout:g} s."
                raise TimeoutError(f"{message} {self.get_blocking_reason() or ''}".strip())
            if status != previous_status:
                previous_status, last_progress_time = status, now
            elif now - last_progress_time > _STALL_SECONDS:
                last_progress_time = now
                if (reason := retry_on_outage(self.get_blocking_reason, deadline - now)) and reason != logged_reason:
                    log.warning("Job %d is waiting. %s", self.id, reason)
                logged_reason = reason
            poll_seconds = max(_MIN_POLL_SECONDS, (now - start_time) * _POLL_FRACTION)
            time.sleep(min(poll_seconds, _MAX_POLL_SECONDS, deadline - now))
        return status

    def results(self, *, wait: bool = True) -> Results:
        """Return each review's score or rejection, in input order. With `wait=False`, only those committed so far."""
        return Results(self._database, self.wait() if wait else self.status())

    def cancel(self) -> int:
        """Cancel the pending reviews, and return their count. Committed results are kept."""
        return jobs.cancel_job(self._database, self.id)

    def retry(self) -> int:
        """Requeue the cancelled and crashed reviews, and return their count.

        Without a broker or a running worker, the pending reviews are scored in local processes before this returns.
        """
        requeued_count = jobs.retry_job(self._database, self.id)
        if not self._has_broker and self.status().pending and not heartbeats.list_live_workers(self._database):
            with closing(LocalRunner(self._database, Supervisor())) as local_run:
                local_run.wait_for_completion(self.id)
        return requeued_count

    def get_blocking_reason(self) -> str | None:
        """Return why pending reviews are not being scored, or None if the database records no cause."""
        if not heartbeats.list_live_workers(self._database):
            return heartbeats.NO_WORKER_MESSAGE
        return batches.get_blocking_error(self._database, self.id)


def load_job(submitter: Submitter, job_id: int | str) -> Job:
    """Return the job `job_id`. Raises `JobError` if it does not exist."""
    if not str(job_id).isdecimal():
        raise InputError(f"The job id must be a positive integer, not {job_id!r}.")
    return Job(submitter, jobs.get_job_status(submitter.database, int(job_id)).id)


def _build_incomplete_error(status: Status) -> JobError:
    fix = f'with the key "{status.key}" to complete it' if status.key else "as a new job"
    return JobError(
        f"Job {status.id} is incomplete: its submitter stopped after {status.submitted:,} reviews. "
        f"Submit the reviews again {fix}."
    )
