"""Long polling for job completion. A waiting request holds no thread, and one query serves all of them."""

import asyncio
import time
from contextlib import suppress

import anyio

from scoreline.db.database import Database
from scoreline.db.jobs import filter_active_ids
from scoreline.errors import ScorelineError
from scoreline.web.threads import run_in_thread

# The poll interval is 1/50 of the time since the latest request arrived, clamped to this range.
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.01, 0.1


class JobWatcher:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._job_id_by_event: dict[asyncio.Event, int] = {}
        self._poll_task: asyncio.Task[None] | None = None
        self._last_request_time = 0.0
        self._is_stopping = False

    async def wait_for_job(self, job_id: int, timeout: float) -> None:
        """Return when the job is inactive, `timeout` seconds have elapsed, the query fails or the server stops."""
        event = asyncio.Event()
        self._job_id_by_event[event] = job_id
        self._last_request_time = time.monotonic()
        if self._poll_task is None or self._poll_task.done():
            self._poll_task = asyncio.create_task(self._poll_jobs())
        try:
            with anyio.move_on_after(timeout):
                await event.wait()
        finally:
            del self._job_id_by_event[event]

    def request_stop(self) -> None:
        """Release all waiting requests at the next poll. Safe to call in a signal handler."""
        self._is_stopping = True

    async def _poll_jobs(self) -> None:
        while waiters := self._job_id_by_event.copy():
            job_ids = set(waiters.values())
            active_ids = set() if self._is_stopping else await run_in_thread(self._query_active_ids, job_ids)
            for event, job_id in waiters.items():
                if job_id not in active_ids:
                    event.set()
            interval = (time.monotonic() - self._last_request_time) / 50
            await asyncio.sleep(min(max(_MIN_POLL_SECONDS, interval), _MAX_POLL_SECONDS))

    def _query_active_ids(self, job_ids: set[int]) -> set[int]:
        with suppress(ScorelineError):
            return filter_active_ids(self._database, job_ids)
        return set()  # each request then reads its job, and reports the error if it persists
