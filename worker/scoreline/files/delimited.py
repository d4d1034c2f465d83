"""Read CSV and TSV.

Python's `csv` module is the reference parser. A well-formed block is parsed by Arrow instead, which is several times
faster and allocates no Python objects, but does not report malformed quoting.
"""

import codecs
import csv
from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO, StringIO
from itertools import islice
from typing import NamedTuple

import numpy as np

from scoreline.files.columns import ColumnOptions, deduplicate_names
from scoreline.files.header import (
    EMPTY_ROWS_NOTE,
    HEADER_SEARCH_ROWS,
    TITLE_LINES_NOTE,
    Header,
    find_header,
    find_single_column_header,
)
from scoreline.files.input_stream import MAX_ROW_BYTES, BlockReader
from scoreline.files.rows import RowChunk
from scoreline_schema.review import Reason, Rejection

_DELIMITERS = ",\t;|"
# The delimiter for a single-column file, whose commas are part of the text.
_NO_DELIMITER = "\x1f"
# `csv` parses a smaller block in less time than importing pyarrow takes.
_MIN_ARROW_BLOCK_BYTES = 100_000
_MERGED_LINES_NOTE = "Lines that resemble rows but are inside a quoted cell: {}. Check for an unescaped quote."
_QUOTE, _LF, _CR = b'"\n\r'


class _Dialect(NamedTuple):
    column_names: list[str]
    delimiter: str
    skip_initial_space: bool  # a space follows each delimiter


def read_delimited(reader: BlockReader, options: ColumnOptions) -> Iterator[RowChunk]:
    """Yield a chunk for each block. A file with only a header yields one chunk with no rows."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_BYTES))
    block = reader.read_block()
    if not block.strip():
        return
    dialect, block = _read_header(block, reader, options)
    note_counts = reader.source.note_counts
    while True:
        try_arrow = len(block) >= _MIN_ARROW_BLOCK_BYTES and not dialect.skip_initial_space
        start_line_number, previous_empty_count = reader.line_number, note_counts[EMPTY_ROWS_NOTE]
        chunk = (try_arrow and _parse_with_arrow(block, dialect, reader)) or _parse_with_csv(block, dialect, reader)
        empty_row_count = note_counts[EMPTY_ROWS_NOTE] - previous_empty_count
        merged_line_count = reader.line_number - start_line_number - chunk.row_count - empty_row_count
        if merged_line_count > 0 and _is_every_line_a_row(block, dialect):
            note_counts[_MERGED_LINES_NOTE] += merged_line_count
        block = reader.read_block()
        if chunk.row_count or not block:
            yield chunk
        if not block:
            return


def _read_header(block: bytes, reader: BlockReader, options: ColumnOptions) -> tuple[_Dialect, bytes]:
    """Detect the delimiter and the column names. Return them with the part of `block` after the header."""
    lines = block.splitlines(keepends=True)
    # Leading empty lines do not count toward HEADER_SEARCH_ROWS.
    blank_bytes = f" \r\n{_DELIMITERS}".encode()
    start = next((index for index, line in enumerate(lines) if line.strip(blank_bytes)), len(lines) - 1)
    decoded = reader.decode_block(b"".join(lines[: start + 20 * HEADER_SEARCH_ROWS]))
    sample_lines = StringIO(decoded, newline="").readlines()[start:]
    samples = {candidate: _parse_sample(sample_lines, candidate) for candidate in _DELIMITERS}
    headers = {candidate: header for candidate, (rows, _) in samples.items() if (header := find_header(rows, options))}
    delimiter = max(headers, key=lambda candidate: headers[candidate].rank, default=None)
    single_column_sample = _parse_sample(sample_lines, _NO_DELIMITER)
    single_column_index = find_single_column_header(single_column_sample[0], options)
    skip_initial_space = False
    if delimiter:
        header_index, (rows, end_line_numbers) = headers[delimiter].row_index, samples[delimiter]
        header_line = sample_lines[end_line_numbers[header_index] - 1]
        skip_initial_space = header_line.count(f"{delimiter} ") >= len(rows[header_index]) - 1
    if not delimiter or (
        single_column_index is not None and not _is_multi_column(headers[delimiter], skip_initial_space, options)
    ):
        delimiter, skip_initial_space = _NO_DELIMITER, False
        header_index, (rows, end_line_numbers) = single_column_index or 0, single_column_sample
    reader.source.note_counts[TITLE_LINES_NOTE] += sum(any(map(str.strip, row)) for row in rows[:header_index])
    consumed_line_count = start + end_line_numbers[header_index]
    reader.line_number += consumed_line_count
    dialect = _Dialect(deduplicate_names(name.strip() for name in rows[header_index]), delimiter, skip_initial_space)
    return dialect, block[sum(map(len, lines[:consumed_line_count])) :]


def _parse_sample(lines: list[str], delimiter: str) -> tuple[list[list[str]], list[int]]:
    """Parse the first rows in non-strict mode. Return them, and the number of the line on which each ends."""
    csv_reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    numbered_rows = [(row, csv_reader.line_num) for row in islice(csv_reader, HEADER_SEARCH_ROWS)]
    return [row for row, _ in numbered_rows], [line_number for _, line_number in numbered_rows]


def _is_multi_column(header: Header, skip_initial_space: bool, options: ColumnOptions) -> bool:
    """Distinguish a table below a title such as "Reviews" from a single column of text that contains commas."""
    if header.has_text_column:
        return header.width_match_ratio >= 0.5
    return header.width_match_ratio == 1 and not skip_initial_space and not options.text


def _is_every_line_a_row(block: bytes, dialect: _Dialect) -> bool:
    """Return whether each line is a complete row when quoting is ignored. If so, unescaped quotes may merge rows."""
    column_count, delimiter = len(dialect.column_names), dialect.delimiter.encode()
    return column_count > 1 and all(
        line.count(delimiter) == column_count - 1 for line in BytesIO(block) if not line.isspace()
    )


def _parse_with_arrow(block: bytes, dialect: _Dialect, reader: BlockReader) -> RowChunk | None:
    """Parse `block`, or return None if it has an unescaped quote, a ragged or empty row, or invalid UTF-8."""
    import pyarrow as pa
    from pyarrow import csv as arrow_csv

    column_names, delimiter, _ = dialect
    # Arrow drops a leading byte-order mark, and its vectorized scan stops at a NUL.
    if block.startswith(codecs.BOM_UTF8) or b"\0" in block:
        return None
    data = np.frombuffer(block, np.uint8)
    quote_offsets = np.flatnonzero(data == _QUOTE)
    # Opening and closing quotes alternate. An escaped quote ("") counts as a closing and an opening one.
    opening, closing = quote_offsets[::2], quote_offsets[1::2]
    adjacent_offsets = np.concatenate([opening[opening > 0] - 1, closing[closing < len(data) - 1] + 1])
    if data[adjacent_offsets].tobytes().translate(None, f'"\n\r{delimiter}'.encode()):
        return None
    is_newline = data == (_LF if b"\n" in block else _CR)
    end_offset = len(data)
    if len(quote_offsets) % 2:  # the last row continues in the next block
        newline_offsets = np.flatnonzero(is_newline)
        row_end_offsets = newline_offsets[np.searchsorted(quote_offsets, newline_offsets) % 2 == 0]
        if not len(row_end_offsets):
            return None
        end_offset = int(row_end_offsets[-1]) + 1
    try:
        table = arrow_csv.read_csv(
            pa.py_buffer(block).slice(0, end_offset),
            arrow_csv.ReadOptions(column_names=column_names, use_threads=False, block_size=end_offset + 1),
            arrow_csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(column_names, pa.string())),
            memory_pool=pa.system_memory_pool(),
        )
    except pa.ArrowInvalid:
        return None
    batch = table.combine_chunks().to_batches()[0]
    summed_offsets = sum(np.frombuffer(column.buffers()[1], np.int32, len(batch) + 1) for column in batch.columns)
    if not np.diff(summed_offsets).all():  # some row has only empty cells
        return None
    reader.line_number += int(np.count_nonzero(is_newline[:end_offset]))
    reader.unread_bytes(block[end_offset:])
    return RowChunk(dict(zip(column_names, batch.columns, strict=True)), len(batch), is_untyped=True)


def _parse_with_csv(block: bytes, dialect: _Dialect, reader: BlockReader) -> RowChunk:
    """Parse `block`, skipping empty rows and rejecting ragged ones."""
    column_names, delimiter, _ = dialect
    rows: list[list[str]] = []
    rejections = {}
    column_count = len(column_names)
    # Spreadsheets pad the header with unnamed columns, which rows may omit.
    min_cell_count = max(
        (index + 1 for index, name in enumerate(column_names) if name and not name.startswith(" (")), default=1
    )
    for line_number, cells in _iterate_records(block, dialect, reader):
        is_ragged = len(cells) != column_count
        # In a single-column file, `""` is an empty review, and only a blank line is an empty row.
        if (column_count > 1 and not any(cells)) or (is_ragged and not "".join(cells).strip()):
            reader.source.note_counts[EMPTY_ROWS_NOTE] += 1
            continue
        if is_ragged:
            if len(cells) < min_cell_count or "".join(cells[column_count:]).strip():
                detail = f"line {line_number:,} has {len(cells):,} cells, and the header has {column_count:,}"
                rejections[len(rows)] = Rejection(Reason.INVALID, detail)
                cells[column_count - 1 :] = [delimiter.join(cells[column_count - 1 :])]
            cells = (cells + [""] * column_count)[:column_count]
        rows.append(cells)
    return RowChunk(RowChunk.from_values(column_names, rows).cells, len(rows), rejections, is_untyped=True)


def _iterate_records(block: bytes, dialect: _Dialect, reader: BlockReader) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line number and the cells of each complete row. Push an incomplete last row back to `reader`."""
    lines = StringIO(reader.decode_block(block), newline="").readlines()
    csv_reader = csv.reader(
        lines, delimiter=dialect.delimiter, skipinitialspace=dialect.skip_initial_space, strict=True
    )
    line_index = 0
    while line_index < len(lines):
        try:
            cells = next(csv_reader)
        except csv.Error as error:
            is_quote_open = "end of data" in str(error)
            if is_quote_open and not reader.at_eof:
                reader.unread_bytes("".join(lines[line_index:]).encode())
                break
            if is_quote_open or csv_reader.line_num > line_index + 1:
                raise reader.build_line_error(
                    "opens a quote that is not closed at the end of its cell, so later rows cannot be parsed.\n"
                    'Close the quote, and escape each quote inside the cell by doubling it ("").',
                    line_offset=line_index,
                ) from None
            # If the error is confined to one line, as in `"Great" is too kind`, the quotes are literal text.
            cells = [_unquote_cell(cell) for cell in lines[line_index].rstrip("\r\n").split(dialect.delimiter)]
        yield reader.line_number + line_index, cells
        line_index = csv_reader.line_num
    reader.line_number += line_index


def _unquote_cell(cell: str) -> str:
    """Remove the CSV quoting of `cell` if it is valid. Otherwise return `cell` unchanged."""
    with suppress(csv.Error, ValueError):
        [[cell]] = csv.reader([cell], delimiter=_NO_DELIMITER, strict=True)
    return cell
