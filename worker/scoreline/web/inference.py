"""Resolve the model that a request names, and score synchronously in the server process."""

import time
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from fastapi import HTTPException

from scoreline.db.database import Database
from scoreline.db.models import ModelRecord, get_active_model
from scoreline.db.submissions import JobOptions
from scoreline.errors import InputError, ModelError
from scoreline.ingest.batching import BatchSplitter, compute_batch_limit, compute_total_cost, validate_in_chunks
from scoreline.registry import admin, disk_cache, resolver, store
from scoreline.scoring.model_directory import ModelDirectory
from scoreline.scoring.scores import Scores
from scoreline.web.schemas import Score, Scored
from scoreline.worker.model_cache import ModelCache

if TYPE_CHECKING:
    from scoreline.scoring.explain import Explanation
    from scoreline.scoring.model import Model

# The limit on a request's scoring time, as estimated from `bytes_per_second` in the model's manifest.
_MAX_ESTIMATED_SECONDS = 10
# The limit on the actual time, in case this machine is much slower than the one that measured the model.
_SCORING_TIMEOUT_SECONDS = 30
# Lower limits for an explanation, which scores its text several times and is displayed in full.
_MAX_EXPLAIN_SECONDS = 2
_MAX_EXPLAIN_BYTES = 20_000


def find_requested_model(
    database: Database, name: str | None, job_options: JobOptions | None = None
) -> ModelRecord | None:
    """Look up `name` in the registry. It is never treated as a path, so a client cannot load the server's files."""
    try:
        return None if name is None else resolver.resolve_model_name(database, name, job_options)
    except ModelError as error:
        raise InputError(error.message) from None


class InferenceService:
    def __init__(self, database: Database, device: str) -> None:
        self._database = database
        self._device = device
        self._model_cache = ModelCache(partial(disk_cache.fetch_model, database), self._load_model)
        self._get_bytes_per_second = cache(self._read_bytes_per_second)

    def score_reviews(self, reviews: list[Any], model_name: str | None) -> Scored:
        record, chunks = self._select_model(model_name), list(validate_in_chunks(reviews))
        bytes_per_second = self._get_bytes_per_second(record.id)
        estimated_seconds = sum(map(compute_total_cost, chunks)) / bytes_per_second
        if estimated_seconds > _MAX_ESTIMATED_SECONDS:
            raise HTTPException(
                413,
                f"The model {record.name} would need about {estimated_seconds:,.0f} s, and the limit is "
                f"{_MAX_ESTIMATED_SECONDS} s per request. Send fewer reviews, or use /v1/jobs.",
            )
        model, splitter = self._model_cache[record.id], BatchSplitter(chunks, compute_batch_limit(bytes_per_second))
        deadline, results = time.monotonic() + _SCORING_TIMEOUT_SECONDS, list[Score]()
        while batch := splitter.read_batch():
            if time.monotonic() > deadline:
                raise HTTPException(
                    503, f"Scoring timed out after {_SCORING_TIMEOUT_SECONDS} s. Send fewer reviews, or use /v1/jobs."
                )
            results += _convert_scores(model.score_reviews(batch), model.directory.manifest.labels)
        return Scored(record.id, record.name, results)

    def explain_review(self, text: str, model_name: str | None) -> Explanation:
        from scoreline.scoring.explain import explain_text

        record = self._select_model(model_name)
        max_bytes = min(_MAX_EXPLAIN_BYTES, int(self._get_bytes_per_second(record.id) * _MAX_EXPLAIN_SECONDS))
        if len(text.encode()) > max_bytes:
            raise HTTPException(
                413, f"This model explains up to {max_bytes:,} bytes. Shorten the text, or score it in a file."
            )
        return explain_text(self._model_cache[record.id], text)

    def _select_model(self, name: str | None) -> ModelRecord:
        return (
            find_requested_model(self._database, name)
            or get_active_model(self._database)
            or store.get_packaged_record()
        )

    def _read_bytes_per_second(self, model_id: str) -> float:
        """Return the manifest's single-core throughput. The registry's figure assumes a GPU for an fp16 model."""
        return float(admin.read_manifest(self._database, model_id)["bytes_per_second"])

    def _load_model(self, directory: ModelDirectory) -> Model:
        from scoreline.scorer import load_model

        return load_model(directory, self._device)


def _convert_scores(scores: Scores, labels: list[str]) -> list[Score]:
    results = []
    columns = scores.probabilities.tolist(), scores.probabilities.argmax(axis=1).tolist(), scores.truncated.tolist()
    for row, label_index, truncated in zip(*columns, strict=True):
        by_label = dict(zip(labels, row, strict=True))
        results.append(Score(labels[label_index], row[label_index], by_label.get("positive"), by_label, truncated))
    for index, (reason, detail) in scores.rejections.items():
        results[index] = Score(reason=reason, detail=detail)
    return results
