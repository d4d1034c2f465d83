"""The dashboard routes that report the status of jobs, workers and models."""

from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Path, Query, Response

from scoreline.db import aggregates, heartbeats, jobs, statistics
from scoreline.db.database import Database
from scoreline.db.jobs import MAX_JOB_ID, Status
from scoreline.ingest.submitter import Submitter
from scoreline.job import Job
from scoreline.registry import admin
from scoreline.web.job_routes import JobId, get_job_or_404
from scoreline.web.schemas import build_json_response
from scoreline.web.threads import run_in_thread

ModelId = Annotated[str, Path(alias="id", pattern=r"^[0-9a-f]{32}$")]

_JOBS_PER_PAGE = 25
# How long a worker is still listed after its last heartbeat.
_WORKER_HISTORY_SECONDS = 900
_REPORT_FILE_NAME = "report.html"
# A model's report is untrusted HTML, so it has an opaque origin, and no scripts or network access.
_REPORT_POLICY = "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'"
# By the HTML standard, a sandboxed document with any other opener policy is a network error.
_REPORT_HEADERS = {"Content-Security-Policy": _REPORT_POLICY, "Cross-Origin-Opener-Policy": "unsafe-none"}


def create_status_router(submitter: Submitter) -> APIRouter:
    router, database = APIRouter(), submitter.database

    @router.get("/jobs")
    async def list_jobs(before: Annotated[int, Query(ge=1, le=MAX_JOB_ID)] = MAX_JOB_ID) -> Response:
        statuses = await run_in_thread(jobs.list_newest_jobs, database, _JOBS_PER_PAGE + 1, before)
        page = await run_in_thread(_describe_jobs, database, statuses[:_JOBS_PER_PAGE])
        return build_json_response({"jobs": page, "more": len(statuses) > _JOBS_PER_PAGE})

    @router.get("/jobs/{id}")
    async def get_job(job_id: JobId) -> Response:
        return build_json_response(await run_in_thread(_describe_job, submitter, job_id))

    @router.get("/workers")
    async def list_workers() -> Response:
        return build_json_response(await run_in_thread(_describe_workers, database))

    @router.get("/models")
    async def list_models() -> Response:
        return build_json_response(await run_in_thread(_describe_models, database))

    @router.get("/models/{id}/report")
    async def get_model_report(model_id: ModelId) -> Response:
        if not (content := await run_in_thread(admin.read_model_file, database, model_id, _REPORT_FILE_NAME)):
            raise HTTPException(404, "This model has no report.")
        return Response(content, headers=_REPORT_HEADERS, media_type="text/html")

    return router


def _describe_jobs(database: Database, statuses: list[Status]) -> list[dict[str, Any]]:
    extras = statistics.get_job_details(database, [job.id for job in statuses])
    return [vars(job) | extras[job.id]._asdict() for job in statuses if job.id in extras]


def _describe_job(submitter: Submitter, job_id: int) -> dict[str, Any]:
    status = get_job_or_404(submitter.database, job_id)
    blocking_error = Job(submitter, job_id).get_blocking_reason() if status.pending else None
    reasons = aggregates.count_rejection_reasons(submitter.database, job_id)
    return _describe_jobs(submitter.database, [status])[0] | {"reasons": reasons, "obstacle": blocking_error}


def _describe_workers(database: Database) -> dict[str, Any]:
    recent_heartbeats = heartbeats.list_recent_workers(database, _WORKER_HISTORY_SECONDS)
    return {
        "workers": [
            heartbeat._asdict() | {"alive": heartbeat.silent_seconds < heartbeats.HEARTBEAT_TIMEOUT_SECONDS}
            for heartbeat in recent_heartbeats
        ],
        "backlog": statistics.get_backlog(database)._asdict(),
    }


def _describe_models(database: Database) -> list[dict[str, Any]]:
    descriptions = []
    for entry in admin.list_entries(database):
        manifest = admin.read_manifest(database, entry.id)
        manifest_fields = {
            name: manifest.get(name) for name in ("training", "measured", "bytes_per_second", "precision")
        }
        descriptions.append(vars(entry) | manifest_fields | {"report": _REPORT_FILE_NAME in manifest.get("extras", ())})
    return descriptions
