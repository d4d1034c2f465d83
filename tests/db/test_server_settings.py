"""Defaults that an administrator has set for a database, on direct and pooled connections."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta

import psycopg
import pytest
import sqlalchemy as sa

from scoreline.db import heartbeats
from scoreline.db.analytics import JobScope
from scoreline.db.source_query import SourceQuery
from scoreline.db.submissions import JobOptions
from scoreline.files.columns import ColumnOptions
from scoreline.ingest.incremental_query import submit_changes
from scoreline.ingest.sql_query import ReviewQuery
from scoreline_schema.tables import outcomes
from tests.cluster import Cluster
from tests.db_helpers import NEGATIVE_TEXT, enqueue_and_score
from tests.servers import wait_until

SETTINGS = {
    "DateStyle": "'SQL, DMY'",
    "TimeZone": "'Asia/Kathmandu'",
    "IntervalStyle": "iso_8601",
    "bytea_output": "escape",
    "client_encoding": "LATIN1",
    "standard_conforming_strings": "off",
    "extra_float_digits": "-10",
    "default_transaction_isolation": "serializable",
    "search_path": '"Review Scores"',
    "quote_all_identifiers": "on",
}
UNUSUAL_TEXT = "日本 \\ ' 🙂"


@pytest.fixture(params=["direct", "pooled"])
def url(request, postgres, pgbouncer):
    url = postgres.create_database()
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute('CREATE SCHEMA "Review Scores"')
        for name, value in SETTINGS.items():
            connection.execute(f"ALTER DATABASE {connection.info.dbname} SET {name} = {value}")
    return pgbouncer.open_pool(url) if request.param == "pooled" else url


@pytest.fixture
def cluster(url, tmp_path):
    with Cluster(url, None, tmp_path) as cluster:
        yield cluster


def test_stored_values_round_trip_exactly(cluster):
    review = {"id": UNUSUAL_TEXT, "text": f"{NEGATIVE_TEXT} {UNUSUAL_TEXT}", "metadata": {UNUSUAL_TEXT: 0.1 + 0.2}}
    job = enqueue_and_score(cluster, [review], source=UNUSUAL_TEXT, key=UNUSUAL_TEXT, keep_text=True)
    status, [result] = job.status(), job.results()
    assert (status.state, status.source) == ("done", UNUSUAL_TEXT)
    assert abs(datetime.now(UTC) - status.created_at) < timedelta(minutes=5)
    assert (result.review_id, result.text, result.metadata) == tuple(review.values())
    assert enqueue_and_score(cluster, [review], source=UNUSUAL_TEXT, key=UNUSUAL_TEXT, keep_text=True).id == job.id
    [negative] = JobScope(cluster.database, job.id).list_most_negative("negative")
    assert negative.probability == result.probability != round(result.probability, 6)
    with cluster.database.open_connection() as connection:
        assert connection.scalar(sa.select(outcomes.c.probability)) == result.probability
    assert cluster.client.forget(metadata=review["metadata"]) == 1
    assert cluster.fetch_rows("SELECT DISTINCT schemaname FROM pg_tables WHERE tablename ~ '^scoreline'") == [
        ("Review Scores",)
    ]


def test_an_autocommit_statement_survives_a_concurrent_update(cluster):
    database = cluster.database
    heartbeats.record_heartbeat(database, "worker", "cpu", 1)
    with ThreadPoolExecutor() as executor, psycopg.connect(cluster.database_url) as other:
        other.execute("UPDATE scoreline_workers SET processes = 2")
        report = executor.submit(heartbeats.record_heartbeat, database, "worker", "cpu", 3)
        wait_until(lambda: cluster.fetch_value("SELECT count(*) FROM pg_locks WHERE NOT granted"))
        other.commit()
        report.result()
    assert cluster.fetch_value("SELECT processes FROM scoreline_workers") == 3


def test_a_source_query_returns_exact_values_and_keeps_the_meaning_of_its_literals(url):
    sql = """SELECT '03/02/2026'::date, '03/02/2026 05:45'::timestamptz, interval '1 day 2 hours',
        0.1::float8 + 0.2, chr(26085), decode('00ff', 'hex')"""
    with SourceQuery(sql, url).execute_query() as (_, pages):
        [row] = next(pages)
    midnight = datetime(2026, 2, 3, tzinfo=UTC)
    assert tuple(row) == (date(2026, 2, 3), midnight, timedelta(days=1, hours=2), 0.1 + 0.2, "日", b"\0\xff")
    with psycopg.connect(url, autocommit=True) as other:
        settings = "SELECT current_setting('DateStyle'), current_setting('IntervalStyle')"
        assert {other.execute(settings).fetchone() for _ in range(3)} == {("SQL, DMY", "iso_8601")}


def test_since_compares_times_correctly(cluster):
    def count_submitted():
        query = ReviewQuery("SELECT * FROM reviews", cluster.database_url, ColumnOptions())
        batches = list(submit_changes(cluster.submitter, query, "updated", JobOptions()))
        return cluster.client.job(batches[-1].job_id).status().submitted if batches else 0

    cluster.fetch_rows("CREATE TABLE reviews AS SELECT 1 AS id, 'good' AS body, '2026-02-03'::timestamptz AS updated")
    assert (count_submitted(), count_submitted()) == (1, 0)
    cluster.fetch_rows("INSERT INTO reviews VALUES (2, 'bad', '2026-02-04')")
    assert (count_submitted(), count_submitted()) == (1, 0)
