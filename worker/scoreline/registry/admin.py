"""Listing, adding, activating and retiring registered models. New jobs use the active model by default."""

from typing import Any

import msgspec

from scoreline.db import models
from scoreline.db.database import Database
from scoreline.db.models import SHORT_ID_LENGTH, ModelEntry, ModelRecord
from scoreline.errors import InputError, ModelError
from scoreline.registry import disk_cache, resolver, store
from scoreline.scoring.model_directory import MANIFEST_FILE_NAME, ModelDirectory, is_model_path
from scoreline_schema.manifest import Name


def list_entries(database: Database) -> list[ModelEntry]:
    """Return every model, newest first. The database need not exist, and nothing is written to it."""
    directory = store.get_packaged_directory()
    model_entries: list[ModelEntry] = models.list_entries(database, directory.id) if database.has_schema() else []
    if all(model_entry.id != directory.id for model_entry in model_entries):
        size_bytes = sum((directory.path / name).stat().st_size for name in directory.files)
        is_active = not any(model_entry.in_use for model_entry in model_entries)
        model_entries.append(
            ModelEntry(directory.id, directory.manifest.name, directory.manifest.labels, size_bytes, is_active)
        )
    return model_entries


def get_entry(database: Database, model_id: str) -> ModelEntry:
    return next(model_entry for model_entry in list_entries(database) if model_entry.id == model_id)


def read_model_file(database: Database, model_id: str, file_name: str) -> bytes:
    """Return one file of a model without downloading the others, or b"" if the model has no such file."""
    if (directory := store.get_packaged_directory()).id == model_id:
        return (directory.path / file_name).read_bytes() if file_name in directory.files else b""
    return models.read_file(database, model_id, file_name)


def read_manifest(database: Database, model_id: str) -> dict[str, Any]:
    """Return the manifest as unvalidated JSON, so that a model from any release can be displayed."""
    return msgspec.json.decode(read_model_file(database, model_id, MANIFEST_FILE_NAME), type=dict[str, Any])


def identify_model(database: Database, model: str) -> ModelRecord:
    """Return the registered model, retired or not, with the name, id or directory `model`. Registers nothing."""
    if model == store.PACKAGED_MODEL_NAME or not is_model_path(model):
        return resolver.find_registered_model(database, model, allow_retired=True)
    if record := _find_model_by_id(database, ModelDirectory.from_path(model).id):
        return record
    raise ModelError(f"The model in {model} is not registered. Register it with `scoreline models add`.")


def identify_unique_model(database: Database, name: str) -> ModelRecord:
    """As `identify_model`, but reject a name that several models have, so that repeating a command is idempotent."""
    short_ids = [model.id[:SHORT_ID_LENGTH] for model in store.list_models(database) if model.name == name]
    if len(short_ids) > 1:
        raise ModelError(f"Several models are called {name!r}. Use one of their ids: {', '.join(short_ids)}.")
    return identify_model(database, name)


def add_model(database: Database, directory: ModelDirectory, name: str | None = None) -> tuple[ModelRecord, bool]:
    """Register the model in `directory`, or restore it if it is retired. Return it, and whether anything changed."""
    if name is not None:
        _validate_name(name)
    model = _find_model_by_id(database, directory.id)
    if model is None:
        return store.register_model(database, directory, name), True
    if name not in (None, model.name):
        raise ModelError(
            f"This model is registered as {model}. It keeps that name, which its scores refer to, so omit {name=}."
        )
    return model, models.restore_model(database, model)


def activate_model(database: Database, name: str) -> tuple[ModelRecord, ModelRecord]:
    """Activate the model `name`, registering it first if it is a directory. Return the old and new active models."""
    return _switch_active_model(database, resolver.resolve_model(database, name))


def activate_previous_model(database: Database) -> tuple[ModelRecord, ModelRecord]:
    """Reactivate the previously active model. Return the old and new active models."""
    previous_id = models.get_previous_model_id(database)
    if previous_id is None:
        raise ModelError("There is no previous model: `scoreline models use` has never changed the active model.")
    return _switch_active_model(database, resolver.resolve_model_name(database, previous_id))


def retire_model(database: Database, model: ModelRecord) -> bool:
    """Make `model` unavailable to new jobs, keeping its jobs, scores and files. Return False if already retired."""
    if model.id == store.get_packaged_directory().id:
        raise ModelError(f"The model {model} ships with scoreline, and cannot be retired.")
    return models.retire_model(database, model)


def _find_model_by_id(database: Database, model_id: str) -> ModelRecord | None:
    return next((model for model in store.list_models(database) if model.id == model_id), None)


def _switch_active_model(database: Database, model: ModelRecord) -> tuple[ModelRecord, ModelRecord]:
    from scoreline.scoring.model import Model

    Model(disk_cache.fetch_model(database, model.id))  # raises if it was added by a release with an incompatible format
    # This stores the packaged model, so that it can be reactivated after an upgrade replaces it.
    packaged_record = resolver.resolve_model_name(database, store.PACKAGED_MODEL_NAME)
    previous_id = models.activate_model(database, model, packaged_record)
    return resolver.find_registered_model(database, previous_id, allow_retired=True), model


def _validate_name(name: str) -> None:
    try:
        msgspec.convert(name, Name)
        is_valid = name.isprintable() and "/" not in name and name not in (store.PACKAGED_MODEL_NAME, ".", "..")
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InputError(
            f'A model\'s name is 1 to 200 printable characters with no "/", '
            f'other than "{store.PACKAGED_MODEL_NAME}", "." and '
            f'"..". Got {name[:200]!r}.'
        )
