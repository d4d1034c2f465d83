"""Peak memory of a worker and of `scoreline submit`, and the time that commands take from start to exit.

    python -m benchmarks.footprint --data DIRECTORY

Memory is the kernel's high-water mark of resident memory for each process, shared libraries included. Linux only.
"""

import os
import re
import statistics
import time
from pathlib import Path

from benchmarks.harness import (
    build_argument_parser,
    convert_to_reviews,
    load_imdb_pairs,
    print_metrics,
    start_postgres_cluster,
    start_sqlite_cluster,
)
from benchmarks.producers import write_csv

EXAMPLE_CSV = Path(__file__).parent.parent / "examples/reviews.csv"


def read_peak_rss_megabytes(pid):
    match = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return round(int(match[1]) * 1024 / 1e6) if match else 0


def write_reviews(path, data, review_count):
    write_csv(path, convert_to_reviews(load_imdb_pairs(data, review_count)))
    os.sync()


def measure_memory(data, review_count):
    with start_postgres_cluster() as cluster:
        write_reviews(Path(cluster.working_directory) / "reviews.csv", data, review_count)
        worker = cluster.spawn_worker(processes=None)
        start, submitter, submit_peak = time.perf_counter(), cluster.start_cli("submit", "reviews.csv", "--wait"), 0
        while submitter.poll() is None:
            submit_peak = max(submit_peak, read_peak_rss_megabytes(submitter.pid))
            time.sleep(0.05)
        assert submitter.returncode == 0, submitter.log
        print_metrics(
            reviews=review_count,
            per_second=round(review_count / (time.perf_counter() - start)),
            scoring_process_mb=max(read_peak_rss_megabytes(child.pid) for child in worker.get_descendants()),
            supervisor_mb=read_peak_rss_megabytes(worker.pid),
            submit_mb=submit_peak,
        )


def measure_command_seconds(cluster, *command, runs=7):
    durations = []
    for _ in range(runs + 1):
        start = time.perf_counter()
        cluster.run_cli(*command)
        durations.append(time.perf_counter() - start)
    return statistics.median(durations[1:])


def main():
    options = build_argument_parser(__doc__, reviews=200_000, many=2_000_000).parse_args()
    with start_sqlite_cluster() as local:
        print_metrics(
            help_s=measure_command_seconds(local, "--help"),
            score_20_s=measure_command_seconds(local, "score", EXAMPLE_CSV),
        )
        write_reviews(Path(local.working_directory) / "reviews.csv", options.data, options.reviews)
        print_metrics(
            score_into_sqlite_per_second=round(
                options.reviews / measure_command_seconds(local, "score", "reviews.csv", runs=3)
            )
        )
    for review_count in options.reviews, options.many:
        measure_memory(options.data, review_count)


if __name__ == "__main__":
    main()
