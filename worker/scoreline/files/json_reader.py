"""Read JSON Lines and JSON."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import msgspec

from scoreline.errors import InputError, Option
from scoreline.files.columns import ColumnOptions
from scoreline.files.header import EMPTY_ROWS_NOTE
from scoreline.files.input_stream import BlockReader
from scoreline.files.rows import CHUNK_BYTES, RowChunk
from scoreline_schema.review import Reason, Rejection

# The keys under which exports commonly nest their array of reviews.
_WRAPPER_KEYS = {"reviews", "data", "items", "results", "records", "rows"}
# The start of an array of objects, or of a pretty-printed object.
_DOCUMENT_START_PATTERN = re.compile(rb"\s*(\[\s*\{|\{\s*\n\s+\")")
_WHITESPACE_PATTERN = re.compile(r"\s*")
_decode_strict_json = msgspec.json.Decoder().decode
# Unlike msgspec, the standard library accepts lone surrogates, NaN, and unescaped control characters in strings.
_lenient_decoder = json.JSONDecoder(strict=False)


class ObjectColumns(Mapping[str, list[Any]]):
    """A columnar view of JSON objects. Any key is valid: the value is None for each object that lacks it."""

    def __init__(self, objects: list[dict[str, Any]]) -> None:
        self.objects = objects

    def __getitem__(self, key: str) -> list[Any]:
        return [record.get(key) for record in self.objects]

    def __contains__(self, key: object) -> bool:
        return any(key in record for record in self.objects)

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(chain.from_iterable(self.objects)))

    def __len__(self) -> int:
        return len(set().union(*self.objects))


@dataclass(frozen=True, slots=True)
class _InvalidRecord:
    content: object
    detail: str


def read_json_lines(reader: BlockReader, options: ColumnOptions) -> Iterator[RowChunk]:
    """Read one review per line, unless the content starts like a JSON document."""
    is_document = _DOCUMENT_START_PATTERN.match(reader.peek_bytes())
    return _read_document(reader, options) if is_document else _read_lines(reader, options)


def read_json(reader: BlockReader, options: ColumnOptions) -> Iterator[RowChunk]:
    """Read a JSON document, unless the first of several lines is a complete review object."""
    first_line, _, remainder = reader.peek_bytes().lstrip().partition(b"\n")
    is_json_lines = remainder.strip() and _is_review_object(first_line.strip())
    return _read_lines(reader, options) if is_json_lines else _read_document(reader, options)


def _read_lines(reader: BlockReader, options: ColumnOptions) -> Iterator[RowChunk]:
    while block := reader.read_block():
        lines = block.split(b"\n") if b"\n" in block else block.split(b"\r")
        if not lines[-1]:
            lines.pop()
        try:
            values = list(map(_decode_strict_json, lines))
        except ValueError, RecursionError:
            reader.decode_block(block)  # an encoding error fails the whole file instead of rejecting one line
            values = [
                _parse_line(line.decode(), line_number)
                for line_number, line in enumerate(lines, reader.line_number)
                if line.strip()
            ]
            reader.source.note_counts[EMPTY_ROWS_NOTE] += len(lines) - len(values)
        reader.line_number += len(lines)
        if values:
            yield _build_chunk(values, options)


def _read_document(reader: BlockReader, options: ColumnOptions) -> Iterator[RowChunk]:
    """Read an array of reviews, an object that contains such an array, or concatenated objects."""
    scanner = _DocumentScanner(reader, options)
    values: list[object] = []
    chunk_start = 0
    for value in scanner.iterate_records():
        values.append(value)
        if scanner.document_offset - chunk_start >= CHUNK_BYTES:
            yield _build_chunk(values, options)
            values, chunk_start = [], scanner.document_offset
    if values:
        yield _build_chunk(values, options)


def _is_review_object(line: bytes) -> bool:
    value = _parse_line(line.decode(errors="replace"), 1)
    return isinstance(value, dict) and not any(
        isinstance(value[key], list) for key in value if key.lower() in _WRAPPER_KEYS
    )


def _parse_line(line: str, line_number: int) -> object:
    try:
        return _lenient_decoder.decode(line.removeprefix("\ufeff"))
    except ValueError, RecursionError:
        return _InvalidRecord(line.rstrip("\r"), f"line {line_number:,} is not valid JSON")


def _build_chunk(values: list[Any], options: ColumnOptions) -> RowChunk:
    """Wrap each string in an object as its text, and reject any other value that is not an object."""
    rejections = {}
    if set(map(type, values)) != {dict}:
        for index, value in enumerate(values):
            if isinstance(value, str):
                values[index] = {options.text or "text": value}
            elif not isinstance(value, dict):
                is_unparsed = isinstance(value, _InvalidRecord)
                record = value if is_unparsed else _InvalidRecord(value, "neither an object nor a string")
                values[index] = {"unparsed": record.content}
                rejections[index] = Rejection(Reason.INVALID, record.detail)
    return RowChunk(ObjectColumns(values), len(values), rejections)


class _DocumentScanner:
    """Scans the outer brackets of a JSON document and passes each record to `json`, so that memory is bounded.

    ijson (3.6) cannot replace this class, because one review could fail the whole file. Both its C and its Python
    backend raise on NaN and on an unescaped tab. The C backend also raises on a lone low surrogate and, with
    `use_float`, on an integer over 64 bits, and it silently merges a lone high surrogate with a following escape.
    """

    def __init__(self, reader: BlockReader, options: ColumnOptions) -> None:
        self._reader, self._options = reader, options
        self._buffer = ""
        self._index = 0  # of the next character in `_buffer`
        self._buffer_offset = 0  # of `_buffer` in the document, in characters

    @property
    def document_offset(self) -> int:
        return self._buffer_offset + self._index

    def iterate_records(self) -> Iterator[object]:
        while character := self._peek_character():
            yield from self._scan_array() if character == "[" else self._scan_object()

    def _scan_array(self) -> Iterator[object]:
        for _ in self._iterate_members("[", "]"):
            yield self._decode_value()

    def _scan_object(self) -> Iterator[object]:
        """Yield the records of a nested array, or else the object itself."""
        fields, has_wrapper_key = {}, False
        for _ in self._iterate_members("{", "}"):
            key = str(self._decode_value())
            self._consume_character(":")
            if key.lower() in _WRAPPER_KEYS and self._peek_character() == "[":
                has_wrapper_key = True
                yield from self._scan_array()
            else:
                fields[key] = self._decode_value()
        if not has_wrapper_key:
            arrays = [value for value in fields.values() if value and isinstance(value, list)]
            # An array under any other key is used only if it is the only one and the object has no text key.
            has_single_object_array = len(arrays) == 1 and isinstance(arrays[0][0], dict)
            if has_single_object_array and not any(map(self._options.matches_text_column, fields)):
                yield from arrays[0]
            else:
                yield fields

    def _iterate_members(self, opening_bracket: str, closing_bracket: str) -> Iterator[None]:
        """Consume the brackets and commas, and yield before each member, which the caller must consume."""
        self._consume_character(opening_bracket)
        while self._peek_character() != closing_bracket:
            yield
            if self._peek_character() != closing_bracket:
                self._consume_character(",")
        self._index += 1

    def _consume_character(self, expected: str) -> None:
        if self._peek_character() != expected:
            raise self._build_syntax_error(f"Expecting '{expected}'", self._index)
        self._index += 1

    def _peek_character(self) -> str:
        """Skip whitespace and return the next character, or "" at EOF."""
        while True:
            self._index = _WHITESPACE_PATTERN.match(self._buffer, self._index).end()  # type: ignore[union-attr]
            if self._index < len(self._buffer) or not self._refill_buffer():
                return self._buffer[self._index : self._index + 1]

    def _decode_value(self) -> object:
        self._peek_character()
        while True:
            try:
                value, self._index = _lenient_decoder.raw_decode(self._buffer, self._index)
            except json.JSONDecodeError as error:
                is_truncated = error.pos >= len(self._buffer) - 1 or error.msg.startswith("Unterminated")
                if not (is_truncated and self._refill_buffer()):
                    raise self._build_syntax_error(error.msg.removesuffix(" at"), error.pos) from None
            except ValueError, RecursionError:
                raise self._build_syntax_error("A value is too long or too deeply nested", self._index) from None
            else:
                return value

    def _refill_buffer(self) -> bool:
        """Append the next block, or return False at EOF. Blocks end with a comma, so no number is split."""
        if self._reader.at_eof:
            return False
        self._reader.line_number += self._buffer.count("\n", 0, self._index)
        self._reader.unread_bytes(self._buffer[self._index :].encode())
        self._buffer_offset, self._index = self.document_offset, 0
        self._buffer = self._reader.decode_block(self._reader.read_block(b","))
        return True

    def _build_syntax_error(self, reason: str, index: int) -> InputError:
        return self._reader.build_line_error(
            f"is not valid JSON: {reason}.\nCorrect the syntax, or pass ",
            Option("format"),
            " jsonl if the file has one review per line.",
            line_offset=self._buffer.count("\n", 0, index),
        )
