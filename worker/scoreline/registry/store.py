"""Storing models in the database, under ids that are derived from their content."""

import logging
from collections.abc import Iterator
from functools import cache, partial
from itertools import chain

from scoreline.db import models
from scoreline.db.database import Database
from scoreline.db.models import SHORT_ID_LENGTH, FilePart, ModelRecord
from scoreline.errors import ModelError
from scoreline.scoring.model_directory import DEFAULT_MODEL_DIRECTORY, ModelDirectory

log = logging.getLogger(__name__)

# The reserved name of the model that is included in the package.
PACKAGED_MODEL_NAME = "default"
# Files are stored in parts, so that a large one is never entirely in memory.
_PART_BYTES = 4 << 20


@cache
def get_packaged_directory() -> ModelDirectory:
    return ModelDirectory.from_path(DEFAULT_MODEL_DIRECTORY)


def get_packaged_record() -> ModelRecord:
    """Return the packaged model's record, which is not in the database until `register_packaged_model` runs."""
    directory = get_packaged_directory()
    return ModelRecord(directory.id, directory.manifest.name, directory.manifest.batch_bytes_per_second)


def list_models(database: Database) -> dict[ModelRecord, bool]:
    """Map each model, including the packaged one, to whether it is retired. The newest is first."""
    return models.list_models(database) | {get_packaged_record(): False}


def register_model(database: Database, directory: ModelDirectory, name: str | None = None) -> ModelRecord:
    """Check that the model reproduces its sample scores, and store it. A model that is already stored is unchanged."""
    from scoreline.scoring.model import Model

    model = ModelRecord(directory.id, name or directory.manifest.name, directory.manifest.batch_bytes_per_second)
    if directory.id == get_packaged_directory().id:
        return register_packaged_model(database)
    Model(directory)  # raises now, because a job whose model no worker can load stays pending indefinitely
    candidates = (other for other, is_retired in list_models(database).items() if not is_retired)
    previous_model = next((other for other in candidates if other.name == model.name), None)
    if _store_model(database, model, directory) and previous_model:
        if model.name == PACKAGED_MODEL_NAME:
            log.warning(
                "The name %r is reserved for the packaged model. Use the id %s.",
                PACKAGED_MODEL_NAME,
                model.id[:SHORT_ID_LENGTH],
            )
        else:
            log.warning(
                "The name %r now means %s, and no longer %s.",
                model.name,
                model.id[:SHORT_ID_LENGTH],
                previous_model.id[:SHORT_ID_LENGTH],
            )
    return models.get_model_by_id(database, directory.id) or model


def register_packaged_model(database: Database) -> ModelRecord:
    """Store the packaged model, unless the database has it."""
    model = get_packaged_record()
    if model.id not in database.known_model_ids and not models.get_model_by_id(database, model.id):
        _store_model(database, model, get_packaged_directory())
    database.known_model_ids.add(model.id)
    return model


def _store_model(database: Database, model: ModelRecord, directory: ModelDirectory) -> bool:
    """Return False if the model was already stored."""
    return models.insert_model(database, model, directory.manifest.labels, _read_file_parts(directory))


def _read_file_parts(directory: ModelDirectory) -> Iterator[FilePart]:
    for name in directory.files:
        with (directory.path / name).open("rb") as file:
            read_part = partial(file.read, _PART_BYTES)
            # An empty file has a part too, or it would be missing from the download.
            for part_index, data in enumerate(chain([read_part()], iter(read_part, b""))):
                yield FilePart(name, part_index, data)
    # Raising here rolls back the insert. Otherwise the id would permanently refer to corrupt files.
    if ModelDirectory.from_path(directory.path).id != directory.id:
        raise ModelError(f"The model in {directory.path} changed while it was read. Try again.")
