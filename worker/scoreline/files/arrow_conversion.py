"""Infer one Arrow schema for the row chunks of any format, and convert the chunks to record batches."""

import json
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import date, datetime
from itertools import compress, repeat
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa

from scoreline.errors import InputError
from scoreline.files.json_reader import ObjectColumns
from scoreline.files.review_file import RowFile
from scoreline.files.rows import ColumnValues, RowChunk, to_list
from scoreline.validation import replace_surrogates, sanitize_text
from scoreline_schema.string_array import StringArray

# Field metadata for a column whose strings are serialized JSON values.
JSON_MARKER = {b"json": b"1"}
# Field metadata for a column in which null means that the object lacks the key.
SPARSE_MARKER = {b"sparse": b"1"}
_ARROW_TYPES = {
    str: pa.string(),
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
    date: pa.date32(),
    datetime: pa.timestamp("us"),
}
# Sentinel for values that no entry of `_ARROW_TYPES` represents exactly.
_UNSUPPORTED_TYPE = object()


def read_table(path: Path | str, encoding: str | None = None) -> pa.Table:
    """Read a whole file or directory. CSV and TSV columns are strings. A malformed row raises `InputError`."""
    file = RowFile(path, encoding=encoding)
    chunks = list(file.read_rows())
    if rejection := next((rejection for chunk in chunks for rejection in chunk.rejections.values()), None):
        raise InputError(f"{file.name} has a malformed row: {rejection.detail}.")
    if not chunks:
        raise InputError(f"{file.name} is empty.")
    schema = infer_schema(chunks, "parquet")
    return pa.Table.from_batches([to_record_batch(chunk, schema) for chunk in chunks], schema)


def infer_schema(chunks: Iterable[RowChunk], output_format: str) -> pa.Schema:
    """Return a schema that fits every chunk. A column of mixed types becomes JSON, or plain text for Parquet."""
    column_types = defaultdict[str, set[Any]](set)
    is_sparse = False
    for chunk in chunks:
        is_sparse |= output_format in ("json", "jsonl") and isinstance(chunk.cells, ObjectColumns)
        for name in chunk.cells:
            column_types[name] |= set() if is_sparse else _infer_types(chunk.cells[name])
    if is_sparse:  # input and output are both JSON objects, so no value needs conversion
        return pa.schema(
            [pa.field(sanitize_text(name), pa.string(), metadata=JSON_MARKER | SPARSE_MARKER) for name in column_types]
        )
    mixed_marker = None if output_format == "parquet" else JSON_MARKER
    return pa.schema([_build_field(name, types, mixed_marker) for name, types in column_types.items()])


def to_record_batch(chunk: RowChunk, schema: pa.Schema) -> pa.RecordBatch:
    """Convert `chunk` to `schema`. A column that the chunk lacks is null."""
    input_names = {sanitize_text(name): name for name in chunk.cells}
    columns = [
        _convert_column(chunk, input_names[field.name], field)
        if field.name in input_names
        else pa.nulls(chunk.row_count, field.type)
        for field in schema
    ]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def has_marker(field: pa.Field, marker: dict[bytes, bytes]) -> bool:
    return bool(marker.items() <= (field.metadata or {}).items())


def build_string_array(texts: Sequence[str | None]) -> pa.Array:
    """Equivalent to `pa.array`, which imports pandas if it is installed, at a cost of 0.3 s and 50 MB."""
    is_valid = np.fromiter(map(operator.is_not, texts, repeat(None)), bool, len(texts))
    valid_texts = cast("Sequence[str]", texts if is_valid.all() else list(compress(texts, is_valid.tolist())))
    lengths, encoded = np.zeros(len(texts), np.int64), _encode_texts(valid_texts)
    lengths[is_valid] = encoded.lengths
    strings, validity_bitmap = StringArray.from_lengths(encoded.data, lengths), np.packbits(is_valid, bitorder="little")
    buffers = [pa.py_buffer(array) for array in (validity_bitmap, strings.offsets.astype(np.int32), strings.data)]
    return pa.Array.from_buffers(pa.string(), len(texts), buffers)


def _encode_texts(texts: Sequence[str]) -> StringArray:
    try:
        return StringArray.from_texts(texts)
    except UnicodeEncodeError:
        return StringArray.from_texts(list(map(replace_surrogates, texts)))


def _infer_types(values: ColumnValues) -> set[Any]:
    """Return the Arrow types of the non-null values."""
    if not isinstance(values, list):
        return {values.type} - {pa.null()}
    python_types = set(map(type, values)) - {type(None)}
    integer_limit = 2 ** (53 if float in python_types else 63)  # exact in float64, or else in int64
    if int in python_types and any(type(value) is int and abs(value) >= integer_limit for value in values):
        return {_UNSUPPORTED_TYPE}
    return {_ARROW_TYPES.get(python_type, _UNSUPPORTED_TYPE) for python_type in python_types}


def _build_field(name: str, types: set[Any], mixed_marker: dict[bytes, bytes] | None) -> pa.Field:
    for narrow_type, wide_type in (int, float), (date, datetime):
        if _ARROW_TYPES[wide_type] in types:
            types = types - {_ARROW_TYPES[narrow_type]}
    if len(types) > 1 or _UNSUPPORTED_TYPE in types:
        return pa.field(sanitize_text(name), pa.string(), metadata=mixed_marker)
    return pa.field(sanitize_text(name), next(iter(types), pa.string()))


def _convert_column(chunk: RowChunk, name: str, field: pa.Field) -> pa.Array:
    if has_marker(field, SPARSE_MARKER) and isinstance(chunk.cells, ObjectColumns):
        return build_string_array(
            [_encode_json(record[name]) if name in record else None for record in chunk.cells.objects]
        )
    values = chunk.cells[name]
    if has_marker(field, JSON_MARKER):
        return build_string_array([None if value is None else _encode_json(value) for value in to_list(values)])
    if isinstance(values, list) or (values.type != field.type and field.type == pa.string()):
        values = build_string_array(
            [value if value is None or type(value) is str else _format_value(value) for value in to_list(values)]
        )
    return values if values.type == field.type else values.cast(field.type, safe=False)


def _format_value(value: object) -> str:
    return _encode_json(value) if isinstance(value, dict | list | bool) else str(value)


def _encode_json(value: object) -> str:
    # UTF-8 cannot encode a lone surrogate. `backslashreplace` writes it as \uXXXX, which is also valid JSON.
    return json.dumps(value, ensure_ascii=False, default=str).encode(errors="backslashreplace").decode()
