"""A job's scores and rejections, as named tuples or as a table."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from scoreline.db.database import Database
from scoreline.db.jobs import Status
from scoreline.db.results import FIELDS, JSON_FIELDS, Page, decode_json_column, iterate_pages

if TYPE_CHECKING:
    import pyarrow as pa

# The columns that are appended to an annotated copy of an input file, with the prefix `scoreline_`.
SCORE_FIELDS = ("label", "probability", "p_positive", "probabilities", "truncated", "reason")
# The other fields are strings.
_ARROW_TYPES = {"position": "int64", "probability": "float64", "p_positive": "float64", "truncated": "bool"}


class Result(NamedTuple):
    """One review's score or, if `reason` is set, its rejection."""

    position: int  # in the job's input, from 1
    review_id: str
    label: str | None
    probability: float | None
    p_positive: float | None
    probabilities: dict[str, float] | None
    truncated: bool
    reason: str | None
    detail: str | None
    metadata: dict[str, Any] | None
    text: str | None
    model_id: str


def convert_page_to_results(page: Page) -> Iterator[Result]:
    """Convert a columnar `page` that has every field of `Result` to rows."""
    columns = (decode_json_column(column) if name in JSON_FIELDS else column for name, column in page.items())
    return map(Result._make, zip(*columns, strict=True))


def build_arrow_schema(fields: Sequence[str] = FIELDS) -> pa.Schema:
    """Return the schema of the result columns `fields`. JSON columns are strings, marked in their metadata."""
    import pyarrow as pa

    from scoreline.files.arrow_conversion import JSON_MARKER

    return pa.schema(
        pa.field(name, _ARROW_TYPES.get(name, "string"), metadata=JSON_MARKER if name in JSON_FIELDS else None)
        for name in fields
    )


def _build_arrow_column(values: Sequence[Any], field: str) -> pa.Array:
    """Build the column from buffers, because `pyarrow.array` imports pandas if it is installed."""
    import pyarrow as pa

    from scoreline.files.arrow_conversion import build_string_array

    if field not in _ARROW_TYPES:
        return build_string_array(values)
    numbers = np.array(values, _ARROW_TYPES[field])  # None becomes NaN
    data = np.packbits(numbers, bitorder="little") if numbers.dtype == bool else numbers
    validity_bitmap = np.packbits(numbers == numbers, bitorder="little")  # NaN becomes null
    buffers = [pa.py_buffer(validity_bitmap), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.type_for_alias(_ARROW_TYPES[field]), len(values), buffers)


class Results:
    """A job's results in input order. Each iteration queries the database again, one page at a time."""

    def __init__(self, database: Database, status: Status) -> None:
        self._database, self._status = database, status

    def __iter__(self) -> Iterator[Result]:
        return chain.from_iterable(map(convert_page_to_results, self._read_pages(FIELDS)))

    def __len__(self) -> int:
        return self._status.scored + self._status.rejected

    def __repr__(self) -> str:
        return f"<{len(self):,} results of job {self._status.id}>"

    def iterate_batches(self, fields: Sequence[str] = FIELDS) -> Iterator[pa.RecordBatch]:
        """Yield Arrow record batches of the columns `fields`, with `probabilities` and `metadata` as JSON text."""
        import pyarrow as pa

        schema = build_arrow_schema(fields)
        for page in self._read_pages(fields):
            yield pa.record_batch(list(map(_build_arrow_column, page.values(), fields, strict=False)), schema=schema)

    def to_arrow(self) -> pa.Table:
        import pyarrow as pa

        return pa.Table.from_batches(self.iterate_batches(), build_arrow_schema())

    def to_pandas(self) -> Any:
        return self.to_arrow().to_pandas()

    def to_polars(self) -> Any:
        import polars

        return polars.from_arrow(self.to_arrow())

    def _read_pages(self, fields: Sequence[str]) -> Iterator[Page]:
        return iterate_pages(self._database, self._status.id, self._status.submitted, fields)
