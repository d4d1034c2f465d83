"""Train a classifier on padded batches of texts of similar length."""

from collections.abc import Callable, Sequence
from typing import Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray

from scoreline.scoring.word_inputs import group_by_length
from scoreline_training.data.corpus import Corpus
from scoreline_training.export.calibration import Calibration
from scoreline_training.trainers.calibration import fit_calibration
from scoreline_training.trainers.loop import StepMetrics, ValidationMetrics
from scoreline_training.trainers.optimizer import GradientTrainer, OptimizerSettings, ParameterGroup
from scoreline_training.trainers.training_data import TrainingData

# Batches are padded to a multiple of this many tokens, because PyTorch's backends build a kernel for each new shape.
PADDING_MULTIPLE = 16
# Texts are sorted by length within buckets of this many batches, which limits padding and keeps batches random.
_BATCHES_PER_BUCKET = 40
# On a small dataset the batch size is reduced, so that an epoch has at least this many steps.
_MIN_STEPS_PER_EPOCH = 24


class DatasetAdapter(Protocol):
    """Presents `TrainingData` in the input format of one kind of network."""

    data: TrainingData
    micro_batch_tokens: int  # a batch is split into micro-batches of this many tokens, to bound memory

    def sample_epoch_texts(self, rng: np.random.Generator) -> Corpus: ...

    def build_inputs(self, corpus: Corpus) -> Sequence[torch.Tensor]:
        """Return the network's arguments."""

    def compute_held_out_logits(self, compute_logits: Callable[[Corpus], torch.Tensor]) -> torch.Tensor: ...


class ClassifierTrainer(GradientTrainer):
    """A `Trainer` whose batches are labelled texts."""

    def __init__(
        self,
        network: torch.nn.Module,
        settings: OptimizerSettings,
        dataset: DatasetAdapter,
        groups: Sequence[ParameterGroup] = (),
    ) -> None:
        super().__init__(network, settings, dataset.data.run.device, groups)
        self._dataset, self._data, self._steps_per_epoch = dataset, dataset.data, 1

    def train_network(self, title: str) -> Self:
        self._data.run.train_stage(title, self, self.settings.epochs, self.settings.patience or self.settings.epochs)
        self.finish_training()
        return self

    def calibrate_network(self) -> tuple[Calibration, NDArray[np.float32]]:
        """Return the calibration of the current weights, and the held-out rows' calibrated probabilities."""
        logits = self._dataset.compute_held_out_logits(self.compute_logits)
        calibration = self._fit_calibration(logits)
        return calibration, calibration.compute_logits(logits).softmax(1).numpy()

    def build_batches(self, rng: np.random.Generator) -> list[Corpus]:
        corpus = self._dataset.sample_epoch_texts(rng)
        batch_size = max(min(self.settings.batch_size, len(corpus) // _MIN_STEPS_PER_EPOCH), 2)
        order = rng.permutation(len(corpus))
        order = order[np.lexsort((corpus.lengths[order], np.arange(len(order)) // (batch_size * _BATCHES_PER_BUCKET)))]
        starts = rng.permutation(np.arange(0, len(order), batch_size))
        self._steps_per_epoch = len(starts)
        return [corpus[order[start : start + batch_size]] for start in starts]

    def train_step(self, batch: Corpus, progress: float) -> StepMetrics:
        self.network.train()
        total_loss, correct_count = 0.0, 0
        for rows in group_by_length(batch.lengths, self._dataset.micro_batch_tokens):
            targets = torch.from_numpy(batch.targets[rows]).to(self.device)
            with self.use_mixed_precision():
                logits = self._run_network(batch[rows])
            loss = torch.nn.functional.cross_entropy(logits, targets, reduction="sum") / len(batch)
            self.accumulate_gradients(loss)
            total_loss += loss.item()
            correct_count += int((logits.argmax(1) == targets.argmax(1)).sum())
        self.apply_gradients(progress, self._steps_per_epoch)
        return StepMetrics(total_loss, correct_count / len(batch), len(batch))

    def run_validation(self) -> ValidationMetrics:
        """The selection loss is the calibrated loss, so that overconfidence alone does not disqualify an epoch."""
        with self.use_evaluation_mode():
            logits = self._dataset.compute_held_out_logits(self.compute_logits)
        label_indices = torch.from_numpy(self._data.held_out.label_indices)
        loss = torch.nn.functional.cross_entropy(logits, label_indices).item()
        accuracy = (logits.argmax(1) == label_indices).float().mean().item()
        return ValidationMetrics(loss, accuracy, self._fit_calibration(logits).loss)

    @torch.no_grad()
    def compute_logits(self, corpus: Corpus) -> torch.Tensor:
        logits = torch.empty(corpus.targets.shape)
        for rows in group_by_length(corpus.lengths, self._dataset.micro_batch_tokens // 4):
            logits[rows] = self._run_network(corpus[rows]).cpu()
        return logits

    def _fit_calibration(self, logits: torch.Tensor) -> Calibration:
        return fit_calibration([logits], self._data.held_out.label_indices, balance=self._data.balance)

    def _run_network(self, corpus: Corpus) -> torch.Tensor:
        logits: torch.Tensor = self.network(*(tensor.to(self.device) for tensor in self._dataset.build_inputs(corpus)))
        return logits.float()
