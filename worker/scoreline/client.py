"""The Python API for submitting reviews and looking up jobs.

The path of a review from `Client.submit` to its result row:

1. `validation` checks it, and `ingest.batching` groups it with others into a batch.
2. `ingest.submitter` commits the batch to the database (`db.submissions`), then wakes a worker through Redis.
3. `worker.batch_processor` claims the batch, scores it and commits the results (`db.commit`).
4. `Job.results` reads them.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, Self
from uuid import UUID

from scoreline.db import jobs
from scoreline.db.jobs import Status
from scoreline.db.submissions import JobOptions
from scoreline.errors import InputError
from scoreline.files.columns import ColumnOptions
from scoreline.files.dataframes import is_dataframe, read_dataframe_reviews
from scoreline.ingest.batching import validate_in_chunks
from scoreline.ingest.submitter import Submitter
from scoreline.job import Job, load_job
from scoreline.registry.resolver import ModelReference
from scoreline.settings import Settings
from scoreline.validation import iterate_reviews
from scoreline.worker.local_runner import LocalRunner
from scoreline.worker.supervisor import Supervisor
from scoreline_schema.review import Reviews


class Client:
    """Submits reviews and looks up jobs. Thread-safe.

    `database_url` and `broker_url` default to SCORELINE_DATABASE_URL and SCORELINE_BROKER_URL. With a broker, workers
    score the reviews. Without one, `submit` scores them in local processes before it returns.
    """

    def __init__(self, database_url: str | None = None, broker_url: str | None = None) -> None:
        self._submitter = Submitter(Settings.from_environment(database_url, broker_url))

    def submit(
        self,
        reviews: Any,
        *,
        key: str | None = None,
        source: str | None = None,
        model: ModelReference = None,
        priority: str = "normal",
        keep_text: bool = False,
        shadow: bool = False,
        text_column: str | None = None,
        id_column: str | None = None,
        title_column: str | None = None,
        version_column: str | None = None,
        keep: Sequence[str] = (),
    ) -> Job:
        """Store `reviews` as one job. When this returns, every review is committed to the database.

        Args:
            reviews: An iterable of strings or mappings, or a pandas, polars or Arrow table. An invalid review raises
                no error: its result is a rejection.
            key: An idempotency key, unique within `source`. Repeating a submission with its key returns the same job,
                and completes it if it was interrupted.
            source: The namespace of the review ids. Within it, a new version of a review supersedes the old one.
            model: A registered model's name or id, or a model directory. The default is the active model.
            priority: "normal" or "high".
            keep_text: Whether to store each review's text with its score.
            shadow: Whether to exclude the scores from the view `scoreline_latest`, to evaluate a model.
            text_column, id_column, title_column, version_column: The table's column for each review field.
            keep: The table's columns to store as metadata.
        """
        options = JobOptions(key, source, priority, keep_text, shadow)
        metadata_columns = [keep] if isinstance(keep, str) else list(keep)
        column_options = ColumnOptions(text_column, id_column, title_column, version_column, metadata_columns)
        chunks = _validate_input(reviews, column_options)
        if self._submitter.broker:
            job_id = self._submitter.submit_job(chunks, options, model)
        else:
            job_id = self._submit_and_score_locally(chunks, options, model)
        return Job(self._submitter, job_id)

    def forget(
        self,
        ids: str | int | UUID | Iterable[str | int | UUID] | None = None,
        *,
        source: str | None = None,
        metadata: Mapping[str, object] | None = None,
    ) -> int:
        """Erase every version of the reviews in `source` that have one of `ids` and all the values in `metadata`.

        Returns the number of reviews erased, whether scored, rejected or pending.
        """
        from scoreline.ingest.erasure import erase_reviews

        return erase_reviews(self._submitter, [ids] if isinstance(ids, str | int | UUID) else ids, source, metadata)

    def job(self, job_id: int | str) -> Job:
        """Return the job `job_id`. Raises `JobError` if it does not exist."""
        return load_job(self._submitter, job_id)

    def jobs(self, limit: int = 20) -> list[Status]:
        """Return the statuses of the latest `limit` jobs, newest first."""
        return jobs.list_newest_jobs(self._submitter.database, limit)

    def close(self) -> None:
        """Close the connections to the database and the broker."""
        self._submitter.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _submit_and_score_locally(self, chunks: Iterable[Reviews], options: JobOptions, model: ModelReference) -> int:
        """Store batches only as fast as local processes score them. Return the job id when none is pending."""
        with closing(LocalRunner(self._submitter.database, Supervisor())) as local_run:
            with closing(self._submitter.submit_batches(chunks, options, model)) as accepted_batches:
                for batch in accepted_batches:  # at least one, even for an empty input
                    local_run.wait_for_capacity(batch.job_id)
            local_run.wait_for_completion(batch.job_id)
        return batch.job_id


def _validate_input(reviews: Any, column_options: ColumnOptions) -> Iterable[Reviews]:
    """Convert the `reviews` argument of `Client.submit` to validated chunks, which are read lazily."""
    if is_dataframe(reviews):
        return read_dataframe_reviews(reviews, column_options)
    if column_options != ColumnOptions(keep=[]):
        raise InputError(
            "text_column, id_column, title_column, version_column and keep apply only to a table, not to a "
            f'{type(reviews).__name__}. Give each review the keys "text", "id" and "metadata".'
        )
    if isinstance(reviews, Mapping) and not isinstance(reviews.get("text"), str):  # probably a dict of columns
        raise InputError('reviews is a mapping with no string under "text". Pass a list, an iterator or a table.')
    return validate_in_chunks(iterate_reviews(reviews))
