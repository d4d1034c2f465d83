"""BERT's WordPiece tokenization of printable ASCII words, as numba kernels.

The `tokenizers` library encodes about 2 MB of text per second and core, which would leave a GPU idle.
BERT tokenizes whitespace-separated words independently, so only words with other characters need the library.
"""

import string
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from scoreline.jit import compile_helper, compile_kernel
from scoreline_schema.string_array import StringArray

# Byte classes. `_OTHER` covers control characters and all non-ASCII bytes.
_OTHER, _WHITESPACE, _PUNCTUATION, _ALPHANUMERIC = range(4)
_BYTE_CLASSES = np.full(256, _OTHER, np.uint8)
_BYTE_CLASSES[list(b" \t\n\r")] = _WHITESPACE
_BYTE_CLASSES[list(string.punctuation.encode())] = _PUNCTUATION
_BYTE_CLASSES[list((string.ascii_letters + string.digits).encode())] = _ALPHANUMERIC
_FNV_OFFSET, _FNV_PRIME = 0xCBF29CE484222325, 0x100000001B3


class TokenSequences(NamedTuple):
    """Sequence `i` is `ids[offsets[i]:offsets[i + 1]]`."""

    ids: NDArray[np.int32]
    offsets: NDArray[np.int64]

    @property
    def lengths(self) -> NDArray[np.int64]:
        return self.offsets[1:] - self.offsets[:-1]

    def tolist(self) -> list[NDArray[np.int32]]:
        return np.split(self.ids, self.offsets[1:])[:-1]


class _SubwordTable(NamedTuple):
    """An open-addressing hash table. Each slot holds an index into `offsets` and `ids`, or -1."""

    slots: NDArray[np.int32]
    data: NDArray[np.uint8]
    offsets: NDArray[np.int64]
    ids: NDArray[np.int32]

    @classmethod
    def from_vocabulary(cls, vocabulary: Mapping[str, int]) -> Self:
        subwords = StringArray.from_texts(list(vocabulary))
        slots = np.full(1 << (2 * len(subwords)).bit_length(), -1, np.int32)
        _fill_slots(slots, subwords.data, subwords.offsets)
        return cls(slots, subwords.data, subwords.offsets, np.array(list(vocabulary.values()), np.int32))


class WordPieceEncoder:
    """Produces the same ids as the library does for the `tokenizer.json` that it was built from."""

    def __init__(self, definition: Mapping[str, Any]) -> None:
        model = definition["model"]
        prefix = model["continuing_subword_prefix"]
        initial = {subword: token_id for subword, token_id in model["vocab"].items() if subword.isascii()}
        continuing = {
            subword[len(prefix) :]: token_id for subword, token_id in initial.items() if subword.startswith(prefix)
        }
        self._tables = _SubwordTable.from_vocabulary(initial), _SubwordTable.from_vocabulary(continuing)
        self._lowercase = definition["normalizer"]["lowercase"]
        self._unknown_id = model["vocab"][model["unk_token"]]
        self._max_word_length = model["max_input_chars_per_word"]

    @staticmethod
    def supports_definition(definition: Mapping[str, Any]) -> bool:
        """Added tokens that are not special are matched before pre-tokenization, and may contain whitespace."""
        types = [(definition.get(part) or {}).get("type") for part in ("normalizer", "pre_tokenizer", "model")]
        return (
            types == ["BertNormalizer", "BertPreTokenizer", "WordPiece"]
            and all(token["special"] for token in definition["added_tokens"])
            and definition["model"]["unk_token"] in definition["model"]["vocab"]
        )

    def encode_texts(self, texts: StringArray, encode_spans: Callable[[list[str]], TokenSequences]) -> TokenSequences:
        """`encode_spans` tokenizes the spans of consecutive words that contain a control or non-ASCII character."""
        spans = np.empty((len(texts.data) // 2 + len(texts), 2), np.int64)
        spans = spans[: _find_other_spans(texts.data, texts.offsets, _BYTE_CLASSES, spans)]
        data = texts.data.tobytes()
        encoded_spans = encode_spans([data[start:stop].decode() for start, stop in spans.tolist()])
        normalized = np.frombuffer(data.lower() if self._lowercase else data, np.uint8)
        ids, offsets = np.empty(len(data) + len(encoded_spans.ids), np.int32), np.zeros(len(texts) + 1, np.int64)
        vocabulary = *self._tables, self._unknown_id, self._max_word_length
        _encode_texts(normalized, texts.offsets, _BYTE_CLASSES, spans, *encoded_spans, vocabulary, ids, offsets)
        return TokenSequences(ids[: offsets[-1]], offsets)


@compile_helper
def _get_first_slot(slots: Any, data: Any, start: int, stop: int) -> Any:
    digest = uint64(_FNV_OFFSET)
    for index in range(start, stop):
        digest = (digest ^ uint64(data[uint64(index)])) * uint64(_FNV_PRIME)
    return (digest ^ digest >> uint64(32)) & uint64(len(slots) - 1)


@compile_kernel
def _fill_slots(slots: Any, data: Any, offsets: Any) -> None:
    for subword in range(len(offsets) - 1):
        slot = _get_first_slot(slots, data, offsets[subword], offsets[subword + 1])
        while slots[slot] >= 0:
            slot = (slot + uint64(1)) & uint64(len(slots) - 1)
        slots[slot] = subword


@compile_helper
def _find_subword(table: Any, data: Any, start: int, stop: int) -> Any:
    """Return the token id of `data[start:stop]`, or -1."""
    slot = _get_first_slot(table.slots, data, start, stop)
    while table.slots[slot] >= 0:
        subword = uint64(table.slots[slot])
        shift, index = table.offsets[subword] - start, start
        if table.offsets[subword + uint64(1)] == stop + shift:
            while index < stop and data[uint64(index)] == table.data[uint64(index + shift)]:
                index += 1
            if index == stop:
                return table.ids[subword]
        slot = (slot + uint64(1)) & uint64(len(table.slots) - 1)
    return -1


@compile_helper
def _encode_word(data: Any, start: int, stop: int, vocabulary: Any, ids: Any, id_count: int) -> int:
    """Append the word's longest-match-first subwords, or one unknown id, to `ids`. Return the new `id_count`."""
    initial, continuing, unknown_id, max_word_length = vocabulary
    subword_start, subword_stop, count = start, stop, id_count
    while subword_start < subword_stop and stop - start <= max_word_length:
        token_id = _find_subword(initial if subword_start == start else continuing, data, subword_start, subword_stop)
        if token_id < 0:
            subword_stop -= 1
        else:
            ids[uint64(count)] = token_id
            subword_start, subword_stop, count = subword_stop, stop, count + 1
    if subword_start == stop:
        return count
    ids[uint64(id_count)] = unknown_id
    return id_count + 1


@compile_kernel
def _find_other_spans(data: Any, offsets: Any, classes: Any, spans: Any) -> int:
    span_count = 0
    for text_index in range(len(offsets) - 1):
        index = offsets[text_index]
        text_start = offsets[text_index]
        text_stop = offsets[text_index + 1]
        first_span = span_count
        while index < text_stop:
            if classes[data[uint64(index)]] == _OTHER:
                start = index
                while start > text_start and classes[data[start - 1]] != _WHITESPACE:
                    start -= 1
                while index < text_stop and classes[data[index]] != _WHITESPACE:
                    index += 1
                if not (span_count > first_span and spans[span_count - 1, 1] == start - 1):
                    spans[span_count, 0] = start
                    span_count += 1
                spans[span_count - 1, 1] = index
            index += 1
    return span_count


@compile_kernel
def _encode_texts(
    data: Any,
    offsets: Any,
    classes: Any,
    spans: Any,
    span_ids: Any,
    span_offsets: Any,
    vocabulary: Any,
    ids: Any,
    id_offsets: Any,
) -> None:
    id_count, span = 0, 0
    for text_index in range(len(offsets) - 1):
        index, text_stop = offsets[text_index], offsets[text_index + 1]
        while index < text_stop:
            byte_class, stop = classes[data[uint64(index)]], index + 1
            if span < len(spans) and index == spans[span, 0]:
                for span_index in range(span_offsets[span], span_offsets[span + 1]):
                    ids[id_count] = span_ids[span_index]
                    id_count += 1
                stop, span = spans[span, 1], span + 1
            elif byte_class != _WHITESPACE:
                while byte_class == _ALPHANUMERIC and stop < text_stop and classes[data[uint64(stop)]] == byte_class:
                    stop += 1
                id_count = _encode_word(data, index, stop, vocabulary, ids, id_count)
            index = stop
        id_offsets[text_index + 1] = id_count
