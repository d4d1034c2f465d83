"""Startup, shutdown, and recovery from database and Redis outages."""

import signal
import subprocess
import sys

import psutil
import pytest

from scoreline.db.submissions import JobOptions, open_job_writer
from tests.cluster import Cluster
from tests.db_helpers import enqueue_reviews
from tests.servers import Postgres, wait_until
from tests.web.server import NEGATIVE_TEXT, POSITIVE_TEXT, ApiClient, read_status_code


@pytest.fixture
def brokerless_cluster(tmp_path):
    with Cluster(f"sqlite:///{tmp_path}/scoreline.db", None, tmp_path) as cluster:
        yield cluster


def test_serve_finishes_earlier_jobs_and_stops_cleanly(brokerless_cluster: Cluster):
    earlier_job = enqueue_reviews(brokerless_cluster, [POSITIVE_TEXT, NEGATIVE_TEXT])
    open_submission, _ = open_job_writer(brokerless_cluster.database, JobOptions(), earlier_job.status().model_id)
    with (
        ApiClient(brokerless_cluster) as api,
        api.send_request_head(f"GET /v1/jobs/{open_submission.job_id}?wait=600") as waiter,
    ):
        assert api.fetch_results(earlier_job.id, "label") == [("positive",), ("negative",)]
        children = api.process.get_descendants()
        api.process.send_signal(signal.SIGINT)
        assert read_status_code(waiter) == 200
        assert api.process.wait(10) == 0
    assert children and not psutil.wait_procs(children, 0)[1]
    assert "Traceback" not in api.process.log
    assert brokerless_cluster.fetch_value("SELECT count(*) FROM scoreline_workers") == 0


def test_blocked_upload_does_not_block_shutdown(brokerless_cluster: Cluster, tmp_path):
    (temporary_directory := tmp_path / "spool").mkdir()
    with ApiClient(brokerless_cluster, TMPDIR=str(temporary_directory)) as api:
        api.process.wait_for_log("is ready")
        with (
            brokerless_cluster.database.begin_transaction(),  # holds SQLite's write lock
            api.send_request_head("POST /v1/jobs?format=txt", "Content-Length: 5") as upload,
        ):
            upload.sendall(b"Great")
            wait_until(lambda: list(temporary_directory.glob("scoreline-*")))
            api.process.terminate()
            assert api.process.wait(10) == 0
            assert read_status_code(upload) == 503
    assert not list(temporary_directory.glob("scoreline-*"))
    assert "Traceback" not in api.process.log


def test_non_loopback_host_requires_a_token(brokerless_cluster: Cluster):
    assert (
        "SCORELINE_API_TOKEN"
        in brokerless_cluster.run_cli("serve", "--host", "0.0.0.0", status=1, SCORELINE_API_TOKEN=" ").stderr
    )


def test_port_in_use_error_names_the_flags(api: ApiClient):
    assert (
        "Choose another --host or --port" in api.cluster.run_cli("serve", "--port", api.base_url.port, status=1).stderr
    )


def test_serve_exits_if_the_device_is_missing(brokerless_cluster: Cluster):
    assert (
        "CUDA"
        in brokerless_cluster.run_cli(
            "serve", "--port", 0, "--device", "cuda", status=1, CUDA_VISIBLE_DEVICES=""
        ).stderr
    )


def test_serve_exits_if_its_worker_fails(brokerless_cluster: Cluster):
    with ApiClient(brokerless_cluster) as api:
        api.process.wait_for_log("is ready")
        brokerless_cluster.fetch_rows("UPDATE scoreline_ledger SET identity = 'another'")
        assert api.process.wait(10) == 1
    assert "was replaced by another database" in api.process.log


def test_database_outage_returns_503_until_recovery(redis_server, tmp_path):
    with (
        Postgres() as postgres,
        Cluster(
            postgres.build_database_url().replace("postgres@", "postgres:hunter2@"), redis_server.url, tmp_path
        ) as cluster,
        ApiClient(cluster) as api,
    ):
        redis_server.stop()
        job = api.submit_job([POSITIVE_TEXT])
        postgres.stop()
        details = (
            api.request_error(503, json={"reviews": [POSITIVE_TEXT]}),
            api.request_error(503, f"/v1/jobs/{job}", "GET"),
        )
        assert all("Cannot reach PostgreSQL" in detail for detail in details)
        assert (api.get("/healthz").status_code, api.get("/readyz").text) == (200, "unavailable\n")
        assert "hunter2" not in "".join([*details, api.process.log])
        postgres.start()
        assert api.request_json("GET", f"/v1/jobs/{job}")["pending"] == 1
        wait_until(lambda: api.get("/readyz").status_code == 200)


def test_cli_import_loads_no_web_framework():
    check = "import sys, scoreline.cli; assert not {'fastapi', 'uvicorn', 'sqlalchemy', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
