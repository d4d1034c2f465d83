"""`Scorer`: inference in the calling process, without a database or a broker."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scoreline.errors import InputError
from scoreline.scoring.cpu_quota import count_usable_cores
from scoreline.scoring.device import choose_device
from scoreline.scoring.explain import Explanation, explain_text
from scoreline.scoring.model import Model
from scoreline.scoring.model_directory import DEFAULT_MODEL_DIRECTORY, ModelDirectory, is_model_path
from scoreline.validation import iterate_reviews, validate_reviews

log = logging.getLogger(__name__)

ModelSource = str | os.PathLike[str] | ModelDirectory | None

# Reviews are copied for the tokenizer this many characters at a time, so that the copy stays in the CPU cache.
# A GPU is idle between chunks, so its chunks are larger.
_CHUNK_CHARACTERS = {"cpu": 480_000, "cuda": 64_000_000}
# Added to each review's length, to bound the number of short reviews in a chunk.
_REVIEW_OVERHEAD_CHARACTERS = 120


@dataclass(frozen=True, slots=True, eq=False)
class Predictions:
    """The output of `Scorer.score`, with one row per review in input order."""

    labels: list[str | None]  # None for a rejected review
    probabilities: NDArray[np.float32]  # a column for each of `Scorer.labels`; NaN for a rejected review
    reasons: dict[int, str]  # the rejection reason, by review index
    truncated: NDArray[np.bool_]  # whether the text exceeded the model's token limit

    def __len__(self) -> int:
        return len(self.labels)


class Scorer:
    """Loads one model and scores reviews with it.

    Args:
        model: A model directory, or a registered model's name or id. The default is the packaged model.
        device: "auto", "cpu" or "cuda".
        threads: The number of inference threads. The default is the number of usable cores.
    """

    def __init__(self, model: ModelSource = None, device: str = "auto", threads: int | None = None) -> None:
        self._model = load_model(model, device, threads)
        self.directory, self.device = self._model.directory, self._model.device
        self.labels = list(self.directory.manifest.labels)
        self._label_lookup = np.array([*self.labels, None], object)  # the last entry is for rejected reviews

    def score(self, texts: str | Mapping[str, Any] | Iterable[Any]) -> Predictions:
        """Score strings or review mappings. A single string or mapping is treated as a list of one."""
        probabilities = [np.empty((0, len(self.labels)), np.float32)]
        truncated = [np.empty(0, np.bool_)]
        reasons: dict[int, str] = {}
        start = 0
        for chunk in _split_by_characters(iterate_reviews(texts), _CHUNK_CHARACTERS[self.device]):
            scores = self._model.score_reviews(validate_reviews(chunk))
            probabilities.append(scores.probabilities)
            truncated.append(scores.truncated)
            reasons.update(
                (start + index, rejection.reason.value) for index, rejection in sorted(scores.rejections.items())
            )
            start += len(chunk)
        all_probabilities = np.concatenate(probabilities)
        label_indices = all_probabilities.argmax(axis=1)
        if reasons:
            label_indices[list(reasons)] = len(self.labels)
        return Predictions(
            self._label_lookup[label_indices].tolist(), all_probabilities, reasons, np.concatenate(truncated)
        )

    def explain(self, text: str) -> Explanation:
        """Return the score of `text`, with each word's contribution to it."""
        return explain_text(self._model, text)


def load_model(model: ModelSource, device: str = "auto", threads: int | None = None) -> Model:
    """Load `model` for inference. The parameters are those of `Scorer`."""
    if threads is not None and threads < 1:
        raise InputError(f"threads must be 1 or more, not {threads}.")
    loaded_model = Model(find_model(model), choose_device(device), threads or count_usable_cores())
    if loaded_model.device_warning:
        log.warning("%s", loaded_model.device_warning)
    return loaded_model


def find_model(model: ModelSource) -> ModelDirectory:
    """Return the directory of `model`. Only a registered name or id needs the database."""
    if isinstance(model, ModelDirectory):
        return model
    if model is None or model == "default":
        return ModelDirectory.from_path(DEFAULT_MODEL_DIRECTORY)
    if is_model_path(model):
        return ModelDirectory.from_path(model)
    from scoreline.registry.disk_cache import fetch_model_by_name

    return fetch_model_by_name(str(model))


def _split_by_characters(reviews: Iterable[Any], max_characters: int) -> Iterator[list[Any]]:
    chunk, capacity = [], max_characters
    for review in reviews:
        chunk.append(review)
        capacity -= (len(review) if type(review) is str else _count_characters(review)) + _REVIEW_OVERHEAD_CHARACTERS
        if capacity < 0:
            yield chunk
            chunk, capacity = [], max_characters
    if chunk:
        yield chunk


def _count_characters(review: object) -> int:
    parts = review.values() if isinstance(review, Mapping) else [review]
    return sum(len(part) for part in parts if isinstance(part, str))
