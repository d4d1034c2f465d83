"""Attribute a score to words by occlusion: mask each word and score the text again. This works for any model."""

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from scoreline.scoring.model import Model
from scoreline.scoring.scores import compute_log_probabilities
from scoreline.validation import sanitize_text, validate_reviews
from scoreline_schema.string_array import StringArray

# Matches markup or whitespace, a word with its apostrophes, an emoticon, or one character with its modifiers.
_PART_PATTERN = re.compile(
    r"(?P<markup></?[a-zA-Z]\w{0,9} ?/?>|&#?\w{1,30};|\s+)"
    r"|(?:[^\W_\u0e00-\u0e7f\u3040-\u9fff]|[\u0300-\u036f\u0900-\u0dff]|(?<=\w)['’](?=\w))+"
    r"|:-?[()]|.[\ufe00-\ufe0f\U0001f3fb-\U0001f3ff]*",
    re.DOTALL,
)
# Replaces a masked word, so that the token count is unchanged and the adjacent words form no new n-gram.
_MASK = " _ "
# Beyond this estimated scoring time or total size of masked texts, consecutive words are masked together.
_MAX_SECONDS, _MAX_BYTES = 3.0, 20_000_000
_MIN_GROUP_COUNT = 4


@dataclass(frozen=True, slots=True)
class Part:
    text: str
    weight: float  # contribution to the log odds of the predicted label


@dataclass(frozen=True, slots=True)
class Explanation:
    label: str | None
    probabilities: dict[str, float] | None
    reason: str | None  # the rejection reason, if any
    truncated: bool
    parts: list[Part]  # concatenated, they equal the input text

    def get_top_words(self, count: int) -> list[Part]:
        """Return the `count` distinct words with the largest absolute total weight."""
        totals = defaultdict[str, float](float)
        for part in self.parts:
            totals[part.text.lower()] += part.weight
        ordered = sorted(totals.items(), key=lambda item: -abs(item[1]))
        return [Part(text, weight) for text, weight in ordered[:count] if weight]


def explain_text(model: Model, text: str) -> Explanation:
    scores, labels = model.score_reviews(validate_reviews([text])), model.directory.manifest.labels
    if scores.rejections:
        return Explanation(None, None, scores.rejections[0].reason.value, False, [Part(text, 0.0)])
    matches = list(_PART_PATTERN.finditer(text))
    parts = [match[0] for match in matches]
    byte_budget = min(model.directory.manifest.bytes_per_second * _MAX_SECONDS, _MAX_BYTES)
    max_group_count = byte_budget // len(sanitize_text(text).encode())
    word_indices = [index for index, match in enumerate(matches) if not match["markup"]]
    groups = _group_words(parts, word_indices, max(int(max_group_count), _MIN_GROUP_COUNT))
    masked_probabilities = model.score_texts(
        StringArray.from_bytes([_mask_words(parts, group) for group in groups])
    ).probabilities
    # Masking the only word causes a rejection, which is treated as a uniform distribution.
    masked_probabilities = np.nan_to_num(masked_probabilities, nan=1 / len(labels))
    label_index = int(scores.probabilities[0].argmax())
    weights = np.zeros(len(parts))
    log_odds = _compute_log_odds(scores.probabilities, label_index)
    log_odds_drops = log_odds - _compute_log_odds(masked_probabilities, label_index)
    for group, log_odds_drop in zip(groups, log_odds_drops, strict=True):
        weights[group] = log_odds_drop / len(group)
    return Explanation(
        labels[label_index],
        dict(zip(labels, scores.probabilities[0].tolist(), strict=True)),
        None,
        bool(scores.truncated[0]),
        list(map(Part, parts, weights.round(4).tolist(), strict=False)),
    )


def _group_words(parts: list[str], word_indices: list[int], max_group_count: int) -> list[list[int]]:
    """Group the indices of words to mask together. Repeats share a group, since some models count a word once."""
    indices_by_word = defaultdict[str, list[int]](list)
    for index in word_indices:
        indices_by_word[parts[index].lower()].append(index)
    return (
        list(indices_by_word.values())
        if len(indices_by_word) <= max_group_count
        else [indices.tolist() for indices in np.array_split(word_indices, max_group_count)]
    )


def _mask_words(parts: list[str], group: list[int]) -> bytes:
    masked_parts = parts.copy()
    for index in group:
        masked_parts[index] = _MASK
    return sanitize_text("".join(masked_parts)).encode()


def _compute_log_odds(probabilities: NDArray[np.float32], label_index: int) -> NDArray[np.float64]:
    complement = np.delete(probabilities, label_index, axis=1).sum(axis=1)
    return compute_log_probabilities(probabilities[:, label_index]) - compute_log_probabilities(complement)
