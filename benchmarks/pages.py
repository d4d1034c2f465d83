"""Latency of the dashboard's requests and of /metrics, with 10,000,000 scores stored.

    python -m benchmarks.pages --data DIRECTORY

Workers populate the database, with jobs of one source that have random ids and store their text and three columns.
There is no manual VACUUM or ANALYZE. Each request is timed over HTTP, including the first, cold-cache call.
A view's time covers all its requests, issued sequentially or concurrently as the dashboard issues them.
"""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice

from benchmarks.harness import (
    add_metadata,
    build_argument_parser,
    convert_to_reviews,
    load_imdb_pairs,
    print_metrics,
    start_postgres_cluster,
    start_sqlite_cluster,
)
from tests.db_helpers import enqueue_reviews
from tests.servers import wait_until
from tests.web.server import POSITIVE_TEXT, ApiClient

GENERATION_CHUNK_SIZE = 100_000


def generate_reviews(data, count):
    for seed, offset in enumerate(range(0, count, GENERATION_CHUNK_SIZE)):
        yield from add_metadata(
            convert_to_reviews(load_imdb_pairs(data, min(GENERATION_CHUNK_SIZE, count - offset), 150, seed)), seed
        )


def populate_database(api, data, review_count, job_count):
    """Score `review_count` reviews in `job_count` jobs. Return the last job's id."""
    review_iterator = generate_reviews(data, review_count)
    for _ in range(job_count):
        job = enqueue_reviews(
            api.cluster, islice(review_iterator, review_count // job_count), source="shop", keep_text=True
        )
    wait_until(
        lambda: not api.cluster.fetch_value("SELECT batches FROM scoreline_backlog"), timeout=3_600, interval=0.5
    )
    return job.id


def build_view_requests(job_id):
    """Return each view's sequential steps. The requests within a step are concurrent."""

    def build_chart_requests(scope):
        first_step = [f"/page/results/{endpoint}?{scope}" for endpoint in ("labels", "columns")]
        second_step = [
            f"/page/results/{endpoint}&{scope}" for endpoint in ("time?column=date", "groups?column=product")
        ]
        return [first_step, [*second_step, f"/page/results/negative?{scope}"]]

    return {
        "score": [["/"], ["/page/session"], ["/page/models"]],
        "jobs": [["/page/jobs"]],
        "job": [[f"/page/jobs/{job_id}"], *build_chart_requests(f"job={job_id}")],
        "results": [["/page/results/choices"], *build_chart_requests("")],
        "results of a source": [["/page/results/choices"], *build_chart_requests("source=shop")],
        "by time scored": [["/page/results/time"]],
        "by a column of unique values": [["/page/results/groups?column=date"]],
        "workers": [["/page/workers"]],
        "metrics": [["/metrics"]],
    }


def measure_milliseconds(action, *args):
    start = time.perf_counter()
    action(*args)
    return (time.perf_counter() - start) * 1000


def summarize_durations(durations):
    return {"median_ms": round(statistics.median(durations), 1), "worst_ms": round(max(durations), 1)}


def load_view(api, steps):
    with ThreadPoolExecutor(3) as executor:
        for paths in steps:
            for response in executor.map(api.get, paths):
                response.raise_for_status()


def measure_views(api, job_id, rounds):
    for view, steps in build_view_requests(job_id).items():
        view_durations = [measure_milliseconds(load_view, api, steps) for _ in range(rounds)]
        request_summaries = {
            path: summarize_durations([measure_milliseconds(api.get, path) for _ in range(rounds)])
            for step in steps
            for path in step
        }
        print_metrics(view=view, **summarize_durations(view_durations), requests=request_summaries)
    explain_durations = [
        measure_milliseconds(lambda: api.request_json("POST", "/page/explain", json={"text": POSITIVE_TEXT}))
        for _ in range(rounds)
    ]
    print_metrics(
        view="one review",
        **summarize_durations(explain_durations[1:]),
        with_the_models_load_ms=round(explain_durations[0]),
    )


@contextmanager
def start_api(use_sqlite):
    if use_sqlite:
        with start_sqlite_cluster() as cluster:
            yield ApiClient(cluster)
    else:
        with start_postgres_cluster() as cluster:
            cluster.spawn_worker(processes=None)
            yield ApiClient(cluster)


def main():
    parser = build_argument_parser(__doc__, stored=10_000_000, jobs=10, rounds=10)
    parser.add_argument("--sqlite", action="store_true", help="use SQLite instead of PostgreSQL")
    options = parser.parse_args()
    with start_api(options.sqlite) as api:
        measure_views(api, populate_database(api, options.data, options.stored, options.jobs), options.rounds)


if __name__ == "__main__":
    main()
