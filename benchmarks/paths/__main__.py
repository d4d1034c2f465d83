"""Time every input, export, documented query, dashboard view and given model, and rank the slowest.

    python -m benchmarks.paths --data DIRECTORY [--model DIRECTORY]...
    python -m benchmarks.paths --data DIRECTORY --path input/score --path export --size 100000 --kind long

By default every path runs at every size on short ASCII reviews with metadata, and on each other kind at 10,000. It runs
on both databases, except that workers need PostgreSQL. The input paths are named input/*, and are timed up to the last
committed row. Startup time is included for the inputs that are commands, for input/python on SQLite, and for
export/command. A view's time is the median of three loads. CPU time covers all processes, including the servers,
with a resolution of 10 ms.
"""

import gc
import statistics
import time
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import build_argument_parser, get_cpu_seconds, print_metrics
from benchmarks.paths.environment import BenchmarkEnvironment
from benchmarks.paths.kinds import DEFAULT_KIND, KINDS, ReviewKind, build_reviews
from benchmarks.paths.routes import ALL_DATABASES, NO_DATABASE, BenchmarkPath, list_paths
from benchmarks.paths.summary import format_summary

SIZES, ALL_KINDS_SIZE = [10, 10_000, 1_000_000], 10_000
REPEAT_COUNT = 3


class BenchmarkCase(NamedTuple):
    size: int
    kind: ReviewKind
    database: str
    path: BenchmarkPath
    review_count: int  # less than `size` if the model is slow

    @property
    def environment_key(self):
        """Cases with equal keys share a database. The key ensures that each input starts on an empty or small one."""
        needs_isolation = self.size > ALL_KINDS_SIZE or self.path.name == "input/score" or self.review_count < self.size
        is_shared = self.path.reads_stored_job or self.path.name == "input/python" or not needs_isolation
        return self.size, self.kind, self.database, None if is_shared else self.path.name


def plan_cases(options):
    selected_paths = [path for path in list_paths(options.model) if path.name.startswith(tuple(options.path or [""]))]
    selected_kinds = [kind for kind in KINDS if any(set(name.split("-")) <= set(kind) for name in options.kind or ())]
    seen = set()
    for size in sorted(options.size or SIZES):
        for kind in (
            selected_kinds if options.kind else KINDS if options.all or size == ALL_KINDS_SIZE else [DEFAULT_KIND]
        ):
            for database in *(options.database or ALL_DATABASES), *NO_DATABASE:
                for path in (path for path in selected_paths if database in path.databases):
                    review_count = min(size, compute_review_limit(options, path, kind))
                    if (key := (path.name, database, kind, review_count)) not in seen:
                        seen.add(key)
                        yield BenchmarkCase(size, kind, database, path, review_count)


def compute_review_limit(options, path, kind):
    """Return how many reviews the path's model can score in --model-seconds."""
    if path.bytes_per_second is None:
        return float("inf")
    mean_bytes = statistics.mean(len(review["text"].encode()) for review in build_reviews(options.data, kind, 1_000))
    return max(SIZES[0], int(options.model_seconds * path.bytes_per_second / mean_bytes))


def time_action(action):
    cpu, start = get_cpu_seconds(), time.perf_counter()
    action()
    return time.perf_counter() - start, get_cpu_seconds() - cpu


def measure_case(case, environment):
    action = case.path.prepare(environment)
    rounds = [time_action(action) for _ in range(REPEAT_COUNT if case.path.is_repeatable else 1)]
    seconds, cpu = map(statistics.median, zip(*rounds, strict=True))
    names = {"path": case.path.name, "database": case.database, "kind": str(case.kind)}
    counts = {"size": case.size, "reviews": case.review_count}
    return names | counts | {"seconds": seconds, "cpu_seconds": cpu, "per_second": round(case.review_count / seconds)}


def main():
    parser = build_argument_parser(__doc__, model_seconds=2)
    parser.add_argument("--path", action="append", help="a prefix of a path's name, such as input or export/csv")
    parser.add_argument("--size", action="append", type=int, help=f"default: {SIZES}")
    parser.add_argument("--kind", action="append", help="any parts of short|long-ascii|unicode-bare|metadata")
    parser.add_argument("--database", action="append", choices=ALL_DATABASES)
    parser.add_argument("--model", action="append", type=Path, default=[], help="run for about --model-seconds")
    parser.add_argument("--all", action="store_true", help="every kind at every size")
    options = parser.parse_args()
    if not (cases := list(plan_cases(options))):
        parser.error(f"Nothing matches. The paths are: {', '.join(path.name for path in list_paths(options.model))}.")
    measurements = []
    for _, group in groupby(cases, lambda case: case.environment_key):
        first, *_ = group_cases = list(group)
        with BenchmarkEnvironment(
            first.database, build_reviews(options.data, first.kind, first.review_count)
        ) as environment:
            gc.freeze()  # otherwise garbage collection of the review list would dominate the producer's time
            for case in group_cases:
                measurements.append(measure_case(case, environment))
                print_metrics(**measurements[-1])
    print(format_summary(measurements))


if __name__ == "__main__":
    main()
