"""Aggregates that are updated in the same transaction as the outcomes, so that charts need not scan the outcomes.

Each batch writes a few aggregate rows, whatever its size.
"""

import secrets
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from scoreline.db.database import Database
from scoreline.db.json_rowset import build_rowset_sql, encode_rowset
from scoreline.db.prepared import PreparedStatement
from scoreline_schema.review import Reason
from scoreline_schema.tables import outcomes, score_histogram, top_negative_scores

# The histogram has BIN_COUNT probability bins of equal width. Rejections are counted in REJECTION_BIN.
BIN_COUNT, REJECTION_BIN = 20, -1
# scoreline_extremes holds at least this many of each job's most negative scores.
TOP_NEGATIVE_COUNT = 20
# This process's shard of scoreline_totals. Commits contend for row locks only if their shards are equal.
_TOTALS_SHARD = secrets.randbelow(256)

# Maps (label, bin) to a review count.
Histogram = Mapping[tuple[str, int], int]


def get_negative_label(labels: Sequence[str]) -> str:
    """Return the label "negative", in any case, or else the first label."""
    return next((label for label in labels if label.casefold() == "negative"), labels[0])


@dataclass(frozen=True)
class BatchAggregates:
    histogram: Histogram
    reason_counts: Mapping[str, int]
    top_negatives: list[tuple[int, str, float]]  # (position, label, probability)

    @classmethod
    def from_scores(
        cls,
        labels: Sequence[str],
        positions: NDArray[np.int64],
        label_indices: NDArray[np.intp],
        probability: NDArray[np.float64],
        reasons: Iterable[str],
    ) -> Self:
        """Aggregate one batch. `label_indices` holds each review's label index, or `len(labels)` for a rejection."""
        is_scored = label_indices < len(labels)
        counts = np.bincount(label_indices[is_scored] * BIN_COUNT + _compute_bins(probability[is_scored]))
        histogram = {
            (labels[flat_index // BIN_COUNT], flat_index % BIN_COUNT): int(counts[flat_index])
            for flat_index in np.flatnonzero(counts).tolist()
        }
        label = get_negative_label(labels)
        negative_indices = np.flatnonzero(label_indices == labels.index(label))
        if len(negative_indices) > TOP_NEGATIVE_COUNT:
            negative_indices = negative_indices[
                np.argpartition(probability[negative_indices], -TOP_NEGATIVE_COUNT)[-TOP_NEGATIVE_COUNT:]
            ]
        candidates = zip(positions[negative_indices].tolist(), probability[negative_indices].tolist(), strict=True)
        return cls(histogram, Counter(reasons), [(position, label, value) for position, value in candidates])


def increment_review_counters(
    connection: sa.Connection, model_id: str, batch_aggregates: BatchAggregates, *, shadow: bool
) -> None:
    counts = Counter({("reason", reason): count for reason, count in batch_aggregates.reason_counts.items()})
    for (label, _), count in batch_aggregates.histogram.items():
        counts["label", label] += count
    # Sorted, so that two processes with the same shard lock rows in the same order and cannot deadlock.
    rows = [("shadow", "", counts.total())] if shadow else sorted((*key, count) for key, count in counts.items())
    _build_statements(connection.dialect.name).update_totals(
        connection, shard=_TOTALS_SHARD, model=model_id, rows=encode_rowset(rows)
    )


def add_top_negatives(connection: sa.Connection, job_id: int, batch_aggregates: BatchAggregates) -> None:
    if batch_aggregates.top_negatives:
        _build_statements(connection.dialect.name).insert_top_negatives(
            connection, job=job_id, rows=encode_rowset(batch_aggregates.top_negatives)
        )


def add_to_histogram(connection: sa.Connection, job_id: int, batch_aggregates: BatchAggregates) -> None:
    """The caller must hold the lock on the job's row. Otherwise two commits could deadlock here."""
    _update_histogram(connection, job_id, batch_aggregates.histogram, batch_aggregates.reason_counts, 1)


def subtract_outcomes(connection: sa.Connection, job_id: int, deleted_rows: Sequence[Any]) -> None:
    """Remove deleted outcomes from the aggregates.

    `deleted_rows` holds (position, label, probability, reason). The caller must hold the job's exclusive lock.
    """
    scores = [(label, probability) for _, label, probability, reason in deleted_rows if reason is None]
    bins = _compute_bins(np.array([probability for _, probability in scores])).tolist()
    histogram = Counter(zip((label for label, _ in scores), bins, strict=True))
    _update_histogram(connection, job_id, histogram, Counter(reason for *_, reason in deleted_rows if reason), -1)
    connection.execute(score_histogram.delete().filter_by(job_id=job_id, reviews=0))

    stored_rows = connection.execute(
        sa.select(top_negative_scores).filter_by(job_id=job_id).order_by(sa.desc("probability"))
    ).all()
    deleted_positions = {row.position for row in deleted_rows}.intersection(row.position for row in stored_rows)
    if deleted_positions.isdisjoint(row.position for row in stored_rows[:TOP_NEGATIVE_COUNT]):
        for position in deleted_positions:
            connection.execute(top_negative_scores.delete().filter_by(job_id=job_id, position=position))
    else:  # a top score was deleted, and finding its successor requires a scan of the job's outcomes
        connection.execute(top_negative_scores.delete().filter_by(job_id=job_id))
        remaining = sa.select(*outcomes.c["job_id", "position", "label", "probability"]).filter_by(job_id=job_id)
        top_scores = (
            remaining.filter_by(label=stored_rows[0].label).order_by(sa.desc("probability")).limit(TOP_NEGATIVE_COUNT)
        )
        connection.execute(top_negative_scores.insert().from_select(top_negative_scores.c.keys(), top_scores))


def count_rejection_reasons(database: Database, job_id: int) -> dict[str, int]:
    """Return the job's rejection count by reason, without scanning its rejections."""
    aggregated = sa.select(score_histogram.c.name, score_histogram.c.reviews).filter_by(
        job_id=job_id, bin=REJECTION_BIN
    )
    crashed = sa.select(outcomes.c.reason, sa.func.count()).filter_by(job_id=job_id, reason=Reason.CRASHED.value)
    with database.open_connection() as connection:
        return dict(sorted(connection.execute(aggregated.union_all(crashed.group_by(outcomes.c.reason))).all()))


def _compute_bins(probability: NDArray[np.float64]) -> NDArray[np.int64]:
    return np.clip((probability * BIN_COUNT).astype(np.int64), 0, BIN_COUNT - 1)


def _update_histogram(
    connection: sa.Connection, job_id: int, histogram: Histogram, reason_counts: Mapping[str, int], sign: int
) -> None:
    """Add (`sign`=1) or subtract (`sign`=-1) counts. Crashes are omitted: they are rare, and a retry deletes them."""
    rows = [(*key, sign * count) for key, count in histogram.items()]
    rows += [
        (reason, REJECTION_BIN, sign * count) for reason, count in reason_counts.items() if reason != Reason.CRASHED
    ]
    _build_statements(connection.dialect.name).update_histogram(connection, job=job_id, rows=encode_rowset(rows))


class _Statements(NamedTuple):
    update_totals: PreparedStatement
    update_histogram: PreparedStatement
    insert_top_negatives: PreparedStatement


@cache
def _build_statements(dialect: str) -> _Statements:
    def build_upsert(table: str, bound_values: str, key_columns: str, **columns: str) -> str:
        return f"""
            INSERT INTO {table} ({key_columns}, reviews)
            SELECT {bound_values}, rowset.* FROM {build_rowset_sql(dialect, **columns, reviews="bigint")} WHERE true
            ON CONFLICT ({key_columns}) DO UPDATE SET reviews = {table}.reviews + excluded.reviews"""

    update_totals = build_upsert(
        "scoreline_totals", ":shard, :model", "shard, model_id, kind, name", kind="text", name="text"
    )
    update_histogram = build_upsert("scoreline_tallies", ":job", "job_id, name, bin", name="text", bin="smallint")
    rowset = build_rowset_sql(dialect, review_position="bigint", label="text", probability="double precision")
    # Only scores above the job's current cutoff are inserted. Those become rarer as the job grows, so the table needs
    # no trimming.
    insert_top_negatives = f"""
        INSERT INTO scoreline_extremes (job_id, position, label, probability)
        SELECT :job, rowset.* FROM {rowset}
        WHERE probability > coalesce((SELECT probability FROM scoreline_extremes WHERE job_id = :job
                                      ORDER BY probability DESC LIMIT 1 OFFSET {TOP_NEGATIVE_COUNT - 1}), 0)"""
    return _Statements(
        *(
            PreparedStatement(sa.text(statement))
            for statement in (update_totals, update_histogram, insert_top_negatives)
        )
    )
