"""The dataset for networks that read word ids. It builds their inputs with the same code as the workers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from scoreline.errors import InputError
from scoreline.scoring.tokenizer_kernels import RULES_VERSION
from scoreline.scoring.vocabulary import WORD_FLAG, Vocabulary
from scoreline.scoring.word_inputs import WordLayout, compute_bigram_keys
from scoreline_schema.manifest import BagTokenizer, WordTokenizer
from scoreline_schema.string_array import StringArray
from scoreline_training.data.corpus import Corpus
from scoreline_training.data.detokenization import recover_words
from scoreline_training.export.model_writer import ExportBundle
from scoreline_training.trainers.classifier import PADDING_MULTIPLE, ClassifierTrainer
from scoreline_training.trainers.optimizer import OptimizerSettings
from scoreline_training.trainers.training_data import TrainingData, TrainingResult
from scoreline_training.vectors.models import WORDS_FILE

# The sizes, in tokens, of the samples that bigrams are counted in and that sentences are drawn from.
_BIGRAM_SAMPLE_TOKENS = _SENTENCE_SAMPLE_TOKENS = 20_000_000
# Only reviews with more tokens than this are split into sentences.
_SHORT_TOKENS = 48
# Each epoch samples its negations from a pool this many times as large.
_NEGATION_POOL_FACTOR = 5


@dataclass(frozen=True, kw_only=True)
class _WordSettings(OptimizerSettings):
    max_vocab: int = 30_000
    min_freq: int = 2
    max_tokens: int = 1_000
    keep: Literal["start", "end"] = "end"

    @property
    def min_word_count(self) -> int:
        return min(self.min_freq, 2)


@dataclass(frozen=True, kw_only=True)
class BagSettings(_WordSettings):
    max_tokens: int = 3_000
    pairs: int = 0


@dataclass(frozen=True, kw_only=True)
class SequenceSettings(_WordSettings):
    is_deep_network: ClassVar[bool] = True

    padding: Literal["after", "before"] = "after"
    sentences: float = 0.25
    negations: float = 0.2

    @property
    def negations_per_review(self) -> float:
        return _NEGATION_POOL_FACTOR * self.negations


class WordDataset:
    """A `DatasetAdapter` for bag-of-words and word-sequence networks."""

    micro_batch_tokens = 131_072

    def __init__(self, data: TrainingData, settings: BagSettings | SequenceSettings) -> None:
        self.data, self.settings, self.label_count = data, settings, len(data.labels)
        self.training = Corpus.concatenate([data.training, data.synthetic])
        full = data.vocabulary
        counts = Corpus.concatenate([data.labelled, data.unlabelled]).count_tokens(len(full))
        word_count = min(settings.max_vocab, int(np.count_nonzero(counts[1:] >= settings.min_freq)))
        # Clear the WORD flag of words that the network lacks, so that a text with only such words is rejected.
        roles = np.where(np.arange(len(full)) <= word_count, full.token_flags, full.token_flags & ~np.uint8(WORD_FLAG))
        if not (roles & WORD_FLAG).any():
            raise InputError(
                f"The vocabulary has no words with --min-freq {settings.min_freq} and --max-vocab "
                f"{settings.max_vocab}. Lower --min-freq, or raise --max-vocab."
            )
        tokenizer: BagTokenizer | WordTokenizer
        max_tokens, keep = settings.max_tokens, settings.keep
        if isinstance(settings, BagSettings):
            tokenizer = BagTokenizer(rules=RULES_VERSION, words=word_count, max_tokens=max_tokens, keep=keep)
            bigrams = _find_frequent_bigrams(self.training, word_count, settings) if settings.pairs else None
        else:
            tokenizer = WordTokenizer(
                rules=RULES_VERSION, words=word_count, max_tokens=max_tokens, keep=keep, padding=settings.padding
            )
            bigrams = None
        self.vocabulary = Vocabulary(
            full.normalizer, full.keys, roles, full.language_weights, full.min_language_score, bigrams
        )
        self.layout = WordLayout(tokenizer, self.vocabulary)
        self.id_count = self.layout.id_count

    def sample_epoch_texts(self, rng: np.random.Generator) -> Corpus:
        """For sequence networks, add negations, and single sentences as examples of short reviews."""
        if isinstance(self.settings, BagSettings):
            return self.training
        negations = self.data.negations.filter_by_vocabulary(self.layout.settings.words)
        corpora = [self.training, negations[rng.permutation(len(negations))[: len(negations) // _NEGATION_POOL_FACTOR]]]
        long_review_count = np.count_nonzero(self.data.training.lengths > _SHORT_TOKENS)
        if sentence_count := int(self.settings.sentences * long_review_count):
            corpora.append(self._sentences[rng.integers(len(self._sentences), size=sentence_count)])
        return Corpus.concatenate(corpora)

    def build_inputs(self, corpus: Corpus) -> tuple[torch.Tensor, torch.Tensor]:
        rows = self.layout.build_inputs(*corpus.pack_token_ids())
        width = -(-max(int(rows.lengths.max()), 1) // PADDING_MULTIPLE) * PADDING_MULTIPLE
        ids, counts = rows.pad_rows(np.arange(len(corpus)), width)
        return torch.from_numpy(ids), torch.from_numpy(counts)

    def compute_held_out_logits(self, compute_logits: Callable[[Corpus], torch.Tensor]) -> torch.Tensor:
        return compute_logits(self.data.held_out)

    def compute_document_frequencies(self) -> torch.Tensor:
        """Return, for each id, the smoothed fraction of training texts that contain it. Needs `BagSettings`."""
        chunks = (
            self.layout.build_inputs(*self.training[rows].pack_token_ids()).ids
            for rows in self.training.iterate_chunks(2_000_000)
        )
        text_counts = sum(np.bincount(ids, minlength=self.id_count) for ids in chunks)
        return torch.tensor((text_counts + 1) / (len(self.training) + 1), dtype=torch.float32)

    @cached_property
    def _sentences(self) -> Corpus:
        long_reviews = self.data.training[self.data.training.lengths > _SHORT_TOKENS]
        return self.data.split_sentences(long_reviews.sample_texts(_SENTENCE_SAMPLE_TOKENS), _SHORT_TOKENS)


def train_word_network(network: torch.nn.Module, dataset: WordDataset) -> TrainingResult:
    trainer = ClassifierTrainer(network, dataset.settings, dataset).train_network("Classifier")
    return export_word_network(trainer, dataset)


def export_word_network(trainer: ClassifierTrainer, dataset: WordDataset) -> TrainingResult:
    """Calibrate the trained network, and trace it to ONNX."""
    from scoreline_training.export.tracing import trace_word_network

    calibration, held_out_probabilities = trainer.calibrate_network()
    trainer.device = torch.device("cpu")  # the parity check compares the graph with CPU arithmetic
    trainer.network.to(trainer.device)

    def predict_probabilities(texts: StringArray) -> NDArray[np.float32]:
        tokens = dataset.vocabulary.encode_texts(texts)
        corpus = Corpus.from_lengths(tokens.ids, tokens.lengths, np.zeros((len(texts), dataset.label_count)))
        return calibration.compute_logits(trainer.compute_logits(corpus)).softmax(1).numpy()

    tokenizer = dataset.layout.settings
    words = "".join(f"{word}\n" for word in recover_words(dataset.vocabulary, tokenizer.words, dataset.data.texts))
    graph = trace_word_network(trainer.network, calibration, tokenizer)
    bundle = ExportBundle(graph, tokenizer, dataset.vocabulary, {WORDS_FILE: words.encode()})
    return TrainingResult(bundle, predict_probabilities, held_out_probabilities)


def _find_frequent_bigrams(corpus: Corpus, word_count: int, settings: BagSettings) -> NDArray[np.uint64]:
    ids, bounds = corpus.sample_texts(_BIGRAM_SAMPLE_TOKENS).pack_token_ids()
    in_vocabulary = (ids > 0) & (ids <= word_count)
    ends_bigram = in_vocabulary & np.roll(in_vocabulary, 1)
    ends_bigram[bounds[:-1]] = False
    keys, counts = np.unique(compute_bigram_keys(ids)[ends_bigram], return_counts=True)
    is_frequent = counts >= max(settings.min_freq, 2)
    return keys[is_frequent][np.argsort(-counts[is_frequent], kind="stable")[: settings.pairs]]
