"""The result of scoring a batch, and the functions on probabilities that all models share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from scoreline_schema.review import Rejection
from scoreline_schema.string_array import StringArray

if TYPE_CHECKING:  # imports numba, which modules that only store scores do not need
    from scoreline.scoring.vocabulary import Tokens

# Runs an ONNX graph on named inputs, and returns one row of probabilities per input row.
InferenceFunction = Callable[[dict[str, NDArray[Any]]], NDArray[np.float32]]


class TokenizedBatch(NamedTuple):
    """Texts with their word-level token ids."""

    texts: StringArray
    tokens: Tokens
    token_budget: int  # maximum tokens, including padding, in an inference call of more than one row


@dataclass(frozen=True, slots=True, eq=False)
class Scores:
    probabilities: NDArray[np.float32]  # [reviews, labels]; NaN where rejected
    truncated: NDArray[np.bool_]  # the text exceeded the model's token limit
    rejections: dict[int, Rejection]  # by row

    @classmethod
    def create_empty(cls, row_count: int, label_count: int) -> Self:
        return cls(np.zeros((row_count, label_count), np.float32), np.zeros(row_count, np.bool_), {})

    def __len__(self) -> int:
        return len(self.probabilities)

    def assign_rows(self, start: int, scores: Self) -> None:
        """Copy `scores` into the rows that begin at `start`."""
        rows = slice(start, start + len(scores))
        self.probabilities[rows], self.truncated[rows] = scores.probabilities, scores.truncated
        self.rejections.update({start + row: rejection for row, rejection in scores.rejections.items()})


def compute_log_probabilities(probabilities: NDArray[np.floating]) -> NDArray[np.float64]:
    """Return log probabilities, clamped so that a probability that underflowed to 0 gives a finite value."""
    return np.asarray(np.log(np.maximum(probabilities, np.finfo(np.float32).tiny), dtype=np.float64))


def compute_softmax(logits: NDArray[np.floating]) -> NDArray[np.float32]:
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(exponentials / exponentials.sum(axis=1, keepdims=True), np.float32)


def compute_logit_margin(probabilities: NDArray[np.float32]) -> NDArray[np.float64]:
    """Return the difference between each row's two highest log probabilities, or NaN for a rejected row."""
    ordered = np.sort(compute_log_probabilities(probabilities), axis=1)
    return ordered[:, -1] - ordered[:, -2]
