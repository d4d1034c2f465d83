"""Resolving the two arguments of `scoreline models compare`."""

import re

from scoreline.db import jobs
from scoreline.db.comparison import ComparisonSide
from scoreline.db.database import Database
from scoreline.db.models import get_active_model
from scoreline.registry import admin, resolver, store


def resolve_comparison_side(database: Database, name: str | None) -> ComparisonSide:
    """Resolve `name`, which is a model or `job:ID`. None means the active model."""
    if name is None:
        return ComparisonSide(get_active_model(database) or store.get_packaged_record())
    if match := re.fullmatch(r"job:([0-9]{1,20})", name):
        job_status = jobs.get_job_status(database, int(match[1]))
        return ComparisonSide(
            resolver.find_registered_model(database, job_status.model_id, allow_retired=True), job_status.id
        )
    return ComparisonSide(admin.identify_model(database, name))
