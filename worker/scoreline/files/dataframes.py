"""Read reviews from pandas, polars and Arrow tables. Importing this module imports none of those libraries."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from scoreline.files.columns import ColumnOptions, deduplicate_names
from scoreline.files.rows import CHUNK_BYTES, CHUNK_ROWS, ColumnValues, RowChunk
from scoreline_schema.review import Reviews

_DATAFRAME_TYPES = {
    "pandas.DataFrame",
    "polars.DataFrame",
    "pyarrow.Table",
    "pyarrow.RecordBatch",
    "pyarrow.RecordBatchReader",
}
_DEFAULT_OPTIONS = ColumnOptions()


def is_dataframe(value: object) -> bool:
    return _get_dataframe_type(value) is not None


def read_dataframe_reviews(dataframe: Any, options: ColumnOptions = _DEFAULT_OPTIONS) -> Iterator[Reviews]:
    """Return an iterator over the rows as reviews. A missing or ambiguous column raises before iteration starts."""
    is_pandas = _get_dataframe_type(dataframe) == "pandas.DataFrame"
    chunks = _read_pandas_rows(dataframe) if is_pandas else _read_arrow_rows(dataframe)
    first_chunk = next(chunks)
    columns = first_chunk.choose_columns(options, "The table")
    return (chunk.to_reviews(columns) for chunk in chain([first_chunk], chunks) if chunk.row_count)


def _get_dataframe_type(value: object) -> str | None:
    """Return the entry of `_DATAFRAME_TYPES` that `value` is an instance of, if any."""
    type_names = (f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in type(value).__mro__)
    return next((name for name in type_names if name in _DATAFRAME_TYPES), None)


def _read_arrow_rows(dataframe: Any) -> Iterator[RowChunk]:
    import pyarrow as pa

    reader = pa.RecordBatchReader.from_stream(dataframe)
    is_empty = True
    for batch in filter(len, reader):
        is_empty = False
        rows_per_chunk = 1 + 2 * CHUNK_BYTES * len(batch) // max(batch.nbytes, 1)
        for start in range(0, len(batch), rows_per_chunk):
            yield RowChunk.from_arrow(batch.slice(start, rows_per_chunk))
    if is_empty:
        yield RowChunk.from_values(reader.schema.names, [])


def _read_pandas_rows(dataframe: Any) -> Iterator[RowChunk]:
    if any(name is not None and name not in dataframe.columns for name in dataframe.index.names):
        dataframe = dataframe.reset_index(allow_duplicates=True)  # a named index, such as "id", counts as a column
    names = deduplicate_names(map(str, dataframe.columns))
    series_by_name = dict(zip(names, (series for _, series in dataframe.items()), strict=True))
    for start in range(0, max(len(dataframe), 1), CHUNK_ROWS):
        stop = min(start + CHUNK_ROWS, len(dataframe))
        yield RowChunk(_LazyPandasSlice(series_by_name, start, stop), stop - start)


class _LazyPandasSlice(dict[str, Any]):
    """The rows `start:stop` of pandas columns. A column is converted only when it is accessed."""

    def __init__(self, series_by_name: dict[str, Any], start: int, stop: int) -> None:
        super().__init__(series_by_name)
        self._row_slice = slice(start, stop)

    def __getitem__(self, name: str) -> ColumnValues:
        import pyarrow as pa

        series = super().__getitem__(name).iloc[self._row_slice]
        # For one value of another type, Arrow would coerce that value or fail on the whole object column.
        if series.dtype.kind == "O" and getattr(series.dtype, "storage", None) != "pyarrow":
            null_mask = series.isna().tolist()
            return [None if is_null else value for value, is_null in zip(series.tolist(), null_mask, strict=True)]
        array = pa.array(series)
        return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
