"""The base class of the input sources that workers read from Redis."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from scoreline.broker.redis_broker import Broker
from scoreline.db.consumer_state import ConsumerLease
from scoreline.ingest.submitter import Submitter


class RedisConsumer(ABC):
    """Moves reviews from Redis to the database, deleting them from Redis only after they are committed.

    Only the process that holds `lease` consumes, so that successive versions of a review are stored in order.
    """

    def __init__(self, submitter: Submitter, broker: Broker, lease_name: str) -> None:
        self.lease = ConsumerLease(submitter.database, lease_name)
        self._submitter, self._broker = submitter, broker

    @abstractmethod
    def refresh_state(self) -> None:
        """Reload cached state. Call this after acquiring the lease, and then about once a second."""

    @abstractmethod
    def consume_next(self, timeout: float) -> None:
        """Submit the oldest input, blocking for up to `timeout` seconds if there is none."""

    @abstractmethod
    def track_backlog(self) -> Callable[[], bool]:
        """Return a function that says whether any of the input that is in Redis now remains to be consumed."""
