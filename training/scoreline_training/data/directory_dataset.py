"""Read a dataset laid out as `[SPLIT/]LABEL/*.txt`, from a directory or an archive.

This includes the Large Movie Review Dataset as published: `aclImdb/{train,test}/{pos,neg,unsup}/ID_RATING.txt`.
"""

import codecs
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from scoreline.errors import InputError
from scoreline.files.directories import list_directory_files
from scoreline.files.rows import CHUNK_ROWS, RowChunk

_SPLIT_NAMES = ("train", "test", "val", "valid", "validation", "dev")
_UNLABELLED_DIRECTORIES = ("unsup", "unlabelled", "unlabeled")
_RATED_FILE_STEM = re.compile(r"\d+_(10|[1-9])")


def is_directory_dataset(path: Path) -> bool:
    """Return whether `path` is a tar archive, or a directory or zip archive with text files in subdirectories."""
    if path.is_dir():
        return any(_is_review_file(file.relative_to(path)) for file in path.glob("*/**/*.txt"))
    if path.suffix.lower() == ".zip" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return sum(_is_review_file(PurePosixPath(name)) for name in archive.namelist()) > 1
    return path.name.lower().endswith((".tar.gz", ".tgz", ".tar"))


def read_directory_dataset(path: Path, split_name: str, encoding: str | None) -> Iterator[RowChunk]:
    """Yield the columns text, label and rating, sorted by file path. Archives are read without extraction.

    If the dataset has split directories such as train and test, only `split_name` is read.
    """
    try:
        files = sorted(_read_review_files(path, split_name))
    except (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}.") from None
    if not files:
        raise InputError(f"{path} has no files matching LABEL/*.txt or {split_name}/LABEL/*.txt.")
    for start in range(0, len(files), CHUNK_ROWS):
        rows = [_parse_review_file(name, content, encoding) for name, content in files[start : start + CHUNK_ROWS]]
        yield RowChunk.from_values(["text", "label", "rating"], rows)


def _is_review_file(name: Path | PurePosixPath, split_name: str | None = None) -> bool:
    """A file directly inside a split directory, such as `train/urls_pos.txt`, is metadata and not a review."""
    is_hidden = any(part.startswith((".", "__MACOSX")) for part in name.parts)
    parent, grandparent = name.parent.name.lower(), name.parent.parent.name.lower()
    is_in_split = split_name is None or grandparent == split_name or grandparent not in _SPLIT_NAMES
    return name.suffix.lower() == ".txt" and parent not in ("", *_SPLIT_NAMES) and is_in_split and not is_hidden


def _read_review_files(path: Path, split_name: str) -> Iterator[tuple[PurePosixPath, bytes]]:
    if path.is_dir():
        for file in list_directory_files(path):
            if _is_review_file(name := PurePosixPath(file.relative_to(path).as_posix()), split_name):
                yield name, file.read_bytes()
    elif path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as zip_archive:
            for member_name in zip_archive.namelist():
                if _is_review_file(name := PurePosixPath(member_name), split_name):
                    yield name, zip_archive.read(member_name)
    else:
        with tarfile.open(path, "r|*") as archive:
            for member in archive:
                is_review = member.isfile() and _is_review_file(name := PurePosixPath(member.name), split_name)
                if is_review and (content := archive.extractfile(member)):
                    yield name, content.read()


def _parse_review_file(name: PurePosixPath, content: bytes, encoding: str | None) -> tuple[str, str | None, str | None]:
    try:
        text = codecs.decode(content, encoding or "utf-8-sig")
    except UnicodeError, LookupError:
        raise InputError(f"{name} is not valid {encoding or 'UTF-8'}. Set --encoding.") from None
    label = name.parent.name
    rating_match = _RATED_FILE_STEM.fullmatch(name.stem) if label in ("pos", "neg") else None
    return text, None if label.lower() in _UNLABELLED_DIRECTORIES else label, rating_match[1] if rating_match else None
