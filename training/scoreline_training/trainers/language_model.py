"""Train an encoder to predict the next word, by truncated backpropagation through time."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from scoreline_training.data.corpus import Corpus
from scoreline_training.trainers.layers import AwdLstmEncoder, LstmState
from scoreline_training.trainers.loop import StepMetrics, ValidationMetrics
from scoreline_training.trainers.optimizer import GradientTrainer, OptimizerSettings
from scoreline_training.trainers.word_dataset import WordDataset

# The weights of activation regularization and of its temporal variant (Merity, Keskar and Socher, 2017).
_ACTIVATION_PENALTY, _TEMPORAL_PENALTY = 2.0, 1.0
# Validation computes the full softmax, so it is limited to this many held-out tokens.
_VALIDATION_TOKENS = 60_000
# On a small dataset the number of streams is reduced, so that an epoch has at least this many steps.
_MIN_STEPS_PER_EPOCH = 64
# The fraction of the sampled softmax's candidates that is reserved for the most frequent words.
_FREQUENT_WORD_FRACTION = 1 / 3
_CUDA_ALIGNMENT = 64


class _TiedDecoder(torch.nn.Module):
    """An output layer whose weights are tied to the encoder's embedding."""

    def __init__(self, encoder: AwdLstmEncoder, word_counts: torch.Tensor) -> None:
        super().__init__()
        self.encoder, self.bias = encoder, torch.nn.Parameter((word_counts / word_counts.sum()).log())

    def forward(
        self, outputs: torch.Tensor, word_ids: torch.Tensor | slice, corrections: torch.Tensor | int
    ) -> torch.Tensor:
        weight, bias = self.encoder.embedding.weight[word_ids], self.bias[word_ids] - corrections
        if outputs.is_cuda and isinstance(word_ids, slice):
            # Tensor cores need aligned rows. The added columns get a probability of 0.
            padding = -len(bias) % _CUDA_ALIGNMENT
            weight, bias = functional.pad(weight, (0, 0, 0, padding)), functional.pad(bias, (0, padding), value=-1e4)
            return functional.linear(outputs, weight, bias)
        # Add the bias outside `linear`, because bf16 has too little precision for it.
        return functional.linear(outputs, weight) + bias


class LanguageModelTrainer(GradientTrainer):
    """A `Trainer` whose batch is ids of shape [bptt_length + 1, streams], with a flag for the epoch's first batch."""

    def __init__(
        self,
        encoder: AwdLstmEncoder,
        dataset: WordDataset,
        settings: OptimizerSettings,
        bptt_length: int,
        sample_count: int,
    ) -> None:
        """Training uses a sampled softmax over `sample_count` words, or the full softmax if that is 0."""
        self._dataset, self._bptt_length = dataset, bptt_length
        self._corpus = Corpus.concatenate([dataset.training, dataset.data.unlabelled])
        ids = self._concatenate_ids(self._corpus)
        self._word_counts = torch.from_numpy(np.bincount(ids, minlength=dataset.id_count)) + 1.0
        self._decoder = _TiedDecoder(encoder, self._word_counts)
        super().__init__(self._decoder, settings, dataset.data.run.device)
        self._sample_count = sample_count if 0 < 2 * sample_count < dataset.id_count else 0
        self._lstm_state: LstmState | None = None
        self._steps_per_epoch = 1

    def train_network(self) -> dict[str, float]:
        """Train the encoder, and return its held-out metrics."""
        self._dataset.data.run.train_stage("Language model", self, self.settings.epochs, self.settings.epochs)
        loss, accuracy, _ = self.run_validation()
        return {"perplexity": math.exp(loss), "next_word_accuracy": accuracy}

    def build_batches(self, rng: np.random.Generator) -> Sequence[tuple[torch.Tensor, bool]]:
        windows = self._build_windows(self._corpus[rng.permutation(len(self._corpus))], self.settings.batch_size)
        self._steps_per_epoch = len(windows)
        return [(window, index == 0) for index, window in enumerate(windows)]

    def train_step(self, batch: tuple[torch.Tensor, bool], progress: float) -> StepMetrics:
        window, is_first_batch = batch
        ids, encoder = window.to(self.device).long(), self._decoder.encoder
        self.network.train()
        with self.use_mixed_precision():
            raw_outputs, state = encoder(ids[:-1], None if is_first_batch else self._lstm_state)
            outputs = encoder.drop_outputs(raw_outputs)
            logits, targets = self._compute_sampled_logits(outputs.flatten(0, 1), ids[1:].flatten())
        loss = functional.nll_loss(logits.log_softmax(1, dtype=torch.float32), targets)
        temporal_loss = raw_outputs.diff(dim=0).float().square().mean() if len(raw_outputs) > 1 else 0
        activation_loss = outputs.float().square().mean()
        self.accumulate_gradients(loss + _ACTIVATION_PENALTY * activation_loss + _TEMPORAL_PENALTY * temporal_loss)
        self.apply_gradients(progress, self._steps_per_epoch)
        self._lstm_state = [(hidden.detach(), cell.detach()) for hidden, cell in state]
        # The accuracy is only logged, so every tenth row is enough.
        accuracy = (logits[::10].argmax(1) == targets[::10]).float().mean()
        return StepMetrics(loss.item(), accuracy.item(), len(targets))

    def run_validation(self) -> ValidationMetrics:
        total_loss, correct_count, token_count, state = 0.0, 0, 0, None
        with self.use_evaluation_mode():
            for window in self._build_windows(self._dataset.data.held_out.sample_texts(_VALIDATION_TOKENS), 8):
                ids = window.to(self.device).long()
                outputs, state = self._decoder.encoder(ids[:-1], state)
                logits, targets = self._decoder(outputs.flatten(0, 1), slice(None), 0), ids[1:].flatten()
                total_loss += functional.cross_entropy(logits.float(), targets, reduction="sum").item()
                correct_count += int((logits.argmax(1) == targets).sum())
                token_count += len(targets)
        return ValidationMetrics(total_loss / max(token_count, 1), correct_count / max(token_count, 1), total_loss)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"state": self._lstm_state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._lstm_state = state["state"] and [
            (hidden.to(self.device), cell.to(self.device)) for hidden, cell in state["state"]
        ]

    def _compute_sampled_logits(
        self, outputs: torch.Tensor, targets: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the logits of the candidate words, and the column of each row's target.

        A sampled word's logit is reduced by the log of its expected sample count, so that the samples approximate the
        softmax over all rare words. A rare target gets an extra column.
        """
        if not self._sample_count:
            return self._decoder(outputs, slice(None), 0), targets
        frequent_count = int(self._sample_count * _FREQUENT_WORD_FRACTION)
        weights = self._word_counts[frequent_count:] ** 0.75
        sampled_ids = frequent_count + torch.multinomial(weights, self._sample_count - frequent_count, replacement=True)
        expected_counts = weights / weights.sum() * len(sampled_ids)
        corrections = functional.pad(expected_counts.log(), (frequent_count, 0)).to(self.device)
        candidate_ids = torch.cat([torch.arange(frequent_count), sampled_ids]).to(self.device)
        is_frequent = targets < frequent_count
        target_logits = (outputs * self._decoder.encoder.embedding(targets)).float().sum(1)
        target_logits = target_logits + self._decoder.bias[targets] - corrections[targets]
        target_logits = target_logits.masked_fill(is_frequent, -math.inf)
        candidate_logits = self._decoder(outputs, candidate_ids, corrections[candidate_ids])
        logits = torch.cat([candidate_logits, target_logits[:, None]], dim=1)
        return logits, torch.where(is_frequent, targets, len(candidate_ids))

    def _concatenate_ids(self, corpus: Corpus) -> np.ndarray:
        return np.concatenate(
            [self._dataset.layout.build_inputs(*corpus[rows].pack_token_ids()).ids for rows in corpus.iterate_chunks()]
        )

    def _build_windows(self, corpus: Corpus, stream_count: int) -> list[torch.Tensor]:
        ids, length = torch.from_numpy(self._concatenate_ids(corpus)), self._bptt_length
        stream_count = max(min(stream_count, len(ids) // (_MIN_STEPS_PER_EPOCH * length)), 1)
        streams = ids[: len(ids) // stream_count * stream_count].view(stream_count, -1).T
        return [streams[start : start + length + 1] for start in range(0, len(streams) - 1, length)]
