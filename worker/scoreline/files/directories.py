"""List a directory's files, and read a directory that has one review per file."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from scoreline.errors import InputError
from scoreline.files.input_stream import InputSource
from scoreline.files.rows import CHUNK_BYTES, RowChunk

# Hidden files, Office lock files, Spark and Hadoop markers, and macOS archive metadata.
_IGNORED_PREFIXES = (".", "~$", "_SUCCESS", "_metadata", "_common_metadata", "_temporary", "__MACOSX")


def list_directory_files(directory: Path) -> list[Path]:
    """List files recursively in natural order ("part-2" before "part-10"), except for `_IGNORED_PREFIXES`."""
    try:
        return sorted(_walk_directory(directory, {directory.resolve()}), key=_build_natural_sort_key)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None


def read_documents(directory: Path, sources: Sequence[InputSource]) -> Iterator[RowChunk]:
    """Read each file as one review, whose id is its path relative to `directory`."""
    rows, character_count = [], 0
    for source in sources:
        with source.open_block_reader() as reader:
            content = reader.decode_block(b"".join(iter(reader.read_block, b""))).rstrip("\r\n")
        rows.append((Path(source.name).relative_to(directory).as_posix(), content))
        character_count += len(content)
        if character_count >= CHUNK_BYTES or source is sources[-1]:
            yield RowChunk.from_values(["id", "text"], rows)
            rows, character_count = [], 0


def _walk_directory(directory: Path, ancestors: set[Path]) -> Iterator[Path]:
    for path in directory.iterdir():
        if path.name.startswith(_IGNORED_PREFIXES):
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in ancestors:  # a symlink to an ancestor would form a cycle
            yield from _walk_directory(path, {*ancestors, path.resolve()})


def _build_natural_sort_key(path: Path) -> tuple[list[str], Path]:
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), part) for part in path.parts], path
