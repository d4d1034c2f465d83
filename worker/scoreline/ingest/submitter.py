"""The single submission path: every input source passes its validated reviews to a `Submitter`.

A review is accepted when the transaction that stores its batch commits. Redis only wakes the workers afterwards.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple, Self

from scoreline.db.database import Connection, Database, retry_on_outage
from scoreline.db.leases import auto_renew_lease
from scoreline.db.models import ModelRecord
from scoreline.db.submissions import (
    BatchDigest,
    JobOptions,
    JobWriter,
    TransactionHook,
    append_stream_batches,
    load_open_stream_jobs,
    open_job_writer,
)
from scoreline.errors import KeyConflictError, ScorelineError
from scoreline.ingest.batching import BatchSplitter, compute_batch_limit
from scoreline.registry.resolver import ModelReference, resolve_model
from scoreline.settings import Settings
from scoreline_schema.batch_codec import compute_digest
from scoreline_schema.review import Reviews

if TYPE_CHECKING:
    from scoreline.broker.redis_broker import Broker

# With random review ids, each commit on SQLite rewrites much of the id index, so long jobs use larger batches there.
_SQLITE_BATCH_SCALE = 4


class AcceptedBatch(NamedTuple):
    """A committed batch. A resumed job also reports the batches that an earlier submission committed."""

    job_id: int
    submitted_count: int  # reviews in the job, up to and including this batch


class StreamJobs(NamedTuple):
    """The long-running jobs that the Redis stream appends to, and their model."""

    model: ModelRecord
    open_jobs: dict[JobOptions, tuple[JobWriter, int]]  # each with its review count


class Submitter:
    """Stores reviews in the database as batches, and wakes workers through the broker if there is one.

    Thread-safe. It connects on first use.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._database = Database(settings.database_url)

    def submit_job(self, chunks: Iterable[Reviews], options: JobOptions, model: ModelReference = None) -> int:
        """Run `submit_batches` to completion, and return the job id."""
        [last_batch] = deque(self.submit_batches(chunks, options, model), maxlen=1)
        return last_batch.job_id

    def submit_batches(
        self,
        chunks: Iterable[Reviews],
        options: JobOptions,
        model: ModelReference = None,
        hook: TransactionHook | None = None,
    ) -> Generator[AcceptedBatch]:
        """Store `chunks` as one job, yielding after each batch commits, and at least once.

        If `options.key` names an existing job, its stored batches are compared with the input and only the remainder
        is appended. `hook` runs in each batch's transaction.

        Wrap the generator in `contextlib.closing`: it renews the job's lease until it is closed, and closing it early
        marks the job incomplete.
        """
        self._check_broker_identity()
        model_record = resolve_model(self.database, model, options)
        splitter = self._create_splitter(chunks, model_record)
        # Read before the job exists, so that unreadable input creates none.
        first_batch = splitter.read_batch(look_ahead=True)

        # An input that fits in one batch is stored in the transaction that creates its job.
        only_batch = first_batch if splitter.exhausted and hook is None else None
        writer, is_new_job = open_job_writer(
            self.database, options, model_record.id, is_model_explicit=model is not None, all_reviews=only_batch
        )
        if is_new_job and only_batch is not None:
            self._wake_worker()
            yield AcceptedBatch(writer.job_id, len(only_batch))
            return

        splitter.unread_reviews(first_batch)
        try:
            with auto_renew_lease(writer.renew_lease):
                for submitted_count in _append_batches(writer, splitter, hook, is_resuming=not is_new_job):
                    self._wake_worker()
                    yield AcceptedBatch(writer.job_id, submitted_count)
        except BaseException as error:
            # Expire the lease, which marks the job incomplete. After a key conflict, the job is another submitter's.
            if not isinstance(error, KeyConflictError):
                with suppress(ScorelineError):  # during an outage, the lease expires by itself
                    writer.renew_lease(seconds=0)
            raise

    def load_stream_jobs(self, max_age_seconds: float) -> StreamJobs:
        """Return the open stream jobs. Those older than `max_age_seconds`, or not on the active model, are closed."""
        model_record = resolve_model(self.database, None)
        return StreamJobs(model_record, load_open_stream_jobs(self.database, model_record.id, max_age_seconds))

    def submit_to_stream_jobs(
        self,
        stream_jobs: StreamJobs,
        groups: Sequence[tuple[JobOptions, Iterable[Reviews]]],
        hook: Callable[[Connection], None],
    ) -> bool:
        """Append each group of chunks to the stream job with its options, in one transaction that also runs `hook`.

        Returns False, having stored nothing, if one of the jobs was closed: reload `stream_jobs` and retry. Raises if
        Redis is unreachable, because the caller may delete entries only from a Redis that serves this database.
        """
        if self.broker:
            self.broker.verify_identity()
        model_record, open_jobs = stream_jobs
        batches: list[tuple[JobWriter, int, Reviews]] = []
        review_counts: dict[JobOptions, int] = {}
        for options, chunks in groups:
            if options not in open_jobs:
                writer, _ = open_job_writer(self.database, options, model_record.id, is_stream_job=True)
                open_jobs[options] = writer, 0
            writer, stored_count = open_jobs[options]
            offset = review_counts.get(options, stored_count)
            splitter = BatchSplitter(chunks, compute_batch_limit(model_record.bytes_per_second))
            while reviews := splitter.read_batch():
                batches.append((writer, offset, reviews))
                offset += len(reviews)
            review_counts[options] = offset
        if batches and not append_stream_batches(self.database, batches, hook):
            return False
        for options, review_count in review_counts.items():
            open_jobs[options] = open_jobs[options][0], review_count
        if self.broker:
            self.broker.wake_workers(1)
        return True

    @property
    def database(self) -> Database:
        """The first access connects, and creates the schema if it is missing."""
        _ = self.database_identity
        return self._database

    @cached_property
    def broker(self) -> Broker | None:
        """None if `settings.broker_url` is not set, in which case redis-py is never imported."""
        if self.settings.broker_url is None:
            return None
        from scoreline.broker.redis_broker import Broker

        return Broker(self.settings.broker_url, self.database_identity)

    @cached_property
    def database_identity(self) -> str:
        """The database's unique id at the first connection. Redis stores it, to detect a mismatched pair of URLs."""
        return self._database.prepare_schema()

    def close(self) -> None:
        self._database.close()
        if broker := self.__dict__.get("broker"):  # `self.broker` would connect
            broker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _create_splitter(self, chunks: Iterable[Reviews], model_record: ModelRecord) -> BatchSplitter:
        scale = 1 if self.database.is_postgresql else _SQLITE_BATCH_SCALE
        bytes_per_second = model_record.bytes_per_second
        return BatchSplitter(
            chunks, compute_batch_limit(bytes_per_second), compute_batch_limit(bytes_per_second, scale)
        )

    def _check_broker_identity(self) -> None:
        """Raise `WrongServerError` if Redis serves another database. An unreachable Redis is only logged."""
        if self.broker:
            self.broker.try_verify_identity()

    def _wake_worker(self) -> None:
        if self.broker:
            self.broker.try_wake_workers(1)


def _append_batches(
    writer: JobWriter, splitter: BatchSplitter, hook: TransactionHook | None, *, is_resuming: bool
) -> Iterator[int]:
    """Append each batch to the job, and yield the number of input reviews that the job then has.

    While `is_resuming`, the batches that the job already has are verified against their digests and skipped.
    """
    offset, is_complete = 0, False
    while not is_complete:
        if is_resuming and (stored_batch := retry_on_outage(partial(writer.get_batch_digest, offset))):
            _verify_stored_batch(writer, offset, splitter.read_reviews(stored_batch.size), stored_batch)
            offset += stored_batch.size
        else:
            reviews = splitter.read_batch()
            is_appended = _append_batch(writer, offset, reviews, hook, is_last=splitter.exhausted)
            # A job without a key has no other submitter. If it is past `offset`, then an attempt at this batch
            # committed, and its reply was lost.
            if is_appended or writer.options.key is None:
                offset += len(reviews)
                is_complete, is_resuming = splitter.exhausted, False
            elif is_resuming and not retry_on_outage(partial(writer.get_batch_digest, offset)):
                raise writer.build_conflict_error("that job was deleted or modified during this submission")
            else:  # another submitter, or an attempt whose reply was lost, stored a batch at `offset`
                splitter.unread_reviews(reviews)
                is_resuming = True
        yield offset


def _append_batch(
    writer: JobWriter, offset: int, reviews: Reviews, hook: TransactionHook | None, *, is_last: bool
) -> bool:
    """Commit `reviews` after the job's first `offset` reviews. Return False if the job already has more than that."""
    return retry_on_outage(lambda: writer.append_batch(offset, reviews, is_last=is_last, hook=hook))


def _verify_stored_batch(writer: JobWriter, offset: int, reviews: Reviews, stored_batch: BatchDigest) -> None:
    """Raise `KeyConflictError` unless `reviews` are the ones that the job stored at `offset`."""
    if len(reviews) < stored_batch.size:
        raise writer.build_conflict_error(
            f"that job has more than the {offset + len(reviews):,} reviews in this submission"
        )
    if compute_digest(reviews) != stored_batch.digest:
        positions = f"{offset + 1:,} and {offset + stored_batch.size:,}"
        raise writer.build_conflict_error(f"the reviews differ between positions {positions}")
