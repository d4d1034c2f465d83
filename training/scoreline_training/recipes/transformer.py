"""Fine-tune a Hugging Face encoder. Each epoch trains on one random window per review, and scoring uses them all."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar, Literal

import numpy as np
import torch

from scoreline_training.data.corpus import Corpus
from scoreline_training.export.pretrained_bundle import (
    Engine,
    build_pretrained_bundle,
    resolve_english_only,
    resolve_numba_encoder,
    resolve_precision,
)
from scoreline_training.export.pretrained_model import PretrainedModel, load_pretrained_model
from scoreline_training.trainers.classifier import PADDING_MULTIPLE, ClassifierTrainer
from scoreline_training.trainers.optimizer import OptimizerSettings
from scoreline_training.trainers.training_data import TrainingData, TrainingResult


@dataclass(frozen=True, kw_only=True)
class Settings(OptimizerSettings):
    is_deep_network: ClassVar[bool] = True

    base: str = "sentence-transformers/all-MiniLM-L6-v2"
    window: int = 512
    # These three affect only the export. `repr=False` excludes them from the checkpoint key.
    precision: Literal["auto", "int8", "fp32", "fp16"] = field(default="auto", repr=False)
    engine: Engine = field(default="auto", repr=False)
    language: Literal["auto", "english", "any"] = field(default="auto", repr=False)
    epochs: int = 2
    patience: int = 0
    batch_size: int = 16
    # For a hidden size of 768. It is scaled by (768 / hidden size) ** 2.
    learning_rate: float = 3e-5
    weight_decay: float = 0.01
    schedule: Literal["constant", "one-cycle"] = "one-cycle"


_REFERENCE_HIDDEN_SIZE = 768


class _WindowDataset:
    """A `DatasetAdapter` whose texts are windows of subword ids."""

    micro_batch_tokens = 4_096

    def __init__(self, data: TrainingData, pretrained: PretrainedModel) -> None:
        self.data, self._layout = data, pretrained.layout
        empty_window = np.array(self._layout.settings.prefix + self._layout.settings.suffix or [0], np.int32)
        texts = data.texts[0].take(data.labelled_indices).tolist()
        windows_by_review = [self._layout.encode_single_text(text) or [empty_window] for text in texts]
        self._window_counts = np.array(list(map(len, windows_by_review)))
        self._window_offsets = self._window_counts.cumsum() - self._window_counts
        windows = [window for review_windows in windows_by_review for window in review_windows]
        targets = data.labelled.targets.repeat(self._window_counts, axis=0)
        self._windows = Corpus.from_lengths(np.concatenate(windows), np.array(list(map(len, windows))), targets)

    def sample_epoch_texts(self, rng: np.random.Generator) -> Corpus:
        rows = self.data.split.training
        return self._windows[self._window_offsets[rows] + rng.integers(self._window_counts[rows])]

    def build_inputs(self, corpus: Corpus) -> list[torch.Tensor]:
        ids, bounds = corpus.pack_token_ids()
        width = min(-(-int(corpus.lengths.max()) // PADDING_MULTIPLE) * PADDING_MULTIPLE, self._layout.settings.window)
        return list(map(torch.from_numpy, self._layout.pad_windows(np.split(ids, bounds[1:-1]), width).values()))

    def compute_held_out_logits(self, compute_logits: Callable[[Corpus], torch.Tensor]) -> torch.Tensor:
        rows = self.data.split.held_out
        indices = np.concatenate([self._window_offsets[row] + np.arange(self._window_counts[row]) for row in rows])
        logits_by_review = torch.split(compute_logits(self._windows[indices]), self._window_counts[rows].tolist())
        return torch.stack([logits.mean(0) for logits in logits_by_review])


def train(data: TrainingData, settings: Settings) -> TrainingResult:
    pretrained = load_pretrained_model(settings.base, settings.window, data.labels)
    precision = resolve_precision(settings.precision, settings.engine)
    model, numba_encoder = pretrained.network.model, resolve_numba_encoder(pretrained, precision, settings.engine)
    # Freeze the embeddings, so that tokens absent from the training data, as in other languages, stay aligned.
    model.get_input_embeddings().requires_grad_(False)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [(parameters, (_REFERENCE_HIDDEN_SIZE / model.config.hidden_size) ** 2)]
    trainer = ClassifierTrainer(pretrained.network, settings, _WindowDataset(data, pretrained), groups)
    calibration, held_out_probabilities = trainer.train_network("Classifier").calibrate_network()
    held_out_texts = data.texts[0].take(data.labelled_indices[data.split.held_out])
    english_only = resolve_english_only(pretrained, settings.language, held_out_texts)
    bundle = build_pretrained_bundle(pretrained, calibration, precision, numba_encoder, english_only=english_only)
    predict_probabilities = partial(pretrained.predict_probabilities, calibration=calibration)
    return TrainingResult(bundle, predict_probabilities, held_out_probabilities)
