"""The work queue. A batch is stored, claimed under a lease, and then committed or released."""

import secrets
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from scoreline.db.database import Database
from scoreline.db.lease_owner import is_owner_dead
from scoreline.db.leases import LEASE_SECONDS
from scoreline.db.prepared import PreparedStatement
from scoreline_schema.batch_codec import decode_batch, encode_batch
from scoreline_schema.review import Reviews
from scoreline_schema.sql_time import Now
from scoreline_schema.tables import batches, jobs, payloads

UNLEASED: dict[str, Any] = {"holder": None, "lease": None, "leased_until": None}

# Local scoring builds statements for each job, so the caches must be bounded.
_STATEMENT_CACHE_SIZE = 64

_INSERT_BATCH = PreparedStatement(batches.insert().returning(batches.c.id))
_INSERT_PAYLOAD = PreparedStatement(payloads.insert())
# The columns before the payload must be in the order of `Batch`'s fields.
_SELECT_BATCH_WITH_PAYLOAD = PreparedStatement(
    sa.select(batches.c.attempts, sa.func.coalesce(batches.c.split_from, batches.c.id), batches.c.lane)
    .add_columns(jobs.c.id, jobs.c.source, jobs.c.model_id, jobs.c.keep_text, payloads.c.head, payloads.c.body)
    .select_from(batches.join(jobs).join(payloads))
    .where(batches.c.id == sa.bindparam("batch"))
)


@dataclass(frozen=True)
class Batch:
    id: int
    lease_token: int  # fencing token: only the latest claim can commit
    attempts: int  # including this one; above 1, an earlier lease owner died or stalled
    original_batch_id: int  # differs from `id` if this batch was split from another
    priority_class: int
    job_id: int
    source: str  # empty if the job has no source
    model_id: str
    keep_text: bool
    positions: NDArray[np.int64]
    reviews: Reviews

    @property
    def lease_condition(self) -> sa.ColumnElement[bool]:
        """An SQL condition that matches this batch while its lease token is current."""
        return sa.and_(batches.c.id == self.id, batches.c.lease == self.lease_token)


def store_batch(
    connection: sa.Connection, job_id: int, positions: NDArray[np.int64], reviews: Reviews, **columns: object
) -> None:
    """Insert a batch and its payload. `columns` holds further columns of scoreline_batches."""
    [(batch_id,)] = _INSERT_BATCH(connection, job_id=job_id, size=len(reviews), **columns)
    head, body = encode_batch(positions, reviews)
    _INSERT_PAYLOAD(connection, batch_id=batch_id, head=head, body=body)


def claim_batch(
    database: Database,
    lease_owner: str,
    *,
    job_id: int | None = None,
    excluded_model_ids: Collection[str] = (),
    ignore_priority: bool = False,
) -> Batch | None:
    """Lease the oldest claimable batch of the most urgent priority class or, with `ignore_priority`, of any."""
    statement = _build_claim_statement(job_id, tuple(excluded_model_ids), ignore_priority, database.is_postgresql)
    lease_token = secrets.randbits(63)
    with database.open_connection() as connection:
        while claimed := statement(connection, holder=lease_owner, lease=lease_token):
            # No row if it was just erased.
            for *fields, head, body in _SELECT_BATCH_WITH_PAYLOAD(connection, batch=claimed[0][0]):
                return Batch(claimed[0][0], lease_token, *fields, *decode_batch(head, body))  # type: ignore[call-arg]
    return None


def renew_batch_lease(database: Database, batch: Batch) -> None:
    _update_batches(database, batch.lease_condition, leased_until=Now(LEASE_SECONDS))


def release_leases(database: Database, condition: sa.ColumnElement[bool], error: str | None = None) -> None:
    """Release the leases that match `condition` without counting the attempt, since the batch did not cause it."""
    _update_batches(database, condition, attempts=batches.c.attempts - 1, error=error, **UNLEASED)


def match_lease_owners(lease_owners: Collection[str]) -> sa.ColumnElement[bool]:
    return batches.c.holder.in_(lease_owners)


def expire_owner_leases(database: Database, lease_owner: str) -> None:
    """End the leases of a dead process. Each batch backs off by one second per earlier attempt, up to 60 s."""
    backoff_seconds = sa.case((batches.c.attempts > 60, 60), else_=batches.c.attempts - 1)
    _update_batches(database, match_lease_owners([lease_owner]), **UNLEASED | {"leased_until": Now(backoff_seconds)})


def expire_dead_local_process_leases(database: Database) -> None:
    """End the leases of this host's dead processes, whose supervisor was killed with them."""
    with database.open_connection() as connection:
        lease_owners = connection.scalars(
            sa.select(batches.c.holder).where(batches.c.holder.is_not(None)).distinct()
        ).all()
    for lease_owner in filter(is_owner_dead, lease_owners):
        expire_owner_leases(database, lease_owner)


def count_claimable_batches(database: Database, limit: int, job_id: int | None = None) -> int:
    with database.open_connection() as connection:
        [(count,)] = _build_count_statement(limit, job_id)(connection)
    return int(count)


def get_blocking_error(database: Database, job_id: int | None = None) -> str | None:
    """Return the error with which a worker released a batch that is still claimable, if there is one."""
    errors = _select_claimable(batches.c.error, job_id).where(batches.c.error.is_not(None)).limit(1)
    with database.open_connection() as connection:
        return connection.execute(errors).scalar()


@lru_cache(_STATEMENT_CACHE_SIZE)
def _build_count_statement(limit: int, job_id: int | None) -> PreparedStatement:
    claimable = _select_claimable(batches.c.id, job_id).limit(sa.literal_column(f"{limit:d}")).subquery()
    return PreparedStatement(sa.select(sa.func.count()).select_from(claimable))


@lru_cache(_STATEMENT_CACHE_SIZE)
def _build_claim_statement(
    job_id: int | None, avoid_models: tuple[str, ...], oldest: bool, is_postgresql: bool
) -> PreparedStatement:
    candidates = _select_claimable(batches.c.id, job_id).order_by(*([] if oldest else [batches.c.lane]), batches.c.id)
    if avoid_models:
        candidates = candidates.where(
            ~sa.exists().where(
                jobs.c.id == batches.c.job_id, jobs.c.model_id.in_([sa.literal(model) for model in avoid_models])
            )
        )
    next_id = (
        candidates.limit(sa.literal_column("1")).with_for_update(skip_locked=True).correlate(None).scalar_subquery()
    )
    update = batches.update().where(batches.c.id == next_id).returning(batches.c.id)
    if is_postgresql:  # skip the WAL flush: if a crash loses a claim, the batch is only scored again
        update = update.returning(sa.literal_column("set_config('synchronous_commit', 'off', true)"))
    return PreparedStatement(update.values(leased_until=Now(LEASE_SECONDS), attempts=batches.c.attempts + 1))


def _select_claimable(column: sa.Column[Any], job_id: int | None) -> sa.Select[Any]:
    is_unleased = sa.or_(batches.c.leased_until.is_(None), batches.c.leased_until <= Now())
    query = sa.select(column).where(batches.c.state == sa.literal_column("'open'"), is_unleased)
    return query if job_id is None else query.filter_by(job_id=job_id)


def _update_batches(database: Database, condition: sa.ColumnElement[bool], **values: Any) -> None:
    with database.open_connection() as connection:
        connection.execute(batches.update().where(condition).values(**values))
