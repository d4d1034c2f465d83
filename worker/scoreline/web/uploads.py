"""Copy an uploaded file to disk, limit its decompressed size, and open it with the file readers."""

import gzip
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from io import BufferedIOBase
from pathlib import Path
from typing import IO

from fastapi import Request
from starlette.datastructures import UploadFile

from scoreline.errors import InputError, render_message
from scoreline.files.columns import ColumnOptions
from scoreline.files.review_file import RowFile
from scoreline.files.suffixes import get_suffix_format
from scoreline.validation import sanitize_text
from scoreline.web.request_body import GZIP_MAGIC, build_size_error, convert_to_struct, limit_body_size
from scoreline.web.schemas import FileOptions
from scoreline.web.threads import run_in_thread

# Both before and after decompression.
MAX_FILE_BYTES = 1_000_000_000
# After decompression. This is lower because a workbook is read into memory.
MAX_WORKBOOK_BYTES = 200_000_000
MAX_COLUMNS = 1_000
# What messages call a file that was sent as the raw body, and so has no name.
RAW_BODY_NAME = "the body"
MULTIPART_MEDIA_TYPE = "multipart/form-data"
# None means that the format is detected from the first bytes. text/plain and URL-encoded forms are absent, because
# `fetch` and curl send JSON with those types by default.
FORMAT_BY_MEDIA_TYPE = {
    "text/csv": "csv",
    "text/tab-separated-values": "tsv",
    "application/jsonl": "jsonl",
    "application/x-ndjson": "jsonl",
    "application/vnd.apache.parquet": "parquet",
    "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet": "xlsx",
    "application/gzip": None,
    "application/octet-stream": None,
}
_FILE_LIMIT_HINT = "Split the file, or use `scoreline submit`."
_ZIP_MAGIC = b"PK\x03\x04"
_BLOCK_BYTES = 1 << 20


def is_file_upload(request: Request) -> bool:
    return _get_media_type(request) in (MULTIPART_MEDIA_TYPE, *FORMAT_BY_MEDIA_TYPE) or "format" in request.query_params


@dataclass(frozen=True)
class UploadedFile:
    path: Path  # of the temporary copy
    name: str  # the client's file name, or RAW_BODY_NAME
    format: str | None  # inferred from the name or the media type
    options: FileOptions

    @contextmanager
    def open_reader[Reader: RowFile](self, reader_class: type[Reader]) -> Iterator[Reader]:
        """Yield a reader of the file. An `InputError` raised in the block is re-raised through `format_message`."""
        options = self.options
        column_options = ColumnOptions(
            options.text_column,
            options.id_column,
            options.title_column,
            options.version_column,
            options.keep,
            options.keep_metadata,
        )
        try:
            _check_decompressed_size(self.path)
            yield reader_class(self.path, column_options, options.encoding, options.format or self.format)
        except InputError as error:
            raise type(error)(self.format_message(error.message)) from None

    def format_message(self, message: str) -> str:
        """Render `message` on one line, with options as HTTP parameters and `name` in place of the temporary path."""
        # The dashboard's views/file.js searches messages for "the parameter" and "parameter encoding".
        message = render_message(message, lambda option_name: f"the parameter {option_name}")
        message = message.replace(str(self.path), self.name).replace("\n", " ")
        return sanitize_text(f"T{message[1:]}" if message.startswith("the ") else message)


@asynccontextmanager
async def receive_file(request: Request) -> AsyncIterator[UploadedFile]:
    """Copy the request's file to a temporary file, which is deleted when the context exits."""
    request = limit_body_size(request, MAX_FILE_BYTES, _FILE_LIMIT_HINT)
    media_type, parameters = _get_media_type(request), request.query_params.multi_items()
    with tempfile.NamedTemporaryFile(prefix="scoreline-") as temporary_file:
        path = Path(temporary_file.name)
        if media_type == MULTIPART_MEDIA_TYPE:
            # Each column may appear in both `keep` and `order`.
            async with request.form(max_files=1, max_fields=2 * MAX_COLUMNS + 100) as form:
                files = [value for _, value in form.multi_items() if isinstance(value, UploadFile)]
                if not files:
                    raise InputError("The form contains no file. With curl, send one as -F file=@reviews.csv.")
                parameters += [(name, value) for name, value in form.multi_items() if isinstance(value, str)]
                name = (files[0].filename or "the file")[:200]
                upload = UploadedFile(path, name, get_suffix_format(Path(name)), _parse_options(parameters))
                await run_in_thread(lambda: shutil.copyfileobj(files[0].file, temporary_file))
        else:
            upload = UploadedFile(path, RAW_BODY_NAME, FORMAT_BY_MEDIA_TYPE.get(media_type), _parse_options(parameters))
            async for block in request.stream():
                await run_in_thread(temporary_file.write, block)
        temporary_file.flush()
        yield upload


def _get_media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def _parse_options(parameters: list[tuple[str, str]]) -> FileOptions:
    repeated = {option: [value for name, value in parameters if name == option] for option in ("keep", "order")}
    return convert_to_struct(dict(parameters) | repeated, FileOptions, strict=False)


def _check_decompressed_size(path: Path) -> None:
    """Measure by decompressing, since a size in a header is untrusted. The file reader reports corrupt gzip data."""
    with path.open("rb") as file, suppress(EOFError, zlib.error, gzip.BadGzipFile):
        content: BufferedIOBase = file
        if file.peek().startswith(GZIP_MAGIC):
            content = gzip.GzipFile(fileobj=file)
            _count_bytes(content, MAX_FILE_BYTES)
            content.seek(0)
        magic = content.read(len(_ZIP_MAGIC))
        if magic.startswith(GZIP_MAGIC):
            raise InputError(f"{path} is gzipped twice. Compress it at most once.")
        if magic == _ZIP_MAGIC:
            _check_workbook_size(content, path)


def _check_workbook_size(content: BufferedIOBase, path: Path) -> None:
    total_bytes = 0
    try:
        with zipfile.ZipFile(content) as workbook:
            for member in workbook.infolist():
                with workbook.open(member) as stream:
                    total_bytes = _count_bytes(stream, MAX_WORKBOOK_BYTES, total_bytes)
    except zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError:
        raise InputError(f"{path} is not a readable xlsx workbook.") from None


def _count_bytes(stream: IO[bytes] | BufferedIOBase, max_bytes: int, total_bytes: int = 0) -> int:
    """Return `total_bytes` plus the length of `stream`. Raise 413 as soon as that exceeds `max_bytes`."""
    while block := stream.read(_BLOCK_BYTES):
        total_bytes += len(block)
        if total_bytes > max_bytes:
            raise build_size_error("The decompressed file", max_bytes, _FILE_LIMIT_HINT)
    return total_bytes
