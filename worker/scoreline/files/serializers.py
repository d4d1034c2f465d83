"""Serialize Arrow record batches as CSV, TSV, JSON and Parquet."""

import json
from collections.abc import Iterable
from itertools import repeat
from typing import IO

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from scoreline.files.arrow_conversion import JSON_MARKER, SPARSE_MARKER, build_string_array, has_marker
from scoreline.files.rows import to_list
from scoreline.validation import sanitize_text

# Cells that a spreadsheet would evaluate as formulas. Signed numbers match too, but need no escaping.
_FORMULA_PATTERN = r"^(\s*[=+\-@]|[\t\r])"
_SIGNED_NUMBER_PATTERN = r"^ *[+-]([0-9]+[.,]?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"
# Includes the semicolon and the tab, which spreadsheets treat as delimiters in some locales.
_CHARACTERS_TO_QUOTE = '",;\t\r\n'
_ROW_GROUP_BYTES = 8 << 20

_json_encoder = msgspec.json.Encoder(enc_hook=str, decimal_format="number")


def write_delimited(
    stream: IO[bytes], batches: Iterable[pa.RecordBatch], schema: pa.Schema, delimiter: str, raw: bool
) -> None:
    """Write a header and the rows. Unless `raw` is set, prefix each formula with an apostrophe."""
    empty, quote, apostrophe, delimiter_scalar, newline = build_string_array(["", '"', "'", delimiter, "\n"])
    # In a single-column file, an unquoted empty cell would be a blank line.
    quote_pattern = f"[{_CHARACTERS_TO_QUOTE}]{'' if len(schema) > 1 else '|^$'}"

    def escape_cells(texts: pa.Array) -> pa.Array:
        texts = pc.coalesce(texts, empty)
        # Searching the data buffer is much faster than matching a regex per cell, and rules out most columns.
        data = bytes(texts.buffers()[2] or b"")
        if not raw and _contains_any_character(data, "=+-@\t\r"):
            has_formula_prefix = pc.match_substring_regex(texts, _FORMULA_PATTERN)
            if has_formula_prefix.true_count:
                is_formula = pc.and_not(has_formula_prefix, pc.match_substring_regex(texts, _SIGNED_NUMBER_PATTERN))
                texts = pc.if_else(is_formula, pc.binary_join_element_wise(apostrophe, texts, empty), texts)
        if len(schema) > 1 and not _contains_any_character(data, _CHARACTERS_TO_QUOTE):
            return texts
        needs_quotes = pc.match_substring_regex(texts, quote_pattern)
        if not needs_quotes.true_count:
            return texts
        quoted = pc.binary_join_element_wise(quote, pc.replace_substring(texts, '"', '""'), quote, empty)
        return pc.if_else(needs_quotes, quoted, texts)

    def write_rows(columns: list[pa.Array]) -> None:
        rows = pc.binary_join_element_wise(*map(escape_cells, columns), delimiter_scalar)
        write_strings(stream, pc.binary_join_element_wise(rows, newline, empty))

    write_rows([build_string_array([name]) for name in schema.names])
    for batch in filter(len, batches):
        write_rows([_cast_to_strings(column, field) for column, field in zip(batch.columns, schema, strict=True)])


def write_json(stream: IO[bytes], batches: Iterable[pa.RecordBatch], schema: pa.Schema, as_array: bool) -> None:
    """Write one object per line: as a JSON array if `as_array` is set, and otherwise as JSON Lines."""
    names = schema.names
    null_values = [msgspec.UNSET if has_marker(field, SPARSE_MARKER) else None for field in schema]
    prefix = b"[\n"
    for batch in filter(len, batches):
        columns = [
            # In valid JSON, a literal line break is always insignificant whitespace.
            [
                null_value if text is None else msgspec.Raw(text.replace("\n", " ").replace("\r", " "))
                for text in to_list(column)
            ]
            if has_marker(field, JSON_MARKER)
            else to_list(column)
            for column, field, null_value in zip(batch.columns, schema, null_values, strict=True)
        ]
        records: Iterable[dict[str, object]] = map(dict, map(zip, repeat(names), zip(*columns, strict=True)))
        if msgspec.UNSET in null_values:
            records = (
                {name: value for name, value in record.items() if value is not msgspec.UNSET} for record in records
            )
        lines = _json_encoder.encode_lines(records)
        stream.write(prefix + lines[:-1].replace(b"\n", b",\n") if as_array else lines)
        prefix = b",\n"
    if as_array:
        stream.write(b"\n]\n" if prefix == b",\n" else b"[]\n")


def write_parquet(stream: IO[bytes], batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> None:
    from pyarrow.parquet import ParquetWriter

    row_group, row_group_bytes = [], 0
    with ParquetWriter(stream, schema) as writer:
        for batch in batches:
            row_group.append(batch)
            row_group_bytes += batch.nbytes
            if row_group_bytes >= _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(row_group, schema))
                row_group, row_group_bytes = [], 0
        writer.write_table(pa.Table.from_batches(row_group, schema))


def write_strings(stream: IO[bytes], strings: pa.Array) -> None:
    """Write the concatenation of `strings`, which must not be a slice of another array."""
    stream.write(strings.buffers()[2].slice(0, pc.sum(pc.binary_length(strings)).as_py()))


def to_cell_values(column: pa.Array, field: pa.Field) -> list[object]:
    """Convert `column` to Python scalars. Lists and objects become JSON text."""
    values = to_list(column)
    if has_marker(field, JSON_MARKER):
        return [text if text is None or text.startswith(("{", "[")) else _decode_json_scalar(text) for text in values]
    if pa.types.is_nested(field.type):
        return [None if value is None else _json_encoder.encode(value).decode() for value in values]
    return values


def _contains_any_character(data: bytes, ascii_characters: str) -> bool:
    return any(byte in data for byte in ascii_characters.encode())


def _decode_json_scalar(text: str) -> object:
    value = json.loads(text)
    return sanitize_text(value) if isinstance(value, str) else value


def _cast_to_strings(column: pa.Array, field: pa.Field) -> pa.Array:
    if has_marker(field, JSON_MARKER):
        can_cast = not pc.starts_with(column, '"').true_count  # a JSON string must be unquoted first
    else:
        can_cast = not isinstance(field.type, pa.BaseExtensionType)
    if can_cast:
        try:
            return column.cast(pa.string())
        except pa.ArrowNotImplementedError, pa.ArrowInvalid:  # lists, structs, and bytes that are not UTF-8
            pass
    return build_string_array([None if value is None else str(value) for value in to_cell_values(column, field)])
