"""Read a file or a pipe as decompressed UTF-8, in blocks of complete lines."""

import codecs
import gzip
import os
import shutil
import sys
import tempfile
import weakref
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from io import BufferedReader
from pathlib import Path
from typing import IO, cast

from scoreline.errors import InputError, Message, Option
from scoreline.files.rows import CHUNK_BYTES

# An oversized review is read completely, so that only its row is rejected. A row over this limit fails the whole file.
MAX_ROW_BYTES = 64 << 20
_GZIP_MAGIC_NUMBER = b"\x1f\x8b"


class InputSource:
    """A file, a pipe or standard input ("-"). A pipe can be read only once, unless it is spooled."""

    def __init__(self, path: Path | str, encoding: str | None = None) -> None:
        self.path = None if str(path) == "-" else Path(path)
        self.name = "standard input" if self.path is None else str(path)
        self.encoding = encoding
        self.bytes_read = 0
        # The notes from the most recent read. Each key is a template in which "{}" is replaced by the count.
        self.note_counts = Counter[str]()
        self._pipe: BufferedReader | None = None
        self._is_consumed = False
        try:
            "".encode(encoding or "utf-8")
        except LookupError, ValueError:
            raise InputError(f'Unknown encoding "{encoding}". Use a codec name such as cp1252 or utf-16.') from None
        with self._translate_errors():
            if self.path is None:
                self._pipe = BufferedReader(cast("BufferedReader", sys.stdin.buffer))
                weakref.finalize(self, _detach_reader, self._pipe)
            elif not self.path.is_file():
                self._pipe = self.path.open("rb")
                weakref.finalize(self, self._pipe.close)
        self._size_and_mtime = self._read_size_and_mtime()

    @property
    def is_regular_file(self) -> bool:
        return self._pipe is None

    @property
    def size_bytes(self) -> int | None:
        return self._size_and_mtime[0] if self._size_and_mtime else None

    def check_unchanged(self) -> None:
        if self._read_size_and_mtime() != self._size_and_mtime:
            raise InputError(f"{self.name} changed after it was first read, so its rows no longer match their scores.")

    def peek_bytes(self, decompress: bool = False) -> bytes:
        """Return the first bytes without consuming them."""
        with self._translate_errors(), self._open_raw_stream() as raw_stream:
            prefix = raw_stream.peek()
            if decompress and prefix.startswith(_GZIP_MAGIC_NUMBER):
                return zlib.decompressobj(wbits=31).decompress(prefix, 100)
            return prefix

    def spool_to_file(self) -> None:
        """Copy the decompressed content to a temporary file, unless the source is an uncompressed regular file."""
        if self.is_regular_file and not self._is_gzipped():
            return
        descriptor, spool_path = tempfile.mkstemp(prefix="scoreline-")
        weakref.finalize(self, Path(spool_path).unlink, missing_ok=True)
        with os.fdopen(descriptor, "wb") as spool_file, self.open_streams() as (stream, _):
            shutil.copyfileobj(stream, spool_file)
        self.path, self._pipe, self._is_consumed = Path(spool_path), None, False
        self._size_and_mtime = self._read_size_and_mtime()

    @contextmanager
    def open_streams(self) -> Iterator[tuple[IO[bytes], BufferedReader]]:
        """Yield the decompressed stream and the underlying raw stream."""
        if self._is_consumed:
            raise InputError(f"{self.name} can be read only once. Save it to a file first.")
        is_gzipped, self._is_consumed = self._is_gzipped(), not self.is_regular_file
        with self._translate_errors(), self._open_raw_stream() as raw_stream:
            yield cast("IO[bytes]", gzip.GzipFile(fileobj=raw_stream)) if is_gzipped else raw_stream, raw_stream

    @contextmanager
    def open_block_reader(self) -> Iterator[BlockReader]:
        with self.open_streams() as (stream, raw_stream):
            if self.encoding:
                stream = cast("IO[bytes]", codecs.EncodedFile(stream, "utf-8", self.encoding))
            try:
                yield BlockReader(self, stream, raw_stream)
            except UnicodeError:
                raise self.build_encoding_error() from None

    def build_encoding_error(self, line_number: int | None = None) -> InputError:
        location = f" (line {line_number:,})" if line_number else ""
        return InputError(
            Message(
                f"{self.name} is not in {self.encoding or 'UTF-8'}{location}.\nSpecify its encoding with ",
                Option("encoding"),
                ": files from Windows are often in cp1252 or utf-16.",
            )
        )

    def _is_gzipped(self) -> bool:
        return self.peek_bytes().startswith(_GZIP_MAGIC_NUMBER)

    def _read_size_and_mtime(self) -> tuple[int, int] | None:
        with self._translate_errors():
            stat = self.path.stat() if self.path and self.is_regular_file else None
        return (stat.st_size, stat.st_mtime_ns) if stat else None

    @contextmanager
    def _open_raw_stream(self) -> Iterator[BufferedReader]:
        with ExitStack() as stack:
            yield self._pipe or stack.enter_context(cast("Path", self.path).open("rb"))

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Re-raise gzip and I/O errors as `InputError`."""
        try:
            yield
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{self.name} is a damaged gzip file: {error}.") from None
        except OSError as error:
            raise InputError(f"Cannot read {self.name}: {error.strerror or error}.") from None


class BlockReader:
    """Reads UTF-8 in blocks. A parser pushes an incomplete last record back with `unread_bytes`."""

    def __init__(self, source: InputSource, stream: IO[bytes], raw_stream: BufferedReader) -> None:
        self.source = source
        self.line_number = 1  # of the first unparsed line; the parser updates it
        self.at_eof = False  # the most recent block was the last
        self._stream, self._raw_stream = stream, raw_stream
        self._buffer = stream.read(CHUNK_BYTES).removeprefix(codecs.BOM_UTF8)
        self._has_partial_record = False

    def read_block(self, terminator: bytes = b"\n") -> bytes:
        """Return the next block, which ends with `terminator` or at EOF. After EOF, return b""."""
        block = self._buffer
        while True:
            if len(block) > MAX_ROW_BYTES:
                raise self.build_line_error(
                    f"starts a row of over {MAX_ROW_BYTES >> 20} MB.\nCheck that line for an unclosed quote."
                )
            # Doubling the read size keeps the total time linear when a long row is pushed back repeatedly.
            data = self._stream.read(max(len(block), CHUNK_BYTES) if self._has_partial_record else CHUNK_BYTES)
            block += data
            self.source.bytes_read = self._raw_stream.tell() if self._raw_stream.seekable() else 0
            self.at_eof = not data
            end_offset = len(block) if self.at_eof else block.rfind(terminator) + 1
            if not end_offset and terminator == b"\n":
                end_offset = block.rfind(b"\r", 0, -1) + 1  # a CR in the last byte may be the start of a CRLF
            self._has_partial_record = not end_offset and not self.at_eof
            if not self._has_partial_record:
                self._buffer = block[end_offset:]
                return block[:end_offset]

    def unread_bytes(self, data: bytes) -> None:
        """Prepend `data` to the next block."""
        self._buffer = data + self._buffer
        self._has_partial_record = bool(data)
        self.at_eof &= not data

    def peek_bytes(self) -> bytes:
        """Return the buffered bytes without consuming them."""
        return self._buffer

    def decode_block(self, block: bytes) -> str:
        """Decode a block that starts at `line_number`."""
        try:
            return block.decode()
        except UnicodeDecodeError as error:
            raise self.source.build_encoding_error(self.line_number + block.count(b"\n", 0, error.start)) from None

    def build_line_error(self, *message_parts: str | Option, line_offset: int = 0) -> InputError:
        """Return an error whose message starts with "Line N of FILE", where N is `line_number + line_offset`."""
        return InputError(Message(f"Line {self.line_number + line_offset:,} of {self.source.name} ", *message_parts))


def _detach_reader(reader: BufferedReader) -> None:
    """Detach `reader`, so that its finalizer does not close standard input."""
    if not reader.closed:
        reader.detach()
