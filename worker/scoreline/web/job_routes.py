"""The /v1 routes that read, cancel and retry jobs, and erase reviews."""

import json
from collections.abc import Callable
from datetime import datetime
from typing import Annotated

import anyio
import msgspec
from fastapi import APIRouter, HTTPException, Path, Query, Request, Response

from scoreline.db import aggregates, jobs
from scoreline.db.database import Database
from scoreline.db.pagination import read_page
from scoreline.errors import JobError
from scoreline.files.suffixes import OUTPUT_FORMATS
from scoreline.ingest.erasure import erase_reviews
from scoreline.ingest.submitter import Submitter
from scoreline.results import convert_page_to_results
from scoreline.web.downloads import DownloadResponse
from scoreline.web.long_poll import JobWatcher
from scoreline.web.request_body import decode_json, read_json_body
from scoreline.web.schemas import (
    Forget,
    Forgotten,
    Job,
    Jobs,
    Page,
    Result,
    build_json_response,
    describe_json_content,
    describe_request_body,
)
from scoreline.web.threads import run_in_thread

JobId = Annotated[int, Path(alias="id")]
WaitSeconds = Annotated[float, Query(ge=0, le=3_600, description="Seconds to long-poll for the job to end.")]
AfterPosition = Annotated[int, Query(ge=0, le=2**62, description="Return only results with a greater position.")]
Limit = Annotated[int, Query(ge=1, le=10_000)]
OutputFormat = Annotated[str, Query(pattern=f"^({'|'.join(OUTPUT_FORMATS)})$")]

# Each download holds a temporary file until the client has read it.
_MAX_CONCURRENT_DOWNLOADS = 8


def get_job_or_404(database: Database, job_id: int) -> jobs.Status:
    try:
        return jobs.get_job_status(database, job_id)
    except JobError:
        raise HTTPException(404, f"There is no job {job_id}.") from None


def create_job_router(submitter: Submitter, job_watcher: JobWatcher) -> APIRouter:
    router, database = APIRouter(), submitter.database
    download_limiter = anyio.CapacityLimiter(_MAX_CONCURRENT_DOWNLOADS)

    async def poll_status(job_id: int, timeout: float) -> jobs.Status:
        status = await run_in_thread(get_job_or_404, database, job_id)
        if status.ended or not timeout:
            return status
        await job_watcher.wait_for_job(job_id, timeout)
        return await run_in_thread(get_job_or_404, database, job_id)

    @router.get("/jobs", operation_id="list_jobs", responses={200: describe_json_content(Jobs, "Newest first.")})
    async def list_jobs(limit: Limit = 20) -> Response:
        """List the newest jobs."""
        return _build_isoformat_response(Jobs(await run_in_thread(jobs.list_newest_jobs, database, limit)))

    @router.get(
        "/jobs/{id}", operation_id="get_job", responses={200: describe_json_content(Job, "The job, in any state.")}
    )
    async def get_job(job_id: JobId, wait: WaitSeconds = 0) -> Response:
        """Return a job's state and counts."""
        return await run_in_thread(_build_job_response, database, await poll_status(job_id, wait))

    @router.get(
        "/jobs/{id}/results",
        operation_id="get_results",
        responses={200: describe_json_content(Page, "Scores and rejections, ordered by position.")},
    )
    async def get_results(
        job_id: JobId, after: AfterPosition = 0, limit: Limit = 1_000, wait: WaitSeconds = 0
    ) -> Response:
        """Follow `next` until it is null. A page ends before the first pending review, so it may be short or empty."""
        status = await poll_status(job_id, wait)
        return await run_in_thread(_build_page_response, database, status, after, limit, wait)

    @router.get(
        "/jobs/{id}/download",
        operation_id="download_results",
        response_class=Response,
        responses={200: {"description": "A file."}},
    )
    async def download_results(job_id: JobId, format: OutputFormat = "csv") -> Response:
        """Download the results so far: the job's stored input columns, then the score columns."""
        status = await run_in_thread(get_job_or_404, database, job_id)
        return DownloadResponse(database, status, format, download_limiter)

    @router.post(
        "/jobs/{id}/cancel", operation_id="cancel_job", responses={200: describe_json_content(Job, "The updated job.")}
    )
    async def cancel_job(job_id: JobId) -> Response:
        """Cancel a job's pending reviews. Its existing results are kept."""
        return await run_in_thread(_update_job, database, job_id, jobs.cancel_job)

    @router.post(
        "/jobs/{id}/retry", operation_id="retry_job", responses={200: describe_json_content(Job, "The updated job.")}
    )
    async def retry_job(job_id: JobId) -> Response:
        """Requeue a job's cancelled and crashed reviews."""
        # Not `Job.retry`, which may block while it scores the reviews.
        return await run_in_thread(_update_job, database, job_id, jobs.retry_job)

    @router.post(
        "/forget",
        operation_id="forget",
        responses={200: describe_json_content(Forgotten, "The number of erased reviews.")},
        openapi_extra=describe_request_body(Forget, "Specify ids, metadata or both."),
    )
    async def forget_reviews(request: Request) -> Response:
        """Erase every version of the selected reviews, whether scored, rejected or pending."""
        selection = await run_in_thread(decode_json, await read_json_body(request), Forget)
        count = await run_in_thread(erase_reviews, submitter, selection.ids, selection.source, selection.metadata)
        return build_json_response(Forgotten(count))

    return router


def _update_job(database: Database, job_id: int, update: Callable[[Database, int], int]) -> Response:
    update(database, get_job_or_404(database, job_id).id)
    return _build_job_response(database, get_job_or_404(database, job_id))


def _build_job_response(database: Database, status: jobs.Status) -> Response:
    reasons = aggregates.count_rejection_reasons(database, status.id) if status.rejected else {}
    return _build_isoformat_response(Job(**vars(status), reasons=reasons))


def _build_page_response(database: Database, status: jobs.Status, after: int, limit: int, wait: float) -> Response:
    columns, last_position = read_page(database, status, after, limit)
    results = msgspec.convert([result._asdict() for result in convert_page_to_results(columns)], list[Result])
    wait_parameter = f"&wait={wait:g}" if wait else ""
    next_path = f"/v1/jobs/{status.id}/results?after={last_position}&limit={limit}{wait_parameter}"
    has_more = last_position < status.submitted or status.state == "receiving"
    return build_json_response(Page(status.state, results, next_path if has_more else None))


def _build_isoformat_response(content: Job | Jobs) -> Response:
    """Format timestamps with `datetime.isoformat`, like `scoreline status --json`. msgspec would write UTC as "Z"."""
    fields = msgspec.to_builtins(content, builtin_types=[datetime])
    return build_json_response(msgspec.Raw(json.dumps(fields, default=datetime.isoformat, separators=(",", ":"))))
