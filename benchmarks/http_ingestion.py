"""Throughput of `POST /v1/jobs`, compared with the `batched` peer, and latency of `POST /v1/score`.

    python -m benchmarks.http_ingestion --data DIRECTORY

One client sends sequential requests of 1,000 reviews on one connection, and its JSON encoding time is included.
Timing stops at the last committed row. Client, server, Redis, PostgreSQL and a scoring process for each core share the
machine. Each system gets new servers and a warm-up. The systems alternate, and each figure is a median.
"""

import statistics
import time

from benchmarks import fasttext_peer
from benchmarks.harness import (
    build_argument_parser,
    convert_to_reviews,
    load_imdb_pairs,
    print_metrics,
    start_postgres_cluster,
)
from benchmarks.pipeline import WARM_UP_REVIEW_COUNT, WARM_UP_ROUNDS, measure_peer_rate
from benchmarks.producers import connect_to_api, post_reviews, send_via_http

CALL_COUNTS_BY_SIZE = {1: 300, 1_000: 20}


def measure_job_seconds(cluster, connection, pairs):
    reviews = convert_to_reviews(pairs)
    start = time.perf_counter()
    job_ids = send_via_http(connection, reviews)
    cluster.client.job(job_ids[-1]).wait()
    while not all(job.ended for job in cluster.client.jobs(len(job_ids))):
        time.sleep(0.005)
    seconds = time.perf_counter() - start
    assert cluster.fetch_value("SELECT count(*) FROM scoreline_results WHERE job_id >= :job", job=job_ids[0]) == len(
        pairs
    )
    return seconds


def measure_score_milliseconds(connection, pairs, call_count):
    reviews, seconds = convert_to_reviews(pairs), []
    for _ in range(call_count):
        start = time.perf_counter()
        assert len(post_reviews(connection, "/v1/score", reviews)["results"]) == len(reviews)
        seconds.append(time.perf_counter() - start)
    return 1_000 * statistics.median(seconds)


def measure_scoreline(pairs):
    with start_postgres_cluster() as cluster, connect_to_api(cluster) as connection:
        cluster.spawn_worker(processes=None)
        for _ in range(WARM_UP_ROUNDS):
            measure_job_seconds(cluster, connection, pairs[:WARM_UP_REVIEW_COUNT])
        rate = len(pairs) / measure_job_seconds(cluster, connection, pairs)
        return rate, *(
            measure_score_milliseconds(connection, pairs[:size], call_count)
            for size, call_count in CALL_COUNTS_BY_SIZE.items()
        )


def main():
    options = build_argument_parser(__doc__, reviews=200_000, max_chars=None, rounds=3).parse_args()
    fasttext_peer.train_model(options.data)
    pairs = load_imdb_pairs(options.data, options.reviews, options.max_chars)
    rounds = [(measure_peer_rate("batched", pairs), *measure_scoreline(pairs)) for _ in range(options.rounds)]
    batched_rate, scoreline_rate, score_1_ms, score_1000_ms = map(statistics.median, zip(*rounds, strict=True))
    print_metrics(
        scoreline=round(scoreline_rate),
        batched=round(batched_rate),
        times_batched=scoreline_rate / batched_rate,
        score_1_ms=score_1_ms,
        score_1000_ms=score_1000_ms,
        rounds=[[round(scoreline_rate), round(batched_rate)] for batched_rate, scoreline_rate, *_ in rounds],
    )


if __name__ == "__main__":
    main()
