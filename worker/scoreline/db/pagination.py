"""Cursor pagination of a job's results. A page ends before the first pending review, and skips deleted positions."""

import sqlalchemy as sa

from scoreline.db import results
from scoreline.db.database import Database
from scoreline.db.jobs import Status
from scoreline_schema.batch_codec import decode_batch
from scoreline_schema.tables import batches, outcomes, payloads


def read_page(database: Database, job: Status, after: int, limit: int) -> tuple[results.Page, int]:
    """Return up to `limit` results after the position `after`, and the cursor for the next page."""
    with database.open_connection() as connection:
        # Read before the outcomes, so that a batch that commits in between is not mistaken for a gap.
        first_pending = _find_first_pending(connection, job.id, after) if job.pending else None
        end = min(job.submitted, first_pending - 1) if first_pending else job.submitted
        is_after_cursor = sa.and_(outcomes.c.job_id == job.id, outcomes.c.position > after)
        first = connection.scalar(sa.select(sa.func.min(outcomes.c.position)).where(is_after_cursor))
        if first is None or first > end:
            return {}, max(after, end)
    _, span = next(results.split_into_spans(database, job.id, first - 1, min(limit, end - first + 1)))
    return results.fetch_page(database, job.id, first - 1, span), first - 1 + span


def _find_first_pending(connection: sa.Connection, job_id: int, after: int) -> int | None:
    """Return the first pending position above `after`.

    Original batch ids increase with position, so the parts of a split batch are read together.
    """
    original_id = sa.func.coalesce(batches.c.split_from, batches.c.id)
    is_pending = sa.and_(batches.c.job_id == job_id, batches.c.state == "open")
    for batch_id in connection.scalars(sa.select(original_id).where(is_pending).distinct().order_by(original_id)).all():
        heads = connection.scalars(sa.select(payloads.c.head).join(batches).where(is_pending, original_id == batch_id))
        if positions := [position for head in heads for position in decode_batch(head)[0].tolist() if position > after]:
            return int(min(positions))
    return None
