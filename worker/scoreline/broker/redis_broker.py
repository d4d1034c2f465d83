"""The connection to Redis, and the messages that wake workers.

A wake-up message has no payload: the worker that receives it claims the next batch from the database. So SQL decides
the priority, Redis's memory use is independent of the backlog, and a lost or duplicated message is harmless.
"""

import json
import logging
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from scoreline.broker.connections import ConfigurationError, NotPrimaryError, build_pool_options, format_error
from scoreline.broker.urls import parse_broker_url
from scoreline.errors import SettingsError, UnreachableError, WrongServerError

log = logging.getLogger(__name__)

KEY_PREFIX = "scoreline:"
WORK_QUEUE = "work"
WORK_TASK = "scoreline.work"
# Holds the identity of the SQL database that this Redis database serves.
_IDENTITY_KEY = f"{KEY_PREFIX}ledger"
# Short, because a submitter can continue without Redis.
_SOCKET_TIMEOUT_SECONDS = 2.0
# After a failure, `try_wake_workers` skips Redis for this long, so that each batch does not wait for a timeout.
_BACKOFF_SECONDS = 10.0
# How long a successful identity check is cached. Replacing a server takes longer.
_IDENTITY_TTL_SECONDS = 0.05

# The first statement of a Lua script that must run at maxmemory: Redis allows a script's later writes if its first one
# allocates nothing. These scripts write a few bytes, and workers must be able to drain a Redis that producers filled.
BYPASS_MAXMEMORY = "redis.call('PERSIST', KEYS[1])"

# KEYS: the identity key, the work queue. ARGV: the database identity, a queue length, a wake-up message.
# Sets the identity if it is missing, and returns the stored one. If they match, fills the queue to that length.
_WAKE_SCRIPT = f"""{BYPASS_MAXMEMORY}
redis.call('SET', KEYS[1], ARGV[1], 'NX')
local identity = redis.call('GET', KEYS[1])
if identity == ARGV[1] then
    for _ = redis.call('LLEN', KEYS[2]) + 1, tonumber(ARGV[2]) do redis.call('LPUSH', KEYS[2], ARGV[3]) end
end
return identity
"""

# The commands that workers run, each with sample arguments for the ACL check. KEY stands for a key.
_REQUIRED_COMMANDS = (
    "BLMOVE KEY KEY RIGHT LEFT 0",
    "BRPOP KEY 0",
    "DEL KEY",
    "GET KEY",
    "INCR KEY",
    "LINDEX KEY 0",
    "LLEN KEY",
    "LMOVE KEY KEY RIGHT LEFT",
    "LPUSH KEY 0",
    "LTRIM KEY 0 0",
    "PERSIST KEY",
    "PING",
    "SCAN 0",
    "SET KEY 0",
    "XDEL KEY 0",
    "XRANGE KEY - +",
    "XREAD STREAMS KEY 0",
    "XREVRANGE KEY + -",
)
# Returns the names of the commands in ARGV that the user may not run. Redis 6.2 has no function to check that.
_FIND_DENIED_COMMANDS_SCRIPT = """
local denied = {}
for _, command in ipairs(redis.REDIS_VERSION_NUM and ARGV or {}) do
    local words = {}
    for word in command:gmatch('%S+') do words[#words + 1] = word == 'KEY' and KEYS[1] or word end
    if not redis.acl_check_cmd(unpack(words)) then denied[#denied + 1] = words[1] end
end
return denied
"""
# An ACL denial inside a script has no error code of its own. Redis 7.2 changed the wording.
_SCRIPT_DENIAL_PATTERN = re.compile(r"The user executing the script|ACL failure in script")


def build_wake_message() -> str:
    """Return a call of `WORK_TASK` in version 2 of Celery's protocol, so that submitters need not import Celery."""
    task_id = str(uuid.uuid4())
    delivery = {"exchange": "", "routing_key": WORK_QUEUE}
    return json.dumps(
        {
            "body": "[[], {}, {}]",
            "content-type": "application/json",
            "content-encoding": "utf-8",
            "headers": {"lang": "py", "task": WORK_TASK, "id": task_id},
            "properties": {"correlation_id": task_id, "delivery_tag": task_id, "delivery_info": delivery},
        }
    )


class Broker:
    """A connection pool to the Redis database that serves the SQL database `database_identity`. Thread-safe."""

    def __init__(self, url: str, database_identity: str) -> None:
        broker_url = parse_broker_url(url)
        self.name = broker_url.name
        self._database_identity = database_identity
        timeouts = {"socket_timeout": _SOCKET_TIMEOUT_SECONDS, "socket_connect_timeout": _SOCKET_TIMEOUT_SECONDS}
        # One immediate retry replaces a pooled connection that a restart has broken.
        retry = Retry(NoBackoff(), 1, (redis.ConnectionError,))
        options = {**timeouts, "retry": retry, **build_pool_options(broker_url)}
        self._client = redis.Redis.from_pool(redis.ConnectionPool(**options))
        self._backoff_until = self._identity_valid_until = 0.0

    @contextmanager
    def open_client(self) -> Iterator[redis.Redis]:
        """Yield the client, and convert redis-py's exceptions in the block to scoreline's."""
        try:
            yield self._client
        except redis.RedisError as error:
            raise self._convert_error(error) from None

    def _convert_error(self, error: redis.RedisError) -> SettingsError | UnreachableError:
        """Return SettingsError if the user must change something, and UnreachableError if a retry may succeed."""
        detail = format_error(error)
        if isinstance(error, ConfigurationError):
            return SettingsError(f"Cannot use {self.name}: {detail}.")
        if isinstance(error, redis.AuthenticationError):
            if "HELLO" in detail:  # the reply to a client without credentials describes the handshake
                detail = "it requires a password"
            return SettingsError(f"{self.name} refused the credentials in the broker URL: {detail}.")
        if isinstance(error, redis.exceptions.NoPermissionError) or _SCRIPT_DENIAL_PATTERN.search(detail):
            return self._build_acl_error(detail)
        if isinstance(error, NotPrimaryError | redis.ResponseError | redis.BusyLoadingError):
            return UnreachableError(f"Cannot use {self.name}: {detail}.")
        return UnreachableError(f"Cannot reach {self.name}: {detail}.")

    def _build_acl_error(self, detail: str) -> SettingsError:
        return SettingsError(
            f"The ACL of {self.name} denies access to the user in the broker URL: {detail}. "
            "Grant it `~*scoreline* +@read +@write +@scripting +@connection -@dangerous +info`."
        )

    def verify_identity(self) -> None:
        """Raise `WrongServerError` if Redis serves another database. A successful check is cached briefly."""
        self.wake_workers(min_message_count=0)

    def try_verify_identity(self) -> None:
        """As `verify_identity`, but log an outage instead of raising."""
        self.try_wake_workers(min_message_count=0)

    def wake_workers(self, min_message_count: int) -> None:
        """Ensure that at least `min_message_count` wake-up messages are queued.

        Raises `WrongServerError` if Redis serves another database.
        """
        if not min_message_count and time.monotonic() < self._identity_valid_until:
            return
        keys = [_IDENTITY_KEY, KEY_PREFIX + WORK_QUEUE]
        with self.open_client() as client:
            # Not EVALSHA: a failover between SCRIPT LOAD and the retry would fail with NOSCRIPT.
            stored_identity = client.eval(
                _WAKE_SCRIPT, len(keys), *keys, self._database_identity, min_message_count, build_wake_message()
            )
        self._check_identity(stored_identity)
        self._identity_valid_until = time.monotonic() + _IDENTITY_TTL_SECONDS

    def check_access(self) -> None:
        """Raise if Redis serves another database, or if its ACL denies a worker's commands. Writes nothing."""
        with self.open_client() as client:
            if stored_identity := client.get(_IDENTITY_KEY):
                self._check_identity(stored_identity)
            # The second key is the public Celery queue, which `~scoreline:*` does not cover.
            keys = [_IDENTITY_KEY, KEY_PREFIX.rstrip(":")]
            if denied := client.execute_command(
                "EVAL", _FIND_DENIED_COMMANDS_SCRIPT, len(keys), *keys, *_REQUIRED_COMMANDS
            ):
                raise self._build_acl_error(f"it may not run {b', '.join(denied).decode()}")

    def _check_identity(self, stored_identity: object) -> None:
        if stored_identity != self._database_identity.encode():
            raise WrongServerError(
                f"{self.name} serves another database. Check SCORELINE_DATABASE_URL. If that database was "
                f"deleted, stop its workers and delete the Redis key {_IDENTITY_KEY}."
            )

    def try_wake_workers(self, min_message_count: int) -> None:
        """As `wake_workers`, but log an outage instead of raising. Workers find pending batches after it ends."""
        if time.monotonic() >= self._backoff_until:
            try:
                self.wake_workers(min_message_count)
            except UnreachableError as error:
                if not self._backoff_until:
                    log.warning("%s Reviews are still accepted, and will be scored when Redis is available.", error)
                self._backoff_until = time.monotonic() + _BACKOFF_SECONDS
            else:
                self._backoff_until = 0.0

    def close(self) -> None:
        self._client.close()
