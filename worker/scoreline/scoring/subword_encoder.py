"""Encode batches of text with a Hugging Face `tokenizer.json`, and split the ids into windows."""

import os
import unicodedata
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from scoreline.errors import ModelError
from scoreline.scoring.wordpiece import TokenSequences, WordPieceEncoder
from scoreline_schema.manifest import SubwordTokenizer
from scoreline_schema.string_array import StringArray

# About 15 ms of the library's work, which outweighs starting a thread.
_MIN_CHARACTERS_PER_THREAD = 30_000


class SubwordEncoder:
    """Thread-safe."""

    def __init__(self, settings: SubwordTokenizer, model_directory: Path, thread_count: int = 1) -> None:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its thread pool ignores the container's CPU quota
        from tokenizers import Tokenizer

        path = model_directory / settings.subwords
        try:
            self._tokenizer = Tokenizer.from_buffer(path.read_bytes())
        except Exception as error:  # the library raises plain exceptions
            raise ModelError(f"{path} is damaged ({error}). Import the model again.") from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True  # "[SEP]" in a review is text
        definition = msgspec.json.decode(self._tokenizer.to_str())
        self._wordpiece = WordPieceEncoder(definition) if WordPieceEncoder.supports_definition(definition) else None
        self.settings, self._thread_count = settings, thread_count

    def encode_texts(self, texts: StringArray) -> TokenSequences:
        """Return each text's ids, without special tokens."""
        if self._wordpiece:
            return self._wordpiece.encode_texts(texts, self._encode_with_library)
        return self._encode_with_library(texts.decode_texts())

    def encode_windows(
        self, texts: StringArray, excluded_rows: Collection[int] = ()
    ) -> tuple[TokenSequences, NDArray[np.int64]]:
        """Return all texts' windows, in order and with special tokens, and each text's window count.

        A text is split evenly into the minimum number of windows. It has none if it is in `excluded_rows`, or if its
        only in-vocabulary tokens are punctuation.
        """
        sequences, prefix, suffix = self.encode_texts(texts), self.settings.prefix, self.settings.suffix
        window_counts = -(-sequences.lengths // (self.settings.window - len(prefix) - len(suffix)))
        window_counts[[*excluded_rows, *self._find_unreadable_rows(sequences)]] = 0
        rows = np.repeat(np.arange(len(texts)), window_counts)
        window_indices = np.arange(len(rows)) - (window_counts.cumsum() - window_counts)[rows]
        lengths, counts = sequences.lengths[rows], window_counts[rows]
        offsets = np.zeros(len(rows) + 1, np.int64)
        np.cumsum(
            lengths * (window_indices + 1) // counts - lengths * window_indices // counts + len(prefix) + len(suffix),
            out=offsets[1:],
        )
        ids, is_text = np.empty(offsets[-1], np.int32), np.ones(offsets[-1], np.bool_)
        for special_ids, starts in (prefix, offsets[:-1]), (suffix, offsets[1:] - len(suffix)):
            indices = starts[:, None] + np.arange(len(special_ids))
            ids[indices], is_text[indices] = special_ids, False
        ids[is_text] = sequences.ids[np.repeat(window_counts > 0, sequences.lengths)]
        return TokenSequences(ids, offsets), window_counts

    def _find_unreadable_rows(self, sequences: TokenSequences) -> list[int]:
        ids, offsets = sequences
        rows = np.unique(offsets.searchsorted(np.flatnonzero(ids == self.settings.unknown), "right") - 1)
        return [
            row
            for row in rows.tolist()
            if not any(map(_is_word_character, self._tokenizer.decode(ids[offsets[row] : offsets[row + 1]].tolist())))
        ]

    def _encode_with_library(self, texts: list[str]) -> TokenSequences:
        def encode_chunk(chunk: list[str]) -> list[list[int]]:
            return [encoding.ids for encoding in self._tokenizer.encode_batch_fast(chunk, add_special_tokens=False)]

        thread_count = min(self._thread_count, sum(map(len, texts)) // _MIN_CHARACTERS_PER_THREAD)
        if thread_count > 1:
            chunk_size = -(-len(texts) // thread_count)
            with ThreadPoolExecutor(thread_count) as pool:
                chunks = pool.map(
                    encode_chunk, (texts[start : start + chunk_size] for start in range(0, len(texts), chunk_size))
                )
                id_lists = list(chain.from_iterable(chunks))
        else:
            id_lists = encode_chunk(texts)
        offsets = np.cumsum([0, *map(len, id_lists)], dtype=np.int64)
        return TokenSequences(np.fromiter(chain.from_iterable(id_lists), np.int32, offsets[-1]), offsets)


def _is_word_character(character: str) -> bool:
    return character.isalnum() or unicodedata.category(character) == "So"
