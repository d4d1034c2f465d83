"""Logging configuration. Logs go to standard error, and must contain no review text or passwords."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime

from scoreline.errors import ScorelineError

SERVICE_FORMATS = ("text", "json")
_FORMAT_STRINGS = {"plain": "%(message)s", "text": "%(asctime)s %(levelname)s [%(process)d] %(message)s"}

# Logs one record per job and per batch. Because of the volume, it is enabled only with the JSON format.
event_logger = logging.getLogger("scoreline.events")

_log_context = ContextVar[Mapping[str, object]]("log_context")
_EXCEPTION_CONTEXT_ATTRIBUTE = "scoreline_fields"


def configure_logging(log_format: str = "plain") -> None:
    """Configure the root logger. Commands use "plain". Services use "text" or "json", which add a timestamp and PID."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if log_format == "json" else logging.Formatter(_FORMAT_STRINGS[log_format]))
    logging.basicConfig(handlers=[handler], level=logging.ERROR, force=True)
    logging.getLogger("scoreline").setLevel(logging.INFO)
    event_logger.disabled = log_format != "json"
    logging.captureWarnings(log_format == "json")
    logging.getLogger("py.warnings").setLevel(logging.WARNING)


def get_service_log_format() -> str:
    """Return the log format for child processes: "json" if this process logs JSON, and otherwise "text"."""
    uses_json = any(isinstance(handler.formatter, _JsonFormatter) for handler in logging.root.handlers)
    return "json" if uses_json else "text"


@contextmanager
def configure_service_logging(log_format: str) -> Iterator[None]:
    """Configure logging. With the JSON format, log an exception that escapes the block and exit with status 1."""
    configure_logging(log_format)
    try:
        yield
    except Exception as error:
        if log_format != "json":
            raise
        logging.getLogger("scoreline").error("%s", error, exc_info=not isinstance(error, ScorelineError))
        raise SystemExit(1) from None


@contextmanager
def bind_log_context(**fields: object) -> Iterator[None]:
    """Add `fields` to the JSON records logged in the block, and to the record of any exception that escapes it."""
    token = _log_context.set({**_log_context.get({}), **fields})
    try:
        yield
    except Exception as error:
        vars(error).setdefault(_EXCEPTION_CONTEXT_ATTRIBUTE, _log_context.get())
        raise
    finally:
        _log_context.reset(token)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "process": record.process,
            "message": record.getMessage(),
            **_log_context.get({}),
        }
        if record.exc_info:
            entry |= getattr(record.exc_info[1], _EXCEPTION_CONTEXT_ATTRIBUTE, {})
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


event_logger.disabled = True  # until `configure_logging` enables it, regardless of the host application's log levels
