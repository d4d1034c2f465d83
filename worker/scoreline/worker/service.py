"""The life cycle of `scoreline worker`: start its scoring processes and background tasks, and shut them down."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from scoreline.db import batches, heartbeats
from scoreline.errors import ScorelineError
from scoreline.ingest.consumer_loop import create_consumers, run_consumer
from scoreline.ingest.submitter import Submitter
from scoreline.worker import timeouts
from scoreline.worker.heartbeat import HeartbeatSender
from scoreline.worker.periodic_tasks import start_periodic_tasks
from scoreline.worker.supervisor import Supervisor
from scoreline.worker.throughput import ThroughputTracker

log = logging.getLogger(__name__)

_SUPERVISION_INTERVAL_SECONDS = 0.05
# The supervision loop never waits for a server, so a pause of this length means that the worker has hung.
_LIVENESS_TIMEOUT_SECONDS = 30.0


class Worker:
    """If `submitter` has no broker, the scoring processes poll the database."""

    def __init__(self, submitter: Submitter, process_count: int | None = None, device: str = "auto") -> None:
        self._settings = submitter.settings
        self._database = submitter.database
        self._broker = submitter.broker
        if self._broker:
            self._broker.verify_identity()  # raises if Redis is unreachable or belongs to another database
        batches.expire_dead_local_process_leases(self._database)
        self.throughput = ThroughputTracker()
        self._process_count = process_count
        self._device = device
        self._consumers = create_consumers(submitter)
        self._heartbeat_sender = HeartbeatSender(submitter, self.throughput)
        self._is_stopping = False
        self._fatal_error: ScorelineError | None = None
        self._last_supervision_time = time.monotonic()

    @property
    def is_healthy(self) -> bool:
        """False if the worker needs a restart. It stays True during a server outage, which a restart would not fix."""
        return time.monotonic() - self._last_supervision_time < _LIVENESS_TIMEOUT_SECONDS

    @property
    def is_ready(self) -> bool:
        """Whether all scoring processes have started, and the database and the broker respond."""
        return self._heartbeat_sender.is_connected and not self._is_stopping and self._supervisor.is_ready

    def run(self) -> None:
        """Block until `stop` is called or a fatal error occurs."""
        self._supervisor = supervisor = Supervisor(self._process_count, self._device, self.throughput.record_batch)
        supervisor.configure_processes(self._settings.database_url, self._settings.broker_url)
        try:
            if self._supervise_until(lambda: supervisor.device is not None):
                start_periodic_tasks(self._build_tasks(), self._should_run, self._stop_with_error)
            if self._supervise_until(lambda: supervisor.is_ready):
                log.info(
                    "Worker %s is ready on %s (processes: %d), with %s.",
                    supervisor.name,
                    supervisor.device,
                    supervisor.process_count,
                    " and ".join(server.name for server in (self._database, self._broker) if server),
                )
            self._supervise_until(lambda: False)
        finally:
            self.stop()
            lease_owners = supervisor.stop_processes()
            cleanup_thread = threading.Thread(target=self._deregister_worker, args=(lease_owners,), daemon=True)
            cleanup_thread.start()
            cleanup_thread.join(timeouts.SHUTDOWN_CLEANUP_SECONDS)
        if self._fatal_error:
            raise self._fatal_error
        log.info("Worker %s has stopped.", supervisor.name)

    def stop(self) -> None:
        """Make `run` return. This takes no lock, so a signal handler may call it."""
        self._is_stopping = True

    def _should_run(self) -> bool:
        return not self._is_stopping

    def _stop_with_error(self, error: ScorelineError) -> None:
        self._fatal_error = error
        self.stop()

    def _supervise_until(self, condition: Callable[[], bool]) -> bool:
        """Maintain the scoring processes until `condition` is true. Return False if the worker stops first."""
        while self._should_run():
            self._supervisor.maintain_processes()
            self._last_supervision_time = time.monotonic()
            if condition():
                return True
            time.sleep(_SUPERVISION_INTERVAL_SECONDS)
        return False

    def _build_tasks(self) -> list[Callable[[], None]]:
        return [
            partial(self._supervisor.expire_orphaned_leases, partial(batches.expire_owner_leases, self._database)),
            partial(self._heartbeat_sender.send_heartbeat, self._supervisor),
            *(partial(run_consumer, consumer, self._should_run) for consumer in self._consumers),
        ]

    def _deregister_worker(self, lease_owners: list[str]) -> None:
        """Release the worker's batch and consumer leases, and delete its heartbeat row."""
        with suppress(ScorelineError):  # otherwise they expire
            batches.release_leases(self._database, batches.match_lease_owners(lease_owners))
            heartbeats.deregister_worker(self._database, self._supervisor.name)
            for consumer in self._consumers:
                consumer.lease.release_lease()
