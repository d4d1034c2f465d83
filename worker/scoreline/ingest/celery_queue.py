"""The consumer of the public Celery queue `scoreline`. Each message becomes one job.

Celery's own consumer can lose a message when it is killed, and stops at a malformed one. So this module implements the
reliable queue pattern: BLMOVE moves a message to a processing list, where it stays until its job is committed.
"""

import secrets
import time
from collections.abc import Callable, Mapping
from itertools import compress
from typing import Any, override
from uuid import UUID

import xxhash
from redis import OutOfMemoryError

from scoreline.broker.celery_lists import CeleryLists
from scoreline.broker.celery_protocol import decode_task_call
from scoreline.broker.redis_broker import BYPASS_MAXMEMORY, KEY_PREFIX, Broker
from scoreline.db.submissions import JobOptions
from scoreline.errors import InputError, JobError, ModelError
from scoreline.ingest.batching import validate_in_chunks
from scoreline.ingest.redis_consumer import RedisConsumer
from scoreline.ingest.submitter import Submitter
from scoreline.registry.resolver import resolve_model_name
from scoreline_schema.review import Reason, Rejection

QUEUE_NAME, TASK_NAME = "scoreline", "scoreline.score"
_TASK_PARAMETERS = ("reviews", "key", "source", "model", "priority", "keep_text", "shadow")

# The list of messages that are dequeued but not acknowledged. The oldest is last.
_PROCESSING_KEY = f"{KEY_PREFIX}queue:hand"
# A random fencing token for the oldest message in the processing list.
_TOKEN_KEY = f"{KEY_PREFIX}queue:token"
_ACK_COUNT_KEY = f"{KEY_PREFIX}queue:finished"

# KEYS: the token, then lists. Sets the token to ARGV[1] if it is missing, and returns it and each list's length.
_INSPECT_SCRIPT = f"""{BYPASS_MAXMEMORY}
redis.call('SET', KEYS[1], ARGV[1], 'NX')
local reply = {{redis.call('GET', KEYS[1])}}
for i = 2, #KEYS do reply[i] = redis.call('LLEN', KEYS[i]) end
return reply
"""
# KEYS: a queue, the processing list. Replaces BLMOVE, which fails at maxmemory.
_MOVE_SCRIPT = f"{BYPASS_MAXMEMORY} return redis.call('LMOVE', KEYS[1], KEYS[2], 'RIGHT', 'LEFT') and 1"
# KEYS: the processing list, the token, the count. Comparing the token with ARGV[1] prevents a consumer that was
# suspended from removing a later message than its own.
_ACK_SCRIPT = """
if redis.call('GET', KEYS[2]) == ARGV[1] then
    redis.call('LTRIM', KEYS[1], 0, -2)
    redis.call('DEL', KEYS[2])
    redis.call('INCR', KEYS[3])
end
"""


class CeleryQueueConsumer(RedisConsumer):
    def __init__(self, submitter: Submitter, broker: Broker) -> None:
        super().__init__(submitter, broker, QUEUE_NAME)
        self._lists = CeleryLists(QUEUE_NAME, TASK_NAME)

    @override
    def refresh_state(self) -> None:
        self._broker.verify_identity()  # raises if Redis now serves another database
        with self._broker.open_client() as redis:
            self._lists.discover_lists(redis)

    @override
    def consume_next(self, timeout: float) -> None:
        token, message = self._reserve_message(timeout)
        if message is not None:
            # The token seeds the hash, so that a redelivery has the same key and an identical later message does not.
            delivery_key = f"message:{xxhash.xxh3_128_hexdigest(message, seed=int(token, 16))}"
            with self.lease.keep_lease_alive():
                self._submit_message(message, delivery_key)
            with self._broker.open_client() as redis:
                redis.eval(_ACK_SCRIPT, 3, _PROCESSING_KEY, _TOKEN_KEY, _ACK_COUNT_KEY, token)

    @override
    def track_backlog(self) -> Callable[[], bool]:
        with self._broker.open_client() as redis:
            self._lists.discover_lists(redis, full_scan=True)
        target_ack_count = sum(self._count_messages())

        def has_backlog() -> bool:
            ack_count, queued_count = self._count_messages()
            return queued_count > 0 and ack_count < target_ack_count

        return has_backlog

    def _reserve_message(self, timeout: float) -> tuple[bytes, bytes | None]:
        """Return the token and the oldest unacknowledged message, dequeuing one if the processing list is empty.

        The message is None after `timeout` seconds, or if the caller must retry.
        """
        keys = self._lists.keys
        with self._broker.open_client() as redis:
            token, processing_count, *queue_lengths = redis.eval(
                _INSPECT_SCRIPT, 2 + len(keys), _TOKEN_KEY, _PROCESSING_KEY, *keys, secrets.token_hex(8)
            )
            queue_key = next(compress(keys, queue_lengths), QUEUE_NAME.encode())
            pipeline = redis.pipeline(transaction=False)  # not in the script: Lua would copy and hash the message
            if processing_count:
                pipeline.execute_command("LINDEX", _PROCESSING_KEY, -1)
            else:
                pipeline.execute_command("BLMOVE", queue_key, _PROCESSING_KEY, "RIGHT", "LEFT", timeout)
            pipeline.llen(_PROCESSING_KEY)
            pipeline.get(_TOKEN_KEY)
            try:
                message, new_processing_count, new_token = pipeline.execute()
            except OutOfMemoryError:
                if not redis.eval(_MOVE_SCRIPT, 2, queue_key, _PROCESSING_KEY):
                    time.sleep(timeout)
                return token, None
        # False if another consumer ran concurrently. The message then stays in the processing list for a later call.
        is_oldest = new_token == token and (processing_count or new_processing_count == 1)
        return token, message if is_oldest else None

    def _count_messages(self) -> tuple[int, int]:
        """Return the number of messages that were acknowledged, and the number that are still in Redis."""
        with self._broker.open_client() as redis:
            pipeline = redis.pipeline(transaction=False)  # at maxmemory, Redis rejects even a read-only MULTI
            pipeline.get(_ACK_COUNT_KEY)
            for key in _PROCESSING_KEY, *self._lists.keys:
                pipeline.execute_command("LLEN", key)
            ack_count, *list_lengths = pipeline.execute()
        return int(ack_count or 0), sum(list_lengths)

    def _submit_message(self, message: bytes, delivery_key: str) -> None:
        """Submit `message` as a job. Its key is the `key` argument, or else the task id, or else `delivery_key`.

        The producer cannot receive an exception, so an invalid message is stored as a job of rejections.
        """
        reviews: list[Any] = []
        task_key = delivery_key
        try:
            call = decode_task_call(message)
            task_key = str(call.task_id or delivery_key)
            if call.task != TASK_NAME:
                raise InputError(f"its task is {str(call.task)[:80]!r}, not {TASK_NAME}.")
            arguments = dict(zip(_TASK_PARAMETERS, call.args, strict=False)) | call.kwargs
            reviews = _parse_reviews_argument(arguments.pop("reviews", None))
            options, model_name = _parse_options(arguments, task_key)
            model = (
                None if model_name is None else resolve_model_name(self._submitter.database, str(model_name), options)
            )
            self._submitter.submit_job(validate_in_chunks(reviews), options, model)
        except (InputError, JobError, ModelError) as error:
            self._reject_message(reviews, error, task_key, delivery_key)

    def _reject_message(self, reviews: list[Any], error: Exception, task_key: str, delivery_key: str) -> None:
        """Store one rejection per review, under `task_key` (which the producer knows) unless that is in use."""
        # This text is hashed into the job's digest and fallback key, which deduplicate a redelivery.
        rejection = Rejection(Reason.INVALID, f"the message was refused: {error}")
        rejected_reviews: list[Any] = [
            {"id": review.get("id") if isinstance(review, dict) else None, "text": rejection} for review in reviews
        ] or [rejection]
        try:
            self._submitter.submit_job(validate_in_chunks(rejected_reviews), JobOptions(key=task_key))
        except InputError, JobError:
            fallback_key = f"{delivery_key}:{xxhash.xxh32_hexdigest(rejection.encode())}"
            self._submitter.submit_job(validate_in_chunks(rejected_reviews), JobOptions(key=fallback_key))


def _parse_reviews_argument(value: object) -> list[Any]:
    if isinstance(value, str | Mapping):
        return [value]
    if not isinstance(value, list):
        raise InputError(f'{TASK_NAME} needs a list of "reviews".')
    return value


def _parse_options(arguments: dict[str, Any], default_key: str) -> tuple[JobOptions, object]:
    """Return the job's options and the `model` argument. An argument that is None has its default value."""
    if unknown_names := set(arguments) - set(_TASK_PARAMETERS):
        unknown_name = min(map(str, unknown_names))[:80]
        raise InputError(f"{TASK_NAME} takes {', '.join(_TASK_PARAMETERS)}, not {unknown_name!r}.")
    values = {name: value for name, value in arguments.items() if value is not None}
    model_name, key = values.pop("model", None), values.pop("key", default_key)
    return JobOptions(str(key) if isinstance(key, int | UUID) else key, **values), model_name
