"""Lookups and scoring with 10,000,000 scores stored, against an empty database.

    python -m benchmarks.scale --data DIRECTORY

Workers populate the database, with ten jobs of one source that have random ids. There is no manual VACUUM or
ANALYZE. Each lookup is of a random review, job or page, and is timed from Python. Scoring alternates between the
empty and the full database.
"""

import random
import statistics
import time

import psycopg

from benchmarks.harness import (
    build_argument_parser,
    convert_to_reviews,
    load_imdb_pairs,
    print_metrics,
    start_postgres_cluster,
)
from benchmarks.pipeline import measure_client_rate, measure_scoreline_rate, start_warm_worker
from scoreline.db.results import fetch_page
from tests.servers import wait_until

JOB_COUNT, LOOKUP_COUNT, PAGE_SIZE = 10, 200, 100


def measure_latency(action, cases):
    durations = []
    for case in cases:
        start = time.perf_counter()
        assert action(*case)
        durations.append((time.perf_counter() - start) * 1000)
    return {
        "median": round(statistics.median(durations), 2),
        "p99": round(statistics.quantiles(durations, n=100)[98], 2),
    }


def populate_database(cluster, data, review_count):
    """Score `review_count` reviews. Return a random sample of them as (job id, position, review id)."""
    rng, sample = random.Random(0), []
    for seed in range(1, JOB_COUNT + 1):
        pairs = load_imdb_pairs(data, review_count // JOB_COUNT, max_chars=150, seed=seed)
        job = cluster.client.submit(convert_to_reviews(pairs), source="shop")
        job.wait()
        sample += [
            (job.id, index, pairs[index][0]) for index in rng.sample(range(len(pairs)), LOOKUP_COUNT // JOB_COUNT)
        ]
    rng.shuffle(sample)
    return sample


def measure_lookups(cluster, sample):
    with psycopg.connect(cluster.database_url, autocommit=True) as connection:
        latest_query = "SELECT * FROM scoreline_latest WHERE source = 'shop' AND review_id = %s"
        status_query = "SELECT * FROM scoreline_jobs WHERE id = %s"
        return {
            "latest_ms": measure_latency(
                lambda _, __, review_id: connection.execute(latest_query, [review_id]).fetchall(), sample
            ),
            "status_ms": measure_latency(
                lambda job_id, _, __: connection.execute(status_query, [job_id]).fetchall(), sample
            ),
            "page_ms": measure_latency(
                lambda job_id, position, _: fetch_page(cluster.database, job_id, position, PAGE_SIZE), sample
            ),
        }


def measure_empty_database_rate(full_cluster, pairs):
    """Measure throughput on new servers, after autovacuum in `full_cluster` has finished."""
    autovacuum_query = "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'autovacuum worker'"
    wait_until(lambda: not full_cluster.fetch_value(autovacuum_query), timeout=600, interval=0.5)
    return measure_scoreline_rate(pairs)


def main():
    options = build_argument_parser(__doc__, stored=10_000_000, reviews=200_000, rounds=3).parse_args()
    rounds = [load_imdb_pairs(options.data, options.reviews, seed=100 + index) for index in range(options.rounds)]
    with start_postgres_cluster() as cluster:
        start_warm_worker(cluster, rounds[0])
        latencies = measure_lookups(cluster, populate_database(cluster, options.data, options.stored))
        bytes_per_score = cluster.fetch_value("SELECT pg_total_relation_size('scoreline_outcomes')") // options.stored
        rates = [(measure_empty_database_rate(cluster, pairs), measure_client_rate(cluster, pairs)) for pairs in rounds]
    empty_rate, full_rate = map(statistics.median, zip(*rates, strict=True))
    print_metrics(
        **latencies,
        bytes_a_score=bytes_per_score,
        empty=round(empty_rate),
        full=round(full_rate),
        times_empty=full_rate / empty_rate,
    )


if __name__ == "__main__":
    main()
