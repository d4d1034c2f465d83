"""Aggregate counts by value and label into few enough groups for a chart."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from msgspec import Struct

# Rows of (value, label, count).
type CountRows = Iterable[tuple[Any, str, int]]

_MAX_GROUPS, _MAX_PERIODS, _RANGE_COUNT = 12, 45, 8
# (datetime64 unit, length, offset). The epoch was a Thursday, so an offset of 3 days starts weeks on Monday.
_PERIODS = {
    "minute": ("m", 1, 0),
    "10 minutes": ("m", 10, 0),
    "hour": ("h", 1, 0),
    "6 hours": ("h", 6, 0),
    "day": ("D", 1, 0),
    "week": ("D", 7, 3),
    "month": ("M", 1, 0),
    "quarter": ("M", 3, 0),
    "year": ("Y", 1, 0),
}
# With a lower average, the chart would show mostly sampling noise.
_MIN_REVIEWS_PER_PERIOD = 4


class Group(Struct):
    name: str
    counts: Mapping[str, int]  # by label
    remainder: bool = False  # true for the "No value" and "N others" groups


def group_by_value(counts: CountRows) -> list[Group]:
    """Sort numeric values ascending, in ranges if there are many. Sort other values by descending count."""
    counters = _count_by_value(counts)
    missing = counters.pop(None, Counter[str]()) + counters.pop("", Counter[str]())
    numbers = {value: number for value in counters if (number := _parse_number(value)) is not None}
    if counters and len(numbers) == len(counters):
        groups = _group_by_number(
            _count_by_value((numbers[value], *item) for value in counters for item in counters[value].items())
        )
    else:
        sorted_values = sorted(counters, key=lambda value: (-counters[value].total(), value))
        shown = sorted_values if len(sorted_values) <= _MAX_GROUPS + 1 else sorted_values[:_MAX_GROUPS]
        groups = [Group(value, counters[value]) for value in shown]
        if other_values := sorted_values[len(shown) :]:
            groups.append(
                Group(
                    f"{len(other_values):,} others",
                    _sum_counters(counters[value] for value in other_values),
                    remainder=True,
                )
            )
    return groups + [Group("No value", missing, remainder=True)] * bool(missing)


def group_by_period(counts: CountRows, min_period: str) -> tuple[str, list[Group]]:
    """Bucket `counts`, whose values are minutes since the epoch, into periods no shorter than `min_period`.

    Return the period's name, and a group for each period, including empty ones, named by its start time.
    """
    counters = _count_by_value(counts)
    if not counters:
        return min_period, []
    minutes, review_count = np.array(list(counters), "datetime64[m]"), _sum_counters(counters.values()).total()
    max_periods = min(_MAX_PERIODS, max(review_count // _MIN_REVIEWS_PER_PERIOD, 6))
    for name in list(_PERIODS)[list(_PERIODS).index(min_period) :]:
        unit, size, offset = _PERIODS[name]
        starts = (minutes.astype(f"datetime64[{unit}]").astype(np.int64) + offset) // size * size - offset
        if (starts.max() - starts.min()) // size < max_periods:
            break
    periods = _count_by_value(
        (start, *item)
        for start, counter in zip(starts.tolist(), counters.values(), strict=True)
        for item in counter.items()
    )
    shown = list(range(starts.min(), starts.max() + 1, size))
    if len(shown) > _MAX_PERIODS:  # too many years, so keep the latest non-empty ones
        shown = sorted(periods)[-_MAX_PERIODS:]
    times = np.array(shown).astype(f"datetime64[{unit}]").astype("datetime64[m]")
    return name, [Group(f"{time}Z", periods[start]) for time, start in zip(times, shown, strict=True)]


def _group_by_number(counters: Mapping[float, Counter[str]]) -> list[Group]:
    values = sorted(counters)
    ranges = [[value] for value in values]
    if len(values) > _MAX_GROUPS:  # quantile ranges, with about equal review counts
        sizes = np.array([counters[value].total() for value in values])
        range_indices = (sizes.cumsum() - sizes) * _RANGE_COUNT // sizes.sum()
        ranges = [
            value_range.tolist()
            for value_range in np.split(np.array(values), np.flatnonzero(np.diff(range_indices)) + 1)
        ]
    names = (" to ".join(dict.fromkeys(f"{end:.15g}" for end in (members[0], members[-1]))) for members in ranges)
    return [
        Group(name, _sum_counters(counters[value] for value in members))
        for name, members in zip(names, ranges, strict=True)
    ]


def _parse_number(text: str) -> float | None:
    """Return None unless `text` is a number in canonical form. A code such as 007 is not."""
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) and text in (f"{number:.15g}", repr(number), f"{number:.2f}") else None


def _count_by_value(counts: CountRows) -> defaultdict[Any, Counter[str]]:
    counters = defaultdict[Any, Counter[str]](Counter)
    for value, label, count in counts:
        counters[value][label] += count
    return counters


def _sum_counters(counters: Iterable[Counter[str]]) -> Counter[str]:
    total = Counter[str]()
    for counter in counters:
        for label, count in counter.items():
            total[label] += count
    return total
