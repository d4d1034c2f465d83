"""The name and column layout of the uploaded file from which a job was created."""

from typing import NamedTuple

import sqlalchemy as sa

from scoreline.db.database import Database
from scoreline_schema.tables import source_file_layouts


class SourceFile(NamedTuple):
    """The field names are columns of scoreline_origins."""

    file_name: str | None
    # (column name, storage) pairs. The storage is "text", "review_id", "field" for the metadata field of that name, or
    # "metadata" for the remaining metadata.
    layout: list[tuple[str, str]]


def store_source_file(database: Database, job_id: int, source_file: SourceFile) -> None:
    with database.open_connection() as connection:
        connection.execute(
            database.insert(source_file_layouts).values(job_id=job_id, **source_file._asdict()).on_conflict_do_nothing()
        )


def get_source_file(database: Database, job_id: int) -> SourceFile | None:
    with database.open_connection() as connection:
        row = connection.execute(
            sa.select(source_file_layouts.c.file_name, source_file_layouts.c.layout).filter_by(job_id=job_id)
        ).first()
    return SourceFile(row.file_name, list(map(tuple, row.layout))) if row else None


def list_metadata_fields(database: Database, job_id: int, limit: int) -> list[str]:
    """Return up to `limit` metadata field names of the job. This scans all of its outcomes."""
    keys = "jsonb_object_keys(metadata) AS field (key)" if database.is_postgresql else "json_each(metadata) AS field"
    query = f"SELECT DISTINCT field.key FROM scoreline_outcomes, {keys} WHERE job_id = :job LIMIT :limit"
    with database.open_connection() as connection:
        return sorted(connection.scalars(sa.text(query), {"job": job_id, "limit": limit}))
