"""The request and response types, used for validation, serialization and the OpenAPI document.

The class names are public, since they are the OpenAPI schema names.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from fastapi import Response
from msgspec import Meta, Struct

from scoreline.db.jobs import Status
from scoreline_schema.review import Review

_REF_TEMPLATE = "#/components/schemas/{name}"
_REVIEW_SCHEMA = {"anyOf": [{"type": "string"}, {"$ref": _REF_TEMPLATE.format(name="Review")}]}

# The item schema is documentation only, so that `scoreline.validation` can reject an invalid review individually.
ReviewList = Annotated[list[Any], Meta(extra_json_schema={"items": _REVIEW_SCHEMA})]
ModelName = Annotated[str | None, Meta(description="A registered model's name or id.")]


class Options(Struct, kw_only=True, forbid_unknown_fields=True):
    key: Annotated[str | None, Meta(description="An idempotency key. A retry with it resumes the same job.")] = None
    source: Annotated[str | None, Meta(description="In a source, a review supersedes earlier ones with its id.")] = None
    model: ModelName = None
    priority: Literal["normal", "high"] | None = None
    keep_text: Annotated[bool | None, Meta(description="Store each review's text with its score.")] = None
    shadow: Annotated[bool | None, Meta(description="Score without affecting scoreline_latest.")] = None


class Submission(Options):
    reviews: ReviewList


class FileOptions(Options, kw_only=True):
    format: Annotated[str | None, Meta(description="File format: csv, tsv, jsonl, json, parquet, xlsx or txt.")] = None
    encoding: Annotated[str, Meta(pattern=r"^[\w.-]+$", description="File encoding. Default: UTF-8.")] | None = None
    text_column: Annotated[str | None, Meta(description="By default, detected by name.")] = None
    id_column: Annotated[str | None, Meta(description="By default, detected by name. Empty for no id column.")] = None
    title_column: Annotated[str | None, Meta(description="A title, which is prepended to the text.")] = None
    version_column: Annotated[str | None, Meta(description="An integer that increases with each edit.")] = None
    keep: Annotated[list[str], Meta(description="Columns to store as metadata.")] = []
    keep_metadata: Annotated[bool, Meta(description="If false, a column named metadata is ignored.")] = True
    order: Annotated[list[str], Meta(description="The order of the columns in the job's download.")] = []


class Accepted(Struct):
    id: int
    submitted: int
    notes: Annotated[list[str], Meta(description="The file's detected columns and skipped rows.")] = []


@dataclass(frozen=True)
class Job(Status):
    """A job's state and counts, with its rejections counted by reason."""

    reasons: dict[str, int]


class Jobs(Struct):
    jobs: list[Status]


class Score(Struct, gc=False):
    """A score or, where `reason` is set, a rejection."""

    label: str | None = None
    probability: float | None = None
    p_positive: float | None = None
    probabilities: dict[str, float] | None = None
    truncated: bool = False
    reason: str | None = None
    detail: str | None = None


class Result(Score, kw_only=True):
    position: int
    review_id: str
    metadata: dict[str, Any] | None
    text: str | None
    model_id: str


class Page(Struct):
    state: Annotated[str, Meta(description="The job's state.")]
    results: list[Result]
    next: Annotated[str | None, Meta(description="The path of the next page, or null after the last.")]


class ScoreRequest(Struct, forbid_unknown_fields=True):
    reviews: ReviewList
    model: ModelName = None


class Scored(Struct):
    model_id: str
    model_name: str
    results: list[Score]


class Forget(Struct, forbid_unknown_fields=True):
    """Selects the reviews that match one of `ids`, if specified, and every value in `metadata`."""

    ids: list[str | int] | None = None
    source: str | None = None
    metadata: dict[str, str | int | float | bool] = {}


class Forgotten(Struct):
    forgotten: int


class Problem(Struct):
    detail: str


def build_json_response(content: object, status_code: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status_code, headers, "application/json")


def _build_reference(schema_type: type) -> dict[str, str]:
    return {"$ref": _REF_TEMPLATE.format(name=schema_type.__name__)}


def describe_json_content(schema_type: type, description: str) -> dict[str, Any]:
    """Return the OpenAPI object for a JSON request body or response."""
    return {"description": description, "content": {"application/json": {"schema": _build_reference(schema_type)}}}


def describe_request_body(schema_type: type, description: str) -> dict[str, Any]:
    return {"requestBody": {"required": True, **describe_json_content(schema_type, description)}}


def build_component_schemas() -> dict[str, Any]:
    schema_types = Review, Submission, FileOptions, Accepted, Job, Jobs, Page, ScoreRequest, Scored, Forget, Forgotten
    return msgspec.json.schema_components([*schema_types, Problem], ref_template=_REF_TEMPLATE)[1]
