"""Read a request body within a size limit, and decode its JSON so that one invalid review cannot fail the request.

msgspec decodes all well-formed requests, but is not sufficient alone:

- It fails the whole document on a NaN, a lone surrogate or a raw control character, even if each review is decoded as
  `msgspec.Raw`. Python's `json.dumps` emits the first two, and JavaScript's `JSON.stringify` the second. Such a body
  falls back to the standard library, so that validation can reject only the affected review.
- It cannot limit the number of values, and `{},{},...` takes over 20 times its size in memory. `_mask_strings` lets us
  count values, and truncate excessive nesting, before decoding.
"""

import json
import math
import zlib
from collections.abc import Iterator
from contextlib import suppress

import msgspec
import numpy as np
from fastapi import HTTPException, Request
from numpy.typing import NDArray
from starlette.types import Message

from scoreline.errors import InputError
from scoreline_schema.review import MAX_METADATA_DEPTH

GZIP_MAGIC = b"\x1f\x8b"
# A JSON body is held in memory, where each decoded value takes up to 200 bytes. Uploaded files are written to disk.
MAX_JSON_BYTES = 64_000_000
MAX_JSON_VALUES = 2_000_000
_JSON_LIMIT_HINT = "Send fewer reviews per request, or send them as a file."
# Greater than MAX_METADATA_DEPTH, so that validation still rejects truncated metadata as too deep.
_TRUNCATION_DEPTH = 2 * MAX_METADATA_DEPTH
_BLOCK_BYTES = 1 << 20


def build_size_error(subject: str, max_bytes: int, hint: str) -> HTTPException:
    return HTTPException(413, f"{subject} exceeds the limit of {max_bytes // 1_000_000:,} MB. {hint}")


def limit_body_size(request: Request, max_bytes: int, hint: str) -> Request:
    """Raise 413 if Content-Length exceeds `max_bytes`. Return a request that raises it once the received bytes do."""
    received_bytes = 0

    def check_size(size: int) -> None:
        if size > max_bytes:
            raise build_size_error("The body", max_bytes, hint)

    async def receive_within_limit() -> Message:
        nonlocal received_bytes
        message = await request.receive()
        received_bytes += len(message.get("body", b""))
        check_size(received_bytes)
        return message

    check_size(int(request.headers.get("content-length", 0)))
    if request.headers.get("content-encoding", "identity").lower() not in ("identity", "gzip"):
        raise HTTPException(415, "The only supported Content-Encoding is gzip.")
    return Request(request.scope, receive_within_limit)


async def read_json_body(request: Request) -> bytes:
    return await limit_body_size(request, MAX_JSON_BYTES, _JSON_LIMIT_HINT).body()


def decode_json[T](body: bytes, struct_type: type[T]) -> T:
    """Decode `body`, which may be gzipped. This is CPU-bound for a large body, so call it in a thread."""
    if body.startswith(GZIP_MAGIC):
        body = _decompress_gzip(body)
    if len(body) > MAX_JSON_VALUES:
        _check_value_count(body)
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(body, type=struct_type)
    return convert_to_struct(_decode_lenient_json(body), struct_type)


def convert_to_struct[T](value: object, struct_type: type[T], *, strict: bool = True) -> T:
    try:
        return msgspec.convert(value, struct_type, strict=strict)
    except msgspec.ValidationError as error:
        field_names = sorted(field.name for field in msgspec.structs.fields(struct_type))  # type: ignore[arg-type]
        raise InputError(f"{str(error)[:200]}. The valid fields are: {', '.join(field_names)}.") from None
    except UnicodeError:
        raise InputError("An option contains a lone surrogate or invalid UTF-8.") from None


def _decompress_gzip(body: bytes) -> bytes:
    decompressor = zlib.decompressobj(wbits=31)
    with suppress(zlib.error):
        content = decompressor.decompress(body, MAX_JSON_BYTES + 1)
        if len(content) > MAX_JSON_BYTES:
            raise build_size_error("The decompressed body", MAX_JSON_BYTES, _JSON_LIMIT_HINT)
        if decompressor.eof and not decompressor.unused_data:
            return content
    raise HTTPException(400, "The body is not a single complete gzip stream.")


def _check_value_count(body: bytes) -> None:
    # The first count includes delimiters inside strings, so it is a cheap upper bound.
    if _count_delimiters(body) <= MAX_JSON_VALUES:
        return
    if sum(_count_delimiters(masked.tobytes()) for _, masked in _mask_strings(body)) > MAX_JSON_VALUES:
        raise HTTPException(413, f"The body contains over {MAX_JSON_VALUES:,} JSON values. {_JSON_LIMIT_HINT}")


def _count_delimiters(content: bytes) -> int:
    return sum(map(content.count, b",[{"))


def _decode_lenient_json(body: bytes) -> object:
    """Also accept lone surrogates, NaN, huge numbers, raw control characters, invalid UTF-8 and any nesting depth."""

    def parse_json(content: bytes) -> object:
        text = content.decode("utf-8-sig", "surrogateescape")
        return json.loads(text, strict=False, parse_int=lambda digits: int(digits) if len(digits) < 600 else math.inf)

    try:
        with suppress(RecursionError):
            return parse_json(body)
        return parse_json(_truncate_nesting(body))
    except json.JSONDecodeError as error:
        raise HTTPException(
            400, f"The body is not JSON: {error}. To send a file, set its Content-Type or the parameter format."
        ) from None


def _truncate_nesting(body: bytes) -> bytes:
    """Remove the contents of the arrays and objects at `_TRUNCATION_DEPTH`."""
    parts, depth = [], 0
    for block, masked in _mask_strings(body):
        # Square brackets differ from curly brackets only in the bit 0x20.
        is_opening, is_closing = masked | 0x20 == ord("{"), masked | 0x20 == ord("}")
        depths = depth + np.cumsum(is_opening.astype(np.int8) - is_closing)
        parts.append(block[depths - is_opening < _TRUNCATION_DEPTH].tobytes())
        depth = depths[-1]
    return b"".join(parts)


def _mask_strings(body: bytes) -> Iterator[tuple[NDArray[np.uint8], NDArray[np.uint8]]]:
    """Yield each block of `body`, with a copy in which the bytes inside JSON strings are zero."""
    data = np.frombuffer(body, np.uint8)
    unescaped = np.frombuffer(body.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
    starts_in_string = False
    for start in range(0, len(data), _BLOCK_BYTES):
        block = slice(start, start + _BLOCK_BYTES)
        in_string = np.logical_xor.accumulate(unescaped[block] == ord('"')) ^ starts_in_string
        yield data[block], data[block] * ~in_string
        starts_in_string = in_string[-1]
