"""Workers that are killed, suspended or stopped."""

import random
import signal
import time

import psutil
import pytest

from tests.db_helpers import POSITIVE_TEXT, assert_scored_once, generate_random_reviews
from tests.faults.injection import SHORT_TIMEOUTS
from tests.servers import wait_until
from tests.tiny_models import write_faulty_model

REVIEWS = generate_random_reviews(40_000)


def have_exited(processes):
    return all(not process.is_running() or process.status() == psutil.STATUS_ZOMBIE for process in processes)


def test_killed_and_suspended_workers_lose_no_reviews(cluster, block_commits):
    """Kill one worker and suspend another, process during a commit, with the default lease duration.

    The suspended worker keeps its locks, and resumes after its lease has expired.
    """
    killed, suspended = cluster.spawn_worker(), cluster.spawn_worker()
    with block_commits(cluster) as wait_for_blocked_commits:
        job = cluster.client.submit(REVIEWS)
        wait_until(lambda: wait_for_blocked_commits() == 2)
        suspended.signal_process_tree(signal.SIGSTOP)
        cluster.spawn_worker()  # before the kill, because a starting worker expires dead processes' leases
        killed.kill_process_tree()
        start = time.monotonic()
    assert_scored_once(cluster, job, REVIEWS)
    assert time.monotonic() - start < 45
    before = cluster.fetch_rows("SELECT * FROM scoreline_outcomes ORDER BY position"), job.status()
    suspended.signal_process_tree(signal.SIGCONT)
    suspended.wait_for_log("or its lease was lost")
    assert (cluster.fetch_rows("SELECT * FROM scoreline_outcomes ORDER BY position"), job.status()) == before


def test_killed_children_are_replaced_and_reject_nothing(cluster):
    worker, rng = cluster.spawn_worker(processes=2), random.Random(0)
    reviews = generate_random_reviews(120_000)
    job = cluster.client.submit(reviews)
    for _ in range(6):
        time.sleep(rng.random() / 2)
        for child in rng.sample(children := worker.get_descendants(), min(1, len(children))):
            child.kill()
    assert_scored_once(cluster, job, reviews, timeout=120)
    assert worker.poll() is None


def test_lease_of_a_killed_child_is_expired_immediately(cluster, block_commits):
    worker = cluster.spawn_worker()
    with block_commits(cluster) as wait_for_blocked_commits:
        job = cluster.client.submit(REVIEWS[:10])
        wait_for_blocked_commits()
        worker.get_descendants()[0].kill()
    leased_count_query = "SELECT count(*) FROM scoreline_batches WHERE attempts = 1 AND holder IS NOT NULL"
    wait_until(lambda: not cluster.fetch_value(leased_count_query), timeout=10)  # half of the default lease duration
    assert_scored_once(cluster, job, REVIEWS[:10])


def test_suspended_child_is_replaced(cluster):
    worker = cluster.spawn_worker(**SHORT_TIMEOUTS)
    worker.get_descendants()[0].suspend()
    worker.wait_for_log(
        "exited with code -9. Starting another.", timeout=8
    )  # less than the default MAX_SUSPENSION_SECONDS
    assert cluster.client.submit([POSITIVE_TEXT]).wait(60).scored == 1


def test_children_exit_when_the_supervisor_is_killed(cluster):
    worker = cluster.spawn_worker(processes=2)
    children = worker.get_descendants()
    worker.kill()
    assert len(children) == 2
    wait_until(lambda: have_exited(children), timeout=10)


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT])
def test_a_stopped_worker_finishes_its_batch(cluster, block_commits, stop_signal):
    worker = cluster.spawn_worker()
    with block_commits(cluster) as wait_for_blocked_commits:
        job = cluster.client.submit(REVIEWS)
        wait_for_blocked_commits()
        worker.signal_process_tree(stop_signal)
        time.sleep(0.5)
    assert worker.wait(10) == 0
    assert 0 < job.status().scored < len(REVIEWS)
    assert cluster.fetch_value("SELECT max(attempts) FROM scoreline_batches") == 0
    assert "Traceback" not in worker.log


def test_a_stopped_worker_releases_a_batch_that_it_cannot_finish(cluster, tmp_path):
    worker = cluster.spawn_worker(**SHORT_TIMEOUTS)
    job = cluster.client.submit(["kaboom", "great"], model=write_faulty_model(tmp_path / "model", "hang"))
    wait_until(lambda: cluster.fetch_value("SELECT attempts FROM scoreline_batches") == 2)
    children = wait_until(lambda: len(worker.get_descendants()) > 1 and worker.get_descendants())
    worker.terminate()
    assert worker.wait(10) == 0
    assert cluster.fetch_rows("SELECT attempts, holder FROM scoreline_batches") == [(1, None)]
    assert "No worker is running" in job.get_blocking_reason()
    wait_until(lambda: have_exited(children), timeout=15)


def test_ten_concurrent_workers_create_the_schema_once(cluster):
    workers = [cluster.start_cli("worker", "--processes", 1) for _ in range(10)]
    for worker in workers:
        worker.wait_for_log("is ready", timeout=120)
    assert cluster.fetch_value("SELECT count(*) FROM scoreline_ledger") == 1
    assert_scored_once(cluster, cluster.client.submit(REVIEWS), REVIEWS)
    assert not any("WARNING" in worker.log or "ERROR" in worker.log for worker in workers)


def test_small_job_finishes_before_a_backlog_and_redis_memory_stays_bounded(cluster, redis_server):
    backlog = cluster.client.submit(POSITIVE_TEXT for _ in range(2_000_000))
    assert sum(map(redis_server.client.memory_usage, redis_server.client.keys())) < 10_000
    cluster.spawn_worker()
    assert cluster.client.submit([POSITIVE_TEXT]).wait(30).scored == 1
    assert backlog.status().pending > 1_000_000
    assert all(key.startswith(b"scoreline") for key in redis_server.client.scan_iter())
