"""Bulk insertion of columnar data: binary COPY on PostgreSQL, `executemany` on SQLite."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from scoreline.db.prepared import PreparedStatement
from scoreline_schema.sql_time import Now, UtcDateTime
from scoreline_schema.string_array import StringArray
from scoreline_schema.tables import JsonText

# Either numbers with the SQL column's width, where NaN is NULL, or strings, where an empty string is NULL. Strings hold
# UTF-8 for a text or JSON column, and big-endian bytes for an integer column.
Column = NDArray[Any] | StringArray

_SELECT_NOW = PreparedStatement(sa.select(Now()))


def write_rows(
    connection: sa.Connection, table: sa.Table, columns: Mapping[str, Column], constants: Mapping[str, np.integer]
) -> None:
    """Insert `columns` into `table`. `constants` has the same value in every row. Timestamps get the current time."""
    populated = {
        name: values for name, values in columns.items() if not isinstance(values, StringArray) or values.data.size
    }
    (_copy_rows if connection.dialect.name == "postgresql" else _insert_rows)(connection, table, populated, constants)


def _copy_rows(
    connection: sa.Connection, table: sa.Table, columns: Mapping[str, Column], constants: Mapping[str, np.integer]
) -> None:
    from scoreline.db.copy_format import encode_rows

    row_count = len(next(iter(columns.values())))
    all_columns = {**columns, **{name: np.full(row_count, value) for name, value in constants.items()}}
    rows = encode_rows(
        [(_encode_column(values), table.c[name].type is JsonText) for name, values in all_columns.items()]
    )
    statement = f"COPY {table.name} ({', '.join(all_columns)}) FROM STDIN (FORMAT binary)"
    with connection.connection.cursor().copy(statement) as copy:
        copy.write(rows.data)


def _insert_rows(
    connection: sa.Connection, table: sa.Table, columns: Mapping[str, Column], constants: Mapping[str, np.integer]
) -> None:
    """Avoids binding None, which the driver tries to adapt, and constants. Those would take a quarter of the time."""
    expressions = {
        name: "nullif(?, '')" if isinstance(values, StringArray) else "?" for name, values in columns.items()
    }
    expressions |= {name: f"{value:d}" for name, value in constants.items()}
    [(now,)] = _SELECT_NOW(connection)
    expressions |= {column.name: f"'{now}'" for column in table.c if isinstance(column.type, UtcDateTime)}
    rows: Any = zip(*(_convert_to_parameters(values, table.c[name]) for name, values in columns.items()), strict=True)
    statement = f"INSERT INTO {table.name} ({', '.join(expressions)}) VALUES ({', '.join(expressions.values())})"
    connection.connection.cursor().executemany(statement, rows)


def _encode_column(values: Column) -> StringArray:
    if isinstance(values, StringArray):
        return values
    is_present = values == values  # false only for NaN
    big_endian = values[is_present].astype(values.dtype.newbyteorder(">"))
    return StringArray.from_lengths(big_endian.view(np.uint8), is_present * values.itemsize)


def _convert_to_parameters(values: Column, column: sa.Column[Any]) -> list[Any]:
    if not isinstance(values, StringArray):
        numbers = values.view(np.int8) if values.dtype == bool else values
        return numbers.tolist()  # type: ignore[no-any-return]  # SQLite itself stores NaN as NULL
    if isinstance(column.type, sa.Integer):
        return [int.from_bytes(raw, signed=True) if raw else "" for raw in values.tolist()]
    return values.decode_texts()
