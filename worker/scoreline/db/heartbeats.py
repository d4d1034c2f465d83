"""Worker heartbeats, and termination of the transactions of stalled processes."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from scoreline.db.database import ADVISORY_LOCK_CLASS, WORKER_APPLICATION_NAME, Database
from scoreline.db.leases import LEASE_SECONDS
from scoreline_schema.sql_time import Epoch, Now
from scoreline_schema.tables import models, workers

NO_WORKER_MESSAGE = "No worker is running. Start one with `scoreline worker`."
# A worker without a heartbeat for this long counts as dead. Each sends about one per second.
HEARTBEAT_TIMEOUT_SECONDS = 10

# A process that is suspended inside a transaction keeps its locks, and no PostgreSQL timeout ends a stalled COPY. A
# submitter may only have a slow connection, so it is terminated only if it blocks another session. PgBouncer may append
# " - ADDRESS" to application_name, and leaves the name on the session for the next client that sets none. So the
# transaction must also hold a lock that only scoreline takes.
_TERMINATE_STALLED = sa.text(f"""
    SELECT pg_terminate_backend(pid)
    FROM pg_stat_activity activity, split_part(application_name, ' - ', 1) AS application
    WHERE datname = current_database() AND usename = current_user AND wait_event_type = 'Client'
      AND xact_start < statement_timestamp() - make_interval(secs => :lease)
      AND (application = :worker OR application = 'scoreline' AND pid IN (
          SELECT unnest(pg_blocking_pids(pid)) FROM pg_stat_activity WHERE wait_event_type = 'Lock'))
      AND (SELECT bool_or(locktype = 'advisory' AND classid = {ADVISORY_LOCK_CLASS}
                          OR relname IN ('scoreline_payloads', 'scoreline_model_files')
                          OR starts_with(relname, 'scoreline_') AND mode <> 'AccessShareLock')
           FROM pg_locks LEFT JOIN pg_class ON pg_class.oid = relation WHERE pg_locks.pid = activity.pid)
""").bindparams(lease=LEASE_SECONDS, worker=WORKER_APPLICATION_NAME)


def record_heartbeat(database: Database, name: str, device: str, processes: int, **activity: object) -> None:
    """Upsert the worker's row. `activity` holds further columns of scoreline_workers."""
    values = {"device": device, "processes": processes, "seen_at": Now(), **activity}
    upsert = (
        database.insert(workers).values(name=name, **values).on_conflict_do_update(index_elements=["name"], set_=values)
    )
    with database.open_connection() as connection:
        connection.execute(upsert)


def deregister_worker(database: Database, name: str) -> None:
    """Delete this worker's row, and those with no heartbeat for a day."""
    with database.open_connection() as connection:
        connection.execute(workers.delete().where(sa.or_(workers.c.name == name, workers.c.seen_at < Now(-86_400))))


def list_live_workers(database: Database) -> Sequence[sa.Row[Any]]:
    with database.open_connection() as connection:
        return connection.execute(
            sa.select(workers).where(workers.c.seen_at > Now(-HEARTBEAT_TIMEOUT_SECONDS)).order_by("name")
        ).all()


def list_recent_workers(database: Database, max_age_seconds: float) -> Sequence[sa.Row[Any]]:
    """Return the workers with a heartbeat in the last `max_age_seconds`, with `model_name` and `silent_seconds`."""
    heartbeat_age = (Epoch(Now()) - Epoch(workers.c.seen_at)).label("silent_seconds")
    query = sa.select(workers, models.c.name.label("model_name"), heartbeat_age).where(
        workers.c.seen_at > Now(-max_age_seconds)
    )
    with database.open_connection() as connection:
        return connection.execute(
            query.outerjoin(models, models.c.id == workers.c.model_id).order_by(workers.c.name)
        ).all()


def terminate_stalled_transactions(database: Database) -> int:
    """Terminate the sessions that have stalled in a transaction for longer than a lease. Return their number."""
    if not database.is_postgresql:
        return 0
    with database.open_connection() as connection:
        return len(connection.execute(_TERMINATE_STALLED).all())
