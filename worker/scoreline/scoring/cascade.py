"""A cascade of two models, in which the slow model scores only texts where the fast one has a low logit margin."""

from collections.abc import Callable, Sequence

import numpy as np

from scoreline.scoring.scores import Scores, compute_log_probabilities, compute_logit_margin, compute_softmax
from scoreline_schema.manifest import Cascade
from scoreline_schema.string_array import StringArray

ScoreFunction = Callable[[StringArray], Scores]

# The blend's weight rises from 0 to 1 over this margin, so that scores are continuous at the threshold.
_BLEND_MARGIN = 0.05


class CascadeModel:
    def __init__(
        self, settings: Cascade, labels: Sequence[str], score_fast: ScoreFunction, score_slow: ScoreFunction
    ) -> None:
        self._settings, self._score_fast, self._score_slow = settings, score_fast, score_slow
        self._label_columns = [
            [manifest.labels.index(label) for label in labels] for manifest in (settings.fast, settings.slow)
        ]

    def score_texts(self, texts: StringArray) -> Scores:
        """The fast model's rejections are final. A text that only the slow model rejects keeps the fast score."""
        fast_scores = self._score_fast(texts)
        probabilities = fast_scores.probabilities[:, self._label_columns[0]]
        blend_weights = (self._settings.threshold - compute_logit_margin(probabilities)) / _BLEND_MARGIN
        escalated_rows = np.flatnonzero(blend_weights > 0)
        if len(escalated_rows):
            slow_scores = self._score_slow(texts.take(escalated_rows))
            is_scored = ~np.isnan(slow_scores.probabilities[:, 0])
            rows, (fast_gain, slow_gain) = escalated_rows[is_scored], self._settings.gains
            fast, slow = probabilities[rows], slow_scores.probabilities[is_scored][:, self._label_columns[1]]
            blended = compute_softmax(
                fast_gain * compute_log_probabilities(fast)
                + slow_gain * compute_log_probabilities(slow)
                + self._settings.biases
            )
            probabilities[rows] = fast + np.minimum(blend_weights[rows, None], 1) * (blended - fast)
            fast_scores.truncated[rows] &= slow_scores.truncated[is_scored]
        return Scores(probabilities, fast_scores.truncated, fast_scores.rejections)
