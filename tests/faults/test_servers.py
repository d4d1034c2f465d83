"""Servers that restart, lose data, hold malformed messages, or belong to another deployment."""

import json
import signal
import time

import celery
import psutil
import pytest

from tests.db_helpers import POSITIVE_TEXT, assert_scored_once, generate_random_reviews
from tests.servers import reserve_port, wait_until

REVIEWS = generate_random_reviews(30_000)


def test_workers_survive_redis_restarts_and_flushes(cluster, redis_server, block_commits):
    worker = cluster.spawn_worker()
    for inject_fault in [redis_server.stop, redis_server.client.flushall] * 2:
        with block_commits(cluster) as wait_for_blocked_commits:
            job = cluster.client.submit(REVIEWS)
            wait_for_blocked_commits()
            inject_fault()
        if redis_server.process is None:
            redis_server.start()
        assert_scored_once(cluster, job, REVIEWS)
    assert "Starting another" not in worker.log


def test_submit_succeeds_with_one_warning_while_redis_is_down(cluster, redis_server, tmp_path):
    cluster.spawn_worker()
    redis_server.stop()
    (tmp_path / "reviews.jsonl").write_text("".join(json.dumps(review) + "\n" for review in REVIEWS))
    completed = cluster.run_cli("submit", "reviews.jsonl")
    assert f"Cannot reach Redis at 127.0.0.1:{redis_server.port}" in completed.stderr
    assert completed.stderr.count("Reviews are still accepted") == 1
    redis_server.start()
    assert_scored_once(cluster, cluster.client.job(completed.stdout.strip()), REVIEWS)


def test_duplicate_and_malformed_wake_up_messages_are_ignored(cluster, redis_server):
    job = cluster.client.submit(REVIEWS)
    message = redis_server.client.lindex("scoreline:work", 0)
    unknown_task = message.replace(b"scoreline.work", b"other")
    malformed_messages = [
        b"",
        b"\xff\xfe",
        b"{}",
        b"[1]",
        b'{"body": "!!", "properties": {"body_encoding": "base64"}}',
        unknown_task,
    ]
    redis_server.client.rpush("scoreline:work", *[message] * 200, *malformed_messages)
    worker = cluster.spawn_worker(processes=2)
    assert_scored_once(cluster, job, REVIEWS)
    wait_until(lambda: redis_server.client.llen("scoreline:work") == 0)
    assert cluster.client.submit([POSITIVE_TEXT]).wait(30).scored == 1
    assert worker.log.count("\n") == 1


def test_workers_consume_from_a_redis_at_maxmemory(cluster, redis_server):
    redis_server.client.xadd("scoreline:inbox", {"text": POSITIVE_TEXT})
    with celery.Celery(broker=redis_server.url, set_as_current=False) as app:
        app.send_task("scoreline.score", [[POSITIVE_TEXT]], queue="scoreline")
    redis_server.client.config_set("maxmemory", 1)
    assert "nearly full" in cluster.run_cli("doctor", status=1).stdout
    cluster.spawn_worker()
    wait_until(lambda: cluster.fetch_value("SELECT count(*) FROM scoreline_scores") == 2)
    assert cluster.client.submit([POSITIVE_TEXT]).wait(30).scored == 1


def test_a_database_outage_rejects_nothing_and_uses_no_attempt(dedicated_cluster, block_commits):
    cluster = dedicated_cluster
    worker = cluster.spawn_worker()
    with block_commits(cluster) as wait_for_blocked_commits:
        job = cluster.client.submit(REVIEWS)
        wait_for_blocked_commits()
        status_process = cluster.start_cli("status", job.id, "--wait")
        wait_until(lambda: psutil.Process(status_process.pid).net_connections("tcp"))
        time.sleep(1)  # let it complete its first query
        cluster.postgres.stop()
    worker.wait_for_log("Cannot reach PostgreSQL")
    time.sleep(2)
    cluster.postgres.start()
    assert_scored_once(cluster, job, REVIEWS)
    assert status_process.wait(30) == 0
    assert not any(text in worker.log for text in ("failed before", "Starting another", "Traceback", "loved"))


def test_worker_stops_within_ten_seconds_while_the_database_is_down(dedicated_cluster, block_commits):
    worker = dedicated_cluster.spawn_worker()
    with block_commits(dedicated_cluster) as wait_for_blocked_commits:
        dedicated_cluster.client.submit(REVIEWS)
        wait_for_blocked_commits()
        dedicated_cluster.postgres.stop()
    worker.send_signal(signal.SIGTERM)
    assert worker.wait(10) == 0


def test_worker_with_a_missing_or_mismatched_database_consumes_nothing(cluster, redis_server, postgres):
    cluster.client.submit([POSITIVE_TEXT])
    redis_server.client.xadd("scoreline:inbox", {"text": POSITIVE_TEXT})
    before = {key: redis_server.client.dump(key) for key in redis_server.client.scan_iter()}
    assert "SCORELINE_DATABASE_URL" in cluster.run_cli("worker", status=1, SCORELINE_DATABASE_URL="").stderr
    other_database = {"SCORELINE_DATABASE_URL": postgres.create_database()}
    assert "serves another database" in cluster.run_cli("worker", status=1, **other_database).stderr
    assert (
        "serves another database"
        in cluster.run_cli("submit", "-", "--format", "txt", input=POSITIVE_TEXT, status=1, **other_database).stderr
    )
    assert {key: redis_server.client.dump(key) for key in redis_server.client.scan_iter()} == before
    assert not list(cluster.working_directory.glob("*.db"))


def test_worker_exits_when_the_schema_is_newer(cluster):
    worker = cluster.spawn_worker()
    cluster.fetch_rows("UPDATE scoreline_schema_version SET version_num = '9999'")
    assert worker.wait(15) == 1
    assert "newer schema" in worker.log
    assert "newer schema" in cluster.run_cli("worker", status=1).stderr


@pytest.mark.parametrize(
    ("variable", "url", "expected_message"),
    [
        (
            "DATABASE",
            "postgres://me:hunter2@127.0.0.1:{}/db",
            "Cannot reach PostgreSQL at postgresql://me@127.0.0.1:{}/db",
        ),
        ("DATABASE", "postgresql://me@127.0.0.1:{}/db?password=hunter2", "Cannot reach PostgreSQL"),
        ("DATABASE", "postgresql://me:a@hunter2@127.0.0.1:{}/db", "percent-encoded"),
        ("DATABASE", "mysql://me:hunter2@127.0.0.1:{}/db", "PostgreSQL or SQLite"),
        ("DATABASE", "sqlite:///missing/reviews.db", "missing/reviews.db"),
        ("BROKER", "redis://:hunter2@127.0.0.1:{}/0", "Cannot reach Redis at 127.0.0.1:{}/0"),
        ("BROKER", "redis://:hunter2/x@127.0.0.1:{}/0", "percent-encoded"),
        ("BROKER", "amqp://me:hunter2@127.0.0.1:{}/", "redis://"),
    ],
)
def test_unreachable_server_error_is_one_line_without_the_password(cluster, variable, url, expected_message):
    port = reserve_port()
    stderr = cluster.run_cli("worker", status=1, **{f"SCORELINE_{variable}_URL": url.format(port)}).stderr
    assert expected_message.format(port) in stderr
    assert (stderr.count("\n"), "hunter2" in stderr) == (1, False)
