"""Classifies the drivers' errors as outages, aborted statements or permanent errors."""

import re
import sqlite3

from scoreline.errors import ScorelineError, SettingsError, UnreachableError

READ_ONLY_SQLSTATE = "25006"

# Prefixes of SQLSTATE codes, from the appendix "PostgreSQL Error Codes".
# Connection exceptions, which include PgBouncer's own errors, and shutdowns.
_DISCONNECTED_SQLSTATES = ("08", "57P")
# Insufficient resources, an I/O error, and a primary that was demoted.
_UNAVAILABLE_SQLSTATES = ("53", "58030", READ_ONLY_SQLSTATE)
# Deadlocks and serialization failures, lock_timeout, statement_timeout, and the two transaction timeouts.
_ABORTED_SQLSTATES = ("40", "55P03", "57014", "25P03", "25P04")

_UNAVAILABLE_SQLITE_CODES = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_NOMEM)
_ABORTED_SQLITE_CODES = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)

# libpq gives no SQLSTATE for a failed connection, so these are messages of libpq, PostgreSQL and PgBouncer.
# Any other message, such as a translated one, counts as an outage.
_CONNECTION_REFUSAL = re.compile(
    r"authentication failed|no password supplied|pg_hba\.conf|not permitted to log in|permission denied for database"
    r'|" does not exist|no such (database|user)|unsupported startup parameter|unrecognized configuration parameter'
    r"|invalid .*value|invalid port number|certificate verify failed|does not match host name|does not support SSL"
)
# psycopg lists each failed attempt on a line of its own, if it made several.
_CONNECTION_ATTEMPT = re.compile(r"^- host: (.*?), port: (.*?), hostaddr: \S+: (.*)", re.MULTILINE)


class UnsupportedDatabaseError(Exception):
    """The database lacks something that scoreline needs. `translate_error` adds its name to the message."""


class StatementAbortedError(UnreachableError):
    """A database that is up aborted a statement, after a timeout or a deadlock. A retry may work."""


def translate_error(error: BaseException, database_name: str, *, is_connection_error: bool) -> ScorelineError:
    """`is_connection_error` says whether the driver's class for `error` is one that includes lost connections."""
    cause = describe_error(error)
    sqlstate = getattr(error, "sqlstate", None) or ""
    sqlite_code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # the primary code of an extended one
    if sqlstate.startswith(_ABORTED_SQLSTATES) or sqlite_code in _ABORTED_SQLITE_CODES:
        return StatementAbortedError(f"{database_name} aborted a statement: {cause}.")
    if sqlstate.startswith(_UNAVAILABLE_SQLSTATES) or sqlite_code in _UNAVAILABLE_SQLITE_CODES:
        return UnreachableError(f"{database_name} is unavailable: {cause}.")
    got_no_response = is_connection_error and not (sqlstate or sqlite_code or _CONNECTION_REFUSAL.search(cause))
    if got_no_response or sqlstate.startswith(_DISCONNECTED_SQLSTATES):
        return UnreachableError(f"Cannot reach {database_name}: {cause}.")
    return SettingsError(f"Cannot use {database_name}: {cause}.")


def describe_error(error: BaseException) -> str:
    """Return the first line of the message, since the others can quote a row, or else one cause for each host."""
    message = str(error)
    if getattr(error, "sqlstate", None) is None and (attempts := _CONNECTION_ATTEMPT.findall(message)):
        causes = (f"{_strip_prefix(cause)} (host {host}, port {port})" for host, port, cause in attempts)
        return "; ".join(dict.fromkeys(causes))
    return _strip_prefix(message.partition("\n")[0])


def _strip_prefix(line: str) -> str:
    """Remove libpq's "connection to server at ... failed: ", which repeats the address."""
    return re.sub(r"^connection (failed|is bad): (connection to server .*? failed: )?", "", line).strip()
