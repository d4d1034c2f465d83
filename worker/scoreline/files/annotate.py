"""Write the input's rows with the result columns appended."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count
from pathlib import Path

import pyarrow as pa

from scoreline.errors import InputError
from scoreline.files.arrow_conversion import infer_schema, to_record_batch
from scoreline.files.review_file import ReviewFile
from scoreline.files.writers import check_output, write_results


def write_annotated_rows(
    source: ReviewFile,
    results: Iterable[pa.RecordBatch],
    path: Path | str,
    format: str | None = None,
    raw: bool = False,
) -> None:
    """Write each row of `source` with the corresponding row of `results`, whose columns get the prefix `scoreline_`."""
    format = check_output(path, format)
    input_schema = infer_schema(source.read_rows(), format)
    result_batches = iter(results)
    result_fields = []
    if (first_batch := next(result_batches, None)) is not None:
        result_fields = _prefix_result_fields(first_batch.schema, input_schema.names)
        result_batches = chain([first_batch], result_batches)
    output_schema = pa.schema([*input_schema, *result_fields])
    write_results(path, _join_results(source, input_schema, result_batches, output_schema), output_schema, format, raw)


def _prefix_result_fields(result_schema: pa.Schema, input_names: Sequence[str]) -> list[pa.Field]:
    """Rename `label` to `scoreline_label`. If any name collides with an input column, all get the suffix `_2`, `_3`…"""
    used_names = {name.casefold() for name in input_names}
    suffix = next(
        candidate
        for candidate in chain([""], (f"_{number}" for number in count(2)))
        if used_names.isdisjoint(f"scoreline_{name}{candidate}" for name in result_schema.names)
    )
    return [field.with_name(f"scoreline_{field.name}{suffix}") for field in result_schema]


def _join_results(
    source: ReviewFile, input_schema: pa.Schema, results: Iterable[pa.RecordBatch], output_schema: pa.Schema
) -> Iterator[pa.RecordBatch]:
    """Join input rows (left) and results (right) by position. Their batch boundaries may differ."""
    count_mismatch = InputError(
        f"{source.name} does not have one row for each result. If it was modified during scoring, score it again."
    )
    result_batches = filter(len, results)
    right: pa.RecordBatch = ()
    for chunk in source.read_rows():
        left = to_record_batch(chunk, input_schema)
        while len(left):
            if not len(right) and (right := next(result_batches, None)) is None:
                raise count_mismatch
            row_count = min(len(left), len(right))
            columns = [*left[:row_count].columns, *right[:row_count].columns]
            yield pa.RecordBatch.from_arrays(columns, schema=output_schema)
            left, right = left[row_count:], right[row_count:]
    source.check_unchanged()
    if len(right) or next(result_batches, None) is not None:
        raise count_mismatch
