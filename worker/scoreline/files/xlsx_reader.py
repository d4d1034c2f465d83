"""Read an xlsx workbook with calamine."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook

from scoreline.errors import InputError
from scoreline.files.columns import ColumnOptions, format_names
from scoreline.files.header import (
    EMPTY_ROWS_NOTE,
    HEADER_SEARCH_ROWS,
    TITLE_LINES_NOTE,
    find_header,
    find_single_column_header,
)
from scoreline.files.input_stream import InputSource
from scoreline.files.rows import CHUNK_ROWS, RowChunk


def read_workbook(source: InputSource, options: ColumnOptions) -> Iterator[RowChunk]:
    """Read the first sheet that has a text column, or else the first non-empty sheet."""
    sheets = _load_non_empty_sheets(source)
    if not sheets:
        return
    headers = [_find_sheet_header(sheet, options) for sheet in sheets]
    sheet_index = next((index for index, (_, has_text_column) in enumerate(headers) if has_text_column), 0)
    sheet, (header_index, _) = sheets.pop(sheet_index), headers[sheet_index]
    if sheets:
        source.note_counts[
            f'Read the sheet "{sheet.name}" only, not {format_names([other.name for other in sheets])}.'
        ] = 1
    rows = ([_convert_cell(cell) for cell in row] for row in sheet.iter_rows())
    source.note_counts[TITLE_LINES_NOTE] += sum(map(_has_values, islice(rows, header_index)))
    names = ["" if cell is None else str(cell).strip() for cell in next(rows)]
    file_bytes, row_offset = source.size_bytes or 0, 0
    while (chunk_rows := list(islice(rows, CHUNK_ROWS))) or not row_offset:
        row_offset += CHUNK_ROWS
        source.bytes_read = min(file_bytes, file_bytes * row_offset // sheet.height)
        non_empty_rows = list(filter(_has_values, chunk_rows))
        source.note_counts[EMPTY_ROWS_NOTE] += len(chunk_rows) - len(non_empty_rows)
        cells = RowChunk.from_values(names, non_empty_rows).cells
        # A blank cell in a text column is an empty review, as in CSV.
        text_columns = {
            name: ["" if cell is None else cell for cell in cells[name]]
            for name in filter(options.matches_text_column, cells)
        }
        yield RowChunk({**cells, **text_columns}, len(non_empty_rows), is_untyped=True)


def _load_non_empty_sheets(source: InputSource) -> list[CalamineSheet]:
    with source.open_streams() as (stream, _):
        try:
            with CalamineWorkbook.from_filelike(stream) as workbook:
                sheets = [workbook.get_sheet_by_name(name, load_merged_cells=False) for name in workbook.sheet_names]
        except CalamineError as error:
            raise InputError(f"{source.name} is not a readable xlsx workbook: {error}.") from None
    return [sheet for sheet in sheets if sheet.end]


def _find_sheet_header(sheet: CalamineSheet, options: ColumnOptions) -> tuple[int, bool]:
    """Return the header's row index, and whether the header has a text column."""
    rows = [[str(cell) for cell in row] for row in islice(sheet.iter_rows(), HEADER_SEARCH_ROWS)]
    if header := find_header(rows, options):
        return header.row_index, header.has_text_column
    if (header_index := find_single_column_header(rows, options)) is not None:
        return header_index, True
    return next((index for index, row in enumerate(rows) if any(row)), 0), False


def _has_values(row: list[object]) -> bool:
    return any(cell is not None for cell in row)


def _convert_cell(cell: Any) -> object:
    """Restore integers and None: calamine returns every number as a float, and a blank cell as an empty string."""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53:
        return int(cell)
    return None if cell == "" else cell
