"""Write results to a file or to standard output."""

import gzip
import os
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, cast

from scoreline.errors import InputError
from scoreline.files.suffixes import OUTPUT_FORMATS, get_suffix_format, parse_format_name

if TYPE_CHECKING:
    import pyarrow as pa

# The default, level 9, is several times slower for a file that is a few percent smaller.
_GZIP_LEVEL = 4


def check_output(path: Path | str, format: str | None = None, input_path: Path | str | None = None) -> str:
    """Check that `path` is writable and distinct from `input_path`, and return the output format.

    Standard output ("-") and other streams default to CSV.
    """
    target = Path(path)
    format = (
        parse_format_name(format, OUTPUT_FORMATS)
        if format
        else "csv"
        if _is_stream(path)
        else get_suffix_format(target)
    )
    if format not in OUTPUT_FORMATS:
        raise InputError(
            f"Cannot infer the output format of {path}. Use one of the suffixes .{', .'.join(OUTPUT_FORMATS)}."
        )
    if _is_stream(path):
        return format
    output_directory = target.resolve().parent
    if target.is_dir():
        raise InputError(f"{path} is a directory. Specify a file path.")
    if not output_directory.is_dir():
        raise InputError(f"Cannot write {path}: the directory {target.parent} does not exist.")
    if not os.access(output_directory, os.W_OK) or (target.exists() and not os.access(target, os.W_OK)):
        raise InputError(f"Cannot write {path}: permission denied.")
    if input_path is not None and str(input_path) != "-" and Path(input_path).exists():
        if target.exists() and target.samefile(input_path):
            raise InputError(f"{path} is the input. Write to another file.")
        if output_directory.is_relative_to(Path(input_path).resolve()):
            raise InputError(
                f"{path} is inside the input directory, so it would be read as input. Write to another directory."
            )
    return format


def write_results(
    path: Path | str,
    batches: Iterable[pa.RecordBatch],
    schema: pa.Schema,
    format: str | None = None,
    raw: bool = False,
) -> None:
    """Stream `batches` to `path`. A regular file is replaced atomically. `raw` disables CSV formula escaping."""
    format = check_output(path, format)
    with _open_output(path) as stream:
        serialize_results(stream, batches, schema, format, raw)


def serialize_results(
    stream: IO[bytes], batches: Iterable[pa.RecordBatch], schema: pa.Schema, format: str, raw: bool = False
) -> None:
    """Write `batches` to `stream`, which need not be seekable. `format` is one of `OUTPUT_FORMATS`."""
    from scoreline.files import serializers, xlsx_writer

    if format in ("csv", "tsv"):
        serializers.write_delimited(stream, batches, schema, "," if format == "csv" else "\t", raw)
    elif format in ("jsonl", "json"):
        serializers.write_json(stream, batches, schema, as_array=format == "json")
    elif format == "parquet":
        serializers.write_parquet(stream, batches, schema)
    else:
        xlsx_writer.write_xlsx(stream, batches, schema)


def _is_stream(path: Path | str) -> bool:
    target = Path(path)
    return str(path) == "-" or (not get_suffix_format(target) and (target.is_fifo() or target.is_char_device()))


@contextmanager
def _open_output(path: Path | str) -> Iterator[IO[bytes]]:
    if str(path) == "-":
        sys.stdout.flush()
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    target = Path(path)
    try:
        with ExitStack() as stack:
            if target.is_file() or not target.exists():
                target = stack.enter_context(_replace_atomically(target.resolve()))
            stream: IO[bytes] = stack.enter_context(target.open("wb"))
            if Path(path).suffix.lower() == ".gz":
                stream = cast("IO[bytes]", stack.enter_context(gzip.GzipFile("", "wb", _GZIP_LEVEL, stream)))
            yield stream
    except ConnectionError:  # raised by the producer of the batches, or by a broken pipe
        raise
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from None


@contextmanager
def _replace_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `target` on success and deleted on failure."""
    temporary_path = target.with_name(f".scoreline-{secrets.token_hex(6)}.tmp")
    try:
        temporary_path.touch(exist_ok=False)
        if target.exists():
            shutil.copymode(target, temporary_path)
        yield temporary_path
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)
