"""Parsing of the broker URL, in the forms that redis-py and Celery accept."""

import inspect
import pkgutil
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

import redis
from redis.connection import parse_url, to_bool

from scoreline.errors import SettingsError

Address = tuple[str, int]
Transport = Literal["tcp", "tls", "unix"]

# The redis-py scheme that parses each accepted scheme.
_SCHEMES = {"redis": "redis", "rediss": "rediss", "sentinel": "redis", "unix": "unix", "redis+socket": "unix"}
# Other parameters are ignored. They are Celery's own, or they would change the types of replies (decode_responses,
# encoding, legacy_responses) or starve the threads that share the pool (max_connections).
_CONNECTION_PARAMETERS = frozenset(
    {
        "client_name",
        "db",
        "health_check_interval",
        "lib_name",
        "lib_version",
        "password",
        "retry_on_error",
        "retry_on_timeout",
        "socket_connect_timeout",
        "socket_keepalive",
        "socket_read_size",
        "socket_timeout",
        "username",
    }
)
# Seconds. A shorter socket_timeout would interrupt blocking reads of the stream and the Celery queue.
_MIN_SOCKET_TIMEOUT = 1.0
_INVALID_URL = (
    "The broker URL cannot be read. Write it as redis://:PASSWORD@HOST:PORT/NUMBER, or rediss:// for TLS, "
    "unix:///PATH or sentinel://HOST;sentinel://HOST?master_name=NAME, with special characters in the password "
    "percent-encoded."
)


@dataclass(frozen=True)
class BrokerUrl:
    """`addresses` are Sentinels if `master_name` is set, and otherwise Redis servers. A Unix socket has none."""

    transport: Transport
    addresses: list[Address]
    options: dict[str, Any] = field(repr=False)
    master_name: str | None = None
    sentinel_options: dict[str, Any] = field(default_factory=dict, repr=False)

    @property
    def name(self) -> str:
        """A description for messages, without credentials."""
        location = self.options.get("path") or ";".join(map(format_address, self.addresses))
        if self.master_name:
            return f"Redis {self.master_name}/{self.options['db']} through Sentinel at {location}"
        return f"Redis at {location}/{self.options['db']}"


def format_address(address: Address) -> str:
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def parse_broker_url(url: str) -> BrokerUrl:
    """Parse one URL, or several joined by semicolons. Where they set the same parameter, the first applies."""
    parts = re.split(r";\s*(?=[a-zA-Z+]+://)", url.strip().removesuffix(";"))
    scheme = parts[0].partition("://")[0].lower()
    parameters: dict[str, Any] = {}
    addresses = []
    for part in parts:
        parsed = _parse_single_url(part, scheme)
        addresses.append((parsed.get("host", "localhost"), parsed.get("port", 26379 if scheme == "sentinel" else 6379)))
        parameters = parsed | parameters
    options = _get_connection_options(parameters)
    if _SCHEMES[scheme] == "unix":
        if len(parts) > 1 or "path" not in parameters:
            raise SettingsError(_INVALID_URL)
        options.pop("socket_keepalive", None)
        return BrokerUrl("unix", [], options | {"path": parameters["path"]})
    # As in Celery, any ssl_ parameter enables TLS.
    tls_options = _get_tls_options(parameters)
    uses_tls = bool(scheme == "rediss" or tls_options or to_bool(parameters.get("ssl")))
    transport: Transport = "tls" if uses_tls else "tcp"
    if scheme != "sentinel":
        return BrokerUrl(transport, addresses, options | tls_options)
    if "master_name" not in parameters:
        raise SettingsError("A sentinel:// broker URL needs the primary's name. Append ?master_name=NAME to it.")
    sentinel_options = {name: parameters.get(f"sentinel_{name}") for name in ("username", "password")}
    if to_bool(parameters.get("sentinel_ssl", uses_tls)):
        sentinel_options |= {"ssl": True, **tls_options}
    return BrokerUrl(transport, addresses, options | tls_options, parameters["master_name"], sentinel_options)


def _parse_single_url(url: str, expected_scheme: str) -> dict[str, Any]:
    scheme, _, remainder = url.partition("://")
    if scheme.lower() != expected_scheme or expected_scheme not in _SCHEMES:
        raise SettingsError(_INVALID_URL)
    try:
        normalized = f"{_SCHEMES[expected_scheme]}://{remainder}"
        components = urlsplit(normalized)
        parameters: dict[str, Any] = parse_url(normalized)
        if "virtual_host" in parameters:  # Celery's name for db
            parameters.setdefault("db", int(parameters["virtual_host"].strip("/") or 0))
    except ValueError:  # its message can quote the password
        raise SettingsError(_INVALID_URL) from None
    # An unescaped /, ? or # in the password moves the @ out of the authority, and part of the password into the host.
    has_stray_at_sign = "@" in components.path + components.fragment or (
        "@" in components.query and "password=" not in components.query
    )
    if has_stray_at_sign and _SCHEMES[expected_scheme] != "unix":
        raise SettingsError(_INVALID_URL)
    return parameters


def _get_connection_options(parameters: dict[str, Any]) -> dict[str, Any]:
    options = {"db": 0} | {name: parameters[name] for name in _CONNECTION_PARAMETERS & parameters.keys()}
    if "socket_timeout" in options:
        options["socket_timeout"] = max(options["socket_timeout"], _MIN_SOCKET_TIMEOUT)
    # An explicit protocol=3 changes the shape of redis-py's replies. Its default keeps RESP2's shapes on any protocol.
    if str(parameters.get("protocol")) == "2":
        options["protocol"] = 2
    if class_name := parameters.get("credential_provider"):
        try:
            options["credential_provider"] = pkgutil.resolve_name(class_name)()
        except (ImportError, AttributeError, TypeError, ValueError) as error:
            raise SettingsError(f"Cannot load the broker URL's credential_provider={class_name}: {error}") from None
        options.pop("username", None)
        options.pop("password", None)
    return options


def _get_tls_options(parameters: dict[str, Any]) -> dict[str, Any]:
    """Return the ssl_ parameters. Unless they disable it, redis-py verifies the certificate and the host name."""
    options = {name: value for name, value in parameters.items() if name.startswith("ssl_")}
    if unknown := options.keys() - inspect.signature(redis.SSLConnection).parameters.keys():
        raise SettingsError(f"The broker URL's parameter {min(unknown)} is not one of redis-py's TLS parameters.")
    for name in "ssl_ca_certs", "ssl_certfile", "ssl_keyfile":
        if name in options and not Path(options[name]).exists():
            raise SettingsError(f"The broker URL's {name}={options[name]} does not exist.")
    if value := options.get("ssl_cert_reqs"):
        mode = value.upper().removeprefix("SSL.").removeprefix("CERT_")
        try:
            options["ssl_cert_reqs"] = ssl.VerifyMode(int(mode)) if mode.isdecimal() else ssl.VerifyMode[f"CERT_{mode}"]
        except KeyError, ValueError:
            raise SettingsError(
                f"The broker URL's ssl_cert_reqs={value} must be CERT_REQUIRED, CERT_OPTIONAL or CERT_NONE."
            ) from None
    return options
