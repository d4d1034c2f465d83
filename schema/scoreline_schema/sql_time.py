"""UTC time expressions that the database evaluates, so that clock skew between hosts has no effect."""

from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement


class UtcDateTime(sa.TypeDecorator[datetime]):
    """A timestamp column that returns aware UTC datetimes. SQLite stores it as text with no time zone."""

    impl = sa.DateTime(timezone=True)
    cache_ok = True

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


class Now(FunctionElement[datetime]):
    """`Now()` is the database's current time. `Now(seconds)` adds an offset."""

    type = UtcDateTime()
    inherit_cache = True


@compiles(Now, "postgresql")
def _compile_now_postgresql(now: Now, compiler: SQLCompiler, **options: Any) -> str:
    seconds = compiler.process(now.clauses, **options)
    return f"(statement_timestamp() + make_interval(secs => {seconds}))" if seconds else "statement_timestamp()"


@compiles(Now, "sqlite")
def _compile_now_sqlite(now: Now, compiler: SQLCompiler, **options: Any) -> str:
    seconds = compiler.process(now.clauses, **options)
    modifier = f", ({seconds}) || ' seconds'" if seconds else ""
    return f"strftime('%Y-%m-%d %H:%M:%f', 'now'{modifier})"


class Epoch(FunctionElement[float]):
    """`Epoch(timestamp)` converts a timestamp to Unix time, in seconds."""

    type = sa.Double()
    inherit_cache = True


@compiles(Epoch, "postgresql")
def _compile_epoch_postgresql(epoch: Epoch, compiler: SQLCompiler, **options: Any) -> str:
    return f"date_part('epoch', {compiler.process(epoch.clauses, **options)})"


@compiles(Epoch, "sqlite")
def _compile_epoch_sqlite(epoch: Epoch, compiler: SQLCompiler, **options: Any) -> str:
    return f"((julianday({compiler.process(epoch.clauses, **options)}) - 2440587.5) * 86400)"
