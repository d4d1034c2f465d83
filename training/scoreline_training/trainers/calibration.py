"""Fit a `Calibration` on held-out rows."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from scoreline_training.export.calibration import Calibration


def fit_calibration(
    scores: Sequence[torch.Tensor],
    label_indices: NDArray[np.int64],
    *,
    balance: bool = False,
    expected_gain: float = 1.0,
) -> Calibration:
    """Fit gains and biases to one or more sets of scores of shape [rows, labels].

    `expected_gain` is the centre of the gains' prior. With `balance`, the classes are weighted as if equally frequent.
    """
    stacked, targets = torch.stack(list(scores), dim=2).double(), torch.from_numpy(label_indices)
    log_gains, biases = (torch.zeros(size, dtype=torch.float64, requires_grad=True) for size in stacked.shape[:0:-1])
    counts = torch.bincount(targets, minlength=len(biases)).double()
    class_weights = len(targets) / (counts.count_nonzero() * counts.clamp(min=1)) if balance else None
    optimizer = torch.optim.LBFGS([log_gains, biases], max_iter=40, tolerance_grad=1e-5, line_search_fn="strong_wolfe")

    def compute_loss() -> torch.Tensor:
        # If a label is absent from these rows, the biases stay at 0: its absence does not show that it is rare.
        logits = stacked @ (expected_gain * log_gains.exp()) + biases * counts.all()
        # The L2 prior keeps the gains finite on a small sample with no misclassified row.
        prior = log_gains.square().sum() + biases.square().sum()
        loss = torch.nn.functional.cross_entropy(logits, targets, class_weights, reduction="sum")
        return (loss + prior) / max(len(targets), 1)

    def compute_gradients() -> torch.Tensor:
        optimizer.zero_grad()
        torch.autograd.backward(loss := compute_loss())
        return loss.detach()

    optimizer.step(compute_gradients)  # type: ignore[no-untyped-call]
    with torch.no_grad():
        return Calibration((expected_gain * log_gains.exp()).float(), biases.float(), float(compute_loss()))
