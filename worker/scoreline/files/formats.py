"""Resolve a file's format, and dispatch to the reader for that format."""

from collections.abc import Collection, Iterator
from io import StringIO
from pathlib import Path

from scoreline.errors import InputError
from scoreline.files.columns import ColumnOptions, deduplicate_names
from scoreline.files.delimited import read_delimited
from scoreline.files.header import EMPTY_ROWS_NOTE
from scoreline.files.input_stream import BlockReader, InputSource
from scoreline.files.json_reader import read_json, read_json_lines
from scoreline.files.rows import CHUNK_BYTES, CHUNK_ROWS, RowChunk
from scoreline.files.suffixes import INPUT_FORMATS, get_suffix_format, parse_format_name

_FORMATS_BY_MAGIC_NUMBER = {b"PAR1": "parquet", b"PK\x03\x04": "xlsx", b"\xd0\xcf\x11\xe0": "xlsx"}


def resolve_format(source: InputSource, requested_format: str | None) -> str:
    """Return `requested_format`, else the format of the suffix, else that of the first bytes.

    Spool `source` if the format requires a seekable file.
    """
    format = (
        parse_format_name(requested_format, INPUT_FORMATS) if requested_format else get_suffix_format(Path(source.name))
    )
    if format is None:
        prefix = source.peek_bytes(decompress=True)
        is_json = prefix.lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"["))
        format = _FORMATS_BY_MAGIC_NUMBER.get(prefix[:4]) or ("json" if is_json else "csv")
    if format in ("parquet", "xlsx"):  # both store their index at the end of the file
        source.spool_to_file()
    return format


def read_source(
    source: InputSource, format: str, options: ColumnOptions, projection: Collection[str] = ()
) -> Iterator[RowChunk]:
    """Read `source` from the start. If `projection` is not empty, a reader may omit the columns that are not in it."""
    source.note_counts.clear()
    if format == "parquet":
        yield from _read_parquet(source, projection)
    elif format == "xlsx":
        from scoreline.files.xlsx_reader import read_workbook

        yield from read_workbook(source, options)
    else:
        with source.open_block_reader() as reader:
            yield from _TEXT_READERS[format](reader, options)


def _read_text_lines(reader: BlockReader, _: ColumnOptions) -> Iterator[RowChunk]:
    while block := reader.read_block():
        lines = StringIO(reader.decode_block(block), newline=None).readlines()
        texts = [line.removesuffix("\n") for line in lines if not line.isspace()]
        reader.source.note_counts[EMPTY_ROWS_NOTE] += len(lines) - len(texts)
        reader.line_number += len(lines)
        yield RowChunk({"text": texts}, len(texts))


def _read_parquet(source: InputSource, projection: Collection[str]) -> Iterator[RowChunk]:
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    file_bytes, rows_read = source.size_bytes or 0, 0
    try:
        # With `buffer_size` and `pre_buffer=False`, Arrow reads one page at a time instead of a whole row group.
        with pa.OSFile(str(source.path)) as stream:
            file = ParquetFile(stream, buffer_size=CHUNK_BYTES, pre_buffer=False)
            schema, row_count = file.schema_arrow, file.metadata.num_rows
            if not row_count:
                yield RowChunk({field.name: pa.nulls(0, field.type) for field in schema}, 0)
                return
            uncompressed_bytes = sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups))
            column_names = list(projection) if projection and deduplicate_names(schema.names) == schema.names else None
            # Dictionary encoding understates the size of repeated text, so sample the first rows and cap the row count.
            sample = next(file.iter_batches(4, columns=column_names, use_threads=False))
            bytes_per_row = max(uncompressed_bytes // row_count, sample.nbytes // len(sample) // 4, 1)
            rows_per_chunk = min(CHUNK_ROWS, 1 + 2 * CHUNK_BYTES // bytes_per_row)
            for batch in file.iter_batches(rows_per_chunk, columns=column_names, use_threads=False):
                rows_read += len(batch)
                source.bytes_read = file_bytes * rows_read // row_count
                yield RowChunk.from_arrow(batch)
                pa.default_memory_pool().release_unused()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{source.name} is not a readable Parquet file: {str(error).splitlines()[0]}") from None


_TEXT_READERS = {
    "csv": read_delimited,
    "tsv": read_delimited,
    "jsonl": read_json_lines,
    "json": read_json,
    "txt": _read_text_lines,
}
