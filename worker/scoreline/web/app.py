"""Assemble the FastAPI application: middleware, routers, error handlers and the OpenAPI document."""

import logging
import os
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from scoreline.errors import InputError, JobError, KeyConflictError, ScorelineError
from scoreline.ingest.submitter import Submitter
from scoreline.validation import sanitize_text
from scoreline.web.auth import TOKEN_VARIABLE, AuthMiddleware
from scoreline.web.dashboard.chart_routes import create_chart_router
from scoreline.web.dashboard.index import STATIC_DIRECTORY, STATIC_URL_PATH, build_index_response
from scoreline.web.dashboard.preview_routes import create_preview_router
from scoreline.web.dashboard.status_routes import create_status_router
from scoreline.web.inference import InferenceService
from scoreline.web.job_routes import create_job_router
from scoreline.web.long_poll import JobWatcher
from scoreline.web.monitoring import create_monitoring_router
from scoreline.web.schemas import Problem, build_component_schemas, build_json_response, describe_json_content
from scoreline.web.sessions import create_session_router
from scoreline.web.submit_routes import create_submit_router
from scoreline.web.threads import ShutdownMiddleware

log = logging.getLogger(__name__)

_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": describe_json_content(
        Problem,
        "400 malformed body; 401 missing or invalid token; 403 cross-site request; 404 unknown job; 409 idempotency "
        "key conflict; 413 over a limit; 415 unsupported Content-Encoding; 422 invalid option or file.",
    ),
    "5XX": describe_json_content(Problem, "503 a server, a model or a device is unavailable. Retry the request."),
}


def create_app(submitter: Submitter, job_watcher: JobWatcher, *, token: str | None, host: str, device: str) -> FastAPI:
    app = FastAPI(
        title="scoreline",
        summary="Score reviews in bulk.",
        version=version("scoreline"),
        docs_url=None,  # Swagger UI and ReDoc load their scripts from a CDN
        redoc_url=None,
    )
    token_bytes = os.fsencode(token) if token else None
    inference = InferenceService(submitter.database, device)
    app.add_middleware(ShutdownMiddleware)
    app.add_middleware(AuthMiddleware, token=token_bytes, host=host)
    for router in create_submit_router(submitter, inference), create_job_router(submitter, job_watcher):
        app.include_router(router, prefix="/v1", responses=_ERROR_RESPONSES)
    for router in (
        create_status_router(submitter),
        create_chart_router(submitter.database),
        create_preview_router(inference),
        create_session_router(token_bytes),
    ):
        app.include_router(router, prefix="/page", include_in_schema=False)
    app.include_router(create_monitoring_router(submitter))
    # The lambda keeps FastAPI from exposing `status_code` as a query parameter.
    app.add_api_route("/", lambda: build_index_response(), include_in_schema=False)
    app.mount(STATIC_URL_PATH, StaticFiles(directory=STATIC_DIRECTORY))
    for error_class in HTTPException, RequestValidationError, ClientDisconnect, ScorelineError, Exception:
        app.add_exception_handler(error_class, _handle_error)

    document = app.openapi()  # FastAPI caches this dictionary and serves it, including the changes below
    bearer = {"type": "http", "scheme": "bearer", "description": f"The server's {TOKEN_VARIABLE}, if it is set."}
    document["components"] = {"schemas": build_component_schemas(), "securitySchemes": {"token": bearer}}
    document["security"] = [{"token": []}] if token else []
    return app


async def _handle_error(_: Request, error: Exception) -> Response:
    """Map `error` to a JSON response. Client errors are not logged, since they may contain ids, keys or columns."""
    message, headers = str(error), {}
    match error:
        case HTTPException():
            status_code, message, headers = error.status_code, error.detail, dict(error.headers or {})
        case RequestValidationError():
            status_code, message = 422, " ".join(f"{item['loc'][-1]}: {item['msg']}." for item in error.errors())
        case ClientDisconnect():
            status_code, message = 400, "The client disconnected before the request completed."
        case KeyConflictError() | JobError():
            status_code = 409
        case InputError():
            status_code = 422
        case ScorelineError():
            log.warning("%s", error)
            status_code, headers = 503, {"Retry-After": "5"}
        case _:
            status_code, message = 500, "Internal server error. The server's log has the traceback."
    return build_json_response(Problem(sanitize_text(message)), status_code, headers)
