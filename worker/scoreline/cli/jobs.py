"""Commands that inspect, export, cancel and retry jobs, and erase reviews."""

import dataclasses
import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

import click

from scoreline.cli import options
from scoreline.cli.output import format_job_summary, get_status_fields, print_json, print_table
from scoreline.cli.submit import wait_with_progress
from scoreline.errors import SettingsError

if TYPE_CHECKING:
    from scoreline.ingest.submitter import Submitter
    from scoreline.job import Job

log = logging.getLogger(__name__)

_JOB_COLUMNS = (
    "id",
    "state",
    "submitted",
    "scored",
    "rejected",
    "pending",
    "model_name",
    "source",
    "key",
    "created_at",
)


@contextmanager
def open_existing_submitter(database_url: str | None, broker_url: str | None = "") -> Iterator[Submitter]:
    """Yield a Submitter, without creating an empty SQLite database if the command runs in the wrong directory."""
    from scoreline.db.database import Database
    from scoreline.ingest.submitter import Submitter
    from scoreline.settings import Settings

    settings = Settings.from_environment(database_url, broker_url)
    with closing(Database(settings.database_url)) as database:
        if not database_url and not database.has_schema():
            raise SettingsError(f"There are no jobs: {database.name} does not exist. Is SCORELINE_DATABASE_URL set?")
    with Submitter(settings) as submitter:
        yield submitter


@contextmanager
def _open_job(job_id: int, database_url: str | None, broker_url: str | None = "") -> Iterator[Job]:
    from scoreline.job import load_job

    with open_existing_submitter(database_url, broker_url) as submitter:
        yield load_job(submitter, job_id)


@click.command()
@click.option(
    "--limit", type=click.IntRange(1, 10**9), default=20, metavar="N", help="Maximum number of jobs.  [default: 20]"
)
@options.combine_options(options.as_json, options.database)
def jobs(limit: int, as_json: bool, database_url: str | None) -> None:
    """List the newest jobs."""
    from scoreline.db.jobs import list_newest_jobs

    with open_existing_submitter(database_url) as submitter:
        job_statuses = list_newest_jobs(submitter.database, limit)
    if as_json:
        print_json([dataclasses.asdict(job) for job in job_statuses])
    else:
        columns = [*_JOB_COLUMNS, "shadow"] if any(job.shadow for job in job_statuses) else _JOB_COLUMNS
        print_table([columns, *([getattr(job, name) for name in columns] for job in job_statuses)])


@click.command()
@click.option("--wait", is_flag=True, help="Wait for the job to finish first.")
@options.combine_options(options.job_id, options.as_json, options.database)
def status(job_id: int, wait: bool, as_json: bool, database_url: str | None) -> None:
    """Show a job's state and counts."""
    with _open_job(job_id, database_url) as job:
        job_status = wait_with_progress(job) if wait else job.status()
        fields = get_status_fields(job, job_status)
        if as_json:
            print_json(fields)
        else:
            fields["reasons"] = ", ".join(f"{count} {reason}" for reason, count in job.reasons().items()) or None
            print_table(fields.items())
        if job_status.pending and (blocking_error := job.get_blocking_reason()):
            log.warning("%s", blocking_error)


@click.command()
@click.option("--output", "-o", metavar="OUT", default="-", help="The output file.  [default: CSV on standard output]")
@options.combine_options(options.job_id, options.output_format, options.raw, options.database)
def export(job_id: int, output: str, format: str | None, raw: bool, database_url: str | None) -> None:
    """Write a job's scores and rejections, in input order."""
    from scoreline.files.writers import write_results
    from scoreline.results import build_arrow_schema

    with _open_job(job_id, database_url) as job:
        job_status = job.status()
        write_results(output, job.results(wait=False).iterate_batches(), build_arrow_schema(), format, raw)
        log.info(
            "%s%s",
            format_job_summary(job, job_status),
            "" if job_status.ended else " The export contains only the results so far.",
        )


@click.command()
@options.combine_options(options.job_id, options.database)
def cancel(job_id: int, database_url: str | None) -> None:
    """Cancel a job's pending reviews, keeping its scores."""
    with _open_job(job_id, database_url) as job:
        job.cancel()
        log.info("%s", format_job_summary(job, job.status()))


@click.command()
@options.combine_options(options.job_id, options.server_urls)
def retry(job_id: int, database_url: str | None, broker_url: str | None) -> None:
    """Requeue a job's cancelled and crashed reviews."""
    with _open_job(job_id, database_url, broker_url) as job:
        log.info("Queued %s reviews again. %s", f"{job.retry():,}", format_job_summary(job, job.status()))


@click.command()
@click.argument("ids", metavar="[ID]...", nargs=-1)
@click.option("--source", metavar="S", help="Erase only from this source.  [default: all sources]")
@click.option(
    "--metadata", metavar="FIELD=VALUE", multiple=True, help="Erase only reviews with this value. Repeatable."
)
@options.server_urls
def forget(
    ids: tuple[str, ...],
    source: str | None,
    metadata: tuple[str, ...],
    database_url: str | None,
    broker_url: str | None,
) -> None:
    """Erase reviews, by id or by a metadata value."""
    fields = dict(pair.split("=", 1) for pair in metadata if "=" in pair)
    if len(fields) < len(metadata):
        raise click.UsageError("--metadata must have the form FIELD=VALUE, and each FIELD must be unique.")
    if not ids and not fields:
        raise click.UsageError("Specify the reviews to erase, by ID or with --metadata FIELD=VALUE.")

    from scoreline.ingest.erasure import erase_reviews

    with open_existing_submitter(database_url, broker_url) as submitter:
        click.echo(f"Reviews erased: {erase_reviews(submitter, ids or None, source, fields):,}.")


COMMANDS = [jobs, status, export, cancel, retry, forget]
