"""Validate reviews and encode them as columns. An invalid review gets a rejection and does not raise an exception.

Rejection details are part of the stored batch digest. Rewording one makes the resubmission of an earlier job with an
idempotency key fail as a key conflict.
"""

import math
import numbers
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from itertools import chain
from typing import Any
from uuid import UUID

import msgspec
import numpy as np

from scoreline.errors import InputError
from scoreline_schema.review import MAX_ID_BYTES, MAX_METADATA_DEPTH, MAX_TEXT_BYTES, Reason, Rejection, Reviews
from scoreline_schema.string_array import StringArray

# Arbitrary Python values, or strings that are already valid UTF-8.
type InputColumn = Sequence[object] | StringArray

_SURROGATE = re.compile("[\ud800-\udfff]")
_NUL_OR_SURROGATE = re.compile("[\0\ud800-\udfff]")
_PANDAS_NULL_TYPES = ("NAType", "NaTType")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_COLUMN_BY_FIELD = {"text": "texts", "title": "titles", "id": "ids", "version": "versions", "metadata": "metadata"}


class _RejectionError(Exception):
    """Raised by a field encoder to reject one review."""

    def __init__(self, detail: str, reason: Reason = Reason.INVALID) -> None:
        self.rejection = Rejection(reason, detail)


def iterate_reviews(reviews: Any) -> Iterable[Any]:
    """Return an iterable over a list, an iterator or a DataFrame column. A single review is wrapped in a list."""
    if isinstance(reviews, list):
        return reviews
    if isinstance(reviews, str | bytes | Mapping):
        return [reviews]
    if hasattr(reviews, "columns") or not isinstance(reviews, Iterable):  # iterating over a table yields its columns
        raise InputError(f"Expected a list or one column of reviews, not {type(reviews).__name__}.")
    if hasattr(reviews, "to_pylist"):  # iterating over an Arrow array yields Arrow scalars, not Python values
        column: Any = reviews
        return chain.from_iterable(column[start : start + 1_000].to_pylist() for start in range(0, len(column), 1_000))
    return reviews


def validate_reviews(reviews: Sequence[Any]) -> Reviews:
    """Validate strings or mappings. A `Rejection` element represents a record that its input source could not parse."""
    review_types = set(map(type, reviews))
    if review_types <= {str}:
        return validate_columns(texts=reviews)
    if review_types != {dict}:
        reviews = [review if isinstance(review, Mapping) else {"text": review} for review in reviews]
    present_fields = {"text"}.union(*reviews)
    columns = {
        column: [review.get(field) for review in reviews]
        for field, column in _COLUMN_BY_FIELD.items()
        if field in present_fields
    }
    return validate_columns(**columns)


def validate_columns(
    texts: InputColumn,
    titles: InputColumn | None = None,
    ids: InputColumn | None = None,
    versions: Sequence[object] | None = None,
    metadata: Sequence[object] | None = None,
) -> Reviews:
    """Validate columns of equal length. A `Rejection` element in `texts` rejects that review."""
    rejections: dict[int, Rejection] = {}
    empty = StringArray.create_empty(len(texts))
    text_array, title_array = _enforce_text_limit(
        _encode_string_column(texts, _encode_text, rejections),
        empty if titles is None else _encode_string_column(titles, _encode_title, rejections),
        rejections,
    )
    id_array = empty if ids is None else _encode_string_column(ids, _encode_id, rejections)
    if id_array.lengths.max(initial=0) > MAX_ID_BYTES or not id_array.data.all():  # too long, or contains NUL
        id_array = _encode_each_value(id_array.decode_texts(), _encode_id, rejections)
    version_array = empty if versions is None else _encode_each_value(versions, _encode_version, rejections)
    metadata_array = empty if metadata is None else _encode_metadata_column(metadata, rejections)
    rejection_array = empty
    if rejections:
        rejection_array = StringArray.from_bytes(
            [rejections[i].encode() if i in rejections else b"" for i in range(len(texts))]
        )
    return Reviews(text_array, title_array, id_array, version_array, metadata_array, rejection_array)


def normalize_review_id(value: object) -> str:
    """Return the stored form of a review id, for lookups."""
    return str(value if (number := _to_exact_integer(value)) is None else number)


def sanitize_text(text: str) -> str:
    """Replace NULs and lone surrogates, which PostgreSQL cannot store in text or JSON, with U+FFFD."""
    return _NUL_OR_SURROGATE.sub("\ufffd", text)


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates, such as those left by truncating UTF-16 text, with U+FFFD."""
    return _SURROGATE.sub("\ufffd", text)


def _encode_string_column(
    values: InputColumn, encode_value: Callable[[object], bytes], rejections: dict[int, Rejection]
) -> StringArray:
    """Encode a column in one pass if every value is a valid string, and otherwise with `encode_value`."""
    if isinstance(values, StringArray):
        return values
    try:
        return StringArray.from_texts(values)  # type: ignore[arg-type]
    except TypeError, UnicodeEncodeError:
        return _encode_each_value(values, encode_value, rejections)


def _encode_each_value(
    values: Iterable[object], encode_value: Callable[[object], bytes], rejections: dict[int, Rejection]
) -> StringArray:
    """Encode each value. A rejected value becomes an empty string, and a review's first rejection is recorded."""
    encoded_values = []
    for index, value in enumerate(values):
        try:
            encoded_values.append(encode_value(value))
        except _RejectionError as error:
            rejections.setdefault(index, error.rejection)
            encoded_values.append(b"")
    return StringArray.from_bytes(encoded_values)


def _enforce_text_limit(
    texts: StringArray, titles: StringArray, rejections: dict[int, Rejection]
) -> tuple[StringArray, StringArray]:
    """Reject the reviews that exceed `MAX_TEXT_BYTES`, and clear their text and title."""
    sizes = texts.lengths + titles.lengths
    too_long = sizes > MAX_TEXT_BYTES
    if not too_long.any():
        return texts, titles
    for index in np.flatnonzero(too_long).tolist():
        detail = f"{sizes[index]:,} bytes of text; the limit is {MAX_TEXT_BYTES:,}"
        rejections[index] = Rejection(Reason.TOO_LONG, detail)
    valid_indices = np.flatnonzero(~too_long)
    return (
        StringArray.from_lengths(texts.take(valid_indices).data, np.where(too_long, 0, texts.lengths)),
        StringArray.from_lengths(titles.take(valid_indices).data, np.where(too_long, 0, titles.lengths)),
    )


def _is_missing(value: object) -> bool:
    return (
        value is None or (isinstance(value, float) and math.isnan(value)) or type(value).__name__ in _PANDAS_NULL_TYPES
    )


def _to_exact_integer(value: object) -> int | None:
    """Return the integer equal to `value`, or None. A float of magnitude 2**53 or more may have lost precision."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    if isinstance(value, Decimal) and value.is_finite() and value.adjusted() < 100 and value == int(value):
        return int(value)
    return None


def _encode_text(value: object, field: str = "text") -> bytes:
    if isinstance(value, str):
        try:
            return value.encode()
        except UnicodeEncodeError:
            return replace_surrogates(value).encode()
    if isinstance(value, Rejection):
        raise _RejectionError(value.detail, value.reason)
    if _is_missing(value):
        raise _RejectionError("the review has no text")
    raise _RejectionError(f"the {field} is of type {type(value).__name__}, not text")


def _encode_title(value: object) -> bytes:
    return b"" if _is_missing(value) else _encode_text(value, "title")


def _encode_id(value: object) -> bytes:
    if isinstance(value, str | UUID):
        text = str(value)
        if _NUL_OR_SURROGATE.search(text):
            raise _RejectionError(f"the id {text[:80]!a} holds a NUL or a lone surrogate")
        if len(encoded := text.encode()) > MAX_ID_BYTES:
            raise _RejectionError(f"the id has {len(encoded):,} bytes; the limit is {MAX_ID_BYTES:,}")
        return encoded
    if _is_missing(value):
        return b""
    if (number := _to_exact_integer(value)) is None or number.bit_length() > MAX_ID_BYTES:
        raise _RejectionError(f"the id is of type {type(value).__name__}, and is neither text nor an exact integer")
    return b"%d" % number


def _encode_version(value: object) -> bytes:
    if _is_missing(value) or (isinstance(value, str) and not value):
        return b""
    try:
        is_timestamp = isinstance(value, date) or (isinstance(value, str) and "-" in value.strip()[1:])
        number: int | None
        if is_timestamp:
            number = _to_epoch_microseconds(value)
        else:
            number = int(value) if isinstance(value, str) else _to_exact_integer(value)
        if number is not None:
            return number.to_bytes(8, signed=True)
    except ValueError, OverflowError:
        pass
    raise _RejectionError("the version is neither a 64-bit integer nor an ISO 8601 time")


def _to_epoch_microseconds(value: object) -> int:
    timestamp = datetime.fromisoformat(str(value).strip())
    return (timestamp.replace(tzinfo=timestamp.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)


def _to_json_compatible(value: object) -> object:
    """Convert a value of a type that msgspec cannot encode."""
    if _is_missing(value) or (isinstance(value, np.datetime64) and np.isnat(value)):
        return None
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biuf":
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else str(value)


_encode_json = msgspec.json.Encoder(enc_hook=_to_json_compatible).encode


def _encode_metadata_column(values: Sequence[object], rejections: dict[int, Rejection]) -> StringArray:
    """Encode a column of plain dicts in one pass. Fall back to per-review validation if any could be invalid."""
    if set(map(type, values)) == {dict}:
        try:
            encoded_values = list(map(_encode_json, values))
        except TypeError, ValueError, RecursionError:
            return _encode_each_value(values, _encode_metadata, rejections)
        column = StringArray.from_bytes(encoded_values)
        max_size = column.lengths.max()
        bracket_offsets = np.flatnonzero(column.data | 0x20 == ord("{"))  # "{" and "[" differ only in bit 0x20
        # The number of opening brackets in a value is an upper bound on its depth.
        is_shallow = np.diff(np.searchsorted(bracket_offsets, column.offsets)).max() <= MAX_METADATA_DEPTH
        if is_shallow and max_size <= MAX_TEXT_BYTES and rb"\u0000" not in column.data.tobytes():
            return column
    return _encode_each_value(values, _encode_metadata, rejections)


def _encode_metadata(value: object) -> bytes:
    if _is_missing(value):
        return b""
    if not isinstance(value, Mapping):
        raise _RejectionError(f"the metadata is of type {type(value).__name__}, not an object")
    try:
        encoded = _encode_json(_sanitize_metadata(value, MAX_METADATA_DEPTH))
    except (TypeError, ValueError, RecursionError) as error:
        raise _RejectionError(f"the metadata cannot be written as JSON ({type(error).__name__})") from None
    if len(encoded) > MAX_TEXT_BYTES:
        raise _RejectionError(f"{len(encoded):,} bytes of metadata; the limit is {MAX_TEXT_BYTES:,}", Reason.TOO_LONG)
    return encoded


def _sanitize_metadata(value: object, remaining_depth: int) -> object:
    if isinstance(value, str):
        return sanitize_text(value)
    if not isinstance(value, Mapping | list | tuple):
        converted = msgspec.to_builtins(value, enc_hook=_to_json_compatible)
        needs_sanitizing = isinstance(converted, str | dict | list | tuple)
        return _sanitize_metadata(converted, remaining_depth) if needs_sanitizing else converted
    if not remaining_depth:
        raise _RejectionError(f"the metadata is nested more than {MAX_METADATA_DEPTH} deep")
    if isinstance(value, Mapping):
        return {sanitize_text(str(key)): _sanitize_metadata(item, remaining_depth - 1) for key, item in value.items()}
    return [_sanitize_metadata(item, remaining_depth - 1) for item in value]
