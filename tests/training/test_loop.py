import pytest
import torch

from scoreline.errors import InputError
from scoreline_training.trainers.loop import StepMetrics, TrainingRun, ValidationMetrics


class StubTrainer:
    """A trainer whose only weight counts its steps, and whose validation metrics are predefined."""

    def __init__(self, calibrated_losses, loss=1.0, held_out_losses=()):
        self.calibrated_losses, self.loss, self.steps = iter(calibrated_losses), loss, torch.zeros(())
        self.held_out_losses = iter(held_out_losses)

    def build_batches(self, rng):
        return range(2)

    def train_step(self, batch, progress):
        self.steps += 1
        return StepMetrics(self.loss, 0.5, 1)

    def run_validation(self):
        return ValidationMetrics(next(self.held_out_losses, 0), 0, next(self.calibrated_losses))

    def get_weights(self):
        return {"steps": self.steps}


def test_early_stopping_restores_the_best_epoch():
    run, trainer = TrainingRun(torch.device("cpu"), 0), StubTrainer([5, 3, 4, 2, 2.5, 2, 0, 0])
    run.train_stage("Labels", trainer, epochs=8, patience=2)
    assert (len(run.history["Labels"]), int(trainer.steps)) == (6, 8)


def test_training_continues_while_the_uncalibrated_loss_improves():
    run, trainer = (
        TrainingRun(torch.device("cpu"), 0),
        StubTrainer([3, 4, 4, 2, 4, 4], held_out_losses=[9, 8, 7, 6, 7, 7]),
    )
    run.train_stage("Labels", trainer, epochs=8, patience=1)
    assert (len(run.history["Labels"]), int(trainer.steps)) == (5, 8)


def test_nan_loss_raises_an_error_that_names_the_learning_rate():
    with pytest.raises(InputError, match="--learning-rate"):
        TrainingRun(torch.device("cpu"), 0).train_stage("Labels", StubTrainer([1], float("nan")), epochs=1)
