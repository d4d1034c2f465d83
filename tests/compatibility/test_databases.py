"""A database that a release wrote keeps its results and its unfinished work after `scoreline db upgrade`.

The tests share one database for each release and dialect. Each test changes only its own source.
"""

import json
from types import SimpleNamespace

import pytest

from scoreline.errors import KeyConflictError
from tests.cluster import Cluster
from tests.compatibility import scenario
from tests.compatibility.releases import DATABASE_FILES, PLACEHOLDER_KEYS, hash_identities, read_rows
from tests.compatibility.scenario import REVIEWS
from tests.servers import Redis, wait_until

# The stored model is fp32, and differs between CPUs only by rounding.
TOLERANCE = 1e-5
NEW_STREAM_ENTRY = scenario.STREAM_ENTRY | {"id": "r-1", "text": REVIEWS[1]["text"]}


@pytest.fixture(scope="module", params=DATABASE_FILES)
def upgraded(request, release, tmp_path_factory):
    """An upgraded database with a running worker, and the rows of its views from before the worker started."""
    directory, recorded = tmp_path_factory.mktemp(request.param), release.expected["databases"][request.param]
    url = f"sqlite:///{directory}/scoreline.db"
    if request.param == "postgresql":
        url = request.getfixturevalue("postgres").create_database()
    with Redis() as redis_server, Cluster(url, redis_server.url, directory) as cluster:
        keys = release.restore_database(cluster, directory)
        cluster.run_cli("db", "upgrade")
        views = {view: read_rows(cluster, view, list(rows[0])) for view, rows in recorded["views"].items()}
        # Redis as restored from a snapshot: it identifies the database, and holds an entry that was already accepted.
        redis_server.client.set("scoreline:ledger", recorded["identity"])
        redis_server.client.xadd(scenario.STREAM, scenario.STREAM_ENTRY, id=scenario.STREAM_ENTRY_ID)
        redis_server.client.xadd(scenario.STREAM, NEW_STREAM_ENTRY)
        cluster.spawn_worker()
        yield SimpleNamespace(
            cluster=cluster,
            directory=directory,
            redis=redis_server.client,
            views=views,
            recorded_views=json.loads(
                json.dumps(recorded["views"]).replace(PLACEHOLDER_KEYS["file_key"], keys["file_key"])
            ),
            model=release.expected["models"][scenario.ACTIVE_MODEL],
        )


def get_recorded_job(upgraded, source):
    return next(job for job in upgraded.recorded_views["scoreline_jobs"] if job["source"] == source)


def assert_scored_once(upgraded, source, reviews):
    """Assert that `source` holds one result for each of `reviews`, in order, equal to the release's prediction."""
    columns = ["job_id", "position", "review_id", "model_id", "label", "probabilities", "reason", "truncated"]
    rows = read_rows(upgraded.cluster, f"scoreline_results WHERE source = '{source}'", columns)
    assert [row["review_id"] for row in rows] == [review["id"] for review in reviews]
    for row, review in zip(rows, reviews, strict=True):
        expected = upgraded.model["predictions"][scenario.TEXTS.index(review["text"])]
        assert row["model_id"] == upgraded.model["id"]
        assert {name: row[name] for name in expected} == expected | {
            "probabilities": pytest.approx(expected["probabilities"], abs=TOLERANCE)
        }


def test_the_hashed_literals_are_unchanged():
    """A search-and-replace that edited them in both the source and these tests would otherwise go undetected."""
    keys = hash_identities("sqlite:///scoreline.db", "reviews.csv", file_size=1000, model_id="0123")
    assert keys == {"file_key": "file:c85a3bcbcfbc5261", "cursor_name": "query:a363e22972a13935"}


def test_every_view_returns_the_recorded_rows(upgraded):
    for view, rows in upgraded.recorded_views.items():
        assert upgraded.views[view] == rows, view


def test_a_pending_job_completes_with_the_stored_model(upgraded):
    recorded = get_recorded_job(upgraded, "pending")
    job = upgraded.cluster.client.job(recorded["id"])
    assert job.wait(60).state == "done"
    reviews = REVIEWS[: recorded["pending"]]
    assert_scored_once(upgraded, "pending", reviews)
    kept = [(result.text or "", result.metadata) for result in job.results()]
    assert kept == [(review["text"], review["metadata"]) for review in reviews]


def test_a_cancelled_job_can_be_retried(upgraded):
    recorded = get_recorded_job(upgraded, "cancelled")
    job = upgraded.cluster.client.job(recorded["id"])
    assert job.retry() == recorded["cancelled"]
    job.wait(60)
    assert_scored_once(upgraded, "cancelled", REVIEWS[: recorded["cancelled"]])


def test_a_keyed_upload_resumes_only_with_the_same_reviews(upgraded):
    with pytest.raises(KeyConflictError):
        scenario.submit_keyed_reviews(upgraded.cluster.client, [REVIEWS[0] | {"text": "edited"}, *REVIEWS[1:]])
    job = scenario.submit_keyed_reviews(upgraded.cluster.client, REVIEWS)
    assert job.id == get_recorded_job(upgraded, "keyed")["id"]
    job.wait(60)
    assert_scored_once(upgraded, "keyed", REVIEWS)


def test_an_interrupted_file_resumes_its_job(upgraded):
    status = json.loads(upgraded.cluster.run_cli(*scenario.SCORE_FILE_COMMAND, "--json").stdout)
    assert (status["id"], status["state"]) == (get_recorded_job(upgraded, "file")["id"], "done")
    assert_scored_once(upgraded, "file", REVIEWS)


def test_a_replayed_stream_entry_is_not_accepted_twice(upgraded):
    wait_until(lambda: upgraded.redis.xlen(scenario.STREAM) == 0)
    wait_until(
        lambda: upgraded.cluster.fetch_value("SELECT sum(pending) FROM scoreline_jobs WHERE source = 'stream'") == 0
    )
    assert_scored_once(upgraded, "stream", REVIEWS[:2])


def submit_changes(cluster, command_name):
    return json.loads(cluster.run_cli(*scenario.SINCE_COMMANDS[command_name]).stdout)


def test_since_submits_only_a_new_row(upgraded):
    # The earliest timestamp makes the command read every row again, and compare the fingerprint of all its columns.
    scenario.insert_shop_row(
        upgraded.cluster.fetch_rows, scenario.SHOP_ROW_COUNT, updated_at="2025-01-01 00:00:00+00:00"
    )
    assert submit_changes(upgraded.cluster, "own-database")["submitted"] == 1
    assert_scored_once(upgraded, "shop", REVIEWS[: scenario.SHOP_ROW_COUNT + 1])


def test_since_keeps_its_progress_and_default_source_for_another_database(upgraded):
    assert submit_changes(upgraded.cluster, "shadow")["submitted"] == 0
    [source] = {job["source"] for job in upgraded.recorded_views["scoreline_jobs"] if "query:" in job["source"]}
    with scenario.connect_shop_database(upgraded.directory) as execute:
        execute("UPDATE shop_reviews SET updated_at = '2026-02-01' WHERE id = 'r-0'")
    status = submit_changes(upgraded.cluster, "column-options")
    assert (status["submitted"], status["source"]) == (1, source)
