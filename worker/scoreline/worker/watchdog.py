"""Compute a batch's scoring timeout, and exit a process that exceeds a timeout."""

import faulthandler
from collections.abc import Iterator
from contextlib import contextmanager

from scoreline.ingest.batching import compute_cumulative_costs
from scoreline.scoring.model_directory import ModelDirectory
from scoreline.worker import timeouts
from scoreline_schema.review import Reviews

# The manifest's `bytes_per_second` may have been measured on a much faster, idle machine.
_MAX_SLOWDOWN_FACTOR = 50


def compute_scoring_timeout(model_directory: ModelDirectory, reviews: Reviews) -> float:
    """Return the seconds that the model may take to score `reviews`."""
    expected_seconds = int(compute_cumulative_costs(reviews)[-1]) / model_directory.manifest.bytes_per_second
    return timeouts.MIN_SCORING_SECONDS + _MAX_SLOWDOWN_FACTOR * expected_seconds


@contextmanager
def exit_on_timeout(timeout: float) -> Iterator[None]:
    """Print a traceback and exit if the block runs for over `timeout` seconds, even if native code holds the GIL."""
    faulthandler.dump_traceback_later(timeout, exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
