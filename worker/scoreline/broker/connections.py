"""redis-py connections that find the current primary, check it, and reconnect when it is demoted."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import redis
from redis.backoff import NoBackoff
from redis.connection import AbstractConnection
from redis.exceptions import AuthenticationError, NoPermissionError
from redis.retry import Retry

from scoreline.broker.urls import Address, BrokerUrl, format_address

MIN_VERSION = (6, 2)  # for BLMOVE
# Seconds. Sentinels are queried one after another, so an unresponsive one delays a reconnection by this much.
_SENTINEL_TIMEOUT = 1.0
_CLUSTER_MESSAGE = (
    "it runs in cluster mode, and Redis Cluster is not supported. Use a server with `cluster-enabled no`, and "
    "Sentinel for failover"
)
# A replica's replies to a write and to a blocked read. Redis 6.2 embeds READONLY in a script's error message.
_DEMOTION_PATTERN = re.compile(r"^UNBLOCKED |-READONLY ")


# Both derive from ConnectionError so that a running Celery consumer retries instead of exiting.
class ConfigurationError(redis.ConnectionError):
    """The server responded, but it is unsupported or does not match the broker URL."""


class NotPrimaryError(redis.ConnectionError):
    """The server is a replica, which is normal during a failover."""


class PrimaryLocator:
    """The state that the connections of one pool share."""

    def __init__(self, url: BrokerUrl) -> None:
        self._url = url
        self._preferred_address: Address | None = None
        # Incremented on each demotion, to invalidate the connections that only read and so would not detect it.
        self.generation = 0

    def iterate_candidates(self) -> Iterator[Address]:
        """Yield the addresses that may be the primary's, in the order in which to try them."""
        if self._url.master_name is None:
            yield from self._url.addresses
            return
        errors = []
        for sentinel in sorted(self._url.addresses, key=lambda address: address != self._preferred_address):
            try:
                address = self._query_sentinel(sentinel, self._url.master_name)
            except redis.RedisError as error:
                errors.append(error)
            else:
                self._preferred_address = sentinel
                yield address
        if len(errors) == len(self._url.addresses):
            raise _select_error(errors)

    def _query_sentinel(self, sentinel: Address, master_name: str) -> Address:
        name = f"Sentinel at {format_address(sentinel)}"
        options: dict[str, Any] = {
            "socket_timeout": _SENTINEL_TIMEOUT,
            "socket_connect_timeout": _SENTINEL_TIMEOUT,
            "retry": Retry(NoBackoff(), 0),
            **self._url.sentinel_options,
        }
        try:
            with redis.Redis(host=sentinel[0], port=sentinel[1], **options) as client:
                reply = client.execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", master_name)
        except AuthenticationError, NoPermissionError:
            raise ConfigurationError(f"{name} refused sentinel_username and sentinel_password in the URL") from None
        except redis.ResponseError as error:
            raise ConfigurationError(f"{name} returned an error: {format_error(error)}") from None
        if not reply:
            raise ConfigurationError(f"{name} does not monitor master_name={master_name}")
        return reply[0].decode(), int(reply[1])


class PrimaryConnection(AbstractConnection):
    """Resolves the primary's address on each connection attempt, and accepts only a supported, writable server."""

    if TYPE_CHECKING:  # redis-py does not annotate these methods

        def disconnect(self, *args: Any, **kwargs: Any) -> None: ...
        def send_command(self, *args: Any, **kwargs: Any) -> None: ...

    def __init__(self, *, locator: PrimaryLocator, **options: Any) -> None:
        super().__init__(**options)
        self._locator, self._generation = locator, locator.generation

    def connect(self) -> None:
        """The pool calls this on each checkout."""
        if self._generation != self._locator.generation:
            self.disconnect()
        super().connect()  # type: ignore[no-untyped-call]

    def connect_check_health(self, *args: Any, **kwargs: Any) -> None:
        if self._sock:
            return
        self._generation = self._locator.generation
        if isinstance(self, redis.UnixDomainSocketConnection):
            self._connect_and_check(*args, **kwargs)
            return
        errors = []
        for host, port in self._locator.iterate_candidates():
            self.host, self.port = host, port
            try:
                self._connect_and_check(*args, **kwargs)
            except (redis.ConnectionError, redis.TimeoutError) as error:
                errors.append(error)
            else:
                return
        raise _select_error(errors)

    def read_response(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().read_response(*args, **kwargs)
        except redis.ResponseError as error:
            if not isinstance(error, redis.ReadOnlyError) and not _DEMOTION_PATTERN.search(str(error)):
                raise
            self._locator.generation += 1
            self.disconnect()
            raise NotPrimaryError("it was demoted to a read-only replica") from None

    def _connect_and_check(self, *args: Any, **kwargs: Any) -> None:
        try:
            super().connect_check_health(*args, **kwargs)
            _check_server(self._read_server_info())
        except BaseException as error:
            self.disconnect()
            if isinstance(error, redis.ResponseError) and not isinstance(error, NoPermissionError):
                # SELECT fails in cluster mode, before the mode can be read.
                if "cluster mode" in str(error):
                    raise ConfigurationError(_CLUSTER_MESSAGE) from None
                if "DB index" in str(error):
                    raise ConfigurationError(f"it has no database number {self.db}") from None
            raise

    def _read_server_info(self) -> dict[str, str]:
        """Return `version`, `mode` and `role`, or nothing if the server hides them."""
        with suppress(redis.ResponseError):  # no ACL denies HELLO, but before Redis 6.2 it needs an argument
            self.send_command("HELLO", check_health=False)
            reply = self.read_response()
            pairs = reply.items() if isinstance(reply, dict) else zip(reply[::2], reply[1::2], strict=True)
            return {name.decode(): value.decode() for name, value in pairs if isinstance(value, bytes)}
        with suppress(redis.ResponseError):
            self.send_command("INFO", check_health=False)
            return dict(re.findall(r"^(?:redis_)?(version|mode|role):(\S+)", self.read_response().decode(), re.M))
        return {}


class _TcpConnection(PrimaryConnection, redis.Connection):
    pass


class _TlsConnection(PrimaryConnection, redis.SSLConnection):
    pass


class _UnixConnection(PrimaryConnection, redis.UnixDomainSocketConnection):
    pass


def build_pool_options(url: BrokerUrl) -> dict[str, Any]:
    """Return the arguments of a `redis.ConnectionPool` for `url`."""
    connection_class = {"tcp": _TcpConnection, "tls": _TlsConnection, "unix": _UnixConnection}[url.transport]
    return {**url.options, "connection_class": connection_class, "locator": PrimaryLocator(url)}


def format_error(error: redis.RedisError) -> str:
    """Return the message without the arguments that Redis quotes for an unknown command: they may hold a password."""
    return str(error).partition(", with args beginning with")[0].rstrip(".")


def _check_server(info: dict[str, str]) -> None:
    if info.get("mode") == "cluster":
        raise ConfigurationError(_CLUSTER_MESSAGE)
    if info.get("mode") == "sentinel":
        raise ConfigurationError("it is a Sentinel. Write the broker URL as sentinel://HOST:PORT?master_name=NAME")
    version = tuple(map(int, re.findall(r"\d+", info.get("version", ""))))
    if version and version < MIN_VERSION:
        raise ConfigurationError(
            "its version is {}. Upgrade Redis to {}.{} or later".format(info["version"], *MIN_VERSION)
        )
    if info.get("role") in ("replica", "slave"):
        raise NotPrimaryError("it is a read-only replica, and scoreline needs the primary")


def _select_error(errors: Sequence[redis.RedisError]) -> redis.RedisError:
    """Prefer the error of a server that responded to that of a server that is down."""
    responses = (ConfigurationError, NotPrimaryError, AuthenticationError)
    return next((error for error in errors if isinstance(error, responses)), errors[0])
