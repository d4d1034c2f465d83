"""Multi-head attention within one window, computed one head at a time."""

import math
from typing import Any, NamedTuple

import numpy as np

from scoreline.jit import compile_helper, compile_kernel
from scoreline.scoring.encoder import simd
from scoreline.scoring.encoder.elementwise import compute_exp2
from scoreline.scoring.encoder.matmul import (
    PANEL_ROWS,
    FloatArray,
    QuantizedMatrix,
    allocate_aligned,
    allocate_quantized,
    multiply_matrices,
    quantize_rows,
)
from scoreline.scoring.encoder.simd import LANES, load_floats, store_vector

# Quantization block size. It is small because one dominant attention weight lowers the precision of its whole block.
_BLOCK_SIZE = 128
# The scores of this many queries fit the CPU cache. Also the maximum query count of `compute_mean_attention`.
QUERY_TILE_ROWS = 8 * PANEL_ROWS
_LOG2_E = math.log2(math.e)


class Workspace(NamedTuple):
    """Scratch buffers of `apply_attention`, reused for each head."""

    means: FloatArray  # the mean value vector, across all heads
    keys: QuantizedMatrix
    transposed_values: FloatArray
    values: QuantizedMatrix
    queries: QuantizedMatrix
    scores: FloatArray
    sums: FloatArray
    attention_weights: QuantizedMatrix
    zero_biases: FloatArray


def allocate_workspace(window_size: int, width: int, head_count: int) -> Workspace:
    token_capacity = (window_size // LANES + 2) * LANES  # a power-of-two row stride causes cache conflicts
    return Workspace(
        means=np.empty(width, np.float32),
        keys=allocate_quantized(LANES, token_capacity, width // head_count),
        transposed_values=allocate_aligned(width // head_count, token_capacity),
        values=allocate_quantized(LANES, width // head_count, token_capacity, _BLOCK_SIZE),
        queries=allocate_quantized(PANEL_ROWS, QUERY_TILE_ROWS, width // head_count),
        scores=allocate_aligned(QUERY_TILE_ROWS, token_capacity),
        sums=np.empty(QUERY_TILE_ROWS, np.float32),
        attention_weights=allocate_quantized(PANEL_ROWS, QUERY_TILE_ROWS, token_capacity, _BLOCK_SIZE),
        zero_biases=np.zeros(token_capacity, np.float32),
    )


@compile_kernel
def apply_attention(
    queries: FloatArray, keys: FloatArray, values: FloatArray, scale: float, workspace: Workspace
) -> None:
    """Overwrite `queries` with the attention output. `scale` multiplies the attention scores.

    Values are centered and their mean is added back, which compensates for attention weights that quantize to zero.
    """
    head_width, key_count = len(workspace.transposed_values), len(keys)
    padded_count = -(-key_count // LANES) * LANES
    _compute_column_means(values, workspace.means)
    for head_start in range(0, queries.shape[1], head_width):
        head_columns = slice(head_start, head_start + head_width)
        quantize_rows(keys[:, head_columns], workspace.keys)
        _center_and_transpose(values[:, head_columns], workspace.means[head_columns], workspace.transposed_values)
        quantize_rows(workspace.transposed_values[:, :padded_count], workspace.values)
        for start in range(0, len(queries), QUERY_TILE_ROWS):
            query_tile = queries[start : start + QUERY_TILE_ROWS, head_columns]
            _score_query_tile(query_tile, key_count, scale, workspace)
            quantize_rows(workspace.scores[: len(query_tile), :padded_count], workspace.attention_weights)
            for row in range(len(query_tile)):
                for index in range(row % PANEL_ROWS, -(-padded_count // _BLOCK_SIZE) * PANEL_ROWS, PANEL_ROWS):
                    workspace.attention_weights.scales[row // PANEL_ROWS, index] /= workspace.sums[row]
            multiply_matrices(
                workspace.attention_weights, workspace.values, padded_count, workspace.means[head_columns], query_tile
            )


def compute_mean_attention(queries: FloatArray, keys: FloatArray, scale: float, workspace: Workspace) -> FloatArray:
    """Return each key's attention weight, averaged over `queries`."""
    _score_keys(queries, keys, scale, workspace)
    mean_weights: FloatArray = (
        workspace.scores[: len(queries), : len(keys)] / workspace.sums[: len(queries), None]
    ).mean(axis=0)
    return mean_weights


@compile_kernel
def _score_keys(queries: FloatArray, keys: FloatArray, scale: float, workspace: Workspace) -> None:
    quantize_rows(keys, workspace.keys)
    _score_query_tile(queries, len(keys), scale, workspace)


@compile_helper
def _score_query_tile(query_tile: FloatArray, key_count: int, scale: float, workspace: Workspace) -> None:
    """Write softmax numerators over `key_count` keys to `workspace.scores`, and denominators to `workspace.sums`."""
    padded_count = -(-key_count // LANES) * LANES
    quantize_rows(query_tile, workspace.queries)
    multiply_matrices(
        workspace.queries,
        workspace.keys,
        query_tile.shape[1],
        workspace.zero_biases,
        workspace.scores[: len(query_tile), :padded_count],
    )
    for row in range(len(query_tile)):
        workspace.sums[row] = _exponentiate_scores(
            workspace.scores[row][:padded_count], key_count, np.float32(scale * _LOG2_E)
        )


@compile_helper
def _compute_column_means(rows: FloatArray, means: FloatArray) -> None:
    for index in range(0, len(means), LANES):
        store_vector(means, index, simd.broadcast_float(0.0))
    reciprocal = np.float32(1 / len(rows))
    for row in range(len(rows)):
        for index in range(0, len(means), LANES):
            store_vector(
                means, index, simd.multiply_add(load_floats(rows[row], index), reciprocal, load_floats(means, index))
            )


@compile_helper
def _center_and_transpose(rows: FloatArray, means: FloatArray, columns: FloatArray) -> None:
    """Write `rows - means` to `columns`, transposed and followed by zero padding."""
    for start in range(0, len(rows), LANES):
        row_tile = rows[start : start + LANES]
        for column in range(len(columns)):
            out, mean = columns[column][start:], means[column]
            for row in range(LANES):
                out[row] = row_tile[min(row, len(row_tile) - 1), column] - mean
    for column in range(len(columns)):
        store_vector(columns[column], len(rows), simd.broadcast_float(0.0))


@compile_helper
def _exponentiate_scores(scores: FloatArray, key_count: int, scale: np.float32) -> Any:
    """Replace the first `key_count` scores with their softmax numerators, and return the denominator."""
    maxima, sums = simd.broadcast_float(-np.inf), simd.broadcast_float(0.0)
    store_vector(scores, key_count, maxima)
    for index in range(0, len(scores), LANES):
        maxima = simd.select_max(load_floats(scores, index), maxima)
    shift = -scale * simd.reduce_max(maxima)
    for index in range(0, len(scores), LANES):
        exponentials = compute_exp2(simd.multiply_add(load_floats(scores, index), scale, shift))
        store_vector(scores, index, exponentials)
        sums = sums + exponentials
    return simd.reduce_sum(sums)
