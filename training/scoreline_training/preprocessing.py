"""Build `TrainingData` from labelled reviews: validate the labels, add synthetic data, tokenize and split."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from scoreline.errors import InputError
from scoreline.files.columns import format_names
from scoreline.scoring.normalization import TextNormalizer
from scoreline.scoring.vocabulary import Vocabulary
from scoreline_schema.string_array import StringArray
from scoreline_training.data.corpus import Corpus
from scoreline_training.data.examples import Examples
from scoreline_training.data.labels import SENTIMENTS, build_targets
from scoreline_training.data.negations import generate_negations, has_sentiment_labels
from scoreline_training.data.splits import split_corpus
from scoreline_training.data.synthetic_reviews import generate_synthetic_reviews, load_llm_generated_reviews
from scoreline_training.data.vocabulary_builder import build_vocabulary, extend_vocabulary, tokenize_texts
from scoreline_training.trainers.loop import TrainingRun
from scoreline_training.trainers.training_data import RecipeSettings, TrainingData

_MIN_REVIEWS_PER_LABEL = 5
_MAX_LABEL_COUNT = 100
# On IMDB, this is about one synthetic review for every three real sentences.
_SYNTHETIC_PER_REAL_REVIEW = 5
_MIN_SYNTHETIC_COUNT, _MAX_SYNTHETIC_COUNT = 30_000, 400_000
_MAX_NEGATION_COUNT = 30_000


@dataclass(frozen=True, slots=True)
class TrainingOptions:
    """Options that apply to every recipe. Field names are command-line flags and manifest keys."""

    everyday: bool = False
    balance: bool = False
    split: Literal["subject", "random"] = "subject"
    seed: int = 0


def _validate_labels(examples: Examples, has_text: NDArray[np.bool_]) -> None:
    labels = examples.labels
    if len(labels) < 2:
        raise InputError(
            f"Every review in {examples.name} has the label {format_names(labels)}. Training needs two or more."
        )
    if len(labels) > _MAX_LABEL_COUNT:
        raise InputError(
            f"{examples.name} has {len(labels):,} labels; the limit is {_MAX_LABEL_COUNT}. Check --label-column."
        )
    if max(map(len, labels)) > 200 or not all(map(str.isprintable, labels)):
        raise InputError(
            f"A label in {examples.name} does not have 1 to 200 printable characters. Check --label-column."
        )
    counts = np.bincount(examples.label_indices[has_text] + 1, minlength=len(labels) + 1)[1:]
    min_count = _MIN_REVIEWS_PER_LABEL if examples.targets is None else 0  # soft labels cover every class
    if rare_labels := [label for label, count in zip(labels, counts, strict=True) if count < min_count]:
        raise InputError(
            f"Training needs {_MIN_REVIEWS_PER_LABEL} reviews with text for each label, and {examples.name} has "
            f"fewer for {format_names(rare_labels)}. Add reviews, or remove those rows."
        )


def build_training_data(
    examples: Examples,
    unlabelled_texts: StringArray,
    settings: RecipeSettings,
    options: TrainingOptions,
    run: TrainingRun,
) -> TrainingData:
    """Tokenize `examples`, `unlabelled_texts` and synthetic reviews into one corpus, in that order, and split it."""
    _validate_labels(examples, examples.texts.lengths > 0)
    if options.everyday and examples.labels != SENTIMENTS:
        raise InputError(
            f"--everyday needs the labels {format_names(SENTIMENTS)}, not {format_names(examples.labels)}."
        )
    example_count, label_count = len(examples.texts), len(examples.labels)
    real_count = example_count + len(unlabelled_texts)
    synthetic_pairs, llm_pairs, negation_pairs = [], [], []
    if options.everyday:
        synthetic_count = int(
            np.clip(_SYNTHETIC_PER_REAL_REVIEW * real_count, _MIN_SYNTHETIC_COUNT, _MAX_SYNTHETIC_COUNT)
        )
        synthetic_pairs = list(generate_synthetic_reviews(synthetic_count, options.seed))
        llm_pairs = [(text, int(stars > 3)) for text, stars in load_llm_generated_reviews()]
    if set(SENTIMENTS) <= set(examples.labels):
        negation_count = min(int(settings.negations_per_review * example_count), _MAX_NEGATION_COUNT)
        negation_pairs = list(generate_negations(negation_count, options.seed))
    # The words of `synthetic_texts` are added to the vocabulary, and those of `negation_texts` are not.
    synthetic_texts = StringArray.from_bytes([text.encode() for text, _ in synthetic_pairs + llm_pairs])
    negation_texts = StringArray.from_bytes([text.encode() for text, _ in negation_pairs])

    alphabet = (
        TextNormalizer.create_default().copy_with_case_markers()
        if settings.marks_capitals
        else TextNormalizer.create_default()
    )
    starting_vocabulary = None
    if starting_model := settings.starting_model:
        if starting_model.manifest.labels != examples.labels:
            raise InputError(
                f"{starting_model.manifest.name} has the labels {format_names(starting_model.manifest.labels)}, but "
                f"{examples.name} has {format_names(examples.labels)}. Remove --start."
            )
        assert starting_model.manifest.tokenizer
        starting_vocabulary = Vocabulary.from_file(starting_model.path / starting_model.manifest.tokenizer.file)
    texts = [examples.texts, unlabelled_texts]
    vocabulary = build_vocabulary(
        starting_vocabulary.normalizer if starting_vocabulary else alphabet,
        texts,
        synthetic_texts,
        settings.min_word_count,
    )
    vocabulary = extend_vocabulary(starting_vocabulary, vocabulary) if starting_vocabulary else vocabulary
    ids, lengths = tokenize_texts(vocabulary, texts, [synthetic_texts, negation_texts])
    _validate_labels(examples, lengths[:example_count] > 0)

    synthetic_label_indices = [
        examples.labels.index(SENTIMENTS[polarity]) for _, polarity in synthetic_pairs + llm_pairs + negation_pairs
    ]
    example_targets = (
        build_targets(examples.label_indices, examples.ratings, label_count)
        if examples.targets is None
        else examples.targets
    )
    real_targets = [example_targets, np.zeros((len(unlabelled_texts), label_count), np.float32)]
    corpus = Corpus.from_lengths(
        ids, lengths, np.concatenate([*real_targets, np.eye(label_count, dtype=np.float32)[synthetic_label_indices]])
    )
    label_indices = np.pad(examples.label_indices, (0, len(unlabelled_texts)), constant_values=-1)
    has_tokens = lengths[:real_count] > 0
    labelled_rows = np.flatnonzero((label_indices >= 0) & has_tokens)
    unlabelled_rows = np.flatnonzero((label_indices < 0) & has_tokens)

    groups = None if examples.groups is None else examples.groups[labelled_rows]
    split = split_corpus(
        corpus[labelled_rows], settings.validation, options.seed, groups, by_subject=options.split == "subject"
    )
    if not len(split.held_out):
        cause = "are duplicates" if groups is None else "are in one group or duplicate other groups"
        raise InputError(f"The reviews of each label in {examples.name} {cause}, so none can be held out.")
    held_out_labels = set(label_indices[labelled_rows[split.held_out]].tolist())
    missing_labels = [label for index, label in enumerate(examples.labels) if index not in held_out_labels]
    if groups is not None and missing_labels:
        raise InputError(
            f"No group with the label {format_names(missing_labels)} can be held out. "
            "Add groups, or remove --group-column."
        )
    negation_corpus = corpus[real_count + len(synthetic_texts) :].filter_by_vocabulary(len(vocabulary))
    if not (len(negation_corpus) and has_sentiment_labels(corpus[labelled_rows], vocabulary, examples.labels)):
        negation_corpus = negation_corpus[:0]
    return TrainingData(
        labels=examples.labels,
        texts=[examples.texts, unlabelled_texts, synthetic_texts],
        labelled_indices=labelled_rows,
        vocabulary=vocabulary,
        labelled=corpus[labelled_rows],
        split=split,
        unlabelled=corpus[unlabelled_rows],
        synthetic=corpus[real_count : real_count + len(synthetic_pairs)],
        llm_generated=corpus[real_count + len(synthetic_pairs) : real_count + len(synthetic_texts)],
        negations=negation_corpus,
        balance=options.balance,
        run=run,
    )
