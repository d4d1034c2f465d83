"""Submitters that are killed, are interrupted, or run concurrently."""

import json
import signal
import subprocess

import pytest
import sqlalchemy as sa

from scoreline.errors import JobError
from tests.db_helpers import assert_scored_once, generate_random_reviews
from tests.faults.injection import SHORT_TIMEOUTS
from tests.servers import wait_until

REVIEWS = generate_random_reviews(300_000)
JSON_LINES = "".join(json.dumps(review) + "\n" for review in REVIEWS)


def wait_for_first_batch(cluster):
    return wait_until(
        lambda: cluster.fetch_value("SELECT sum(submitted) FROM scoreline_jobs"),
        ignored_exceptions=sa.exc.DBAPIError,
        interval=0.005,
    )


def test_killed_submitter_leaves_an_incomplete_job_that_resumes_by_key(cluster):
    cluster.spawn_worker()
    command = "submit", "-", "--format", "jsonl", "--key", "nightly"
    submitter = cluster.start_cli(*command, stdin=subprocess.PIPE, **SHORT_TIMEOUTS)
    submitter.stdin.write(JSON_LINES[: len(JSON_LINES) // 2].encode())
    submitter.stdin.flush()
    wait_for_first_batch(cluster)
    submitter.kill()
    job = cluster.client.job(1)
    assert job.status().state == "receiving"
    with pytest.raises(JobError, match="incomplete"):
        job.wait(15)  # less than the default lease duration
    assert "Incomplete: 1" in cluster.run_cli("doctor").stdout
    assert cluster.run_cli(*command, input=JSON_LINES).stdout == "1\n"
    assert_scored_once(cluster, job, REVIEWS)


@pytest.mark.parametrize("key_arguments", [[], ["--key", "k"]])
@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_score_resumes_after_sigint(local, tmp_path, key_arguments):
    (tmp_path / "reviews.jsonl").write_text(JSON_LINES)
    process = local.start_cli("score", "reviews.jsonl", *key_arguments)
    wait_for_first_batch(local)
    process.signal_process_tree(signal.SIGINT)
    assert process.wait(10) == 1
    assert "Traceback" not in process.log
    assert local.fetch_rows("SELECT state FROM scoreline_jobs") == [("incomplete",)]
    local.run_cli("score", "reviews.jsonl", *key_arguments)
    assert local.fetch_rows("SELECT key FROM scoreline_jobs") == [(key_arguments[1] if key_arguments else None,)]
    assert_scored_once(local, local.client.job(1), REVIEWS)


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_score_resumes_immediately_after_sigkill(local, tmp_path):
    (tmp_path / "reviews.jsonl").write_text(JSON_LINES)
    process = local.start_cli("score", "reviews.jsonl")
    wait_for_first_batch(local)
    process.kill()
    process.wait()
    assert "Resuming job 1" in local.run_cli("score", "reviews.jsonl").stderr
    assert_scored_once(local, local.client.job(1), REVIEWS)


def test_score_rerun_after_an_output_error_does_not_rescore(local, tmp_path):
    (tmp_path / "reviews.txt").write_text("good " * 10_000)
    assert "32,767" in local.run_cli("score", "reviews.txt", "--output", "out.xlsx", status=1).stderr
    local.run_cli("score", "reviews.txt", "--output", "out.csv")
    assert local.fetch_rows("SELECT key, scored FROM scoreline_jobs") == [(None, 1)]


def test_concurrent_submitters_with_the_same_key_create_one_job(cluster, tmp_path):
    (tmp_path / "reviews.jsonl").write_text(JSON_LINES)
    submitters = [cluster.start_cli("submit", "reviews.jsonl", "--key", "k") for _ in range(2)]
    assert [process.wait(60) for process in submitters] == [0, 0]
    cluster.spawn_worker(processes=2)
    assert len(cluster.client.jobs()) == 1
    assert_scored_once(cluster, cluster.client.job(cluster.client.jobs()[0].id), REVIEWS)


def test_concurrent_score_commands_create_separate_jobs(local, tmp_path):
    (tmp_path / "reviews.txt").write_text("I loved it\nTerrible\n")
    processes = [local.start_cli("score", "reviews.txt") for _ in range(5)]
    assert [process.wait(90) for process in processes] == [0] * 5, [process.log for process in processes]
    assert local.fetch_rows("SELECT state, scored FROM scoreline_jobs") == [("done", 2)] * 5
