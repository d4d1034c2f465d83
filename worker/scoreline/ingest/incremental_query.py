"""`submit --query --since`: submitting only the rows that are new or changed since the last run.

A high-water mark would miss a row that commits after a later one was read. So two fingerprints are stored for each
submitted row, and a run makes two passes:

1. Read the id and the `since` column of every row. Their hash, the version fingerprint, finds the earliest changed row.
2. Read all columns from that row on. Their hash, the content fingerprint, selects the rows to submit. It also detects
   a text that changed without a change of the `since` value, within one clock tick.
"""

import logging
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain
from typing import Any

import msgspec
import numpy as np
import xxhash

from scoreline.db.consumer_state import ConsumerLease, Fingerprints
from scoreline.db.database import Connection
from scoreline.db.leases import LEASE_SECONDS
from scoreline.db.submissions import JobOptions
from scoreline.errors import InputError, JobError
from scoreline.files.columns import ColumnOptions, Columns, resolve_column_name
from scoreline.files.rows import RowChunk
from scoreline.ingest.sql_query import ReviewQuery
from scoreline.ingest.submitter import AcceptedBatch, Submitter
from scoreline.registry.resolver import ModelReference, resolve_model
from scoreline_schema.review import Reviews

log = logging.getLogger(__name__)

# The columns of an array of fingerprint pairs.
_VERSION, _CONTENT = 0, 1
_LEASE_POLL_SECONDS = 0.25

_encode_json = msgspec.json.Encoder(enc_hook=str).encode


def submit_changes(
    submitter: Submitter, query: ReviewQuery, since_column: str, options: JobOptions, model: ModelReference = None
) -> Generator[AcceptedBatch]:
    """As `Submitter.submit_batches`, for the new and changed rows. If there are none, no job is created."""
    query_parts = ascii(query.source_name), ascii(query.sql.split())
    cursor_parts = [
        *query_parts,
        ascii(since_column),
        _format_column_options(query.column_options),
        ascii(options.source),
        str(options.keep_text),
    ]
    if options.shadow:  # a separate cursor per shadow model, so that other runs still submit these rows
        model = resolve_model(submitter.database, model, options)
        cursor_parts.append(ascii(model.id))
    lease = ConsumerLease(submitter.database, _compute_name(*cursor_parts))
    with _wait_for_lease(lease):
        detector = _ChangeDetector(query, since_column, lease)
        log.info("%s", detector.columns.format_summary())
        chunks = detector.read_changed_reviews()
        if (first_chunk := next(chunks, None)) is None:
            return
        # Every run has the same source, so that a changed row supersedes its earlier version.
        options = replace(options, source=options.source or _compute_name(*query_parts))
        yield from submitter.submit_batches(chain([first_chunk], chunks), options, model, detector.store_fingerprints)


def _compute_name(*parts: str) -> str:
    """Hash ASCII-formatted values into a cursor or source name. Any change to the hashed text rescores every row."""
    hashed_text = f"({', '.join(parts)})"
    return f"query:{xxhash.xxh3_64_hexdigest(hashed_text.encode())}"


def _format_column_options(options: ColumnOptions) -> str:
    """The literal text is a stored format, independent of Python names. Append a new option only when it is set."""
    return (
        f"ColumnOptions(text={options.text!a}, id={options.id!a}, title={options.title!a}, "
        f"version={options.version!a}, keep={tuple(options.keep)!a}, metadata={options.metadata})"
    )


@contextmanager
def _wait_for_lease(lease: ConsumerLease) -> Iterator[None]:
    """Hold `lease` during the block, first waiting long enough for the lease of a killed run to expire."""
    deadline = time.monotonic() + LEASE_SECONDS + 1
    while time.monotonic() < deadline:
        with lease.hold_lease() as is_acquired:
            if is_acquired:
                yield
                return
        time.sleep(_LEASE_POLL_SECONDS)
    raise JobError("Another run of this query is in progress. The next run will submit any rows that it misses.")


class _ChangeDetector:
    """Compares the rows of `query` with the fingerprints that are stored under `lease`."""

    def __init__(self, query: ReviewQuery, since_column: str, lease: ConsumerLease) -> None:
        self._query, self._lease = query, lease
        with query.execute_query() as (column_names, pages):
            self.columns: Columns = query.choose_columns(column_names, next(pages, []))
        if self.columns.id is None:
            raise InputError("--since needs an id column. Select one in the query, or name it with --id-column.")
        self._since_column = resolve_column_name(since_column, column_names, "The query")
        self._version_columns = [self.columns.id, self._since_column]
        self._content_columns = [*self._version_columns, *sorted(self.columns.names - set(self._version_columns))]
        # The fingerprint pairs of the rows that were read, from the job's review number `_pending_offset` on.
        self._pending_pairs = np.empty((0, 2), np.uint64)
        self._pending_offset = 0

    def read_changed_reviews(self) -> Iterator[Reviews]:
        stored_pairs = self._lease.get_fingerprints().reshape(-1, 2)[::-1]  # newest first
        # The newest pair for each version fingerprint, sorted by that fingerprint.
        latest_pairs = stored_pairs[np.unique(stored_pairs[:, _VERSION], return_index=True)[1]]
        start = self._find_start_value(latest_pairs, len(stored_pairs)) if len(latest_pairs) else None
        stored_contents = np.sort(latest_pairs[:, _CONTENT])
        with self._query.select_since(self._content_columns, self._since_column, start) as (_, pages):
            for page in pages:
                versions, contents = _compute_fingerprints(row[:2] for row in page), _compute_fingerprints(page)
                changed_indices = np.flatnonzero(_find_indices(stored_contents, contents) < 0)
                if len(changed_indices):
                    changed_pairs = np.stack([versions, contents], axis=1)[changed_indices]
                    self._pending_pairs = np.concatenate([self._pending_pairs, changed_pairs])
                    changed_rows = [page[index] for index in changed_indices.tolist()]
                    yield RowChunk.from_values(self._content_columns, changed_rows).to_reviews(self.columns)

    def store_fingerprints(self, connection: Connection, offset: int, review_count: int) -> None:
        """The `TransactionHook` of a batch. It runs again with the same `offset` if the transaction is retried."""
        self._pending_pairs = self._pending_pairs[offset - self._pending_offset :]
        self._pending_offset = offset
        if review_count:
            self._lease.mark_consumed(connection, self._pending_pairs[:review_count])

    def _find_start_value(self, latest_pairs: Fingerprints, stored_count: int) -> Any:
        """Return the minimum `since` value of the changed rows and of the newest unchanged row.

        If fewer than half of the `stored_count` fingerprint pairs still match a row, the others are deleted.
        """
        stored_versions = np.ascontiguousarray(latest_pairs[:, _VERSION])
        is_current = np.zeros(len(latest_pairs), np.bool_)
        changed_minimums, unchanged_maximums = [], []
        with self._query.select_columns(self._version_columns) as (_, pages):
            for page in pages:
                indices = _find_indices(stored_versions, _compute_fingerprints(page))
                is_current[indices[indices >= 0]] = True
                values = [
                    (row[1], index) for row, index in zip(page, indices.tolist(), strict=True) if row[1] is not None
                ]
                changed_minimums += _select_extreme(min, [value for value, index in values if index < 0])
                unchanged_maximums += _select_extreme(max, [value for value, index in values if index >= 0])
        if is_current.sum() < stored_count / 2:
            self._lease.replace_fingerprints(latest_pairs[is_current])
        return min([*changed_minimums, *_select_extreme(max, unchanged_maximums)], default=None)


def _select_extreme(min_or_max: Callable[[Sequence[Any]], Any], values: Sequence[Any]) -> list[Any]:
    """Return a list of the minimum or maximum of `values`, which is empty if they are."""
    try:
        return [min_or_max(values)] if values else []
    except TypeError:
        type_names = ", ".join(sorted({type(value).__name__ for value in values}))
        raise InputError(f"The --since column has values that cannot be ordered, of types {type_names}.") from None


def _compute_fingerprints(rows: Iterable[Sequence[Any]]) -> Fingerprints:
    """Hash each row's JSON encoding, which is therefore a stored format."""
    encoded_rows = (_encode_json(list(map(_normalize_time_zone, row))) for row in rows)
    return np.fromiter(map(xxhash.xxh3_64_intdigest, encoded_rows), np.uint64)


def _normalize_time_zone(value: object) -> object:
    """Convert a timestamp to UTC, so that its fingerprint does not depend on the connection's time zone."""
    return value.astimezone(UTC) if isinstance(value, datetime) and value.tzinfo else value


def _find_indices(sorted_values: Fingerprints, targets: Fingerprints) -> np.ndarray:
    """Return the index of each of `targets` in `sorted_values`, or -1 if it is absent."""
    if not len(sorted_values):
        return np.full(len(targets), -1)
    indices = np.minimum(sorted_values.searchsorted(targets), len(sorted_values) - 1)
    return np.where(sorted_values[indices] == targets, indices, -1)
