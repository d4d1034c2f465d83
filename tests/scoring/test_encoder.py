"""The int8 kernels, compared with NumPy."""

import math

import numpy as np
import pytest

from scoreline.scoring.encoder import attention, elementwise
from scoreline.scoring.encoder.forward import ForwardPass
from scoreline.scoring.encoder.matmul import PANEL_ROWS, allocate_quantized, multiply_matrices, quantize_rows
from scoreline.scoring.encoder.weights import EncoderWeights, LayerWeights, QuantizedLinear
from scoreline_schema.manifest import Encoder


def multiply_quantized(left, right):
    """Return `left @ right.T`, and check that the NaN guard rows around the output are not overwritten."""
    quantize_rows(left, quantized := allocate_quantized(PANEL_ROWS, *left.shape))
    out = np.full((len(left) + 2, len(right)), np.nan, np.float32)
    multiply_matrices(quantized, *QuantizedLinear.from_floats(right, np.zeros(len(right), np.float32)), out[1:-1])
    assert np.isnan(out[[0, -1]]).all()
    return out[1:-1]


@pytest.mark.parametrize("seed", range(20))
def test_matmul_is_accurate_for_any_shape_and_scale(seed):
    rng = np.random.default_rng(seed)
    rows, depth, columns = rng.integers(1, 30), 16 * rng.integers(1, 50), 16 * rng.integers(1, 12)
    left, right = (
        np.float32(rng.standard_t(4, (count, depth)) * 10 ** rng.uniform(-4, 4, (count, 1)))
        for count in (rows, columns)
    )
    typical_magnitudes = np.outer(*(np.linalg.norm(side, axis=1) for side in (left, right))) / math.sqrt(depth)
    assert (np.abs(multiply_quantized(left, right) - left @ right.T) / typical_magnitudes).max() < 0.2


def test_worst_case_accumulators_do_not_overflow():
    """The dot product of a row with itself or its negation attains the Cauchy-Schwarz bound."""
    rng, indices = np.random.default_rng(0), np.arange(1_024)
    rows = [indices >= 0, indices % 4 < 2, indices % 256 < 2, indices % 256 < 14, indices < 0]
    rows += [rng.normal(size=1_024) * (rng.random(1_024) < density) for density in np.linspace(0.02, 1, 11)]
    rows = np.float32([*rows, *-np.float32(rows)])
    expected = rows @ rows.T
    assert (
        np.abs(multiply_quantized(rows, rows) - expected)
        <= 0.07 * np.sqrt(np.outer(expected.diagonal(), expected.diagonal()))
    ).all()


def test_attention_is_accurate_and_independent_of_previous_workspace_contents():
    rng, workspace = np.random.default_rng(0), attention.allocate_workspace(300, 96, 3)
    for count in 300, 1, 129, 16, 47:
        queries, keys, values = np.float32(rng.normal(size=(3, count, 96)))
        by_head = [array.reshape(count, 3, 32).swapaxes(0, 1) for array in (queries, keys, values)]
        exponentials = np.exp(by_head[0] @ by_head[1].swapaxes(1, 2) / 4)
        expected = (exponentials / exponentials.sum(2, keepdims=True) @ by_head[2]).swapaxes(0, 1).reshape(count, 96)
        attention.apply_attention(
            fresh_output := queries.copy(), keys, values, 1 / 4, attention.allocate_workspace(count, 96, 3)
        )
        attention.apply_attention(queries, keys, values, 1 / 4, workspace)
        assert np.array_equal(queries, fresh_output)
        assert np.abs(queries - expected).mean() < 0.01


def test_gelu_is_accurate_for_any_input_magnitude():
    inputs = np.float32([-1e20, -1e4, -40, 40, 1e4, 1e12, *np.linspace(-9, 9, 250)])
    elementwise.apply_gelu(actual := inputs[None].copy(), allocate_quantized(PANEL_ROWS, 1, 256))
    expected = [x * (1 + math.erf(x / math.sqrt(2))) / 2 for x in inputs.tolist()]
    assert (np.abs(actual[0] - expected) <= 7e-4 + 1e-7 * np.abs(inputs)).all()


def test_encoder_output_is_bit_identical_to_the_golden_values():
    """Quantization amplifies any change in the arithmetic, and stored models would then fail their sample check."""
    rng = np.random.RandomState(0)  # its stream is stable across NumPy versions

    def generate_floats(*shape):
        return np.float32(rng.randint(-1_000, 1_001, shape) / 4_096)

    def generate_layer():
        shapes = [(64, 64)] * 4 + [(288, 64), (64, 288)]
        return LayerWeights(
            *(QuantizedLinear.from_floats(generate_floats(*shape), generate_floats(shape[0])) for shape in shapes),
            generate_floats(2, 2, 64) + norm,
        )

    norm, words = np.float32([[1], [0]]), np.int8(rng.randint(-127, 128, (50, 64)))
    settings = Encoder(layers=3, heads=2, width=64, inner_width=288, epsilon=1e-12)
    embeddings = words, np.full((50, 1), 1 / 512, np.float32), generate_floats(150, 64), generate_floats(2, 64) + norm
    forward_pass = ForwardPass(EncoderWeights(settings, *embeddings, [generate_layer() for _ in range(3)]), 200)
    windows = [rng.randint(0, 50, count) for count in (150, 7)]
    actual = forward_pass.score_windows(
        windows, lambda first_states: np.float32([[1, 1e-3]]) * first_states[:, :1] ** 2
    )
    assert actual[:, 0].tolist() == [6.120358467102051, 4.824427127838135]
