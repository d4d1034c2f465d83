"""The import path that migration 0001 uses, since released migrations are immutable. Other code imports `sql_time`."""

from scoreline_schema.sql_time import Now

__all__ = ["Now"]
