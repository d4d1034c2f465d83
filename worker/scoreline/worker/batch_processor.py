"""Claim a batch, score it and commit the results."""

import logging
import math
import socket
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import cycle

from scoreline.db import batches
from scoreline.db.batches import Batch
from scoreline.db.commit import commit_batch
from scoreline.db.copy_format import encode_rows
from scoreline.db.database import CLIENT_RETRY_TIMEOUT_SECONDS, Database, retry_on_outage
from scoreline.db.leases import auto_renew_lease
from scoreline.db.vacuum import VacuumScheduler
from scoreline.errors import DeviceError, ModelError, ScorelineError
from scoreline.logs import bind_log_context, event_logger
from scoreline.registry import disk_cache, store
from scoreline.scoring.model import Model
from scoreline.scoring.model_directory import ModelDirectory
from scoreline.scoring.scores import Scores
from scoreline.worker import timeouts
from scoreline.worker.isolation import score_in_isolation
from scoreline.worker.messages import BatchReport
from scoreline.worker.model_cache import ModelCache
from scoreline.worker.watchdog import compute_scoring_timeout, exit_on_timeout
from scoreline_schema.string_array import StringArray

log = logging.getLogger(__name__)

# Every fifth claim takes the oldest batch of any priority class, so that small jobs cannot starve bulk jobs.
_OLDEST_FIRST_PERIOD = 5


class _StageTimer:
    def __init__(self) -> None:
        self.stage_seconds: dict[str, float] = {}
        self._stage_start = time.perf_counter()

    def end_stage(self, stage: str) -> None:
        now = time.perf_counter()
        self.stage_seconds[stage] = round(now - self._stage_start, 6)
        self._stage_start = now


class BatchProcessor:
    """Processes one batch at a time. With `job_id`, it claims only that job's batches, and raises model errors."""

    def __init__(
        self,
        database: Database,
        lease_owner: str,
        device: str,
        thread_count: int,
        job_id: int | None = None,
        on_report: Callable[[BatchReport], None] = lambda _: None,
    ) -> None:
        self._database = database
        self._lease_owner = lease_owner
        self._device = device
        self._thread_count = thread_count
        self._job_id = job_id
        self._on_report = on_report
        self._retry_timeout = math.inf if job_id is None else CLIENT_RETRY_TIMEOUT_SECONDS
        self._oldest_first_flags = cycle(index == _OLDEST_FIRST_PERIOD - 1 for index in range(_OLDEST_FIRST_PERIOD))
        self._vacuum_scheduler = VacuumScheduler(database)
        self._backoff_deadlines: dict[str, float] = {}  # by model id
        self._model_cache = ModelCache(self._fetch_model, self._load_model)

    def preload_dependencies(self) -> None:
        """Load the default model and the COPY encoder, which would otherwise delay the first batch."""
        with suppress(ScorelineError):
            self._model_cache[store.get_packaged_directory().id]
        encode_rows([(StringArray.create_empty(1), False)])

    def process_next_batch(self) -> bool:
        """Claim, score and commit one batch. Return False if no batch is claimable."""
        timer = _StageTimer()
        batch = retry_on_outage(self._claim_batch, self._retry_timeout)
        if batch is None:
            return False
        timer.end_stage("claim")
        with (
            bind_log_context(job_id=batch.job_id, batch_id=batch.id),
            auto_renew_lease(partial(batches.renew_batch_lease, self._database, batch)),
        ):
            try:
                model_directory, scores = self._score_batch(batch, timer)
            except (ModelError, DeviceError) as error:
                self._release_batch(batch, error)
                return True
            timer.end_stage("score")
            labels = model_directory.manifest.labels
            if retry_on_outage(partial(commit_batch, self._database, batch, labels, scores), self._retry_timeout):
                timer.end_stage("commit")
                self._report_batch(batch, scores, timer)
            else:
                log.info("Batch %d of job %d is already committed, or its lease was lost.", batch.id, batch.job_id)
        self._vacuum_scheduler.record_commit(int(batch.reviews.offsets[-1]))
        return True

    def _claim_batch(self) -> Batch | None:
        now = time.monotonic()
        self._backoff_deadlines = {
            model_id: deadline for model_id, deadline in self._backoff_deadlines.items() if deadline > now
        }
        return batches.claim_batch(
            self._database,
            self._lease_owner,
            job_id=self._job_id,
            excluded_model_ids=list(self._backoff_deadlines),
            ignore_priority=next(self._oldest_first_flags),
        )

    def _score_batch(self, batch: Batch, timer: _StageTimer) -> tuple[ModelDirectory, Scores]:
        """Score a first attempt in this process. Score a retry, or a batch that raises, in an isolated process."""
        if batch.attempts == 1:
            model = self._model_cache[batch.model_id]
            timer.end_stage("load")
            try:
                with exit_on_timeout(compute_scoring_timeout(model.directory, batch.reviews)):
                    return model.directory, model.score_reviews(batch.reviews)
            except DeviceError:
                raise
            except Exception as error:  # log only the type, because the message could contain review text
                log.warning("Batch %d of job %d raised %s.", batch.id, batch.job_id, type(error).__name__)
        log.info("Scoring batch %d of job %d in an isolated process, because it failed before.", batch.id, batch.job_id)
        model_directory = self._fetch_model(batch.model_id)
        return model_directory, score_in_isolation(model_directory, self._device, self._thread_count, batch.reviews)

    def _report_batch(self, batch: Batch, scores: Scores, timer: _StageTimer) -> None:
        scored_count = len(scores) - len(scores.rejections)
        rejection_counts = dict(Counter(rejection.reason.value for rejection in scores.rejections.values()))
        # These keywords are documented JSON log keys.
        with bind_log_context(
            model_id=batch.model_id, scored=scored_count, reasons=rejection_counts, seconds=timer.stage_seconds
        ):
            event_logger.info("Committed batch %d of job %d.", batch.id, batch.job_id)
        self._on_report(BatchReport(batch.model_id, scored_count, rejection_counts, timer.stage_seconds))

    def _release_batch(self, batch: Batch, error: ScorelineError) -> None:
        """Leave the batch to another worker. A model or device error rejects no review and uses no attempt."""
        message = f"A worker on {socket.gethostname()} cannot use the model of job {batch.job_id}: {error}"
        retry_on_outage(
            partial(batches.release_leases, self._database, batch.lease_condition, message), self._retry_timeout
        )
        if self._job_id is not None:
            raise error
        log.error("%s", message)
        self._backoff_deadlines[batch.model_id] = time.monotonic() + timeouts.MODEL_BACKOFF_SECONDS

    def _fetch_model(self, model_id: str) -> ModelDirectory:
        return retry_on_outage(partial(disk_cache.fetch_model, self._database, model_id), self._retry_timeout)

    def _load_model(self, model_directory: ModelDirectory) -> Model:
        with exit_on_timeout(timeouts.MODEL_LOAD_SECONDS):
            model = Model(model_directory, self._device, self._thread_count)
        if model.device_warning:
            log.warning("%s", model.device_warning)
        return model
