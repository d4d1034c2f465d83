"""The affine map from a network's scores to calibrated logits, which the export folds into the graph."""

from typing import NamedTuple

import torch


class Calibration(NamedTuple):
    gains: torch.Tensor  # one per set of scores
    biases: torch.Tensor  # one per label
    loss: float  # log loss after calibration

    def compute_logits(self, *scores: torch.Tensor) -> torch.Tensor:
        return torch.stack(scores, dim=2) @ self.gains + self.biases
