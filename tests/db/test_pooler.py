"""PgBouncer in transaction mode, with no option on either side."""

import json
from contextlib import closing

import psycopg
import pytest
import sqlalchemy as sa

from scoreline.db import batches, heartbeats
from scoreline.db.database import WORKER_APPLICATION_NAME, Database
from scoreline.db.pruning import prune_history
from scoreline.db.vacuum import VacuumScheduler
from scoreline.diagnostics import run_diagnostics
from scoreline.errors import UnreachableError
from tests.cluster import Cluster
from tests.db_helpers import POSITIVE_TEXT, assert_scored_once, drain_queue, enqueue_reviews, generate_random_reviews
from tests.pgbouncer import PgBouncer
from tests.servers import wait_until
from tests.web.server import ApiClient

# More rows than one fetch from a server-side cursor returns.
REVIEWS = "SELECT n AS id, 'good' AS body, now() AS updated FROM generate_series(1, 5000) n"
SESSION_STATE = """
    SELECT pg_backend_pid(), (SELECT count(*) FROM pg_prepared_statements)
        + (SELECT count(*) FROM pg_cursors WHERE name <> '')
        + (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid())
        + (SELECT count(*) FROM pg_listening_channels()) + pg_my_temp_schema()::int
        + (SELECT count(*) FROM pg_settings WHERE source = 'session' AND name <> 'application_name')"""


def assert_no_session_state(url):
    """Assert that the pool's sessions hold no state that another application could see."""
    with psycopg.connect(url, autocommit=True, prepare_threshold=None) as connection:
        object_counts = dict(connection.execute(SESSION_STATE).fetchone() for _ in range(20))
    assert set(object_counts.values()) == {0}


def count_prepared_statements(url):
    with closing(Database(url)) as database:
        database.prepare_schema()
        for _ in range(10):
            batches.count_claimable_batches(database, 1)
        with database.open_connection() as connection:
            return connection.scalar(sa.text("SELECT count(*) FROM pg_prepared_statements"))


def test_statements_are_prepared_only_on_a_direct_connection(postgres, pgbouncer):
    url = postgres.create_database()
    assert count_prepared_statements(url) > 0
    assert count_prepared_statements(pgbouncer.open_pool(url)) == 0


def test_commands_and_the_web_server_work_and_leave_no_session_state(postgres, pgbouncer, redis_server, tmp_path):
    url = pgbouncer.open_pool(postgres.create_database())
    with Cluster(url, redis_server.url, tmp_path) as cluster:
        with closing(Database(url)) as database:
            database.prepare_schema(upgrade=True)  # runs the migrations
        cluster.fetch_rows(f"CREATE TABLE reviews AS {REVIEWS}")
        with ApiClient(cluster) as api:
            cluster.spawn_worker()
            query = "--query", "SELECT * FROM reviews", "--from", url, "--since", "updated"
            job_id = json.loads(cluster.run_cli("submit", *query, "--json").stdout)["id"]
            assert cluster.client.job(job_id).wait(60).scored == 5_000
            for _ in range(8):  # past psycopg's threshold for preparing a statement
                assert api.fetch_results(api.submit_job([POSITIVE_TEXT]), "label") == [("positive",)]
                assert api.get("/page/results/labels").status_code == 200
            assert api.get("/readyz").status_code == 200
            findings = run_diagnostics(cluster.submitter.settings, "cpu")
            assert [finding for finding in findings if finding.verdict == "problem"] == []
        assert "WARNING" not in api.process.log
    assert_no_session_state(url)


def test_one_server_session_is_sufficient(postgres, tmp_path):
    """A transaction that opened a second connection would wait for itself."""
    with PgBouncer(postgres, default_pool_size=1, query_wait_timeout=10) as pgbouncer:
        url, reviews = pgbouncer.get_url(postgres.create_database()), generate_random_reviews(20)
        with Cluster(url, None, tmp_path) as cluster:
            _, job = (enqueue_reviews(cluster, reviews, source="shop", key=key) for key in ("old", "new"))
            job.cancel(), job.retry()
            drain_queue(cluster)
            assert_scored_once(cluster, job, reviews)
            assert cluster.client.forget(["r1"]) == 2
            assert prune_history(cluster.database, 0) == (19, 1)
            VacuumScheduler(cluster.database).record_commit(0)
            vacuumed = "SELECT last_vacuum FROM pg_stat_user_tables WHERE relname = 'scoreline_payloads'"
            assert wait_until(lambda: cluster.fetch_value(vacuumed))
        assert_no_session_state(url)


@pytest.mark.parametrize("add_host", [0, 1])
def test_a_stalled_worker_is_terminated_but_not_another_application(postgres, monkeypatch, add_host):
    monkeypatch.setattr(heartbeats, "_TERMINATE_STALLED", heartbeats._TERMINATE_STALLED.bindparams(lease=0.0))
    with PgBouncer(postgres, application_name_add_host=add_host) as pgbouncer:
        url = pgbouncer.get_url(postgres.create_database())
        with closing(Database(url, WORKER_APPLICATION_NAME)) as worker, closing(Database(url)) as supervisor:
            worker.prepare_schema()
            with psycopg.connect(url) as other:
                # This runs in the session that the worker has just used, and inherits its application_name.
                other.execute("SELECT * FROM scoreline_scores")
                terminated_counts = []
                with pytest.raises(UnreachableError, match="Cannot reach"), worker.begin_transaction(1) as connection:
                    terminated_counts.append(
                        wait_until(lambda: heartbeats.terminate_stalled_transactions(supervisor), timeout=5)
                    )
                    connection.exec_driver_sql("SELECT pg_sleep(10)")
                assert terminated_counts == [1]
                assert other.execute("SELECT 2").fetchone() == (2,)


def test_a_restart_of_the_pooler_is_an_outage(postgres):
    with PgBouncer(postgres) as pgbouncer, closing(Database(pgbouncer.get_url(postgres.create_database()))) as database:
        identity = database.prepare_schema()
        pgbouncer.stop()
        with pytest.raises(UnreachableError, match="Cannot reach"):
            database.get_identity()
        pgbouncer.start()
        assert database.get_identity() == identity
