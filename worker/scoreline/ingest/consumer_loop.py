"""Running the Redis consumers. Every worker competes for each consumer's lease, and the one that holds it consumes."""

import time
from collections.abc import Callable

from scoreline.ingest.celery_queue import CeleryQueueConsumer
from scoreline.ingest.redis_consumer import RedisConsumer
from scoreline.ingest.redis_stream import StreamConsumer
from scoreline.ingest.submitter import Submitter

_LEASE_RENEWAL_SECONDS = 1.0
# The longest that one read blocks, which bounds the delay of a shutdown.
_READ_TIMEOUT_SECONDS = 0.25
_DRAIN_POLL_SECONDS = 0.02


def create_consumers(submitter: Submitter) -> list[RedisConsumer]:
    """Return the consumers of the stream and the Celery queue, or none if there is no broker."""
    broker = submitter.broker
    return [StreamConsumer(submitter, broker), CeleryQueueConsumer(submitter, broker)] if broker else []


def run_consumer(consumer: RedisConsumer, should_continue: Callable[[], bool]) -> None:
    """Run `consumer` until `should_continue` returns False or another process holds its lease."""
    while should_continue() and consumer.lease.acquire_lease():
        consumer.refresh_state()
        renewal_time = time.monotonic() + _LEASE_RENEWAL_SECONDS
        while should_continue() and time.monotonic() < renewal_time:
            consumer.consume_next(_READ_TIMEOUT_SECONDS)


def drain_consumers(submitter: Submitter) -> None:
    """Block until the input that is in Redis now is committed, by the lease's owner or else by this process."""
    for consumer in create_consumers(submitter):
        has_backlog = consumer.track_backlog()
        try:
            while has_backlog():
                run_consumer(consumer, has_backlog)
                time.sleep(_DRAIN_POLL_SECONDS)
        finally:
            consumer.lease.release_lease()
