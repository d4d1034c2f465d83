"""Runs VACUUM and ANALYZE on PostgreSQL sooner than autovacuum, whose one-minute interval is millions of reviews.

Deleted batches are vacuumed while their pages are still cached, so that new batches reuse them. Extending the table
instead costs more than scoring does. Statistics are refreshed as tables grow, or queries get plans for empty tables.
"""

import threading
import time
from contextlib import suppress

from scoreline.db.database import Database, execute_script
from scoreline.errors import ScorelineError

# Vacuum after this many committed bytes: a fraction of PostgreSQL's default shared_buffers of 128 MB.
_VACUUM_THRESHOLD_BYTES = 16_000_000
# Added for each batch, so that many small batches also trigger a vacuum.
_BATCH_OVERHEAD_BYTES = 30_000
# A vacuum is slower with a long backlog, so the next one waits for this multiple of its duration.
_COOLDOWN_FACTOR = 10
# Truncation takes an exclusive lock that blocks the workers, so only a table above this size is truncated.
_TRUNCATE_THRESHOLD_BYTES = 500_000_000
# Tables that have more than doubled in size since their statistics were updated.
_SELECT_GROWN_TABLES = """
    SELECT oid::regclass::text FROM pg_class
    WHERE oid IN ('scoreline_outcomes'::regclass, 'scoreline_submissions'::regclass, 'scoreline_batches'::regclass)
      AND pg_relation_size(oid) / current_setting('block_size')::int > 2 * relpages"""


class VacuumScheduler:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._dead_bytes = _VACUUM_THRESHOLD_BYTES  # so that the first batch triggers ANALYZE on a new database
        self._thread: threading.Thread | None = None

    def record_commit(self, committed_bytes: int) -> None:
        """Count a committed batch, and start a background vacuum if one is due and none is running."""
        self._dead_bytes += committed_bytes + _BATCH_OVERHEAD_BYTES
        is_idle = not (self._thread and self._thread.is_alive())
        if self._database.is_postgresql and self._dead_bytes >= _VACUUM_THRESHOLD_BYTES and is_idle:
            self._dead_bytes = 0
            self._thread = threading.Thread(target=self._vacuum_tables, name="vacuum", daemon=True)
            self._thread.start()

    def _vacuum_tables(self) -> None:
        start = time.monotonic()
        # Autovacuum is the fallback.
        with suppress(ScorelineError), self._database.open_connection() as connection:
            if grown_tables := ", ".join(connection.exec_driver_sql(_SELECT_GROWN_TABLES).scalars()):
                # A small sample takes milliseconds. The setting is local to the script's implicit transaction.
                set_sample_size = "SELECT set_config('default_statistics_target', '10', true)"
                execute_script(connection, f"{set_sample_size}; ANALYZE (SKIP_LOCKED) {grown_tables}")
            table_bytes = connection.exec_driver_sql("SELECT pg_table_size('scoreline_payloads')").scalar_one()
            options = f"SKIP_LOCKED, TRUNCATE {table_bytes > _TRUNCATE_THRESHOLD_BYTES}"
            connection.exec_driver_sql(f"VACUUM ({options}) scoreline_payloads, scoreline_batches")
        time.sleep(_COOLDOWN_FACTOR * (time.monotonic() - start))
