"""Idempotency keys and interrupted uploads."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from scoreline.db.submissions import JobWriter
from scoreline.errors import JobError, KeyConflictError, UnreachableError
from scoreline.ingest import batching
from tests.db_helpers import (
    assert_scored_once,
    drain_queue,
    enqueue_and_score,
    enqueue_reviews,
    generate_random_reviews,
)
from tests.tiny_models import write_tiny_model

REVIEWS = generate_random_reviews(300)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(batching, "BATCH_BYTES", 10_000)


def yield_reviews_then_fail(count):
    yield from REVIEWS[:count]
    raise OSError("the input was interrupted")


def test_resubmission_adds_nothing_even_with_another_batch_size(local, monkeypatch):
    job = enqueue_and_score(local, REVIEWS, key="k")
    monkeypatch.setattr(batching, "BATCH_BYTES", 3_000)
    assert enqueue_and_score(local, REVIEWS, key="k").id == job.id
    assert_scored_once(local, job, REVIEWS)
    assert enqueue_reviews(local, REVIEWS, key="k", source="elsewhere").id == job.id + 1


def test_resubmission_completes_an_interrupted_upload(local, monkeypatch):
    with pytest.raises(OSError, match="was interrupted"):
        enqueue_reviews(local, yield_reviews_then_fail(200), key="k")
    (status,) = local.client.jobs()
    assert (status.state, 0 < status.submitted < 300) == ("incomplete", True)
    with pytest.raises(JobError, match='again with the key "k"'):
        local.client.job(status.id).wait()
    monkeypatch.setattr(batching, "BATCH_BYTES", 7_000)
    assert_scored_once(local, enqueue_and_score(local, REVIEWS, key="k"), REVIEWS)
    assert len(local.client.jobs()) == 1


@pytest.mark.parametrize(
    ("reviews", "options"),
    [
        (REVIEWS[:-1], {}),
        ([], {}),
        ([*REVIEWS, "one more"], {}),
        ([*REVIEWS[:-1], {**REVIEWS[-1], "id": "other"}], {}),
        ([{**REVIEWS[0], "metadata": {"a": 1}}, *REVIEWS[1:]], {}),
        (REVIEWS, {"keep_text": True}),
        (REVIEWS, {"priority": "high"}),
    ],
)
def test_the_same_key_with_other_reviews_or_options_is_a_conflict(local, reviews, options):
    job = enqueue_reviews(local, REVIEWS, key="k")
    before = job.status()
    with pytest.raises(KeyConflictError, match=f"job {job.id}"):
        enqueue_reviews(local, reviews, key="k", **options)
    assert local.client.jobs() == [before]


def test_the_same_key_with_another_model_is_a_conflict(local, tmp_path):
    enqueue_reviews(local, REVIEWS, write_tiny_model(tmp_path / "model"), key="k")
    with pytest.raises(KeyConflictError, match="its model"):
        enqueue_reviews(local, REVIEWS, key="k")


def test_concurrent_submitters_with_the_same_key_create_one_job(local):
    with ThreadPoolExecutor(4) as pool:
        jobs = list(pool.map(lambda _: enqueue_reviews(local, REVIEWS, key="k"), range(4)))
    assert len({job.id for job in jobs}) == len(local.client.jobs()) == 1
    drain_queue(local)
    assert_scored_once(local, jobs[0], REVIEWS)


@pytest.mark.parametrize("key", ["k", None])
def test_a_commit_whose_response_is_lost_is_not_duplicated(local, monkeypatch, key):
    original_append, attempted_offsets = JobWriter.append_batch, set()

    def drop_first_response(upload, start, *arguments, **options):
        accepted = original_append(upload, start, *arguments, **options)
        if start not in attempted_offsets:
            attempted_offsets.add(start)
            raise UnreachableError("The connection was lost.")
        return accepted

    monkeypatch.setattr(JobWriter, original_append.__name__, drop_first_response)
    assert_scored_once(local, enqueue_and_score(local, REVIEWS, key=key), REVIEWS)


def test_cancelling_closes_the_upload(local):
    def yield_reviews_and_cancel():
        yield from REVIEWS[:200]
        local.client.job(1).cancel()
        yield from REVIEWS[200:]

    with pytest.raises(JobError, match="cancelled"):
        enqueue_reviews(local, yield_reviews_and_cancel())
    (status,) = local.client.jobs()
    assert (status.state, status.pending, status.cancelled) == ("cancelled", 0, status.submitted)


def test_empty_input_creates_a_finished_job(local):
    assert enqueue_reviews(local, []).wait(1).state == "done"
