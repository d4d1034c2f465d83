"""PostgreSQL's binary COPY format, in which no byte of a value needs escaping.

A row is its number of fields (int16), then each field's length (int32; -1 for NULL) and bytes, all big-endian.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from scoreline.jit import compile_kernel
from scoreline_schema.string_array import StringArray

_HEADER = np.frombuffer(b"PGCOPY\n\xff\r\n\0" + bytes(8), np.uint8)


def encode_rows(columns: Sequence[tuple[StringArray, bool]]) -> NDArray[np.uint8]:
    """Interleave `columns` into rows. Each is (values, is_jsonb); a jsonb value starts with a version byte."""
    starts = np.sum([column.offsets for column, _ in columns], axis=0)
    starts = starts + np.arange(len(starts)) * (2 + 4 * len(columns)) + len(_HEADER)
    for column, is_jsonb in columns:
        if is_jsonb:
            starts[1:] += np.cumsum(column.lengths > 0)
    buffer = np.empty(starts[-1] + 2, np.uint8)
    buffer[: len(_HEADER)], buffer[-2:] = _HEADER, 0xFF
    buffer[starts[:-1]], buffer[starts[:-1] + 1] = divmod(len(columns), 256)
    cursors = starts[:-1] + 2
    for column, is_jsonb in columns:
        _write_fields(buffer, cursors, column.data, column.offsets, int(is_jsonb))
    return buffer


@compile_kernel
def _write_fields(
    buffer: NDArray[np.uint8],
    cursors: NDArray[np.int64],
    data: NDArray[np.uint8],
    offsets: NDArray[np.int64],
    prefix_size: int,
) -> None:
    """Write one field of each row at that row's cursor, and advance the cursors."""
    for row in range(len(cursors)):
        cursor, start, size = cursors[row], offsets[row], offsets[row + 1] - offsets[row]
        length = size + prefix_size if size else -1
        for byte in range(4):
            buffer[cursor + byte] = (length >> (24 - 8 * byte)) & 0xFF
        cursor += 4
        if size and prefix_size:
            buffer[cursor] = 1
            cursor += 1
        for byte in range(size):
            # Unsigned indices skip numba's check for negative indices.
            buffer[np.uint64(cursor + byte)] = data[np.uint64(start + byte)]
        cursors[row] = cursor + size
