"""The dashboard routes that preview a file and explain one review's score. Neither stores anything."""

from typing import Any

import anyio
from fastapi import APIRouter, Request, Response
from msgspec import Struct

from scoreline.errors import InputError
from scoreline.files.columns import ColumnOptions
from scoreline.files.review_file import RowFile
from scoreline.files.rows import to_list
from scoreline.validation import sanitize_text
from scoreline.web.inference import InferenceService
from scoreline.web.request_body import decode_json, read_json_body
from scoreline.web.schemas import build_json_response
from scoreline.web.threads import run_in_thread
from scoreline.web.uploads import MAX_COLUMNS, UploadedFile, receive_file

_PREVIEW_ROWS = 5
_MAX_CELL_CHARACTERS = 300
# The rows that are used to find the column with the most text.
_SAMPLE_ROWS = 200
_THREADS_PER_LIMITER = 2


class _ExplainRequest(Struct, forbid_unknown_fields=True):
    text: str
    model: str | None = None


def create_preview_router(inference: InferenceService) -> APIRouter:
    router = APIRouter()
    file_limiter, scoring_limiter = (
        anyio.CapacityLimiter(_THREADS_PER_LIMITER),
        anyio.CapacityLimiter(_THREADS_PER_LIMITER),
    )

    @router.post("/preview")
    async def preview_file(request: Request) -> Response:
        async with receive_file(request) as upload:
            return build_json_response(await run_in_thread(_build_preview, upload, limiter=file_limiter))

    @router.post("/explain")
    async def explain_review(request: Request) -> Response:
        body = await run_in_thread(decode_json, await read_json_body(request), _ExplainRequest)
        explanation = await run_in_thread(
            inference.explain_review, sanitize_text(body.text), body.model, limiter=scoring_limiter
        )
        return build_json_response(explanation)

    return router


def _build_preview(upload: UploadedFile) -> dict[str, Any]:
    """Return the first rows, and the detected text and id columns, which the user can override."""
    with upload.open_reader(RowFile) as file:
        rows = next((rows for rows in file.read_rows() if rows.row_count), None)
        if rows is None:
            raise InputError(f"{file.name} contains no reviews.")
        if len(rows.cells) > MAX_COLUMNS:
            raise InputError(f"{file.name} has over {MAX_COLUMNS:,} columns. Remove those that you do not need.")
        notes = [upload.format_message(note) for note in file.notes]
    values = {name: to_list(rows.cells[name][:_SAMPLE_ROWS]) for name in rows.cells}
    longest_column = max(
        values, key=lambda name: sum(len(value) for value in values[name] if isinstance(value, str)), default=None
    )
    text_column, id_column = longest_column, None
    for options in ColumnOptions(), ColumnOptions(id=""), ColumnOptions(text=longest_column):
        try:
            columns = rows.choose_columns(options, upload.name)
        except InputError:
            continue
        text_column, id_column = columns.text, columns.id
        break
    return {
        "columns": [
            {"name": sanitize_text(name), "values": list(map(_format_cell, values[name][:_PREVIEW_ROWS]))}
            for name in values
        ],
        "text": text_column and sanitize_text(text_column),
        "id": id_column,
        "notes": notes,
    }


def _format_cell(value: object) -> str:
    return "" if value is None else sanitize_text(str(value)[:_MAX_CELL_CHARACTERS])
