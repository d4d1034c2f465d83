"""Pagination, long polling, cancel and retry. The tests commit the batches themselves, to control the order."""

import time
from contextlib import ExitStack

import numpy as np
import pytest

from scoreline.db import batches
from scoreline.db.commit import commit_batch
from scoreline.db.submissions import JobOptions, open_job_writer
from scoreline.registry.resolver import resolve_model
from scoreline.scoring.scores import Scores
from scoreline.validation import validate_reviews
from tests.web.server import POSITIVE_TEXT, ApiClient, read_status_code


def create_claimed_job(api: ApiClient, *sizes, closed=True):
    """Create a job with batches of `sizes`. Return its id and the claimed batches."""
    database = api.cluster.database
    upload, _ = open_job_writer(database, JobOptions(), resolve_model(database, None).id)
    for index, size in enumerate(sizes):
        upload.append_batch(
            sum(sizes[:index]), validate_reviews([POSITIVE_TEXT] * size), is_last=closed and index == len(sizes) - 1
        )
    return upload.job_id, [batches.claim_batch(database, "test", job_id=upload.job_id) for _ in sizes]


def commit_constant_scores(api: ApiClient, batch):
    size = len(batch.reviews)
    scores = Scores(np.tile(np.float32([0.25, 0.75]), (size, 1)), np.zeros(size, bool), {})
    assert commit_batch(api.cluster.database, batch, ["negative", "positive"], scores)


def fetch_page(api: ApiClient, path):
    page = api.request_json("GET", path)
    return [result["position"] for result in page["results"]], page["next"]


def test_page_ends_before_the_first_pending_review(workerless_api: ApiClient):
    job, (first, second, third) = create_claimed_job(workerless_api, 3, 2, 2)
    commit_constant_scores(workerless_api, first)
    commit_constant_scores(workerless_api, third)
    positions, next_path = fetch_page(workerless_api, f"/v1/jobs/{job}/results")
    assert positions == [1, 2, 3]
    assert fetch_page(workerless_api, next_path) == ([], next_path)
    assert fetch_page(workerless_api, f"/v1/jobs/{job}/results?after=5") == ([6, 7], None)
    commit_constant_scores(workerless_api, second)
    assert fetch_page(workerless_api, next_path) == ([4, 5, 6, 7], None)


def test_pagination_continues_while_a_job_is_receiving(workerless_api: ApiClient):
    job, (batch,) = create_claimed_job(workerless_api, 2, closed=False)
    commit_constant_scores(workerless_api, batch)
    assert fetch_page(workerless_api, f"/v1/jobs/{job}/results") == (
        [1, 2],
        f"/v1/jobs/{job}/results?after=2&limit=1000",
    )


def test_pagination_skips_erased_reviews_in_a_running_job(workerless_api: ApiClient):
    job, (first, _) = create_claimed_job(workerless_api, 6, 2)
    commit_constant_scores(workerless_api, first)
    assert (
        workerless_api.request_json(
            "POST", "/v1/forget", json={"ids": [f"{job}:{position}" for position in (1, 2, 3, 6, 7)]}
        )["forgotten"]
        == 5
    )
    positions, next_path = fetch_page(workerless_api, f"/v1/jobs/{job}/results?limit=2")
    assert positions == [4, 5]
    assert fetch_page(workerless_api, next_path) == ([], f"/v1/jobs/{job}/results?after=7&limit=2")


def test_pagination_skips_cancelled_reviews_until_they_are_retried(workerless_api: ApiClient):
    job, (first, _, third, _) = create_claimed_job(workerless_api, 2, 5_000, 3, 9)
    commit_constant_scores(workerless_api, first)
    commit_constant_scores(workerless_api, third)
    cancelled = workerless_api.request_json("POST", f"/v1/jobs/{job}/cancel")
    assert (cancelled["state"], cancelled["scored"], cancelled["cancelled"]) == ("cancelled", 5, 5_009)
    pages = [[result["position"] for result in page] for page in workerless_api.iterate_result_pages(job, limit=2)]
    assert pages == [[1, 2], [5_003, 5_004], [5_005], []]

    retried = workerless_api.request_json("POST", f"/v1/jobs/{job}/retry")
    assert (retried["state"], retried["pending"]) == ("running", 5_009)
    assert fetch_page(workerless_api, f"/v1/jobs/{job}/results") == (
        [1, 2],
        f"/v1/jobs/{job}/results?after=2&limit=1000",
    )


def test_page_size_is_limited_in_bytes(workerless_api: ApiClient):
    job = workerless_api.submit_job([{"text": "é" * 300_000, "metadata": {"note": "x" * 300_000}}] * 6, keep_text=True)
    while batch := batches.claim_batch(workerless_api.cluster.database, "test", job_id=job):
        commit_constant_scores(workerless_api, batch)
    assert [len(page) for page in workerless_api.iterate_result_pages(job)] == [4, 2]


def test_long_polls_block_no_other_request_and_return_when_the_job_ends(workerless_api: ApiClient):
    job, (batch,) = create_claimed_job(workerless_api, 1)
    with ExitStack() as stack:
        waiters = [
            stack.enter_context(workerless_api.send_request_head(f"GET /v1/jobs/{job}?wait=600")) for _ in range(150)
        ]
        start = time.monotonic()
        assert workerless_api.request_json("GET", f"/v1/jobs/{job}?wait=0.2")["state"] == "running"
        assert 0.2 <= time.monotonic() - start < 5
        commit_constant_scores(workerless_api, batch)
        assert all(read_status_code(waiter) == 200 for waiter in waiters)


@pytest.mark.parametrize("job", [0, 999_999, 10**30])
def test_unknown_job_returns_404(api: ApiClient, job):
    for method, suffix in ("GET", "?wait=5"), ("GET", "/results"), ("POST", "/cancel"), ("POST", "/retry"):
        assert api.request_error(404, f"/v1/jobs/{job}{suffix}", method).startswith(f"There is no job {job}.")


@pytest.mark.parametrize("query", ["limit=0", "limit=10001", "after=-1", "wait=nan", "wait=soon"])
def test_validation_error_names_the_parameter(api: ApiClient, query):
    assert api.request_error(422, f"/v1/jobs/1/results?{query}", "GET").startswith(query.partition("=")[0])
