"""An array of byte strings in one buffer, so that files, SQL and tokenizers exchange text without per-row objects."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray

type Indices = Sequence[int] | NDArray[np.int64]


@dataclass(frozen=True, slots=True, eq=False)
class StringArray:
    """String `i` is `data[offsets[i]:offsets[i + 1]]`. The offsets start at 0 and end at `len(data)`."""

    data: NDArray[np.uint8]
    offsets: NDArray[np.int64]

    def __post_init__(self) -> None:
        # numba would compile a separate specialization for each combination of writable and read-only arguments.
        self.data.flags.writeable = self.offsets.flags.writeable = False

    @classmethod
    def from_bytes(cls, values: Sequence[bytes]) -> Self:
        lengths = np.fromiter(map(len, values), np.int64, len(values))
        return cls.from_lengths(np.frombuffer(b"".join(values), np.uint8), lengths)

    @classmethod
    def from_texts(cls, texts: Sequence[str]) -> Self:
        """Encode `texts` as UTF-8. Raise `TypeError` for a non-string and `UnicodeEncodeError` for a lone surrogate."""
        if not all(map(str.isascii, texts)):
            return cls.from_bytes(list(map(str.encode, texts)))
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        return cls.from_lengths(np.frombuffer("".join(texts).encode(), np.uint8), lengths)

    @classmethod
    def from_lengths(cls, data: NDArray[np.uint8], lengths: NDArray[np.integer]) -> Self:
        """Split `data` into consecutive strings of the given byte `lengths`, without copying it."""
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        return cls(data, offsets)

    @classmethod
    def create_empty(cls, count: int) -> Self:
        """Return an array of `count` empty strings."""
        return cls(np.empty(0, np.uint8), np.zeros(count + 1, np.int64))

    @classmethod
    def concatenate(cls, arrays: Sequence[Self]) -> Self:
        data = np.concatenate([array.data for array in arrays])
        return cls.from_lengths(data, np.concatenate([array.lengths for array in arrays]))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> NDArray[np.int64]:
        return self.offsets[1:] - self.offsets[:-1]

    def slice(self, start: int, stop: int) -> Self:
        """Return the strings in `[start, stop)`, as a view of this buffer."""
        offsets = self.offsets[start : stop + 1]
        return type(self)(self.data[offsets[0] : offsets[-1]], offsets - offsets[0])

    def take(self, indices: Indices) -> Self:
        """Return a copy of the strings at `indices`."""
        rows = np.asarray(indices, np.int64)
        data = self.data.data
        spans = zip(self.offsets[rows].tolist(), self.offsets[rows + 1].tolist(), strict=True)
        selected = b"".join([data[start:stop] for start, stop in spans])
        return self.from_lengths(np.frombuffer(selected, np.uint8), self.lengths[rows])

    def decode_texts(self) -> list[str]:
        """Decode every string as UTF-8."""
        data = self.data.tobytes()
        if not data.isascii():
            return [data[start:stop].decode() for start, stop in pairwise(self.offsets.tolist())]
        text = data.decode()
        return [text[start:stop] for start, stop in pairwise(self.offsets.tolist())]

    def tolist(self) -> list[bytes]:
        data = self.data.tobytes()
        return [data[start:stop] for start, stop in pairwise(self.offsets.tolist())]
