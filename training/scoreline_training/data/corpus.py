"""Tokenized texts and their training targets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from scoreline.jit import compile_kernel

# Corpus-wide operations run in chunks of this many tokens, so that no temporary array is as large as the corpus.
_CHUNK_TOKENS = 100_000


@dataclass(frozen=True, slots=True, eq=False)
class Corpus:
    """Text `i` is `ids[starts[i]:][:lengths[i]]`. Every corpus derived from this one shares its `ids` buffer."""

    ids: NDArray[np.int32]
    starts: NDArray[np.int64]
    lengths: NDArray[np.int64]
    targets: NDArray[np.float32]  # [text_count, label_count]; each row sums to 1

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: NDArray[Any] | slice) -> Self:
        return type(self)(self.ids, self.starts[rows], self.lengths[rows], self.targets[rows])

    @classmethod
    def from_lengths(cls, ids: NDArray[np.int32], lengths: NDArray[np.int64], targets: NDArray[np.floating]) -> Self:
        """Create a corpus from texts that are contiguous in `ids`."""
        return cls(ids, lengths.cumsum() - lengths, lengths, targets.astype(np.float32))

    @classmethod
    def concatenate(cls, corpora: Sequence[Self]) -> Self:
        assert all(corpus.ids is corpora[0].ids for corpus in corpora)
        columns = ([getattr(corpus, name) for corpus in corpora] for name in ("starts", "lengths", "targets"))
        return cls(corpora[0].ids, *map(np.concatenate, columns))

    @property
    def label_indices(self) -> NDArray[np.int64]:
        return np.asarray(self.targets.argmax(axis=1), np.int64)

    def pack_token_ids(self) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """Return the concatenated token ids and the `len(self) + 1` offsets of the texts, in the tokenizer's format."""
        offsets = np.concatenate([[0], self.lengths.cumsum()])
        ids = np.empty(offsets[-1], np.int32)
        _copy_token_ids(self.ids, np.ascontiguousarray(self.starts), offsets, ids)
        return ids, offsets

    def iterate_chunks(self, chunk_tokens: int = _CHUNK_TOKENS) -> Iterator[slice]:
        """Return consecutive row slices of about `chunk_tokens` tokens each."""
        boundaries = np.flatnonzero(np.diff((self.lengths + 1).cumsum() // chunk_tokens)) + 1
        return map(slice, [0, *boundaries.tolist()], [*boundaries.tolist(), len(self)], strict=False)

    def count_tokens(self, vocabulary_size: int) -> NDArray[np.int64]:
        """Return the frequency of each token id, as an array of length `vocabulary_size`."""
        chunk_counts = (
            np.bincount(self[rows].pack_token_ids()[0], minlength=vocabulary_size)
            for rows in self.iterate_chunks(2_000_000)
        )
        return sum(chunk_counts, np.zeros(vocabulary_size, np.int64))

    def filter_by_vocabulary(self, max_token_id: int) -> Self:
        """Return the texts in which every token id is in `[1, max_token_id]`. Id 0 is the unknown token."""
        ids, offsets = self.pack_token_ids()
        cumulative_unknown = np.concatenate([[0], ((ids == 0) | (ids > max_token_id)).cumsum()])
        return self[np.diff(cumulative_unknown[offsets]) == 0]

    def replace_targets(self, targets: NDArray[np.floating]) -> Self:
        return replace(self, targets=targets.astype(np.float32))

    def keep_last_tokens(self, token_count: int) -> Self:
        """Truncate each text to its last `token_count` tokens."""
        lengths = np.minimum(self.lengths, token_count)
        return replace(self, starts=self.starts + self.lengths - lengths, lengths=lengths)

    def split_into_excerpts(self, min_tokens: int) -> Self:
        """Split each text evenly into parts of at least `min_tokens` tokens. Drop texts too short for two parts."""
        long_texts = self[self.lengths >= 2 * min_tokens]
        part_counts = long_texts.lengths // min_tokens
        repeated = long_texts[np.arange(len(long_texts)).repeat(part_counts)]
        part_indices = np.arange(len(repeated)) - (part_counts.cumsum() - part_counts).repeat(part_counts)
        lengths = repeated.lengths // part_counts.repeat(part_counts)
        return replace(repeated, starts=repeated.starts + part_indices * lengths, lengths=lengths)

    def split_into_sentences(self, is_sentence_end: NDArray[np.bool_], short_tokens: int) -> Self:
        """Split texts longer than `short_tokens` into sentences, which inherit the target. Keep other texts whole."""
        parts = []
        for chunk in map(self.__getitem__, self.iterate_chunks()):
            ids, offsets = chunk.pack_token_ids()
            is_terminator = is_sentence_end[ids] & (chunk.lengths > short_tokens).repeat(chunk.lengths)
            boundaries = np.union1d(offsets, np.flatnonzero(is_terminator[:-1] & ~is_terminator[1:]) + 1)
            text_indices = offsets.searchsorted(boundaries[:-1], side="right") - 1
            starts = chunk.starts[text_indices] + boundaries[:-1] - offsets[text_indices]
            parts.append(type(self)(self.ids, starts, np.diff(boundaries), chunk.targets[text_indices]))
        return self.concatenate(parts)

    def sample_texts(self, max_tokens: int, seed: int = 0) -> Self:
        """Return a random sample of about `max_tokens` tokens, or every text if the corpus is no larger."""
        return self[np.random.default_rng(seed).random(len(self)) * self.lengths.sum() <= max_tokens]


@compile_kernel
def _copy_token_ids(ids: NDArray[np.int32], starts: Any, offsets: Any, output: NDArray[np.int32]) -> None:
    for text_index in range(len(starts)):
        start, output_start = uint64(starts[text_index]), uint64(offsets[text_index])
        for token_index in range(uint64(offsets[text_index + 1] - offsets[text_index])):
            output[output_start + token_index] = ids[start + token_index]
