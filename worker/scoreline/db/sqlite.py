"""SQLite connections, and the features that the SQLite library must have."""

import sqlite3
from contextlib import closing
from typing import Any

import sqlalchemy as sa
import tenacity

from scoreline.db.driver_errors import UnsupportedDatabaseError

# For RETURNING.
MINIMUM_VERSION = (3, 35)

_LOCK_TIMEOUT_SECONDS = 30


def create_engine(url: sa.URL, **engine_options: Any) -> sa.Engine:
    engine = sa.create_engine(url, connect_args={"timeout": _LOCK_TIMEOUT_SECONDS}, **engine_options)
    sa.event.listen(engine, "do_connect", lambda *_: check_library())  # before the file is created
    sa.event.listen(engine, "connect", _configure_connection)
    return engine


def check_library() -> None:
    """Raise if the SQLite library that Python has loaded cannot run scoreline's SQL."""
    fix = "Use a Python with a newer SQLite, such as uv's or conda-forge's, or use PostgreSQL"
    library = f"this Python has SQLite {sqlite3.sqlite_version}"
    if sqlite3.sqlite_version_info < MINIMUM_VERSION:
        minimum = ".".join(map(str, MINIMUM_VERSION))
        raise UnsupportedDatabaseError(f"{library}, and scoreline needs {minimum} or later. {fix}")
    with closing(sqlite3.connect(":memory:")) as connection:
        try:
            connection.execute("SELECT * FROM json_each('[]')")  # a build option before 3.38
        except sqlite3.OperationalError:
            raise UnsupportedDatabaseError(f"{library}, built without the JSON functions. {fix}") from None


def _configure_connection(connection: sqlite3.Connection, _: object) -> None:
    # Switching to WAL takes a lock for which SQLite does not wait, and processes that start together race for it.
    tenacity.Retrying(
        retry=tenacity.retry_if_exception_message(match="database is locked"),
        wait=tenacity.wait_random(0, 0.05),
        stop=tenacity.stop_after_delay(_LOCK_TIMEOUT_SECONDS),
        reraise=True,
    )(connection.execute, "PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA foreign_keys = ON")
    connection.execute("PRAGMA secure_delete = ON")  # overwrite deleted review text
    # KiB; enough for the index pages that one batch touches.
    connection.execute("PRAGMA cache_size = -64000")
    # In pages. One batch exceeds the default, so every modified index page would be checkpointed after every batch.
    connection.execute("PRAGMA wal_autocheckpoint = 16000")
