"""Queries for the dashboard's charts. They read the aggregates, or a stratified sample of outcomes by primary key."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from scoreline.db.aggregates import REJECTION_BIN, TOP_NEGATIVE_COUNT
from scoreline.db.database import BEGIN_READ_COMMITTED, Database, execute_script
from scoreline.db.json_rowset import build_rowset_sql, encode_rowset
from scoreline.db.statistics import sum_as_bigint
from scoreline_schema.sql_time import Epoch
from scoreline_schema.tables import jobs, models, outcomes, score_histogram, top_negative_scores
from scoreline_schema.views import build_superseded_condition

# A scope is limited to this many of its newest jobs, since each job has its own aggregate rows.
MAX_SCOPE_JOBS = 10_000
# A scope of up to MAX_UNSAMPLED_REVIEWS is read in full. A larger one is estimated from SAMPLE_SIZE reviews.
MAX_UNSAMPLED_REVIEWS, SAMPLE_SIZE = 20_000, 10_000
# The sample consists of ranges of this many consecutive positions, so that each range touches one or two disk pages.
_RANGE_LENGTH = 4
# Candidates to fetch per listed negative review. The second multiplier is used if too many candidates are superseded,
# as when a full export is resubmitted daily.
_CANDIDATE_MULTIPLIERS = 5, 50
# Truncation limits for a metadata value and for a review's text.
_MAX_VALUE_LENGTH, _MAX_TEXT_LENGTH = 100, 2_000
_SIZE_LIMITED_METADATA = "CASE WHEN length(CAST(o.metadata AS text)) <= 20000 THEN CAST(o.metadata AS text) END"


class NegativeReview(NamedTuple):
    job_id: int
    review_id: str
    probability: float
    text: str | None
    metadata: str | None  # JSON


class JobExtents(NamedTuple):
    """Parallel arrays, newest job first."""

    ids: NDArray[np.int64]
    last_positions: NDArray[np.int64]  # of each job's outcomes, so that pending reviews are not sampled


@dataclass(frozen=True)
class JobScope:
    """A selection of jobs: `job_id`, or else the non-shadow jobs that match `source` and `model_id`, where given."""

    database: Database
    job_id: int | None = None
    source: str | None = None
    model_id: str | None = None

    @cached_property
    def jobs(self) -> JobExtents:
        max_position = sa.select(sa.func.coalesce(sa.func.max(outcomes.c.position), 0)).where(
            outcomes.c.job_id == jobs.c.id
        )
        last_position = sa.case(
            (jobs.c.scored + jobs.c.rejected == jobs.c.submitted, jobs.c.submitted),
            else_=max_position.scalar_subquery(),
        )
        pair = (sa.cast(jobs.c.id, sa.Text) + " " + sa.cast(last_position, sa.Text)).label("pair")
        newest = (
            sa.select(pair).where(self._filter_condition).order_by(jobs.c.id.desc()).limit(MAX_SCOPE_JOBS).subquery()
        )
        # Fetched as one string: every chart needs these, and building that many rows in Python would take longer than
        # the chart's own query.
        [(numbers,)] = self._fetch_rows(sa.select(sa.func.aggregate_strings(newest.c.pair, " ")))
        pairs = np.fromstring(numbers or "", np.int64, sep=" ").reshape(-1, 2)
        return JobExtents(*pairs[np.argsort(-pairs[:, 0])].T)

    @property
    def is_sampled(self) -> bool:
        return bool(self.jobs.last_positions.sum() > MAX_UNSAMPLED_REVIEWS)

    def list_labels(self) -> list[str]:
        """Return the labels of the scope's models, starting with the newest job's."""
        usage = sa.select(jobs.c.model_id, sa.func.max(jobs.c.id).label("newest")).where(self._scope_condition)
        used_models = usage.group_by(jobs.c.model_id).subquery()
        query = (
            sa.select(models.c.labels)
            .where(models.c.id == used_models.c.model_id)
            .order_by(used_models.c.newest.desc())
        )
        return list(dict.fromkeys(label for (labels,) in self._fetch_rows(query) for label in labels))

    def get_histogram(self) -> Sequence[Any]:
        """Return rows of (label, probability bin, score count)."""
        key = score_histogram.c.name, score_histogram.c.bin
        query = sa.select(*key, sum_as_bigint(score_histogram.c.reviews)).where(
            self._build_aggregate_condition(score_histogram), score_histogram.c.bin != REJECTION_BIN
        )
        return self._fetch_rows(query.group_by(*key))

    def list_most_negative(self, label: str) -> list[NegativeReview]:
        """Return the top scores of `label`, highest first. Without `job_id`, superseded versions are excluded."""
        for multiplier in (1,) if self.job_id else _CANDIDATE_MULTIPLIERS:
            candidates = self._find_top_scores(label, multiplier * TOP_NEGATIVE_COUNT)
            reviews = self._fetch_latest_versions(candidates)
            if len(reviews) >= TOP_NEGATIVE_COUNT or len(candidates) < multiplier * TOP_NEGATIVE_COUNT:
                break
        return sorted(reviews, key=lambda review: -review.probability)[:TOP_NEGATIVE_COUNT]

    def sample_metadata(self, sample_size: int) -> list[str]:
        """Return the metadata, as JSON text, of up to `sample_size` reviews sampled across the scope."""
        ranges = self._sample_ranges(sample_size, sample_size)
        return [text for (text,) in self._read_ranges(_SIZE_LIMITED_METADATA, ranges) if text]

    def count_by_field(self, name: str) -> Sequence[Any]:
        """Return rows of (value of the metadata field `name` as text, label, score count)."""
        if self.database.is_postgresql:
            value = "o.metadata ->> CAST(:field AS text)"
        else:  # SQLite's JSON paths cannot express every field name
            text = "CASE WHEN type IN ('true', 'false') THEN type ELSE CAST(value AS text) END"
            value = f"(SELECT {text} FROM json_each(o.metadata) WHERE key = :field)"
        return self._count_labels_by(f"substr({value}, 1, {_MAX_VALUE_LENGTH})", field=name)

    def count_by_minute(self) -> Sequence[Any]:
        """Return rows of (`scored_at` in minutes since the Unix epoch, label, score count)."""
        seconds = Epoch(sa.literal_column("o.scored_at")).compile(dialect=self.database.engine.dialect)
        return self._count_labels_by(
            f"CAST({'floor' if self.database.is_postgresql else ''}({seconds} / 60) AS bigint)"
        )

    @property
    def _filter_condition(self) -> sa.ColumnElement[bool]:
        if self.job_id:
            return jobs.c.id == sa.literal(self.job_id, sa.BigInteger)
        filters = {jobs.c.source: self.source, jobs.c.model_id: self.model_id}
        return sa.and_(
            ~jobs.c.shadow, jobs.c.scored > 0, *(column == value for column, value in filters.items() if value)
        )

    @property
    def _scope_condition(self) -> sa.ColumnElement[bool]:
        return sa.and_(self._filter_condition, self._build_id_range_condition(jobs.c.id))

    def _build_id_range_condition(self, job_id: sa.Column[int]) -> sa.ColumnElement[bool]:
        if not len(self.jobs.ids):
            return sa.false()
        first, last = (sa.literal(int(self.jobs.ids[index]), sa.BigInteger) for index in (-1, 0))
        return job_id.between(first, last)

    def _build_aggregate_condition(self, aggregate_table: sa.Table) -> sa.ColumnElement[bool]:
        ids = self.jobs.ids
        if not len(ids) or ids[0] - ids[-1] == len(ids) - 1:  # the ids are contiguous
            return self._build_id_range_condition(aggregate_table.c.job_id)
        return sa.and_(
            self._build_id_range_condition(aggregate_table.c.job_id),
            aggregate_table.c.job_id.in_(sa.select(jobs.c.id).where(self._scope_condition)),
        )

    def _find_top_scores(self, label: str, limit: int) -> Sequence[Any]:
        """Return up to `limit` rows of (job id, position), highest probability first.

        Copies of a review have equal scores. The newest job sorts first, since its copy is most likely the latest.
        """
        query = sa.select(top_negative_scores.c.job_id, top_negative_scores.c.position).where(
            self._build_aggregate_condition(top_negative_scores), top_negative_scores.c.label == label
        )
        query = query.order_by(
            top_negative_scores.c.probability.desc(), top_negative_scores.c.job_id.desc(), "position"
        )
        # The top scores of the newest jobs give a lower bound for the overall top scores, which avoids most of the
        # sort.
        if len(ids := self.jobs.ids) > limit:
            newest_scores = query.with_only_columns(top_negative_scores.c.probability).where(
                top_negative_scores.c.job_id > int(ids[limit])
            )
            for (lower_bound,) in self._fetch_rows(newest_scores.offset(limit - 1).limit(1)):
                query = query.where(top_negative_scores.c.probability >= lower_bound)
        return self._fetch_rows(query.limit(limit))

    def _fetch_latest_versions(self, candidates: Sequence[Any]) -> list[NegativeReview]:
        """Fetch the `candidates` that are not superseded, stopping once there are TOP_NEGATIVE_COUNT."""
        superseded = "false" if self.job_id else build_superseded_condition(self.database.engine.dialect)
        # Checked only within a named source: the many jobs without a source may all use the same review ids.
        superseded = f"(SELECT {superseded} FROM scoreline_submissions j WHERE j.id = o.job_id AND j.source <> '')"
        excerpt = f"substr(o.text, 1, {_MAX_TEXT_LENGTH})"
        columns = f"{superseded}, o.job_id, o.review_id, o.probability, {excerpt}, {_SIZE_LIMITED_METADATA}"
        reviews: list[NegativeReview] = []
        chunk_size = max(TOP_NEGATIVE_COUNT, len(candidates) // 10)
        for start in range(0, len(candidates), chunk_size):
            rows = self._read_ranges(
                columns, [(job_id, position, position) for job_id, position in candidates[start : start + chunk_size]]
            )
            reviews += [NegativeReview(*fields) for is_superseded, *fields in rows if not is_superseded]
            if len(reviews) >= TOP_NEGATIVE_COUNT:
                break
        return reviews

    def _count_labels_by(self, value: str, **parameters: str) -> Sequence[Any]:
        ranges = self._sample_ranges(MAX_UNSAMPLED_REVIEWS, SAMPLE_SIZE)
        return self._read_ranges(f"{value}, o.label, count(*)", ranges, "GROUP BY 1, 2", **parameters)

    def _sample_ranges(self, max_unsampled: int, sample_size: int) -> list[tuple[int, int, int]]:
        """Return deterministic (job id, first position, last position) ranges.

        They cover the scope if it has at most `max_unsampled` reviews, and `sample_size` of its reviews otherwise.
        """
        ids, sizes = self.jobs
        if sizes.sum() <= max_unsampled:
            return [(job_id, 1, size) for job_id, size in zip(ids.tolist(), sizes.tolist(), strict=True)]
        # Stratified sampling: one random range in each stratum of equal size, so that review order cannot bias the
        # sample.
        edges = np.linspace(0, sizes.sum(), sample_size // _RANGE_LENGTH + 1).astype(np.int64)
        starts = np.random.default_rng(0).integers(edges[:-1], edges[1:] - _RANGE_LENGTH, endpoint=True)
        indices, ends = (starts[:, None] + np.arange(_RANGE_LENGTH)).ravel(), sizes.cumsum()
        job_indices = ends.searchsorted(indices, "right")
        positions = indices - (ends - sizes)[job_indices] + 1
        first = np.flatnonzero((np.diff(job_indices, prepend=-1) != 0) | (np.diff(positions, prepend=0) != 1))
        last = np.append(first[1:], len(indices)) - 1
        return list(
            zip(ids[job_indices[first]].tolist(), positions[first].tolist(), positions[last].tolist(), strict=True)
        )

    def _read_ranges(
        self, columns: str, ranges: list[tuple[int, int, int]], suffix: str = "", **parameters: str
    ) -> Sequence[Any]:
        """Select `columns` from the scores in `ranges`, aliased `o`. Both joins force one index lookup per range."""
        in_range = "job_id = rowset.job AND position BETWEEN rowset.low AND rowset.high"
        if self.database.is_postgresql:
            join = f"LATERAL (SELECT * FROM scoreline_outcomes WHERE {in_range} OFFSET 0) o WHERE"
        else:
            join = f"scoreline_outcomes o WHERE {in_range} AND"
        ranges_table = build_rowset_sql(self.database.engine.dialect.name, job="bigint", low="bigint", high="bigint")
        query = sa.text(f"SELECT {columns} FROM {ranges_table} CROSS JOIN {join} o.label IS NOT NULL {suffix}")
        return self._fetch_rows(query.bindparams(rows=encode_rowset(ranges), **parameters))

    def _fetch_rows(self, query: sa.Executable) -> Sequence[Any]:
        with self.database.open_connection() as connection:
            if not self.database.is_postgresql:
                return connection.execute(query).all()
            # The planner overestimates the cost of these queries, and JIT compilation would take longer than running
            # them.
            settings = "SET LOCAL jit = off; SET LOCAL plan_cache_mode = force_custom_plan"
            execute_script(connection, f"{BEGIN_READ_COMMITTED}; {settings}")
            return connection.execute(query).all()


def list_filter_options(database: Database) -> tuple[list[str], list[tuple[str, str]]]:
    """Return the sources, and the models as (id, name), of the newest MAX_SCOPE_JOBS non-shadow jobs with scores."""
    newest = sa.select(jobs.c.source, jobs.c.model_id).where(~jobs.c.shadow, jobs.c.scored > 0)
    pairs = newest.order_by(jobs.c.id.desc()).limit(MAX_SCOPE_JOBS).subquery()
    query = sa.select(pairs.c.source, models.c.id, models.c.name).where(models.c.id == pairs.c.model_id).distinct()
    with database.open_connection() as connection:
        rows = connection.execute(query).all()
    return sorted({row.source for row in rows} - {""}), sorted({(row.id, row.name) for row in rows})
