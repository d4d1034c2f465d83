"""Throughput by process count, correctness with many workers, and PostgreSQL's resource usage.

    python -m benchmarks.scaling --data DIRECTORY --heavy MODEL [--only speed|many|cost]

speed   one worker with 1 and with 2 processes, each pinned to as many cores, draining a backlog that is already in SQL
many    16 workers, each with its own working, home, temporary and cache directories, and a model that is only in SQL
cost    PostgreSQL's CPU time, WAL and storage per review, per batch and per idle worker

Linux only.
"""

import json
import os
import shutil
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import psycopg

import scoreline
from benchmarks.harness import (
    add_metadata,
    build_argument_parser,
    convert_to_reviews,
    get_cpu_seconds,
    load_imdb_pairs,
    print_metrics,
    start_postgres_cluster,
)
from benchmarks.pipeline import start_warm_worker
from scoreline.db import aggregates, jobs
from scoreline.scoring.model_directory import DEFAULT_MODEL_DIRECTORY, MANIFEST_FILE_NAME
from tests.cluster import Cluster
from tests.servers import wait_until

# The guaranteed maximum difference between two probabilities for the same review and model.
TOLERANCE = 1e-5
SMALL_JOB_COUNT, IDLE_SECONDS = 500, 10
# Slow enough that a batch contains about 150 full-length reviews, so that the workers contend for many batches.
SLOW_BYTES_PER_SECOND = 250_000
BLOCKED_COUNT_QUERY = "SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = 'scoreline_outcomes'::regclass"
CONNECTION_COUNT_QUERY = "SELECT count(*) - 1 FROM pg_stat_activity WHERE backend_type = 'client backend'"


def measure_drain_rate(reviews, warm_up_reviews, processes, model=None):
    """Pin the worker to `processes` cores, since a single process would otherwise start one thread per core."""
    cores = sorted(os.sched_getaffinity(0))
    with start_postgres_cluster() as cluster:
        os.sched_setaffinity(0, cores[:processes])
        cluster.spawn_worker(processes)
        os.sched_setaffinity(0, cores)
        cluster.client.submit(warm_up_reviews, model=model).wait()
        with psycopg.connect(cluster.database_url) as lock_connection:  # each process waits to commit its first batch
            lock_connection.execute("LOCK TABLE scoreline_outcomes IN SHARE MODE")
            job = cluster.client.submit(reviews, model=model)
            wait_until(lambda: cluster.fetch_value(BLOCKED_COUNT_QUERY) >= processes, timeout=120)
            remaining_count = len(reviews) - cluster.fetch_value(
                "SELECT sum(size) FROM scoreline_batches WHERE lease IS NOT NULL"
            )
        start = time.perf_counter()
        wait_until(lambda: job.status().ended, timeout=600, interval=0.01)
        return int(remaining_count) / (time.perf_counter() - start)


def measure_process_scaling(options):
    pairs = load_imdb_pairs(options.data, options.reviews)
    cases = {"default": (None, convert_to_reviews(pairs), 20_000)}
    if options.heavy:
        cases[options.heavy.name] = options.heavy, convert_to_reviews(pairs[: options.heavy_reviews]), 24
    for name, (model, reviews, warm_up_count) in cases.items():
        one_process_rate, two_process_rate = (
            measure_drain_rate(reviews, reviews[:warm_up_count], processes, model) for processes in (1, 2)
        )
        print_metrics(
            part="speed",
            model=name,
            one_process=round(one_process_rate, 1),
            two_processes=round(two_process_rate, 1),
            times=two_process_rate / one_process_rate,
        )


def register_model_copy(cluster):
    """Register the default model under another id. Its directory is deleted before any worker starts."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        model_directory = Path(shutil.copytree(DEFAULT_MODEL_DIRECTORY, Path(temporary_directory) / "copy"))
        manifest = json.loads((model_directory / MANIFEST_FILE_NAME).read_text()) | {
            "name": "copy",
            "bytes_per_second": SLOW_BYTES_PER_SECOND,
        }
        (model_directory / MANIFEST_FILE_NAME).write_text(json.dumps(manifest))
        cluster.run_cli("models", "add", model_directory)
    return "copy"


def start_isolated_worker(cluster, stack):
    """Start a worker that shares only the database and broker URLs with the others."""
    home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    isolated_cluster = stack.enter_context(Cluster(cluster.database_url, cluster.broker_url, home))
    environment = dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME"), str(home))
    return home, isolated_cluster.start_cli("worker", "--processes", 1, SCORELINE_LOG_FORMAT="json", **environment)


def count_discrepancies(cluster, job, reviews):
    """Count lost, duplicated and different results, compared with in-process scoring."""
    query = "SELECT review_id, label, p_positive FROM scoreline_results WHERE job_id = :job"
    rows, expected = cluster.fetch_rows(query, job=job.id), scoreline.Scorer().score(reviews)
    index_by_id = {review["id"]: index for index, review in enumerate(reviews)}
    counts = Counter(review_id for review_id, *_ in rows)
    different = sum(
        label != expected.labels[index]
        or (label is not None and abs(probability - expected.probabilities[index, 1]) > TOLERANCE)
        for review_id, label, probability in rows
        for index in [index_by_id[review_id]]
    )
    return {
        "lost": len(index_by_id.keys() - counts),
        "doubled": counts.total() - len(counts),
        "different": int(different),
    }


def check_many_workers(options):
    reviews = convert_to_reviews(load_imdb_pairs(options.data, options.reviews // 2))
    with start_postgres_cluster() as cluster, ExitStack() as stack:
        model = register_model_copy(cluster)
        homes, workers = zip(*(start_isolated_worker(cluster, stack) for _ in range(options.workers)), strict=True)
        for worker in workers:
            worker.wait_for_log("is ready", timeout=300)
        job = cluster.client.submit(reviews, model=model)
        connections = []
        job.wait(timeout=600, on_status=lambda _: connections.append(cluster.fetch_value(CONNECTION_COUNT_QUERY)))
        discrepancies = count_discrepancies(cluster, job, reviews)
        batch_counts = [worker.log.count("Committed batch") for worker in workers]
        print_metrics(
            part="many",
            workers=len(workers),
            fetched_the_model=sum(any(home.glob("cache/models/*/model.onnx")) for home in homes),
            batches_of_each=batch_counts,
            reviews=len(reviews),
            **discrepancies,
            most_connections=max(connections, default=0),
        )
        idle_cost = (
            measure_database_cost(cluster, lambda: time.sleep(IDLE_SECONDS), checkpoint=False)
            / IDLE_SECONDS
            / len(workers)
        )
        print_metrics(part="idle worker", cpu_ms_a_second=idle_cost[0] * 1000, wal_bytes_a_second=round(idle_cost[1]))
    assert not any(discrepancies.values()), discrepancies


def measure_database_cost(cluster, action, checkpoint=True):
    """Return the PostgreSQL CPU seconds, WAL bytes and result bytes that `action` uses, between two checkpoints."""
    size_expression = " + ".join(
        f"pg_total_relation_size('scoreline_{name}')" for name in ("outcomes", "tallies", "extremes")
    )

    def read_counters():
        if checkpoint:
            cluster.fetch_rows("CHECKPOINT")
        [sizes] = cluster.fetch_rows(f"SELECT pg_current_wal_lsn() - '0/0', {size_expression}")
        return np.array([get_cpu_seconds(cluster.postgres.process.pid), *sizes], float)

    before = read_counters()
    action()
    return read_counters() - before


def score_as_one_job(cluster, reviews):
    cluster.client.submit(reviews, keep_text="metadata" in reviews[0]).wait()


def score_as_separate_jobs(cluster, reviews):
    for job in [cluster.client.submit([review]) for review in reviews][-10:]:
        job.wait()


def measure_job_row_lock_seconds(cluster):
    """Return how long a batch commit holds its job's row lock, which serializes the commits of that job."""
    database, job_id, durations = cluster.database, cluster.client.jobs(1)[0].id, []
    empty_summary = aggregates.BatchAggregates(
        {("positive", bin_index): 0 for bin_index in range(aggregates.BIN_COUNT)}, {}, []
    )
    for _ in range(SMALL_JOB_COUNT):
        with database.begin_transaction(job_id) as connection:
            start = time.perf_counter()
            jobs.update_job_counts(connection, job_id)
            aggregates.add_to_histogram(connection, job_id, empty_summary)
        durations.append(time.perf_counter() - start)
    return float(np.median(durations))


def measure_costs(options):
    def build_reviews(max_chars, seed):
        return convert_to_reviews(load_imdb_pairs(options.data, options.reviews, max_chars, seed))

    cases = {
        "whole": build_reviews(None, 1),
        "short": build_reviews(150, 2),
        "short, with metadata": list(add_metadata(build_reviews(150, 3))),
    }
    with start_postgres_cluster() as cluster:
        worker = start_warm_worker(cluster, load_imdb_pairs(options.data, options.reviews))
        for name, reviews in cases.items():
            before = get_cpu_seconds(worker.pid)
            cpu, wal_bytes, stored_bytes = measure_database_cost(
                cluster, partial(score_as_one_job, cluster, reviews)
            ) / len(reviews)
            worker_cpu = (get_cpu_seconds(worker.pid) - before) / len(reviews)
            sizes = {"wal_bytes": round(wal_bytes), "stored_bytes": round(stored_bytes)}
            print_metrics(part="review", reviews=name, cpu_us=cpu * 1e6, worker_cpu_us=worker_cpu * 1e6, **sizes)
        cpu, wal_bytes, _ = (
            measure_database_cost(cluster, partial(score_as_separate_jobs, cluster, cases["whole"][:SMALL_JOB_COUNT]))
            / SMALL_JOB_COUNT
        )
        print_metrics(
            part="batch",
            cpu_ms=cpu * 1000,
            wal_bytes=round(wal_bytes),
            job_row_held_ms=measure_job_row_lock_seconds(cluster) * 1000,
        )


def main():
    parser = build_argument_parser(__doc__, reviews=200_000, heavy_reviews=200, workers=16)
    parser.add_argument("--heavy", type=lambda text: Path(text).resolve(), help="the directory of a slow model")
    parser.add_argument("--only", choices=["speed", "many", "cost"])
    options = parser.parse_args()
    for part, run_part in {"speed": measure_process_scaling, "many": check_many_workers, "cost": measure_costs}.items():
        if options.only in (None, part):
            run_part(options)


if __name__ == "__main__":
    main()
