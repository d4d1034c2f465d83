"""Parse labels and ratings, encode them as class indices, and build training targets."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scoreline.errors import InputError

SENTIMENTS = ["negative", "positive"]
NEUTRAL = "neutral"

_SENTIMENT_SPELLINGS = (
    {"0": "negative", "1": "positive"},
    {"-1": "negative", "0": NEUTRAL, "1": "positive"},
    {"false": "negative", "true": "positive"},
    {"neg": "negative", "neu": NEUTRAL, "pos": "positive"},
    {name: name for name in (*SENTIMENTS, NEUTRAL)},
)
# Label smoothing for the rating that is closest to the other class. It falls to 0 at the most extreme rating.
_MAX_LABEL_SMOOTHING = 0.1
_RATING_PATTERN = re.compile(r"(\d+(?:[.,]\d\d?)?) ?(?:(?:/|out of) ?(?:5|10))?(?: ?stars?)?", re.IGNORECASE)


def _parse_number(cell: Any) -> float:
    try:
        number = float(cell)
    except TypeError, ValueError:
        return math.nan
    return number if math.isfinite(number) else math.nan


def parse_rating(cell: object) -> float:
    """Parse a number, or text such as "4,5", "4/5" or "4.0 out of 5 stars". Return NaN for anything else."""
    match = _RATING_PATTERN.fullmatch(cell.strip()) if isinstance(cell, str) else None
    return _parse_number(match[1].replace(",", ".") if match else cell)


def parse_label(cell: object) -> str | None:
    if cell is None or cell != cell:  # true for NaN
        return None
    label = " ".join(str(cell).split())
    return (label.removesuffix(".0") if _parse_number(label).is_integer() else label) or None


def derive_labels_from_ratings(ratings: NDArray[np.float64], neutral: bool) -> list[str | None]:
    """Map ratings to sentiment labels. Mid-scale ratings are "neutral" if `neutral` is set, and otherwise None.

    The scale is inferred: 0 to 1, symmetric around 0, out of 5, out of 10, or out of the maximum rating.
    """
    min_rating, percentile_98, max_rating = np.nanquantile(ratings, [0, 0.98, 1], method="higher").tolist()
    typical_scale_max, scale_max = _infer_scale_max(percentile_98), _infer_scale_max(max_rating)
    if 1 < typical_scale_max < scale_max and typical_scale_max <= 10:
        raise InputError(
            f"At least 98% of the ratings are out of {typical_scale_max}, but one is {max_rating:g}. "
            "Correct or remove that row."
        )
    if min_rating < 0:
        if min_rating != -max_rating:
            raise InputError(
                f"The ratings range from {min_rating:g} to {max_rating:g}. A scale with negative ratings must be "
                "symmetric around 0."
            )
        is_negative, is_positive = ratings < 0, ratings > 0
    else:
        is_negative, is_positive = (
            (ratings < 0.5, ratings > 0.5)
            if scale_max == 1
            else (ratings <= 0.4 * scale_max, ratings > 0.6 * scale_max)
        )
    names = np.array([None, *SENTIMENTS, NEUTRAL if neutral else None])
    return list(names[np.select([np.isnan(ratings), is_negative, is_positive], [0, 1, 2], 3)])


def _infer_scale_max(rating: float) -> float:
    return next((scale_max for scale_max in (1, 5, 10) if rating <= scale_max), rating)


def encode_labels(row_labels: Sequence[str | None]) -> tuple[list[str], NDArray[np.int64]]:
    """Return the sorted label names and each row's label index, which is -1 for an unlabelled row.

    Labels are case-insensitive. Common sentiment spellings are normalized to the names that `p_positive` requires.
    """
    distinct_labels = sorted({label for label in row_labels if label is not None})
    canonical_names = {label.lower(): label for label in distinct_labels}
    canonical_names = next(
        (spelling for spelling in _SENTIMENT_SPELLINGS if canonical_names.keys() <= spelling.keys()), canonical_names
    )
    labels = sorted({canonical_names[label.lower()] for label in distinct_labels})
    index_by_name = {label: index for index, label in enumerate(labels)}
    index_by_label = {None: -1} | {label: index_by_name[canonical_names[label.lower()]] for label in distinct_labels}
    return labels, np.array([index_by_label[label] for label in row_labels], np.int64)


def build_targets(
    label_indices: NDArray[np.int64], ratings: NDArray[np.float64], label_count: int
) -> NDArray[np.float32]:
    """Return one-hot targets. If the ratings separate two labels, smooth the targets of the less extreme ratings."""
    one_hot = np.eye(label_count, dtype=np.float32)[label_indices]
    is_rated = np.isfinite(ratings)
    ratings_by_label = [ratings[is_rated & (label_indices == label_index)] for label_index in range(2)]
    if label_count > 2 or not all(map(len, ratings_by_label)):
        return one_hot
    low_ratings, high_ratings = sorted(ratings_by_label, key=np.mean)
    if low_ratings.max() >= high_ratings.min():
        return one_hot
    distance_from_extreme = np.where(
        ratings <= low_ratings.max(),
        (ratings - low_ratings.min()) / (np.ptp(low_ratings) or 1),
        (high_ratings.max() - ratings) / (np.ptp(high_ratings) or 1),
    )
    smoothing = _MAX_LABEL_SMOOTHING * np.where(is_rated, distance_from_extreme, 0).clip(0, 1)[:, None] ** 1.2
    return np.asarray(one_hot + smoothing * (1 - 2 * one_hot), np.float32)
