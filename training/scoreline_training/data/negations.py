"""Generate synthetic sentences with and without negation, for data augmentation.

Document-level labels give a poor signal for negation: "not bad" is more frequent in negative reviews than in
positive ones.
"""

import random
from collections.abc import Iterator

import numpy as np

from scoreline.scoring.vocabulary import Vocabulary
from scoreline_training.data.corpus import Corpus
from scoreline_training.data.detokenization import look_up_token_ids
from scoreline_training.data.labels import SENTIMENTS

# The next three are indexed by polarity: 0 is negative and 1 is positive.
_QUALITY_ADJECTIVES = (
    "bad terrible awful horrible boring dull disappointing poor stupid annoying weak ugly pointless",
    "good great nice amazing wonderful excellent enjoyable funny interesting impressive fun perfect pleasant",
)
_EMOTION_ADJECTIVES = ("disappointed bored unhappy sorry annoyed", "impressed happy pleased satisfied convinced")
_OPINION_VERBS = (
    ("hate hated", "dislike disliked", "regret regretted"),
    ("like liked", "love loved", "enjoy enjoyed", "recommend recommended"),
)
_SUBJECTS = ("it", "it", "this", "this one", "that", "the ending", "the story", "the quality", "the whole thing")
_NEGATED_COPULAS = (
    "was not",
    "is not",
    "wasn't",
    "isn't",
    "was never",
    "was not very",
    "is not that",
    "was not at all",
)
_NEGATED_AUXILIARIES = ("did not", "didn't", "do not", "don't", "would not", "won't", "really didn't")
_INTENSIFIERS = ("", "", "very ", "really ", "so ")
# The minimum difference in mean polarity (-1 to 1) between reviews with positive and with negative adjectives.
_MIN_POLARITY_GAP = 0.2


def generate_negations(count: int, seed: int) -> Iterator[tuple[str, int]]:
    """Yield `count` pairs of a sentence and its polarity: 0 for negative and 1 for positive."""
    rng = random.Random(seed)
    choose = rng.choice
    for index in range(count):
        polarity, is_negated = index % 2, rng.random() < 0.6
        adjective = choose(choose([_QUALITY_ADJECTIVES] * 3 + [_EMOTION_ADJECTIVES])[polarity ^ is_negated].split())
        subject = choose(_SUBJECTS) if adjective in _QUALITY_ADJECTIVES[polarity ^ is_negated].split() else "i"
        present, past = choose(_OPINION_VERBS[polarity ^ is_negated]).split()
        if is_negated:
            copula = choose([candidate for candidate in _NEGATED_COPULAS if subject != "i" or candidate[0] == "w"])
            templates = [f"{subject} {copula} {adjective}"] * 3 + [
                f"not {adjective}",
                f"i {choose(_NEGATED_AUXILIARIES)} {present} {choose(_SUBJECTS)}",
            ]
            text = choose(templates) + choose(("", "", " at all"))
        else:
            phrase = choose(_INTENSIFIERS) + adjective
            text = choose(
                [f"{subject} was {phrase}"] * 3 + [phrase, f"i {choose((present, past))} {choose(_SUBJECTS)}"]
            )
        yield choose((text, text.capitalize())) + choose(("", ".", ".", "!")), polarity


def has_sentiment_labels(corpus: Corpus, vocabulary: Vocabulary, labels: list[str]) -> bool:
    """Return whether the labels correlate with words such as "good" and "bad". Labels 0 and 1 may instead mean spam."""
    sample = corpus.sample_texts(2_000_000)
    negative, positive = (sample.targets[:, labels.index(label)] for label in SENTIMENTS)
    ids, token_polarities = sample.pack_token_ids()[0], (positive - negative).repeat(sample.lengths)
    near_negative, near_positive = (
        token_polarities[np.isin(ids, look_up_token_ids(vocabulary, words.split())) & (ids > 0)]
        for words in _QUALITY_ADJECTIVES
    )
    return bool(
        len(near_negative) and len(near_positive) and near_positive.mean() - near_negative.mean() > _MIN_POLARITY_GAP
    )
