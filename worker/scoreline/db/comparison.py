"""Compares the results of two models or two jobs. Reviews are paired in SQL, so only the summary is held in memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import sqlalchemy as sa

from scoreline.db.database import Database
from scoreline.db.models import ModelRecord
from scoreline.errors import InputError
from scoreline_schema import views
from scoreline_schema.tables import jobs, outcomes

_EXCERPT_CHARACTERS = 300
# If one side has this many times the other's reviews, filtering it by the shared ids before sorting is faster.
_SKEW_RATIO = 3

_Query = sa.Select[*tuple[Any, ...]]


@dataclass(frozen=True)
class ComparisonSide:
    """One operand of a comparison: the job `job_id`, or else all jobs of `model`."""

    model: ModelRecord
    job_id: int | None = None

    def __str__(self) -> str:
        return str(self.model) if self.job_id is None else f"job {self.job_id}, by {self.model}"


class ConfusionCell(NamedTuple):
    """A cell of the confusion matrix: the review count for a pair of labels. None means a rejection."""

    first: str | None
    second: str | None
    reviews: int


class Disagreement(NamedTuple):
    source: str  # from the first side, as is `review_id`
    review_id: str
    first_label: str
    first_probability: float
    second_label: str
    second_probability: float
    text: str | None  # an excerpt, if either side stored the text


@dataclass(frozen=True)
class Comparison:
    first: ComparisonSide
    second: ComparisonSide
    cells: list[ConfusionCell]
    version_mismatch_count: int  # reviews excluded because the sides scored different versions
    top_disagreements: list[Disagreement]

    @property
    def compared_count(self) -> int:
        """The number of reviews that both sides scored."""
        return sum(cell.reviews for cell in self.cells if None not in (cell.first, cell.second))

    @property
    def agreed_count(self) -> int:
        return sum(cell.reviews for cell in self.cells if cell.first is not None and cell.first == cell.second)


def compare_results(
    database: Database, first: ComparisonSide, second: ComparisonSide, source: str | None = None, limit: int = 10
) -> Comparison:
    """Pair the sides' latest results by source and id. Two jobs are paired by id alone, or by position without ids.

    Models that share no review in a source are compared on their newest jobs, if those have the same source and size.
    """
    if first == second:
        raise InputError(f"Both sides are {first}. Name another model, or two jobs, as in job:3 job:4.")
    comparison = _build_comparison(database, first, second, source, limit)
    shares_reviews = comparison.cells or comparison.version_mismatch_count
    if not shares_reviews and (job_sides := _find_matching_jobs(database, first, second, source)):
        comparison = _build_comparison(database, *job_sides, source, limit)
    if not comparison.cells:
        source_clause = "" if source is None else f" of the source {source!r}"
        version_note = (
            f" They saw different versions of {comparison.version_mismatch_count:,}."
            if comparison.version_mismatch_count
            else ""
        )
        raise InputError(
            f"No review{source_clause} has a result from both {first} and {second}.{version_note} "
            "Submit the same reviews with --model, --shadow and the same --source, or name two jobs, as in job:3 job:4."
        )
    return comparison


def _build_comparison(
    database: Database, first: ComparisonSide, second: ComparisonSide, source: str | None, limit: int
) -> Comparison:
    conditions = _build_job_condition(first, second, source), _build_job_condition(second, first, source)
    are_both_jobs = first.job_id is not None and second.job_id is not None
    if not are_both_jobs:
        conditions = _restrict_to_shared_sources(*conditions), _restrict_to_shared_sources(*conditions[::-1])
    with database.open_connection() as connection:
        count_query = sa.select(sa.func.coalesce(sa.func.sum(jobs.c.scored + jobs.c.rejected), 0))
        review_counts = [connection.execute(count_query.where(condition)).scalar_one() for condition in conditions]
    if not all(review_counts):
        return Comparison(first, second, [], 0, [])
    results = [
        _select_outcomes(conditions[0], 0, first, are_both_jobs),
        _select_outcomes(conditions[1], 1, second, are_both_jobs),
    ]
    is_skewed = not are_both_jobs and max(review_counts) > _SKEW_RATIO * min(review_counts)
    if is_skewed:
        larger_index = review_counts.index(max(review_counts))
        shared_ids = results[1 - larger_index].with_only_columns(outcomes.c.review_id).correlate(None)
        results[larger_index] = results[larger_index].where(outcomes.c.review_id.in_(shared_ids))
    with _connect_for_comparison(database, hash_joins=is_skewed) as connection:
        rows = connection.execute(_select_summary(_pair_outcomes(results), limit)).all()
        disagreement_rows = sorted(
            (row for row in rows if row.reviews is None),
            key=lambda row: (-row.probability_sum, row.job_0, row.position_0),
        )
        disagreements = [
            disagreement for row in disagreement_rows if (disagreement := _fetch_disagreement(connection, row))
        ]
    count_rows = [row for row in rows if row.reviews is not None]
    cells = [ConfusionCell(row.label_0, row.label_1, row.reviews) for row in count_rows if row.same_version]
    cells.sort(key=lambda cell: (cell.first is None, cell.first, cell.second is None, cell.second))
    return Comparison(
        first, second, cells, sum(row.reviews for row in count_rows if not row.same_version), disagreements
    )


def _build_job_condition(side: ComparisonSide, other: ComparisonSide, source: str | None) -> sa.ColumnElement[bool]:
    if side.job_id is not None:
        condition = jobs.c.id == side.job_id
    else:
        condition = sa.and_(jobs.c.model_id == side.model.id, jobs.c.id != (other.job_id or 0))
    return condition if source is None else condition & (jobs.c.source == source)


def _restrict_to_shared_sources(
    condition: sa.ColumnElement[bool], other: sa.ColumnElement[bool]
) -> sa.ColumnElement[bool]:
    """Restrict `condition` to the sources of the jobs that match `other`. A job without a source shares none."""
    return condition & jobs.c.source.in_(sa.select(jobs.c.source).where(other, jobs.c.source != "").correlate(None))


def _find_matching_jobs(
    database: Database, first: ComparisonSide, second: ComparisonSide, source: str | None
) -> tuple[ComparisonSide, ComparisonSide] | None:
    """Return the newest job of `second`, paired with the newest job of `first` that has the same source and size."""
    if first.job_id is not None and second.job_id is not None:
        return None
    newest = sa.select(jobs).where(jobs.c.scored > 0).order_by(jobs.c.id.desc()).limit(1)
    with database.open_connection() as connection:
        if second_job := connection.execute(newest.where(_build_job_condition(second, first, source))).first():
            matching = newest.filter_by(source=second_job.source, submitted=second_job.submitted)
            if first_job := connection.execute(matching.where(_build_job_condition(first, second, source))).first():
                return replace(first, job_id=first_job.id), replace(second, job_id=second_job.id)
    return None


def _select_outcomes(
    job_condition: sa.ColumnElement[bool], side_index: int, side: ComparisonSide, are_both_jobs: bool
) -> _Query:
    """Select one side's outcomes. Rows with equal `scope` and `name` on the two sides are the same review."""
    row = outcomes.c
    scope: sa.ColumnElement[str] = jobs.c.source
    name: sa.ColumnElement[str] = row.review_id
    if are_both_jobs:
        position = sa.cast(row.position, sa.Text)
        has_generated_id = row.review_id == sa.literal(f"{side.job_id}:").concat(position)
        scope, name = (
            sa.case((has_generated_id, "position"), else_="id"),
            sa.case((has_generated_id, position), else_=row.review_id),
        )
    columns = row.job_id.label("job"), row.position, row.accepted, row.version, row.label, row.probability
    keys = scope.label("scope"), name.label("name"), sa.literal_column(str(side_index), sa.Integer).label("side")
    return sa.select(*keys, *columns).join_from(outcomes, jobs, jobs.c.id == row.job_id).where(job_condition)


def _pair_outcomes(results: list[_Query]) -> sa.CTE:
    """Build one row per review that both sides have. It uses a sort instead of a join, so no plan is quadratic."""
    combined = sa.union_all(*results).subquery().c
    latest_first = combined.version.desc().nulls_last(), combined.accepted.desc(), combined.position.desc()
    version_rank = sa.func.row_number().over(
        partition_by=(combined.name, combined.scope, combined.side), order_by=latest_first
    )
    ranked = sa.select(*combined, version_rank.label("version_rank")).subquery().c
    sides = [
        sa.func.max(ranked[column]).filter(ranked.side == side_index).label(f"{column}_{side_index}")
        for column in ("job", "position", "version", "label", "probability")
        for side_index in (0, 1)
    ]
    return (
        sa.select(*sides)
        .where(ranked.version_rank == 1)
        .group_by(ranked.name, ranked.scope)
        .having(sa.func.count() == 2)
        .cte("pairs")
    )


def _select_summary(pairs: sa.CTE, limit: int) -> sa.CompoundSelect[Any]:
    """Select the counts and the largest disagreements in one statement, so that the reviews are paired only once."""
    pair = pairs.c
    same_version = pair.version_0.is_not_distinct_from(pair.version_1)
    probability_sum = (pair.probability_0 + pair.probability_1).label("probability_sum")
    details = (
        probability_sum,
        pair.job_0,
        pair.position_0,
        pair.probability_0,
        pair.job_1,
        pair.position_1,
        pair.probability_1,
    )
    labels = pair.label_0, pair.label_1, same_version.label("same_version")
    disagreements = sa.select(*labels, sa.null().label("reviews"), *details).where(
        same_version, pair.label_0 != pair.label_1
    )
    largest = disagreements.order_by(probability_sum.desc(), pair.job_0, pair.position_0).limit(limit).subquery()
    counts = sa.select(*labels, sa.func.count(), *(sa.null() for _ in details)).group_by(*labels)
    return sa.union_all(
        sa.select(*(sa.cast(column, sa.BigInteger) if column.name == "reviews" else column for column in largest.c)),
        counts,
    )


def _fetch_disagreement(connection: sa.Connection, pair: sa.Row[Any]) -> Disagreement | None:
    """Return None if the review was erased after it was paired."""
    result = views.results.c
    query = sa.select(result.source, result.review_id, sa.func.substr(result.text, 1, _EXCERPT_CHARACTERS))
    first, second = (
        connection.execute(query.where(result.job_id == job_id, result.position == position)).first()
        for job_id, position in ((pair.job_0, pair.position_0), (pair.job_1, pair.position_1))
    )
    if first is None or second is None:
        return None
    source, review_id, text = first
    return Disagreement(
        source, review_id, pair.label_0, pair.probability_0, pair.label_1, pair.probability_1, text or second[2]
    )


@contextmanager
def _connect_for_comparison(database: Database, *, hash_joins: bool) -> Iterator[sa.Connection]:
    """With `hash_joins`, disable nested loops on PostgreSQL.

    A shadow job is newer than the table statistics, so the planner underestimates it and would rescan it for each row.
    """
    disable_nested_loops = hash_joins and database.is_postgresql
    with database.begin_transaction() if disable_nested_loops else database.open_connection() as connection:
        if disable_nested_loops:
            connection.exec_driver_sql("SET LOCAL enable_nestloop = off")
        yield connection
