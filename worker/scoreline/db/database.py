"""Connections, transactions, schema setup, and retries during an outage."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import sqlalchemy as sa
import tenacity
from sqlalchemy.dialects.postgresql import insert as postgresql_insert
from sqlalchemy.dialects.sqlite import insert as sqlite_insert

from scoreline.db import sqlite
from scoreline.db.driver_errors import (
    READ_ONLY_SQLSTATE,
    StatementAbortedError,
    UnsupportedDatabaseError,
    translate_error,
)
from scoreline.db.urls import format_url, parse_database_url
from scoreline.errors import ScorelineError, SettingsError, UnreachableError, WrongServerError
from scoreline_schema import install, tables

log = logging.getLogger(__name__)
# For annotating transaction hooks outside this package, which pass the connection back without using it.
type Connection = sa.Connection

SCHEMA_REVISION = tables.REVISION
WORKER_APPLICATION_NAME = "scoreline worker"
# How long a client retries during an outage, once it has connected successfully. Workers retry indefinitely.
CLIENT_RETRY_TIMEOUT_SECONDS = 60.0
# The first half of each advisory lock key, which separates scoreline's locks from other applications'.
ADVISORY_LOCK_CLASS = 0x5C03E11E
# Job ids start at 1, so this advisory lock is free for schema changes.
_SCHEMA_LOCK_ID = 0
BEGIN_READ_COMMITTED = "BEGIN ISOLATION LEVEL READ COMMITTED"
_ENGINE_OPTIONS = {
    "isolation_level": "AUTOCOMMIT",  # `begin_transaction` sends its own BEGIN
    "pool_use_lifo": True,  # reuse the connection with prepared statements and warm caches
    "hide_parameters": True,  # they contain review text
}


class Database:
    def __init__(self, url: str, application: str = "scoreline") -> None:
        self.url = parse_database_url(url)
        self.is_postgresql = self.url.get_backend_name() == "postgresql"
        self.name = f"{'PostgreSQL' if self.is_postgresql else 'SQLite'} at {format_url(self.url)}"
        if self.is_postgresql:
            from scoreline.db import postgresql  # deferred, so that SQLite users do not import psycopg

            self.engine = postgresql.create_engine(self.url, application, **_ENGINE_OPTIONS)
        else:
            self.engine = sqlite.create_engine(self.url, **_ENGINE_OPTIONS)
        # The dialect's own INSERT, which takes ON CONFLICT clauses.
        self.insert: Callable[[sa.Table], Any] = postgresql_insert if self.is_postgresql else sqlite_insert
        self.known_model_ids: set[str] = set()  # safe to cache, as models are never deleted
        self._pid = os.getpid()

    @contextmanager
    def open_connection(self) -> Iterator[sa.Connection]:
        """Yield a connection in autocommit mode, translating driver errors into `ScorelineError`."""
        if self._pid != os.getpid():  # forked, as under gunicorn: the pooled sockets are the parent's
            self._pid = os.getpid()
            self.engine.dispose(close=False)
        try:
            with self.engine.begin() as connection:
                yield connection
        except (sa.exc.DBAPIError, self.engine.dialect.loaded_dbapi.Error, UnsupportedDatabaseError) as error:
            raise self._translate_error(getattr(error, "orig", error)) from None

    @contextmanager
    def begin_transaction(self, *job_ids: int, exclusive: bool = False) -> Iterator[sa.Connection]:
        """Yield a connection in a write transaction that holds a shared or `exclusive` lock on each of `job_ids`.

        On SQLite, every write transaction is exclusive.
        """
        begin = BEGIN_READ_COMMITTED if self.is_postgresql else "BEGIN IMMEDIATE"
        for job_id in job_ids if self.is_postgresql else ():
            # Unlike row locks, advisory locks queue fairly, so continuous commits cannot starve `cancel_job`.
            function = "pg_advisory_xact_lock" if exclusive else "pg_advisory_xact_lock_shared"
            begin += f"; SELECT {function}({ADVISORY_LOCK_CLASS}, {job_id % 2**31})"
        with self.open_connection() as connection:
            execute_script(connection, begin)
            yield connection

    def has_schema(self) -> bool:
        """Return whether the database has scoreline's schema, without creating anything."""
        if not self.is_postgresql and not Path(str(self.url.database)).exists():
            try:
                sqlite.check_library()
            except UnsupportedDatabaseError as error:
                raise self._translate_error(error) from None
            return False
        with self.open_connection() as connection:
            return install.get_revision(connection) is not None

    def check_writable(self) -> None:
        """Raise `SettingsError` if the schema cannot be written to or, if it does not exist yet, created."""
        if self.is_postgresql:
            from scoreline.db import postgresql

            with self.open_connection() as connection:
                postgresql.check_writable(connection, needs_create=install.get_revision(connection) is None)
            return
        file = Path(str(self.url.database))
        if not os.access(file.parent, os.W_OK):  # the write-ahead log is a separate file
            raise SettingsError(f"Cannot use {self.name}: {file.parent} is missing or not writable.")
        if file.exists() and not os.access(file, os.W_OK):
            raise SettingsError(f"Cannot use {self.name}: the file is not writable.")

    def list_disabled_durability_settings(self) -> list[str]:
        """Return the PostgreSQL settings that are off, and so let a crash lose committed transactions."""
        if not self.is_postgresql:
            return []
        with self.open_connection() as connection:
            names = "fsync", "synchronous_commit"
            return [name for name in names if connection.exec_driver_sql(f"SHOW {name}").scalar() == "off"]

    def prepare_schema(self, *, upgrade: bool = False) -> str:
        """Create the schema if it is missing or, with `upgrade`, migrate it. Return the database's identity."""
        with self.open_connection() as connection:
            revision = install.get_revision(connection)
        if revision is None or (upgrade and revision < tables.REVISION):
            self.check_writable()
            with self.begin_transaction(_SCHEMA_LOCK_ID, exclusive=True) as connection:
                if upgrade:
                    install.upgrade_schema(connection)
                elif install.get_revision(connection) is None:
                    install.create_schema(connection)
        return self.get_identity()

    def get_identity(self) -> str:
        """Return the database's random id.

        Raises `WrongServerError` unless the schema is at this release's revision.
        """
        with self.open_connection() as connection:
            if (revision := install.get_revision(connection)) == tables.REVISION:
                return str(connection.scalar(sa.select(tables.database_state.c.identity)))
        if revision is None:
            raise WrongServerError(f"{self.name} no longer has scoreline's tables.")
        age, fix = (
            ("a newer", "Upgrade scoreline here")
            if revision > tables.REVISION
            else ("an older", "Run `scoreline db upgrade`")
        )
        raise WrongServerError(
            f"{self.name} has {age} schema ({revision}) than this scoreline ({tables.REVISION}). {fix}."
        )

    def close(self) -> None:
        self.engine.dispose()

    def _translate_error(self, error: Exception) -> ScorelineError:
        if getattr(error, "sqlstate", None) == READ_ONLY_SQLSTATE:  # a primary that was demoted in a failover
            self.engine.dispose()
        driver = self.engine.dialect.loaded_dbapi
        # psycopg raises InternalError if the peer sends a last error and disconnects during a ROLLBACK.
        is_connection_error = isinstance(error, driver.OperationalError | driver.InterfaceError | driver.InternalError)
        return translate_error(error, self.name, is_connection_error=is_connection_error)


def execute_script(connection: sa.Connection, script: str) -> None:
    """Run `script`, which has no parameters, in one round trip. On PostgreSQL it may hold several statements."""
    driver: Any = connection.connection.driver_connection
    if connection.dialect.name == "postgresql":
        driver.cursor().execute(script, binary=False)  # binary results need the protocol that takes one statement
    else:
        driver.execute(script)


def retry_on_outage[T](action: Callable[[], T], timeout: float = CLIENT_RETRY_TIMEOUT_SECONDS) -> T:
    """Call `action`, retrying on `UnreachableError` for up to `timeout` seconds.

    `action` must be idempotent, since a commit can succeed while its response is lost. An aborted statement is retried
    for at most CLIENT_RETRY_TIMEOUT_SECONDS, since its cause may be permanent.
    """
    if timeout > 0:
        with suppress(UnreachableError):  # fast path, without tenacity's setup cost
            return action()

    def log_retry(state: tenacity.RetryCallState) -> None:
        if state.outcome and state.attempt_number % 20 == 1:
            log.warning("%s Trying again.", state.outcome.exception())

    def should_stop(state: tenacity.RetryCallState) -> bool:
        aborted = state.outcome and isinstance(state.outcome.exception(), StatementAbortedError)
        return (state.seconds_since_start or 0) >= (min(timeout, CLIENT_RETRY_TIMEOUT_SECONDS) if aborted else timeout)

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(UnreachableError),
        wait=tenacity.wait_random_exponential(0.1, max=3),
        stop=should_stop,
        before_sleep=log_retry,
        reraise=True,
    )(action)
