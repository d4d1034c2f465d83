"""A worker's /metrics, /healthz and /readyz endpoints. They query no server, and expose no review data."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import (
    CONTENT_TYPE_PLAIN_0_0_4,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    disable_created_metrics,
    generate_latest,
)

from scoreline.sockets import create_listener, get_listener_url
from scoreline.worker.messages import BatchReport
from scoreline.worker.service import Worker
from scoreline_schema.review import Reason

log = logging.getLogger(__name__)

# In seconds: from a claim on a local database to the load of a large model.
_HISTOGRAM_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


@contextmanager
def serve_metrics(worker: Worker, host: str, port: int) -> Iterator[None]:
    """Serve the endpoints from a background thread while the block runs."""
    with create_listener(host, port, "--metrics-host or --metrics-port") as listener:
        server = _MetricsServer(worker, listener.getsockname())
        server.socket.close()
        server.socket = listener
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        log.info("Serving metrics on %s/metrics", get_listener_url(listener))
        try:
            yield
        finally:
            server.shutdown()


def _build_registry(worker: Worker) -> CollectorRegistry:
    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry()
    format_name = "scoreline_worker_{}".format
    scored_counter = Counter(format_name("scored"), "Reviews that this worker scored.", registry=registry)
    rejected_counter = Counter(
        format_name("rejected"), "Reviews that this worker rejected.", ["reason"], registry=registry
    )
    stage_histogram = Histogram(
        format_name("stage_seconds"),
        "A batch's time in each stage.",
        ["stage"],
        buckets=_HISTOGRAM_BUCKETS,
        registry=registry,
    )
    rate_gauge = Gauge(format_name("reviews_per_second"), "Reviews committed, over the last 10 s.", registry=registry)
    rate_gauge.set_function(lambda: worker.throughput.get_snapshot().reviews_per_second)
    Gauge(format_name("ready"), "1 when /readyz succeeds.", registry=registry).set_function(lambda: worker.is_ready)
    for reason in Reason:  # export each series at zero, or Prometheus would miss its first increase
        rejected_counter.labels(reason.value)

    def record_batch(report: BatchReport) -> None:
        scored_counter.inc(report.scored_count)
        for reason, review_count in report.rejection_counts.items():
            rejected_counter.labels(reason).inc(review_count)
        for stage, seconds in report.stage_seconds.items():
            stage_histogram.labels(stage).observe(seconds)

    worker.throughput.listeners.append(record_batch)
    return registry


class _MetricsServer(ThreadingHTTPServer):
    def __init__(self, worker: Worker, address: tuple[str, int]) -> None:
        super().__init__(address, _RequestHandler, bind_and_activate=False)
        self.worker, self.registry = worker, _build_registry(worker)

    def handle_error(self, *_: object) -> None:
        """Suppress the traceback of a client that disconnects early."""


class _RequestHandler(BaseHTTPRequestHandler):
    server: _MetricsServer
    timeout = 10

    def do_GET(self) -> None:
        path, worker = self.path.partition("?")[0], self.server.worker
        if path == "/metrics":
            self._write_response(200, generate_latest(self.server.registry), CONTENT_TYPE_PLAIN_0_0_4)
        elif path not in ("/healthz", "/readyz"):
            self._write_response(404, b"Not found. The paths are /metrics, /healthz and /readyz.\n")
        elif worker.is_healthy if path == "/healthz" else worker.is_ready:
            self._write_response(200, b"ok\n")
        else:
            self._write_response(503, b"unavailable\n")

    def log_message(self, format: str, *args: object) -> None:
        pass

    def _write_response(self, status: int, body: bytes, content_type: str = "text/plain") -> None:
        self.send_response_only(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
