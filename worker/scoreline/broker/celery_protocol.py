"""Decoding of the task messages that Celery producers write to Redis."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import kombu.compression
import kombu.utils.json
import msgpack
import msgspec
import pybase64

from scoreline.errors import InputError


@dataclass(frozen=True)
class TaskCall:
    """A decoded message. The producer controls every value, so none has been validated."""

    task: object
    task_id: object
    args: list[Any]
    kwargs: dict[str, Any]


class _Envelope(msgspec.Struct, rename="kebab"):
    body: str
    content_type: str
    headers: dict[str, Any] | None = None
    properties: dict[str, Any] = {}


def decode_task_call(message: bytes) -> TaskCall:
    """Decode a message in version 1 or 2 of Celery's protocol. Raises `InputError` if it is malformed."""
    try:
        envelope = _decode_envelope(message)
        headers, body = envelope.headers or {}, _decode_body(envelope)
        if "task" in headers:
            return TaskCall(headers["task"], headers.get("id"), list(body[0]), dict(body[1]))
        return TaskCall(body["task"], body.get("id"), list(body.get("args", [])), dict(body.get("kwargs", {})))
    except InputError:
        raise
    except Exception as error:  # each decoder has its own exception types, whose messages may quote a review
        raise InputError(f"it is not a Celery message that can be read ({type(error).__name__}).") from None


def is_addressed_to(message: bytes, queue: str, task: str) -> bool:
    """Return whether `message` is a Celery call of `task` that was routed to `queue`."""
    try:
        envelope = _decode_envelope(message)
        delivery = envelope.properties["delivery_info"]
        # The routing key is the queue's name only on the anonymous exchange.
        is_routed = bool(delivery.get("exchange")) or delivery["routing_key"] == queue
        return is_routed and task == str((envelope.headers or {}).get("task") or _decode_body(envelope)["task"])
    except Exception:  # each decoder has its own exception types
        return False


def _decode_envelope(message: bytes) -> _Envelope:
    try:
        return msgspec.json.decode(message, type=_Envelope)
    except msgspec.DecodeError, UnicodeDecodeError:  # the argsrepr header can contain lone surrogates
        return msgspec.convert(json.loads(message.decode(errors="surrogateescape")), _Envelope)


def _decode_body(envelope: _Envelope) -> Any:
    is_base64 = envelope.properties.get("body_encoding") == "base64"
    body = (
        pybase64.b64decode(envelope.body, validate=True)
        if is_base64
        else envelope.body.encode(errors="surrogateescape")
    )
    if compression := (envelope.headers or {}).get("compression"):
        body = kombu.compression.decompress(body, compression)
    if envelope.content_type == "application/json":
        if b"__type__" not in body:
            with suppress(ValueError):  # msgspec is faster, but rejects lone surrogates, invalid UTF-8 and NaN
                return msgspec.json.decode(body)
        return json.loads(body.decode(errors="surrogateescape"), object_hook=_decode_typed_object)
    if envelope.content_type == "application/x-msgpack":
        return msgpack.unpackb(body, unicode_errors="surrogateescape", strict_map_key=False)
    raise InputError(f"its content type is {envelope.content_type[:80]!r}, not JSON or MessagePack.")


def _decode_typed_object(fields: dict[str, Any]) -> object:
    """Decode kombu's `__type__` encoding of dates and UUIDs. Other objects with that key are returned unchanged."""
    try:
        return kombu.utils.json.object_hook(fields) if "__type__" in fields else fields
    except Exception:
        return fields
