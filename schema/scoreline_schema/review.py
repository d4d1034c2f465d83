"""The input type of a review, its size limits, rejections, and the columnar form of validated reviews."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple, NotRequired, Self, TypedDict

import numpy as np
from numpy.typing import NDArray

from scoreline_schema.string_array import Indices, StringArray

# Applies to the UTF-8 size of title plus text, and separately to the JSON size of the metadata.
MAX_TEXT_BYTES = 1_000_000
# A PostgreSQL B-tree index entry is limited to about 2,700 bytes.
MAX_ID_BYTES = 2_000
# Well below the nesting limits of the SQLite and PostgreSQL JSON parsers.
MAX_METADATA_DEPTH = 32


class Review(TypedDict):
    text: str
    id: NotRequired[str | int | None]
    title: NotRequired[str | None]
    version: NotRequired[int | None]
    metadata: NotRequired[Mapping[str, Any] | None]


class Reason(StrEnum):
    EMPTY = "empty"
    INVALID = "invalid"
    TOO_LONG = "too_long"
    UNREADABLE = "unreadable"
    CRASHED = "crashed"


class Rejection(NamedTuple):
    reason: Reason
    detail: str  # never quotes the review's text

    def encode(self) -> bytes:
        return f"{self.reason} {self.detail}".encode(errors="backslashreplace")

    @classmethod
    def decode(cls, encoded: bytes) -> Self:
        reason, _, detail = encoded.decode().partition(" ")
        return cls(Reason(reason), detail)


@dataclass(frozen=True, slots=True, eq=False)
class Reviews:
    """Validated reviews, with one column per field. An empty string represents a missing value."""

    texts: StringArray  # valid UTF-8
    titles: StringArray  # valid UTF-8
    ids: StringArray  # valid UTF-8 with no NUL
    versions: StringArray  # 8 bytes, big-endian and signed
    metadata: StringArray  # a JSON object that both databases accept
    encoded_rejections: StringArray  # an encoded Rejection, for a review that failed validation

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        return cls(*map(StringArray.concatenate, zip(*(part.columns for part in parts), strict=True)))

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def columns(self) -> tuple[StringArray, ...]:
        return self.texts, self.titles, self.ids, self.versions, self.metadata, self.encoded_rejections

    @property
    def offsets(self) -> NDArray[np.int64]:
        """Cumulative byte offsets, summed over all columns. The last of the `len(self) + 1` entries is the total."""
        total: NDArray[np.int64] = np.sum([column.offsets for column in self.columns], axis=0)
        return total

    def slice(self, start: int, stop: int) -> Self:
        return type(self)(*(column.slice(start, stop) for column in self.columns))

    def take(self, indices: Indices) -> Self:
        return type(self)(*(column.take(indices) for column in self.columns))

    def build_input_texts(self) -> StringArray:
        """Return the model input for each review: its title, if any, then a newline and its text."""
        if not self.titles.data.size:
            return self.texts
        pairs = zip(self.titles.tolist(), self.texts.tolist(), strict=True)
        return StringArray.from_bytes([title + b"\n" + text if title else text for title, text in pairs])

    def decode_rejections(self) -> dict[int, Rejection]:
        """Return the rejection of each review that failed validation, by index."""
        indices = np.flatnonzero(self.encoded_rejections.lengths)
        encoded = self.encoded_rejections.take(indices).tolist()
        return dict(zip(indices.tolist(), map(Rejection.decode, encoded), strict=True))
