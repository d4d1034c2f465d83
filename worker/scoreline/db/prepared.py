"""Statements on the per-batch path. They are compiled once and sent directly to the driver, which halves their time."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.sql.compiler import SQLCompiler


class PreparedStatement:
    """Bypasses SQLAlchemy's type conversion, so parameters and results must be numbers, text or bytes."""

    def __init__(self, statement: sa.ClauseElement) -> None:
        self._statement = statement
        self._compiled: dict[tuple[str, ...], tuple[SQLCompiler, dict[str, Any]]] = {}

    def __call__(self, connection: sa.Connection, **values: object) -> list[Any]:
        """Execute the statement and return its rows.

        In an INSERT or UPDATE, a key of `values` may be a column to set.
        """
        cache_key = connection.dialect.name, *values
        if cache_key not in self._compiled:
            new_compiled: Any = self._statement.compile(dialect=connection.dialect, column_keys=list(values))
            self._compiled[cache_key] = new_compiled, new_compiled.construct_params(values) | dict.fromkeys(values)
        compiled, constants = self._compiled[cache_key]
        parameters = constants | values
        driver: Any = connection.connection.driver_connection
        if compiled.positiontup is not None:
            cursor = driver.execute(compiled.string, [parameters[name] for name in compiled.positiontup])
            return list(cursor)
        cursor = driver.execute(compiled.string, parameters)
        return [] if cursor.rownumber is None else list(cursor.fetchall())
