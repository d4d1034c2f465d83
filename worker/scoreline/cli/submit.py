"""`score` and `submit`: the commands that create jobs."""

import logging
import time
from collections.abc import Generator
from contextlib import ExitStack, closing
from itertools import islice
from typing import TYPE_CHECKING, Any

import click

from scoreline.cli import options
from scoreline.cli.output import ProgressReporter, format_job_summary, get_status_fields, print_json
from scoreline.errors import InputError, JobError
from scoreline.settings import Settings

if TYPE_CHECKING:
    from scoreline.db.jobs import Status
    from scoreline.db.submissions import JobOptions
    from scoreline.files.columns import ColumnOptions
    from scoreline.files.review_file import ReviewFile
    from scoreline.ingest.submitter import AcceptedBatch, Submitter
    from scoreline.job import Job
    from scoreline.worker.supervisor import Supervisor

log = logging.getLogger(__name__)

# Maximum seconds to block on the scoring processes between progress updates.
_POLL_INTERVAL = 0.05


@click.command(short_help="Score a file locally, without Redis or workers.")
@click.argument("file")
@click.option("--output", "-o", metavar="OUT", help='Write the input rows with result columns; "-" is standard output.')
@options.combine_options(options.raw, options.input_options, options.job_options, options.processes, options.device)
@options.combine_options(options.as_json, options.database)
def score(file: str, output: str | None, raw: bool, as_json: bool, database_url: str | None, **flags: Any) -> None:
    """Score FILE in local processes and store the results. To resume after an interruption, rerun the command."""
    from scoreline.worker.supervisor import Supervisor

    if as_json and output == "-":
        raise click.UsageError("--json and --output - cannot both write to standard output.")
    start_time = time.monotonic()
    with ExitStack() as stack:
        supervisor = Supervisor(flags["processes"], flags["device"])
        stack.callback(supervisor.stop_processes, 0)

        from scoreline.db.submissions import JobOptions
        from scoreline.files.writers import check_output
        from scoreline.ingest.file_resume import assign_resume_key, format_read_options
        from scoreline.ingest.submitter import Submitter

        if output:
            check_output(output, input_path=file)
        job_options = JobOptions(flags["key"], flags["source"], keep_text=flags["keep_text"], shadow=flags["shadow"])
        review_file = _open_file(file, flags, keep_rows=bool(output))
        submitter = stack.enter_context(Submitter(Settings.from_environment(database_url, broker_url="")))
        read_options = format_read_options(review_file.columns, flags["encoding"], flags["format"])
        with assign_resume_key(
            submitter.database, file, read_options, job_options, flags["model"]
        ) as resumable_options:
            with closing(ProgressReporter(lambda: review_file.progress)) as progress:
                batches = submitter.submit_batches(review_file.read_reviews(), resumable_options, flags["model"])
                job = _score_locally(submitter, batches, supervisor, progress)
            _log_notes(review_file.notes)
            if output:
                _write_output(review_file, job, output, raw)
        status = job.status()
        device = f" on {supervisor.device}" if supervisor.device else ""
        log.info("Took %.1f s with the model %s%s.", time.monotonic() - start_time, status.model_name, device)
        log.info("The results are in %s. `scoreline export %d` prints them.", submitter.database.name, job.id)
        _report_job_result(job, status, as_json)


def _score_locally(
    submitter: Submitter, batches: Generator[AcceptedBatch], supervisor: Supervisor, progress: ProgressReporter
) -> Job:
    from scoreline.job import Job
    from scoreline.worker.local_runner import LocalRunner

    with closing(LocalRunner(submitter.database, supervisor)) as local_run:
        with closing(batches):
            for batch in batches:
                job = Job(submitter, batch.job_id)
                while not local_run.wait_for_capacity(job.id, _POLL_INTERVAL):
                    progress.report_progress(job.status)
                progress.report_progress(job.status)
        while not local_run.wait_for_completion(job.id, _POLL_INTERVAL):
            progress.report_progress(job.status)
    return job


def _write_output(review_file: ReviewFile, job: Job, output: str, raw: bool) -> None:
    from scoreline.files.annotate import write_annotated_rows
    from scoreline.results import SCORE_FIELDS

    status = job.status()
    if status.scored + status.rejected < status.submitted:
        raise JobError(f"{format_job_summary(job, status)} Some rows have no result, so {output} was not written.")
    if status.submitted:
        write_annotated_rows(review_file, job.results().iterate_batches(SCORE_FIELDS), output, raw=raw)


@click.command(short_help="Send a file's or a query's reviews to the workers.")
@click.argument("file", required=False)
@click.option("--query", metavar="SQL", help="A SELECT statement that returns the reviews, instead of FILE.")
@options.create_env_option(
    "--from", "from_url", metavar="URL", help="SQLAlchemy URL for --query.  [default: --database-url]"
)
@click.option("--since", metavar="C", help="Submit only new or changed rows, using this column as the cursor.")
@options.create_env_option("--wait", is_flag=True, help="Wait until every review is scored.")
@options.create_env_option(
    "--priority", type=click.Choice(["normal", "high"]), default="normal", help="high is scored before normal."
)
@options.combine_options(options.input_options, options.job_options, options.as_json, options.server_urls)
def submit(file: str | None, query: str | None, since: str | None, wait: bool, as_json: bool, **flags: Any) -> None:
    """Send the reviews in FILE, or those that --query selects, to the workers. Prints the job's id."""
    if (file is None) == (query is None):
        raise click.UsageError("Give either FILE or --query.")
    if since and (query is None or flags["key"]):
        raise click.UsageError(
            "--since requires --query, and cannot be used with --key because it is already idempotent."
        )

    from scoreline.db.submissions import JobOptions
    from scoreline.ingest.submitter import Submitter
    from scoreline.job import Job

    job_options = JobOptions(flags["key"], flags["source"], flags["priority"], flags["keep_text"], flags["shadow"])
    with Submitter(Settings.from_environment(flags["database_url"], flags["broker_url"])) as submitter:
        submitter.settings.require_broker_url()
        review_file = None if file is None else _open_file(file, flags)
        if review_file:
            batches = submitter.submit_batches(review_file.read_reviews(), job_options, flags["model"])
        else:
            batches = _submit_query(submitter, str(query), since, job_options, flags)
        progress = ProgressReporter(lambda: review_file.progress if review_file else None, is_submitting=True)
        job = None
        with closing(progress), closing(batches):
            for batch in batches:
                job = Job(submitter, batch.job_id)
                progress.report_progress(job.status)
        _log_notes(review_file.notes if review_file else [])
        if job is None:
            log.info("No row is new or changed, so no job was created.")
            if as_json:
                print_json({"id": None, "submitted": 0})
            return
        if not as_json:
            click.echo(job.id)
        _report_job_result(job, wait_with_progress(job) if wait else job.status(), as_json)


def _submit_query(
    submitter: Submitter, sql: str, since: str | None, job_options: JobOptions, flags: dict[str, Any]
) -> Generator[AcceptedBatch]:
    from scoreline.ingest.incremental_query import submit_changes
    from scoreline.ingest.sql_query import ReviewQuery

    query = ReviewQuery(sql, flags["from_url"] or submitter.settings.database_url, _build_column_options(flags))
    if since:
        yield from submit_changes(submitter, query, since, job_options, flags["model"])
        return
    with query.read_reviews() as (columns, chunks):
        _log_notes([columns.format_summary()])
        yield from submitter.submit_batches(chunks, job_options, flags["model"])


def wait_with_progress(job: Job) -> Status:
    with closing(ProgressReporter(lambda: None)) as progress:
        return job.wait(on_status=lambda status: progress.report_progress(lambda: status))


def _build_column_options(flags: dict[str, Any]) -> ColumnOptions:
    from scoreline.files.columns import ColumnOptions

    column_names = {role: flags[f"{role}_column"] for role in ("text", "id", "title", "version")}
    return ColumnOptions(**column_names, keep=flags["keep"])


def _open_file(file: str, flags: dict[str, Any], *, keep_rows: bool = False) -> ReviewFile:
    from scoreline.files.review_file import ReviewFile

    review_file = ReviewFile(file, _build_column_options(flags), flags["encoding"], flags["format"], keep_rows)
    _log_notes([review_file.columns.format_summary()])
    return review_file


def _log_notes(notes: list[str]) -> None:
    for note in notes:
        log.info("%s", note)


def _report_job_result(job: Job, status: Status, as_json: bool) -> None:
    """Print the job's summary. Raise InputError if the job ended with no scores."""
    if as_json:
        print_json(get_status_fields(job, status))
    log.info("%s", format_job_summary(job, status))
    if status.pending and (blocking_error := job.get_blocking_reason()):
        log.warning("%s", blocking_error)
    if status.ended and not status.scored:
        rejection_detail = "".join(f" The first rejection: {result.detail}." for result in islice(job.results(), 1))
        raise InputError(
            f"Nothing was scored.{rejection_detail}" if status.submitted else "There were no reviews to score."
        )


COMMANDS = [score, submit]
