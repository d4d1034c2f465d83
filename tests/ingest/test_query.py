"""SQL queries as an input source, with and without `--since`."""

import json
from contextlib import closing

import psycopg
import pytest

from scoreline.db.submissions import JobOptions
from scoreline.errors import InputError
from scoreline.files.columns import ColumnOptions
from scoreline.ingest.incremental_query import submit_changes
from scoreline.ingest.sql_query import ReviewQuery
from tests.cluster import Cluster
from tests.db_helpers import NEGATIVE_TEXT, POSITIVE_TEXT, drain_queue
from tests.tiny_models import write_tiny_model

SQL = "SELECT id, body, stars, updated FROM reviews WHERE body NOT LIKE '%:skip%' -- as of today"


@pytest.fixture
def source_database(database_url, tmp_path):
    """The database that is queried, on each backend."""
    with Cluster(database_url, None, tmp_path) as source_database:
        source_database.fetch_rows(
            "CREATE TABLE reviews (id integer PRIMARY KEY, body text, stars integer, updated timestamp)"
        )
        yield source_database


def upsert_review(source_database, review_id, body, day):
    source_database.fetch_rows("DELETE FROM reviews WHERE id = :id", id=review_id)
    timestamp = day and f"2026-01-{day:02} 00:00:00"
    source_database.fetch_rows(
        "INSERT INTO reviews VALUES (:id, :body, 5, :timestamp)", id=review_id, body=body, timestamp=timestamp
    )


def iterate_changes(cluster, url, model=None, **options):
    return submit_changes(
        cluster.submitter, ReviewQuery(SQL, url, ColumnOptions()), "updated", JobOptions(**options), model
    )


def score_changes(cluster, url, model=None, **options):
    """Submit and score the changed rows. Return their ids, or None if no job was created."""
    batches = list(iterate_changes(cluster, url, model, **options))
    drain_queue(cluster)
    if not batches:
        return None
    return sorted(int(result.review_id) for result in cluster.client.job(batches[-1].job_id).results())


def test_query_rows_are_scored_with_kept_columns_as_metadata(cluster, source_database):
    (
        upsert_review(source_database, 1, POSITIVE_TEXT, 1),
        upsert_review(source_database, 2, NEGATIVE_TEXT, 1),
        upsert_review(source_database, 3, ":skip", 1),
    )
    process = cluster.run_cli(
        "submit", "--query", f"{SQL}\n;", "--from", source_database.database_url, "--keep", "stars"
    )
    assert 'text from "body"' in process.stderr
    drain_queue(cluster)
    rows = cluster.fetch_rows("SELECT review_id, label, metadata FROM scoreline_scores ORDER BY 1")
    assert rows == [("1", "positive", {"stars": 5}), ("2", "negative", {"stars": 5})]


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_each_shadow_model_has_a_separate_cursor(source_database, tmp_path):
    first, second = (write_tiny_model(tmp_path / str(seed), seed=seed) for seed in (1, 2))
    upsert_review(source_database, 1, POSITIVE_TEXT, 1)
    assert score_changes(source_database, source_database.database_url) == [1]
    upsert_review(source_database, 2, NEGATIVE_TEXT, 2)
    shadow_review_ids = [
        score_changes(source_database, source_database.database_url, model=model, shadow=True)
        for model in (first, first, second)
    ]
    assert shadow_review_ids == [[1, 2], None, [1, 2]]
    assert score_changes(source_database, source_database.database_url) == [2]
    assert source_database.fetch_value("SELECT count(DISTINCT source) FROM scoreline_jobs") == 1


def test_since_submits_only_new_or_changed_rows(cluster, source_database):
    assert score_changes(cluster, source_database.database_url) is None
    (
        upsert_review(source_database, 1, NEGATIVE_TEXT, 10),
        upsert_review(source_database, 2, NEGATIVE_TEXT, 11),
        upsert_review(source_database, 3, POSITIVE_TEXT, None),
    )
    assert score_changes(cluster, source_database.database_url) == [1, 2, 3]
    assert score_changes(cluster, source_database.database_url) is None
    upsert_review(source_database, 1, POSITIVE_TEXT, 12), upsert_review(source_database, 4, POSITIVE_TEXT, 12)
    assert score_changes(cluster, source_database.database_url) == [1, 4]
    (
        upsert_review(source_database, 5, POSITIVE_TEXT, 1),
        upsert_review(source_database, 4, f"{POSITIVE_TEXT} Really.", 12),
    )  # a late commit, and an edit within one tick
    assert score_changes(cluster, source_database.database_url) == [4, 5]
    upsert_review(source_database, 4, POSITIVE_TEXT, 12)  # the edit is reverted
    assert score_changes(cluster, source_database.database_url) == [4]
    for day in 20, 21, 22:  # until most fingerprints are stale, and are deleted
        for review_id in range(1, 6):
            upsert_review(source_database, review_id, POSITIVE_TEXT, day)
        assert score_changes(cluster, source_database.database_url) == [1, 2, 3, 4, 5]
    assert score_changes(cluster, source_database.database_url) is None
    assert cluster.fetch_rows("SELECT label, count(*) FROM scoreline_latest GROUP BY 1") == [("positive", 5)]


def test_since_submits_a_row_whose_transaction_was_open_during_the_last_run(cluster):
    cluster.fetch_rows("CREATE TABLE reviews (id serial, body text, updated timestamptz DEFAULT now())")
    command = "submit", "--query", "SELECT id, body::text, updated FROM reviews", "--since", "updated", "--json"
    with psycopg.connect(cluster.database_url) as open_transaction:
        open_transaction.execute("INSERT INTO reviews (body) VALUES ('first, but slow')")
        cluster.fetch_rows("INSERT INTO reviews (body) VALUES ('second')")
        assert json.loads(cluster.run_cli(*command).stdout)["submitted"] == 1
    assert json.loads(cluster.run_cli(*command, PGTZ="Asia/Tokyo").stdout)["submitted"] == 1
    assert json.loads(cluster.run_cli(*command).stdout) == {"id": None, "submitted": 0}


def test_run_after_an_interruption_submits_only_the_remaining_rows(cluster):
    series = "SELECT n AS id, 'good' AS body, 5 AS stars, now() AS updated FROM generate_series(1, 30000) n"
    cluster.fetch_rows(f"CREATE TABLE reviews AS {series}")

    with pytest.raises(KeyboardInterrupt), closing(iterate_changes(cluster, cluster.database_url)) as batches:
        next(batches)
        raise KeyboardInterrupt
    assert [job.state for job in cluster.client.jobs()] == ["incomplete"]
    assert 0 < len(score_changes(cluster, cluster.database_url)) < 30_000
    assert cluster.fetch_rows("SELECT count(*), count(DISTINCT review_id) FROM scoreline_scores") == [(30_000, 30_000)]


@pytest.mark.parametrize(
    ("sql", "since", "expected_message"),
    [
        ("SELECT * FROM missing", "updated", "missing"),
        ("SELECT body, updated FROM reviews", "updated", "--id-column"),
        ("SELECT id, body FROM reviews", "updated", 'no column called "updated"'),
        ("DELETE FROM reviews", "updated", "failed"),
    ],
)
def test_invalid_query_raises_input_error_and_writes_nothing(cluster, source_database, sql, since, expected_message):
    upsert_review(source_database, 1, POSITIVE_TEXT, 1)
    with pytest.raises(InputError, match=expected_message):
        list(
            submit_changes(
                cluster.submitter, ReviewQuery(sql, source_database.database_url, ColumnOptions()), since, JobOptions()
            )
        )
    assert (cluster.client.jobs(), source_database.fetch_value("SELECT count(*) FROM reviews")) == ([], 1)
