"""Assertions that apply to every model architecture."""

import numpy as np

from scoreline import Scorer


def assert_scores_are_batch_invariant(directory, texts, device="cpu", tolerance=1e-5):
    """Each text scores the same alone, in a batch of `texts`, and in a batch with much longer texts."""
    scorer = Scorer(directory, device)
    expected = np.concatenate([scorer.score([text]).probabilities for text in texts])
    assert np.nanmax(np.ptp(expected[~np.isnan(expected[:, 0])], axis=0)) > 1e-3
    longer_texts = [f"{text} {text[: len(text) * 2 // 3]}" for text in texts] + [" ".join(texts) * 3]
    for preceding, following in ([], []), (longer_texts, texts[::-1]):
        actual = scorer.score([*preceding, *texts, *following]).probabilities[len(preceding) :][: len(texts)]
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)
