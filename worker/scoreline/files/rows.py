"""The columnar chunk of rows that every reader yields, and its conversion to reviews."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC
from itertools import repeat
from typing import Any, Self

import numpy as np

from scoreline.files.columns import ColumnOptions, Columns, deduplicate_names, resolve_columns
from scoreline.validation import InputColumn, validate_columns
from scoreline_schema.review import Rejection, Reviews
from scoreline_schema.string_array import StringArray

# A list or an Arrow array. Arrays are duck-typed, so that formats that produce lists do not import pyarrow.
type ColumnValues = Any

# Large enough to amortize the per-chunk overhead, and small enough to fit in the CPU cache.
CHUNK_BYTES = 1 << 20
# The chunk size for readers that do not know the row size in advance.
CHUNK_ROWS = 2_000
_SAMPLE_ROW_COUNT = 200
_NUMBER_PATTERN = re.compile(r"\s*-?[0-9]{1,15}(\.[0-9]+)?\s*")  # up to 15 digits are exact in every JSON parser


@dataclass(slots=True)
class RowChunk:
    """Consecutive rows of an input, stored by column."""

    cells: Mapping[str, ColumnValues]  # by column name
    row_count: int
    rejections: Mapping[int, Rejection] = field(default_factory=dict)  # for the malformed rows, by row index
    is_untyped: bool = False  # a string may represent a number, as in CSV

    @classmethod
    def from_values(cls, names: Sequence[str], rows: Sequence[Sequence[object]]) -> Self:
        """Transpose `rows`, each of which has one Python value per entry of `names`."""
        return cls(
            {name: [row[index] for row in rows] for index, name in enumerate(deduplicate_names(names))}, len(rows)
        )

    @classmethod
    def from_arrow(cls, batch: Any) -> Self:
        return cls(dict(zip(deduplicate_names(batch.schema.names), batch.columns, strict=True)), batch.num_rows)

    def choose_columns(self, options: ColumnOptions, input_name: str) -> Columns:
        """Resolve the columns of the input that starts with this chunk. `input_name` appears in error messages."""
        return resolve_columns(
            list(self.cells), options, lambda name: to_list(self.cells[name][:_SAMPLE_ROW_COUNT]), input_name
        )

    def to_reviews(self, columns: Columns) -> Reviews:
        """Validate each row as a review. A malformed or invalid row becomes a rejected review."""
        texts = _convert_text_column(self.cells[columns.text])
        if self.rejections:
            texts = [self.rejections.get(index, text) for index, text in enumerate(to_list(self.cells[columns.text]))]
        return validate_columns(
            texts=texts,
            titles=None if columns.title is None else _convert_text_column(self.cells[columns.title]),
            ids=None if columns.id is None else _convert_id_column(self.cells[columns.id]),
            versions=None if columns.version is None else self._parse_column(columns.version),
            metadata=self._build_metadata(columns),
        )

    def _parse_column(self, name: str) -> list[object]:
        """Return the column's values. If `is_untyped`, convert numeric strings to numbers and "" to None."""
        values = to_list(self.cells[name])
        if not self.is_untyped:
            return values
        numeric_cells = filter(_NUMBER_PATTERN.fullmatch, [cell for cell in set(values) if isinstance(cell, str)])
        parsed_values = {cell: _parse_number(cell) for cell in numeric_cells} | {"": None}
        return list(map(parsed_values.get, values, values, strict=False))

    def _build_metadata(self, columns: Columns) -> Sequence[object] | None:
        metadata = None if columns.metadata is None else to_list(self.cells[columns.metadata])
        if not columns.keep:
            return metadata
        kept_rows = zip(*map(self._parse_column, columns.keep), strict=True)
        kept_fields: list[dict[str, object]] = list(map(dict, map(zip, repeat(columns.keep), kept_rows)))
        return kept_fields if metadata is None else list(map(_merge_metadata, metadata, kept_fields, strict=False))


def to_list(values: ColumnValues) -> list[Any]:
    """Convert a column to Python values. A string that is not valid UTF-8 is returned as bytes."""
    if isinstance(values, list):
        return values
    type_name = str(values.type)
    try:
        if type_name.startswith("timestamp"):  # pyarrow would import pandas for nanoseconds or a time zone
            timestamps = values.cast("timestamp[us]", safe=False).to_pylist()
            return [value and value.replace(tzinfo=UTC) for value in timestamps] if values.type.tz else list(timestamps)
        return list(values.to_pylist(maps_as_pydicts="lossy" if "map<" in type_name else None))
    except UnicodeDecodeError:
        return _decode_values(values)
    except OverflowError:  # a date after the year 9999, which `datetime` cannot represent
        if len(values) == 1:
            return [None]
        return [to_list(values[index : index + 1])[0] for index in range(len(values))]


def _decode_values(array: Any) -> list[object]:
    """Decode each value as UTF-8, leaving an invalid one as bytes."""
    texts: list[object] = []
    for data in array.cast("large_binary").to_pylist():
        try:
            texts.append(data if data is None else data.decode())
        except UnicodeDecodeError:
            texts.append(data)
    return texts


def _convert_text_column(values: ColumnValues) -> InputColumn:
    """Return a zero-copy view of an Arrow array of valid, non-null strings, and Python values for any other column."""
    if isinstance(values, list):
        return values
    if str(values.type).startswith(("string_view", "dictionary<values=string", "dictionary<values=large_string")):
        values = values.cast("large_string")
    type_name = str(values.type)
    if type_name in ("binary", "large_binary"):  # some Parquet writers omit the string annotation
        return _decode_values(values)
    if type_name not in ("string", "large_string") or values.null_count or not len(values):
        return to_list(values)
    try:
        values.validate(full=True)
    except ValueError:
        return _decode_values(values)
    _, offset_buffer, data_buffer = values.buffers()
    offset_type = np.int32 if type_name == "string" else np.int64
    offsets = np.frombuffer(offset_buffer, offset_type, values.offset + len(values) + 1)
    strings = StringArray(np.frombuffer(data_buffer or b"", np.uint8), offsets[values.offset :].astype(np.int64))
    return strings.slice(0, len(values))


def _convert_id_column(values: ColumnValues) -> InputColumn:
    is_integer_array = not isinstance(values, list) and str(values.type).startswith(("int", "uint"))
    return _convert_text_column(values.cast("string") if is_integer_array else values)


def _parse_number(cell: str) -> object:
    """Return `cell` as a number if the conversion round-trips. "007" and "1.10" remain strings."""
    stripped = cell.strip()
    number = float(stripped) if "." in stripped else int(stripped)
    return number if str(number) == stripped else cell


def _merge_metadata(metadata: object, kept_fields: dict[str, object]) -> object:
    if isinstance(metadata, Mapping):
        return {**metadata, **kept_fields}
    return kept_fields if metadata is None else metadata  # validation rejects metadata that is not an object
