"""Metrics, health checks and JSON logs, of the server and of a worker."""

import json
import re
import subprocess
import sys

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.cluster import Cluster
from tests.db_helpers import drain_queue
from tests.servers import wait_until
from tests.web.server import NEGATIVE_TEXT, POSITIVE_TEXT, ApiClient


def scrape_metrics(client):
    """Scrape /metrics. Return a function that sums the samples of a metric that match the specified labels."""
    samples = [s for family in text_string_to_metric_families(client.get("/metrics").text) for s in family.samples]
    return lambda name, **labels: sum(
        sample.value
        for sample in samples
        if sample.name == f"scoreline_{name}" and labels.items() <= sample.labels.items()
    )


def test_server_metrics_reflect_the_database(workerless_api: ApiClient):
    for (earlier_job_id,) in workerless_api.cluster.fetch_rows("SELECT id FROM scoreline_jobs WHERE pending > 0"):
        workerless_api.cluster.client.job(earlier_job_id).cancel()
    before = scrape_metrics(workerless_api)
    assert workerless_api.cluster.fetch_rows("SELECT * FROM scoreline_backlog") == [(0, 0, 0)]
    job = workerless_api.submit_job([POSITIVE_TEXT, POSITIVE_TEXT, NEGATIVE_TEXT, ""], source="metrics")
    workerless_api.submit_job([POSITIVE_TEXT], shadow=True)
    workerless_api.request_json("POST", f"/v1/jobs/{workerless_api.submit_job([POSITIVE_TEXT])}/cancel")
    workerless_api.cluster.fetch_rows(
        "UPDATE scoreline_batches SET created_at = '2020-01-01 00:00:00' WHERE job_id = :j", j=job
    )
    pending = scrape_metrics(workerless_api)
    assert (pending("backlog_batches"), pending("backlog_reviews")) == (2, 5)
    assert 1e8 < pending("backlog_oldest_seconds") < 1e9

    drain_queue(workerless_api.cluster)
    workerless_api.cluster.client.forget(f"{job}:1")  # must not decrease a counter
    after = scrape_metrics(workerless_api)

    def get_increase(name, **labels):
        return after(name, **labels) - before(name, **labels)

    assert (get_increase("scored_total", label="positive"), get_increase("scored_total", model="default")) == (2, 3)
    assert (get_increase("rejected_total", reason="empty"), get_increase("shadow_total"), after("backlog_reviews")) == (
        1,
        1,
        0,
    )


def test_server_metrics_include_its_workers(api: ApiClient):
    api.fetch_results(api.submit_job([POSITIVE_TEXT]))
    wait_until(
        lambda: scrape_metrics(api)("stage_seconds_total", stage="commit") and scrape_metrics(api)("reviews_per_second")
    )
    assert (scrape_metrics(api)("workers"), scrape_metrics(api)("processes")) == (1, 1)


def test_worker_serves_metrics_and_probes_and_logs_json(cluster: Cluster, redis_server):
    worker = cluster.spawn_worker(SCORELINE_METRICS_PORT="0", SCORELINE_LOG_FORMAT="json")
    with httpx.Client(base_url=re.search(r"http://127.0.0.1:\d+", worker.log)[0], trust_env=False) as probe:
        wait_until(lambda: probe.get("/readyz").status_code == 200)
        job = cluster.client.submit([POSITIVE_TEXT, NEGATIVE_TEXT, ""])
        wait_until(lambda: scrape_metrics(probe)("worker_stage_seconds_count", stage="commit"))
        metrics = scrape_metrics(probe)
        assert (metrics("worker_scored_total"), metrics("worker_rejected_total", reason="empty")) == (2, 1)
        assert metrics("worker_reviews_per_second") > 0 and metrics("worker_stage_seconds_sum", stage="score") > 0
        assert probe.get("/").status_code == 404

        redis_server.stop()
        wait_until(lambda: probe.get("/readyz").status_code == 503)
        assert probe.get("/healthz").text == "ok\n"
    worker.terminate()
    assert worker.wait(10) == 0
    lines = [json.loads(line) for line in worker.log.splitlines()]
    [committed] = [line for line in lines if "batch_id" in line]
    assert (committed["job_id"], committed["batch_id"], committed["scored"]) == (job.id, 1, 2)
    assert "kettle" not in worker.log


@pytest.mark.parametrize("command", ["worker", "serve"])
def test_fatal_error_is_logged_as_json(api: ApiClient, command):
    result = api.cluster.run_cli(command, "--log-format", "json", "--database-url", "nonsense", status=1)
    assert json.loads(result.stderr)["level"] == "error"


def test_traceback_log_includes_the_job_and_batch_ids():
    program = """
from scoreline.logs import bind_log_context, configure_service_logging
with configure_service_logging("json"), bind_log_context(job_id=3), bind_log_context(batch_id=7):
    1 / 0
"""
    line = json.loads(subprocess.run([sys.executable, "-c", program], capture_output=True).stderr)
    assert (line["job_id"], line["batch_id"]) == (3, 7) and "ZeroDivisionError" in line["exception"]
