"""The view scoreline_latest, and the effects of `forget` and `db prune` on it."""

import math
import sqlite3
from contextlib import closing
from datetime import datetime
from pathlib import Path

import pytest

from scoreline.db import batches, commit
from scoreline.db.pruning import prune_history
from scoreline.errors import InputError
from scoreline.scorer import load_model
from tests.db_helpers import (
    NEGATIVE_TEXT,
    POSITIVE_TEXT,
    drain_queue,
    enqueue_and_score,
    enqueue_reviews,
    generate_random_reviews,
)


@pytest.fixture(autouse=True)
def one_segment_per_batch(monkeypatch):
    monkeypatch.setattr(commit, "SEGMENT_ROWS", 1)


def build_review(text, version=None, review_id="r", **metadata):
    return {"id": review_id, "text": text, "version": version, "metadata": metadata}


def fetch_latest(cluster):
    return sorted(cluster.fetch_rows("SELECT source, review_id, label FROM scoreline_latest"))


@pytest.mark.parametrize(
    ("submissions", "label"),
    [
        ([[build_review(NEGATIVE_TEXT)], [build_review(POSITIVE_TEXT)]], "positive"),
        ([[build_review(NEGATIVE_TEXT), build_review(POSITIVE_TEXT)]], "positive"),
        (
            [[build_review(POSITIVE_TEXT, 2)], [build_review(NEGATIVE_TEXT, 1)], [build_review(NEGATIVE_TEXT)]],
            "positive",
        ),
        ([[build_review(POSITIVE_TEXT, -(2**63))], [build_review(NEGATIVE_TEXT)]], "positive"),
        ([[build_review(POSITIVE_TEXT, 2**63 - 1)], [build_review(NEGATIVE_TEXT, 2**63 - 2)]], "positive"),
        (
            [[build_review(NEGATIVE_TEXT, 2)], [build_review(POSITIVE_TEXT, 2)], [build_review(POSITIVE_TEXT, 2)]],
            "positive",
        ),
        (
            [
                [build_review(POSITIVE_TEXT, datetime(2026, 1, 2, 12))],
                [build_review(NEGATIVE_TEXT, "2026-01-02 13:00:00+02:00")],
            ],
            "positive",
        ),
        ([[build_review("", 2)], [build_review(POSITIVE_TEXT, 1)]], None),
        ([[build_review("", 1)], [build_review(POSITIVE_TEXT, 2)]], "positive"),
    ],
)
def test_latest_is_the_highest_version_then_the_last_accepted(local, submissions, label):
    for index, reviews in enumerate(submissions):
        enqueue_reviews(local, reviews, source="shop")
        # The last job is claimed first.
        local.fetch_rows("UPDATE scoreline_batches SET lane = :lane WHERE lane = 0", lane=-1 - index)
    drain_queue(local)
    expected = [("shop", "r", label)] if label else []
    assert fetch_latest(local) == expected
    prune_history(local.database, 0)
    assert fetch_latest(local) == expected
    assert local.fetch_value("SELECT count(*) FROM scoreline_results") == 1


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_latest_is_linear_for_ids_with_many_versions_or_in_many_jobs(local):
    enqueue_and_score(local, [build_review(NEGATIVE_TEXT)] * 5_000 + [build_review(POSITIVE_TEXT)], source="shop")
    for _ in range(100):
        enqueue_reviews(local, [build_review(POSITIVE_TEXT, review_id=index) for index in range(50)])
    drain_queue(local)
    progress_calls = []
    with closing(sqlite3.connect(Path(local.working_directory) / "scoreline.db")) as connection:
        connection.set_progress_handler(lambda: progress_calls.append(1), 1_000)
        assert connection.execute("SELECT label FROM scoreline_latest").fetchall() == [("positive",)] * 5_001
    assert len(progress_calls) < 2_000


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_latest_is_fast_on_a_new_database_before_autovacuum_runs(local, monkeypatch):
    monkeypatch.setattr(commit, "SEGMENT_ROWS", math.inf)
    enqueue_and_score(local, generate_random_reviews(25_000), source="shop")
    local.fetch_rows(f"ALTER DATABASE {local.database_url.rpartition('/')[2]} SET statement_timeout = '10s'")
    assert local.fetch_value("SELECT count(*) FROM scoreline_latest WHERE source = 'shop'") == 25_000


def test_other_sources_and_shadow_jobs_do_not_supersede_a_review(local):
    for source in None, None, "shop", "app":
        enqueue_and_score(local, [build_review(POSITIVE_TEXT)], source=source)
    enqueue_and_score(local, [build_review(NEGATIVE_TEXT)], source="shop", shadow=True)
    assert fetch_latest(local) == [(source, "r", "positive") for source in ("app", "job:1", "job:2", "shop")]


def test_a_retried_review_keeps_its_submission_order(local):
    old = enqueue_reviews(local, [build_review(NEGATIVE_TEXT)], source="shop")
    old.cancel()
    enqueue_and_score(local, [build_review(POSITIVE_TEXT)], source="shop")
    assert (old.retry(), old.status().scored) == (1, 1)
    assert fetch_latest(local) == [("shop", "r", "positive")]


def test_prune_keeps_recent_jobs(local):
    for text in NEGATIVE_TEXT, POSITIVE_TEXT:
        enqueue_and_score(local, [build_review(text)], source="shop")
    assert "removed: 0" in local.run_cli("db", "prune").stdout
    assert (
        "Replaced results removed: 1. Empty jobs removed: 1." in local.run_cli("db", "prune", "--older-than", 0).stdout
    )


def test_forget_erases_scored_pending_and_cancelled_copies(local):
    reviews = [build_review(POSITIVE_TEXT, review_id="keep"), build_review(NEGATIVE_TEXT), build_review("")]
    jobs = [
        enqueue_and_score(local, reviews, source="shop", keep_text=True),
        enqueue_reviews(local, reviews, source="shop"),
    ]
    jobs += [enqueue_reviews(local, reviews, source="shop"), enqueue_reviews(local, reviews, source="app")]
    jobs[2].cancel()
    assert local.run_cli("forget", "r", "--source", "shop").stdout == "Reviews erased: 6.\n"
    jobs[2].retry()
    drain_queue(local)
    assert [[result.review_id for result in job.results()] for job in jobs] == [["keep"]] * 3 + [["keep", "r", "r"]]
    assert [(job.status().state, job.status().scored, job.status().forgotten) for job in jobs[:3]] == [
        ("done", 1, 2)
    ] * 3


@pytest.mark.parametrize(
    ("stored", "requested"),
    [("a'b", "a'b"), (17, "17"), ("17", 17), (True, "true"), (1.5, "1.5"), (204.0, "204"), (204, 204.0)],
)
def test_forget_by_metadata_erases_every_version_of_the_review(local, stored, requested):
    enqueue_and_score(
        local,
        [build_review(POSITIVE_TEXT, 1), build_review(POSITIVE_TEXT, review_id="keep", author="other")],
        source="shop",
    )
    enqueue_and_score(local, [build_review(NEGATIVE_TEXT, 2, author=stored)], source="shop")
    enqueue_and_score(local, [build_review(POSITIVE_TEXT)], source="app")
    enqueue_reviews(local, [{"text": NEGATIVE_TEXT, "metadata": {"author": stored}}])
    assert local.client.forget(metadata={"author": requested}) == 3
    drain_queue(local)
    assert fetch_latest(local) == [("app", "r", "positive"), ("shop", "keep", "positive")]


def test_a_leased_batch_cannot_commit_an_erased_review(local):
    job = enqueue_reviews(local, [build_review(NEGATIVE_TEXT), build_review(POSITIVE_TEXT, review_id="keep")])
    batch = batches.claim_batch(local.database, "slow worker")
    scores = load_model(None).score_reviews(batch.reviews)
    assert local.client.forget("r") == 1
    assert not commit.commit_batch(local.database, batch, ["negative", "positive"], scores)
    drain_queue(local)
    assert [result.review_id for result in job.results()] == ["keep"]


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_erased_text_is_removed_from_the_sqlite_file(local):
    enqueue_and_score(local, [build_review(f"{POSITIVE_TEXT} Call 555-0100.")], keep_text=True)
    local.client.forget("r")
    assert not any(b"555-0100" in path.read_bytes() for path in Path(local.working_directory).glob("scoreline.db*"))


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_forget_warns_when_an_open_query_keeps_the_text_in_the_file(local):
    enqueue_and_score(local, [build_review(POSITIVE_TEXT)], keep_text=True)
    with closing(sqlite3.connect(Path(local.working_directory) / "scoreline.db")) as reader:
        reader.executescript("BEGIN; SELECT count(*) FROM scoreline_scores")
        assert "still in the file" in local.run_cli("forget", "r").stderr


def test_forget_requires_ids_or_metadata(local):
    with pytest.raises(InputError):
        local.client.forget(source="shop")
    local.run_cli("forget", "--source", "shop", status=2)
    enqueue_and_score(local, [build_review(POSITIVE_TEXT, author="a")])
    assert local.client.forget([], metadata={"author": "a"}) == 0
