"""Each input compared with its baseline, from the first call to the last committed row.

    python -m benchmarks.ingestion --data DIRECTORY [--only stream|latency|celery|csv]

stream    one XADD per review, not pipelined, against the `single` peer
latency   from XADD to a row that another connection can see, at 1,000 reviews per second
celery    send_task with 1,000 reviews per call, in MessagePack and in JSON, against the `batched` peer
csv       `scoreline submit FILE --wait`, start-up included, against `Client.submit`
"""

import statistics
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import psycopg

from benchmarks import fasttext_peer
from benchmarks.harness import (
    build_argument_parser,
    convert_to_reviews,
    load_imdb_pairs,
    print_metrics,
    start_postgres_cluster,
)
from benchmarks.pipeline import measure_peer_rate, measure_scoreline_rate, start_warm_worker
from benchmarks.producers import build_stream_entry, send_via_celery, write_csv
from tests.servers import wait_until

SOURCE = "measured"
COMPLETED_COUNT_QUERY = f"SELECT coalesce(sum(scored + rejected), 0) FROM scoreline_jobs WHERE source = '{SOURCE}'"
STREAM_REVIEW_COUNT, LATENCY_REVIEWS_PER_SECOND, LATENCY_TEST_SECONDS = 50_000, 1_000, 15


def measure_input_rate(send, pairs):
    reviews = convert_to_reviews(pairs)
    with start_postgres_cluster() as cluster, psycopg.connect(cluster.database_url, autocommit=True) as connection:
        start_warm_worker(cluster, pairs)
        start = time.perf_counter()
        send(cluster, reviews)
        wait_until(
            lambda: connection.execute(COMPLETED_COUNT_QUERY).fetchone()[0] == len(reviews), timeout=600, interval=0.01
        )
        return len(reviews) / (time.perf_counter() - start)


def send_via_stream(cluster, reviews):
    for review in reviews:
        cluster.redis.client.xadd("scoreline:inbox", build_stream_entry(review, source=SOURCE))


def send_via_file(path, cluster, _):
    cluster.run_cli("submit", path, "--source", SOURCE, "--wait")


def measure_latency(pairs):
    """Poll the committed row count every 2 ms, and record when each new row becomes visible."""
    sent_at, visible_at, reviews = (
        {},
        {},
        convert_to_reviews(pairs[: LATENCY_REVIEWS_PER_SECOND * LATENCY_TEST_SECONDS]),
    )

    def produce_reviews():
        start = time.perf_counter()
        for index, review in enumerate(reviews):
            time.sleep(max(0, start + index / LATENCY_REVIEWS_PER_SECOND - time.perf_counter()))
            sent_at[index + 1] = time.perf_counter()
            send_via_stream(cluster, [review])

    positions_query = "SELECT position FROM scoreline_results WHERE job_id = %s AND position BETWEEN %s AND %s + 2000"
    with start_postgres_cluster() as cluster, psycopg.connect(cluster.database_url, autocommit=True) as connection:
        start_warm_worker(cluster, pairs)
        job_id, first_unseen = cluster.client.jobs()[0].id + 1, 1
        threading.Thread(target=produce_reviews, daemon=True).start()
        while len(visible_at) < len(reviews):
            wait_until(
                lambda: connection.execute(COMPLETED_COUNT_QUERY).fetchone()[0] > len(visible_at), interval=0.002
            )
            for (position,) in connection.execute(positions_query, [job_id, first_unseen, first_unseen]).fetchall():
                visible_at.setdefault(position, time.perf_counter())
            while first_unseen in visible_at:
                first_unseen += 1
    percentiles = statistics.quantiles(
        [(visible_at[position] - sent_at[position]) * 1000 for position in sent_at], n=100
    )
    print_metrics(input="latency", median_ms=percentiles[49], p99_ms=percentiles[98])


def compare_rates(input_name, rounds, measure_baseline, **variants):
    rates = [[measure() for measure in (measure_baseline, *variants.values())] for _ in range(rounds)]
    baseline_rate, *medians = map(statistics.median, zip(*rates, strict=True))
    for name, rate in zip(variants, medians, strict=True):
        print_metrics(
            input=input_name, way=name, per_second=round(rate), against=round(baseline_rate), times=rate / baseline_rate
        )


def main():
    parser = build_argument_parser(__doc__, reviews=200_000, rounds=3)
    parser.add_argument("--only", choices=["stream", "latency", "celery", "csv"])
    options = parser.parse_args()
    fasttext_peer.train_model(options.data)
    pairs = load_imdb_pairs(options.data, options.reviews)
    if options.only in (None, "stream"):
        stream_pairs = pairs[:STREAM_REVIEW_COUNT]
        compare_rates(
            "stream",
            options.rounds,
            partial(measure_peer_rate, "single", stream_pairs),
            xadd=partial(measure_input_rate, send_via_stream, stream_pairs),
        )
    if options.only in (None, "latency"):
        measure_latency(pairs)
    if options.only in (None, "celery"):
        senders = {name: partial(send_via_celery, serializer=name, source=SOURCE) for name in ("msgpack", "json")}
        variants = {name: partial(measure_input_rate, send, pairs) for name, send in senders.items()}
        compare_rates("celery", options.rounds, partial(measure_peer_rate, "batched", pairs), **variants)
    if options.only in (None, "csv"):
        with tempfile.NamedTemporaryFile(suffix=".csv") as file:
            write_csv(Path(file.name), convert_to_reviews(pairs))
            measure_submit = partial(measure_input_rate, partial(send_via_file, file.name), pairs)
            compare_rates("csv", options.rounds, partial(measure_scoreline_rate, pairs), submit=measure_submit)


if __name__ == "__main__":
    main()
