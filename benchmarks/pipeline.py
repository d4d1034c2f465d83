"""Throughput from `Client.submit` to the last committed row, compared with the `batched` and `tuned` peers.

    python -m benchmarks.pipeline --data DIRECTORY [--max-chars 150]

Producer, Redis, PostgreSQL and a scoring process for each core share the machine. Each system gets new servers and a
warm-up, and timing starts with the reviews in memory. The systems alternate, and each figure is a median.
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
from benchmarks.peers import Peer
from scoreline.scoring.cpu_quota import count_usable_cores

WARM_UP_ROUNDS, WARM_UP_REVIEW_COUNT = 3, 20_000


def measure_peer_rate(kind, pairs):
    with start_postgres_cluster() as cluster:
        peer = Peer(kind, cluster)
        for core in range(count_usable_cores()):
            peer.start_worker(f"peer{core}")
        for _ in range(WARM_UP_ROUNDS):
            peer.measure_seconds(pairs[: 1_000 if kind == "single" else WARM_UP_REVIEW_COUNT])
        seconds = peer.measure_seconds(pairs)
        assert cluster.fetch_value("SELECT count(*) FROM peer_scores") == len(pairs)
    return len(pairs) / seconds


def start_warm_worker(cluster, pairs):
    worker = cluster.spawn_worker(processes=None)
    for _ in range(WARM_UP_ROUNDS):
        cluster.client.submit(convert_to_reviews(pairs[:WARM_UP_REVIEW_COUNT]), source="warm-up").wait()
    return worker


def measure_client_rate(cluster, pairs):
    reviews = convert_to_reviews(pairs)
    start = time.perf_counter()
    job = cluster.client.submit(reviews)
    job.wait()
    seconds = time.perf_counter() - start
    assert cluster.fetch_value("SELECT count(*) FROM scoreline_results WHERE job_id = :job", job=job.id) == len(pairs)
    return len(pairs) / seconds


def measure_scoreline_rate(pairs):
    with start_postgres_cluster() as cluster:
        start_warm_worker(cluster, pairs)
        return measure_client_rate(cluster, pairs)


def main():
    options = build_argument_parser(__doc__, reviews=200_000, max_chars=None, rounds=3).parse_args()
    fasttext_peer.train_model(options.data)
    pairs = load_imdb_pairs(options.data, options.reviews, options.max_chars)
    rounds = [
        (measure_scoreline_rate(pairs), measure_peer_rate("batched", pairs), measure_peer_rate("tuned", pairs))
        for _ in range(options.rounds)
    ]
    scoreline_rate, batched_rate, tuned_rate = map(statistics.median, zip(*rounds, strict=True))
    print_metrics(
        scoreline=round(scoreline_rate),
        batched=round(batched_rate),
        tuned=round(tuned_rate),
        times_batched=scoreline_rate / batched_rate,
        times_tuned=scoreline_rate / tuned_rate,
        rounds=[list(map(round, rates)) for rates in rounds],
    )


if __name__ == "__main__":
    main()
