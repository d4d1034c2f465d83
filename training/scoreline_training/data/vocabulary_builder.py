"""Build a model's vocabulary and the per-token evidence that it uses to reject other languages.

A token's evidence is the log-likelihood ratio of the training text against a generic foreign language. The foreign
distribution is approximated by lists of common words and a few constants, so no foreign corpus is needed.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from importlib.resources import files
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from scoreline.errors import InputError
from scoreline.scoring.model import split_into_chunks
from scoreline.scoring.normalization import TextNormalizer
from scoreline.scoring.tokenizer_kernels import SYMBOL_KEY_BASE, VALUE_SHIFT
from scoreline.scoring.vocabulary import CLAUSE_END_FLAG, NEGATION_FLAG, UNKNOWN_ID, WORD_FLAG, Vocabulary
from scoreline_schema.string_array import StringArray

_NEGATION_WORDS = """not no never nothing nobody neither nor without hardly barely cannot can't don't doesn't didn't
    isn't wasn't aren't weren't couldn't won't wouldn't shouldn't haven't hasn't hadn't ain't"""
_CLAUSE_DELIMITERS = ". , ! ? ; : ( ) - but and because"

_MAX_VOCABULARY_SIZE = 100_000
# Assumed token frequencies in foreign text.
_FOREIGN_COMMON_WORD_RATE = 1 / 400  # each word in `text/languages.txt`
_FOREIGN_BASE_RATE = 2e-6  # the minimum for each vocabulary word
_FOREIGN_LOANWORD_RATE = 0.03  # loanwords, in total
_FOREIGN_UNKNOWN_RATE = 0.45  # out-of-vocabulary tokens, in total
# Unseen reviews contain typos and brand names, even if the training text has few unknown tokens.
_MIN_UNKNOWN_RATE = 0.06
# Lower bounds on the evidence of a common foreign word and of any other vocabulary word.
_MIN_FOREIGN_WORD_EVIDENCE, _MIN_KNOWN_WORD_EVIDENCE = -6.0, -1.0
# Words below this frequency get little positive evidence, because they include names that occur in every language.
_INFORMATIVE_FREQUENCY = 3e-5
# A text is rejected if its evidence is below `_DEFAULT_MIN_EVIDENCE`. That threshold is lowered if it would reject
# more than `_MAX_REJECTED_FRACTION` of the training texts.
_DEFAULT_MIN_EVIDENCE, _MAX_REJECTED_FRACTION = -6.5, 0.001
# A word list that covers more than this fraction of the training tokens is treated as the model's own language.
_MIN_NATIVE_COVERAGE = 0.25
_EVIDENCE_SCALE = 8  # evidence is stored as int8, in units of 1/8


def build_vocabulary(
    alphabet: TextNormalizer, texts: Sequence[StringArray], synthetic_texts: StringArray, min_count: int
) -> Vocabulary:
    """Keep the tokens with at least `min_count` occurrences in `texts`, by frequency, then all of `synthetic_texts`."""
    return _build_from_counts(
        alphabet, *_count_tokens(alphabet, texts), _count_tokens(alphabet, [synthetic_texts])[0], min_count
    )


def extend_vocabulary(old: Vocabulary, new: Vocabulary) -> Vocabulary:
    """Append the tokens of `new` to `old`, preserving the ids of `old`. A shared token gets the higher evidence."""
    _, old_indices, new_indices = np.intersect1d(old.keys, new.keys, return_indices=True)
    added_indices = np.flatnonzero(~np.isin(new.keys, old.keys))
    roles, evidence = (
        np.append(old.token_flags, new.token_flags[added_indices + 1]),
        np.append(old.language_weights, new.language_weights[added_indices + 1]),
    )
    roles[old_indices + 1] |= new.token_flags[new_indices + 1]
    evidence[old_indices + 1] = np.maximum(evidence[old_indices + 1], new.language_weights[new_indices + 1])
    return Vocabulary(
        old.normalizer, np.append(old.keys, new.keys[added_indices]), roles, evidence, old.min_language_score
    )


def tokenize_texts(
    vocabulary: Vocabulary, texts: Sequence[StringArray], synthetic_texts: Sequence[StringArray]
) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """Return the concatenated token ids and the lengths of `texts` followed by `synthetic_texts`.

    Lowers the evidence threshold of `vocabulary`, if necessary, so that it accepts nearly all of `texts`.
    """
    ids, lengths, evidence = bytearray(), [], []  # a bytearray grows in place
    for _, chunk in chain.from_iterable(map(split_into_chunks, (*texts, *synthetic_texts))):
        tokens = vocabulary.encode_texts(chunk)
        ids += tokens.ids.data
        lengths.append(tokens.lengths)
        evidence.append(tokens.language_scores)
    evidence_quantile = np.quantile(
        np.concatenate(evidence)[: sum(map(len, texts))], _MAX_REJECTED_FRACTION, method="lower"
    )
    vocabulary.min_language_score = int(min(vocabulary.min_language_score, evidence_quantile))
    return np.frombuffer(ids, np.int32), np.concatenate(lengths)


def build_language_agnostic_vocabulary() -> Vocabulary:
    """Return a vocabulary that accepts any text with at least one token that is not punctuation."""
    alphabet = TextNormalizer.create_default()
    symbols = np.unique(alphabet.characters >> VALUE_SHIFT).astype(np.uint64)
    keys = symbols[_is_punctuation(symbols)]
    roles = np.zeros(len(keys) + 1, np.uint8)
    roles[UNKNOWN_ID] = WORD_FLAG
    return Vocabulary(alphabet, keys, roles, np.zeros(len(roles), np.int8), 0)


def load_common_words() -> dict[str, str]:
    """Return the most frequent words of each language in `text/languages.txt`, as a space-separated string."""
    words = defaultdict[str, str](str)
    for line in (files(__package__) / "text/languages.txt").read_text(encoding="utf-8").splitlines():
        if line and not line.startswith("#"):
            language, _, rest = line.partition(" ")
            words[language] += f" {rest}"
    return words


def _count_tokens(
    alphabet: TextNormalizer, texts: Sequence[StringArray]
) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
    """Return the sorted token keys and their counts. Partial counts are merged periodically to bound memory."""
    partial_counts = [(np.empty(0, np.uint64), np.empty(0, np.int64))]
    for _, chunk in chain.from_iterable(map(split_into_chunks, texts)):
        partial_counts.append(np.unique(alphabet.tokenize_texts(chunk).keys, return_counts=True))
        if sum(len(keys) for keys, _ in partial_counts[1:]) > max(len(partial_counts[0][0]), 1_000_000):
            partial_counts = [_merge_counts(partial_counts)]
    return _merge_counts(partial_counts)


def _merge_counts(
    parts: Sequence[tuple[NDArray[np.uint64], NDArray[np.int64]]],
) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
    """Merge `(keys, counts)` pairs into sorted unique keys and their total counts."""
    keys, inverse = np.unique(np.concatenate([keys for keys, _ in parts]), return_inverse=True)
    return keys, np.bincount(inverse, np.concatenate([counts for _, counts in parts])).astype(np.int64)


def _build_from_counts(
    alphabet: TextNormalizer,
    keys: NDArray[np.uint64],
    counts: NDArray[np.int64],
    synthetic_keys: NDArray[np.uint64],
    min_count: int,
) -> Vocabulary:
    word_count = max(int(counts[~_is_punctuation(keys)].sum()), 1)
    frequent_indices = np.argsort(-counts, kind="stable")[: min(int((counts >= min_count).sum()), _MAX_VOCABULARY_SIZE)]
    unknown_rate = max((counts.sum() - counts[frequent_indices].sum()) / word_count, _MIN_UNKNOWN_RATE)
    known_keys, frequencies = keys[frequent_indices], counts[frequent_indices] / word_count
    foreign_keys = _find_foreign_keys(alphabet, known_keys, frequencies)
    known_keys = np.concatenate([known_keys, np.setdiff1d(synthetic_keys, known_keys)])
    if _is_punctuation(known_keys).all():
        raise InputError("No word occurs twice in the training text. Check --text-column.")

    all_keys = np.concatenate([known_keys, np.setdiff1d(foreign_keys, known_keys)])
    frequencies = np.pad(frequencies, (0, len(all_keys) - len(frequencies)), constant_values=1e-9)
    is_foreign = np.isin(all_keys, foreign_keys)
    evidence = np.log(
        frequencies
        / (_FOREIGN_LOANWORD_RATE * frequencies + _FOREIGN_BASE_RATE + _FOREIGN_COMMON_WORD_RATE * is_foreign)
    )
    evidence = evidence.clip(np.where(is_foreign, _MIN_FOREIGN_WORD_EVIDENCE, _MIN_KNOWN_WORD_EVIDENCE))
    evidence = np.minimum(evidence, np.log1p(frequencies / _INFORMATIVE_FREQUENCY))
    evidence = np.where(np.isin(all_keys, synthetic_keys), np.maximum(evidence, ~is_foreign), evidence)
    evidence[_is_language_neutral(alphabet, all_keys)] = 0
    evidence = np.concatenate([[min(np.log(unknown_rate / _FOREIGN_UNKNOWN_RATE), 0)], evidence])

    roles = WORD_FLAG * (~_is_punctuation(all_keys) & (np.arange(len(all_keys)) < len(known_keys)))
    roles += NEGATION_FLAG * np.isin(all_keys, _compute_token_keys(alphabet, _NEGATION_WORDS))
    roles += CLAUSE_END_FLAG * np.isin(all_keys, _compute_token_keys(alphabet, _CLAUSE_DELIMITERS))
    quantized_evidence = np.round(evidence * _EVIDENCE_SCALE).astype(np.int8)
    return Vocabulary(
        alphabet,
        all_keys,
        np.pad(roles, (1, 0)).astype(np.uint8),
        quantized_evidence,
        int(_DEFAULT_MIN_EVIDENCE * _EVIDENCE_SCALE),
    )


def _compute_token_keys(alphabet: TextNormalizer, words: str) -> NDArray[np.uint64]:
    return np.unique(alphabet.tokenize_texts(StringArray.from_bytes([words.encode()])).keys)


def _get_unicode_categories(keys: NDArray[np.uint64]) -> NDArray[np.str_]:
    """Return the Unicode category of each single-character token, and "" for other tokens."""
    categories = np.full(len(keys), "", "U2")
    rows = np.flatnonzero((keys >= SYMBOL_KEY_BASE) & (keys < SYMBOL_KEY_BASE + 0x110000))
    categories[rows] = [unicodedata.category(chr(key - SYMBOL_KEY_BASE)) for key in keys[rows].tolist()]
    return categories


def _is_punctuation(keys: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """Emoji (category "So") and Chinese characters (category "Lo") count as words."""
    return ~np.isin(_get_unicode_categories(keys), ["", "So", "Lo", "Cn"])


def _is_language_neutral(alphabet: TextNormalizer, keys: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """Symbols and small numbers carry no evidence about the language."""
    numbers = _compute_token_keys(alphabet, " ".join(map(str, range(2100))))
    return ~np.isin(_get_unicode_categories(keys), ["", "Lo"]) | np.isin(keys, numbers)


def _find_foreign_keys(
    alphabet: TextNormalizer, known_keys: NDArray[np.uint64], frequencies: NDArray[np.float64]
) -> NDArray[np.uint64]:
    """Return the keys of the common words of other languages, excluding those of the training text's language."""
    keys_by_language = [_compute_token_keys(alphabet, text) for text in load_common_words().values()]
    native_keys = [
        keys for keys in keys_by_language if frequencies[np.isin(known_keys, keys)].sum() > _MIN_NATIVE_COVERAGE
    ]
    return np.setdiff1d(np.concatenate(keys_by_language), np.concatenate([known_keys[:0], *native_keys]))
