"""Build the inputs of word-sequence and bag-of-words graphs: truncate, group by length, and pad."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from scoreline.jit import compile_kernel
from scoreline.scoring import tokenizer_kernels
from scoreline.scoring.scores import InferenceFunction, Scores, TokenizedBatch
from scoreline.scoring.vocabulary import Vocabulary
from scoreline_schema.manifest import BagTokenizer, WordTokenizer

# The graph's input ids. The vocabulary's words start at `FIRST_WORD_ID`, and its bigrams follow them.
PADDING_ID, START_ID, UNKNOWN_ID, FIRST_WORD_ID = range(4)


class RaggedInputs(NamedTuple):
    """The input of text `i` is `ids[offsets[i]:offsets[i + 1]]`, with the same slice of `counts`."""

    ids: NDArray[np.int32]
    counts: NDArray[np.float32]
    offsets: NDArray[np.int64]

    @property
    def lengths(self) -> NDArray[np.int64]:
        return self.offsets[1:] - self.offsets[:-1]

    def pad_rows(
        self, text_indices: NDArray[np.int64], width: int, pad_left: bool = False
    ) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Return zero-padded ids and counts, both [len(text_indices), width]. No text may be longer than `width`."""
        ids, counts = np.zeros((len(text_indices), width), np.int64), np.zeros((len(text_indices), width), np.float32)
        _pad_rows(*self, text_indices, pad_left, ids, counts)
        return ids, counts


def group_by_length(lengths: NDArray[np.int64], token_budget: int) -> Iterator[NDArray[np.int64]]:
    """Yield groups of indices, longest texts first.

    After padding, a group of more than one text fits `token_budget` and is at most half padding.
    """
    order = np.argsort(-lengths, kind="stable")
    while len(order):
        width = max(int(lengths[order[0]]), 1)
        group = order[: max(token_budget // width, 1)]
        group_size = max(np.count_nonzero(2 * lengths[group] >= lengths[order[0]]), 1)
        yield order[:group_size]
        order = order[group_size:]


def compute_bigram_keys(ids: NDArray[np.int32]) -> NDArray[np.uint64]:
    """Return a key for each token and its predecessor."""
    keys = ids.astype(np.uint64)
    keys[1:] |= keys[:-1] << uint64(32)
    return keys


class WordLayout:
    """Inputs are `input_ids` (int64) and `counts` (float32), both [texts, tokens].

    For a word sequence, `counts` is 1 at each token and 0 at padding.
    """

    def __init__(self, settings: WordTokenizer | BagTokenizer, vocabulary: Vocabulary) -> None:
        self.settings, bigram_keys = settings, vocabulary.bigram_keys
        self.id_count = FIRST_WORD_ID + settings.words + len(bigram_keys)
        self._pad_left = isinstance(settings, WordTokenizer) and settings.padding == "before"
        self._bigram_table = (
            tokenizer_kernels.build_lookup_table(bigram_keys, np.arange(1, len(bigram_keys) + 1))
            if len(bigram_keys)
            else None
        )
        self._zero_weights = np.zeros(len(bigram_keys) + 1, np.int64)

    def fill_scores(self, batch: TokenizedBatch, run_inference: InferenceFunction, scores: Scores) -> None:
        inputs = self.build_inputs(batch.tokens.ids, batch.tokens.offsets)
        lengths = inputs.lengths
        scores.truncated[:] = batch.tokens.lengths > self.settings.max_tokens
        for group in group_by_length(lengths, batch.token_budget):
            ids, counts = inputs.pad_rows(group, max(lengths[group[0]], 1), self._pad_left)
            scores.probabilities[group] = run_inference({"input_ids": ids, "counts": counts})

    def build_inputs(self, ids: NDArray[np.int32], offsets: NDArray[np.int64]) -> RaggedInputs:
        """Convert vocabulary ids, as in `Tokens`, to truncated graph inputs."""
        lengths = np.minimum(offsets[1:] - offsets[:-1], self.settings.max_tokens)
        starts = offsets[:-1].copy() if self.settings.keep == "start" else offsets[1:] - lengths
        capacity = int(lengths.sum()) * (1 if self._bigram_table is None else 2) + len(lengths) + 1
        inputs = RaggedInputs(
            np.empty(capacity, np.int32), np.ones(capacity, np.float32), np.zeros(len(offsets), np.int64)
        )
        if isinstance(self.settings, WordTokenizer):
            _build_sequences(ids, starts, lengths, self.settings.words, *inputs)
        else:
            bigram_ids = np.zeros(len(ids), np.int32)
            if self._bigram_table is not None:
                tokenizer_kernels.look_up_keys(
                    compute_bigram_keys(ids),
                    offsets,
                    self._bigram_table,
                    self._zero_weights,
                    bigram_ids,
                    np.empty_like(lengths),
                )
            _build_bags(
                ids, bigram_ids, starts, lengths, self.settings.words, np.zeros(self.id_count, np.int32), *inputs
            )
        return RaggedInputs(inputs.ids[: inputs.offsets[-1]], inputs.counts[: inputs.offsets[-1]], inputs.offsets)


@compile_kernel
def _build_sequences(
    ids: Any, starts: Any, lengths: Any, word_count: int, input_ids: Any, counts: Any, offsets: Any
) -> None:
    id_count = 0
    for text_index in range(len(starts)):
        input_ids[id_count] = START_ID
        for index in range(lengths[text_index]):
            word = ids[uint64(starts[text_index] + index)]
            input_ids[uint64(id_count + 1 + index)] = UNKNOWN_ID + (word if word <= word_count else 0)
        id_count += 1 + lengths[text_index]
        offsets[text_index + 1] = id_count


@compile_kernel
def _build_bags(
    ids: Any,
    bigram_ids: Any,
    starts: Any,
    lengths: Any,
    word_count: int,
    occurrences: Any,
    input_ids: Any,
    counts: Any,
    offsets: Any,
) -> None:
    """Unknown words and bigrams are omitted. `occurrences` is all zeros between texts."""
    id_count = 0
    for text_index in range(len(starts)):
        for position in range(starts[text_index], starts[text_index] + lengths[text_index]):
            word, bigram = ids[uint64(position)], bigram_ids[uint64(position)] * (position > starts[text_index])
            for input_id in (
                UNKNOWN_ID + word * (word <= word_count),
                UNKNOWN_ID + (word_count + bigram) * (bigram > 0),
            ):
                input_ids[uint64(id_count)] = input_id
                id_count += (occurrences[uint64(input_id)] == 0) & (input_id != UNKNOWN_ID)
                occurrences[uint64(input_id)] += 1
        for index in range(offsets[text_index], id_count):
            counts[uint64(index)] = occurrences[uint64(input_ids[uint64(index)])]
            occurrences[uint64(input_ids[uint64(index)])] = 0
        offsets[text_index + 1], occurrences[UNKNOWN_ID] = id_count, 0


@compile_kernel
def _pad_rows(
    ids: Any, counts: Any, offsets: Any, text_indices: Any, pad_left: bool, padded_ids: Any, padded_counts: Any
) -> None:
    for row, text_index in enumerate(text_indices):
        length = min(offsets[text_index + 1] - offsets[text_index], padded_ids.shape[1])
        first_column = padded_ids.shape[1] - length if pad_left else 0
        for index in range(length):
            padded_ids[row, uint64(first_column + index)] = ids[uint64(offsets[text_index] + index)]
            padded_counts[row, uint64(first_column + index)] = counts[uint64(offsets[text_index] + index)]
