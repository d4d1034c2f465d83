"""The local disk cache of the models that are stored in the database."""

import os
import re
import shutil
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import platformdirs

from scoreline.db.database import Database
from scoreline.db.models import iterate_file_parts
from scoreline.errors import ModelError
from scoreline.registry.resolver import find_registered_model
from scoreline.registry.store import get_packaged_directory
from scoreline.scoring.model_directory import ModelDirectory
from scoreline.settings import Settings

# The names of cached models and of interrupted downloads. Nothing else in the cache directory is ever deleted.
_CACHE_ENTRY_PATTERN = re.compile(r"[0-9a-f]{32}|\.partial-.*")
# Each download evicts the entries that have not been fetched for this long.
_MAX_IDLE_SECONDS = 7 * 86_400


def fetch_model(database: Database, model_id: str) -> ModelDirectory:
    """Return the local directory of `model_id`, downloading the model if it is missing or corrupt."""
    with suppress(ModelError):
        if get_packaged_directory().id == model_id:
            return get_packaged_directory()
    cache_directory = Path(os.environ.get("SCORELINE_CACHE_DIR") or platformdirs.user_cache_dir("scoreline")) / "models"
    model_path = cache_directory / model_id
    with suppress(OSError):
        os.utime(model_path)  # postpones its eviction
    if cached := _open_if_valid(model_path):
        return cached
    try:
        cache_directory.mkdir(parents=True, exist_ok=True)
        _evict_idle_entries(cache_directory)
        with tempfile.TemporaryDirectory(dir=cache_directory, prefix=".partial-") as staging_directory:
            staged_path = Path(staging_directory) / model_id
            _download_model(database, model_id, staged_path)
            if not _open_if_valid(staged_path):
                raise ModelError(f"The files of model {model_id} in {database.name} are corrupt: a checksum differs.")
            if not _open_if_valid(model_path):
                shutil.rmtree(model_path, ignore_errors=True)
                with suppress(OSError):  # a concurrent process has installed it
                    staged_path.rename(model_path)
    except ConnectionError:  # an OSError, but from the database
        raise
    except OSError as error:
        raise ModelError(
            f"Cannot cache models in {cache_directory}: {error.strerror}. Set SCORELINE_CACHE_DIR."
        ) from None
    return ModelDirectory.from_path(model_path)


def fetch_model_by_name(name: str) -> ModelDirectory:
    """Return the local directory of the registered model with the name or id `name`, even if it is retired."""
    with closing(Database(Settings.from_environment(broker_url="").database_url)) as database:
        if not database.has_schema():
            raise ModelError(f"{name!r} is not a model directory, and {database.name} has no scoreline schema.")
        database.prepare_schema()
        return fetch_model(database, find_registered_model(database, name, allow_retired=True).id)


def _open_if_valid(path: Path) -> ModelDirectory | None:
    """Return None unless the files in `path` hash to the model id that names it."""
    with suppress(ModelError):
        if (directory := ModelDirectory.from_path(path)).id == path.name:
            return directory
    return None


def _evict_idle_entries(cache_directory: Path) -> None:
    """Eviction is safe: a loaded model no longer reads its files, and `fetch_model` downloads a missing one."""
    for path in cache_directory.iterdir():
        with suppress(OSError):
            if _CACHE_ENTRY_PATTERN.fullmatch(path.name) and time.time() - path.stat().st_mtime > _MAX_IDLE_SECONDS:
                shutil.rmtree(path)


def _download_model(database: Database, model_id: str, output_directory: Path) -> None:
    output_directory.mkdir()
    with closing(iterate_file_parts(database, model_id)) as parts:
        for name, _, data in parts:
            with (output_directory / Path(name).name).open("ab") as file:
                file.write(data)
