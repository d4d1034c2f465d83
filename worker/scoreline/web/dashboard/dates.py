"""Detect the date format of a text column, and parse its values."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import UTC, date, datetime
from functools import partial

_TIME_SUFFIX = re.compile(r"(?:T|,? +(?:at )?)\d{1,2}:\d\d.*", re.DOTALL)
_ISO_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_SEPARATORS = re.compile(r"(?<=\d)(?:st|nd|rd|th)\b[-/., ]*|[-/., ]+")
# If two formats parse equally many values, as for 3/4/2026 alone, the first one is used.
_DATE_FORMATS = ["%Y %m %d", "%m %d %Y", "%d %m %Y", "%d %b %Y", "%b %d %Y", "%d %B %Y", "%B %d %Y"]
_DATE_FORMATS += ["%m %d %y", "%d %m %y", "%d %b %y", "%Y %m"]
# Plain numbers are parsed as dates only if the column name matches this.
_DATE_COLUMN_NAME = re.compile(r"date|time|day|created|updated|posted|_at$", re.IGNORECASE)
_SAMPLE_SIZE = 100
# Excludes the sentinel years for an unknown date (1, 1900, 1970, 2099, 9999), which would distort a chart's axis.
_PLAUSIBLE_YEARS = range(1971, 2099)


def parse_dates(column_name: str, values: Collection[str]) -> dict[str, date]:
    """Parse `values` with the single format that matches the most of them. Values that do not match are omitted."""
    date_texts = {value: _TIME_SUFFIX.sub("", value).strip() for value in values}
    distinct_texts = sorted(set(date_texts.values()))
    sample = distinct_texts[:: len(distinct_texts) // _SAMPLE_SIZE + 1]
    date_formats = list(_DATE_FORMATS)
    if any(re.fullmatch(r"\d+\.\d+\.\d+", text) for text in sample):  # dotted dates are day-first
        if "version" in column_name.casefold():  # 8.4.12 is a version number, not a date
            return {}
        date_formats.sort(key=lambda date_format: date_format.startswith("%m"))
    parsers: list[Callable[[str], date]] = [partial(_parse_formatted_date, date_format) for date_format in date_formats]
    if _DATE_COLUMN_NAME.search(column_name):
        parsers.append(_parse_numeric_date)
    best_parser, best_count = parsers[0], 0
    for parser in parsers:
        if best_count < len(sample) and (parsed_count := len(_apply_parser(parser, sample))) > best_count:
            best_parser, best_count = parser, parsed_count
    dates = _apply_parser(best_parser, distinct_texts) if best_count else {}
    return {
        value: dates[text]
        for value, text in date_texts.items()
        if text in dates and dates[text].year in _PLAUSIBLE_YEARS
    }


def _apply_parser(parser: Callable[[str], date], texts: Collection[str]) -> dict[str, date]:
    dates = {}
    for text in texts:
        if len(text) < 30 and any(map(str.isdigit, text)):
            with suppress(ValueError, OverflowError, OSError):
                dates[text] = parser(text)
    return dates


def _parse_formatted_date(date_format: str, text: str) -> date:
    if date_format == _DATE_FORMATS[0] and _ISO_DATE.fullmatch(text):  # 10 times faster than strptime
        return date.fromisoformat(text)
    if re.fullmatch(r"\d*\.?\d*", text):
        raise ValueError(f"{text!r} is a number, not a formatted date")
    return datetime.strptime(_SEPARATORS.sub(" ", text), date_format).date()


def _parse_numeric_date(text: str) -> date:
    """Parse YYYYMMDD, or a Unix timestamp in seconds or milliseconds."""
    integer_part = text.partition(".")[0]
    if len(integer_part) == 8:
        return date.fromisoformat(integer_part)
    if len(integer_part) not in (9, 10, 12, 13):
        raise ValueError(f"{text!r} is not a Unix timestamp")
    return datetime.fromtimestamp(int(integer_part) // (1000 if len(integer_part) > 10 else 1), UTC).date()
