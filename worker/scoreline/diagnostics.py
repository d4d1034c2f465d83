"""The read-only checks of `scoreline doctor`. Each failed check states its fix."""

import math
from collections.abc import Iterator
from contextlib import closing
from importlib.metadata import PackageNotFoundError, version
from typing import Any, Literal, NamedTuple

import redis

from scoreline.broker.redis_broker import Broker
from scoreline.db import batches, heartbeats, jobs
from scoreline.db.database import Database
from scoreline.db.models import get_active_model
from scoreline.errors import ScorelineError, UnreachableError
from scoreline.registry import disk_cache, store
from scoreline.scoring.device import select_device
from scoreline.scoring.model import Model
from scoreline.settings import Settings


class Finding(NamedTuple):
    """The result of one check. The field names are the keys of `scoreline doctor --json`."""

    subject: str
    verdict: Literal["ok", "warning", "problem"]
    detail: str


def run_diagnostics(settings: Settings, device: str) -> Iterator[Finding]:
    with closing(Database(settings.database_url)) as database:
        identity = None  # None if the database is unreachable, and "" if it has no schema yet
        try:
            identity = database.get_identity() if database.has_schema() else ""
            database.check_writable()
            yield from _check_database(database, identity)
        except ScorelineError as error:
            yield Finding("database", "problem", _format_error(error, "SCORELINE_DATABASE_URL"))
        try:
            yield from _check_broker(settings.broker_url, identity)
        except ScorelineError as error:
            yield Finding("broker", "problem", _format_error(error, "SCORELINE_BROKER_URL"))
        yield from _check_model(database if identity else None, device)
        if identity:
            yield from _check_workers_and_jobs(database, needs_workers=settings.broker_url is not None)
        elif settings.broker_url and identity is not None:
            yield Finding("workers", "problem", heartbeats.NO_WORKER_MESSAGE)


def _format_error(error: ScorelineError, variable: str) -> str:
    return (
        f"{error} Check that the server is running and that {variable} is correct."
        if isinstance(error, UnreachableError)
        else str(error)
    )


def _check_database(database: Database, identity: str | None) -> Iterator[Finding]:
    yield Finding("database", "ok", database.name)
    yield Finding("schema", "ok", "up to date" if identity else "not installed; it is created on first use")
    for name in database.list_disabled_durability_settings():
        yield Finding("durability", "warning", f"A crash can lose accepted reviews. Set {name} = on.")


def _check_broker(url: str | None, identity: str | None) -> Iterator[Finding]:
    if url is None:
        yield Finding("broker", "ok", "not configured, so scoring is local. For workers, set SCORELINE_BROKER_URL.")
        return
    with closing(Broker(url, identity or "")) as broker:
        if identity is not None:
            broker.check_access()
        with broker.open_client() as client:
            try:
                info: Any = client.info()
            except redis.ResponseError:
                yield Finding(
                    "broker", "warning", f"{broker.name} does not allow INFO. Check that it never evicts keys."
                )
                return
    yield Finding("broker", "ok", broker.name)
    if (policy := info["maxmemory_policy"]) == "noeviction":
        yield Finding("eviction", "ok", policy)
    else:
        fix = "Run `CONFIG SET maxmemory-policy noeviction`, and add the setting to redis.conf."
        yield Finding("eviction", "problem", f"With {policy}, Redis may drop reviews before they are accepted. {fix}")
    if info["used_memory"] > 0.9 * (info["maxmemory"] or math.inf):
        yield Finding(
            "memory", "problem", "Redis is nearly full, and rejects writes once it is full. Increase maxmemory."
        )
    if not info["aof_enabled"]:
        fix = "If you use the stream or the Celery queue, set `appendonly yes`."
        yield Finding("persistence", "warning", f"A Redis restart loses reviews that are not yet accepted. {fix}")


def _check_model(database: Database | None, requested_device: str) -> Iterator[Finding]:
    if _is_installed("onnxruntime") and _is_installed("onnxruntime-gpu"):
        fix = "Run `pip uninstall onnxruntime onnxruntime-gpu`, then install only one of them."
        yield Finding(
            "device", "problem", f"onnxruntime and onnxruntime-gpu are both installed, which disables CUDA. {fix}"
        )
    subject = "device"
    try:
        device, warning = select_device(requested_device)
        yield Finding(subject, "warning", warning) if warning else Finding(subject, "ok", device)
        subject = "model"
        active_model = database and get_active_model(database)
        model_directory = (
            disk_cache.fetch_model(database, active_model.id)
            if database and active_model
            else store.get_packaged_directory()
        )
        if warning := Model(model_directory, device).device_warning:
            yield Finding("device", "warning", warning)
        yield Finding(
            subject, "ok", f"{model_directory.manifest.name} ({model_directory.id}) reproduces its sample scores"
        )
    except ScorelineError as error:
        yield Finding(subject, "problem", str(error))


def _check_workers_and_jobs(database: Database, *, needs_workers: bool) -> Iterator[Finding]:
    if workers := heartbeats.list_live_workers(database):
        yield Finding(
            "workers", "ok", ", ".join(f"{worker.name} ({worker.processes} on {worker.device})" for worker in workers)
        )
    elif needs_workers:
        yield Finding("workers", "problem", heartbeats.NO_WORKER_MESSAGE)
    if blocking_error := batches.get_blocking_error(database):
        yield Finding("backlog", "problem", blocking_error)
    if incomplete_job_ids := jobs.list_incomplete_ids(database, limit=10):
        fix = "Resubmit each job with its key, or cancel it with `scoreline cancel`."
        yield Finding("jobs", "warning", f"Incomplete: {', '.join(map(str, incomplete_job_ids))}. {fix}")


def _is_installed(distribution: str) -> bool:
    try:
        return bool(version(distribution))
    except PackageNotFoundError:
        return False
