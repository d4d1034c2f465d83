"""Int8 matrix multiplication, with one quantization scale per block of each row.

Within a block, a dot product uses two int16 accumulators, which take alternate pairs of items. The scales limit the L2
norm of each accumulator's items to `_MAX_NORM`, so by the Cauchy-Schwarz inequality no input can overflow one.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from scoreline.jit import compile_helper, compile_kernel
from scoreline.scoring.encoder import simd
from scoreline.scoring.encoder.simd import LANES, ROUNDING_BIAS, add_products, load_floats, multiply_add, store_vector

FloatArray = NDArray[np.float32]

# A larger block lowers precision, and a smaller one is slower.
BLOCK_SIZE = 256
# Maximum quantized magnitude of each operand: the sum of two products must fit int16. The left operand is offset by a
# zero point to be unsigned.
_LEFT_MAX, _RIGHT_MAX, _LEFT_ZERO_POINT = 127, 64, 128
_LEFT_ZERO_POINTS = np.full(4, _LEFT_ZERO_POINT, np.uint8)
# Rounding can add sqrt(128) / 2 to this norm, and the square of that sum is below 2**15.
_MAX_NORM = 175
# Rows per panel of the left operand: the most whose accumulators fit the AVX2 registers.
PANEL_ROWS = 6
# Right-operand panels that stay in the CPU cache during one pass over the left operand.
_CACHED_PANEL_COUNT = 4


class QuantizedMatrix(NamedTuple):
    """A matmul operand, packed in access order. Scales are per row, so tokens do not affect each other."""

    data: NDArray[np.uint8]  # [panels, depth / 4 × panel_height × 4]
    scales: FloatArray  # [panels, blocks × panel_height]
    # Right operand only, [panels, blocks × panel_height × 2]: accumulator values that cancel the left zero point.
    initial_sums: NDArray[np.int16]
    panel_height: int  # rows per panel
    block_size: int


def allocate_aligned(row_count: int, width: int, dtype: Any = np.float32) -> NDArray[Any]:
    """Return an uninitialized array that is aligned to a 64-byte cache line."""
    byte_count = row_count * width * np.dtype(dtype).itemsize
    buffer = np.empty(byte_count + 64, np.uint8)
    return np.reshape(buffer[-buffer.ctypes.data % 64 :][:byte_count].view(dtype), (row_count, width))


def allocate_quantized(panel_height: int, row_count: int, depth: int, block_size: int = BLOCK_SIZE) -> QuantizedMatrix:
    """`panel_height` is `PANEL_ROWS` for a left operand, and `LANES` for a right operand."""
    panel_count, scale_count = -(-row_count // panel_height), -(-depth // block_size) * panel_height
    initial_sums = allocate_aligned(panel_count, 2 * scale_count * (panel_height == LANES), np.int16)
    return QuantizedMatrix(
        allocate_aligned(panel_count, depth * panel_height, np.uint8),
        np.zeros((panel_count, scale_count), np.float32),
        initial_sums,
        panel_height,
        block_size,
    )


@compile_kernel
def quantize_rows(values: FloatArray, out: QuantizedMatrix) -> None:
    """Quantize `values` into `out`. Each row must be contiguous, with a length that is a multiple of 16."""
    for panel, start in enumerate(range(0, len(values), out.panel_height)):
        quantize_panel(values[start : start + out.panel_height], out, panel)


@compile_helper
def quantize_panel(values: FloatArray, out: QuantizedMatrix, panel: int) -> None:
    data, scales, depth = out.data[panel], out.scales[panel], values.shape[1]
    max_magnitude, zero_point = (_RIGHT_MAX, 0) if out.panel_height == LANES else (_LEFT_MAX, _LEFT_ZERO_POINT)
    start = scale_offset = 0
    while start < depth:
        stop = min(start + out.block_size, depth)
        for row in range(len(values)):
            scales[np.uint64(scale_offset + row)] = _compute_scale(values[row], start, stop, max_magnitude)
        for row in range(len(values)):
            inverse_scale, index = np.float32(1) / scales[np.uint64(scale_offset + row)], start
            while index < stop:
                biased_integers = multiply_add(
                    load_floats(values[row], index), inverse_scale, ROUNDING_BIAS + zero_point
                )
                simd.scatter_bytes(data, index * out.panel_height + 4 * row, 4 * out.panel_height, biased_integers)
                index += LANES
        if out.panel_height == LANES:
            sums = simd.create_zero_shorts()
            for index in range(start, stop, 4):
                sums = add_products(sums, _LEFT_ZERO_POINTS, 0, simd.load_bytes(data, index * LANES))
            store_vector(out.initial_sums[panel], 2 * scale_offset, simd.negate_shorts(sums))
        start, scale_offset = stop, scale_offset + out.panel_height


@compile_helper
def _compute_scale(values: FloatArray, index: int, stop: int, max_magnitude: int) -> Any:
    maxima = squares = simd.broadcast_float(1e-24)
    while index < stop:
        vector = load_floats(values, index)
        maxima, squares = simd.select_max(simd.compute_abs(vector), maxima), multiply_add(vector, vector, squares)
        index += LANES
    first, second, third, fourth = simd.reduce_to_four_sums(squares)
    norm = np.sqrt(max(first + second, third + fourth))
    return max(simd.reduce_max(maxima) * np.float32(1 / max_magnitude), norm * np.float32(1 / _MAX_NORM))


@compile_kernel
def multiply_matrices(
    left: QuantizedMatrix, right: QuantizedMatrix, depth: int, biases: FloatArray, out: FloatArray
) -> None:
    """Fill `out`, whose width is a multiple of 16, with `left @ right.T + biases`."""
    left_panel_count, panel_count = -(-len(out) // PANEL_ROWS), out.shape[1] // LANES
    for first_panel in range(0, panel_count, _CACHED_PANEL_COUNT):
        # Prefetch the next panels incrementally while the current ones are in use.
        next_weights, prefetch_offset = right.data[min(first_panel + _CACHED_PANEL_COUNT, panel_count - 1)], 0
        for left_panel in range(left_panel_count):
            data = left.data[left_panel]
            scales = left.scales[left_panel]
            out_rows = out[left_panel * PANEL_ROWS : left_panel * PANEL_ROWS + PANEL_ROWS]
            # Unsigned, so that numba omits its check for negative indices.
            for right_panel in range(
                np.uint64(first_panel), np.uint64(min(first_panel + _CACHED_PANEL_COUNT, panel_count))
            ):
                weights, column = right.data[right_panel], np.int64(right_panel) * LANES
                totals = _repeat_per_row(load_floats(biases, column))
                block = index = 0
                while index < depth:
                    simd.prefetch_address(next_weights, (prefetch_offset, prefetch_offset + 64))
                    sums = _repeat_per_row(simd.load_shorts(right.initial_sums[right_panel], 2 * block * LANES))
                    stop = min(index + left.block_size, depth)
                    while True:
                        sums = add_products(
                            sums,
                            data,
                            _build_row_offsets(index * PANEL_ROWS, 4),
                            simd.load_bytes(weights, index * LANES),
                        )
                        index += 4
                        if index >= stop:
                            break
                    scale = simd.multiply_by_item(
                        load_floats(right.scales[right_panel], block * LANES),
                        scales,
                        _build_row_offsets(block * PANEL_ROWS, 1),
                    )
                    totals = multiply_add(simd.sum_adjacent_pairs(sums), scale, totals)
                    block, prefetch_offset = block + 1, prefetch_offset + 128
                for index in range(PANEL_ROWS):
                    if index < len(out_rows):
                        store_vector(out_rows[index], column, totals[index])


@compile_helper
def _build_row_offsets(first: int, stride: int) -> tuple[int, ...]:
    return first, first + stride, first + 2 * stride, first + 3 * stride, first + 4 * stride, first + 5 * stride


@compile_helper
def _repeat_per_row(value: Any) -> tuple[Any, ...]:
    return value, value, value, value, value, value
