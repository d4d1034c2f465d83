"""Character normalization tables. Each model stores a copy, so a Unicode update in Python cannot change its scores."""

import functools
import html.entities
import unicodedata
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from scoreline.scoring import tokenizer_kernels
from scoreline_schema.string_array import StringArray

# Apostrophes are dropped, so that "don't", "don’t" and "dont" are one word.
_APOSTROPHES = "'`´‘’‚‛ʼʹ′＇"
_REPLACEMENTS = dict.fromkeys("“”„‟«»″", '"') | dict.fromkeys("‐‑‒–—―−", "-") | {"…": ".", "\ufffd": " ", "♥": "❤"}
# Accents, variation selectors and skin tones.
_MODIFIER_RANGES = (range(0x300, 0x370), range(0xFE00, 0xFE10), range(0x1F3FB, 0x1F400))
# Thai, Japanese and Chinese have no spaces between words, so each character is a token.
_UNSPACED_SCRIPT_RANGES = (range(0xE00, 0xE80), range(0x3040, 0x3100), range(0x3400, 0xA000))
# The capacity of one table entry.
_MAX_LETTERS = 3


class TokenKeys(NamedTuple):
    """The token keys of text `i` are `keys[offsets[i]:offsets[i + 1]]`."""

    keys: NDArray[np.uint64]
    offsets: NDArray[np.int64]


class TextNormalizer:
    def __init__(
        self, characters: NDArray[np.uint32], entities: NDArray[np.uint64], case_flags: NDArray[np.uint8] | None = None
    ) -> None:
        """`characters` has an entry per code point. `entities` has a row of HTML entity keys and one of code points.

        With `case_flags`, also per code point, capitalization and apostrophes produce tokens: see
        `tokenizer_kernels.tokenize_with_case_markers`.
        """
        self.characters, self.entities, self.case_flags = characters, entities, case_flags
        auxiliary_table = tokenizer_kernels.build_byte_table(characters) if case_flags is None else case_flags
        self._tokenize: Callable[..., None] = (
            tokenizer_kernels.tokenize_texts if case_flags is None else tokenizer_kernels.tokenize_with_case_markers
        )
        self._tables = auxiliary_table, characters, tokenizer_kernels.build_lookup_table(entities[0], entities[1])

    @classmethod
    @functools.cache
    def create_default(cls) -> Self:
        """Return the normalizer for a new model, which folds case and removes accents, apostrophes and HTML."""
        characters = np.array(
            [_build_entry(chr(code)) for code in range(tokenizer_kernels.CODE_POINT_COUNT)], np.uint32
        )
        # Sorted, so that of two names that differ only in case the lower-case one wins.
        code_by_entity = {
            tokenizer_kernels.compute_key(name[:-1].lower()) % 2**64: ord(text[0])
            for name, text in sorted(html.entities.html5.items())
            if name.endswith(";")
        }
        return cls(characters, np.array([list(code_by_entity), list(code_by_entity.values())], np.uint64))

    def copy_with_case_markers(self) -> Self:
        """Return a copy that emits capitalization markers and splits words at apostrophes."""
        case_flags = np.array(
            [chr(code).isupper() * tokenizer_kernels.UPPERCASE for code in range(tokenizer_kernels.CODE_POINT_COUNT)],
            np.uint8,
        )
        case_flags[list(map(ord, _APOSTROPHES))] = tokenizer_kernels.APOSTROPHE
        return type(self)(self.characters, self.entities, case_flags)

    def tokenize_texts(self, texts: StringArray) -> TokenKeys:
        keys = np.empty(len(texts.data) + 1, np.uint64)
        offsets = np.empty(len(texts) + 1, np.int64)
        self._tokenize(texts.data, texts.offsets, *self._tables, keys, offsets)
        return TokenKeys(keys[: offsets[-1]], offsets)


def _build_entry(character: str) -> int:
    """Return the table entry for `character`, in the bit layout that `tokenizer_kernels` defines."""
    folded = _fold_character(character)
    if not folded:
        return tokenizer_kernels.IGNORED
    category = unicodedata.category(folded[0])
    if category[0] == "Z" or category == "Cc":
        return 0
    if category[0] in "LMN" and not _is_in_ranges(folded[0], _UNSPACED_SCRIPT_RANGES):
        letters = folded[:_MAX_LETTERS]
        flags = (
            tokenizer_kernels.LETTER | tokenizer_kernels.VISIBLE | (len(letters) - 1) << tokenizer_kernels.EXTRA_SHIFT
        )
        return (tokenizer_kernels.compute_key(letters) << tokenizer_kernels.VALUE_SHIFT | flags) % 2**32
    return (
        tokenizer_kernels.SYMBOL_KEY_BASE + ord(folded[0])
    ) << tokenizer_kernels.VALUE_SHIFT | tokenizer_kernels.VISIBLE


def _fold_character(character: str) -> str:
    if "\x80" <= character <= "\x9f":  # Windows-1252 that was decoded as Latin-1
        character = character.encode("latin-1").decode("cp1252", "replace")
    if character in _APOSTROPHES or unicodedata.category(character) == "Cf":
        return ""
    character = _REPLACEMENTS.get(character, character)
    decomposed = unicodedata.normalize("NFKD", character)
    if len(decomposed) > 1 and not character.isalpha():  # "™" and "½" are not parts of words
        decomposed = character
    folded = unicodedata.normalize("NFKD", decomposed.upper().casefold())
    return "".join(part for part in folded if part not in _APOSTROPHES and not _is_in_ranges(part, _MODIFIER_RANGES))


def _is_in_ranges(character: str, ranges: tuple[range, ...]) -> bool:
    return any(ord(character) in code_range for code_range in ranges)
