"""Convert between token ids and words. The vocabulary stores only hashes, so words are recovered from the texts."""

import re
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from scoreline.scoring import tokenizer_kernels
from scoreline.scoring.model import split_into_chunks
from scoreline.scoring.vocabulary import Vocabulary
from scoreline.scoring.word_inputs import FIRST_WORD_ID
from scoreline_schema.string_array import StringArray

_SPECIAL_TOKENS = ["xxpad", "xxbos", "xxunk"]
_CASE_MARKERS = {tokenizer_kernels.CAPITALIZED_KEY: "xxmaj", tokenizer_kernels.ALL_CAPITALS_KEY: "xxup"}
_WORD_PATTERN = re.compile(r"[^\W_]+(?:['’][^\W_]+)*|\S+")
_CLITIC_PATTERN = re.compile(r"['’]?[^\W_]+")


def look_up_token_ids(vocabulary: Vocabulary, words: Sequence[str]) -> NDArray[np.int32]:
    """Return the token id of each word, or 0 if the word is unknown or tokenizes to several tokens."""
    has_case_markers = vocabulary.normalizer.case_flags is not None
    # A clitic such as "'s" is a token only after a word, so it gets the dummy prefix "a".
    prefix_lengths = np.array([has_case_markers and len(word) > 1 and word[0] in "'’" for word in words], np.int64)
    tokens = vocabulary.encode_texts(
        StringArray.from_bytes(
            [
                ("a" * prefix_length + word.lower()).encode()
                for prefix_length, word in zip(prefix_lengths, words, strict=True)
            ]
        )
    )
    last_ids = np.append(tokens.ids, np.int32(0))[tokens.offsets[1:] - 1]
    return np.where(tokens.lengths == 1 + prefix_lengths, last_ids, 0).astype(np.int32)


def recover_words(vocabulary: Vocabulary, word_count: int, texts: Iterable[StringArray]) -> list[str]:
    """Return the word for each network input id, by searching the `texts` that the vocabulary was built from."""
    spellings = ["xxunk", *map(_decode_symbol, vocabulary.keys[:word_count].tolist())]
    is_missing = np.zeros(len(vocabulary), np.bool_)
    is_missing[: len(spellings)] = [not word for word in spellings]
    for _, chunk in chain.from_iterable(map(split_into_chunks, texts)):
        if not is_missing.any():
            break
        tokens = vocabulary.encode_texts(chunk)
        rows = np.unique(tokens.offsets.searchsorted(np.flatnonzero(is_missing[tokens.ids]), side="right") - 1)
        unique_fragments = b" ".join(set(b" ".join(chunk.take(rows).tolist()).split())).decode().lower()
        candidates = sorted(
            {
                *_WORD_PATTERN.findall(unique_fragments),
                *_CLITIC_PATTERN.findall(unique_fragments),
                *re.findall(r"[^\W_]+", unique_fragments),
            },
            key=_get_shortlex_key,
        )
        for word, token_id in zip(candidates, look_up_token_ids(vocabulary, candidates).tolist(), strict=True):
            if is_missing[token_id]:
                spellings[token_id], is_missing[token_id] = word.replace("’", "'"), False
    # Use a placeholder for a word that was not found, such as one that is interrupted by markup.
    spellings = [word or f"xxword{index}" for index, word in enumerate(spellings)]
    assert len(_SPECIAL_TOKENS) == FIRST_WORD_ID
    bigrams = [f"{spellings[key >> 32]} {spellings[key % 2**32]}" for key in vocabulary.bigram_keys.tolist()]
    return [*_SPECIAL_TOKENS, *spellings[1:], *bigrams]


def _decode_symbol(key: int) -> str:
    """Return the text of a case marker or a single-character token, or "" for a hashed word."""
    return _CASE_MARKERS.get(key) or (
        chr(key - tokenizer_kernels.SYMBOL_KEY_BASE)
        if 0 < key - tokenizer_kernels.SYMBOL_KEY_BASE < tokenizer_kernels.CODE_POINT_COUNT
        else ""
    )


def _get_shortlex_key(word: str) -> tuple[int, str]:
    return len(word), word
