"""A worker's periodic exchange with the database and the broker."""

import logging
import math
import time

from scoreline.db import batches, heartbeats
from scoreline.errors import WrongServerError
from scoreline.ingest.submitter import Submitter
from scoreline.worker.supervisor import Supervisor
from scoreline.worker.throughput import ThroughputTracker

log = logging.getLogger(__name__)


class HeartbeatSender:
    def __init__(self, submitter: Submitter, throughput: ThroughputTracker) -> None:
        self._submitter = submitter
        self._throughput = throughput
        self._last_success_time = -math.inf

    @property
    def is_connected(self) -> bool:
        """Whether the last heartbeat succeeded, and is recent."""
        return time.monotonic() - self._last_success_time < heartbeats.HEARTBEAT_TIMEOUT_SECONDS

    def send_heartbeat(self, supervisor: Supervisor) -> None:
        """Verify the database, end stalled transactions, update the worker's row and replace lost wake-up messages."""
        database, broker = self._submitter.database, self._submitter.broker
        try:
            if database.get_identity() != self._submitter.database_identity:
                raise WrongServerError(f"{database.name} was replaced by another database after this worker started.")
            if terminated_count := heartbeats.terminate_stalled_transactions(database):
                log.warning("Terminated %d transactions that unresponsive processes left open.", terminated_count)
            self._update_worker_row(supervisor)
            if broker:
                broker.wake_workers(batches.count_claimable_batches(database, supervisor.process_count))
        except Exception:
            self._last_success_time = -math.inf
            raise
        self._last_success_time = time.monotonic()

    def _update_worker_row(self, supervisor: Supervisor) -> None:
        snapshot = self._throughput.get_snapshot()
        heartbeats.record_heartbeat(
            self._submitter.database,
            supervisor.name,
            str(supervisor.device),
            supervisor.process_count,
            model_id=snapshot.last_model_id,
            rate=snapshot.reviews_per_second,
            seconds=snapshot.stage_seconds,
        )
