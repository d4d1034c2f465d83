"""Deletes superseded outcomes of old jobs, keeping each review's latest outcome."""

from typing import NamedTuple

import sqlalchemy as sa

from scoreline.db.database import Database
from scoreline.db.erasure import delete_outcomes
from scoreline_schema.sql_time import Now
from scoreline_schema.tables import batches, jobs, outcomes
from scoreline_schema.views import build_superseded_condition

_POSITIONS_PER_TRANSACTION = 200_000

# A rejection that is the latest outcome is kept too. Otherwise an older version that arrived later would become the
# latest.
_SELECT_SUPERSEDED = """
    SELECT o.position FROM scoreline_outcomes o JOIN scoreline_submissions j ON j.id = o.job_id
    WHERE o.job_id = :job AND o.position > :after AND o.position <= :until AND {replaced}"""


class PruneCounts(NamedTuple):
    """The numbers of deleted rows."""

    outcomes: int
    jobs: int


def prune_history(database: Database, min_age_seconds: float) -> PruneCounts:
    """Delete the superseded outcomes and the retryable batches of jobs that finished over `min_age_seconds` ago.

    All outcomes of a shadow job are deleted, since none is a review's latest. So is a job with no outcome left.
    """
    old_jobs = sa.select(jobs.c.id, jobs.c.source, jobs.c.submitted, jobs.c.shadow)
    old_jobs = old_jobs.where(jobs.c.finished_at <= Now(-min_age_seconds))
    removed_outcomes = removed_jobs = 0
    with database.open_connection() as connection:
        job_rows = connection.execute(old_jobs.order_by("id")).all()
    for job_id, source, submitted, shadow in job_rows:
        # A job without a source is compared only with itself, not with the many others that use the same review ids.
        condition = (
            "true"
            if shadow
            else build_superseded_condition(database.engine.dialect, "true" if source else "n.job_id = :job")
        )
        positions = sa.text(_SELECT_SUPERSEDED.format(replaced=condition)).columns(sa.column("position"))
        for after in range(0, submitted or 1, _POSITIONS_PER_TRANSACTION):
            with database.begin_transaction(job_id, exclusive=True) as connection:
                # The job was retried since it was listed.
                if not connection.execute(old_jobs.filter_by(id=job_id)).first():
                    break
                connection.execute(batches.delete().filter_by(job_id=job_id))
                superseded = positions.bindparams(job=job_id, after=after, until=after + _POSITIONS_PER_TRANSACTION)
                removed_outcomes += delete_outcomes(connection, job_id, outcomes.c.position.in_(superseded))
                removed_jobs += connection.execute(jobs.delete().filter_by(id=job_id, scored=0, rejected=0)).rowcount
    return PruneCounts(removed_outcomes, removed_jobs)
