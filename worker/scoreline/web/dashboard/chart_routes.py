"""The dashboard routes that supply chart data. Each chart has its own route, so that they load concurrently."""

from collections import defaultdict
from datetime import date
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, Query, Response

from scoreline.db import analytics
from scoreline.db.aggregates import BIN_COUNT, get_negative_label
from scoreline.db.analytics import JobScope
from scoreline.db.database import Database
from scoreline.web.dashboard import groups
from scoreline.web.dashboard.dates import parse_dates
from scoreline.web.job_routes import get_job_or_404
from scoreline.web.schemas import build_json_response
from scoreline.web.threads import run_in_thread

NameParameter = Annotated[str | None, Query(max_length=1_000, pattern=r"^[^\x00]*$")]

# The number of reviews that are sampled to discover the metadata columns.
_METADATA_SAMPLE_SIZE = 200
_MAX_COLUMNS = 100
_EPOCH = date(1970, 1, 1)


def create_chart_router(database: Database) -> APIRouter:
    router = APIRouter(prefix="/results")

    async def resolve_scope(
        job: int | None = None, source: NameParameter = None, model: NameParameter = None
    ) -> JobScope:
        if job is not None:
            await run_in_thread(get_job_or_404, database, job)
        return JobScope(database, job, source, model)

    @router.get("/choices")
    async def list_filter_options() -> Response:
        sources, models = await run_in_thread(analytics.list_filter_options, database)
        return build_json_response({"sources": sources, "models": models})

    @router.get("/labels")
    async def get_label_histograms(scope: Annotated[JobScope, Depends(resolve_scope)]) -> Response:
        return build_json_response(await run_in_thread(_build_label_histograms, scope))

    @router.get("/columns")
    async def list_columns(scope: Annotated[JobScope, Depends(resolve_scope)]) -> Response:
        return build_json_response(await run_in_thread(_describe_metadata_columns, scope))

    @router.get("/time")
    async def get_time_series(
        scope: Annotated[JobScope, Depends(resolve_scope)], column: NameParameter = None
    ) -> Response:
        return build_json_response(await run_in_thread(_build_time_series, scope, column))

    @router.get("/groups")
    async def get_column_groups(
        scope: Annotated[JobScope, Depends(resolve_scope)], column: NameParameter = ""
    ) -> Response:
        value_groups = await run_in_thread(lambda: groups.group_by_value(scope.count_by_field(column or "")))
        return build_json_response({"groups": value_groups, "sampled": scope.is_sampled})

    @router.get("/negative")
    async def get_most_negative(scope: Annotated[JobScope, Depends(resolve_scope)]) -> Response:
        return build_json_response(await run_in_thread(_list_most_negative, scope))

    return router


def _build_label_histograms(scope: JobScope) -> dict[str, Any]:
    histograms = {label: [0] * BIN_COUNT for label in scope.list_labels()}
    for label, bin_index, count in scope.get_histogram():
        histograms.setdefault(label, [0] * BIN_COUNT)[bin_index] = count
    return {
        "labels": [{"name": label, "count": sum(bins), "bins": bins} for label, bins in histograms.items()],
        "jobs": len(scope.jobs.ids),
        "older_left_out": len(scope.jobs.ids) == analytics.MAX_SCOPE_JOBS,
    }


def _describe_metadata_columns(scope: JobScope) -> list[dict[str, Any]]:
    """Return the most frequent columns first. `repeats` is false if all values differ, which rules out grouping."""
    values_by_column = defaultdict[str, list[str]](list)
    for text in scope.sample_metadata(_METADATA_SAMPLE_SIZE):
        for name, value in msgspec.json.decode(text).items():
            if isinstance(value, str | int | float):
                values_by_column[name].append(str(value))
    columns = []
    for name in sorted(values_by_column, key=lambda name: (-len(values_by_column[name]), name))[:_MAX_COLUMNS]:
        distinct_values = set(values_by_column[name])
        sample = sorted(distinct_values)[:: len(distinct_values) // 10 + 1]
        is_date = len(parse_dates(name, sample)) * 2 > len(sample)
        columns.append({"name": name, "date": is_date, "repeats": len(distinct_values) < len(values_by_column[name])})
    return columns


def _build_time_series(scope: JobScope, column: str | None) -> dict[str, Any]:
    undated_count = 0
    if column is None:
        period, period_groups = groups.group_by_period(scope.count_by_minute(), "minute")
    else:
        rows = scope.count_by_field(column)
        dates = parse_dates(column, {value for value, _, _ in rows if value})
        minute_counts = [
            ((dates[value] - _EPOCH).days * 1_440, label, count) for value, label, count in rows if value in dates
        ]
        period, period_groups = groups.group_by_period(minute_counts, "day")
        undated_count = sum(count for value, _, count in rows if value not in dates)
    return {"period": period, "groups": period_groups, "sampled": scope.is_sampled, "undated": undated_count}


def _list_most_negative(scope: JobScope) -> dict[str, Any]:
    if not (labels := scope.list_labels()):
        return {"label": None, "reviews": []}
    label = get_negative_label(labels)
    reviews = scope.list_most_negative(label)
    return {
        "label": label,
        "reviews": [review._asdict() | {"metadata": msgspec.Raw(review.metadata or "{}")} for review in reviews],
    }
