"""Ridge regression on n-gram features, by dual coordinate ascent (Hsieh et al., 2008).

It needs no learning rate and few epochs, and holds only one chunk of features in memory. Gradient descent takes ten
times as long on the same problem.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy import uint64
from numpy.typing import NDArray

from scoreline.jit import compile_helper, compile_kernel
from scoreline.scoring.ngrams import ROW_WIDTH, NgramFeatures
from scoreline_training.data.corpus import Corpus
from scoreline_training.trainers.loop import StepMetrics, ValidationMetrics

# The bias occurs in every text, so its scale is like that of a frequent word.
_BIAS_SCALE = 0.05


class RidgeTrainer:
    """A `Trainer` with one weight column per label or, for two labels, one column for the second against the first.

    `table` has shape [columns, features, 2]. Each weight shares a cache line with its feature's squared scale.
    """

    def __init__(
        self,
        corpus: Corpus,
        extract_features: Callable[[Corpus], NgramFeatures],
        feature_count: int,
        penalties: NDArray[np.float32],
    ) -> None:
        """`penalties` holds each text's L2 penalty. Doubling it halves the text's sample weight."""
        self._corpus, self._extract_features, self._penalties = corpus, extract_features, penalties
        targets = corpus.targets[:, 1:] if corpus.targets.shape[1] == 2 else corpus.targets
        self._targets = np.ascontiguousarray(targets.T)
        self.table = np.zeros((len(self._targets), feature_count, 2), np.float32)
        self.biases, self._duals = np.zeros(len(self._targets)), np.zeros(self._targets.shape, np.float32)
        self.validator: Callable[[], ValidationMetrics | None] = lambda: None

    def count_features(self) -> None:
        """Fill `table` with each feature's target sum and text count, from which the caller derives the scales."""
        for rows in self._corpus.iterate_chunks():
            features = self._extract_features(self._corpus[rows])
            for table, targets in zip(self.table, self._targets, strict=True):
                _count_features(features.rows.ravel(), features.row_offsets, features.counts, targets[rows], table)

    def build_batches(self, rng: np.random.Generator) -> Sequence[NDArray[np.int64]]:
        order = rng.permutation(len(self._corpus))
        return [order[rows] for rows in self._corpus[order].iterate_chunks()]

    def train_step(self, batch: NDArray[np.int64], progress: float) -> StepMetrics:
        corpus = self._corpus[batch]
        features, predictions = self._extract_features(corpus), np.empty((len(self.table), len(batch)), np.float32)
        inputs = features.rows.ravel(), features.row_offsets, features.counts, batch
        for column, table in enumerate(self.table):
            outputs = self._duals[column], table, self.biases[column : column + 1], predictions[column]
            _run_coordinate_ascent(*inputs, self._targets[column], self._penalties, *outputs)
        return StepMetrics(*compute_mse_and_accuracy(predictions.T, corpus), len(batch))

    def run_validation(self) -> ValidationMetrics | None:
        return self.validator()

    def get_weights(self) -> dict[str, torch.Tensor]:
        return {"table": torch.from_numpy(self.table), "biases": torch.from_numpy(self.biases)}

    def state_dict(self) -> dict[str, Any]:
        return self.get_weights() | {"duals": torch.from_numpy(self._duals)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])


def compute_mse_and_accuracy(predictions: NDArray[np.floating], corpus: Corpus) -> tuple[float, float]:
    """`predictions` has shape [texts, columns]."""
    if predictions.shape[1] == 1:
        predictions = np.concatenate([-predictions, predictions], axis=1)
    is_correct = predictions.argmax(axis=1) == corpus.label_indices
    return float(np.square(predictions - (2 * corpus.targets - 1)).mean()), float(is_correct.mean())


@compile_kernel
def _count_features(features: Any, last_rows: Any, counts: Any, targets: Any, table: Any) -> None:
    for text in range(len(counts)):
        start, target = uint64((last_rows[text] + 1) * ROW_WIDTH), targets[text]
        for index in range(start, start + uint64(counts[text])):
            table[uint64(features[index]), 0] += target
            table[uint64(features[index]), 1] += np.float32(1)


@compile_helper
def _update_weights(features: Any, start: Any, end: Any, table: Any, step_size: Any) -> float:
    """Add `step_size` times the squared scale to each weight. Return the sum of the values read before each update."""
    weight_sum = 0.0
    for index in range(start, end):
        feature = uint64(features[index])
        weight_sum += table[feature, 0]
        table[feature, 0] += np.float32(step_size) * table[feature, 1]
    return weight_sum


@compile_kernel
def _run_coordinate_ascent(
    features: Any,
    last_rows: Any,
    counts: Any,
    rows: Any,
    targets: Any,
    penalties: Any,
    duals: Any,
    table: Any,
    bias: Any,
    predictions: Any,
) -> None:
    for text, row in enumerate(rows):
        start = uint64((last_rows[text] + 1) * ROW_WIDTH)
        end, norm = start + uint64(counts[text]), np.sqrt(max(counts[text], 1.0))
        weight_sum, scale_sum = 0.0, 0.0
        for index in range(start, end):
            weight_sum += table[uint64(features[index]), 0]
            scale_sum += table[uint64(features[index]), 1]
        predictions[text] = weight_sum / norm + bias[0]
        penalty = penalties[row]
        residual = 2 * targets[row] - 1 - predictions[text] - penalty * duals[row]
        curvature = scale_sum / norm**2 + _BIAS_SCALE**2 + penalty
        delta = residual / curvature
        # A feature that occurs twice in a text is updated twice, which `curvature` omits. Correct a large overshoot.
        overshoot = 2 * (_update_weights(features, start, end, table, delta / norm) - weight_sum) / norm
        if overshoot * delta > 0.3 * curvature * delta**2:
            exact_delta = residual / (curvature + overshoot / delta)
            _update_weights(features, start, end, table, (exact_delta - delta) / norm)
            delta = exact_delta
        duals[row] += delta
        bias[0] += delta * _BIAS_SCALE**2
