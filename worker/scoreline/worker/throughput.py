"""A worker's recent scoring rate and cumulative time per stage."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import NamedTuple

from scoreline.worker.messages import BatchReport

# Long enough to contain several batches of a slow model.
_RATE_WINDOW_SECONDS = 10.0


class ThroughputSnapshot(NamedTuple):
    last_model_id: str | None
    reviews_per_second: float
    stage_seconds: dict[str, float]


class _BatchSample(NamedTuple):
    start_time: float
    end_time: float
    review_count: int


class ThroughputTracker:
    """Aggregates batch reports, and forwards each to `listeners`. Thread-safe."""

    def __init__(self) -> None:
        self.listeners: list[Callable[[BatchReport], None]] = []
        self._lock = threading.Lock()
        self._samples: deque[_BatchSample] = deque()
        self._stage_seconds = defaultdict[str, float](float)
        self._last_model_id: str | None = None

    def record_batch(self, report: BatchReport) -> None:
        now = time.monotonic()
        with self._lock:
            review_count = report.scored_count + sum(report.rejection_counts.values())
            self._samples.append(_BatchSample(now - sum(report.stage_seconds.values()), now, review_count))
            self._drop_expired_samples(now)
            self._last_model_id = report.model_id
            for stage, seconds in report.stage_seconds.items():
                self._stage_seconds[stage] += seconds
        for listener in self.listeners:
            listener(report)

    def get_snapshot(self) -> ThroughputSnapshot:
        now = time.monotonic()
        with self._lock:
            self._drop_expired_samples(now)
            # Measured from the first sample, so that idle time before a job does not lower its initial rate.
            elapsed_seconds = now - min((sample.start_time for sample in self._samples), default=now)
            rate = sum(sample.review_count for sample in self._samples) / max(elapsed_seconds, 1.0)
            return ThroughputSnapshot(self._last_model_id, rate, dict(self._stage_seconds))

    def _drop_expired_samples(self, now: float) -> None:
        while self._samples and self._samples[0].end_time < now - _RATE_WINDOW_SECONDS:
            self._samples.popleft()
