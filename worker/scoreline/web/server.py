"""`scoreline serve`: the HTTP server, and an embedded worker if no broker is configured."""

import gc
import logging
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import FrameType

import uvicorn

from scoreline.errors import SettingsError
from scoreline.ingest.submitter import Submitter
from scoreline.scoring.device import choose_device
from scoreline.sockets import create_listener, get_listener_url
from scoreline.web.app import create_app
from scoreline.web.auth import TOKEN_VARIABLE, is_loopback
from scoreline.web.long_poll import JobWatcher
from scoreline.worker.service import Worker

log = logging.getLogger(__name__)

# For in-flight requests. The worker shuts down concurrently, so that the process exits within 10 s.
_SHUTDOWN_TIMEOUT_SECONDS = 5
# Longer than a load balancer's idle timeout, so that the server never closes a connection that is being reused.
_KEEP_ALIVE_SECONDS = 75


def run_server(submitter: Submitter, host: str, port: int, processes: int | None, device: str) -> None:
    """Serve until SIGTERM or SIGINT. Re-raise any error that stops the embedded worker."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip() or None
    with create_listener(host, port, "--host or --port", partial(_check_bind_address, host, token)) as listener:
        if device == "cuda":
            choose_device(device)
        if submitter.broker:
            submitter.broker.try_verify_identity()  # raises if this Redis belongs to another database
        job_watcher = JobWatcher(submitter.database)
        config = uvicorn.Config(
            create_app(submitter, job_watcher, token=token, host=host, device=device),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,  # query strings may contain keys and ids
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        worker = None if submitter.broker else Worker(submitter, processes, device)
        _Server(config, job_watcher, worker).run_with_worker(listener)
    log.info("The server has stopped.")


def _check_bind_address(host: str, token: str | None, address: str) -> None:
    if not token and not is_loopback(address):
        raise SettingsError(
            f"--host {host} is not a loopback address, so other machines could read or erase reviews. "
            f"Set {TOKEN_VARIABLE} to a long random secret, or omit --host."
        )


def _tune_memory_management() -> None:
    gc.freeze()  # otherwise the collections that a large request triggers would traverse every imported object
    # glibc raises its trim threshold to twice the largest block freed so far. Without this allocation, it returns each
    # request's buffers to the kernel, and the page faults cost 1 ms per MB of reviews.
    bytes(8 << 20)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, job_watcher: JobWatcher, worker: Worker | None) -> None:
        super().__init__(config)
        self._job_watcher, self._worker = job_watcher, worker

    def run_with_worker(self, listener: socket.socket) -> None:
        """Run the server and the embedded worker. When either exits, stop the other."""
        with self.capture_signals(), ThreadPoolExecutor(1) as executor:
            worker_future = self._worker and executor.submit(self._worker.run)
            if worker_future:
                worker_future.add_done_callback(lambda _: self._request_stop())
            try:
                log.info("Serving on %s", get_listener_url(listener))
                _tune_memory_management()
                self.run([listener])
            finally:
                self._request_stop()
        if worker_future:
            worker_future.result()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's handler, do not re-raise the signal, so that the exit status is 0."""
        self._request_stop()

    def _request_stop(self) -> None:
        self.should_exit = True
        self._job_watcher.request_stop()
        if self._worker:
            self._worker.stop()
