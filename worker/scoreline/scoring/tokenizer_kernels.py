"""Split UTF-8 into tokens (words, punctuation marks and emoji), and look them up in a vocabulary.

A token's key is a 64-bit hash of its folded characters. Any change to these kernels' output requires a new
`RULES_VERSION`. Indices are unsigned, so that numba omits its check for negative indices.
"""

import functools
from typing import Any

import numpy as np
from numpy import int64, uint64
from numpy.typing import NDArray

from scoreline.jit import compile_helper, compile_kernel

RULES_VERSION = 1

# A character table entry holds, from the lowest bit: flags, the count of extra letters ("ß" folds to "ss"), the value.
LETTER = 1  # continues a word
VISIBLE = 2  # is part of a token
IGNORED = 4  # is skipped, without ending a word
EXTRA_SHIFT = 3
VALUE_SHIFT = 5
# A key is rotated by this many bits per letter, so that ASCII words of up to nine letters never collide.
ROTATION_BITS = 7
# All emoji are below this code point. Higher code points are clamped to the last table entry.
CODE_POINT_COUNT = 0x20000
# A slot of a lookup table holds 40 bits of a key's hash above a 24-bit value. An empty slot is 0.
VALUE_BITS = 24

# A symbol's key is this base plus its code point, which collides with no word's key.
SYMBOL_KEY_BASE = 1 << 26
# Values of `case_flags` in `tokenize_with_case_markers`.
UPPERCASE, APOSTROPHE = 1, 2
# Marker tokens that precede a capitalized or all-uppercase word. No input character produces these keys.
CAPITALIZED_KEY, ALL_CAPITALS_KEY = SYMBOL_KEY_BASE + 0xF0000, SYMBOL_KEY_BASE + 0xF0001

_HASH_MULTIPLIER = 0x9E3779B97F4A7C15
_MAX_ENTITY_LENGTH = 32
_SPACE, _ZERO_WIDTH_SPACE, _SMILE, _FROWN = map(ord, " \u200b🙂🙁")
_AMPERSAND, _HASH, _SEMICOLON, _COLON, _LESS_THAN, _GREATER_THAN, _SLASH, _EQUALS, _EXCLAMATION, _DASH = b"&#;:<>/=!-"
_APOSTROPHE = ord("'")
_LEFT_PARENTHESIS, _RIGHT_PARENTHESIS, _ZERO, _NINE, _A, _F, _X, _Z = b"()09afxz"

ByteArray = NDArray[np.uint8]
HashTable = NDArray[np.uint64]


def compute_key(letters: str) -> int:
    """Return the key of a word that is already folded."""
    return functools.reduce(
        lambda key, letter: (key << ROTATION_BITS | key >> 64 - ROTATION_BITS) % 2**64 + ord(letter), letters, 0
    )


# Inline tags may occur inside a word. Every other tag is a word boundary.
_INLINE_TAGS = tuple(uint64(compute_key(tag)) for tag in ("a", "b", "i", "u", "em", "strong", "span", "font", "mark"))


def build_lookup_table(keys: NDArray[np.uint64], values: NDArray[np.integer]) -> HashTable:
    """Build an open-addressing table for `_find_value`. Values must be positive. Earlier keys need fewer probes."""
    mask = (1 << (2 * len(keys)).bit_length()) - 1
    table = np.zeros(mask + 1, np.uint64)
    hashes = (keys ^ keys >> 32) * uint64(_HASH_MULTIPLIER) >> VALUE_BITS
    entries = hashes << VALUE_BITS | values.astype(np.uint64)
    slots = (hashes >> 16).astype(np.intp) & mask
    while len(entries):
        free_indices = np.flatnonzero(table[slots] == 0)[::-1]
        table[slots[free_indices]] = entries[free_indices]
        has_collided = table[slots] != entries
        entries, slots = entries[has_collided], (slots[has_collided] + 1) & mask
    return table


def build_byte_table(characters: NDArray[np.uint32]) -> NDArray[np.int64]:
    """Unpack single-byte entries for the fast path of `tokenize_texts`: 256 letter masks, values and visible flags.

    A mask is -1 for a letter, 0 for another character, and 1 for a byte that requires the slow path.
    """
    entries = np.full(256, IGNORED, np.int64)
    entries[:128] = characters[:128]
    entries[[_AMPERSAND, _LESS_THAN, _COLON]] = IGNORED
    masks = np.where(entries & IGNORED, 1, -(entries & LETTER))
    return np.concatenate([masks, entries >> VALUE_SHIFT, entries >> 1 & 1])


@compile_helper
def _find_value(table: HashTable, key: uint64) -> int64:
    hashed = (key ^ key >> uint64(32)) * uint64(_HASH_MULTIPLIER) >> uint64(VALUE_BITS)
    slot = hashed >> uint64(16)
    while True:
        entry = table[slot & uint64(len(table) - 1)]
        if entry >> uint64(VALUE_BITS) == hashed or not entry:
            return int64(entry & uint64((1 << VALUE_BITS) - 1))
        slot += uint64(1)


@compile_helper
def _rotate_key(key: uint64) -> uint64:
    return key << uint64(ROTATION_BITS) | key >> uint64(64 - ROTATION_BITS)


@compile_helper
def _decode_entity(data: ByteArray, start: Any, end: Any, entities: HashTable) -> tuple[Any, Any]:
    """Return the code point of the HTML entity at `start` and the index after its semicolon, or `(0, start)`."""
    is_numeric = start + 1 < end and data[start] == _HASH
    base = 16 if is_numeric and data[start + 1] | 32 == _X else 10
    index = start + is_numeric + (base == 16)
    number, key = int64(0), uint64(0)
    while index < end and index - start < _MAX_ENTITY_LENGTH:
        byte = data[index]
        index += 1
        if byte == _SEMICOLON:
            return (number if is_numeric else _find_value(entities, key)), index
        if _ZERO <= byte <= _NINE:
            digit = byte - _ZERO
        elif _A <= byte | 32 <= _Z and (not is_numeric or (base == 16 and byte | 32 <= _F)):
            digit = (byte | 32) - _A + 10
        else:
            break
        key = _rotate_key(key) + uint64(byte | 32)
        if number < CODE_POINT_COUNT:
            number = number * base + digit
    return int64(0), start


@compile_helper
def _decode_code_point(data: ByteArray, index: Any, end: Any) -> tuple[Any, Any]:
    """Return the code point at `index` and the next index. Invalid UTF-8 decodes arbitrarily, but within bounds."""
    lead_byte = int64(data[uint64(index)])
    if lead_byte < 0xC0 or index + 2 > end:
        return lead_byte, index + 1
    code = lead_byte << 6 | data[uint64(index + 1)] & 0x3F
    if lead_byte < 0xE0 or index + 3 > end:
        return code & 0x7FF, index + 2
    code = code << 6 | data[uint64(index + 2)] & 0x3F
    if lead_byte < 0xF0 or index + 4 > end:
        return code & 0xFFFF, index + 3
    return (code << 6 | data[uint64(index + 3)] & 0x3F) & 0x1FFFFF, index + 4


@compile_helper
def _decode_character(data: ByteArray, index: Any, end: Any, entities: HashTable) -> tuple[Any, Any]:
    """Like `_decode_code_point`, but also decode HTML entities, including repeatedly escaped ones."""
    code, index = _decode_code_point(data, index, end)
    while code == _AMPERSAND:
        entity_code, next_index = _decode_entity(data, index, end, entities)
        if not entity_code:
            break
        code, index = entity_code, next_index
    return code, index


@compile_helper
def _decode_tag(data: ByteArray, start: Any, end: Any, entities: HashTable) -> tuple[Any, Any]:
    """Return the replacement for the tag whose "<" precedes `start` and the next index, or "<" if it is not a tag.

    Words after the tag name indicate prose, as in "a <b or c> d", unless one has a value ("="). The search stops at the
    next "<", which keeps tokenization linear.
    """
    index, name, in_name, is_prose, has_value = start, uint64(0), True, False, False
    while index < end:
        code, index = _decode_character(data, index, end, entities)
        if code == _LESS_THAN:
            break
        if code == _GREATER_THAN:
            if not has_value and (is_prose or not name):
                break
            return (_ZERO_WIDTH_SPACE if name in _INLINE_TAGS else _SPACE), index
        if not in_name:
            has_value |= code == _EQUALS
            is_prose |= code > _SPACE and code != _SLASH
        elif _A <= code | 32 <= _Z or (name and (_ZERO <= code <= _COLON or code == _DASH)):
            name = _rotate_key(name) + uint64(code | 32)
        elif name and (code <= _SPACE or code == _SLASH):
            in_name = False
        elif not name and code == _EXCLAMATION:  # a comment or a doctype
            in_name, has_value = False, True
        elif name or code != _SLASH:
            break
    return _LESS_THAN, start


@compile_helper
def _decode_markup(data: ByteArray, index: Any, end: Any, entities: HashTable) -> tuple[Any, Any]:
    """Like `_decode_character`, but decode an HTML tag or an emoticon as one character."""
    code, index = _decode_character(data, index, end, entities)
    if code == _LESS_THAN:
        return _decode_tag(data, index, end, entities)
    parenthesis_index = index + (index < end and data[index] == _DASH)
    if (
        code == _COLON
        and parenthesis_index < end
        and (data[parenthesis_index] == _LEFT_PARENTHESIS or data[parenthesis_index] == _RIGHT_PARENTHESIS)
    ):
        return (_SMILE if data[parenthesis_index] == _RIGHT_PARENTHESIS else _FROWN), parenthesis_index + 1
    return code, index


@compile_helper
def _append_character(
    keys: NDArray[np.uint64], key_count: Any, key: uint64, value: Any, join_mask: Any, after_visible: Any
) -> tuple[uint64, Any]:
    """Append a character to the current token if `join_mask` is -1. If it is 0, emit that token and start another.

    This is branchless because word boundaries are unpredictable, and a misprediction costs as much as a whole word.
    """
    keys[uint64(key_count)] = key
    return (_rotate_key(key) & uint64(join_mask)) + uint64(value), key_count + after_visible + join_mask


@compile_kernel
def tokenize_texts(
    data: ByteArray,
    offsets: NDArray[np.int64],
    byte_table: NDArray[np.int64],
    characters: NDArray[np.uint32],
    entities: HashTable,
    keys: NDArray[np.uint64],
    key_offsets: NDArray[np.int64],
) -> None:
    """Write text `i`'s keys to `keys[key_offsets[i]:key_offsets[i + 1]]`. `keys` needs `len(data) + 1` items."""
    key_count = key_offsets[0] = int64(0)
    for row in range(len(offsets) - 1):
        index, end = offsets[row], offsets[row + 1]
        key, after_letter, after_visible = uint64(0), int64(0), int64(0)
        while index < end:
            byte = uint64(data[uint64(index)])
            letter_mask = byte_table[byte]
            if letter_mask <= 0:
                index += 1
                key, key_count = _append_character(
                    keys, key_count, key, byte_table[byte + uint64(256)], letter_mask & after_letter, after_visible
                )
                after_letter, after_visible = letter_mask, byte_table[byte + uint64(512)]
                continue
            if byte < 0x80 and byte != _APOSTROPHE:
                code, index = _decode_markup(data, index, end, entities)
            else:
                code, index = _decode_code_point(data, index, end)
            entry = int64(characters[uint64(code if code < CODE_POINT_COUNT else CODE_POINT_COUNT - 1)])
            if not entry & IGNORED:
                letter_mask, extra_letter_count = -(entry & LETTER), entry >> EXTRA_SHIFT & 3 & after_letter
                while extra_letter_count:
                    key, extra_letter_count = _rotate_key(key), extra_letter_count - 1
                key, key_count = _append_character(
                    keys, key_count, key, entry >> VALUE_SHIFT, letter_mask & after_letter, after_visible
                )
                after_letter, after_visible = letter_mask, entry >> 1 & 1
        keys[uint64(key_count)] = key
        key_count += int64(after_visible)
        key_offsets[row + 1] = key_count


@compile_kernel
def tokenize_with_case_markers(
    data: ByteArray,
    offsets: NDArray[np.int64],
    case_flags: ByteArray,
    characters: NDArray[np.uint32],
    entities: HashTable,
    keys: NDArray[np.uint64],
    key_offsets: NDArray[np.int64],
) -> None:
    """Like `tokenize_texts`, but emit a marker before a capitalized word, and split "it's" into "it" and "'s".

    Only words of two or more letters get a marker, so `keys` needs no extra capacity.
    """
    key_count = key_offsets[0] = int64(0)
    for row in range(len(offsets) - 1):
        index, end = offsets[row], offsets[row + 1]
        key, letter_count, uppercase_count, is_capitalized = uint64(0), 0, 0, False
        while index < end or letter_count:
            code, index = _decode_markup(data, index, end, entities) if index < end else (_SPACE, end)
            table_index = uint64(code if code < CODE_POINT_COUNT else CODE_POINT_COUNT - 1)
            entry, case_flag = int64(characters[table_index]), case_flags[table_index]
            if entry & LETTER:
                for _ in range(1 + (entry >> EXTRA_SHIFT & 3)):
                    key = _rotate_key(key)
                key += uint64(entry >> VALUE_SHIFT)
                is_capitalized = is_capitalized if letter_count else case_flag == UPPERCASE
                letter_count, uppercase_count = letter_count + 1, uppercase_count + (case_flag == UPPERCASE)
            elif not entry & IGNORED or (letter_count and case_flag == APOSTROPHE):
                if letter_count > 1 and is_capitalized:
                    keys[uint64(key_count)] = ALL_CAPITALS_KEY if uppercase_count == letter_count else CAPITALIZED_KEY
                    key_count += 1
                keys[uint64(key_count)] = key
                key_count += letter_count > 0
                keys[uint64(key_count)] = entry >> VALUE_SHIFT
                key_count += entry >> 1 & 1
                key, letter_count, uppercase_count = uint64(_APOSTROPHE if case_flag == APOSTROPHE else 0), 0, 0
        key_offsets[row + 1] = key_count


@compile_kernel
def look_up_keys(
    keys: NDArray[np.uint64],
    key_offsets: NDArray[np.int64],
    table: HashTable,
    weights: NDArray[np.int64],
    ids: NDArray[np.int32],
    totals: NDArray[np.int64],
) -> None:
    """Write each key's value in `table` (0 if absent) to `ids`, and each text's sum of `weights[id]` to `totals`."""
    for row in range(len(key_offsets) - 1):
        total = 0
        for index in range(key_offsets[row], key_offsets[row + 1]):
            token_id = _find_value(table, keys[uint64(index)])
            ids[uint64(index)] = token_id
            total += weights[uint64(token_id)]
        totals[row] = total
