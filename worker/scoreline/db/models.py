"""The models, their files, and which model is active."""

from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from scoreline.db.database import Database
from scoreline.db.prepared import PreparedStatement
from scoreline.errors import ModelError
from scoreline_schema.sql_time import Now
from scoreline_schema.tables import database_state, jobs, model_files, models

# Digits of a model id that are displayed.
SHORT_ID_LENGTH = 12


class ModelRecord(NamedTuple):
    """A stored model. The field names are columns of scoreline_models."""

    id: str
    name: str
    bytes_per_second: float

    def __str__(self) -> str:
        return f"{self.name} ({self.id[:SHORT_ID_LENGTH]})"


@dataclass(frozen=True)
class ModelEntry:
    """A model with its size and usage. The fields are public in JSON."""

    id: str
    name: str
    labels: list[str]
    bytes: int
    in_use: bool
    previous: bool = False  # the rollback target
    jobs: int = 0
    unfinished_jobs: int = 0
    scored: int = 0
    added_at: datetime | None = None  # None for the packaged model until it is first used
    retired_at: datetime | None = None


class FilePart(NamedTuple):
    name: str
    part: int
    data: bytes


_SELECT_MODEL = sa.select(models.c.id, models.c.name, models.c.bytes_per_second)
_SELECT_ACTIVE = PreparedStatement(_SELECT_MODEL.join(database_state))
_SELECT_BY_ID = PreparedStatement(_SELECT_MODEL.filter_by(id=sa.bindparam("id")))
_SELECT_BY_JOB_KEY = PreparedStatement(
    _SELECT_MODEL.join(jobs).filter_by(source=sa.bindparam("source"), key=sa.bindparam("key"))
)
_SELECT_NEWEST_FIRST = PreparedStatement(
    _SELECT_MODEL.add_columns(models.c.retired_at.is_not(None)).order_by(models.c.added_at.desc(), models.c.id)
)
# Locked by `activate_model` and `retire_model`, so that the active model is never a retired one.
_LOCK_ACTIVE_MODEL = sa.select(database_state.c.model_id, database_state.c.previous_model_id).with_for_update()


def get_active_model(database: Database) -> ModelRecord | None:
    """Return the model for new jobs, or None if that is the packaged model."""
    return _fetch_model(database, _SELECT_ACTIVE)


def get_model_by_id(database: Database, model_id: str) -> ModelRecord | None:
    return _fetch_model(database, _SELECT_BY_ID, id=model_id)


def get_model_by_job_key(database: Database, source: str | None, key: str) -> ModelRecord | None:
    return _fetch_model(database, _SELECT_BY_JOB_KEY, source=source or "", key=key)


def get_previous_model_id(database: Database) -> str | None:
    with database.open_connection() as connection:
        model_id: str | None = connection.scalar(sa.select(database_state.c.previous_model_id))
    return model_id


def list_models(database: Database) -> dict[ModelRecord, bool]:
    """Return the stored models, newest first, each with whether it is retired."""
    with database.open_connection() as connection:
        return {ModelRecord(*row): bool(retired) for *row, retired in _SELECT_NEWEST_FIRST(connection)}


def list_entries(database: Database, packaged_model_id: str) -> list[ModelEntry]:
    """Return the stored models with their sizes and job counts, newest first."""
    sizes = sa.select(model_files.c.model_id, sa.func.sum(sa.func.length(model_files.c.data))).group_by("model_id")
    counts = sa.func.count(), sa.func.count() - sa.func.count(jobs.c.finished_at), sa.func.sum(jobs.c.scored)
    with database.open_connection() as connection:
        active_id, previous_id = connection.execute(
            sa.select(database_state.c.model_id, database_state.c.previous_model_id)
        ).one()
        rows = connection.execute(sa.select(models).order_by(models.c.added_at.desc(), models.c.id)).all()
        size_by_id = dict(connection.execute(sizes).all())
        usage = connection.execute(sa.select(jobs.c.model_id, *counts).group_by("model_id"))
        counts_by_id = {
            model_id: dict(zip(("jobs", "unfinished_jobs", "scored"), map(int, sums), strict=True))
            for model_id, *sums in usage
        }
    active_id = active_id or packaged_model_id
    return [
        ModelEntry(
            row.id,
            row.name,
            row.labels,
            int(size_by_id.get(row.id, 0)),
            row.id == active_id,
            row.id == previous_id,
            **counts_by_id.get(row.id, {}),
            added_at=row.added_at,
            retired_at=row.retired_at,
        )
        for row in rows
    ]


def insert_model(database: Database, model: ModelRecord, labels: Sequence[str], parts: Iterable[FilePart]) -> bool:
    """Store a model and its files in one transaction. Returns False, without reading `parts`, if it exists."""
    insert = database.insert(models).values(**model._asdict(), labels=labels).on_conflict_do_nothing()
    with database.begin_transaction() as connection:
        if not connection.scalar(insert.returning(models.c.id)):
            return False
        for name, part, data in parts:
            connection.execute(model_files.insert(), {"model_id": model.id, "name": name, "part": part, "data": data})
    return True


def read_file(database: Database, model_id: str, name: str) -> bytes:
    """Return one file of a model, or no bytes if it has none named `name`."""
    parts = sa.select(model_files.c.data).filter_by(model_id=model_id, name=name).order_by("part")
    with database.open_connection() as connection:
        return b"".join(connection.scalars(parts))


def iterate_file_parts(database: Database, model_id: str) -> Generator[FilePart]:
    """Yield the parts of a model's files in order, reading one at a time. Holds a connection until it is closed."""
    parts = sa.select(model_files.c.name, model_files.c.part).filter_by(model_id=model_id).order_by("name", "part")
    with database.open_connection() as connection:
        for name, part in connection.execute(parts).all():
            data = connection.execute(sa.select(model_files.c.data).filter_by(model_id=model_id, name=name, part=part))
            yield FilePart(name, part, data.scalar_one())


def activate_model(database: Database, model: ModelRecord, packaged: ModelRecord) -> str:
    """Make `model` the model for new jobs. Returns the id of the model that was active."""
    with database.begin_transaction() as connection:
        previous_id = connection.execute(_LOCK_ACTIVE_MODEL).one().model_id or packaged.id
        if model != packaged and connection.scalar(sa.select(models.c.retired_at).filter_by(id=model.id)):
            raise ModelError(f"The model {model} has just been retired.")
        values = {"model_id": None if model == packaged else model.id}
        connection.execute(
            database_state.update().values(
                values | ({} if previous_id == model.id else {"previous_model_id": previous_id})
            )
        )
    return str(previous_id)


def retire_model(database: Database, model: ModelRecord) -> bool:
    """Return False if `model` was already retired. Raises `ModelError` if it is active."""
    with database.begin_transaction() as connection:
        if connection.execute(_LOCK_ACTIVE_MODEL).one().model_id == model.id:
            raise ModelError(f"New jobs use the model {model}. First choose another, with `scoreline models use`.")
        active = models.update().filter_by(id=model.id, retired_at=None)
        return bool(connection.execute(active.values(retired_at=Now())).rowcount)


def restore_model(database: Database, model: ModelRecord) -> bool:
    """Undo `retire_model`. Returns False if `model` was not retired."""
    retired = models.update().filter_by(id=model.id).where(models.c.retired_at.is_not(None))
    with database.open_connection() as connection:
        return bool(connection.execute(retired.values(retired_at=None)).rowcount)


def _fetch_model(database: Database, query: PreparedStatement, **values: str) -> ModelRecord | None:
    with database.open_connection() as connection:
        return next(map(ModelRecord._make, query(connection, **values)), None)
