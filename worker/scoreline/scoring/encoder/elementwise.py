"""Per-token operations between matmuls. Activation and layer norm also quantize their output for the next matmul."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scoreline.jit import compile_helper, compile_kernel
from scoreline.scoring.encoder import simd
from scoreline.scoring.encoder.matmul import PANEL_ROWS, FloatArray, QuantizedMatrix, quantize_panel
from scoreline.scoring.encoder.simd import LANES, ROUNDING_BIAS, load_floats, multiply_add, store_vector

IndexArray = NDArray[np.int64]

# With a lower exponent, the result's square would be subnormal, which is slow on some CPUs.
_MIN_EXPONENT = -40.0
# The tanh approximation of GELU, within 0.0005 of the exact form: x / (1 + 2 ** (x * (a + b * x * x))).
_GELU_LINEAR = -2 * math.sqrt(2 / math.pi) * math.log2(math.e)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


@compile_helper
def compute_exp2(exponents: Any) -> Any:
    """Approximate `2 ** exponents` to a relative error of 0.01%, for exponents up to 100."""
    exponents = simd.select_max(_MIN_EXPONENT, exponents)
    biased_integers = exponents + ROUNDING_BIAS
    fraction = exponents - (biased_integers - ROUNDING_BIAS)
    polynomial = multiply_add(
        multiply_add(multiply_add(fraction, 0.05517167, 0.24261112), fraction, 0.69326099), fraction, 0.99992807
    )
    return simd.scale_by_exp2(polynomial, biased_integers)


@compile_kernel
def apply_gelu(activations: FloatArray, out: QuantizedMatrix) -> None:
    """Apply GELU to `activations` in place, and quantize the result into `out`."""
    for panel, start in enumerate(range(0, len(activations), PANEL_ROWS)):
        for values in activations[start : start + PANEL_ROWS]:
            for index in range(0, len(values), LANES):
                x = load_floats(values, index)
                exponents = simd.select_min(-_MIN_EXPONENT, x * multiply_add(x * x, _GELU_CUBIC, _GELU_LINEAR))
                store_vector(values, index, x / (compute_exp2(exponents) + 1.0))
        quantize_panel(activations[start : start + PANEL_ROWS], out, panel)


@compile_kernel
def add_and_normalize(
    states: FloatArray,
    updates: FloatArray,
    norm: FloatArray,
    epsilon: float,
    out: QuantizedMatrix,
    inverse_stds: FloatArray,
) -> None:
    """Set `states` to the layer norm of `states + updates`, and quantize the result into `out`.

    `norm` has a row of weights and a row of biases. `inverse_stds` receives 1 / each token's standard deviation.
    """
    for panel, start in enumerate(range(0, len(states), PANEL_ROWS)):
        for row in range(start, min(start + PANEL_ROWS, len(states))):
            inverse_stds[row] = _normalize_row(states[row], updates[row], norm, epsilon)
        quantize_panel(states[start : start + PANEL_ROWS], out, panel)


@compile_helper
def _normalize_row(values: FloatArray, update: FloatArray, norm: FloatArray, epsilon: float) -> float:
    sums = squares = simd.broadcast_float(0.0)
    for index in range(0, len(values), LANES):
        x = load_floats(values, index) + load_floats(update, index)
        store_vector(values, index, x)
        sums, squares = sums + x, multiply_add(x, x, squares)
    mean = simd.reduce_sum(sums) / len(values)
    inverse_std = 1 / math.sqrt(max(simd.reduce_sum(squares) / len(values) - mean * mean, 0.0) + epsilon)
    for index in range(0, len(values), LANES):
        store_vector(
            values,
            index,
            multiply_add(
                (load_floats(values, index) - mean) * inverse_std,
                load_floats(norm[0], index),
                load_floats(norm[1], index),
            ),
        )
    return inverse_std


@compile_kernel
def combine_projections(
    word_projections: FloatArray,
    word_indices: IndexArray,
    position_projections: FloatArray,
    positions: IndexArray,
    inverse_stds: FloatArray,
    biases: FloatArray,
    out: FloatArray,
) -> None:
    """Write each token's `(word projection + position projection) * inverse_std + biases` to a row of `out`."""
    for row in range(len(word_indices)):
        word, position = word_projections[word_indices[row]], position_projections[positions[row]]
        for index in range(0, out.shape[1], LANES):
            store_vector(
                out[row],
                index,
                multiply_add(
                    load_floats(word, index) + load_floats(position, index),
                    inverse_stds[row],
                    load_floats(biases, index),
                ),
            )
