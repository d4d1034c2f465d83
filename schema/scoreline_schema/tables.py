"""The private tables. Users query the views instead. Every change here needs a migration."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB

from scoreline_schema.sql_time import Now, UtcDateTime

# The Alembic revision of the latest migration.
REVISION = "0001"
VERSION_TABLE = "scoreline_schema_version"

# SQLite auto-increments a primary key only if its type is exactly INTEGER.
_RowId = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
JsonText = sa.Text().with_variant(JSONB(), "postgresql")

metadata = sa.MetaData(
    naming_convention={
        "pk": "%(table_name)s_pkey",
        "fk": "%(table_name)s_%(column_0_name)s_fkey",
        "uq": "%(table_name)s_%(column_0_N_name)s_key",
        "ck": "%(table_name)s_%(constraint_name)s_check",
    }
)


def _build_partial_index_options(condition: str) -> dict[str, Any]:
    """Return the `sa.Index` keyword arguments that restrict an index to `condition` in both dialects."""
    return {"postgresql_where": sa.text(condition), "sqlite_where": sa.text(condition)}


# Database-wide state, in a single row.
database_state = sa.Table(
    "scoreline_ledger",
    metadata,
    sa.Column("identity", sa.Text, primary_key=True),  # a random id, also stored in Redis to pair the two servers
    sa.Column("model_id", sa.ForeignKey("scoreline_models.id")),  # the active model; NULL means the bundled one
    sa.Column("previous_model_id", sa.Text),  # the rollback target
)

models = sa.Table(
    "scoreline_models",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),  # a hash of the model's files
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("labels", sa.JSON().with_variant(JSONB(), "postgresql"), nullable=False),
    sa.Column("bytes_per_second", sa.Double, nullable=False),
    sa.Column("added_at", UtcDateTime, nullable=False, server_default=Now()),
    sa.Column("retired_at", UtcDateTime),
)

model_files = sa.Table(
    "scoreline_model_files",
    metadata,
    sa.Column("model_id", sa.ForeignKey(models.c.id), primary_key=True),
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("part", sa.Integer, primary_key=True),  # chunk index within the file
    sa.Column("data", sa.LargeBinary, nullable=False),
)

# The view scoreline_jobs derives a job's state from `cancelled_at`, `finished_at` and `uploading_until`.
jobs = sa.Table(
    "scoreline_submissions",
    metadata,
    sa.Column("id", _RowId, primary_key=True),
    sa.Column("source", sa.Text, nullable=False),  # the namespace of review ids; empty if none was specified
    sa.Column("key", sa.Text),  # idempotency key
    sa.Column("model_id", sa.ForeignKey(models.c.id), nullable=False),
    sa.Column("model_chosen", sa.Boolean, nullable=False),  # true if the submitter specified the model
    sa.Column("priority", sa.Text, nullable=False),
    sa.Column("keep_text", sa.Boolean, nullable=False),
    sa.Column("feed", sa.Boolean, nullable=False, server_default=sa.false()),  # a stream job: any worker appends
    sa.Column("shadow", sa.Boolean, nullable=False, server_default=sa.false()),  # excluded from scoreline_latest
    # Review counts. `forgotten` counts erased reviews.
    *(
        sa.Column(count, sa.BigInteger, nullable=False, server_default="0")
        for count in ("submitted", "scored", "rejected", "cancelled", "forgotten")
    ),
    sa.Column("uploading_until", UtcDateTime),  # expiry of the submitter's lease; NULL once closed
    sa.Column("created_at", UtcDateTime, nullable=False, server_default=Now()),
    sa.Column("cancelled_at", UtcDateTime),
    sa.Column("finished_at", UtcDateTime),
    sa.UniqueConstraint("source", "key"),
    sa.Index("scoreline_submissions_uploading", "feed", **_build_partial_index_options("uploading_until IS NOT NULL")),
    sa.CheckConstraint("priority IN ('normal', 'high')", "priority"),
    sa.CheckConstraint("scored + rejected + cancelled + forgotten <= submitted", "total"),
    sa.CheckConstraint("scored >= 0 AND rejected >= 0 AND cancelled >= 0 AND forgotten >= 0", "counts"),
    sqlite_autoincrement=True,
)

# The digest of each batch of a job with an idempotency key, to verify a resubmission after the text is deleted.
batch_digests = sa.Table(
    "scoreline_receipts",
    metadata,
    sa.Column("job_id", sa.ForeignKey(jobs.c.id, ondelete="CASCADE"), primary_key=True),
    sa.Column("start", sa.BigInteger, primary_key=True),  # offset of the batch's first review within the job
    sa.Column("size", sa.Integer, nullable=False),  # review count
    sa.Column("digest", sa.LargeBinary, nullable=False),
)

# The work queue. A batch's row is deleted in the transaction that commits its outcomes.
batches = sa.Table(
    "scoreline_batches",
    metadata,
    sa.Column("id", _RowId, primary_key=True),
    sa.Column("job_id", sa.ForeignKey(jobs.c.id), nullable=False),
    sa.Column("split_from", sa.BigInteger),  # id of the original batch, if this one was split from it
    sa.Column("size", sa.Integer, nullable=False),  # review count
    sa.Column("lane", sa.SmallInteger, nullable=False),  # priority class; lower values are claimed first
    sa.Column("state", sa.Text, nullable=False, server_default="open"),  # other states need `scoreline retry`
    sa.Column("attempts", sa.Integer, nullable=False, server_default="0"),
    sa.Column("holder", sa.Text),  # lease owner: the id of the process that claimed the batch
    sa.Column("lease", sa.BigInteger),  # fencing token: random, and regenerated by each claim
    sa.Column("leased_until", UtcDateTime),
    sa.Column("error", sa.Text),  # the error with which a worker last released the lease
    sa.Column("created_at", UtcDateTime, nullable=False, server_default=Now()),
    sa.CheckConstraint("state IN ('open', 'cancelled', 'crashed')", "state"),
    sa.Index("scoreline_batches_turn", "lane", "id", **_build_partial_index_options("state = 'open'")),  # claim order
    sa.Index("scoreline_batches_job", "job_id"),
    sqlite_autoincrement=True,
)

# The reviews of each batch, in the format of `scoreline_schema.batch_codec`.
payloads = sa.Table(
    "scoreline_payloads",
    metadata,
    sa.Column("batch_id", _RowId, sa.ForeignKey(batches.c.id, ondelete="CASCADE"), primary_key=True),
    sa.Column("head", sa.LargeBinary, nullable=False),  # everything except the text bytes
    sa.Column("body", sa.LargeBinary, nullable=False),  # the concatenated texts
)

# Inserting random ids into a B-tree is slow once the index exceeds memory. On PostgreSQL, the index on review ids is
# therefore prefixed with a segment number that increases over time: inserts touch only the newest segment, and a
# lookup probes every segment.
# SQLite does not use this table. It has no hash join, so scoreline_latest probes the index for every row. There,
# `outcomes.segment` is a hash of the source, which separates the rows of different sources that share a review id.
segments = sa.Table("scoreline_segments", metadata, sa.Column("id", sa.Integer, primary_key=True))

# One row per review: a score, or a rejection if `reason` is set. A foreign key would cost one query per inserted row.
outcomes = sa.Table(
    "scoreline_outcomes",
    metadata,
    sa.Column("job_id", sa.BigInteger, primary_key=True),
    sa.Column("position", sa.BigInteger, primary_key=True),
    sa.Column("accepted", sa.BigInteger, nullable=False),  # id of the original batch, which gives the submission order
    sa.Column("scored_at", UtcDateTime, nullable=False, server_default=Now()),
    sa.Column("segment", sa.Integer, nullable=False),
    sa.Column("review_id", sa.Text().with_variant(sa.Text(collation="C"), "postgresql"), nullable=False),
    sa.Column("label", sa.Text),
    sa.Column("probability", sa.Double),
    sa.Column("version", sa.BigInteger),
    sa.Column("truncated", sa.Boolean),  # NULL means false
    sa.Column("probabilities", JsonText),  # NULL for a binary model, where it is derived from `probability`
    sa.Column("metadata", JsonText),
    sa.Column("text", sa.Text),
    sa.Column("reason", sa.Text),
    sa.Column("detail", sa.Text),
    sa.Index("scoreline_outcomes_review", "segment", "review_id").ddl_if(dialect="postgresql"),
    # Descending order keeps scoreline_latest from taking quadratic time on a review id with many versions.
    sa.Index(
        "scoreline_outcomes_versions", "review_id", "segment", sa.text("accepted DESC"), sa.text("position DESC")
    ).ddl_if(dialect="sqlite"),
    sa.Index("scoreline_outcomes_rejected", "job_id", "reason", **_build_partial_index_options("reason IS NOT NULL")),
)

# The next two tables aggregate each job's outcomes for the dashboard. They are updated in the same transaction.
score_histogram = sa.Table(
    "scoreline_tallies",
    metadata,
    sa.Column("job_id", sa.BigInteger, primary_key=True),
    sa.Column("name", sa.Text, primary_key=True),  # a label or a rejection reason
    sa.Column("bin", sa.SmallInteger, primary_key=True),  # probability bin; -1 for a rejection
    sa.Column("reviews", sa.BigInteger, nullable=False),  # review count
)

# A superset of each job's most negative scores.
top_negative_scores = sa.Table(
    "scoreline_extremes",
    metadata,
    sa.Column("job_id", sa.BigInteger, primary_key=True),
    sa.Column("position", sa.BigInteger, primary_key=True),
    sa.Column("label", sa.Text, nullable=False),
    sa.Column("probability", sa.Double, nullable=False),
)

# Monotonic counters of committed reviews, for metrics. Each process increments one shard, to reduce lock contention.
review_counters = sa.Table(
    "scoreline_totals",
    metadata,
    sa.Column("shard", sa.SmallInteger, primary_key=True),
    sa.Column("model_id", sa.Text, primary_key=True),
    sa.Column("kind", sa.Text, primary_key=True),  # "label", "reason" or "shadow"
    sa.Column("name", sa.Text, primary_key=True),  # the label or the rejection reason; empty for "shadow"
    sa.Column("reviews", sa.BigInteger, nullable=False),  # review count
)

# The column layout of a file uploaded over HTTP, so that the job's download has the same columns.
source_file_layouts = sa.Table(
    "scoreline_origins",
    metadata,
    sa.Column("job_id", sa.ForeignKey(jobs.c.id, ondelete="CASCADE"), primary_key=True),
    sa.Column("file_name", sa.Text),
    sa.Column("layout", sa.JSON, nullable=False),  # pairs of a column name and the review field that stores it
)

# Worker heartbeats.
workers = sa.Table(
    "scoreline_workers",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("device", sa.Text, nullable=False),
    sa.Column("processes", sa.Integer, nullable=False),
    sa.Column("started_at", UtcDateTime, nullable=False, server_default=Now()),
    sa.Column("seen_at", UtcDateTime, nullable=False, server_default=Now()),  # time of the last heartbeat
    sa.Column("model_id", sa.Text),  # the model of the most recent batch
    sa.Column("rate", sa.Double, nullable=False, server_default="0"),  # recent throughput, in reviews per second
    sa.Column("seconds", sa.JSON),  # cumulative seconds by pipeline stage
)

# Exclusive leases on inputs: a Redis stream, a Celery queue, an SQL query or a file.
consumer_leases = sa.Table(
    "scoreline_readers",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("holder", sa.Text, nullable=False),  # lease owner
    sa.Column("leased_until", UtcDateTime, nullable=False),
)

# Fingerprints of consumed input records, for deduplication. Each row is committed in the same transaction as its batch.
consumed_fingerprints = sa.Table(
    "scoreline_marks",
    metadata,
    sa.Column("id", _RowId, primary_key=True),
    sa.Column("reader", sa.Text, nullable=False),  # the consumer's name
    sa.Column("low", sa.BigInteger, nullable=False),  # for a stream, the timestamp of the first entry id
    sa.Column("high", sa.BigInteger, nullable=False),  # for a stream, the timestamp of the last entry id
    sa.Column("fingerprints", sa.LargeBinary, nullable=False),  # 64-bit hashes, little-endian
    sa.Column("created_at", UtcDateTime, nullable=False, server_default=Now()),
    sa.Index("scoreline_marks_range", "reader", "high"),
)

POSTGRESQL_TUNING = (
    # Disable TOAST compression: payloads are already compressed, and a second attempt would cost more than scoring.
    "ALTER TABLE scoreline_payloads ALTER head SET STORAGE EXTERNAL, ALTER body SET STORAGE EXTERNAL",
    "ALTER TABLE scoreline_model_files ALTER data SET STORAGE EXTERNAL",
    # Without statistics, the planner estimates thousands of segments and scans the review id index in full.
    "ANALYZE scoreline_segments",
)
