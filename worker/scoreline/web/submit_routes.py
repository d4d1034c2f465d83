"""The /v1 routes that accept reviews, either as a job or for synchronous scoring."""

from collections.abc import Iterable
from contextlib import closing
from typing import Any

import anyio
from fastapi import APIRouter, HTTPException, Request, Response

from scoreline.db import source_files
from scoreline.db.submissions import JobOptions
from scoreline.errors import InputError, KeyConflictError, Message
from scoreline.files.review_file import ReviewFile
from scoreline.ingest.batching import validate_in_chunks
from scoreline.ingest.submitter import Submitter
from scoreline.logs import bind_log_context, event_logger
from scoreline.validation import sanitize_text
from scoreline.web.download_columns import build_column_layout
from scoreline.web.inference import InferenceService, find_requested_model
from scoreline.web.request_body import decode_json, read_json_body
from scoreline.web.schemas import (
    Accepted,
    FileOptions,
    Options,
    Scored,
    ScoreRequest,
    Submission,
    build_component_schemas,
    build_json_response,
    describe_json_content,
    describe_request_body,
)
from scoreline.web.threads import run_in_thread
from scoreline.web.uploads import (
    FORMAT_BY_MEDIA_TYPE,
    MULTIPART_MEDIA_TYPE,
    RAW_BODY_NAME,
    UploadedFile,
    is_file_upload,
    receive_file,
)
from scoreline_schema.review import Reviews

_MAX_SYNCHRONOUS_REVIEWS = 10_000
# JSON submissions, file submissions and scoring each have a limiter, which bounds their memory and keeps one from
# starving the others.
_THREADS_PER_LIMITER = 4


def create_submit_router(submitter: Submitter, inference: InferenceService) -> APIRouter:
    router = APIRouter()
    json_limiter, file_limiter, scoring_limiter = (anyio.CapacityLimiter(_THREADS_PER_LIMITER) for _ in range(3))

    @router.post(
        "/jobs",
        operation_id="submit_job",
        status_code=202,
        responses={202: describe_json_content(Accepted, "Every review is committed to the database.")},
        openapi_extra=_describe_submit_request(),
    )
    async def submit_job(request: Request) -> Response:
        """Submit reviews as JSON or in a file. An invalid review becomes a rejection, and does not fail the request."""
        if is_file_upload(request):
            async with receive_file(request) as upload:
                job = await run_in_thread(_submit_file, submitter, upload, limiter=file_limiter)
        else:
            _reject_query_string(request, "To send a file, set its Content-Type or the parameter format.")
            job = await run_in_thread(_submit_json, submitter, await read_json_body(request), limiter=json_limiter)
        return build_json_response(job, 202, {"Location": f"/v1/jobs/{job.id}"})

    @router.post(
        "/score",
        operation_id="score",
        responses={200: describe_json_content(Scored, "A result for each review, in order.")},
        openapi_extra=describe_request_body(ScoreRequest, f"At most {_MAX_SYNCHRONOUS_REVIEWS:,} reviews."),
    )
    async def score_reviews(request: Request) -> Response:
        """Score reviews synchronously, without storing anything."""
        _reject_query_string(request)
        return await run_in_thread(_score_json, inference, await read_json_body(request), limiter=scoring_limiter)

    return router


def _reject_query_string(request: Request, hint: str = "") -> None:
    if request.scope["query_string"]:
        raise InputError(f"With JSON, options go in the body, not in the query string. {hint}".strip())


def _submit_json(submitter: Submitter, body: bytes) -> Accepted:
    submission = decode_json(body, Submission)
    return _submit_chunks(submitter, validate_in_chunks(submission.reviews), submission)


def _submit_file(submitter: Submitter, upload: UploadedFile) -> Accepted:
    with upload.open_reader(ReviewFile) as file:
        file_name = None if upload.name == RAW_BODY_NAME else sanitize_text(upload.name)
        source_file = source_files.SourceFile(file_name, build_column_layout(file.columns, upload.options))
        job = _submit_chunks(submitter, file.read_reviews(), upload.options, source_file)
        job.notes = [upload.format_message(note) for note in (file.columns.format_summary(), *file.notes)]
    return job


def _submit_chunks(
    submitter: Submitter,
    chunks: Iterable[Reviews],
    options: Options,
    source_file: source_files.SourceFile | None = None,
) -> Accepted:
    job_options = JobOptions(
        options.key, options.source, options.priority or "normal", bool(options.keep_text), bool(options.shadow)
    )
    job = Accepted(id=0, submitted=0)
    model = find_requested_model(submitter.database, options.model, job_options)
    try:
        with closing(submitter.submit_batches(chunks, job_options, model)) as batches:
            for batch in batches:
                if not job.id:
                    job.id = batch.job_id
                    if source_file is not None:
                        source_files.store_source_file(submitter.database, job.id, source_file)
                    with bind_log_context(job_id=job.id):
                        event_logger.info("Accepting reviews for job %d.", job.id)
                job.submitted = batch.submitted_count
    except InputError as error:
        if job.id and not isinstance(error, KeyConflictError):
            suffix = f" Job {job.id} contains the preceding reviews, and is incomplete."
            raise InputError(Message(error.message, suffix)) from None
        raise
    return job


def _score_json(inference: InferenceService, body: bytes) -> Response:
    score_request = decode_json(body, ScoreRequest)
    if (review_count := len(score_request.reviews)) > _MAX_SYNCHRONOUS_REVIEWS:
        raise HTTPException(
            413,
            f"The request has {review_count:,} reviews, and the limit is {_MAX_SYNCHRONOUS_REVIEWS:,}. Use /v1/jobs.",
        )
    return build_json_response(inference.score_reviews(score_request.reviews, score_request.model))


def _describe_submit_request() -> dict[str, Any]:
    """Return the OpenAPI `requestBody` and `parameters` of POST /v1/jobs."""
    operation = describe_request_body(
        Submission, "JSON, a multipart form with a file, or a raw file with its options in the query string."
    )
    option_schemas = build_component_schemas()[FileOptions.__name__]["properties"]
    file_schema = {"type": "string", "format": "binary"}
    form_schema = {"type": "object", "properties": {"file": file_schema, **option_schemas}, "required": ["file"]}
    content = operation["requestBody"]["content"]
    content[MULTIPART_MEDIA_TYPE] = {"schema": form_schema}
    content |= {media_type: {"schema": file_schema} for media_type in FORMAT_BY_MEDIA_TYPE}
    parameters = [
        {"name": name, "in": "query", "description": "Only with a file.", "schema": schema}
        for name, schema in option_schemas.items()
    ]
    return {**operation, "parameters": parameters}
