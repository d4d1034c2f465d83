"""A model's word vocabulary, with per-token weights for detecting text in other languages."""

from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from scoreline.scoring import tokenizer_kernels
from scoreline.scoring.arrays import open_arrays, validate_array
from scoreline.scoring.normalization import TextNormalizer, TokenKeys
from scoreline_schema.review import Reason, Rejection
from scoreline_schema.string_array import StringArray

UNKNOWN_ID = 0  # the id of every out-of-vocabulary token

# Bits of `Vocabulary.token_flags`.
WORD_FLAG = 1  # not punctuation; a text without such a token is rejected
NEGATION_FLAG = 2
CLAUSE_END_FLAG = 4

_EMPTY = Rejection(Reason.EMPTY, "the text is blank, or only markup")
NO_KNOWN_WORD = Rejection(Reason.UNREADABLE, "the text has no word that the model knows")
_OTHER_LANGUAGE = Rejection(Reason.UNREADABLE, "the text does not seem to be in the model's language")
# One int64 sum holds the known-word count in its low bits and the language score above this shift.
_LANGUAGE_SCORE_SHIFT = 32


class Tokens(NamedTuple):
    """The token ids of text `i` are `ids[offsets[i]:offsets[i + 1]]`."""

    ids: NDArray[np.int32]
    offsets: NDArray[np.int64]
    known_word_counts: NDArray[np.int64]  # per text
    language_scores: NDArray[np.int64]  # per text: the sum of its tokens' language weights

    @property
    def lengths(self) -> NDArray[np.int64]:
        return self.offsets[1:] - self.offsets[:-1]


class Vocabulary:
    def __init__(
        self,
        normalizer: TextNormalizer,
        keys: NDArray[np.uint64],
        token_flags: NDArray[np.uint8],
        language_weights: NDArray[np.int8],
        min_language_score: int,
        bigram_keys: NDArray[np.uint64] | None = None,
    ) -> None:
        """`keys[i]` has id `i + 1`. Lookup is fastest with frequent tokens first.

        `token_flags` and `language_weights` are indexed by id. A text whose weights sum to less than
        `min_language_score` is rejected as another language. `bigram_keys` are the model's bigrams, from
        `word_inputs.compute_bigram_keys`.
        """
        self.normalizer, self.keys, self.token_flags, self.language_weights = (
            normalizer,
            keys,
            token_flags,
            language_weights,
        )
        self.min_language_score = min_language_score
        self.bigram_keys = keys[:0] if bigram_keys is None else bigram_keys
        self._table = tokenizer_kernels.build_lookup_table(keys, np.arange(1, len(keys) + 1))
        self._packed_weights = (language_weights.astype(np.int64) << _LANGUAGE_SCORE_SHIFT) + (token_flags & WORD_FLAG)

    def __len__(self) -> int:
        """Return the number of ids, including `UNKNOWN_ID`."""
        return len(self.token_flags)

    @classmethod
    def from_file(cls, path: Path) -> Self:
        with open_arrays(path) as arrays:
            keys, bigram_keys = (
                validate_array(array, np.uint64, (array.size % (2**tokenizer_kernels.VALUE_BITS - 1),))
                for array in (arrays["keys"], arrays.get("pairs", np.empty(0, np.uint64)))
            )
            entities = validate_array(arrays["entities"], np.uint64, (2, arrays["entities"].size // 2))
            case_flags = (
                validate_array(arrays["marks"], np.uint8, (tokenizer_kernels.CODE_POINT_COUNT,))
                if "marks" in arrays
                else None
            )
            return cls(
                TextNormalizer(
                    validate_array(arrays["characters"], np.uint32, (tokenizer_kernels.CODE_POINT_COUNT,)),
                    entities,
                    case_flags,
                ),
                keys,
                validate_array(arrays["roles"], np.uint8, (len(keys) + 1,)),
                validate_array(arrays["evidence"], np.int8, (len(keys) + 1,)),
                int(arrays["least_evidence"]),
                bigram_keys,
            )

    def write_file(self, path: Path) -> None:
        """Write an npz file. Its keys are a stored format, so they differ from the attribute names."""
        optional_arrays: dict[str, Any] = {
            "marks": self.normalizer.case_flags,
            "pairs": self.bigram_keys if len(self.bigram_keys) else None,
        }
        with path.open("wb") as file:
            np.savez(
                file,
                characters=self.normalizer.characters,
                entities=self.normalizer.entities,
                keys=self.keys,
                roles=self.token_flags,
                evidence=self.language_weights,
                least_evidence=self.min_language_score,
                **{name: array for name, array in optional_arrays.items() if array is not None},
            )

    def encode_texts(self, texts: StringArray) -> Tokens:
        return self.encode_keys(self.normalizer.tokenize_texts(texts))

    def encode_keys(self, token_keys: TokenKeys) -> Tokens:
        ids = np.empty(len(token_keys.keys), np.int32)
        totals = np.empty(len(token_keys.offsets) - 1, np.int64)
        tokenizer_kernels.look_up_keys(
            token_keys.keys, token_keys.offsets, self._table, self._packed_weights, ids, totals
        )
        return Tokens(
            ids, token_keys.offsets, totals & (1 << _LANGUAGE_SCORE_SHIFT) - 1, totals >> _LANGUAGE_SCORE_SHIFT
        )

    def find_rejections(self, tokens: Tokens) -> dict[int, Rejection]:
        """Return the rejections of empty, out-of-vocabulary and other-language texts, by row."""
        (rows,) = ((tokens.known_word_counts == 0) | (tokens.language_scores < self.min_language_score)).nonzero()
        offsets, known_word_counts = tokens.offsets, tokens.known_word_counts
        return {
            row: _OTHER_LANGUAGE
            if known_word_counts[row]
            else _EMPTY
            if offsets[row] == offsets[row + 1]
            else NO_KNOWN_WORD
            for row in rows.tolist()
        }
