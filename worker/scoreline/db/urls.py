"""Parses database URLs, and formats them without their secrets."""

import re
from itertools import zip_longest
from pathlib import Path
from urllib.parse import unquote

import sqlalchemy as sa

from scoreline.errors import SettingsError

# For each host of a PostgreSQL URL, unless it has a `connect_timeout`.
CONNECT_TIMEOUT_SECONDS = "5"

_ADDRESS = r"(?:\[([^\]/]*)\]|([^\[\]:,/?@]*))(?::([0-9]*))?"
# Credentials are matched only if the URL cannot be read without them, so that an "@" in the query does not end them.
_POSTGRESQL_URL = re.compile(
    r"(?P<prefix>postgres(?:ql)?(?:\+\w+)?://(?:[^:/]*(?::[^@]*)?@)??)"
    rf"(?P<addresses>{_ADDRESS}(?:,{_ADDRESS})*)"
    r"(?P<suffix>(?:/[^?@]*(?:\?\w+=.*)?|\?[^@]*)?)"
)
# A bare "@" in the password would put the rest of it into the host, and from there into messages.
_AT_SIGN_AFTER_PASSWORD = re.compile(r"://[^:/]*:[^@]*@[^=]*@")


def parse_url(text: str) -> sa.URL:
    """Parse a SQLAlchemy URL or a libpq URL. The hosts of a list become the query parameters `host` and `port`."""
    url, addresses = _split_url(text)
    if addresses:
        matches = [match for address in addresses.split(",") if (match := re.fullmatch(_ADDRESS, address))]
        hosts = ",".join(unquote(match[1] or match[2] or "") for match in matches)
        ports = ",".join(match[3] or "" for match in matches)
        url = url.set(query={"host": hosts, **({"port": ports} if ports.strip(",") else {}), **url.query})
    query_hosts, query_port = url.query.get("host"), url.query.get("port")
    if isinstance(query_hosts, str) and isinstance(query_port, str) and "," not in query_port:
        # libpq applies one port to every host, where SQLAlchemy needs one for each.
        url = url.update_query_dict({"port": ",".join(query_port for _ in query_hosts.split(","))})
    return url


def has_several_hosts(url: sa.URL) -> bool:
    hosts = url.query.get("host", "")
    return not isinstance(hosts, str) or "," in hosts


def get_source_name(text: str) -> str:
    """Identify a database by its URL without the password and the query. Stored `--since` cursor names hash this."""
    return _render_url(*_split_url(text))


def parse_database_url(text: str) -> sa.URL:
    """Parse and validate the URL of scoreline's own database, and select the driver."""
    url = parse_url(text)
    if url.get_backend_name() == "postgresql":
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() != "sqlite":
        raise SettingsError(f"The database must be PostgreSQL or SQLite, not {url.get_backend_name()}.")
    if not url.database or url.database == ":memory:":
        raise SettingsError("An SQLite database must be a file, since several processes share it: sqlite:///FILE.")
    return url.set(drivername="sqlite", database=str(Path(url.database).absolute()))


def format_url(url: sa.URL) -> str:
    """Format `url` for messages: without the password, and without query parameters other than `host` and `port`."""
    if url.get_backend_name() != "postgresql" or "host" not in url.query:
        return _render_url(url)
    hosts, ports = (",".join(url.normalized_query.get(name, ())) for name in ("host", "port"))
    if not isinstance(url.query["host"], str):  # SQLAlchemy's form, host=HOST:PORT&host=HOST:PORT
        return _render_url(url, hosts)
    addresses = (
        (f"[{host}]" if host.count(":") > 1 else host.replace("/", "%2F")) + (f":{port}" if port else "")
        for host, port in zip_longest(hosts.split(","), ports.split(","), fillvalue="")
    )
    return _render_url(url, ",".join(addresses))


def _split_url(text: str) -> tuple[sa.URL, str]:
    """Return the URL and, where SQLAlchemy cannot parse them, its addresses: a list, or a percent-encoded socket."""
    addresses = ""
    if match := _POSTGRESQL_URL.fullmatch(text):
        addresses = match["addresses"] if re.search("[,%]", match["addresses"]) else ""
        text = match["prefix"] + match["addresses"].removeprefix(addresses) + match["suffix"].replace("@", "%40")
    try:
        url = sa.make_url(text)
    except sa.exc.ArgumentError, ValueError:
        url = None
    if url is None or (url.password and ("@" in f"{url.host}{url.database}" or _AT_SIGN_AFTER_PASSWORD.search(text))):
        raise SettingsError(
            "The database URL cannot be read. Write it as postgresql://USER:PASSWORD@HOST:PORT/NAME or "
            "sqlite:///FILE, with special characters in the password percent-encoded."
        )
    if url.drivername in ("postgres", "postgresql"):
        url = url.set(drivername="postgresql+psycopg")
    return url, addresses


def _render_url(url: sa.URL, addresses: str = "") -> str:
    backend = url.get_backend_name()
    if backend == "sqlite":
        return url.database or "memory"
    host, port = (None, None) if addresses else (url.host, url.port)
    authority = sa.URL.create(backend, url.username, None, host, port).render_as_string()
    path = sa.URL.create(backend, database=url.database).render_as_string().removeprefix(f"{backend}://")
    return f"{authority}{addresses}{path}"
