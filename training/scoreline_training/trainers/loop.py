"""The training loop that every recipe shares: epochs, validation, early stopping, checkpoints and progress."""

import copy
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from tqdm import tqdm

from scoreline.errors import InputError
from scoreline_training.trainers.checkpoints import Checkpoint

log = logging.getLogger("scoreline.training")

# The `TrainingProgress` fields that checkpoints store under another key.
_STORED_PROGRESS_KEYS = {"epoch_totals": "sums", "best_selection_loss": "least", "elapsed_seconds": "seconds"}


class StepMetrics(NamedTuple):
    """Means over the `row_count` rows of one batch."""

    loss: float
    accuracy: float
    row_count: int


class ValidationMetrics(NamedTuple):
    loss: float
    accuracy: float
    selection_loss: float  # the best epoch minimizes this


class Trainer[Batch](Protocol):
    def build_batches(self, rng: np.random.Generator) -> Sequence[Batch]:
        """Return one epoch's batches, in training order."""

    def train_step(self, batch: Batch, progress: float) -> StepMetrics:
        """Update the weights from `batch`. `progress` runs from 0 to 1 over all epochs."""

    def run_validation(self) -> ValidationMetrics | None:
        """Return None if there are no held-out rows."""

    def get_weights(self) -> dict[str, torch.Tensor]:
        """Return the tensors that `run_validation` evaluates. The loop restores the best epoch into them in place."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


@dataclass(slots=True)
class TrainingProgress:
    epoch: int = 0
    step: int = 0
    epoch_totals: tuple[float, float, int] = (0.0, 0.0, 0)  # loss, correct predictions and rows
    best_selection_loss: float = math.inf
    best_epoch: int = 0
    elapsed_seconds: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        field_names = {key: name for name, key in _STORED_PROGRESS_KEYS.items()}
        return cls(**{field_names.get(key, key): value for key, value in state.items()})

    def state_dict(self) -> dict[str, Any]:
        return {_STORED_PROGRESS_KEYS.get(name, name): value for name, value in asdict(self).items()}

    @property
    def epochs_without_improvement(self) -> int:
        """A lower uncalibrated loss also counts: early epochs may learn only class priors, which calibration hides."""
        losses = [metrics.get("held_out_loss", math.inf) for metrics in self.history]
        return self.epoch - max(self.best_epoch, int(np.argmin([math.inf, *losses])))

    def record_step(self, metrics: StepMetrics) -> None:
        (total_loss, total_correct, total_rows), (loss, accuracy, row_count) = self.epoch_totals, metrics
        self.epoch_totals = total_loss + loss * row_count, total_correct + accuracy * row_count, total_rows + row_count
        self.step += 1


@dataclass(slots=True)
class TrainingRun:
    """A training run of one or more stages. A run with the same `checkpoint_directory` resumes it."""

    device: torch.device
    seed: int
    checkpoint_directory: Path | None = None  # exclusive to this run
    quiet: bool = False
    history: dict[str, list[dict[str, float]]] = field(default_factory=dict)  # per-epoch metrics, by stage title
    resumed_seconds: float = 0.0  # training time recorded in the checkpoints that were loaded

    def train_stage[Batch](self, title: str, trainer: Trainer[Batch], epochs: int, patience: int | None = None) -> None:
        """With `patience`, stop after that many epochs without improvement, and restore the best epoch's weights."""
        stage = len(self.history)
        checkpoint = Checkpoint(self.checkpoint_directory and self.checkpoint_directory / f"{stage}.pt")
        progress, best_weights = TrainingProgress(), None
        if saved := checkpoint.load_state():
            progress, best_weights = TrainingProgress.from_state_dict(saved["place"]), saved["best"]
            trainer.load_state_dict(saved["learner"])
            self.resumed_seconds += progress.elapsed_seconds
            self._log_line(
                f"{title}: resuming from a checkpoint, after {progress.epoch} epochs and {progress.step} batches."
            )
        self.history[title], started_at = progress.history, time.monotonic() - progress.elapsed_seconds

        def get_state() -> dict[str, Any]:
            """The keys are a stored format."""
            progress.elapsed_seconds = time.monotonic() - started_at
            return {"place": progress.state_dict(), "best": best_weights, "learner": trainer.state_dict()}

        while progress.epoch < epochs and (patience is None or progress.epochs_without_improvement < patience):
            # Seed the RNG from `(seed, stage, epoch)`, so that a resumed run is deterministic.
            rng = np.random.default_rng([self.seed, stage, progress.epoch])
            batches, epoch_title = trainer.build_batches(rng), f"{title}, epoch {progress.epoch + 1} of {epochs}"
            seeds, steps = rng.integers(2**62, size=len(batches)), range(progress.step, len(batches))
            for step in tqdm(
                steps, epoch_title, len(batches), leave=False, initial=progress.step, disable=self.quiet or None
            ):
                torch.manual_seed(seeds[step])
                metrics = trainer.train_step(batches[step], (progress.epoch + step / len(batches)) / epochs)
                if not math.isfinite(metrics.loss):
                    raise InputError(
                        f"Training diverged in {epoch_title}: loss={metrics.loss}. Try a lower --learning-rate."
                    )
                progress.record_step(metrics)
                checkpoint.save_state_periodically(get_state)
            validation = trainer.run_validation()
            self._end_epoch(epoch_title, progress, validation)
            if patience is not None and (not validation or validation.selection_loss < progress.best_selection_loss):
                progress.best_selection_loss = validation.selection_loss if validation else math.inf
                progress.best_epoch, best_weights = progress.epoch, copy.deepcopy(trainer.get_weights())
            checkpoint.save_state_throttled(get_state)
        if best_weights is not None:
            for name, weights in trainer.get_weights().items():
                weights.copy_(best_weights[name])

    def _end_epoch(self, epoch_title: str, progress: TrainingProgress, validation: ValidationMetrics | None) -> None:
        total_loss, correct_count, row_count = progress.epoch_totals
        metrics = {"loss": total_loss / max(row_count, 1), "accuracy": correct_count / max(row_count, 1)}
        line = f"{epoch_title}: loss {metrics['loss']:.4f}, accuracy {metrics['accuracy']:.2%}"
        if validation:
            metrics |= {"held_out_loss": validation.loss, "held_out_accuracy": validation.accuracy}
            line += f"; held-out loss {validation.loss:.4f}, accuracy {validation.accuracy:.2%}"
        progress.history.append(metrics)
        progress.epoch, progress.step, progress.epoch_totals = progress.epoch + 1, 0, (0.0, 0.0, 0)
        self._log_line(line)

    def _log_line(self, line: str) -> None:
        if not self.quiet:
            log.info("%s", line)
