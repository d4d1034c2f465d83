"""Compare the chart data with the SQL views, on both databases."""

import random
from collections import Counter
from datetime import date

import numpy as np
import pytest

from scoreline.db import analytics, batches, jobs
from scoreline.db.analytics import JobScope
from scoreline.db.commit import commit_batch
from scoreline.db.pruning import prune_history
from scoreline.scoring.scores import Scores
from scoreline.web.dashboard.dates import parse_dates
from scoreline.web.dashboard.groups import group_by_period, group_by_value
from scoreline.worker.batch_processor import BatchProcessor
from scoreline_schema.review import Reason, Rejection
from tests.cluster import Cluster
from tests.db_helpers import (
    NEGATIVE_TEXT,
    POSITIVE_TEXT,
    drain_queue,
    enqueue_and_score,
    enqueue_reviews,
    generate_random_reviews,
)
from tests.tiny_models import write_tiny_model
from tests.web.server import ApiClient


def fetch_chart(api: ApiClient, chart_name, **query):
    return api.request_json("GET", f"/page/results/{chart_name}", params=query)


def get_group_counts(actual):
    return [(group["name"], group["counts"]) for group in actual["groups"]]


def assert_aggregates_match_views(cluster: Cluster, job):
    scope = JobScope(cluster.database, job.id)
    rows = cluster.fetch_rows("SELECT label, probability FROM scoreline_scores WHERE job_id = :j", j=job.id)
    histogram = Counter((label, min(int(probability * 20), 19)) for label, probability in rows)
    assert {(label, bin_index): count for label, bin_index, count in scope.get_histogram()} == histogram
    top_probabilities = sorted((probability for label, probability in rows if label == "negative"), reverse=True)[:20]
    assert [review.probability for review in scope.list_most_negative("negative")] == top_probabilities
    reasons = "SELECT reason, count(*) FROM scoreline_rejections WHERE job_id = :j GROUP BY reason"
    assert job.reasons() == dict(cluster.fetch_rows(reasons, j=job.id))


def test_aggregates_match_the_views_after_many_batches_forget_and_prune(local: Cluster, monkeypatch):
    monkeypatch.setattr("scoreline.ingest.batching.BATCH_BYTES", 30_000)
    reviews = [*generate_random_reviews(600), {"id": "blank", "text": ""}]
    job = enqueue_and_score(local, reviews, source="shop")
    assert_aggregates_match_views(local, job)
    assert local.fetch_value("SELECT count(*) FROM scoreline_extremes") < 120

    most_negative_ids = [review.review_id for review in JobScope(local.database, job.id).list_most_negative("negative")]
    local.client.forget([*most_negative_ids[:15], "blank", "r1", "r2"])
    assert_aggregates_match_views(local, job)

    enqueue_and_score(local, reviews[:300], source="shop")
    assert prune_history(local.database, 0).outcomes > 250
    assert_aggregates_match_views(local, job)

    local.client.forget([review["id"] for review in reviews])
    assert local.fetch_value("SELECT count(*) FROM scoreline_tallies") == 0
    assert local.fetch_value("SELECT count(*) FROM scoreline_extremes") == 0


def test_aggregates_match_the_views_after_crash_retry_and_cancel(local: Cluster):
    database, job = local.database, enqueue_reviews(local, [NEGATIVE_TEXT, NEGATIVE_TEXT])
    probabilities = np.array([[0.9, 0.1], [np.nan] * 2], np.float32)
    scores = Scores(probabilities, np.zeros(2, bool), {1: Rejection(Reason.CRASHED, "why")})
    batch = batches.claim_batch(database, "test")
    assert [commit_batch(database, batch, ["negative", "positive"], scores) for _ in range(2)] == [True, False]
    for update_job in jobs.retry_job, jobs.cancel_job, jobs.retry_job, lambda *_: drain_queue(local):
        assert_aggregates_match_views(local, job)
        update_job(database, job.id)
    assert_aggregates_match_views(local, job)
    assert job.status().scored == 2


def test_most_negative_reviews_are_merged_across_jobs(local: Cluster, monkeypatch):
    monkeypatch.setattr(analytics, "TOP_NEGATIVE_COUNT", 2)
    for seed in range(14):
        enqueue_and_score(local, generate_random_reviews(8, seed))
    top_probabilities = local.fetch_rows(
        "SELECT probability FROM scoreline_scores WHERE label = 'negative' ORDER BY 1 DESC LIMIT 2"
    )
    assert [
        (review.probability,) for review in JobScope(local.database).list_most_negative("negative")
    ] == top_probabilities


@pytest.mark.parametrize(("candidates", "expected_count"), [((2, 5), 2), ((2,), 1)])
def test_most_negative_reviews_exclude_superseded_versions(local: Cluster, monkeypatch, candidates, expected_count):
    monkeypatch.setattr(analytics, "TOP_NEGATIVE_COUNT", 2)
    monkeypatch.setattr(analytics, "_CANDIDATE_MULTIPLIERS", candidates)
    export = [{"id": "worst", "text": NEGATIVE_TEXT}, {"id": "bad", "text": "It was a bit boring."}]
    *_, last = [enqueue_and_score(local, export, source="shop") for _ in range(5)]
    actual = JobScope(local.database).list_most_negative("negative")
    assert [(review.job_id, review.review_id) for review in actual] == [(last.id, "worst"), (last.id, "bad")][
        :expected_count
    ]


def test_sample_is_proportional_across_jobs_and_positions(local: Cluster, monkeypatch):
    monkeypatch.setattr(analytics, "MAX_UNSAMPLED_REVIEWS", 800)
    monkeypatch.setattr(analytics, "SAMPLE_SIZE", 400)
    for size, name in (1_500, "large"), (1, "tiny"), (499, "small"):
        enqueue_and_score(
            local, [{"text": [POSITIVE_TEXT, NEGATIVE_TEXT][n % 2], "metadata": {"job": name}} for n in range(size)]
        )
    scope = JobScope(local.database)
    counts = {(name, label): count for name, label, count in scope.count_by_field("job")}
    assert scope.is_sampled and sum(counts.values()) == 400
    assert counts["large", "negative"] == pytest.approx(150, abs=2)
    assert counts["small", "positive"] == pytest.approx(50, abs=2)
    assert not JobScope(local.database, 3).is_sampled

    monkeypatch.setattr("scoreline.ingest.batching.BATCH_BYTES", 100_000)
    running_job = enqueue_reviews(local, [POSITIVE_TEXT] * 2_000)
    BatchProcessor(local.database, "test", "cpu", 1).process_next_batch()
    scored_count = sum(count for *_, count in JobScope(local.database, running_job.id).count_by_minute())
    assert 0 < scored_count == running_job.status().scored < 800


def test_chart_routes_group_by_column_and_by_time(workerless_api: ApiClient):
    special_name = 'it\'s "odd" $.[0] :x %s'
    rows = [
        (POSITIVE_TEXT, "kettle", "2026-03-02"),
        (NEGATIVE_TEXT, "kettle", "2026-03-02T10:00:00Z"),
        (POSITIVE_TEXT, True, "2026-03-04"),
    ]
    reviews = [{"text": text, "metadata": {special_name: value, "posted": day}} for text, value, day in rows]
    job = enqueue_and_score(workerless_api.cluster, [*reviews, NEGATIVE_TEXT, ""], keep_text=True).id
    assert [(column["name"], column["date"]) for column in fetch_chart(workerless_api, "columns", job=job)] == [
        (special_name, False),
        ("posted", True),
    ]
    both, good = {"positive": 1, "negative": 1}, {"positive": 1}
    by_column = get_group_counts(fetch_chart(workerless_api, "groups", job=job, column=special_name))
    assert by_column == [("kettle", both), ("true", good), ("No value", {"negative": 1})]
    dated = fetch_chart(workerless_api, "time", job=job, column="posted")
    assert get_group_counts(dated) == [
        ("2026-03-02T00:00Z", both),
        ("2026-03-03T00:00Z", {}),
        ("2026-03-04T00:00Z", good),
    ]
    assert (dated["period"], dated["undated"], dated["sampled"]) == ("day", 1, False)
    minute = str(
        workerless_api.cluster.fetch_value("SELECT min(scored_at) FROM scoreline_scores WHERE job_id = :j", j=job)
    )[11:16]
    assert fetch_chart(workerless_api, "time", job=job)["groups"][0]["name"][14:16] == minute[3:]
    assert [review["text"] for review in fetch_chart(workerless_api, "negative", job=job)["reviews"]] == [
        NEGATIVE_TEXT,
        NEGATIVE_TEXT,
    ]
    workerless_api.request_error(404, f"/page/results/labels?job={2**70}", "GET")
    workerless_api.request_error(422, "/page/results/groups?column=%00", "GET")


def test_source_charts_exclude_shadow_jobs_and_list_no_superseded_review(workerless_api: ApiClient):
    def count_labels(**scope):
        return {label["name"]: label["count"] for label in fetch_chart(workerless_api, "labels", **scope)["labels"]}

    enqueue_and_score(
        workerless_api.cluster, [{"id": 1, "text": NEGATIVE_TEXT}, {"id": 2, "text": NEGATIVE_TEXT}], source="edits"
    )
    shadow = workerless_api.submit_job([{"id": 3, "text": NEGATIVE_TEXT}], source="edits", shadow=True)
    enqueue_and_score(workerless_api.cluster, [{"id": 1, "text": POSITIVE_TEXT}], source="edits")
    assert count_labels(source="edits") == {"negative": 2, "positive": 1}
    assert [review["review_id"] for review in fetch_chart(workerless_api, "negative", source="edits")["reviews"]] == [
        "2"
    ]
    assert count_labels(job=shadow) == {"negative": 1, "positive": 0}
    assert "edits" in fetch_chart(workerless_api, "choices")["sources"]
    assert (
        count_labels(source="nowhere") == {} and fetch_chart(workerless_api, "time", source="nowhere")["groups"] == []
    )


def test_charts_use_the_labels_of_the_selected_model(workerless_api: ApiClient, tmp_path):
    model = write_tiny_model(tmp_path / "stars", labels=("1 star", "3 stars", "5 stars"), name="stars")
    job = enqueue_and_score(workerless_api.cluster, ["bad", "okay", "okay", "good"], model)
    actual = fetch_chart(workerless_api, "labels", model=job.status().model_id)["labels"]
    assert [(label["name"], label["count"]) for label in actual] == [("1 star", 1), ("3 stars", 2), ("5 stars", 1)]
    assert fetch_chart(workerless_api, "negative", job=job.id)["label"] == "1 star"


@pytest.mark.parametrize(
    "values",
    [
        ["2026-04-03", "2026-04-13 23:59:59+02:00"],
        ["4/3/2026", "4/13/2026 1:05 PM"],
        ["3/4/2026", "13/4/2026"],
        ["03.04.2026"],
        ["3-Apr-26"],
        ["April 3rd, 2026"],
        ["20260403"],
        ["1775217600", "1775217600000"],
    ],
)
def test_common_date_formats_are_parsed(values):
    dates = parse_dates("date", [*values, "unknown"])
    assert dates[values[0]] == date(2026, 4, 3) and set(dates) == set(values)


def test_numbers_are_not_parsed_as_dates():
    assert parse_dates("order", ["1775217600", "20260403", "4.5", "2026.4"]) == {}


def test_version_numbers_are_not_parsed_as_dates():
    assert parse_dates("appVersion", ["8.4.12", "9.1.11"]) == {}
    assert parse_dates("posted", ["8.4.12"]) == {"8.4.12": date(2012, 4, 8)}


def test_grouping_limits_the_group_count_and_preserves_totals():
    rng = random.Random(0)
    prices = group_by_value((str(rng.randrange(500)), "good", 1) for _ in range(1_000))
    names = group_by_value((f"shop {n}", "good", n) for n in range(1, 101))
    assert (len(prices), sum(group.counts["good"] for group in prices)) == (8, 1_000)
    assert prices[0].name.startswith("0 to ")
    assert (names[0].name, names[-1].name, sum(g.counts["good"] for g in names)) == ("shop 100", "88 others", 5_050)
    assert [group.name for group in group_by_value([("10", "good", 5), ("2", "good", 1), ("2.0", "bad", 1)])] == [
        "2",
        "10",
    ]


def test_weeks_start_on_monday_and_an_outlier_year_adds_one_group():
    def group_dates(*dates):
        return group_by_period((((day - date(1970, 1, 1)).days * 1_440, "good", 100) for day in dates), "day")

    name, weeks = group_dates(date(2026, 3, 8), date(2026, 6, 1))
    assert (name, weeks[0].name, len(weeks)) == ("week", "2026-03-02T00:00Z", 14)
    assert [group.name[:4] for group in group_dates(date(1900, 1, 1), date(2026, 6, 1))[1]] == ["1900", "2026"]


def test_sentinel_dates_are_omitted():
    assert parse_dates("date", ["2026-03-08", "1970-01-01", "0001-01-01", "9999-12-31"]) == {
        "2026-03-08": date(2026, 3, 8)
    }
