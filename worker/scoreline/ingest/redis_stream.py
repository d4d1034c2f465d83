"""The consumer of the Redis stream `scoreline:inbox`. Each entry is one review, and is deleted once it is committed.

Entries are deduplicated by a fingerprint of their id and fields, which commits in the same transaction as the review.
Unlike a stored stream offset, this neither duplicates entries when Redis is restored from a snapshot, nor skips them
when a new Redis assigns lower ids.
"""

import json
import time
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import chain
from typing import Any, override

import msgspec
import numpy as np
import xxhash

from scoreline.broker.redis_broker import KEY_PREFIX, Broker
from scoreline.db.database import Connection
from scoreline.db.submissions import JobOptions
from scoreline.errors import InputError
from scoreline.ingest.batching import BATCH_BYTES, validate_in_chunks
from scoreline.ingest.redis_consumer import RedisConsumer
from scoreline.ingest.submitter import Submitter
from scoreline_schema.review import Reason, Rejection

STREAM_KEY = f"{KEY_PREFIX}inbox"
DEFAULT_SOURCE = b"inbox"
# A source's entries are appended to one job until it is this old.
MAX_JOB_AGE_SECONDS = 3_600
# Twice the maximum age of a snapshot under Redis's default settings.
FINGERPRINT_TTL_SECONDS = 7_200
_EXPIRY_INTERVAL_SECONDS = 60

# The delay between reads, in which entries accumulate: a batch needs a few milliseconds of SQL however small it is.
# After a read of more than _BUSY_ENTRY_COUNT entries the delay is longer, which leaves more CPU time for scoring.
_LINGER_SECONDS, _BUSY_LINGER_SECONDS = 0.015, 0.08
_BUSY_ENTRY_COUNT = 150
# The bounds of XREAD's COUNT. It grows from the minimum while a read stays within BATCH_BYTES.
_MIN_READ_COUNT, _MAX_READ_COUNT = 16, 2_000

type StreamEntry = tuple[bytes, dict[bytes, bytes]]  # the entry id and the fields
type ReviewGroup = tuple[JobOptions, list[dict[str, Any]]]


class StreamConsumer(RedisConsumer):
    def __init__(self, submitter: Submitter, broker: Broker) -> None:
        super().__init__(submitter, broker, STREAM_KEY)
        self._read_count = _MIN_READ_COUNT
        self._next_read_time = self._next_expiry_time = 0.0

    @override
    def refresh_state(self) -> None:
        self._stream_jobs = self._submitter.load_stream_jobs(MAX_JOB_AGE_SECONDS)

    @override
    def consume_next(self, timeout: float) -> None:
        time.sleep(max(0, self._next_read_time - time.monotonic()))
        # Reset the count first, so that a read that fails because of its size is retried with a smaller one.
        read_count, self._read_count = self._read_count, _MIN_READ_COUNT
        with self._broker.open_client() as redis:
            reply: Any = redis.xread({STREAM_KEY: "0"}, read_count, block=round(timeout * 1000))
        entries: list[StreamEntry] = reply[0][1] if reply else []
        has_backlog = len(entries) == read_count
        linger_seconds = _BUSY_LINGER_SECONDS if len(entries) > _BUSY_ENTRY_COUNT else _LINGER_SECONDS
        self._next_read_time = 0 if has_backlog else time.monotonic() + linger_seconds
        if entries:
            total_bytes = self._submit_entries(entries)
            with self._broker.open_client() as redis:
                redis.xdel(STREAM_KEY, *(entry_id for entry_id, _ in entries))
            entries_per_batch = BATCH_BYTES * len(entries) // total_bytes
            self._read_count = max(_MIN_READ_COUNT, min(_MAX_READ_COUNT, 4 * len(entries), entries_per_batch))
        # A backlog may contain committed entries, which need their fingerprints however old they are.
        if not has_backlog and time.monotonic() > self._next_expiry_time:
            self._next_expiry_time = time.monotonic() + _EXPIRY_INTERVAL_SECONDS
            self.lease.expire_fingerprints(FINGERPRINT_TTL_SECONDS)

    @override
    def track_backlog(self) -> Callable[[], bool]:
        with self._broker.open_client() as redis:
            newest_entries: Any = redis.xrevrange(STREAM_KEY, count=1)

        def has_backlog() -> bool:
            with self._broker.open_client() as redis:
                return bool(newest_entries and redis.xrange(STREAM_KEY, max=newest_entries[0][0], count=1))

        return has_backlog

    def _submit_entries(self, entries: list[StreamEntry]) -> int:
        """Commit the entries that are not duplicates, in one transaction. Return the size of all of them in bytes."""
        # These bytes are a stored format: the fingerprints must match those that earlier releases stored.
        serialized_entries = [b"\0".join(chain([entry_id], *fields.items())) for entry_id, fields in entries]
        fingerprints = np.fromiter(map(xxhash.xxh3_64_intdigest, serialized_entries), np.uint64)
        first_timestamp, last_timestamp = _parse_timestamp(entries[0]), _parse_timestamp(entries[-1])
        is_new = ~np.isin(fingerprints, self.lease.get_fingerprints(first_timestamp, last_timestamp))
        groups = _group_by_job(_parse_entry(entries[index][1]) for index in np.flatnonzero(is_new).tolist())
        validated_groups = [(options, list(validate_in_chunks(reviews))) for options, reviews in groups]

        def store_fingerprints(connection: Connection) -> None:
            self.lease.mark_consumed(connection, fingerprints[is_new], first_timestamp, last_timestamp)

        while not self._submitter.submit_to_stream_jobs(self._stream_jobs, validated_groups, store_fingerprints):
            self.refresh_state()  # a stream job was cancelled
        return sum(map(len, serialized_entries))


def _parse_timestamp(entry: StreamEntry) -> int:
    """Return the millisecond part of the entry's id, clamped to the range of a SQL BIGINT."""
    return min(int(entry[0].partition(b"-")[0]), 2**63 - 1)


def _group_by_job(reviews: Iterable[tuple[JobOptions, dict[str, Any]]]) -> list[ReviewGroup]:
    """Group reviews by job options. A change of `keep_text` starts a new group, to preserve a source's order."""
    groups: list[ReviewGroup] = []
    last_group_by_source: dict[str | None, ReviewGroup] = {}
    for options, review in reviews:
        group = last_group_by_source.get(options.source)
        if group is None or group[0].keep_text != options.keep_text:
            group = last_group_by_source[options.source] = options, []
            groups.append(group)
        group[1].append(review)
    return groups


@lru_cache(4_096)
def _parse_job_options(source: bytes, keep_text: bytes) -> JobOptions:
    return JobOptions(source=source.decode(errors="surrogateescape"), keep_text=keep_text.lower() in (b"1", b"true"))


def _decode_json(data: bytes) -> object:
    try:
        return msgspec.json.decode(data)
    except ValueError:  # msgspec is several times faster, but rejects lone surrogates and NaN
        return json.loads(data.decode())


def _parse_entry(fields: dict[bytes, bytes]) -> tuple[JobOptions, dict[str, Any]]:
    """Return the options of the entry's job, and its review. A malformed review has a `Rejection` as its text."""
    try:
        options = _parse_job_options(fields.get(b"source") or DEFAULT_SOURCE, fields.get(b"keep_text", b""))
    except InputError as error:
        # The rejection gets no id, because it would supersede the default source's review with that id.
        detail = f"{error} The id was {fields.get(b'id', b'')[:200]!r}."
        return _parse_job_options(DEFAULT_SOURCE, b""), {"text": Rejection(Reason.INVALID, detail)}
    review: dict[str, Any] = {"id": fields.get(b"id", b"").decode(errors="surrogateescape")}
    if b"version" in fields:
        review["version"] = fields[b"version"].decode(errors="replace")
    try:
        if fields.get(b"metadata"):
            review["metadata"] = _decode_json(fields[b"metadata"])
        if b"title" in fields:
            review["title"] = fields[b"title"].decode()
        if b"text" in fields:
            review["text"] = fields[b"text"].decode()
    except UnicodeDecodeError:
        review["text"] = Rejection(Reason.INVALID, "a field of the entry is not UTF-8")
    except ValueError, RecursionError:
        review["text"] = Rejection(Reason.INVALID, "the entry's metadata is not JSON")
    return options, review
