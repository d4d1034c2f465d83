"""Build the inputs of an `ngram` graph: the indices of the weights that are summed for each text.

A text has one feature per word (a different one within a negation's scope) and one hash bucket per bigram and trigram.
Feature 0 is padding, followed by the table for long texts and then the table for short texts. Any change to the output
of `_extract_features` requires a new `tokenizer_kernels.RULES_VERSION`.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import int64, uint64
from numpy.typing import NDArray

from scoreline.jit import compile_helper, compile_kernel
from scoreline.scoring.scores import InferenceFunction, Scores, TokenizedBatch
from scoreline.scoring.vocabulary import CLAUSE_END_FLAG, NEGATION_FLAG, Vocabulary
from scoreline_schema.manifest import NgramTokenizer

# Each text's features are padded to whole rows of this width, so padding averages half a row per text in any batch.
ROW_WIDTH = 16

# A negation's scope is this many tokens, or ends with its clause.
_NEGATION_SCOPE = 5
# Slots in the direct-mapped cache that deduplicates a text's features. Sized to fit the CPU's L1 cache.
_CACHE_SIZE = 4_096
_HASH_MULTIPLIERS = 0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93, 0xC2B2AE3D27D4EB4F
_UNIGRAM_MULTIPLIER, _BIGRAM_MULTIPLIER, _TRIGRAM_MULTIPLIER = map(uint64, _HASH_MULTIPLIERS)
# Hashed in place of the tokens before a text's first. Larger than any token id.
_START_ID = 1 << 24


class NgramFeatures(NamedTuple):
    rows: NDArray[np.int32]  # [rows, ROW_WIDTH]; row 0 is all padding
    row_offsets: NDArray[np.int64]  # text `i` has rows `row_offsets[i] + 1` to `row_offsets[i + 1]`, inclusive
    counts: NDArray[np.float32]  # per text, excluding padding
    is_short: NDArray[np.int64]  # per text: 1 if short, 0 if long

    def to_onnx_inputs(self) -> dict[str, NDArray[Any]]:
        """The keys are input names in stored graphs, so they must not change."""
        return {"rows": self.rows, "last_rows": self.row_offsets, "counts": self.counts, "short": self.is_short}


class NgramLayout:
    def __init__(self, settings: NgramTokenizer, vocabulary: Vocabulary) -> None:
        self._settings, self._token_flags = settings, vocabulary.token_flags
        short_table_start = 1 + 2 * len(vocabulary) + settings.buckets
        self.feature_count = short_table_start + 2 * len(vocabulary) + settings.short_buckets
        self._tables = np.array([[1, settings.buckets], [short_table_start, settings.short_buckets]], np.int64)

    def count_table_features(self, is_short: bool) -> int:
        """Return the feature count of the short-text or long-text table, including the padding feature.

        After the padding feature come each token id's plain and negated features, and then the hash buckets.
        """
        return 1 + 2 * len(self._token_flags) + int(self._tables[int(is_short), 1])

    def fill_scores(self, batch: TokenizedBatch, run_inference: InferenceFunction, scores: Scores) -> None:
        scores.probabilities[:] = run_inference(
            self.extract_features(batch.tokens.ids, batch.tokens.offsets).to_onnx_inputs()
        )

    def extract_features(
        self, ids: NDArray[np.int32], offsets: NDArray[np.int64], is_short: bool | None = None
    ) -> NgramFeatures:
        """Extract each text's features from the table that matches its length.

        Training passes `is_short` to use one table for texts of any length. Features are then numbered from 1.
        """
        text_count = len(offsets) - 1
        short_token_limit = self._settings.short_tokens if is_short is None else len(ids) if is_short else -1
        tables = (
            self._tables if is_short is None else np.array([[1, bucket_count] for bucket_count in self._tables[:, 1]])
        )
        features = np.empty(3 * len(ids) + ROW_WIDTH * (text_count + 2), np.int32)
        outputs = np.empty(text_count + 1, np.int64), np.empty(text_count, np.float32), np.empty(text_count, np.int64)
        cache = np.zeros(_CACHE_SIZE, np.int64)
        count = _extract_features(ids, offsets, self._token_flags, tables, short_token_limit, cache, features, *outputs)
        return NgramFeatures(features[:count].reshape(-1, ROW_WIDTH), *outputs)


@compile_helper
def _append_feature(
    feature: int64, text_tag: int64, cache: NDArray[np.int64], features: NDArray[np.int32], count: int64
) -> int64:
    """Append `feature` unless `cache` holds it for this text, which `text_tag` identifies. Return the new count."""
    slot = uint64(feature & _CACHE_SIZE - 1)
    features[uint64(count)] = feature
    count += cache[slot] != text_tag + feature
    cache[slot] = text_tag + feature
    return int64(count)


@compile_helper
def _get_bucket(hashed: uint64, bucket_count: int64) -> int64:
    return int64((hashed >> uint64(32)) * uint64(bucket_count) >> uint64(32))


@compile_kernel
def _extract_features(
    ids: NDArray[np.int32],
    offsets: NDArray[np.int64],
    token_flags: NDArray[np.uint8],
    tables: NDArray[np.int64],
    short_token_limit: int,
    cache: NDArray[np.int64],
    features: NDArray[np.int32],
    row_offsets: NDArray[np.int64],
    feature_counts: NDArray[np.float32],
    is_short: NDArray[np.int64],
) -> int64:
    for index in range(ROW_WIDTH):
        features[index] = 0
    count, row_offsets[0] = int64(ROW_WIDTH), 0
    for text_index in range(len(feature_counts)):
        is_short[text_index] = offsets[text_index + 1] - offsets[text_index] <= short_token_limit
        word_base, bucket_count = tables[is_short[text_index], 0], tables[is_short[text_index], 1]
        ngram_base = word_base + 2 * len(token_flags)
        start, text_tag, negation_remaining = count, int64(text_index + 1) << 32, 0
        previous_hash = previous_bigram = uint64(_START_ID) * _BIGRAM_MULTIPLIER
        for position in range(offsets[text_index], offsets[text_index + 1]):
            token = ids[uint64(position)]
            flags = token_flags[uint64(token)]
            negation_remaining = 0 if flags & CLAUSE_END_FLAG else negation_remaining
            token_hash = uint64(token + 1) * _UNIGRAM_MULTIPLIER
            token_hash ^= token_hash >> uint64(32)
            bigram = (previous_hash + token_hash) * _BIGRAM_MULTIPLIER
            trigram = (previous_bigram + token_hash) * _TRIGRAM_MULTIPLIER
            count = _append_feature(word_base + 2 * token + (negation_remaining > 0), text_tag, cache, features, count)
            count = _append_feature(ngram_base + _get_bucket(bigram, bucket_count), text_tag, cache, features, count)
            count = _append_feature(ngram_base + _get_bucket(trigram, bucket_count), text_tag, cache, features, count)
            negation_remaining = _NEGATION_SCOPE if flags & NEGATION_FLAG else negation_remaining - 1
            previous_hash, previous_bigram = token_hash * _TRIGRAM_MULTIPLIER, bigram
        feature_counts[text_index] = count - start
        for index in range(ROW_WIDTH):
            features[uint64(count + index)] = 0
        count += -count & ROW_WIDTH - 1
        row_offsets[text_index + 1] = count // ROW_WIDTH - 1
    return count
