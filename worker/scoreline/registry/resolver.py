"""Resolving a model name, id or directory to a registered model."""

import os

from scoreline.db import models
from scoreline.db.database import Database
from scoreline.db.models import SHORT_ID_LENGTH, ModelRecord
from scoreline.db.submissions import JobOptions
from scoreline.errors import ModelError
from scoreline.registry import store
from scoreline.scoring.model_directory import ModelDirectory, is_model_path

_MIN_ID_PREFIX_LENGTH = 4

ModelReference = str | os.PathLike[str] | ModelRecord | None


def resolve_model(database: Database, model: ModelReference, job_options: JobOptions | None = None) -> ModelRecord:
    """Return the model for a new job. `model` is a name, an id, a directory to register, or None for the active one."""
    if isinstance(model, ModelRecord):
        return model
    if model is None:
        return models.get_active_model(database) or resolve_model_name(database, store.PACKAGED_MODEL_NAME)
    if model != store.PACKAGED_MODEL_NAME and is_model_path(model):
        directory = ModelDirectory.from_path(model)
        if not models.get_model_by_id(database, directory.id):
            name = _choose_shadow_name(database, directory) if job_options and job_options.shadow else None
            store.register_model(database, directory, name)
        model = directory.id
    return resolve_model_name(database, os.fspath(model), job_options)


def resolve_model_name(database: Database, name: str, job_options: JobOptions | None = None) -> ModelRecord:
    """As `resolve_model`, but `name` is never opened as a path, so it may come from a remote client.

    A repeated submission of a key gets its job's model, even if that is now retired or a newer model has its name.
    """
    if job_options and job_options.key is not None:
        job_model = models.get_model_by_job_key(database, job_options.source, job_options.key)
        if job_model and (job_model.name == name or _has_id_prefix(job_model, name)):
            return job_model
    model = find_registered_model(database, name)
    if model.id == store.get_packaged_directory().id:
        store.register_packaged_model(database)
    return model


def find_registered_model(database: Database, name: str, *, allow_retired: bool = False) -> ModelRecord:
    """Return the model with the name, id or id prefix `name`. Writes nothing to the database."""
    if name == store.PACKAGED_MODEL_NAME:
        return store.get_packaged_record()
    retired_by_model = store.list_models(database)
    if name_matches := [model for model in retired_by_model if model.name == name]:
        match = min(name_matches, key=retired_by_model.__getitem__)  # the newest, preferring one that is not retired
    elif len(id_matches := [model for model in retired_by_model if _has_id_prefix(model, name)]) == 1:
        match = id_matches[0]
    elif id_matches:
        raise ModelError(f"Several ids start with {name}: {', '.join(map(str, id_matches))}. Use a longer prefix.")
    else:
        names = ", ".join(sorted({model.name for model in retired_by_model if not retired_by_model[model]}))
        raise ModelError(f"There is no model {name[:200]!r}. The registered ones are: {names}.")
    if retired_by_model[match] and not allow_retired:
        raise ModelError(
            f"The model {match} is retired. "
            f"Restore it with `scoreline models retire --undo {match.id[:SHORT_ID_LENGTH]}`."
        )
    return match


def _choose_shadow_name(database: Database, directory: ModelDirectory) -> str:
    """Return an unused name, so that a shadow job does not change the model to which other jobs' names resolve."""
    name = directory.manifest.name
    is_name_used = any(model.name == name for model in store.list_models(database))
    return f"{name}-{directory.id[:6]}" if is_name_used else name


def _has_id_prefix(model: ModelRecord, prefix: str) -> bool:
    return len(prefix) >= _MIN_ID_PREFIX_LENGTH and model.id.startswith(prefix)
