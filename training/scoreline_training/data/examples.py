"""Read labelled reviews from a file in any supported format, an SQL query or a directory dataset."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scoreline.errors import InputError
from scoreline.files.columns import ColumnOptions, format_names
from scoreline.files.review_file import RowFile
from scoreline.files.rows import RowChunk, to_list
from scoreline_schema.review import Reason, Rejection
from scoreline_schema.string_array import StringArray
from scoreline_training.data.directory_dataset import is_directory_dataset, read_directory_dataset
from scoreline_training.data.labels import derive_labels_from_ratings, encode_labels, parse_label, parse_rating

_DEFAULT_LABEL_COLUMNS = ("label", "labels", "sentiment", "class", "tag", "target", "polarity", "category")
_DEFAULT_RATING_COLUMNS = ("rating", "stars", "star_rating", "overall", "score")


@dataclass(frozen=True, slots=True)
class DatasetSource:
    """The location of a dataset and its column options. By default, text, label and rating are detected by name."""

    data: Path | None = None
    query: str | None = None
    url: str | None = None  # the database that `query` runs on
    text_column: str | None = None
    title_column: str | None = None
    label_column: str | None = None
    rating_column: str | None = None
    group_column: str | None = None
    neutral: bool = False  # label mid-scale ratings "neutral" instead of leaving them unlabelled
    encoding: str | None = None

    @property
    def name(self) -> str:
        return self.data.absolute().name if self.data else "the query"


@dataclass(frozen=True, slots=True, eq=False)
class Examples:
    name: str
    texts: StringArray  # model inputs; empty for a rejected row
    rejections: dict[int, Rejection]  # by row index
    labels: list[str]  # sorted
    label_indices: NDArray[np.int64]  # for each text, an index into `labels`, or -1 if it is unlabelled
    ratings: NDArray[np.float64]  # NaN if missing
    groups: NDArray[np.int64] | None = None  # group ids, from `group_column`
    targets: NDArray[np.float32] | None = None  # the teacher's soft labels, in distillation

    def format_summary(self) -> str:
        counts = np.bincount(self.label_indices + 1, minlength=len(self.labels) + 1)
        label_counts = ", ".join(f"{count:,} {label}" for count, label in zip(counts[1:11], self.labels, strict=False))
        unlabelled_note = f"; {counts[0]:,} more have no label" if counts[0] else ""
        return f"{counts[1:].sum():,} reviews ({label_counts}{', …' * (len(self.labels) > 10)}){unlabelled_note}"


def read_examples(source: DatasetSource, split_name: str) -> Examples:
    """Read a labelled dataset. `split_name` selects the "train" or "test" split of a directory dataset."""
    with _open_chunks(source, split_name) as (first_chunk, chunks):
        text_column = first_chunk.choose_columns(_build_column_options(source), source.name).text
        other_columns = [name for name in first_chunk.cells if name != text_column]
        rating_column = _find_column(other_columns, source.rating_column, _DEFAULT_RATING_COLUMNS, source)
        # With --rating-column and no --label-column, derive the labels from the ratings.
        label_column = _find_column(
            other_columns, source.label_column, () if source.rating_column else _DEFAULT_LABEL_COLUMNS, source
        )
        group_column = _find_column(other_columns, source.group_column, (), source)
        if not (label_column or rating_column):
            raise _build_no_labels_error(source, list(first_chunk.cells))
        label_parser = _ColumnParser(label_column, parse_label)
        rating_parser = _ColumnParser(rating_column, parse_rating)
        group_parser = _ColumnParser(group_column, parse_label)
        texts, rejections = _read_chunks(source, first_chunk, chunks, (label_parser, rating_parser, group_parser))
    ratings = np.array(rating_parser.values, np.float64)
    if not label_column and not np.isfinite(ratings).any():
        raise _build_no_labels_error(source, list(first_chunk.cells))
    if label_column and source.neutral:
        raise InputError(
            f'--neutral applies to ratings, but {source.name} has the label column "{label_column}". '
            "Set --rating-column."
        )
    labels, label_indices = encode_labels(
        label_parser.values if label_column else derive_labels_from_ratings(ratings, source.neutral)
    )
    if not labels:
        raise InputError(f"{source.name} has no row with a label.")
    groups = _assign_group_ids(group_parser.values) if group_column else None
    return Examples(source.name, texts, rejections, labels, label_indices, ratings, groups)


def read_texts(source: DatasetSource) -> StringArray:
    with _open_chunks(source, "train") as (first_chunk, chunks):
        return _read_chunks(source, first_chunk, chunks, ())[0]


class _ColumnParser:
    """Accumulates one column's parsed values. Parsing is memoized, because a column has few distinct values."""

    def __init__(self, name: str | None, parse_cell: Callable[[Any], Any]) -> None:
        self._name, self._parse_cell, self._cache = name, parse_cell, dict[str, Any]()
        self.values = list[Any]()

    def add_rows(self, rows: RowChunk) -> None:
        cells = to_list(rows.cells[self._name]) if self._name and self._name in rows.cells else [None] * rows.row_count
        for cell in cells:
            if (key := repr(cell)) not in self._cache:
                self._cache[key] = self._parse_cell(cell)
            self.values.append(self._cache[key])


@contextmanager
def _open_chunks(source: DatasetSource, split_name: str) -> Iterator[tuple[RowChunk, Iterator[RowChunk]]]:
    """Yield the first chunk, and an iterator over all chunks including the first."""

    def peek_first_chunk(chunks: Iterator[RowChunk]) -> tuple[RowChunk, Iterator[RowChunk]]:
        if (first_chunk := next(chunks, None)) is None:
            raise InputError(f"There are no rows in {source.name}.")
        return first_chunk, chain([first_chunk], chunks)

    if source.data is None:
        from scoreline.ingest.sql_query import ReviewQuery

        assert source.query and source.url
        with ReviewQuery(source.query, source.url, _build_column_options(source)).execute_query() as (names, pages):
            yield peek_first_chunk(RowChunk.from_values(names, page) for page in pages)
    elif is_directory_dataset(source.data):
        yield peek_first_chunk(read_directory_dataset(source.data, split_name, source.encoding))
    else:
        yield peek_first_chunk(RowFile(source.data, encoding=source.encoding).read_rows())


def _read_chunks(
    source: DatasetSource, first_chunk: RowChunk, chunks: Iterable[RowChunk], parsers: Sequence[_ColumnParser]
) -> tuple[StringArray, dict[int, Rejection]]:
    """Return the model inputs and the rejections, and pass every chunk to each of `parsers`."""
    columns = first_chunk.choose_columns(_build_column_options(source), source.name)
    data = bytearray()  # grows in place, which avoids a second copy of the texts
    lengths, rejections, row_offset = [], dict[int, Rejection](), 0
    for rows in chunks:
        for rejection in rows.rejections.values():
            if rejection.reason != Reason.TOO_LONG:
                raise InputError(f"{source.name} has a malformed row: {rejection.detail}.")
        reviews = rows.to_reviews(columns)
        texts, chunk_rejections = reviews.build_input_texts(), reviews.decode_rejections()
        if chunk_rejections:
            texts = StringArray.from_bytes(
                [b"" if row in chunk_rejections else text for row, text in enumerate(texts.tolist())]
            )
        data += texts.data.data
        lengths.append(texts.lengths)
        rejections.update({row_offset + row: rejection for row, rejection in chunk_rejections.items()})
        row_offset += rows.row_count
        for parser in parsers:
            parser.add_rows(rows)
    return StringArray.from_lengths(np.frombuffer(data, np.uint8), np.concatenate(lengths)), rejections


def _build_column_options(source: DatasetSource) -> ColumnOptions:
    return ColumnOptions(text=source.text_column, id="", title=source.title_column)


def _find_column(
    names: Sequence[str], requested_name: str | None, default_names: Sequence[str], source: DatasetSource
) -> str | None:
    """Find `requested_name`, or else the first of `default_names`, in `names`. Matching ignores case."""
    if requested_name in names:
        return requested_name
    name_by_lowercase = {name.strip().lower(): name for name in names}
    candidates = [requested_name.lower()] if requested_name else default_names
    column = next((name_by_lowercase[name] for name in candidates if name in name_by_lowercase), None)
    if requested_name and column is None:
        raise InputError(
            f'{source.name} has no column called "{requested_name}". Its non-text columns are {format_names(names)}.'
        )
    return column


def _build_no_labels_error(source: DatasetSource, names: Sequence[str]) -> InputError:
    return InputError(
        f"{source.name} has no column of labels or of numeric ratings. Its columns are {format_names(names)}.\n"
        "Choose one with --label-column or --rating-column."
    )


def _assign_group_ids(groups: Sequence[str | None]) -> NDArray[np.int64]:
    """Use the index of each group's first row as its id. A row with no group forms its own group."""
    first_row_by_group = dict[object, int]()
    return np.array([first_row_by_group.setdefault(group or row, row) for row, group in enumerate(groups)], np.int64)
