"""Erasing reviews, including those that are still queued in Redis."""

from collections.abc import Iterable, Mapping
from uuid import UUID

from scoreline.db import erasure
from scoreline.errors import UnreachableError
from scoreline.ingest.submitter import Submitter


def erase_reviews(
    submitter: Submitter,
    ids: Iterable[str | int | UUID] | None,
    source: str | None,
    metadata: Mapping[str, object] | None,
) -> int:
    """Move the reviews that are queued in Redis to the database, then erase the matching ones. Return their count."""
    selection = erasure.ErasureFilter.from_arguments(ids, source, metadata or {})
    if submitter.broker:
        from scoreline.ingest.consumer_loop import drain_consumers

        try:
            drain_consumers(submitter)
        except UnreachableError as error:
            erased_count = erasure.erase_matching_reviews(submitter.database, selection)
            raise UnreachableError(
                f"{error} {erased_count:,} reviews were erased from the database, but copies may be queued in Redis. "
                "Retry when Redis is available."
            ) from None
    return erasure.erase_matching_reviews(submitter.database, selection)
