"""Helpers that the Redis consumer tests share."""

from scoreline.ingest.consumer_loop import drain_consumers
from tests.db_helpers import drain_queue


def consume_and_score(cluster):
    """Move everything from Redis to the database, and score it in this process."""
    drain_consumers(cluster.submitter)
    drain_queue(cluster)
