"""The encoder's forward pass over concatenated windows, without padding."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from scoreline.scoring.encoder import attention, elementwise
from scoreline.scoring.encoder.matmul import (
    PANEL_ROWS,
    FloatArray,
    allocate_aligned,
    allocate_quantized,
    multiply_matrices,
    quantize_rows,
)
from scoreline.scoring.encoder.weights import EncoderWeights, LayerWeights, QuantizedLinear
from scoreline.scoring.scores import compute_logit_margin

Windows = Sequence[NDArray[np.int32]]
# Maps the final hidden states of the windows' first tokens to probabilities.
ClassifierFunction = Callable[[FloatArray], FloatArray]

# Tokens per tile: enough to amortize loading a layer's weights, and few enough to stay in the CPU cache.
_TILE_TOKENS = 100 * PANEL_ROWS
# The least-attended tokens skip the last two layers, up to this fraction of the last layer's attention mass.
_PRUNED_ATTENTION_MASS = 0.15
# Pruning can change the logit margin by about 1, so a window below the first margin is recomputed with all its tokens.
# Between the two margins the results are interpolated, so that scores are continuous.
_RECOMPUTE_MARGIN, _ACCEPT_MARGIN = 1.5, 2.0


class ForwardPass:
    """Owns scratch buffers for `token_capacity` tokens, so it is not thread-safe."""

    def __init__(self, weights: EncoderWeights, token_capacity: int) -> None:
        self._weights, settings, window_size = weights, weights.settings, len(weights.position_embeddings)
        width, inner_width = settings.width, settings.inner_width
        buffers = allocate_aligned(4 * token_capacity, width).reshape(4, token_capacity, width)
        self._states, self._queries, self._keys, self._values = buffers
        self._scratch = allocate_aligned(token_capacity, width)
        self._updates = allocate_aligned(_TILE_TOKENS, width)
        self._activations = allocate_aligned(_TILE_TOKENS, inner_width)
        self._quantized = allocate_quantized(PANEL_ROWS, _TILE_TOKENS, width)
        self._quantized_activations = allocate_quantized(PANEL_ROWS, _TILE_TOKENS, inner_width)
        self._inverse_stds = np.empty(token_capacity, np.float32)
        self._attention_scale = (width // settings.heads) ** -0.5
        self._multi_head_workspace, self._single_head_workspace = (
            attention.allocate_workspace(window_size, width, head_count) for head_count in (settings.heads, 1)
        )
        # [heads, width]: the columns that belong to each head.
        self._head_masks = np.eye(settings.heads, dtype=np.bool_).repeat(width // settings.heads, axis=1)
        first_projections = weights.layers[0][:3]
        self._unbiased_projections = [
            matrix._replace(biases=np.zeros(width, np.float32)) for matrix in first_projections
        ]
        self._position_projections = [
            self._apply_linear(weights.position_embeddings * weights.embedding_norm[0], matrix)
            for matrix in self._unbiased_projections
        ]
        self._biases = [self._apply_linear(weights.embedding_norm[1:], matrix)[0] for matrix in first_projections]

    def score_windows(self, windows: Windows, classify: ClassifierFunction) -> FloatArray:
        *early_layers, penultimate, last = self._weights.layers
        states, spans = self._embed_windows(windows), _build_spans(map(len, windows))
        for layer, next_layer in pairwise([*early_layers, penultimate]):
            self._apply_attention(self._queries, spans, spans)
            for rows in _split_into_tiles(len(states)):
                self._apply_feed_forward(layer, states[rows], self._queries[rows])
                if next_layer is not penultimate:
                    multiply_matrices(self._quantized, *next_layer.queries, self._queries[rows])
                multiply_matrices(self._quantized, *next_layer.keys, self._keys[rows])
                multiply_matrices(self._quantized, *next_layer.values, self._values[rows])
        probabilities = classify(self._run_last_layers(penultimate, last, states, spans, _PRUNED_ATTENTION_MASS))
        blend_weights = np.interp(compute_logit_margin(probabilities), (_RECOMPUTE_MARGIN, _ACCEPT_MARGIN), (1, 0))
        if len(uncertain_rows := np.flatnonzero(blend_weights)):
            unpruned = classify(
                self._run_last_layers(penultimate, last, states, [spans[index] for index in uncertain_rows], 0)
            )
            probabilities[uncertain_rows] += blend_weights[uncertain_rows, None] * (
                unpruned - probabilities[uncertain_rows]
            )
        return probabilities

    def _embed_windows(self, windows: Windows) -> FloatArray:
        """Return the embedded states, and compute the first layer's queries, keys and values.

        These are linear in the word and position embeddings, so each distinct word and position is projected once.
        """
        weights = self._weights
        ids, word_indices = np.unique(np.concatenate(windows), return_inverse=True)
        positions = np.concatenate([np.arange(len(window)) for window in windows])
        word_embeddings = np.multiply(
            weights.word_embeddings[ids], weights.word_scales[ids], out=self._values[: len(ids)]
        )
        states: FloatArray = self._states[: len(word_indices)]
        for rows in _split_into_tiles(len(states)):
            states[rows] = word_embeddings[word_indices[rows]]
            self._add_and_normalize(
                states[rows], weights.position_embeddings[positions[rows]], weights.embedding_norm, rows.start
            )
        word_embeddings *= weights.embedding_norm[0]
        for index, out in enumerate((self._queries, self._keys, self._values)):
            word_projections = self._apply_linear(word_embeddings, self._unbiased_projections[index], self._scratch)
            elementwise.combine_projections(
                word_projections,
                word_indices,
                self._position_projections[index],
                positions,
                self._inverse_stds,
                self._biases[index],
                out,
            )
        return states

    def _run_last_layers(
        self, penultimate: LayerWeights, last: LayerWeights, states: FloatArray, spans: list[slice], pruned_mass: float
    ) -> FloatArray:
        """Run the last two layers, and return the final state of each window's first token.

        The keys and values of `penultimate` must be computed already, and are preserved. In the last layer only first
        tokens have queries, so its keys and values are never materialized: each head's query is multiplied by the
        transposed key weights, and attends directly to the hidden states.
        """
        head_count, width = self._head_masks.shape
        first_states = states[[rows.start for rows in spans]]
        self._run_layer(penultimate, first_states, _build_spans([1] * len(spans)), spans)
        masked_queries = self._apply_linear(first_states, last.queries)[:, None] * self._head_masks
        queries = self._apply_linear(masked_queries.reshape(-1, width), last.keys)
        queries_by_window = list(queries.reshape(-1, head_count, width))
        kept_indices = [
            rows.start + self._select_attended_tokens(window_queries, states[rows], pruned_mass)
            for window_queries, rows in zip(queries_by_window, spans, strict=True)
        ]
        kept_spans = _build_spans(map(len, kept_indices))
        states = states.take(np.concatenate(kept_indices), 0, self._scratch[: kept_spans[-1].stop], "clip")
        self._run_layer(penultimate, states, kept_spans, spans)
        for window_queries, rows in zip(queries_by_window, kept_spans, strict=True):
            attention.apply_attention(
                window_queries, states[rows], states[rows], self._attention_scale, self._single_head_workspace
            )
        attention_output = np.ascontiguousarray(
            self._apply_linear(queries, last.values).reshape(-1, head_count, width)[:, self._head_masks]
        )
        for rows in _split_into_tiles(len(first_states)):
            self._apply_feed_forward(last, first_states[rows], attention_output[rows])
        return first_states

    def _select_attended_tokens(self, queries: FloatArray, states: FloatArray, pruned_mass: float) -> NDArray[np.int64]:
        """Return the indices of the tokens to keep, estimating the last layer's attention from the previous states."""
        attention_weights = attention.compute_mean_attention(
            queries, states, self._attention_scale, self._single_head_workspace
        )
        attention_weights[0] = np.inf
        order = attention_weights.argsort(kind="stable")
        return np.sort(order[attention_weights[order].cumsum() >= pruned_mass])

    def _run_layer(
        self, layer: LayerWeights, states: FloatArray, query_spans: list[slice], key_spans: list[slice]
    ) -> None:
        """Update `states` with a layer whose keys and values are already computed."""
        queries = self._apply_linear(states, layer.queries, self._queries)
        self._apply_attention(queries, query_spans, key_spans)
        for rows in _split_into_tiles(len(states)):
            self._apply_feed_forward(layer, states[rows], queries[rows])

    def _apply_attention(self, queries: FloatArray, query_spans: list[slice], key_spans: list[slice]) -> None:
        for query_rows, key_rows in zip(query_spans, key_spans, strict=True):
            attention.apply_attention(
                queries[query_rows],
                self._keys[key_rows],
                self._values[key_rows],
                self._attention_scale,
                self._multi_head_workspace,
            )

    def _apply_feed_forward(self, layer: LayerWeights, states: FloatArray, attention_output: FloatArray) -> None:
        """Apply the output projection, feed-forward network and layer norms. Also quantizes into `_quantized`."""
        updates = self._apply_linear(attention_output, layer.mix, self._updates)
        activations = self._activations[: len(states)]
        self._add_and_normalize(states, updates, layer.norms[0])
        multiply_matrices(self._quantized, *layer.up, activations)
        elementwise.apply_gelu(activations, self._quantized_activations)
        multiply_matrices(self._quantized_activations, *layer.down, updates)
        self._add_and_normalize(states, updates, layer.norms[1])

    def _add_and_normalize(self, states: FloatArray, updates: FloatArray, norm: FloatArray, start: int = 0) -> None:
        epsilon = self._weights.settings.epsilon
        elementwise.add_and_normalize(states, updates, norm, epsilon, self._quantized, self._inverse_stds[start:])

    def _apply_linear(
        self, values: FloatArray, matrix: QuantizedLinear, buffer: FloatArray | None = None
    ) -> FloatArray:
        """Return `values` multiplied by the square `matrix`, using `buffer` for the result if given."""
        out = allocate_aligned(*values.shape) if buffer is None else buffer[: len(values)]
        for rows in _split_into_tiles(len(values)):
            quantize_rows(values[rows], self._quantized)
            multiply_matrices(self._quantized, *matrix, out[rows])
        return out


def _build_spans(lengths: Iterable[int]) -> list[slice]:
    return [slice(*offsets) for offsets in pairwise(accumulate(lengths, initial=0))]


def _split_into_tiles(token_count: int) -> list[slice]:
    """Split `token_count` tokens into tiles of similar length, each at most `_TILE_TOKENS`."""
    tile_count = -(-token_count // _TILE_TOKENS)
    tile_length = -(-token_count // (tile_count * PANEL_ROWS)) * PANEL_ROWS
    return [slice(start, min(start + tile_length, token_count)) for start in range(0, token_count, tile_length)]
