"""Commits a scored batch: one transaction inserts its outcomes, updates the counts and aggregates, and deletes it."""

import random
import zlib
from collections.abc import Sequence

import msgspec
import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from scoreline.db import aggregates
from scoreline.db.batches import Batch, store_batch
from scoreline.db.bulk_insert import Column, write_rows
from scoreline.db.database import Database
from scoreline.db.jobs import update_job_counts
from scoreline.db.prepared import PreparedStatement
from scoreline.scoring.scores import Scores
from scoreline_schema.review import Reason
from scoreline_schema.string_array import StringArray
from scoreline_schema.tables import batches, jobs, outcomes, segments

# Mean rows per segment of the review id index: about 20 MB, well within PostgreSQL's default shared_buffers.
SEGMENT_ROWS = 250_000

# Also returns the newest segment id and the job's `shadow` flag, which saves two round trips.
_DELETE_BATCH = PreparedStatement(
    batches.delete()
    .filter_by(id=sa.bindparam("batch"), lease=sa.bindparam("lease"))
    .returning(sa.select(sa.func.max(segments.c.id)).scalar_subquery())
    .returning(sa.select(jobs.c.shadow).filter_by(id=sa.bindparam("job")).scalar_subquery())
)


def commit_batch(database: Database, batch: Batch, labels: Sequence[str], scores: Scores) -> bool:
    """Store the batch's outcomes. Return False, changing nothing, if its lease token is no longer current."""
    review_count, rejected_count = len(batch.reviews), len(scores.rejections)
    label_indices, probability = _select_labels(scores)
    columns = (
        _build_review_columns(batch)
        | _build_score_columns(labels, scores, label_indices)
        | {"probability": probability}
    )
    reasons = (rejection.reason for rejection in scores.rejections.values())
    batch_aggregates = aggregates.BatchAggregates.from_scores(
        labels, batch.positions, label_indices, probability, reasons
    )
    crashed_indices = sorted(
        index for index, rejection in scores.rejections.items() if rejection.reason is Reason.CRASHED
    )
    with database.begin_transaction(batch.job_id) as connection:
        if not (deleted := _DELETE_BATCH(connection, batch=batch.id, lease=batch.lease_token, job=batch.job_id)):
            return False
        [(segment, shadow)] = deleted
        if not database.is_postgresql:
            segment = zlib.crc32((batch.source or f"{batch.job_id}").encode()) >> 1
        # `accepted` orders the versions of a review by submission.
        constants = {"job_id": np.int64(batch.job_id), "accepted": np.int64(batch.original_batch_id)}
        write_rows(connection, outcomes, columns, {**constants, "segment": np.int32(segment)})
        if crashed_indices:  # keep their text for `scoreline retry`
            crashed_payload = batch.positions[crashed_indices], batch.reviews.take(crashed_indices)
            store_batch(
                connection,
                batch.job_id,
                *crashed_payload,
                state="crashed",
                split_from=batch.original_batch_id,
                lane=batch.priority_class,
            )
        # Start a new segment at random, since a row counter would be a lock that every worker contends for.
        if database.is_postgresql and random.random() < review_count / SEGMENT_ROWS:
            connection.execute(segments.insert())
            # Autovacuum does not analyze a table this small, and the planner would estimate thousands of rows.
            connection.exec_driver_sql("ANALYZE (SKIP_LOCKED) scoreline_segments")
        aggregates.add_top_negatives(connection, batch.job_id, batch_aggregates)
        aggregates.increment_review_counters(connection, batch.model_id, batch_aggregates, shadow=shadow)
        update_job_counts(connection, batch.job_id, scored=review_count - rejected_count, rejected=rejected_count)
        aggregates.add_to_histogram(connection, batch.job_id, batch_aggregates)
    return True


def fill_review_ids(job_id: int, positions: np.ndarray, ids: StringArray) -> StringArray:
    """Return `ids`, with each empty id replaced by JOB:POSITION."""
    if ids.lengths.all():
        return ids
    pattern = b"%d:%%d" % job_id
    return StringArray.from_bytes(
        [review_id or pattern % position for review_id, position in zip(ids.tolist(), positions.tolist(), strict=True)]
    )


def _build_review_columns(batch: Batch) -> dict[str, Column]:
    reviews = batch.reviews
    columns: dict[str, Column] = {
        "position": batch.positions,
        "review_id": fill_review_ids(batch.job_id, batch.positions, reviews.ids),
        "version": reviews.versions,
        "metadata": reviews.metadata,
    }
    if batch.keep_text:
        texts = reviews.texts
        has_no_nul = texts.data.all()
        columns["text"] = (
            texts
            if has_no_nul
            else StringArray.from_bytes([text.replace(b"\0", "\ufffd".encode()) for text in texts.tolist()])
        )
    return columns


def _select_labels(scores: Scores) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Return each review's label index and that label's probability. A rejection's index is the label count."""
    probabilities = scores.probabilities.astype(np.float64)
    label_indices = probabilities.argmax(axis=1)
    label_indices[list(scores.rejections)] = probabilities.shape[1]
    if probabilities.shape[1] == 2:
        # float32 is more precise near 0 than near 1, so this keeps the most confident scores distinct.
        return label_indices, 1 - np.minimum(probabilities[:, 0], probabilities[:, 1])
    return label_indices, probabilities.max(axis=1)


def _build_score_columns(labels: Sequence[str], scores: Scores, label_indices: NDArray[np.intp]) -> dict[str, Column]:
    rows = range(len(scores))
    columns: dict[str, Column] = {"label": _gather_strings([*labels, ""], label_indices)}
    if len(labels) > 2:
        objects = [msgspec.json.encode(dict(zip(labels, row, strict=True))) for row in scores.probabilities.tolist()]
        columns["probabilities"] = StringArray.from_bytes([b"" if i in scores.rejections else objects[i] for i in rows])
    if scores.truncated.any():
        columns["truncated"] = scores.truncated
    if scores.rejections:
        rejected_indices = np.fromiter(scores.rejections, np.int64)
        rejection_indices = np.zeros(len(rows), np.int64)
        rejection_indices[rejected_indices] = np.arange(1, len(rejected_indices) + 1)
        columns["reason"] = _gather_strings(
            ["", *(rejection.reason for rejection in scores.rejections.values())], rejection_indices
        )
        columns["detail"] = _gather_strings(
            ["", *(rejection.detail for rejection in scores.rejections.values())], rejection_indices
        )
    return columns


def _gather_strings(choices: Sequence[str], indices: np.ndarray) -> StringArray:
    """Return `[choices[i] for i in indices]`, vectorized."""
    encoded = StringArray.from_bytes([choice.encode() for choice in choices])
    lengths = encoded.lengths[indices]
    ends = np.cumsum(lengths)
    shifts = np.repeat(encoded.offsets[indices] - (ends - lengths), lengths)
    return StringArray.from_lengths(encoded.data[shifts + np.arange(len(shifts))], lengths)
