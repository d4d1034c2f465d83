"""Erases reviews: their outcomes, their text, and their copies in pending or leased batches."""

import json
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
import sqlalchemy as sa

from scoreline.db import aggregates
from scoreline.db.batches import UNLEASED
from scoreline.db.commit import fill_review_ids
from scoreline.db.database import Database
from scoreline.db.jobs import update_job_counts
from scoreline.errors import InputError
from scoreline.validation import normalize_review_id, sanitize_text
from scoreline_schema import views
from scoreline_schema.batch_codec import decode_batch, encode_batch
from scoreline_schema.tables import batches, outcomes, payloads

log = logging.getLogger(__name__)

# Values in one IN list, well under either database's limit on parameters.
_MAX_IN_LIST_SIZE = 5_000


@dataclass(frozen=True)
class ErasureFilter:
    """Matches the reviews that have one of `ids` (any id, if None) and all of the `metadata` values."""

    ids: frozenset[str] | None
    source: str | None
    metadata: Mapping[str, list[str]]  # field name to the equivalent text forms of its value

    @classmethod
    def from_arguments(cls, ids: Iterable[object] | None, source: str | None, metadata: Mapping[str, object]) -> Self:
        if ids is None and not metadata:
            raise InputError("Specify the reviews to forget, by id or by a metadata value.")
        if any(value is None or isinstance(value, Mapping | list) for value in metadata.values()):
            raise InputError("To forget by metadata, each value must be a string, a number or a boolean.")
        values = {
            sanitize_text(field): _list_equivalent_forms(sanitize_text(_format_value(value)))
            for field, value in metadata.items()
        }
        normalized_ids = (
            None if ids is None else frozenset(sanitize_text(normalize_review_id(review_id)) for review_id in ids)
        )
        return cls(normalized_ids, source and sanitize_text(source), values)

    def matches_review(self, review_id: bytes, metadata: bytes) -> bool:
        if self.ids is not None and review_id.decode() not in self.ids:
            return False
        fields = msgspec.json.decode(metadata or b"{}") if self.metadata else {}
        return all(name in fields and _format_value(fields[name]) in values for name, values in self.metadata.items())


class _ReviewLocation(NamedTuple):
    job_id: int
    position: int
    source: str
    review_id: str
    batch_id: int | None


def erase_matching_reviews(database: Database, erasure_filter: ErasureFilter) -> int:
    """Erase every version of the selected reviews, and return the number of versions erased."""
    locations = _find_reviews(database, erasure_filter)
    if erasure_filter.metadata:  # also erase versions without the field, or one would become the latest
        reviews = {(location.source, location.review_id) for location in locations}
        id_filter = replace(erasure_filter, ids=frozenset(review_id for _, review_id in reviews), metadata={})
        locations = [
            location
            for location in _find_reviews(database, id_filter)
            if (location.source, location.review_id) in reviews
        ]
    locations_by_job = defaultdict(list)
    for location in locations:
        locations_by_job[location.job_id].append(location)
    erased_count = sum(_erase_from_job(database, job_id, reviews) for job_id, reviews in locations_by_job.items())
    if not database.is_postgresql:
        _truncate_wal(database)
    return erased_count


def delete_outcomes(connection: sa.Connection, job_id: int, condition: sa.ColumnElement[bool]) -> int:
    """Delete the job's outcomes that match `condition`, count them as forgotten, and return their number."""
    columns = outcomes.c["position", "label", "probability", "reason"]
    deleted = connection.execute(outcomes.delete().filter_by(job_id=job_id).where(condition).returning(*columns)).all()
    if deleted:
        scored_count = sum(reason is None for *_, reason in deleted)
        update_job_counts(
            connection, job_id, scored=-scored_count, rejected=scored_count - len(deleted), forgotten=len(deleted)
        )
        aggregates.subtract_outcomes(connection, job_id, deleted)
    return len(deleted)


def _truncate_wal(database: Database) -> None:
    """Checkpoint and truncate SQLite's WAL, since both it and the main file hold old pages.

    This blocks writers, so the timeout is short.
    """
    with database.open_connection() as connection:
        previous_timeout = connection.exec_driver_sql("PRAGMA busy_timeout").scalar()
        connection.exec_driver_sql("PRAGMA busy_timeout = 1000")
        is_busy = connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar()
        connection.exec_driver_sql(f"PRAGMA busy_timeout = {previous_timeout}")
    if is_busy:
        log.warning(
            "A query is open on %s, so erased text is still in the file. Repeat `forget` after it ends.", database.name
        )


def _format_value(value: object) -> str:
    """Return the text form in which values are compared, so that 17 on a command line matches both 17 and "17"."""
    return value if isinstance(value, str) else json.dumps(value) if isinstance(value, bool | None) else str(value)


def _list_equivalent_forms(text: str) -> list[str]:
    """Return the equivalent forms of a value. pandas stores 204 as 204.0 if its column has a missing value."""
    integer = re.fullmatch(r"(-?(?:0|[1-9][0-9]*))(?:\.0)?", text)
    return [integer[1], f"{integer[1]}.0"] if integer else [text]


def _find_reviews(database: Database, erasure_filter: ErasureFilter) -> list[_ReviewLocation]:
    if erasure_filter.ids == frozenset():
        return []
    # Batches before outcomes, so that a batch that commits in between is found twice instead of missed.
    return [*_find_in_batches(database, erasure_filter), *_find_in_outcomes(database, erasure_filter)]


def _find_in_batches(database: Database, erasure_filter: ErasureFilter) -> Iterator[_ReviewLocation]:
    query = sa.select(batches.c.id, batches.c.job_id, views.jobs.c.source).where(views.jobs.c.id == batches.c.job_id)
    if erasure_filter.source is not None:
        query = query.where(views.jobs.c.source == erasure_filter.source)
    with database.open_connection() as connection:
        for batch_id, job_id, source in connection.execute(query).all():
            if head := connection.scalar(sa.select(payloads.c.head).filter_by(batch_id=batch_id)):
                positions, reviews = decode_batch(head)
                ids = fill_review_ids(job_id, positions, reviews.ids).tolist()
                for position, review_id, metadata in zip(
                    positions.tolist(), ids, reviews.metadata.tolist(), strict=True
                ):
                    if erasure_filter.matches_review(review_id, metadata):
                        yield _ReviewLocation(job_id, position, source, review_id.decode(), batch_id)


def _find_in_outcomes(database: Database, erasure_filter: ErasureFilter) -> Iterator[_ReviewLocation]:
    results = views.results.c
    query = sa.select(results.job_id, results.position, results.source, results.review_id, sa.null())
    if erasure_filter.source is not None:
        query = query.where(results.source == erasure_filter.source)
    for name, values in erasure_filter.metadata.items():
        if database.is_postgresql:
            query = query.where(sa.func.jsonb_extract_path_text(results.metadata, name).in_(values))
        else:
            field = sa.func.json_each(results.metadata).table_valued("key", "type", "atom")
            text = sa.case((field.c.type.in_(["true", "false"]), field.c.type), else_=sa.cast(field.c.atom, sa.Text))
            query = query.where(sa.exists().where(field.c.key == name, text.in_(values)))
    statements = [query.where(results.review_id.in_(ids)) for ids in _split_into_chunks(erasure_filter.ids or ())]
    with database.open_connection() as connection:
        for statement in statements or [query]:
            yield from map(_ReviewLocation._make, connection.execute(statement))


def _erase_from_job(database: Database, job_id: int, locations: list[_ReviewLocation]) -> int:
    """Erase the reviews at `locations`, even if their batches have since been split or committed."""
    positions = {location.position for location in locations}
    with database.begin_transaction(job_id, exclusive=True) as connection:
        batch_ids = {location.batch_id for location in locations}
        batch_rows = connection.execute(
            sa.select(batches.c.id, batches.c.state, batches.c.split_from).filter_by(job_id=job_id)
        )
        removed_by_state = Counter[str]()
        for batch_id, state, split_from in batch_rows.all():
            if batch_id in batch_ids or split_from is not None:
                removed_by_state[state] += _remove_from_batch(connection, batch_id, positions)
        # A crashed review is counted through its rejection.
        unscored_count = removed_by_state["open"] + removed_by_state["cancelled"]
        update_job_counts(connection, job_id, cancelled=-removed_by_state["cancelled"], forgotten=unscored_count)
        return unscored_count + sum(
            delete_outcomes(connection, job_id, outcomes.c.position.in_(chunk))
            for chunk in _split_into_chunks(positions)
        )


def _remove_from_batch(connection: sa.Connection, batch_id: int, erased_positions: set[int]) -> int:
    """Rewrite a batch without `erased_positions`, and return the number removed.

    This revokes its lease, so that a worker with the old copy cannot commit it.
    """
    query = sa.select(payloads.c.head, payloads.c.body).filter_by(batch_id=batch_id)
    positions, reviews = decode_batch(*connection.execute(query).one())
    kept_indices = np.flatnonzero([position not in erased_positions for position in positions.tolist()])
    if not len(kept_indices):
        connection.execute(batches.delete().filter_by(id=batch_id))
    elif len(kept_indices) < len(positions):
        head, body = encode_batch(positions[kept_indices], reviews.take(kept_indices))
        connection.execute(
            batches.update().filter_by(id=batch_id).values(size=len(kept_indices), attempts=0, **UNLEASED)
        )
        connection.execute(payloads.update().filter_by(batch_id=batch_id).values(head=head, body=body))
    return len(positions) - len(kept_indices)


def _split_into_chunks(values: Collection[Any]) -> list[list[Any]]:
    ordered = sorted(values)
    return [ordered[start : start + _MAX_IN_LIST_SIZE] for start in range(0, len(ordered), _MAX_IN_LIST_SIZE)]
