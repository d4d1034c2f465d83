"""Runs a user's SQL query on any database for which SQLAlchemy has a driver."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from scoreline.db.driver_errors import describe_error
from scoreline.db.urls import CONNECT_TIMEOUT_SECONDS, format_url, get_source_name, has_several_hosts, parse_url
from scoreline.errors import InputError, SettingsError
from scoreline.files.columns import deduplicate_names
from scoreline.files.rows import CHUNK_ROWS

Page = Sequence[Sequence[Any]]
type QueryResult = tuple[list[str], Iterator[Page]]

# psycopg parses only these output formats. The settings end with the transaction, so they are safe behind a pooler.
# "ISO" keeps the server's order of day and month for the query's literals. Servers that imitate PostgreSQL may lack a
# setting, hence pg_settings.
_SET_OUTPUT_FORMATS = """
    SELECT set_config(
        name, CASE name WHEN 'DateStyle' THEN 'ISO' WHEN 'IntervalStyle' THEN 'postgres' ELSE '1' END, true)
    FROM pg_settings WHERE name IN ('DateStyle', 'IntervalStyle', 'extra_float_digits')"""


class SourceQuery:
    """Never commits on the queried database. `source_name` is hashed into stored `--since` cursor names."""

    def __init__(self, sql: str, url: str) -> None:
        parsed_url = parse_url(url)
        self.sql, self.source_name = sql.strip().rstrip(";"), get_source_name(url)
        self._display_name = format_url(parsed_url)
        if parsed_url.get_backend_name() == "sqlite" and not parsed_url.query and not Path(self.source_name).is_file():
            raise InputError(f"Cannot query {self.source_name}: there is no such file.")
        try:
            self._engine = sa.create_engine(
                _add_default_options(parsed_url), hide_parameters=True, poolclass=sa.NullPool
            )
        except (ImportError, sa.exc.NoSuchModuleError) as error:
            raise SettingsError(f"There is no driver for {self.source_name} ({error}). Install one with pip.") from None
        except sa.exc.ArgumentError, ValueError:
            raise SettingsError(f"The URL of {self._display_name} has an invalid host, port or option.") from None
        # The newline ends a trailing SQL comment.
        self._statement = sa.text(self.sql.replace(":", r"\:") + "\n")

    @contextmanager
    def execute_query(self, statement: sa.Executable | None = None) -> Iterator[QueryResult]:
        """Execute `statement`, by default the user's query.

        Yields the column names and an iterator over pages of rows.
        """
        try:
            with self._engine.connect() as connection:
                if connection.dialect.name == "postgresql":
                    connection.exec_driver_sql(_SET_OUTPUT_FORMATS)
                statement = self._statement if statement is None else statement
                result = connection.execute(statement, execution_options={"yield_per": CHUNK_ROWS})
                yield deduplicate_names(result.keys()), iter(result.partitions(CHUNK_ROWS))
        except sa.exc.SQLAlchemyError as error:
            cause = describe_error(getattr(error, "orig", error))
            raise InputError(f"The query on {self._display_name} failed: {cause}") from None

    def select_columns(self, names: Sequence[str]) -> AbstractContextManager[QueryResult]:
        """Run the query as a subquery, reading only the columns `names`."""
        table = self._build_subquery(names)
        return self.execute_query(sa.select(*(table.c[name] for name in names)))

    def select_since(self, names: Sequence[str], since_name: str, start: object) -> AbstractContextManager[QueryResult]:
        """As `select_columns`, ordered by the column `since_name`, which must be in `names`.

        Unless `start` is None, only the rows in which that column is NULL or at least `start` are read.
        """
        table = self._build_subquery(names)
        since, statement = table.c[since_name], sa.select(*(table.c[name] for name in names))
        if start is not None:
            bound = sa.bindparam("start", start, sa.types.NullType())
            statement = statement.where(sa.or_(since >= bound, since.is_(None)))
        return self.execute_query(statement.order_by(since))

    def _build_subquery(self, names: Sequence[str]) -> sa.Subquery:
        quoted_names = (sa.quoted_name(name, quote=True) for name in dict.fromkeys(names))
        return self._statement.columns(*map(sa.column, quoted_names)).subquery("q")


def _add_default_options(url: sa.URL) -> sa.URL:
    if url.drivername != "postgresql+psycopg":
        return url
    defaults = {"client_encoding": "utf8"}
    if has_several_hosts(url):  # psycopg's default would wait 130 s for each host that is down
        defaults["connect_timeout"] = CONNECT_TIMEOUT_SECONDS
    return url.set(query={**defaults, **url.query})
