"""Write a single-sheet xlsx workbook, building its XML column by column with Arrow's string kernels.

Neither of these libraries can replace this module:

- XlsxWriter 3.3 makes `scoreline export` take 2 to 4 times the CPU time.
- rustpy-xlsxwriter 0.8 is fast enough (1.0 to 1.3 times), but it silently alters values. It does not escape "_xHHHH"
  before a control character, so "_x0041\\r" reads back as "Ax000D_", and it drops the fractional seconds of timestamps.
"""

import math
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import count, product
from pathlib import Path
from string import ascii_uppercase
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scoreline.errors import InputError
from scoreline.files.arrow_conversion import JSON_MARKER, build_string_array, has_marker
from scoreline.files.rows import to_list
from scoreline.files.serializers import to_cell_values, write_strings

_MAX_ROWS = 1_048_576
_MAX_COLUMNS = 16_384
_MAX_CELL_CHARACTERS = 32_767  # in UTF-16 code units
_MAX_EXACT_DIGITS = 15
# Characters that XML cannot represent or, in the case of CR, normalizes. xlsx escapes them as _xHHHH_.
_CONTROL_PATTERN = "[\0-\x08\x0b-\x1f\ufffe\uffff]"
# Also matches an underscore that a reader would otherwise parse as the start of such an escape.
_ESCAPE_PATTERN = re.compile(f"{_CONTROL_PATTERN}|_(?=x[0-9A-Fa-f]{{4}}(?:_|{_CONTROL_PATTERN}))")
_SERIAL_DATE_EPOCH = datetime(1899, 12, 30)
# Spreadsheet applications disagree on the serial numbers of earlier dates.
_MIN_DATE = datetime(1900, 3, 1)
# For each cell type, the XML between the cell reference and the value, and the XML after the value.
_NUMBER_TAGS = '"><v>', "</v></c>"
_BOOLEAN_TAGS = '" t="b"><v>', "</v></c>"
_DATE_TAGS = '" s="1"><v>', "</v></c>"  # `s` is an index into `cellXfs` in styles.xml
_DATETIME_TAGS = '" s="2"><v>', "</v></c>"
_TEXT_TAGS = '" t="inlineStr"><is><t xml:space="preserve">', "</t></is></c>"

_XML_DECLARATION = '<?xml version="1.0" encoding="UTF-8" standalone="yes"?>\n'
_SCHEMA_URL = "http://schemas.openxmlformats.org"
_MAIN_XMLNS = f'xmlns="{_SCHEMA_URL}/spreadsheetml/2006/main"'
_RELATIONSHIP_URL = f"{_SCHEMA_URL}/officeDocument/2006/relationships"
_RELATIONSHIPS_TAG = f'<Relationships xmlns="{_SCHEMA_URL}/package/2006/relationships">'
_CONTENT_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml"
_SHEET_PATH = "xl/worksheets/sheet1.xml"
_STATIC_PARTS = {
    "[Content_Types].xml": f"""<Types xmlns="{_SCHEMA_URL}/package/2006/content-types">
        <Default Extension="rels" ContentType="application/vnd.openxmlformats-package.relationships+xml"/>
        <Default Extension="xml" ContentType="application/xml"/>
        <Override PartName="/xl/workbook.xml" ContentType="{_CONTENT_TYPE}.sheet.main+xml"/>
        <Override PartName="/{_SHEET_PATH}" ContentType="{_CONTENT_TYPE}.worksheet+xml"/>
        <Override PartName="/xl/styles.xml" ContentType="{_CONTENT_TYPE}.styles+xml"/></Types>""",
    "_rels/.rels": f"""{_RELATIONSHIPS_TAG}
        <Relationship Id="rId1" Type="{_RELATIONSHIP_URL}/officeDocument" Target="xl/workbook.xml"/>
        </Relationships>""",
    "xl/_rels/workbook.xml.rels": f"""{_RELATIONSHIPS_TAG}
        <Relationship Id="rId1" Type="{_RELATIONSHIP_URL}/worksheet" Target="worksheets/sheet1.xml"/>
        <Relationship Id="rId2" Type="{_RELATIONSHIP_URL}/styles" Target="styles.xml"/></Relationships>""",
    "xl/workbook.xml": f"""<workbook {_MAIN_XMLNS} xmlns:r="{_RELATIONSHIP_URL}">
        <bookViews><workbookView/></bookViews>
        <sheets><sheet name="reviews" sheetId="1" r:id="rId1"/></sheets></workbook>""",
    "xl/styles.xml": f"""<styleSheet {_MAIN_XMLNS}>
        <numFmts count="2"><numFmt numFmtId="164" formatCode="yyyy-mm-dd"/>
        <numFmt numFmtId="165" formatCode="yyyy-mm-dd hh:mm:ss"/></numFmts>
        <fonts count="1"><font><sz val="11"/><name val="Calibri"/></font></fonts>
        <fills count="2"><fill><patternFill patternType="none"/></fill>
        <fill><patternFill patternType="gray125"/></fill></fills>
        <borders count="1"><border><left/><right/><top/><bottom/><diagonal/></border></borders>
        <cellStyleXfs count="1"><xf numFmtId="0" fontId="0" fillId="0" borderId="0"/></cellStyleXfs>
        <cellXfs count="3"><xf numFmtId="0" fontId="0" fillId="0" borderId="0" xfId="0"/>
        <xf numFmtId="164" fontId="0" fillId="0" borderId="0" xfId="0" applyNumberFormat="1"/>
        <xf numFmtId="165" fontId="0" fillId="0" borderId="0" xfId="0" applyNumberFormat="1"/></cellXfs>
        <cellStyles count="1"><cellStyle name="Normal" xfId="0" builtinId="0"/></cellStyles></styleSheet>""",
}
_SHEET_PROLOGUE = f"""{_XML_DECLARATION}<worksheet {_MAIN_XMLNS}>
    <sheetViews><sheetView tabSelected="1" workbookViewId="0">
    <pane ySplit="1" topLeftCell="A2" activePane="bottomLeft" state="frozen"/></sheetView></sheetViews><sheetData>"""


def write_xlsx(stream: IO[bytes], batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> None:
    """Write a workbook. If the data exceeds an xlsx limit, raise `InputError` before writing anything to `stream`."""
    if len(schema) > _MAX_COLUMNS:
        raise _build_limit_error(f"{_MAX_COLUMNS:,} columns")
    with tempfile.TemporaryDirectory(prefix="scoreline-") as temporary_directory:
        # The sheet goes to a file first, because its size determines whether ZIP64 is required. So does the archive,
        # because a `ZipFile` on a broken pipe would raise again in its finalizer.
        sheet_path, workbook_path = Path(temporary_directory, "sheet.xml"), Path(temporary_directory, "workbook.xlsx")
        with sheet_path.open("wb") as file:
            _write_sheet(file, batches, schema)
        with zipfile.ZipFile(workbook_path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name, content in _STATIC_PARTS.items():
                archive.writestr(name, _XML_DECLARATION + content)
            archive.write(sheet_path, _SHEET_PATH)
        with workbook_path.open("rb") as file:
            shutil.copyfileobj(file, stream)


def _write_sheet(file: IO[bytes], batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> None:
    file.write(_SHEET_PROLOGUE.encode())
    if len(schema):
        _write_rows(file, [_encode_text_cells(build_string_array([name]), 0) for name in schema.names], 0)
    row_offset = 1
    for batch in filter(len, batches):
        if row_offset + len(batch) > _MAX_ROWS:
            raise _build_limit_error(f"{_MAX_ROWS - 1:,} rows below its header")
        columns = [
            _encode_cells(column, field, row_offset) for column, field in zip(batch.columns, schema, strict=True)
        ]
        _write_rows(file, columns, row_offset)
        row_offset += len(batch)
    file.write(b"</sheetData></worksheet>")


def _write_rows(file: IO[bytes], columns: Sequence[pa.Array], row_offset: int) -> None:
    """Write `<row>` elements. Each value in `columns` is the XML after the cell reference, or null to omit the cell."""
    numbers = np.arange(row_offset + 1, row_offset + 1 + len(columns[0]), dtype=np.int64)
    row_labels = pa.Array.from_buffers(pa.int64(), len(numbers), [None, pa.py_buffer(numbers)]).cast(pa.string())
    column_labels = ("".join(letters) for width in count(1) for letters in product(ascii_uppercase, repeat=width))
    cells = [
        pc.coalesce(_concatenate_strings(f'<c r="{column_label}', row_labels, column), build_string_array([""])[0])
        for column, column_label in zip(columns, column_labels, strict=False)
        if column.null_count < len(column)
    ]
    write_strings(file, _concatenate_strings('<row r="', row_labels, '">', *cells, "</row>"))


def _encode_cells(column: pa.Array, field: pa.Field, row_offset: int) -> pa.Array:
    """Encode `column` with Arrow kernels if all values have the same cell type, and otherwise value by value."""
    if column.type == pa.string():
        if not has_marker(field, JSON_MARKER) or not pc.starts_with(column, "{").false_count:
            return _encode_text_cells(column, row_offset)
    elif pa.types.is_boolean(column.type):
        return _wrap_in_tags(_BOOLEAN_TAGS, column.cast(pa.int8()))
    elif pa.types.is_integer(column.type) or column.type == pa.float64():
        bounds = pc.min_max(column).as_py().values()
        if not pc.is_nan(column).true_count and all(bound is None or _is_exact_number(bound) for bound in bounds):
            return _wrap_in_tags(_NUMBER_TAGS, column)
    values = to_cell_values(column, field)
    typed_cells = list(map(_encode_typed_cell, values))
    texts = [None if cell or value is None else str(value) for value, cell in zip(values, typed_cells, strict=True)]
    return pc.coalesce(build_string_array(typed_cells), _encode_text_cells(build_string_array(texts), row_offset))


def _encode_text_cells(texts: pa.Array, row_offset: int) -> pa.Array:
    """Encode `texts` as inline strings, which spreadsheets never evaluate as formulas."""
    if (pc.max(pc.binary_length(texts)).as_py() or 0) > _MAX_CELL_CHARACTERS:
        for row_index, text in enumerate(to_list(texts), row_offset):
            if text and len(text.encode("utf-16-le")) // 2 > _MAX_CELL_CHARACTERS:
                raise _build_limit_error(
                    f"{_MAX_CELL_CHARACTERS:,} characters in a cell, and row {row_index:,} has more"
                )
    if pc.match_substring_regex(texts, f"{_CONTROL_PATTERN}|_x").true_count:
        texts = build_string_array(
            [text and _ESCAPE_PATTERN.sub(lambda match: f"_x{ord(match[0]):04X}_", text) for text in to_list(texts)]
        )
    if pc.match_substring_regex(texts, "[&<>]").true_count:
        for character, entity in ("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"):
            texts = pc.replace_substring(texts, character, entity)
    return _wrap_in_tags(_TEXT_TAGS, texts)


def _encode_typed_cell(value: object) -> str | None:
    """Encode a boolean, a number or a date. Return None for null, and for a value that must be written as text."""
    if isinstance(value, bool):
        return f"{value:d}".join(_BOOLEAN_TAGS)
    if isinstance(value, int | float | Decimal) and _is_exact_number(value):
        return str(value).join(_NUMBER_TAGS)
    if isinstance(value, date) and not getattr(value, "tzinfo", None):
        timestamp, tags = (
            (value, _DATETIME_TAGS) if isinstance(value, datetime) else (datetime.combine(value, time()), _DATE_TAGS)
        )
        if timestamp >= _MIN_DATE:
            return str((timestamp - _SERIAL_DATE_EPOCH) / timedelta(days=1)).join(tags)
    return None


def _is_exact_number(value: int | float | Decimal) -> bool:
    """Return whether a numeric cell represents `value` without rounding, which would corrupt a long id."""
    is_exact = isinstance(value, float) or len(Decimal(value).as_tuple().digits) <= _MAX_EXACT_DIGITS
    return is_exact and math.isfinite(value)


def _wrap_in_tags(tags: tuple[str, str], values: pa.Array) -> pa.Array:
    return _concatenate_strings(tags[0], values.cast(pa.string()), tags[1])


def _concatenate_strings(*operands: pa.Array | str) -> pa.Array:
    """Concatenate element-wise, broadcasting each `str`. The result is null where any operand is null."""
    return pc.binary_join_element_wise(
        *(build_string_array([operand])[0] if isinstance(operand, str) else operand for operand in (*operands, ""))
    )


def _build_limit_error(limit: str) -> InputError:
    return InputError(f"An xlsx sheet holds at most {limit}.\nWrite .csv, .jsonl or .parquet instead.")
