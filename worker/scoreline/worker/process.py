"""The entry point of a scoring process, which `Supervisor` starts."""

import logging
import os
import signal
import threading
import time
from functools import partial
from typing import NoReturn

from scoreline.db.database import WORKER_APPLICATION_NAME, Database
from scoreline.db.lease_owner import build_lease_owner_id
from scoreline.errors import ScorelineError
from scoreline.logs import configure_logging
from scoreline.scoring.cpu_quota import count_usable_cores
from scoreline.scoring.device import select_device
from scoreline.worker import timeouts
from scoreline.worker.batch_processor import BatchProcessor
from scoreline.worker.ipc import ParentConnection
from scoreline.worker.messages import ProcessConfig, ProcessFailure, ProcessReady, get_default_process_count

log = logging.getLogger(__name__)

# How often an idle process polls the database when no broker sends wake-up messages.
_POLL_INTERVAL_SECONDS = 0.02


class ScoringProcess:
    def __init__(self, config: ProcessConfig, parent_connection: ParentConnection) -> None:
        self._config = config
        self._parent_connection = parent_connection
        self._processing_lock = threading.Lock()
        self._is_stopping = False

    def run_forever(self) -> NoReturn:
        config = self._config
        configure_logging(config.log_format)
        signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=self._exit_after_batch).start())
        threading.Thread(target=self._exit_on_disconnect, daemon=True).start()
        try:
            device, device_warning = select_device(config.device)
            self._processor = self._create_processor(device)
        except ScorelineError as error:
            self._exit_with_error(error)
        report_ready = partial(self._parent_connection.send_message, ProcessReady(device, device_warning))
        if config.broker_url:
            from scoreline.broker.celery_worker import run_celery_worker

            self._processor.preload_dependencies()
            run_celery_worker(config.broker_url, config.worker_name, self._process_batches, report_ready)
            os._exit(1)
        report_ready()
        while True:
            self._process_batches()
            time.sleep(_POLL_INTERVAL_SECONDS)

    def _create_processor(self, device: str) -> BatchProcessor:
        config = self._config
        core_count = count_usable_cores()
        thread_count = max(1, core_count // (config.process_count or get_default_process_count(device, core_count)))
        database = Database(config.database_url, WORKER_APPLICATION_NAME)
        lease_owner = build_lease_owner_id(os.getpid(), config.worker_name)
        return BatchProcessor(
            database, lease_owner, device, thread_count, config.job_id, self._parent_connection.send_message
        )

    def _process_batches(self) -> None:
        """Process batches until none is claimable."""
        with self._processing_lock:
            try:
                while not self._is_stopping and self._processor.process_next_batch():
                    pass
            except ScorelineError as error:
                if self._config.job_id is not None:
                    self._exit_with_error(error)
                log.error("%s", error)
                time.sleep(1)
            except Exception:  # exit, so that the supervisor expires the lease at once; Celery would keep running
                log.exception("The scoring process failed with an unexpected exception.")
                os._exit(1)

    def _exit_with_error(self, error: ScorelineError) -> NoReturn:
        self._parent_connection.send_message(ProcessFailure(" ".join(str(error).split())))
        os._exit(1)

    def _exit_on_disconnect(self) -> NoReturn:
        self._parent_connection.wait_for_disconnect()
        self._exit_after_batch()

    def _exit_after_batch(self) -> NoReturn:
        self._is_stopping = True
        self._processing_lock.acquire(timeout=timeouts.SHUTDOWN_GRACE_SECONDS)
        os._exit(0)


def main() -> None:
    supervisor = ParentConnection()
    if config := next(supervisor.receive_messages(), None):
        ScoringProcess(config, supervisor).run_forever()
