"""Unsupported databases are refused, and only outages are reported and retried as outages."""

import math
import sqlite3
from contextlib import closing

import pytest

from scoreline.db.database import Database, retry_on_outage
from scoreline.db.driver_errors import StatementAbortedError
from scoreline.diagnostics import run_diagnostics
from scoreline.errors import SettingsError, UnreachableError
from scoreline.settings import Settings
from tests.pgbouncer import PgBouncer


def execute_statements(url, *statements):
    with closing(Database(url)) as database, database.open_connection() as connection:
        for statement in statements:
            connection.exec_driver_sql(statement)


def assert_refused(url, cause):
    """Both `doctor` and the first use report `cause`."""
    finding = next(run_diagnostics(Settings(url), "cpu"))
    with closing(Database(url)) as database, pytest.raises(SettingsError, match=f"^Cannot use .*{cause}") as raised:
        database.prepare_schema()
    assert finding == ("database", "problem", str(raised.value))


@pytest.mark.parametrize("file_exists", [False, True])
def test_an_old_sqlite_is_refused(tmp_path, monkeypatch, file_exists):
    url = f"sqlite:///{tmp_path}/scoreline.db"
    if file_exists:
        execute_statements(url, "CREATE TABLE other (id)")
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.34.1")
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    assert_refused(url, "SQLite 3.34.1, and scoreline needs 3.35 or later")
    assert (tmp_path / "scoreline.db").exists() == file_exists


def test_a_file_that_is_not_a_database_is_refused(tmp_path):
    (tmp_path / "scoreline.db").write_text("id,text\n" * 100)
    assert_refused(f"sqlite:///{tmp_path}/scoreline.db", "not a database")


def test_an_old_postgresql_is_refused(postgres, monkeypatch):
    monkeypatch.setattr("scoreline.db.postgresql.MINIMUM_VERSION", 99)
    assert_refused(postgres.build_database_url(), r"its version is \d+.*, and scoreline needs 99 or later")


def test_a_latin1_database_is_refused(postgres):
    postgres.execute_sql("CREATE DATABASE western ENCODING LATIN1 TEMPLATE template0")
    assert_refused(postgres.build_database_url("western"), "stores LATIN1")


def test_a_refused_connection_is_not_an_outage(postgres):
    assert_refused(postgres.build_database_url("missing"), 'database "missing" does not exist')
    assert_refused(postgres.build_database_url().replace("postgres@", "nobody@"), 'role "nobody" does not exist')
    assert_refused(f"{postgres.build_database_url()}?sslmode=require", "SSL")
    assert_refused(f"{postgres.build_database_url()}?sslmode=yes", "invalid sslmode value")
    with PgBouncer(postgres, auth_type="scram-sha-256") as pgbouncer:
        url = pgbouncer.get_url(postgres.build_database_url())
        assert_refused(url, "no password supplied")
        assert_refused(f"{url}?password=wrong", "authentication failed")
        assert_refused(f"{url}?password=right&options=-cwork_mem%3D1MB", "unsupported startup parameter")


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("default_transaction_read_only=on", "read_only"),
        ("search_path=missing", "search_path"),
        ("role=pg_monitor", "CREATE"),
    ],
)
def test_a_database_in_which_the_schema_cannot_be_created_is_refused(postgres, setting, cause):
    url = postgres.create_database()
    execute_statements(url, "REVOKE CREATE ON SCHEMA public FROM PUBLIC")  # the default since PostgreSQL 15
    with closing(Database(f"{url}?options=-c{setting}")) as database, pytest.raises(SettingsError, match=cause):
        database.prepare_schema()


@pytest.mark.parametrize("statement", ["SELECT * FROM missing", "SELECT FROM WHERE"])
def test_an_invalid_statement_is_not_retried(database_url, statement):
    with pytest.raises(SettingsError, match="Cannot use"):
        retry_on_outage(lambda: execute_statements(database_url, statement), 5)


def test_a_program_limit_is_not_retried(postgres):
    with pytest.raises(SettingsError, match="array dimensions"):
        execute_statements(postgres.build_database_url(), "SELECT ARRAY[[[[[[[1]]]]]]]")


def test_a_statement_timeout_is_not_retried_indefinitely(postgres, monkeypatch):
    monkeypatch.setattr("scoreline.db.database.CLIENT_RETRY_TIMEOUT_SECONDS", 0.2)
    with pytest.raises(StatementAbortedError, match=r"aborted a statement: .*statement timeout"):
        retry_on_outage(
            lambda: execute_statements(
                postgres.build_database_url(), "SET statement_timeout = 10", "SELECT pg_sleep(5)"
            ),
            math.inf,
        )


def test_a_locked_or_full_sqlite_file_can_be_retried(tmp_path):
    url = f"sqlite:///{tmp_path}/scoreline.db"
    with (
        closing(Database(url)) as lock_owner,
        lock_owner.begin_transaction(),
        pytest.raises(StatementAbortedError, match="locked"),
    ):
        execute_statements(url, "PRAGMA busy_timeout = 0", "BEGIN IMMEDIATE")
    with pytest.raises(UnreachableError, match="is unavailable: database or disk is full"):
        execute_statements(url, "PRAGMA max_page_count = 1", "CREATE TABLE other (id)")
