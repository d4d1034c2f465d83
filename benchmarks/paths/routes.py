"""The benchmarked paths. Each `prepare_*` function sets up a BenchmarkEnvironment and returns the action to time."""

import os
from collections.abc import Callable
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from typing import NamedTuple

import scoreline
from benchmarks import pages
from benchmarks.paths.environment import SOURCE
from benchmarks.producers import send_via_celery, send_via_http, send_via_pipelined_stream
from scoreline.cli import jobs
from scoreline.files.suffixes import OUTPUT_FORMATS
from scoreline.scoring.model_directory import ModelDirectory
from tests.doc_queries import EXAMPLE_QUERY_HEADINGS, run_documented_query

ALL_DATABASES, WORKER_DATABASES, NO_DATABASE = ("sqlite", "postgresql"), ("postgresql",), ("none",)


class BenchmarkPath(NamedTuple):
    name: str
    prepare: Callable
    databases: tuple[str, ...] = ALL_DATABASES
    reads_stored_job: bool = False  # the job that input/python creates
    is_repeatable: bool = False  # fast and read-only, so it is timed several times
    bytes_per_second: float | None = None  # of a model that may be too slow for the size


def prepare_python(environment):
    _ = environment.cluster
    return environment.ensure_stored_job


def prepare_score(environment):
    """This path gets its own environment, so that no worker claims its batches."""
    return partial(environment.run_command, "score", environment.file, "--source", "score", *environment.flags)


def prepare_submit(environment):
    _ = environment.cluster
    return partial(
        environment.run_command, "submit", environment.file, "--wait", "--source", "submit", *environment.flags
    )


def prepare_sql(environment):
    select = f"SELECT {', '.join(['id', 'text', *environment.metadata_fields])} FROM {environment.table}"
    return partial(
        environment.run_command, "submit", "--query", select, "--wait", "--source", "sql", *environment.flags
    )


def prepare_http(environment):
    connection = environment.enter_context(
        closing(HTTPConnection(environment.api.base_url.host, environment.api.base_url.port))
    )
    return _build_send_action(environment, "http", partial(send_via_http, connection), **environment.options)


def prepare_celery(environment):
    return _build_send_action(
        environment, "celery", partial(send_via_celery, environment.cluster), **environment.options
    )


def prepare_stream(environment):
    return _build_send_action(
        environment,
        "stream",
        partial(send_via_pipelined_stream, environment.cluster),
        keep_text=int(bool(environment.metadata_fields)),
    )


def _build_send_action(environment, source, send, **options):
    def send_and_wait():
        send(environment.reviews, source=source, **options)
        environment.wait_for_source(source)

    return send_and_wait


def prepare_scorer(environment):
    scorer = scoreline.Scorer()
    scorer.score(environment.reviews[:10])
    return partial(scorer.score, environment.reviews)


def prepare_export(output_format, environment):
    """Export in this process, since startup time would hide the differences at all but the largest size."""
    flags = ["--format", output_format, "--output", os.devnull, "--database-url", environment.base_cluster.database_url]
    return partial(jobs.export.main, [str(environment.ensure_stored_job()), *flags], standalone_mode=False)


def prepare_export_command(environment):
    return partial(environment.run_command, "export", environment.ensure_stored_job(), "--output", os.devnull)


def prepare_results(environment):
    job = environment.cluster.client.job(environment.ensure_stored_job())
    return lambda: sum(1 for _ in job.results())


def prepare_query(heading, environment):
    environment.ensure_stored_job()
    _ = environment.table
    return partial(run_documented_query, environment.cluster, heading)


def prepare_view(view, environment):
    return partial(pages.load_view, environment.api, pages.build_view_requests(environment.ensure_stored_job())[view])


def prepare_model(model_directory, environment):
    """Submit through the Python client, after warm-up jobs have registered the model and loaded it in any workers."""
    submit_job = partial(environment.cluster.client.submit, model=model_directory, **environment.options)
    for job in [
        submit_job(environment.reviews[:2], shadow=True) for _ in range(4 if environment.cluster.broker_url else 1)
    ]:
        job.wait()
    return lambda: submit_job(environment.reviews, source=f"{SOURCE} by {model_directory}").wait()


def list_paths(models):
    """Yield the paths in execution order: the read paths run before the other inputs add rows to the database."""
    yield BenchmarkPath("input/python", prepare_python)
    for output_format in OUTPUT_FORMATS:
        yield BenchmarkPath(f"export/{output_format}", partial(prepare_export, output_format), reads_stored_job=True)
    yield BenchmarkPath("export/command", prepare_export_command, reads_stored_job=True)
    yield BenchmarkPath("export/python", prepare_results, reads_stored_job=True)
    for heading in EXAMPLE_QUERY_HEADINGS:
        yield BenchmarkPath(f"query/{heading.lower()}", partial(prepare_query, heading), reads_stored_job=True)
    for view in pages.build_view_requests(0):
        yield BenchmarkPath(f"page/{view}", partial(prepare_view, view), reads_stored_job=True, is_repeatable=True)
    yield BenchmarkPath("input/http", prepare_http)
    for name, prepare in {
        "submit": prepare_submit,
        "sql": prepare_sql,
        "celery": prepare_celery,
        "stream": prepare_stream,
    }.items():
        yield BenchmarkPath(f"input/{name}", prepare, WORKER_DATABASES)
    yield BenchmarkPath("input/score", prepare_score)
    yield BenchmarkPath("input/scorer", prepare_scorer, NO_DATABASE)
    for model_directory in models:
        bytes_per_second = ModelDirectory.from_path(model_directory).manifest.bytes_per_second
        yield BenchmarkPath(
            f"model/{model_directory.name}",
            partial(prepare_model, model_directory.resolve()),
            bytes_per_second=bytes_per_second,
        )
