"""Reads a job's outcomes in position order, as columnar pages."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import msgspec
import numpy as np
import sqlalchemy as sa

from scoreline.db.database import Database
from scoreline.db.prepared import PreparedStatement
from scoreline_schema.tables import JsonText, jobs, models, outcomes

FIELDS = (
    *("position", "review_id", "label", "probability", "p_positive", "probabilities", "truncated"),
    *("reason", "detail", "metadata", "text", "model_id"),
)
JSON_FIELDS = ("probabilities", "metadata")
# The limit on a page's ids, text and metadata. A single larger result gets a page of its own.
PAGE_BYTES = 4_000_000
_PAGE_ROWS = 10_000

# Maps each field to its column. JSON values are text.
Page = Mapping[str, Sequence[Any]]

_SELECT_MODEL = PreparedStatement(
    sa.select(models.c.id, sa.cast(models.c.labels, sa.Text)).join(jobs).where(jobs.c.id == sa.bindparam("job"))
)
_IN_POSITION_RANGE = sa.and_(
    outcomes.c.job_id == sa.bindparam("job"), outcomes.c.position.between(sa.bindparam("first"), sa.bindparam("last"))
)
# The stored columns from which `p_positive` and `probabilities` are derived.
_PROBABILITY_COLUMNS = ("label", "probability", "probabilities")
_encode_lines = msgspec.json.Encoder().encode_lines


def fetch_page(database: Database, job_id: int, after: int, span: int, fields: Sequence[str] = FIELDS) -> Page:
    """Return the outcomes at the `span` positions that follow `after`, or an empty page if there are none.

    The values equal those of the view scoreline_results, which is slower because it builds `probabilities` in SQL.
    """
    stored_fields = tuple(
        name for name in FIELDS if name in outcomes.c and (name in fields or name in _PROBABILITY_COLUMNS)
    )
    with database.open_connection() as connection:
        model = _SELECT_MODEL(connection, job=job_id)
        rows = _build_page_statement(stored_fields)(connection, job=job_id, first=after + 1, last=after + span)
    if not model or not rows:
        return {}
    [(model_id, labels)] = model
    columns: dict[str, Sequence[Any]] = dict(zip(stored_fields, zip(*rows, strict=True), strict=True))
    columns |= _derive_probabilities(msgspec.json.decode(labels), *map(columns.__getitem__, _PROBABILITY_COLUMNS))
    columns |= {"model_id": [model_id] * len(rows), "truncated": list(map(bool, columns.get("truncated", ())))}
    return {name: columns[name] for name in fields}


def split_into_spans(database: Database, job_id: int, after: int, count: int) -> Iterator[tuple[int, int]]:
    """Split the `count` positions that follow `after` by PAGE_BYTES. Yields (after, span) for `fetch_page`."""
    select_total_size, select_row_sizes = _build_size_statements(database.is_postgresql)
    parameters = {"job": job_id, "first": after + 1, "last": after + count}
    with database.open_connection() as connection:
        sizes = (
            select_row_sizes(connection, **parameters)
            if (select_total_size(connection, **parameters)[0][0] or 0) > PAGE_BYTES
            else []
        )
    end, remaining_bytes = after + count, PAGE_BYTES
    for position, row_bytes in sizes:
        if row_bytes > remaining_bytes and position - 1 > after:
            yield after, position - 1 - after
            after, remaining_bytes = position - 1, PAGE_BYTES
        remaining_bytes -= row_bytes
    yield after, end - after


def iterate_pages(database: Database, job_id: int, submitted: int, fields: Sequence[str] = FIELDS) -> Iterator[Page]:
    large_fields = {"text", "metadata"}.intersection(fields)
    for start in range(0, submitted, _PAGE_ROWS):
        for after, span in (
            split_into_spans(database, job_id, start, _PAGE_ROWS) if large_fields else [(start, _PAGE_ROWS)]
        ):
            if columns := fetch_page(database, job_id, after, span, fields):
                yield columns


def _derive_probabilities(
    labels: list[str],
    predicted_labels: Sequence[str | None],
    probability: Sequence[float | None],
    stored_json: Sequence[str | None],
) -> dict[str, Sequence[Any]]:
    """Return the derived probability columns, which are None for a rejection.

    For a binary model, only the predicted label's probability is stored.
    """
    if len(labels) != 2:
        return {"p_positive": [by_label and by_label.get("positive") for by_label in decode_json_column(stored_json)]}
    predicted_probability, predicted = np.array(probability, np.float64), np.array(predicted_labels, object)
    columns_by_label = {
        label: np.where(predicted == label, predicted_probability, 1 - predicted_probability).tolist()
        for label in labels
    }
    first, second = labels
    objects: list[Any] = [
        {first: first_value, second: second_value}
        for first_value, second_value in zip(*columns_by_label.values(), strict=True)
    ]
    texts: list[Any] = _encode_lines(objects).decode().split("\n")[:-1]
    positive = columns_by_label.get("positive") or [None] * len(predicted_labels)
    for rejected_index in np.flatnonzero(np.isnan(predicted_probability)).tolist():
        texts[rejected_index] = positive[rejected_index] = None
    return {"p_positive": positive, "probabilities": texts}


def decode_json_column(column: Sequence[str | None]) -> list[Any]:
    """Decode a column of JSON texts in one call."""
    return msgspec.json.decode(f"[{','.join([text or 'null' for text in column])}]", type=list)


@cache
def _build_page_statement(names: tuple[str, ...]) -> PreparedStatement:
    columns = (sa.cast(column, sa.Text) if column.type is JsonText else column for column in outcomes.c[names])
    return PreparedStatement(sa.select(*columns).where(_IN_POSITION_RANGE).order_by(outcomes.c.position))


@cache
def _build_size_statements(is_postgresql: bool) -> tuple[PreparedStatement, PreparedStatement]:
    """Return statements for the total size of the rows and for the size of each row, in bytes."""
    length, sql_type = (sa.func.octet_length, sa.Text) if is_postgresql else (sa.func.length, sa.LargeBinary)
    first, *others = (
        sa.func.coalesce(length(sa.cast(column, sql_type)), 0) for column in outcomes.c["review_id", "text", "metadata"]
    )
    size = sum(others, first)
    row_sizes = sa.select(outcomes.c.position, size).where(_IN_POSITION_RANGE).order_by(outcomes.c.position)
    return PreparedStatement(sa.select(sa.func.sum(size)).where(_IN_POSITION_RANGE)), PreparedStatement(row_sizes)
