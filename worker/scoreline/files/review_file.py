"""Stream the rows or reviews of a file, a directory or standard input."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

from scoreline.errors import InputError, Message, Option
from scoreline.files.columns import ColumnOptions, Columns, format_names
from scoreline.files.directories import list_directory_files, read_documents
from scoreline.files.formats import read_source, resolve_format
from scoreline.files.input_stream import InputSource
from scoreline.files.json_reader import ObjectColumns
from scoreline.files.rows import RowChunk
from scoreline.files.suffixes import get_suffix_format
from scoreline_schema.review import Reviews

_DEFAULT_OPTIONS = ColumnOptions()


class RowFile:
    """The rows of a file, of standard input ("-"), or of a directory's files in sequence.

    Each file is one partition, except that a directory with one review per .txt file is a single partition.
    """

    def __init__(
        self,
        path: Path | str,
        options: ColumnOptions = _DEFAULT_OPTIONS,
        encoding: str | None = None,
        format: str | None = None,
        keep_rows: bool = False,
    ) -> None:
        """With `keep_rows`, a pipe is spooled to a temporary file so that it can be read again."""
        self._options = options
        self._notes: list[str] = []
        self._directory = Path(path) if str(path) != "-" and Path(path).is_dir() else None
        file_paths = [path] if self._directory is None else self._select_files(self._directory, format)
        self._sources = [InputSource(file_path, encoding) for file_path in file_paths]
        self.name = str(path) if self._directory else self._sources[0].name
        if keep_rows and not self._sources[0].is_regular_file:
            self._sources[0].spool_to_file()
        self._formats = [resolve_format(source, format) for source in self._sources]
        self._is_review_per_file = self._directory is not None and format is None and set(self._formats) == {"txt"}
        if self._is_review_per_file:
            self._notes.append(
                Message("Each .txt file is one review. For one review per line, pass ", Option("format"), " txt.")
            )
        self._partitions = range(1 if self._is_review_per_file else len(self._sources))
        self._total_bytes = sum(source.size_bytes or 0 for source in self._sources)

    @property
    def progress(self) -> float | None:
        """The fraction of the input that has been read, or None for a pipe."""
        if not self._total_bytes:
            return None
        return min(1.0, sum(source.bytes_read for source in self._sources) / self._total_bytes)

    @property
    def notes(self) -> list[str]:
        """Messages for the user about the input read so far. A note that refers to an option is a `Message`."""
        note_counts = Counter[str]()
        for source in self._sources:
            note_counts.update(source.note_counts)
        return self._notes + [template.replace("{}", f"{count:,}") for template, count in note_counts.items() if count]

    def read_rows(self) -> Iterator[RowChunk]:
        """Yield every row with all of its columns, from the start of the input."""
        self.check_unchanged()
        for partition in self._partitions:
            yield from self._read_partition(partition)

    def check_unchanged(self) -> None:
        """Raise `InputError` if a file's size or modification time has changed since construction."""
        for source in self._sources:
            source.check_unchanged()

    def _select_files(self, directory: Path, format: str | None) -> list[Path]:
        """Return the files whose suffix matches `format`. If `format` is set and none matches, return all files."""
        paths = list_directory_files(directory)
        selected_paths = [
            path for path in paths if get_suffix_format(path) and format in (None, get_suffix_format(path))
        ]
        selected_paths = selected_paths or (paths if format else [])
        if not selected_paths:
            problem = f"{directory} contains no file with a recognized suffix."
            raise InputError(Message(f"{problem} Specify the files' format with ", Option("format"), "."))
        if skipped_names := sorted(path.relative_to(directory).as_posix() for path in {*paths} - {*selected_paths}):
            self._notes.append(f"Files skipped for their suffix: {format_names(skipped_names, max_count=5)}.")
        return selected_paths

    def _read_partition(self, partition: int, projection: Collection[str] = ()) -> Iterator[RowChunk]:
        if self._is_review_per_file and self._directory:
            return read_documents(self._directory, self._sources)
        return read_source(self._sources[partition], self._formats[partition], self._options, projection)


class ReviewFile(RowFile):
    """A `RowFile` whose columns are mapped to review fields.

    The constructor reads the first chunk of each file, so a missing file or column raises before anything is submitted.
    """

    def __init__(
        self,
        path: Path | str,
        options: ColumnOptions = _DEFAULT_OPTIONS,
        encoding: str | None = None,
        format: str | None = None,
        keep_rows: bool = False,
    ) -> None:
        super().__init__(path, options, encoding, format, keep_rows)
        self._open_chunks: Iterator[RowChunk] | None = None
        self._columns_by_partition = {
            partition: columns for partition in self._partitions if (columns := self._resolve_columns(partition))
        }
        if not self._columns_by_partition:
            raise InputError(f"{self.name} is empty.")
        self.columns = next(iter(self._columns_by_partition.values()))
        for partition, columns in self._columns_by_partition.items():
            if columns != self.columns:
                self._notes.append(f"{self._sources[partition].name}: {columns.format_summary()}")

    def read_reviews(self) -> Iterator[Reviews]:
        """Yield every review in order, in chunks of 1 to 2 MB. An invalid row becomes a rejected review."""
        for partition, columns in self._columns_by_partition.items():
            open_chunks, self._open_chunks = self._open_chunks, None
            for chunk in open_chunks or self._read_partition(partition, columns.names):
                if chunk.row_count:
                    yield chunk.to_reviews(_add_optional_keys(columns, chunk, self._options))

    def _resolve_columns(self, partition: int) -> Columns | None:
        """Resolve the columns from the partition's first chunk. Return None if the partition is empty."""
        remaining_chunks = self._read_partition(partition)
        first_chunk = next(remaining_chunks, None)
        if first_chunk is None:
            return None
        is_only_partition = len(self._partitions) == 1
        # Retain the iterator, because a pipe cannot be reopened and a workbook is slow to reopen. Parquet is reopened
        # to read only the resolved columns.
        if is_only_partition and self._formats[partition] != "parquet":
            self._open_chunks = chain([first_chunk], remaining_chunks)
        columns = first_chunk.choose_columns(
            self._options, self.name if is_only_partition else self._sources[partition].name
        )
        for field in "title", "version":
            note = Message(
                f'The column "{field}" is not used. To use it, pass ', Option(f"{field}_column"), f" {field}."
            )
            is_unused = field in first_chunk.cells and field not in {*columns.names, *columns.names_by_field}
            if is_unused and note not in self._notes:
                self._notes.append(note)
        return columns


def _add_optional_keys(columns: Columns, chunk: RowChunk, options: ColumnOptions) -> Columns:
    """Add "id" and "metadata" to `columns` if the JSON objects of `chunk` have them but the first chunk's did not."""
    if not isinstance(chunk.cells, ObjectColumns):
        return columns
    if columns.id is None and options.id is None and "id" in chunk.cells:
        columns = replace(columns, id="id")
    if options.metadata and "metadata" not in columns.names and "metadata" in chunk.cells:
        columns = replace(columns, metadata="metadata")
    return columns
