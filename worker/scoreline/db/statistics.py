"""Database-wide statistics. No query's cost grows with the number of stored scores."""

from collections.abc import Collection
from typing import NamedTuple

import sqlalchemy as sa

from scoreline.db.database import Database
from scoreline_schema import views
from scoreline_schema.sql_time import Epoch, Now
from scoreline_schema.tables import batches, jobs, models, review_counters, source_file_layouts


class Backlog(NamedTuple):
    batches: int
    reviews: int
    oldest_seconds: float


class CommittedTotal(NamedTuple):
    model_id: str
    model_name: str
    kind: str  # "label", "reason" or "shadow"
    name: str
    reviews: int


class JobDetails(NamedTuple):
    """What the dashboard shows for a job in addition to its status. The field names are JSON fields."""

    file_name: str | None
    keep_text: bool
    seconds: float  # from creation until it finished, or until now
    retryable: int  # cancelled and crashed reviews


def get_backlog(database: Database) -> Backlog:
    with database.open_connection() as connection:
        return Backlog(*connection.execute(sa.select(views.backlog)).one())


def list_committed_totals(database: Database) -> list[CommittedTotal]:
    """Return the cumulative counts of committed reviews, including those that were later erased."""
    key = models.c.id, models.c.name, review_counters.c.kind, review_counters.c.name
    query = (
        sa.select(*key, sum_as_bigint(review_counters.c.reviews))
        .where(models.c.id == review_counters.c.model_id)
        .group_by(*key)
    )
    with database.open_connection() as connection:
        return [CommittedTotal(*row) for row in connection.execute(query.order_by(*key))]


def get_job_details(database: Database, job_ids: Collection[int]) -> dict[int, JobDetails]:
    seconds = Epoch(sa.func.coalesce(jobs.c.finished_at, Now())) - Epoch(jobs.c.created_at)
    retryable_count = sa.select(sum_as_bigint(batches.c.size)).where(
        batches.c.job_id == jobs.c.id, batches.c.state != "open"
    )
    query = sa.select(
        jobs.c.id, source_file_layouts.c.file_name, jobs.c.keep_text, seconds, retryable_count.scalar_subquery()
    )
    with database.open_connection() as connection:
        rows = connection.execute(query.select_from(jobs.outerjoin(source_file_layouts)).where(jobs.c.id.in_(job_ids)))
        return {row.id: JobDetails._make(row[1:]) for row in rows}


def sum_as_bigint(column: sa.ColumnElement[int]) -> sa.ColumnElement[int]:
    """Sum `column` as a bigint, with 0 for no rows. PostgreSQL's sum of bigints is a decimal."""
    return sa.cast(sa.func.coalesce(sa.func.sum(column), 0), sa.BigInteger)
