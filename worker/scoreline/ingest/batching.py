"""Validating reviews in chunks, and splitting the chunks into batches.

A chunk is whatever an input source reads at once. A batch is the unit that is stored, claimed and committed.
Both are `Reviews`, and are measured by their cost: their size in bytes plus a fixed overhead per review.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from scoreline.validation import validate_reviews
from scoreline_schema.review import Reviews

# Each batch needs a few milliseconds of SQL regardless of its size. Larger batches use more memory and are no faster.
BATCH_BYTES = 5_000_000
# This limits a batch to 12,500 reviews, however short they are.
_REVIEW_OVERHEAD_BYTES = 400
# The first chunk is small, because the size of the reviews' metadata is unknown until it is validated.
_FIRST_CHUNK_REVIEW_COUNT = 32
# A slow model's batches take this long to score, which keeps every worker busy and bounds the wait of a small job.
_BATCH_SECONDS = 1.0
# An enlarged batch is at most this fraction of all earlier batches, so that a small job still uses every core.
_MAX_GROWTH_FRACTION = 0.25


def compute_batch_limit(bytes_per_second: float, scale: int = 1) -> int:
    """Return the cost limit of a batch for a model that scores `bytes_per_second`. `scale` multiplies `BATCH_BYTES`."""
    return max(1, int(min(scale * BATCH_BYTES, bytes_per_second * _BATCH_SECONDS)))


def compute_total_cost(reviews: Reviews) -> int:
    """Return the total cost of `reviews`, in bytes."""
    return sum(column.data.size for column in reviews.columns) + _REVIEW_OVERHEAD_BYTES * len(reviews)


def compute_cumulative_costs(reviews: Reviews) -> np.ndarray:
    """Return `len(reviews) + 1` costs in bytes, where element `i` is the cost of the first `i` reviews."""
    return reviews.offsets + _REVIEW_OVERHEAD_BYTES * np.arange(len(reviews) + 1)


def validate_in_chunks(reviews: Iterable[Any]) -> Iterator[Reviews]:
    """Validate strings and mappings lazily, in chunks of about three quarters of `BATCH_BYTES`."""
    chunk: list[Any] = []
    remaining_cost = max_cost = BATCH_BYTES * 3 // 4
    # For speed, the loop measures only each text. The cost of the other fields is estimated from the previous chunk.
    overhead = _REVIEW_OVERHEAD_BYTES + max_cost // _FIRST_CHUNK_REVIEW_COUNT
    for review in reviews:
        chunk.append(review)
        text = review.get("text") if isinstance(review, dict) else review
        remaining_cost -= len(text) + overhead if isinstance(text, str) else overhead
        if remaining_cost <= 0:
            validated = validate_reviews(chunk)
            text_cost = max_cost - remaining_cost - overhead * len(chunk)
            overhead = max(_REVIEW_OVERHEAD_BYTES, (compute_total_cost(validated) - text_cost) // len(validated))
            chunk, remaining_cost = [], max_cost
            yield validated
    if chunk:
        yield validate_reviews(chunk)


class BatchSplitter:
    """Regroups `chunks` into batches, preserving order and reading as little ahead as possible.

    A batch costs up to about `batch_limit` bytes. As more input is read, the limit grows to `max_batch_limit`, if that
    is larger.
    """

    def __init__(self, chunks: Iterable[Reviews], batch_limit: int, max_batch_limit: int = 0) -> None:
        self._chunks = filter(len, chunks)
        self._batch_limit, self._max_batch_limit = batch_limit, max_batch_limit
        self._emitted_cost = 0
        self._buffer: list[Reviews] = []
        self._is_input_finished = False

    @property
    def exhausted(self) -> bool:
        """Whether no review remains. It is False until a read reaches the end of the input."""
        return self._is_input_finished and not self._buffer

    def read_batch(self, *, look_ahead: bool = False) -> Reviews:
        """Return the next batch, which is empty only at the end of the input.

        With `look_ahead`, read far enough that `exhausted` then says whether this batch is the last.
        """
        growth_limit = min(self._max_batch_limit, int(self._emitted_cost * _MAX_GROWTH_FRACTION))
        limit = max(self._batch_limit, growth_limit)
        # Two thirds of the limit is enough, so that a chunk from `validate_in_chunks` becomes a batch without a copy.
        missing_cost = (limit + 1 if look_ahead else limit * 2 / 3) - sum(map(compute_total_cost, self._buffer))
        while missing_cost > 0 and self._read_chunk():
            missing_cost -= compute_total_cost(self._buffer[-1])
        buffered = self._concatenate_buffer()
        batch_count = -(-compute_total_cost(buffered) // limit)
        if batch_count <= 1:
            review_count = len(buffered)
        else:  # equal batches, to avoid a small remainder
            cumulative_costs = compute_cumulative_costs(buffered)
            review_count = int(cumulative_costs.searchsorted(cumulative_costs[-1] / batch_count))
        reviews = self._split_buffer(buffered, review_count)
        self._emitted_cost += compute_total_cost(reviews)
        return reviews

    def read_reviews(self, review_count: int) -> Reviews:
        """Return the next `review_count` reviews, or fewer at the end of the input."""
        while sum(map(len, self._buffer)) < review_count and self._read_chunk():
            pass
        return self._split_buffer(self._concatenate_buffer(), review_count)

    def unread_reviews(self, reviews: Reviews) -> None:
        """Push `reviews` back, so that the next read starts with them."""
        if reviews:
            self._buffer.insert(0, reviews)

    def _read_chunk(self) -> bool:
        """Append one chunk to the buffer. Return False at the end of the input."""
        if (chunk := next(self._chunks, None)) is None:
            self._is_input_finished = True
            return False
        self._buffer.append(chunk)
        return True

    def _concatenate_buffer(self) -> Reviews:
        return Reviews.concatenate(self._buffer) if self._buffer else validate_reviews([])

    def _split_buffer(self, buffered: Reviews, review_count: int) -> Reviews:
        """Return the first `review_count` reviews of `buffered`, and replace the buffer with the remainder."""
        self._buffer = [buffered.slice(review_count, len(buffered))] if review_count < len(buffered) else []
        return buffered.slice(0, review_count) if self._buffer else buffered
