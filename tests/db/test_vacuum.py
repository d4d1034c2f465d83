"""VACUUM and ANALYZE in the background, ahead of autovacuum."""

import threading

import pytest
import sqlalchemy as sa

from scoreline.db import vacuum
from scoreline.db.database import Database
from scoreline.db.vacuum import VacuumScheduler
from tests.cluster import Cluster
from tests.db_helpers import enqueue_and_score, enqueue_reviews, generate_random_reviews
from tests.servers import reserve_port, wait_until

VACUUM = "VACUUM (SKIP_LOCKED, TRUNCATE False) scoreline_payloads, scoreline_batches"
PAYLOAD_BYTES = "SELECT pg_table_size('scoreline_payloads')"
ROW_ESTIMATE = "SELECT reltuples FROM pg_class WHERE relname = 'scoreline_submissions'"


@pytest.fixture(autouse=True)
def no_cooldown(monkeypatch):
    monkeypatch.setattr(vacuum, "_COOLDOWN_FACTOR", 0)


@pytest.fixture
def cluster(postgres, tmp_path):
    """A PostgreSQL database whose tables autovacuum ignores."""
    with Cluster(postgres.create_database(), None, tmp_path) as cluster:
        cluster.database.prepare_schema()
        for table in "payloads", "batches", "submissions", "outcomes":
            cluster.fetch_rows(f"ALTER TABLE scoreline_{table} SET (autovacuum_enabled = off)")
        yield cluster


def record_vacuums(database: Database) -> list[str]:
    """Return a list to which each VACUUM statement on `database` is appended."""
    statements = []

    @sa.event.listens_for(database.engine, "before_cursor_execute")
    def record_statement(_connection, _cursor, statement, *_):
        if statement.startswith("VACUUM"):
            statements.append(statement)

    return statements


def record_and_wait(scheduler: VacuumScheduler, committed_bytes: int = 0) -> None:
    """Record one commit, and wait for the vacuum that it starts, if any."""
    scheduler.record_commit(committed_bytes)
    if scheduler._thread:
        scheduler._thread.join(30)
        assert not scheduler._thread.is_alive()


def test_scoring_the_first_batch_vacuums_the_batch_tables(cluster):
    enqueue_and_score(cluster, generate_random_reviews(10))
    query = "SELECT relname FROM pg_stat_user_tables WHERE vacuum_count > 0 ORDER BY relname"
    wait_until(lambda: cluster.fetch_rows(query) == [("scoreline_batches",), ("scoreline_payloads",)])


@pytest.mark.parametrize(("batch_bytes", "batches_per_vacuum"), [(4_000_000, 4), (0, 534)])
def test_a_vacuum_runs_after_16_mb_including_the_overhead_per_batch(cluster, batch_bytes, batches_per_vacuum):
    statements, scheduler = record_vacuums(cluster.database), VacuumScheduler(cluster.database)
    record_and_wait(scheduler)
    for _ in range(batches_per_vacuum - 1):
        record_and_wait(scheduler, batch_bytes)
    assert statements == [VACUUM]
    record_and_wait(scheduler, batch_bytes)
    assert statements == [VACUUM] * 2


def test_a_vacuum_that_is_due_waits_for_the_running_one(cluster):
    statements, scheduler = record_vacuums(cluster.database), VacuumScheduler(cluster.database)
    may_continue = threading.Event()
    sa.event.listen(cluster.database.engine, "before_cursor_execute", lambda *_: may_continue.wait(30))
    scheduler.record_commit(0)
    first_thread = scheduler._thread
    scheduler.record_commit(vacuum._VACUUM_THRESHOLD_BYTES)
    assert scheduler._thread is first_thread
    may_continue.set()
    first_thread.join(30)
    record_and_wait(scheduler)
    assert statements == [VACUUM] * 2


def test_the_payload_table_is_truncated_only_above_the_threshold(cluster, monkeypatch):
    enqueue_reviews(cluster, generate_random_reviews(20_000))
    cluster.fetch_rows("DELETE FROM scoreline_batches")
    initial_bytes = cluster.fetch_value(PAYLOAD_BYTES)
    record_and_wait(VacuumScheduler(cluster.database))
    assert cluster.fetch_value(PAYLOAD_BYTES) >= initial_bytes

    monkeypatch.setattr(vacuum, "_TRUNCATE_THRESHOLD_BYTES", initial_bytes - 1)

    def vacuum_and_check_size():
        record_and_wait(VacuumScheduler(cluster.database))
        return cluster.fetch_value(PAYLOAD_BYTES) < initial_bytes / 2

    wait_until(vacuum_and_check_size)  # an open transaction in another test's database can delay row removal


def test_a_table_is_analyzed_only_after_it_has_more_than_doubled(cluster):
    def add_jobs_and_get_estimate(job_count):
        cluster.fetch_rows(
            """INSERT INTO scoreline_submissions (source, model_id, model_chosen, priority, keep_text)
               SELECT '', id, false, 'normal', false FROM scoreline_models, generate_series(1, :job_count)""",
            job_count=job_count,
        )
        record_and_wait(VacuumScheduler(cluster.database))
        return cluster.fetch_value(ROW_ESTIMATE)

    enqueue_reviews(cluster, [])
    assert [add_jobs_and_get_estimate(job_count) for job_count in (999, 500, 1_500)] == [1_000, 1_000, 3_000]
    with cluster.database.open_connection() as connection:
        assert connection.exec_driver_sql("SHOW default_statistics_target").scalar() == "100"


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_an_outage_during_a_vacuum_is_ignored():
    scheduler = VacuumScheduler(Database(f"postgresql://127.0.0.1:{reserve_port()}/db"))
    record_and_wait(scheduler)
    assert scheduler._thread is not None


def test_sqlite_is_never_vacuumed(tmp_path):
    scheduler = VacuumScheduler(Database(f"sqlite:///{tmp_path}/scoreline.db"))
    scheduler.record_commit(vacuum._VACUUM_THRESHOLD_BYTES)
    assert scheduler._thread is None
