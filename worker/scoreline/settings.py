"""The database URL, the broker URL and the model cache size, from arguments or environment variables."""

import os
import re
from dataclasses import dataclass, field
from typing import Self

from scoreline.errors import SettingsError

DEFAULT_DATABASE_URL = "sqlite:///scoreline.db"
# Per process. Enough for a float32 DistilBERT and many small models.
DEFAULT_MODEL_MEMORY = "1GB"

_SIZE_PATTERN = re.compile(r"([0-9]{1,12}(?:\.[0-9]+)?) ?([kmgt])(i?)b?", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class Settings:
    database_url: str = field(repr=False)
    broker_url: str | None = field(default=None, repr=False)

    @classmethod
    def from_environment(cls, database_url: str | None = None, broker_url: str | None = None) -> Self:
        """Read each URL that is None from its environment variable. `broker_url=""` disables the broker."""
        database_url = database_url or os.environ.get("SCORELINE_DATABASE_URL")
        broker_url = os.environ.get("SCORELINE_BROKER_URL") if broker_url is None else broker_url
        if broker_url and not database_url:
            raise SettingsError(
                "A broker URL is set without a database URL, so reviews would be stored in a local SQLite file that "
                "no worker reads. Set SCORELINE_DATABASE_URL to the database that the workers use."
            )
        return cls(database_url or DEFAULT_DATABASE_URL, broker_url or None)

    def require_broker_url(self) -> str:
        if self.broker_url is None:
            raise SettingsError(
                "No broker is set. Set SCORELINE_BROKER_URL to a redis:// URL and SCORELINE_DATABASE_URL to the "
                "database, or use `scoreline score`, which needs no servers."
            )
        return self.broker_url


def get_model_memory_limit() -> int:
    """Return the per-process model cache capacity, in bytes. A unit is required, because a bare number is ambiguous."""
    text = os.environ.get("SCORELINE_MODEL_MEMORY", "").strip() or DEFAULT_MODEL_MEMORY
    if not (match := _SIZE_PATTERN.fullmatch(text)):
        raise SettingsError(f"SCORELINE_MODEL_MEMORY must be a size with a unit, such as 500MB or 2GiB, not {text!r}.")
    number, prefix, is_binary = match.groups()
    return int(float(number) * (1024 if is_binary else 1000) ** ("kmgt".index(prefix.lower()) + 1))
