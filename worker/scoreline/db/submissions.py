"""Creates jobs and appends reviews to them. A review is accepted when its `append_batch` transaction commits."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa

from scoreline.db.batches import store_batch
from scoreline.db.database import Database
from scoreline.db.jobs import update_job_counts
from scoreline.db.leases import LEASE_SECONDS
from scoreline.db.prepared import PreparedStatement
from scoreline.errors import InputError, JobError, KeyConflictError
from scoreline.validation import sanitize_text
from scoreline_schema.batch_codec import compute_digest
from scoreline_schema.review import Reviews
from scoreline_schema.sql_time import Now
from scoreline_schema.tables import batch_digests, jobs

# A source and a key share one index entry, which holds about 2,700 bytes.
MAX_NAME_BYTES = 1_000
# Scoring a job this small costs no more than claiming it, so it may precede even high-priority bulk work.
_FEW_REVIEWS_LIMIT = 100


_INSERT_BATCH_DIGEST = PreparedStatement(batch_digests.insert())

# An input source's own writes, which commit with a batch. The arguments are the connection, the number of preceding
# reviews, and the batch's size.
TransactionHook = Callable[[sa.Connection, int, int], None]


class PriorityClass(IntEnum):
    """Stored in scoreline_batches.lane. Lower values are claimed first."""

    FEW_REVIEWS = 0
    HIGH = 1
    SINGLE_BATCH = 2
    BULK = 3


@dataclass(frozen=True)
class JobOptions:
    key: str | None = None
    source: str | None = None
    priority: str = "normal"
    keep_text: bool = False
    shadow: bool = False  # scored normally, but excluded from scoreline_latest

    def __post_init__(self) -> None:
        for field, name in (("key", self.key), ("source", self.source)):
            if name is None:
                continue
            if (
                not isinstance(name, str)
                or not name
                or sanitize_text(name) != name
                or len(name.encode()) > MAX_NAME_BYTES
            ):
                raise InputError(f"A {field} must be text of 1 to {MAX_NAME_BYTES:,} bytes, with no NUL.")
        if re.fullmatch(r"job:\d+", self.source or ""):
            raise InputError(
                f'Sources such as "{self.source}" are reserved for jobs without a source. Choose another name.'
            )
        if self.priority not in ("normal", "high"):
            raise InputError(f'The priority must be "normal" or "high", not {self.priority!r:.50}.')
        for field in "keep_text", "shadow":
            if not isinstance(getattr(self, field), bool):
                raise InputError(f"{field} must be true or false, not {getattr(self, field)!r:.50}.")


class BatchDigest(NamedTuple):
    size: int
    digest: bytes


@dataclass(frozen=True)
class JobWriter:
    """One submitter's handle on a job. If several share a job, the first to append at an offset wins."""

    database: Database
    job_id: int
    options: JobOptions
    is_stream_job: bool = False

    def get_batch_digest(self, offset: int) -> BatchDigest | None:
        """Return the size and digest of the accepted batch at `offset`, if there is one."""
        query = sa.select(batch_digests.c.size, batch_digests.c.digest).filter_by(job_id=self.job_id, start=offset)
        with self.database.open_connection() as connection:
            row = connection.execute(query).first()
        return BatchDigest(*row) if row else None

    def append_batch(
        self, offset: int, reviews: Reviews, *, is_last: bool, hook: TransactionHook | None = None
    ) -> bool:
        """Append `reviews` at `offset`. Return False if the job already has more than `offset` reviews.

        Also returns True if `reviews` is empty and the job has already ended at `offset`.
        """
        with self.database.begin_transaction(self.job_id) as connection:
            if self.append_in_transaction(connection, offset, reviews, is_last=is_last):
                if hook:
                    hook(connection, offset, len(reviews))
                return True
            connection.exec_driver_sql("ROLLBACK")
            job = connection.execute(sa.select(jobs).filter_by(id=self.job_id)).one()
        if job.submitted > offset or (job.submitted == offset and not reviews):
            return bool(job.submitted == offset)
        if job.cancelled_at:
            raise JobError(f"Job {self.job_id} was cancelled, so it takes no more reviews. Submit them as a new job.")
        raise self.build_conflict_error(f"it ended after {job.submitted:,} reviews, and there are more now")

    def append_in_transaction(self, connection: sa.Connection, offset: int, reviews: Reviews, *, is_last: bool) -> bool:
        """Like `append_batch`, but in the caller's transaction. The caller must roll back if this returns False."""
        if reviews:
            positions = np.arange(offset + 1, offset + 1 + len(reviews))
            priority_class = self._choose_priority_class(
                len(reviews), is_standalone=self.is_stream_job or (is_last and not offset)
            )
            store_batch(connection, self.job_id, positions, reviews, lane=priority_class.value)
        # After the slow payload write, so that the lock on the job's row blocks workers' commits only briefly.
        if not update_job_counts(
            connection, self.job_id, expected_submitted=offset, uploading=not is_last, submitted=len(reviews)
        ):
            return False
        if reviews and self.options.key is not None:
            _INSERT_BATCH_DIGEST(
                connection, job_id=self.job_id, start=offset, size=len(reviews), digest=compute_digest(reviews)
            )
        return True

    def renew_lease(self, seconds: float = LEASE_SECONDS) -> None:
        """Set the upload's lease to expire `seconds` from now. With 0, the job becomes `incomplete`."""
        still_open = jobs.update().filter_by(id=self.job_id).where(jobs.c.uploading_until.is_not(None))
        with self.database.open_connection() as connection:
            connection.execute(still_open.values(uploading_until=Now(seconds)))

    def build_conflict_error(self, difference: str) -> KeyConflictError:
        return KeyConflictError(
            f'The key "{self.options.key}" belongs to job {self.job_id}, but {difference}. '
            "Use another key for a new job."
        )

    def _choose_priority_class(self, review_count: int, *, is_standalone: bool) -> PriorityClass:
        """`is_standalone` means that no further batch of the job follows immediately."""
        if is_standalone and review_count <= _FEW_REVIEWS_LIMIT:
            return PriorityClass.FEW_REVIEWS
        if self.options.priority == "high":
            return PriorityClass.HIGH
        return PriorityClass.SINGLE_BATCH if is_standalone else PriorityClass.BULK


def open_job_writer(
    database: Database,
    options: JobOptions,
    model_id: str,
    *,
    is_model_explicit: bool = False,
    is_stream_job: bool = False,
    all_reviews: Reviews | None = None,
) -> tuple[JobWriter, bool]:
    """Create a job, or find the one with the same source and key. Return its writer and whether it is new.

    If `all_reviews` is given, a new job accepts them and closes in the same transaction.
    """
    key_filter = {"source": options.source or "", "key": options.key}
    fixed_options: dict[str, Any] = {"priority": options.priority, "keep_text": options.keep_text}
    values = {
        **key_filter,
        **fixed_options,
        "shadow": options.shadow,
        "model_id": model_id,
        "model_chosen": is_model_explicit,
        "feed": is_stream_job,
    }
    with database.begin_transaction() as connection:
        for (job_id,) in _build_job_insert(database.insert, tuple(values))(connection, **values):
            writer = JobWriter(database, job_id, options, is_stream_job)
            if all_reviews is not None:
                writer.append_in_transaction(connection, 0, all_reviews, is_last=True)
            return writer, True
        job = connection.execute(sa.select(jobs).filter_by(**key_filter)).one()
    writer = JobWriter(database, job.id, options)
    if job.shadow != options.shadow:
        raise writer.build_conflict_error("that is a shadow job" if job.shadow else "that is not a shadow job")
    # Otherwise the job keeps its model, even if the active one has changed.
    if is_model_explicit or job.model_chosen:
        fixed_options["model_id"] = model_id
    for option, value in fixed_options.items():
        if getattr(job, option) != value:
            raise writer.build_conflict_error(
                f"its {option.removesuffix('_id')} is {getattr(job, option)}, not {value}"
            )
    writer.renew_lease()
    return writer, False


def load_open_stream_jobs(
    database: Database, model_id: str, max_age_seconds: float
) -> dict[JobOptions, tuple[JobWriter, int]]:
    """Return the stream's open jobs, each with its review count.

    Jobs that are older than `max_age_seconds`, or whose model is not `model_id`, are closed instead.
    """
    current = sa.and_(jobs.c.model_id == model_id, jobs.c.created_at > Now(-max_age_seconds)).label("current")
    query = sa.select(jobs, current).where(jobs.c.feed == sa.true(), jobs.c.uploading_until.is_not(None))
    stream_jobs = {}
    with database.open_connection() as connection:
        for job in connection.execute(query).all():
            options = JobOptions(source=job.source, keep_text=job.keep_text)
            if job.current:
                stream_jobs[options] = JobWriter(database, job.id, options, is_stream_job=True), job.submitted
            else:
                update_job_counts(connection, job.id, uploading=False)
    return stream_jobs


def append_stream_batches(
    database: Database, batches: Sequence[tuple[JobWriter, int, Reviews]], hook: Callable[[sa.Connection], None]
) -> bool:
    """Run `hook` and append each (writer, offset, reviews), in one transaction.

    Roll back and return False if a job is closed or does not have `offset` reviews.
    """
    with database.begin_transaction(*dict.fromkeys(writer.job_id for writer, _, _ in batches)) as connection:
        hook(connection)
        for writer, offset, reviews in batches:
            if not writer.append_in_transaction(connection, offset, reviews, is_last=False):
                connection.exec_driver_sql("ROLLBACK")
                return False
    return True


@cache
def _build_job_insert(insert: Callable[[sa.Table], Any], columns: tuple[str, ...]) -> PreparedStatement:
    parameters = {name: sa.bindparam(name, type_=jobs.c[name].type) for name in columns}
    # Checking first keeps a resubmission from consuming a job id.
    key_exists = sa.exists().where(jobs.c.source == parameters["source"], jobs.c.key == parameters["key"])
    row = sa.select(*parameters.values(), Now(LEASE_SECONDS)).where(~key_exists)
    statement: sa.Insert = insert(jobs).from_select([*columns, "uploading_until"], row).on_conflict_do_nothing()
    return PreparedStatement(statement.returning(jobs.c.id))
