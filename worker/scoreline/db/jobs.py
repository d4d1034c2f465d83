"""Job status and counts, cancellation and retry."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any

import sqlalchemy as sa

from scoreline.db.batches import UNLEASED
from scoreline.db.database import Database
from scoreline.db.leases import LEASE_SECONDS
from scoreline.db.prepared import PreparedStatement
from scoreline.errors import JobError
from scoreline_schema import views
from scoreline_schema.review import Reason
from scoreline_schema.sql_time import Now
from scoreline_schema.tables import batches, jobs, outcomes


@dataclass(frozen=True)
class Status:
    """A row of the view scoreline_jobs. The fields are public, in Python and in JSON."""

    id: int
    key: str | None
    source: str
    model_id: str
    model_name: str
    state: str
    priority: str
    submitted: int
    scored: int
    rejected: int
    pending: int
    cancelled: int
    forgotten: int
    created_at: datetime
    finished_at: datetime | None
    shadow: bool

    @property
    def ended(self) -> bool:
        return self.state in ("done", "cancelled")


MAX_JOB_ID = 2**63 - 1

_COUNT_COLUMNS = ("submitted", "scored", "rejected", "cancelled", "forgotten")
_SELECT_STATUS = sa.select(views.jobs).where(views.jobs.c.id == sa.bindparam("id", type_=sa.BigInteger))
_SELECT_ACTIVE_IDS = sa.select(views.jobs.c.id).where(
    views.jobs.c.id.in_(sa.bindparam("ids", type_=sa.BigInteger, expanding=True)),
    views.jobs.c.state.in_(["receiving", "running"]),
)


def get_job_status(database: Database, job_id: int) -> Status:
    with database.open_connection() as connection:
        row = connection.execute(_SELECT_STATUS, {"id": job_id}).first() if 0 < job_id <= MAX_JOB_ID else None
    if row is None:
        raise JobError(f"There is no job {job_id} in {database.name}. `scoreline jobs` lists them.")
    return Status(*row)


def list_newest_jobs(database: Database, limit: int, before: int = MAX_JOB_ID) -> list[Status]:
    """Return up to `limit` jobs whose id is below `before`, newest first."""
    query = sa.select(views.jobs).where(views.jobs.c.id < sa.literal(before, sa.BigInteger))
    with database.open_connection() as connection:
        return [Status(*row) for row in connection.execute(query.order_by(sa.desc("id")).limit(limit))]


def filter_active_ids(database: Database, job_ids: Iterable[int]) -> set[int]:
    """Return those of `job_ids` whose state is receiving or running."""
    with database.open_connection() as connection:
        return set(connection.scalars(_SELECT_ACTIVE_IDS, {"ids": list(job_ids)}))


def list_incomplete_ids(database: Database, limit: int) -> list[int]:
    with database.open_connection() as connection:
        return list(connection.scalars(sa.select(views.jobs.c.id).filter_by(state="incomplete").limit(limit)))


def update_job_counts(
    connection: sa.Connection,
    job_id: int,
    *,
    expected_submitted: int | None = None,
    uploading: bool | None = None,
    **deltas: int,
) -> bool:
    """Add `deltas` to the job's counts, and return whether the row was updated.

    `uploading=True` renews the upload's lease, and False closes the upload. The job finishes when it is closed with no
    pending review. With `expected_submitted`, nothing changes unless the upload is open and has that many reviews.
    """
    parameters = {f"{count}_delta": deltas.get(count, 0) for count in _COUNT_COLUMNS}
    expected = {} if expected_submitted is None else {"expected_submitted": expected_submitted}
    update = _build_count_update(expected_submitted is not None, uploading)
    return bool(update(connection, job=job_id, **parameters, **expected))


@cache
def _build_count_update(conditional: bool, uploading: bool | None) -> PreparedStatement:
    values: dict[str, Any] = {count: jobs.c[count] + sa.bindparam(f"{count}_delta") for count in _COUNT_COLUMNS}
    finished = values["submitted"] == sum(values[count] for count in _COUNT_COLUMNS[1:])
    if uploading is None:
        finished &= jobs.c.uploading_until.is_(None)
    else:
        values["uploading_until"] = Now(LEASE_SECONDS) if uploading else None
    if not uploading:
        values["finished_at"] = sa.case((finished, sa.func.coalesce(jobs.c.finished_at, Now())))
    update = jobs.update().where(jobs.c.id == sa.bindparam("job")).values(values)
    if conditional:
        update = update.where(
            jobs.c.submitted == sa.bindparam("expected_submitted"), jobs.c.uploading_until.is_not(None)
        )
    return PreparedStatement(update.returning(jobs.c.id))


def cancel_job(database: Database, job_id: int) -> int:
    """Close the upload and cancel the pending batches, including leased ones. Return their review count."""
    with database.begin_transaction(job_id, exclusive=True) as connection:
        unfinished = jobs.update().filter_by(id=job_id, finished_at=None)
        if not connection.execute(unfinished.values(cancelled_at=Now())).rowcount:
            return 0
        count = _change_batch_states(connection, job_id, "open", "cancelled")
        update_job_counts(connection, job_id, uploading=False, cancelled=count)
    return count


def retry_job(database: Database, job_id: int) -> int:
    """Requeue the job's cancelled and crashed reviews, and return their count."""
    with database.begin_transaction(job_id, exclusive=True) as connection:
        cancelled = _change_batch_states(connection, job_id, "cancelled", "open")
        crashed = _change_batch_states(connection, job_id, "crashed", "open")
        if crashed:
            connection.execute(outcomes.delete().filter_by(job_id=job_id, reason=Reason.CRASHED.value))
        if cancelled or crashed:
            connection.execute(jobs.update().filter_by(id=job_id).values(cancelled_at=None))
            update_job_counts(connection, job_id, cancelled=-cancelled, rejected=-crashed)
    return cancelled + crashed


def release_key(database: Database, source: str | None, key: str, *, keep_if_intact: bool = False) -> int | None:
    """Detach `key` from its job, so that it can start a new one.

    With `keep_if_intact`, a job with no cancellation and no forgotten review keeps the key, and its id is returned.
    """
    key_filter = {"source": source or "", "key": key}
    release = jobs.update().filter_by(**key_filter).values(key=None)
    if keep_if_intact:
        release = release.where(sa.or_(jobs.c.cancelled_at.is_not(None), jobs.c.forgotten > 0))
    with database.open_connection() as connection:
        connection.execute(release)
        return connection.execute(sa.select(jobs.c.id).filter_by(**key_filter)).scalar()


def _change_batch_states(connection: sa.Connection, job_id: int, old_state: str, new_state: str) -> int:
    """Move the job's batches between states, revoking their leases. Return their review count."""
    update = batches.update().filter_by(job_id=job_id, state=old_state).values(state=new_state, attempts=0, **UNLEASED)
    return sum(connection.scalars(update.returning(batches.c.size)))
