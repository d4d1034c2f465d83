"""PostgreSQL connections that work through a transaction pooler, and under any default settings of the server.

Nothing in this package changes a session's state. Behind a pooler, the next transaction may run in another
session, and another application's may run in this one.
"""

import os
import selectors
from typing import Any, Self

import psycopg
import sqlalchemy as sa
from psycopg.pq import TransactionStatus

from scoreline.db.driver_errors import UnsupportedDatabaseError
from scoreline.db.urls import CONNECT_TIMEOUT_SECONDS, format_url, has_several_hosts
from scoreline.errors import SettingsError

# For ANALYZE (SKIP_LOCKED), VACUUM (TRUNCATE) and plan_cache_mode.
MINIMUM_VERSION = 12

# A peer that vanished is noticed in about 20 s, rather than in the hours that TCP takes by default.
_TIMEOUT_OPTIONS = {
    "connect_timeout": CONNECT_TIMEOUT_SECONDS,
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "2",
    "tcp_user_timeout": "20000",
}
# A serialization failure means that a concurrent writer has committed, so a retry rarely fails again.
_SERIALIZATION_RETRY_LIMIT = 100

_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


def create_engine(url: sa.URL, application_name: str, **engine_options: Any) -> sa.Engine:
    defaults = dict(_TIMEOUT_OPTIONS)
    if has_several_hosts(url) and "PGTARGETSESSIONATTRS" not in os.environ:
        defaults["target_session_attrs"] = "read-write"  # libpq's default accepts a standby
    connect_args = {name: value for name, value in defaults.items() if name not in url.query} | {
        "application_name": application_name,
        "client_encoding": "utf8",
        "autocommit": True,
        "cursor_factory": _Cursor,
    }
    try:
        engine = sa.create_engine(url, connect_args=connect_args, use_native_hstore=False, **engine_options)
    except sa.exc.ArgumentError, ValueError:
        raise SettingsError(f"The URL of {format_url(url)} has an invalid host, port or option.") from None
    sa.event.listen(engine, "connect", _configure_connection, insert=True)  # before SQLAlchemy's own first queries
    sa.event.listen(engine, "checkout", _drop_if_closed)
    return engine


def check_writable(connection: sa.Connection, *, needs_create: bool) -> None:
    """Raise unless the session can write and, with `needs_create`, can create tables."""
    read_only, schema, can_create = connection.exec_driver_sql(
        "SELECT current_setting('transaction_read_only') = 'on', current_schema(),"
        " has_schema_privilege(current_schema(), 'CREATE')"
    ).one()
    if read_only:
        raise UnsupportedDatabaseError("it is a standby, or default_transaction_read_only is on. Use the primary")
    if needs_create and schema is None:
        raise UnsupportedDatabaseError("search_path names no schema that the role can use. Create one, or grant USAGE")
    if needs_create and not can_create:
        raise UnsupportedDatabaseError(f"the role cannot create tables. Grant it CREATE on schema {schema}")


class _Cursor(psycopg.Cursor[Any]):
    """Makes a statement's results independent of the session's settings."""

    __slots__ = ()

    def execute(self, query: Any, params: Any = None, *, binary: bool | None = None, **options: Any) -> Self:
        """Request binary results, which DateStyle, IntervalStyle, bytea_output and extra_float_digits do not affect.

        Explicit transactions are READ COMMITTED. An autocommit statement runs at default_transaction_isolation, where
        a concurrent update can roll it back, so it is retried.
        """
        retries_left = _SERIALIZATION_RETRY_LIMIT
        while True:
            try:
                return super().execute(query, params, binary=binary is not False, **options)
            except psycopg.errors.SerializationFailure:
                if not retries_left or self.connection.info.transaction_status != TransactionStatus.IDLE:
                    raise
                retries_left -= 1


def _configure_connection(connection: psycopg.Connection[Any], _: object) -> None:
    try:
        _check_server(connection.info)
        if _is_pooled(connection):
            connection.prepare_threshold = None  # a prepared statement exists in one server session only
    except BaseException:
        connection.close()
        raise


def _check_server(info: psycopg.ConnectionInfo) -> None:
    if info.server_version < MINIMUM_VERSION * 10_000:
        version = info.parameter_status("server_version")
        raise UnsupportedDatabaseError(f"its version is {version}, and scoreline needs {MINIMUM_VERSION} or later")
    if (encoding := info.parameter_status("server_encoding")) not in ("UTF8", "SQL_ASCII"):
        raise UnsupportedDatabaseError(f"it stores {encoding}, which cannot hold every id. Use a UTF8 database")


def _is_pooled(connection: psycopg.Connection[Any]) -> bool:
    """A pooler must route cancel requests itself, so the process id in its handshake is not the server session's."""
    return connection.execute("SELECT pg_backend_pid()").fetchone() != (connection.info.backend_pid,)


def _drop_if_closed(connection: Any, *_: object) -> None:
    """An idle connection has something to read only if the server has closed it. This costs less than a ping."""
    with _Selector() as selector:
        if connection.closed or (selector.register(connection.fileno(), selectors.EVENT_READ) and selector.select(0)):
            raise sa.exc.DisconnectionError
