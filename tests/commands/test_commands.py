import csv
import io
import json
import os
import pty
import subprocess
import sys
import termios
from pathlib import Path

import pandas
import polars
import pyarrow.parquet
import pytest

from scoreline.scoring.cpu_quota import count_usable_cores
from tests.cluster import SCORELINE_COMMAND, Cluster
from tests.db_helpers import (
    NEGATIVE_TEXT,
    POSITIVE_TEXT,
    assert_scored_once,
    enqueue_and_score,
    enqueue_reviews,
    generate_random_reviews,
)
from tests.servers import reserve_port

EXAMPLE_CSV = Path(__file__).parents[2] / "examples/reviews.csv"


@pytest.fixture
def unconfigured(tmp_path):
    """A cluster with neither SCORELINE_DATABASE_URL nor SCORELINE_BROKER_URL set."""
    with Cluster(f"sqlite:///{tmp_path}/scoreline.db", None, tmp_path) as cluster:
        del cluster.environment["SCORELINE_DATABASE_URL"], cluster.environment["SCORELINE_BROKER_URL"]
        yield cluster


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_score_writes_to_sqlite_by_default(unconfigured):
    result = unconfigured.run_cli("score", EXAMPLE_CSV, "--keep", "rating")
    assert (result.stdout, "20 submitted, 20 scored" in result.stderr) == ("", True)
    agreement_query = (
        "SELECT count(*) FROM scoreline_scores WHERE (label = 'positive') = (json_extract(metadata, '$.rating') > 3)"
    )
    assert unconfigured.fetch_value(agreement_query) >= 19


def test_score_output_has_the_input_rows_in_order_with_result_columns(local, tmp_path):
    (tmp_path / "in.csv").write_text(f'label,text\nx,"{POSITIVE_TEXT}"\ny,\nz,"=1+1 {NEGATIVE_TEXT}"\n')
    assert "1 rejected (1 empty)" in local.run_cli("score", "in.csv", "--output", "out.csv").stderr
    assert [
        (row["label"], row["text"], row["scoreline_label"], row["scoreline_reason"])
        for row in parse_csv((tmp_path / "out.csv").read_text("utf-8-sig"))
    ] == [("x", POSITIVE_TEXT, "positive", ""), ("y", "", "", "empty"), ("z", f"'=1+1 {NEGATIVE_TEXT}", "negative", "")]


def test_score_does_not_process_other_jobs(local):
    other_job = enqueue_reviews(local, [POSITIVE_TEXT])
    assert json.loads(local.run_cli("score", EXAMPLE_CSV, "--json", "--source", "shop").stdout)["source"] == "shop"
    assert other_job.status().pending == 1


@pytest.mark.parametrize(
    ("arguments", "text", "status", "expected_message"),
    [
        (["score", "missing.csv"], "", 1, "missing.csv"),
        (["score", "in.csv"], "id,text\n1,\n", 1, "Nothing was scored"),
        (["score", "in.csv"], "id,text\n", 1, "no reviews"),
        (["score", "in.csv"], "body,content\na,b\n", 1, "--text-column"),
        (["score", "in.csv", "--output", "in.csv"], "text\ngood\n", 1, "is the input"),
        (["score", "in.csv", "--model", "nothing"], "text\ngood\n", 1, "no model 'nothing'"),
        (["score", "in.csv", "--device", "cuda"], "text\ngood\n", 1, "CUDA"),
        (["submit", "in.csv"], "text\ngood\n", 1, "SCORELINE_BROKER_URL"),
        (["worker"], "", 1, "SCORELINE_BROKER_URL"),
        (["jobs"], "", 1, "SCORELINE_DATABASE_URL"),
        (["score"], "", 2, "Missing argument"),
        (["submit"], "", 2, "FILE or --query"),
        (["status", "one"], "", 2, "integer"),
    ],
)
def test_exit_status_and_message(unconfigured, tmp_path, arguments, text, status, expected_message):
    (tmp_path / "in.csv").write_text(text)
    assert expected_message in unconfigured.run_cli(*arguments, status=status, CUDA_VISIBLE_DEVICES="").stderr


def test_jobs_status_export_cancel_and_retry(local, tmp_path):
    enqueue_and_score(local, [{"id": "=a", "text": POSITIVE_TEXT, "metadata": {"n": 1}}, ""], key="first\x1b[2J")
    assert "first\\x1b[2J" in local.run_cli("jobs").stdout
    status = json.loads(local.run_cli("status", 1, "--json").stdout)
    assert (status["state"], status["scored"], status["reasons"]) == ("done", 1, {"empty": 1})
    rows = parse_csv(local.run_cli("export", 1).stdout)
    assert [(row["review_id"], row["label"], row["reason"]) for row in rows] == [
        ("'=a", "positive", ""),
        ("1:2", "", "empty"),
    ]
    assert json.loads(local.run_cli("export", 1, "--format", "jsonl").stdout.splitlines()[0])["metadata"] == {"n": 1}
    local.run_cli("export", 1, "--output", "out.parquet")
    assert pyarrow.parquet.read_table(tmp_path / "out.parquet")["review_id"].to_pylist() == ["=a", "1:2"]
    assert "no job 9" in local.run_cli("status", 9, status=1).stderr

    enqueue_reviews(local, [NEGATIVE_TEXT])
    assert "only the results so far" in local.run_cli("export", 2).stderr
    assert "Job 2 is cancelled: 1 submitted, 0 scored, 1 cancelled" in local.run_cli("cancel", 2).stderr
    assert "Job 2 is done: 1 submitted, 1 scored" in local.run_cli("retry", 2).stderr


def test_predict_prints_labels_and_creates_no_files(unconfigured, tmp_path):
    lines = unconfigured.run_cli("predict", POSITIVE_TEXT, NEGATIVE_TEXT, " ").stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["positive", "negative", "rejected"]
    assert (
        json.loads(unconfigured.run_cli("predict", "--json", POSITIVE_TEXT).stdout)["probabilities"]["positive"] > 0.5
    )
    assert not list(tmp_path.iterdir())


def test_submit_wait_warns_of_missing_worker_and_finishes_after_one_starts(cluster):
    submit_process = cluster.start_cli("submit", EXAMPLE_CSV, "--wait", "--json").wait_for_log("No worker is running")
    assert "No worker is running" in cluster.run_cli("doctor", status=1).stdout
    cluster.run_cli("worker", "--check", status=1)
    assert (
        f"ready on cpu (processes: {count_usable_cores()})" in cluster.spawn_worker(None, CUDA_VISIBLE_DEVICES="").log
    )
    assert submit_process.wait(30) == 0
    assert '"scored": 20' in submit_process.log
    cluster.run_cli("worker", "--check")


def test_worker_rejects_an_unavailable_device(cluster):
    assert "CUDA" in cluster.run_cli("worker", "--device", "cuda", status=1, CUDA_VISIBLE_DEVICES="").stderr


def test_doctor_reports_each_problem_with_its_fix(cluster, redis_server, tmp_path):
    cluster.spawn_worker()
    cluster.run_cli("doctor")
    redis_server.client.config_set("maxmemory-policy", "allkeys-lru")
    dist_info = tmp_path / "onnxruntime_gpu-1.0.dist-info"
    dist_info.mkdir()
    (dist_info / "METADATA").write_text("Name: onnxruntime-gpu\nVersion: 1.0\n")
    findings = json.loads(cluster.run_cli("doctor", "--json", status=1, PYTHONPATH=str(tmp_path)).stdout)
    problems = {finding["subject"]: finding["detail"] for finding in findings if finding["verdict"] == "problem"}
    assert set(problems) == {"eviction", "device"}
    assert "maxmemory-policy noeviction" in problems["eviction"]
    redis_server.stop()
    assert "Cannot reach Redis" in cluster.run_cli("doctor", status=1).stdout


def test_doctor_reports_only_the_database_when_it_is_unreachable(cluster):
    cluster.client.submit([POSITIVE_TEXT])
    unreachable_url = f"postgresql://postgres@127.0.0.1:{reserve_port()}/postgres"
    findings = json.loads(cluster.run_cli("doctor", "--json", status=1, SCORELINE_DATABASE_URL=unreachable_url).stdout)
    assert [finding["subject"] for finding in findings if finding["verdict"] == "problem"] == ["database"]


def test_score_shows_a_progress_bar_on_a_terminal(unconfigured, tmp_path):
    (tmp_path / "in.txt").write_text(f"{POSITIVE_TEXT}\n" * 100_000)
    master_fd, slave_fd = pty.openpty()
    termios.tcsetwinsize(slave_fd, (24, 100))
    subprocess.run(
        [*SCORELINE_COMMAND, "score", "in.txt"], cwd=tmp_path, env=unconfigured.environment, stderr=slave_fd, check=True
    )
    terminal_output = os.read(master_fd, 65_536).decode()
    assert "Job 1: scoring" in terminal_output
    assert "100,000 scored" in terminal_output


@pytest.mark.parametrize(
    "build_input", [pandas.DataFrame, polars.DataFrame, pyarrow.Table.from_pylist, pyarrow.array, iter]
)
def test_client_accepts_dataframes_and_iterators(cluster, build_input):
    reviews = generate_random_reviews(50)
    job = cluster.client.submit(build_input(reviews))
    cluster.spawn_worker()
    assert_scored_once(cluster, job, reviews)


def test_client_with_no_broker_scores_before_it_returns(local):
    assert local.client.submit(POSITIVE_TEXT).status().scored == 1


def test_help_and_submit_do_not_import_heavy_modules(cluster):
    script = """
import sys, scoreline, scoreline.cli
scoreline.cli.main(["--help"], standalone_mode=False)
assert not {"numpy", "sqlalchemy"} & set(sys.modules)
scoreline.Client().submit(["good"])
assert not {"numba", "onnxruntime", "torch", "celery", "pyarrow"} & set(sys.modules)
scoreline.Scorer().score(["good"])
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], env=cluster.environment, check=True, stdout=subprocess.DEVNULL)


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_xlsx_export_prints_no_error_on_a_broken_pipe(local):
    job = enqueue_and_score(local, generate_random_reviews(500))
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    with os.fdopen(write_fd, "wb") as pipe:
        command = [*SCORELINE_COMMAND, "export", str(job.id), "--format", "xlsx"]
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, env=local.environment, timeout=60)
    assert (result.returncode, result.stderr) == (1, b"")
