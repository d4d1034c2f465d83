"""The columns of a download: the job's stored input columns under their original names, then the score columns."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import msgspec

from scoreline.db import source_files, statistics
from scoreline.db.database import Database
from scoreline.db.jobs import Status
from scoreline.files.columns import Columns, deduplicate_names
from scoreline.results import SCORE_FIELDS, Results, build_arrow_schema
from scoreline.validation import sanitize_text
from scoreline.web.schemas import FileOptions

if TYPE_CHECKING:
    import pyarrow as pa

# (column name, role) in output order. The roles are stored: "review_id", "text", "field" (one metadata field) and
# "metadata" (all other metadata fields, as one JSON object).
type ColumnLayout = list[tuple[str, str]]

_INPUT_FIELDS = ("review_id", "text", "metadata")
_METADATA_ROLES = ("field", "metadata")
# Metadata with more fields than this is written as one JSON column.
_MAX_FIELD_COLUMNS = 200

_decode_metadata = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_encode_json = msgspec.json.Encoder().encode


def build_column_layout(columns: Columns, options: FileOptions) -> ColumnLayout:
    """Return the role of each stored column of an uploaded file, sorted by `options.order`."""
    pairs = [(columns.id, "review_id"), (columns.text if options.keep_text else None, "text")]
    pairs += [*((name, "field") for name in columns.keep), (columns.metadata, "metadata")]
    roles = {name: role for name, role in pairs if name is not None}
    order = {name: index for index, name in enumerate(options.order)}
    return [(sanitize_text(name), roles[name]) for name in sorted(roles, key=lambda name: order.get(name, len(order)))]


def read_download_batches(
    database: Database, job: Status, source_file: source_files.SourceFile | None
) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """Return the download's schema, and a lazy iterator of its record batches."""
    import pyarrow as pa

    from scoreline.files.arrow_conversion import JSON_MARKER

    layout = source_file.layout if source_file and source_file.layout else _build_default_layout(database, job.id)
    fields = [
        pa.field(name, pa.string(), metadata=JSON_MARKER if role in _METADATA_ROLES else None) for name, role in layout
    ]
    fields += [field.with_name(f"scoreline_{field.name}") for field in build_arrow_schema(SCORE_FIELDS)]
    schema = pa.schema(map(pa.Field.with_name, fields, deduplicate_names(field.name for field in fields), strict=False))
    return schema, (
        pa.record_batch([*_build_input_columns(batch, layout), *batch.select(SCORE_FIELDS).columns], schema=schema)
        for batch in Results(database, job).iterate_batches(_INPUT_FIELDS + SCORE_FIELDS)
    )


def _build_default_layout(database: Database, job_id: int) -> ColumnLayout:
    """Return the layout of a job that was not uploaded as a file."""
    field_names = source_files.list_metadata_fields(database, job_id, _MAX_FIELD_COLUMNS + 1)
    layout = [("id", "review_id")]
    if statistics.get_job_details(database, [job_id])[job_id].keep_text:
        layout.append(("text", "text"))
    if len(field_names) > _MAX_FIELD_COLUMNS:
        return [*layout, ("metadata", "metadata")]
    return [*layout, *((name, "field") for name in field_names)]


def _build_input_columns(batch: pa.RecordBatch, layout: ColumnLayout) -> Iterator[pa.Array]:
    from scoreline.files.arrow_conversion import build_string_array

    needs_metadata = any(role in _METADATA_ROLES for _, role in layout)
    rows = [_decode_metadata(text or "{}") for text in batch["metadata"].to_pylist()] if needs_metadata else []
    field_names = {name for name, role in layout if role == "field"}
    for name, role in layout:
        if role == "field":
            yield build_string_array([_encode_cell(row.get(name)) for row in rows])
        elif role == "metadata":
            other_fields = ({field: value for field, value in row.items() if field not in field_names} for row in rows)
            yield build_string_array([_encode_cell(fields or None) for fields in other_fields])
        else:
            yield batch[role]


def _encode_cell(value: Any) -> str | None:
    """Return `value` as JSON text, or None for a JSON null."""
    text = _encode_json(value).decode()
    return None if text == "null" else text
