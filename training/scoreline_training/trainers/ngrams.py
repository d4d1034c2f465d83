"""Train the two submodels of an `ngram` model: one for long texts and one for short texts.

Each is a ridge regression on scaled features. A feature's scale grows with its Naive Bayes log-count ratio (Wang and
Manning, 2012) and its inverse document frequency, and shrinks if it is probably a proper name.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from scoreline.scoring.model_directory import ModelDirectory
from scoreline.scoring.ngrams import NgramFeatures, NgramLayout
from scoreline.scoring.tokenizer_kernels import RULES_VERSION
from scoreline_schema.manifest import NgramTokenizer
from scoreline_training.data.corpus import Corpus
from scoreline_training.export.calibration import Calibration
from scoreline_training.export.ngram_weights import NgramWeights, compute_ngram_scores, load_ngram_weights
from scoreline_training.trainers.calibration import fit_calibration
from scoreline_training.trainers.loop import TrainingRun, ValidationMetrics
from scoreline_training.trainers.ridge import RidgeTrainer, compute_mse_and_accuracy
from scoreline_training.trainers.training_data import TrainingData


class _SubmodelConfig(NamedTuple):
    is_short: bool
    penalty: float  # the L2 penalty, relative to the sum of squared errors
    smoothing: float  # added to each count of the Naive Bayes ratio
    idf_exponent: float


# Tuned on held-out IMDB reviews, and for short texts also on sentences from product reviews.
_LONG_CONFIG = _SubmodelConfig(is_short=False, penalty=0.12, smoothing=1.0, idf_exponent=1.3)
_SHORT_CONFIG = _SubmodelConfig(is_short=True, penalty=2.5, smoothing=4.0, idf_exponent=0.7)
_SHORT_TOKENS = 48
# A sentence inherits its review's label, which is often wrong for it. Such noisy labels need this much more penalty.
_SENTENCE_PENALTY = 12.5
# Each hash bucket takes one byte. With the vocabulary, these fill 8 MB.
_LONG_BUCKETS, _SHORT_BUCKETS = 4_800_000, 1_400_000
# The bucket counts are reduced for a small dataset, and for more labels than this.
_MAX_BUCKETS_PER_TOKEN, _MAX_LABELS_AT_FULL_SIZE = 20, 5

# Self-training scales the logits down and smooths the pseudo-labels, so that wrong ones have less effect.
_SELF_TRAINING_ROUNDS, _PSEUDO_LABEL_LOGIT_SCALE, _LABEL_SMOOTHING = 2, 0.6, 0.2
# A feature's minimum count rises by one per this many texts, up to a limit. Fewer features mean fewer hash collisions.
_TEXTS_PER_MIN_COUNT, _MIN_COUNT_LIMIT = 20_000, 4
# Sentences come from a sample of at most this many tokens. More would only fill the hash buckets.
_SENTENCE_SAMPLE_TOKENS = 30_000_000
# The sample weight of an LLM-generated review, relative to a sentence with an inherited label.
_LLM_GENERATED_WEIGHT = 6
# In the long-text submodel, synthetic texts get a high penalty: they set new words' weights and barely move the others.
_SYNTHETIC_PENALTY = 1.5
# The approximate factor from regression outputs to logits.
_EXPECTED_GAIN = 4.5
# With this many held-out reviews of its length class, a submodel is calibrated on those alone.
_MIN_CALIBRATION_ROWS = 200
# With no more than this fraction of long reviews, a starting model's long-text weights are kept unchanged.
_MIN_LONG_FRACTION = 0.01
DEFAULT_EPOCHS = 3


def add_pseudo_labels(data: TrainingData, excerpt_tokens: int = 0) -> TrainingData:
    """Add texts labelled by an ngram model to `data.synthetic`: the unlabelled texts or, without any, excerpts.

    Excerpt labels locate the sentiment within a review, which keeps a network from memorizing whole reviews.
    """
    texts = data.unlabelled
    if excerpt_tokens and not len(texts):
        texts = data.training.sample_texts(_SENTENCE_SAMPLE_TOKENS).split_into_excerpts(excerpt_tokens)
    if not len(texts):
        return data
    trainer = NgramTrainer(replace(data, run=TrainingRun(data.run.device, data.run.seed, quiet=True)))
    long_weights, _ = trainer.train_long_submodel(data.training)
    pseudo_labelled = trainer.assign_pseudo_labels(long_weights, texts, label_smoothing=0)
    return replace(data, synthetic=Corpus.concatenate([data.synthetic, pseudo_labelled]))


class NgramTrainer:
    def __init__(
        self, data: TrainingData, epochs: int = DEFAULT_EPOCHS, starting_model: ModelDirectory | None = None
    ) -> None:
        self._data, self._epochs, self._label_count = data, epochs, len(data.labels)
        self.initial_weights: tuple[NgramWeights, NgramWeights] | None = None
        if starting_model:
            self.tokenizer, long_weights, short_weights = load_ngram_weights(starting_model, len(data.vocabulary))
            self.initial_weights = long_weights, short_weights
        else:
            scale = min(_MAX_LABELS_AT_FULL_SIZE / self._label_count, 1)
            limit = _MAX_BUCKETS_PER_TOKEN * len(data.labelled.ids)
            long_buckets, short_buckets = (min(int(count * scale), limit) for count in (_LONG_BUCKETS, _SHORT_BUCKETS))
            self.tokenizer = NgramTokenizer(
                rules=RULES_VERSION, buckets=long_buckets, short_buckets=short_buckets, short_tokens=_SHORT_TOKENS
            )
        self._layout = NgramLayout(self.tokenizer, data.vocabulary)
        self._calibrations: dict[str, Calibration] = {}

    def train_submodels(self, labelled: Corpus) -> tuple[NgramWeights, NgramWeights]:
        """Return the weights for long texts and for short texts."""
        data = self._data
        long_weights, pseudo_labelled = self.train_long_submodel(labelled)
        texts = Corpus.concatenate([labelled, pseudo_labelled])
        is_short = texts.lengths <= _SHORT_TOKENS
        sentences = data.split_sentences(texts[~is_short].sample_texts(_SENTENCE_SAMPLE_TOKENS), _SHORT_TOKENS)
        llm_generated = [data.llm_generated] * _LLM_GENERATED_WEIGHT
        short_texts = Corpus.concatenate([texts[is_short], sentences, data.synthetic, data.negations, *llm_generated])
        extra_penalty = _SENTENCE_PENALTY * len(sentences) / max(len(sentences) + int(is_short.sum()), 1)
        config = _SHORT_CONFIG._replace(penalty=_SHORT_CONFIG.penalty + extra_penalty)
        return long_weights, self._train_stage("Short texts", short_texts, config)

    def train_long_submodel(self, labelled: Corpus) -> tuple[NgramWeights, Corpus]:
        """Return the long-text weights after self-training, and the unlabelled texts with their last pseudo-labels."""
        # Add every 199th synthetic review, so that the long-text weights cover their vocabulary.
        synthetic = Corpus.concatenate([self._data.synthetic[::199], self._data.llm_generated])
        weights, unlabelled = self._train_stage("Long texts", labelled, _LONG_CONFIG, synthetic), self._data.unlabelled
        for round_index in range(_SELF_TRAINING_ROUNDS if len(unlabelled) else 0):
            unlabelled = self.assign_pseudo_labels(weights, unlabelled, _LABEL_SMOOTHING)
            title = f"Unlabelled texts, round {round_index + 1}"
            weights = self._train_stage(title, Corpus.concatenate([labelled, unlabelled]), _LONG_CONFIG, synthetic)
        return weights, unlabelled

    def assign_pseudo_labels(self, long_weights: NgramWeights, texts: Corpus, label_smoothing: float) -> Corpus:
        chunks = (self._extract_features(texts[rows], _LONG_CONFIG) for rows in texts.iterate_chunks())
        logits = torch.cat([long_weights.compute_logits(features) for features in chunks])
        probabilities = (_PSEUDO_LABEL_LOGIT_SCALE * logits).softmax(1).numpy()
        return texts.replace_targets((1 - label_smoothing) * probabilities + label_smoothing / self._label_count)

    def predict_probabilities(
        self, submodels: tuple[NgramWeights, NgramWeights], ids: NDArray[np.int32], bounds: NDArray[np.int64]
    ) -> NDArray[np.float32]:
        long_probabilities, short_probabilities = (
            weights.compute_logits(self._layout.extract_features(ids, bounds, is_short)).softmax(1).numpy()
            for weights, is_short in zip(submodels, (False, True), strict=True)
        )
        return np.where((np.diff(bounds) <= _SHORT_TOKENS)[:, None], short_probabilities, long_probabilities)

    def _train_stage(
        self, title: str, corpus: Corpus, config: _SubmodelConfig, synthetic: Corpus | None = None
    ) -> NgramWeights:
        """A stage is calibrated on its first run, which excludes the held-out rows. Later runs reuse that."""
        held_out = self._data.held_out
        same_length_class = held_out[(held_out.lengths <= _SHORT_TOKENS) == config.is_short]
        if self.initial_weights and not config.is_short:
            if len(same_length_class) <= _MIN_LONG_FRACTION * len(held_out):
                return self.initial_weights[0]
            held_out = same_length_class
        if len(same_length_class) >= _MIN_CALIBRATION_ROWS:
            held_out = same_length_class
        elif config.is_short:
            # A review's ending usually states its overall sentiment, so it is the best proxy for a short review.
            held_out = held_out.keep_last_tokens(_SHORT_TOKENS)
        text_counts = [len(corpus), len(synthetic or ())]
        penalties = np.repeat(np.array([config.penalty, _SYNTHETIC_PENALTY], np.float32), text_counts)
        corpus = Corpus.concatenate([corpus, synthetic]) if synthetic else corpus
        feature_count = self._layout.count_table_features(config.is_short)
        ridge = RidgeTrainer(corpus, lambda texts: self._extract_features(texts, config), feature_count, penalties)
        self._set_feature_scales(ridge, corpus, config)
        held_out_features, weights = self._extract_features(held_out, config), torch.from_numpy(ridge.table[:, :, 0])
        if self.initial_weights:
            initial, is_binary = self.initial_weights[config.is_short], len(weights) == 1
            gains, biases = (row[1:] - row[:1] if is_binary else row for row in (initial.gains, initial.biases))
            weights[:] = initial.weights * gains[:, None] / _EXPECTED_GAIN
            ridge.biases[:] = biases.numpy() / _EXPECTED_GAIN

        def run_validation() -> ValidationMetrics:
            predictions = compute_ngram_scores(weights, held_out_features).numpy() + ridge.biases
            return ValidationMetrics(*compute_mse_and_accuracy(predictions, held_out), 0)

        if is_first_run := title not in self._calibrations:
            ridge.validator = run_validation
        self._data.run.train_stage(title if is_first_run else f"{title}, with the held-out rows", ridge, self._epochs)
        quantized = NgramWeights.from_floats(weights, torch.from_numpy(ridge.biases), self._label_count)
        if is_first_run:
            logits = quantized.compute_logits(held_out_features)
            self._calibrations[title] = fit_calibration(
                [logits], held_out.label_indices, balance=self._data.balance, expected_gain=_EXPECTED_GAIN
            )
        gain, biases, _ = self._calibrations[title]
        return NgramWeights(quantized.weights, gain * quantized.gains, gain * quantized.biases + biases)

    def _set_feature_scales(self, ridge: RidgeTrainer, corpus: Corpus, config: _SubmodelConfig) -> None:
        ridge.count_features()
        counts = ridge.table[0, :, 1].copy()
        active = np.flatnonzero(counts >= min(1 + len(corpus) // _TEXTS_PER_MIN_COUNT, _MIN_COUNT_LIMIT))
        label_counts, total_counts = ridge.table[:, active, 0], counts[active]
        prior = (label_counts.sum(1, keepdims=True) / np.maximum(total_counts.sum(), 1)).clip(1e-6, 1 - 1e-6)
        other_counts, smoothing = (total_counts - label_counts).clip(0), 2 * config.smoothing
        log_ratios = np.log((label_counts / prior + smoothing) / (other_counts / (1 - prior) + smoothing))
        # Normalized to about 1 for a feature that occurs in one text of 400.
        idf = np.log((len(corpus) + 100) / (total_counts + 5)).clip(0.1) / 6
        ridge.table[:] = 0
        ridge.table[:, active, 1] = np.abs(log_ratios) * idf ** (2 * config.idf_exponent)
        # A word that is repeated within few texts is probably a proper name, which does not generalize.
        unigrams = slice(1, 1 + 2 * len(self._data.vocabulary))
        text_counts = counts[unigrams].reshape(-1, 2).sum(1)
        burstiness = corpus.count_tokens(len(text_counts)) / text_counts.clip(1) - 1.1
        ridge.table[:, unigrams, 1] /= np.square(1 + burstiness.clip(0) * (text_counts < len(corpus) / 50)).repeat(2)

    def _extract_features(self, corpus: Corpus, config: _SubmodelConfig) -> NgramFeatures:
        return self._layout.extract_features(*corpus.pack_token_ids(), config.is_short)
