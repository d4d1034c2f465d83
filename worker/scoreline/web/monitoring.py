"""The server's /healthz and /readyz probes, and /metrics, which reports on the whole database."""

import time
from collections.abc import Iterator
from contextlib import suppress

import anyio
from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from scoreline.db import heartbeats, statistics
from scoreline.db.database import Database
from scoreline.errors import ScorelineError
from scoreline.ingest.submitter import Submitter
from scoreline.web.threads import run_in_thread
from scoreline_schema.review import Reason

# /readyz is unauthenticated, so its result is cached to bound the query rate.
_READINESS_CACHE_SECONDS = 0.5
_READINESS_TIMEOUT_SECONDS = 2.0


def create_monitoring_router(submitter: Submitter) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    probe, collector = _ReadinessProbe(submitter), _DatabaseCollector(submitter.database)

    @router.get("/healthz")
    async def get_health() -> Response:
        return PlainTextResponse("ok\n")

    @router.get("/readyz")
    async def get_readiness() -> Response:
        return PlainTextResponse("ok\n") if await probe.is_ready() else PlainTextResponse("unavailable\n", 503)

    @router.get("/metrics")
    async def get_metrics() -> Response:
        return Response(await run_in_thread(generate_latest, collector), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router


class _ReadinessProbe:
    """Checks that the database responds with the expected identity. Redis is not needed to accept jobs."""

    def __init__(self, submitter: Submitter) -> None:
        self._submitter, self._lock = submitter, anyio.Lock()
        self._cached_result, self._cache_expiry = False, 0.0

    async def is_ready(self) -> bool:
        async with self._lock:
            if time.monotonic() >= self._cache_expiry:
                self._cached_result = False
                with anyio.move_on_after(_READINESS_TIMEOUT_SECONDS), suppress(ScorelineError):
                    database_id = await run_in_thread(self._submitter.database.get_identity)
                    self._cached_result = database_id == self._submitter.database_identity
                self._cache_expiry = time.monotonic() + _READINESS_CACHE_SECONDS
            return self._cached_result


class _DatabaseCollector(Collector):
    def __init__(self, database: Database) -> None:
        self._database = database

    def collect(self) -> Iterator[Metric]:
        yield from self._collect_backlog()
        yield from self._collect_results()
        yield from self._collect_workers()

    def _collect_backlog(self) -> Iterator[Metric]:
        backlog = statistics.get_backlog(self._database)
        yield GaugeMetricFamily("scoreline_backlog_batches", "Pending and leased batches.", backlog.batches)
        yield GaugeMetricFamily("scoreline_backlog_reviews", "Reviews in pending and leased batches.", backlog.reviews)
        yield GaugeMetricFamily(
            "scoreline_backlog_oldest_seconds", "Age of the oldest backlog batch.", backlog.oldest_seconds
        )

    def _collect_results(self) -> Iterator[Metric]:
        scored = CounterMetricFamily("scoreline_scored", "Reviews scored.", labels=["model", "model_id", "label"])
        rejected = CounterMetricFamily("scoreline_rejected", "Reviews rejected.", labels=["reason"])
        shadow = CounterMetricFamily(
            "scoreline_shadow", "Reviews of shadow jobs. The other counters exclude them.", labels=["model", "model_id"]
        )
        # Every series starts at zero, or Prometheus would miss its first increase.
        reasons = {reason.value: 0 for reason in Reason}
        for total in statistics.list_committed_totals(self._database):
            if total.kind == "label":
                scored.add_metric([total.model_name, total.model_id, total.name], total.reviews)
            elif total.kind == "shadow":
                shadow.add_metric([total.model_name, total.model_id], total.reviews)
            else:
                reasons[total.name] += total.reviews
        for reason, review_count in reasons.items():
            rejected.add_metric([reason], review_count)
        yield from (scored, rejected, shadow)

    def _collect_workers(self) -> Iterator[Metric]:
        live_workers = heartbeats.list_live_workers(self._database)
        yield GaugeMetricFamily("scoreline_workers", "Workers with a heartbeat in the last 10 s.", len(live_workers))
        yield GaugeMetricFamily(
            "scoreline_processes",
            "Scoring processes of live workers.",
            sum(worker.processes for worker in live_workers),
        )
        rate = sum(worker.rate for worker in live_workers)
        yield GaugeMetricFamily("scoreline_reviews_per_second", "Total throughput over the last 10 s.", rate)
        stages = CounterMetricFamily("scoreline_stage_seconds", "Time spent in each stage.", labels=["worker", "stage"])
        for worker in live_workers:
            for stage, seconds in (worker.seconds or {}).items():
                stages.add_metric([worker.name, stage], seconds)
        yield stages
