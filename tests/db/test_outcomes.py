"""The rows that submitted reviews produce, on SQLite and PostgreSQL."""

import json
import uuid
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pandas
import pytest

import scoreline
from scoreline.errors import InputError, ModelError
from scoreline.results import Result
from tests.db_helpers import (
    NEGATIVE_TEXT,
    POSITIVE_TEXT,
    assert_scored_once,
    drain_queue,
    enqueue_and_score,
    enqueue_reviews,
    generate_random_reviews,
)
from tests.tiny_models import write_tiny_model


def decode_json(value):
    return json.loads(value) if isinstance(value, str) else value


def test_a_score_row_identifies_its_review_and_model(local):
    job = enqueue_and_score(
        local,
        [POSITIVE_TEXT, {"id": 17, "text": NEGATIVE_TEXT, "metadata": {"product": "kettle", "stars": 1}}],
        source="shop",
    )
    query = "SELECT position, source, review_id, label, model_name, model_id, truncated, text FROM scoreline_scores"
    model_id = scoreline.Scorer().directory.id
    assert sorted(local.fetch_rows(query)) == [
        (1, "shop", f"{job.id}:1", "positive", "default", model_id, False, None),
        (2, "shop", "17", "negative", "default", model_id, False, None),
    ]
    query = "SELECT probability, p_positive, probabilities, metadata FROM scoreline_scores WHERE position = 2"
    probability, p_positive, probabilities, metadata = local.fetch_rows(query)[0]
    assert decode_json(probabilities) == pytest.approx({"negative": probability, "positive": p_positive})
    assert probability + p_positive == pytest.approx(1)
    assert decode_json(metadata) == {"product": "kettle", "stars": 1}
    assert timedelta(0) <= datetime.now(UTC) - job.status().finished_at < timedelta(minutes=1)


@pytest.mark.parametrize("labels", [("negative", "positive"), ("späm", 'h"am'), ("negative", "neutral", "positive")])
def test_results_equal_the_rows_of_the_view(local, tmp_path, labels):
    reviews = [*generate_random_reviews(6), "", {"text": f"{POSITIVE_TEXT} é", "metadata": {"stars": 5}}]
    job = enqueue_and_score(local, reviews, write_tiny_model(tmp_path / "model", labels, max_tokens=11), keep_text=True)
    rows = local.fetch_rows(f"SELECT {', '.join(Result._fields)} FROM scoreline_results ORDER BY position")
    assert len(rows) == len(reviews)
    for result, row in zip(job.results(), map(Result._make, rows), strict=True):
        probabilities = pytest.approx(decode_json(row.probabilities), abs=1e-12)
        assert result == row._replace(probabilities=probabilities, metadata=decode_json(row.metadata))


def test_a_job_of_many_batches_matches_the_scorer(local):
    reviews = generate_random_reviews(30_000)
    job = enqueue_reviews(local, reviews)
    assert local.fetch_value("SELECT count(*) FROM scoreline_batches") > 2
    drain_queue(local)
    assert_scored_once(local, job, reviews)
    assert [result.position for result in job.results()] == list(range(1, 30_001))
    assert local.fetch_value("SELECT count(*) FROM scoreline_payloads") == 0


def test_each_invalid_review_produces_one_rejection(local):
    nested = {}
    for _ in range(2_000):
        nested = {"in": nested}
    invalid_cases = [
        ("", "empty"),
        (" \n\t", "empty"),
        ("<br /><br />", "empty"),
        (None, "invalid"),
        (4.5, "invalid"),
        (b"bytes", "invalid"),
        ({"id": "no-text"}, "invalid"),
        ({"text": [POSITIVE_TEXT]}, "invalid"),
        ({"text": POSITIVE_TEXT, "id": "a\0b"}, "invalid"),
        ({"text": POSITIVE_TEXT, "id": "\ud800"}, "invalid"),
        ({"text": POSITIVE_TEXT, "id": "x" * 2_001}, "invalid"),
        ({"text": POSITIVE_TEXT, "id": 1.5}, "invalid"),
        ({"text": POSITIVE_TEXT, "version": 2**63}, "invalid"),
        ({"text": POSITIVE_TEXT, "metadata": "kettle"}, "invalid"),
        ({"text": POSITIVE_TEXT, "metadata": nested}, "invalid"),
        ("good " * 200_001, "too_long"),
        ("Этот чайник сломался через неделю, не покупайте его.", "unreadable"),
    ]
    job = enqueue_and_score(local, [value for review, _ in invalid_cases for value in (review, POSITIVE_TEXT)])
    assert [result.reason or result.label for result in job.results()] == [
        value for _, reason in invalid_cases for value in (reason, "positive")
    ]
    rejections = local.fetch_rows("SELECT review_id, detail FROM scoreline_rejections ORDER BY position")
    assert rejections[6][0] == "no-text"
    assert all(detail and "loved" not in detail for _, detail in rejections)
    assert (job.status().scored, job.status().rejected) == (len(invalid_cases), len(invalid_cases))


def test_special_characters_round_trip(local):
    special_strings = [
        "tab\there",
        "line\nbreak\r",
        "back\\slash\\N",
        "\\.",
        "quo'te\"",
        "é👍",
        "%s :x ?",
        uuid.uuid4().hex * 62,
    ]
    reviews = [
        {"id": value, "text": f"{POSITIVE_TEXT} {value[:20]}", "metadata": {value: value}} for value in special_strings
    ]
    results = enqueue_and_score(local, reviews, keep_text=True).results()
    assert [{"id": result.review_id, "text": result.text, "metadata": result.metadata} for result in results] == reviews


def test_unstorable_values_are_replaced_and_the_review_is_scored(local):
    values = {"a\0": "\ud83d", "nan": float("nan"), "day": date(2026, 1, 2), "price": Decimal("1.50"), "n": np.int64(3)}
    reviews = [
        {"text": f"{POSITIVE_TEXT}\0\ud83d", "metadata": values},
        {"text": NEGATIVE_TEXT, "metadata": {"code": "\\u0000"}},
    ]
    first, second = enqueue_and_score(local, reviews, keep_text=True).results()
    assert (first.label, first.text) == ("positive", f"{POSITIVE_TEXT}\ufffd\ufffd")
    assert first.metadata == {"a\ufffd": "\ufffd", "nan": None, "day": "2026-01-02", "price": "1.50", "n": 3}
    assert second.metadata == {"code": "\\u0000"}


def test_pandas_missing_values_are_stored_as_null(local):
    review = {"text": POSITIVE_TEXT, "id": pandas.NA, "metadata": {"day": pandas.NaT, "stars": pandas.NA}}
    assert [(result.review_id, result.metadata) for result in enqueue_and_score(local, [review]).results()] == [
        ("1:1", {"day": None, "stars": None})
    ]


def test_page_size_is_limited_when_long_rows_follow_short_ones(local):
    job = enqueue_and_score(local, [POSITIVE_TEXT] * 300 + ["good " * 190_000] * 12, keep_text=True)
    batches = list(job.results().iterate_batches())
    assert max(batch.nbytes for batch in batches) < 4_100_000
    assert [position for batch in batches for position in batch["position"].to_pylist()] == list(range(1, 313))


def test_a_title_is_prepended_to_the_text(local):
    titled, joined = enqueue_and_score(
        local, [{"title": NEGATIVE_TEXT, "text": "It is a kettle."}, f"{NEGATIVE_TEXT}\nIt is a kettle."]
    ).results()
    assert titled.probabilities == joined.probabilities


@pytest.mark.parametrize("labels", [("negative", "neutral", "positive"), ("low", "mid", "high"), ("spam", 'h"am')])
def test_models_may_have_any_labels(local, tmp_path, labels):
    model = write_tiny_model(tmp_path / "model", labels, max_tokens=3)
    first, second, rejected = enqueue_and_score(local, ["bad", "great great great great", ""], model).results()
    assert (first.label, first.truncated, second.label, second.truncated) == (labels[0], False, labels[-1], True)
    assert second.probabilities[labels[-1]] == pytest.approx(second.probability)
    assert set(second.probabilities) == set(labels)
    assert second.p_positive == (pytest.approx(second.probability) if "positive" in labels else None)
    assert (rejected.label, rejected.probability, rejected.p_positive, rejected.probabilities) == (None,) * 4


def test_a_model_directory_is_registered_by_name_and_works_after_its_files_are_lost(local, tmp_path, monkeypatch):
    model_directory = write_tiny_model(tmp_path / "model", name="kitchen")
    model_id = enqueue_and_score(local, ["great"], model_directory).status().model_id
    (model_directory / "model.onnx").unlink()
    (tmp_path / "cache/models" / model_id / "model.onnx").write_bytes(b"damaged")
    assert [(result.label, result.model_id) for result in enqueue_and_score(local, ["bad"], "kitchen").results()] == [
        ("negative", model_id)
    ]
    monkeypatch.setenv("SCORELINE_DATABASE_URL", local.database_url)
    assert scoreline.Scorer("kitchen").directory.id == model_id
    with pytest.raises(ModelError, match="default, kitchen"):
        enqueue_reviews(local, ["great"], "bathroom")


def test_results_convert_to_arrow_polars_and_pandas(local):
    results = enqueue_and_score(local, [POSITIVE_TEXT, ""]).results()
    assert results.to_arrow().select(["label", "reason", "truncated"]).to_pydict() == {
        "label": ["positive", None],
        "reason": [None, "empty"],
        "truncated": [False, False],
    }
    assert results.to_polars()["probability"].to_list() == [next(iter(results)).probability, None]
    assert len(results.to_pandas()) == len(results) == 2


@pytest.mark.parametrize("options", [{"source": "job:1"}, {"key": ""}, {"key": "a\0"}, {"priority": "urgent"}])
def test_invalid_options_create_no_job(local, options):
    with pytest.raises(InputError):
        local.client.submit([POSITIVE_TEXT], **options)
    assert local.client.jobs() == []
