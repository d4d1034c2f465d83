"""The ledger."""

import uuid

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import postgresql

from scoreline_schema.clock import Now

revision = "0001"
down_revision = None

SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
JSON_TEXT = sa.Text().with_variant(postgresql.JSONB(), "postgresql")
MOMENT = sa.DateTime(timezone=True)


def upgrade() -> None:
    op.create_table(
        "scoreline_marks",
        sa.Column("id", SERIAL, nullable=False),
        sa.Column("reader", sa.Text(), nullable=False),
        sa.Column("low", sa.BigInteger(), nullable=False),
        sa.Column("high", sa.BigInteger(), nullable=False),
        sa.Column("fingerprints", sa.LargeBinary(), nullable=False),
        sa.Column("created_at", MOMENT, server_default=Now(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("scoreline_marks_pkey")),
    )
    op.create_index("scoreline_marks_range", "scoreline_marks", ["reader", "high"])
    op.create_table(
        "scoreline_models",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("labels", sa.JSON().with_variant(postgresql.JSONB(), "postgresql"), nullable=False),
        sa.Column("bytes_per_second", sa.Double(), nullable=False),
        sa.Column("added_at", MOMENT, server_default=Now(), nullable=False),
        sa.Column("retired_at", MOMENT, nullable=True),
        sa.PrimaryKeyConstraint("id", name=op.f("scoreline_models_pkey")),
    )
    op.create_table(
        "scoreline_outcomes",
        sa.Column("job_id", sa.BigInteger(), nullable=False),
        sa.Column("position", sa.BigInteger(), nullable=False),
        sa.Column("accepted", sa.BigInteger(), nullable=False),
        sa.Column("scored_at", MOMENT, server_default=Now(), nullable=False),
        sa.Column("segment", sa.Integer(), nullable=False),
        sa.Column("review_id", sa.Text().with_variant(sa.Text(collation="C"), "postgresql"), nullable=False),
        sa.Column("label", sa.Text(), nullable=True),
        sa.Column("probability", sa.Double(), nullable=True),
        sa.Column("version", sa.BigInteger(), nullable=True),
        sa.Column("truncated", sa.Boolean(), nullable=True),
        sa.Column("probabilities", JSON_TEXT, nullable=True),
        sa.Column("metadata", JSON_TEXT, nullable=True),
        sa.Column("text", sa.Text(), nullable=True),
        sa.Column("reason", sa.Text(), nullable=True),
        sa.Column("detail", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("job_id", "position", name=op.f("scoreline_outcomes_pkey")),
    )
    op.create_index(
        "scoreline_outcomes_rejected",
        "scoreline_outcomes",
        ["job_id", "reason"],
        postgresql_where=sa.text("reason IS NOT NULL"),
        sqlite_where=sa.text("reason IS NOT NULL"),
    )
    op.create_table(
        "scoreline_readers",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("holder", sa.Text(), nullable=False),
        sa.Column("leased_until", MOMENT, nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("scoreline_readers_pkey")),
    )
    op.create_table(
        "scoreline_segments",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("scoreline_segments_pkey")),
    )
    op.create_table(
        "scoreline_workers",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("device", sa.Text(), nullable=False),
        sa.Column("processes", sa.Integer(), nullable=False),
        sa.Column("started_at", MOMENT, server_default=Now(), nullable=False),
        sa.Column("seen_at", MOMENT, server_default=Now(), nullable=False),
        sa.Column("model_id", sa.Text(), nullable=True),
        sa.Column("rate", sa.Double(), server_default="0", nullable=False),
        sa.Column("seconds", sa.JSON(), nullable=True),
        sa.PrimaryKeyConstraint("name", name=op.f("scoreline_workers_pkey")),
    )
    op.create_table(
        "scoreline_tallies",
        sa.Column("job_id", sa.BigInteger(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("bin", sa.SmallInteger(), nullable=False),
        sa.Column("reviews", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("job_id", "name", "bin", name=op.f("scoreline_tallies_pkey")),
    )
    op.create_table(
        "scoreline_extremes",
        sa.Column("job_id", sa.BigInteger(), nullable=False),
        sa.Column("position", sa.BigInteger(), nullable=False),
        sa.Column("label", sa.Text(), nullable=False),
        sa.Column("probability", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("job_id", "position", name=op.f("scoreline_extremes_pkey")),
    )
    op.create_table(
        "scoreline_totals",
        sa.Column("shard", sa.SmallInteger(), nullable=False),
        sa.Column("model_id", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("reviews", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("shard", "model_id", "kind", "name", name=op.f("scoreline_totals_pkey")),
    )
    op.create_table(
        "scoreline_ledger",
        sa.Column("identity", sa.Text(), nullable=False),
        sa.Column("model_id", sa.Text(), nullable=True),
        sa.Column("previous_model_id", sa.Text(), nullable=True),
        sa.ForeignKeyConstraint(["model_id"], ["scoreline_models.id"], name=op.f("scoreline_ledger_model_id_fkey")),
        sa.PrimaryKeyConstraint("identity", name=op.f("scoreline_ledger_pkey")),
    )
    op.create_table(
        "scoreline_model_files",
        sa.Column("model_id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("part", sa.Integer(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(
            ["model_id"], ["scoreline_models.id"], name=op.f("scoreline_model_files_model_id_fkey")
        ),
        sa.PrimaryKeyConstraint("model_id", "name", "part", name=op.f("scoreline_model_files_pkey")),
    )
    op.create_table(
        "scoreline_submissions",
        sa.Column("id", SERIAL, nullable=False),
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("key", sa.Text(), nullable=True),
        sa.Column("model_id", sa.Text(), nullable=False),
        sa.Column("model_chosen", sa.Boolean(), nullable=False),
        sa.Column("priority", sa.Text(), nullable=False),
        sa.Column("keep_text", sa.Boolean(), nullable=False),
        sa.Column("feed", sa.Boolean(), server_default=sa.false(), nullable=False),
        sa.Column("shadow", sa.Boolean(), server_default=sa.false(), nullable=False),
        sa.Column("submitted", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("scored", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("rejected", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("cancelled", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("forgotten", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("uploading_until", MOMENT, nullable=True),
        sa.Column("created_at", MOMENT, server_default=Now(), nullable=False),
        sa.Column("cancelled_at", MOMENT, nullable=True),
        sa.Column("finished_at", MOMENT, nullable=True),
        sa.CheckConstraint("priority IN ('normal', 'high')", name=op.f("scoreline_submissions_priority_check")),
        sa.CheckConstraint(
            "scored + rejected + cancelled + forgotten <= submitted", name=op.f("scoreline_submissions_total_check")
        ),
        sa.CheckConstraint(
            "scored >= 0 AND rejected >= 0 AND cancelled >= 0 AND forgotten >= 0",
            name=op.f("scoreline_submissions_counts_check"),
        ),
        sa.ForeignKeyConstraint(
            ["model_id"], ["scoreline_models.id"], name=op.f("scoreline_submissions_model_id_fkey")
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("scoreline_submissions_pkey")),
        sa.UniqueConstraint("source", "key", name=op.f("scoreline_submissions_source_key_key")),
        sqlite_autoincrement=True,
    )
    op.create_index(
        "scoreline_submissions_uploading",
        "scoreline_submissions",
        ["feed"],
        postgresql_where=sa.text("uploading_until IS NOT NULL"),
        sqlite_where=sa.text("uploading_until IS NOT NULL"),
    )
    op.create_table(
        "scoreline_batches",
        sa.Column("id", SERIAL, nullable=False),
        sa.Column("job_id", SERIAL, nullable=False),
        sa.Column("split_from", sa.BigInteger(), nullable=True),
        sa.Column("size", sa.Integer(), nullable=False),
        sa.Column("lane", sa.SmallInteger(), nullable=False),
        sa.Column("state", sa.Text(), server_default="open", nullable=False),
        sa.Column("attempts", sa.Integer(), server_default="0", nullable=False),
        sa.Column("holder", sa.Text(), nullable=True),
        sa.Column("lease", sa.BigInteger(), nullable=True),
        sa.Column("leased_until", MOMENT, nullable=True),
        sa.Column("error", sa.Text(), nullable=True),
        sa.Column("created_at", MOMENT, server_default=Now(), nullable=False),
        sa.CheckConstraint("state IN ('open', 'cancelled', 'crashed')", name=op.f("scoreline_batches_state_check")),
        sa.ForeignKeyConstraint(["job_id"], ["scoreline_submissions.id"], name=op.f("scoreline_batches_job_id_fkey")),
        sa.PrimaryKeyConstraint("id", name=op.f("scoreline_batches_pkey")),
        sqlite_autoincrement=True,
    )
    op.create_index("scoreline_batches_job", "scoreline_batches", ["job_id"])
    op.create_index(
        "scoreline_batches_turn",
        "scoreline_batches",
        ["lane", "id"],
        postgresql_where=sa.text("state = 'open'"),
        sqlite_where=sa.text("state = 'open'"),
    )
    op.create_table(
        "scoreline_receipts",
        sa.Column("job_id", SERIAL, nullable=False),
        sa.Column("start", sa.BigInteger(), nullable=False),
        sa.Column("size", sa.Integer(), nullable=False),
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(
            ["job_id"], ["scoreline_submissions.id"], name=op.f("scoreline_receipts_job_id_fkey"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("job_id", "start", name=op.f("scoreline_receipts_pkey")),
    )
    op.create_table(
        "scoreline_origins",
        sa.Column("job_id", SERIAL, nullable=False),
        sa.Column("file_name", sa.Text(), nullable=True),
        sa.Column("layout", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(
            ["job_id"], ["scoreline_submissions.id"], name=op.f("scoreline_origins_job_id_fkey"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("job_id", name=op.f("scoreline_origins_pkey")),
    )
    op.create_table(
        "scoreline_payloads",
        sa.Column("batch_id", SERIAL, nullable=False),
        sa.Column("head", sa.LargeBinary(), nullable=False),
        sa.Column("body", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(
            ["batch_id"], ["scoreline_batches.id"], name=op.f("scoreline_payloads_batch_id_fkey"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("batch_id", name=op.f("scoreline_payloads_pkey")),
    )
    op.execute(f"INSERT INTO scoreline_ledger (identity) VALUES ('{uuid.uuid4().hex}')")
    op.execute("INSERT INTO scoreline_segments DEFAULT VALUES")
    if op.get_bind().dialect.name == "postgresql":
        op.execute("ANALYZE scoreline_segments")
        op.execute("ALTER TABLE scoreline_payloads ALTER head SET STORAGE EXTERNAL, ALTER body SET STORAGE EXTERNAL")
        op.execute("ALTER TABLE scoreline_model_files ALTER data SET STORAGE EXTERNAL")
        op.create_index("scoreline_outcomes_review", "scoreline_outcomes", ["segment", "review_id"])
    else:
        newest_first = sa.text("accepted DESC"), sa.text("position DESC")
        op.create_index("scoreline_outcomes_versions", "scoreline_outcomes", ["review_id", "segment", *newest_first])
