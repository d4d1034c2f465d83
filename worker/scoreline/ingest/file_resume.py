"""Automatic job keys, which let `scoreline score` resume an interrupted file."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import xxhash

from scoreline.db import jobs
from scoreline.db.consumer_state import ConsumerLease
from scoreline.db.database import Database
from scoreline.db.submissions import JobOptions
from scoreline.files.columns import Columns
from scoreline.registry.resolver import ModelReference, resolve_model

log = logging.getLogger(__name__)


@contextmanager
def assign_resume_key(
    database: Database, file_path: str, read_options: str, options: JobOptions, model: ModelReference
) -> Iterator[JobOptions]:
    """Yield `options` with a key that is derived from the file, `read_options` and the model.

    The key is removed from the job when the block succeeds, so only an interrupted job is resumed. `options` is
    unchanged if it has a key, if the input is not a regular file, or if an identical command is running.
    """
    path = Path(file_path)
    if options.key is not None or file_path == "-" or not path.is_file():
        yield options
        return
    key = _compute_resume_key(path, read_options, options, resolve_model(database, model, options).id, model is None)
    with ConsumerLease(database, key).hold_lease() as is_acquired:
        if not is_acquired:
            yield options
            return
        if job_id := jobs.release_key(database, options.source, key, keep_if_intact=True):
            log.info("Resuming job %d.", job_id)
        try:
            yield replace(options, key=key)
        except KeyboardInterrupt:
            log.info("\nRun the same command to resume this job.")
            raise
        jobs.release_key(database, options.source, key)


def format_read_options(columns: Columns, encoding: str | None, file_format: str | None) -> str:
    """Return the `read_options` argument of `assign_resume_key`. The literal text is a stored format."""
    return (
        f"(Columns(text={columns.text!r}, id={columns.id!r}, title={columns.title!r}, version={columns.version!r}, "
        f"metadata={columns.metadata!r}, keep={columns.keep!r}), {encoding!r}, {file_format!r})"
    )


def _compute_resume_key(
    path: Path, read_options: str, options: JobOptions, model_id: str, is_default_model: bool
) -> str:
    """The literal text is a stored format, independent of Python names. Append a new option only when it is set."""
    stat = path.stat()
    hashed_text = (
        f"(({path.resolve()!a}, {stat.st_size}, {stat.st_mtime_ns}, {read_options!a}, "
        f"JobOptions(key=None, source={options.source!a}, priority={options.priority!a}, "
        f"keep_text={options.keep_text}, shadow={options.shadow}), {model_id!a}), {is_default_model})"
    )
    return f"file:{xxhash.xxh3_64_hexdigest(hashed_text.encode())}"
