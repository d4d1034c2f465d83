"""Load an encoder's weights from `encoder.npz`, in the memory layout that the kernels read."""

from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from scoreline.scoring.arrays import Arrays, open_arrays, validate_array
from scoreline.scoring.encoder.attention import QUERY_TILE_ROWS
from scoreline.scoring.encoder.matmul import FloatArray, QuantizedMatrix, allocate_quantized, quantize_rows
from scoreline.scoring.encoder.simd import LANES
from scoreline_schema.manifest import Encoder


class QuantizedLinear(NamedTuple):
    """A quantized linear layer. The fields are the `right`, `depth` and `biases` arguments of `multiply_matrices`."""

    quantized: QuantizedMatrix
    depth: int
    biases: FloatArray

    @classmethod
    def from_floats(cls, weights: FloatArray, biases: FloatArray) -> Self:
        """Quantize `weights`, which has shape [outputs, inputs]."""
        quantize_rows(np.ascontiguousarray(weights), quantized := allocate_quantized(LANES, *weights.shape))
        return cls(quantized, weights.shape[1], biases)

    @classmethod
    def from_arrays(cls, arrays: Arrays, name: str, row_count: int, depth: int) -> Self:
        matrix = cls(allocate_quantized(LANES, row_count, depth), depth, np.empty(row_count, np.float32))
        for key, array in matrix.to_arrays(name).items():
            array[:] = validate_array(arrays[key], array.dtype.type, array.shape)
        return matrix

    def to_arrays(self, name: str) -> Arrays:
        """Return the arrays by npz key. The key suffixes are a stored format."""
        suffixed_arrays = zip(("bytes", "scales", "starts", "biases"), (*self.quantized[:3], self.biases), strict=True)
        return {f"{name}_{suffix}": np.asarray(array) for suffix, array in suffixed_arrays}


class LayerWeights(NamedTuple):
    """The field names are npz key prefixes, so they must not change."""

    queries: QuantizedLinear
    keys: QuantizedLinear  # transposed in the last layer
    values: QuantizedLinear
    mix: QuantizedLinear  # the attention output projection
    up: QuantizedLinear  # the feed-forward input projection
    down: QuantizedLinear  # the feed-forward output projection
    norms: FloatArray  # [2, 2, width]: the attention and output layer norms, each as weights and biases


class EncoderWeights(NamedTuple):
    """Embedding rows have zero mean, so that layer normalization only scales the sum of a word and a position."""

    settings: Encoder
    word_embeddings: NDArray[np.int8]
    word_scales: FloatArray
    position_embeddings: FloatArray
    embedding_norm: FloatArray
    layers: list[LayerWeights]

    @classmethod
    def from_directory(cls, directory: Path, settings: Encoder, window_size: int) -> Self:
        width, inner_width = settings.width, settings.inner_width
        with open_arrays(directory / settings.file) as arrays:
            if not supports_dimensions(width, inner_width, settings.heads, settings.layers):
                raise ValueError(
                    f"unsupported dimensions: width={width} must be a multiple of {LANES} × heads={settings.heads}, "
                    f"inner_width={inner_width} a multiple of {LANES}, heads at most {QUERY_TILE_ROWS}, "
                    f"and layers={settings.layers} at least 2"
                )
            shapes = [(width, width)] * 4 + [(inner_width, width), (width, inner_width)]
            layers = []
            for layer_index in range(settings.layers):
                named_shapes = zip(LayerWeights._fields, shapes, strict=False)
                queries, keys, values, mix, up, down = (
                    QuantizedLinear.from_arrays(arrays, f"{name}_{layer_index}", *shape) for name, shape in named_shapes
                )
                norms = validate_array(arrays[f"norms_{layer_index}"], np.float32, (2, 2, width))
                layers.append(LayerWeights(queries, keys, values, mix, up, down, norms))
            word_count = arrays["word_scales"].size
            return cls(
                settings,
                validate_array(arrays["words"], np.int8, (word_count, width)),
                validate_array(arrays["word_scales"], np.float32, (word_count, 1)),
                validate_array(arrays["positions"], np.float32, (window_size, width)),
                validate_array(arrays["norm"], np.float32, (2, width)),
                layers,
            )


def supports_dimensions(width: int, inner_width: int, head_count: int, layer_count: int) -> bool:
    """Return whether the kernels support an encoder with these dimensions."""
    return (
        width % (head_count * LANES) == 0
        and inner_width % LANES == 0
        and head_count <= QUERY_TILE_ROWS
        and layer_count > 1
    )
