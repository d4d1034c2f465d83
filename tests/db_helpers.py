"""Submits and scores reviews synchronously, in the test's own process."""

import random

import numpy as np

import scoreline
from scoreline.db.submissions import JobOptions
from scoreline.ingest.batching import validate_in_chunks
from scoreline.worker.batch_processor import BatchProcessor

POSITIVE_TEXT, NEGATIVE_TEXT = "I loved it, a great and excellent product.", "Terrible, the worst waste of money."
_WORDS = ["the", "film", "was", "not", "good", "great", "bad", "awful", "and", "I", "loved", "hated", "it", "boring"]


def generate_random_reviews(count, seed=0, words=12):
    rng = random.Random(seed)
    return [{"id": f"r{number}", "text": " ".join(rng.choices(_WORDS, k=words))} for number in range(1, count + 1)]


def enqueue_reviews(cluster, reviews, model=None, **options):
    """Submit `reviews` without scoring them, and return the job."""
    job_id = cluster.submitter.submit_job(validate_in_chunks(reviews), JobOptions(**options), model)
    return scoreline.Job(cluster.submitter, job_id)


def drain_queue(cluster):
    processor = BatchProcessor(cluster.database, "test", "cpu", 1)
    while processor.process_next_batch():
        pass


def enqueue_and_score(cluster, reviews, model=None, **options):
    job = enqueue_reviews(cluster, reviews, model, **options)
    drain_queue(cluster)
    return job


def assert_scored_once(cluster, job, reviews, timeout=60):
    """Assert that each review has exactly one row, with the score that `Scorer` gives it."""
    status = job.wait(timeout)
    assert (status.state, status.submitted, status.scored) == ("done", len(reviews), len(reviews))
    rows = cluster.fetch_rows(
        "SELECT review_id, p_positive FROM scoreline_scores WHERE job_id = :j ORDER BY position", j=job.id
    )
    assert [review_id for review_id, _ in rows] == [review["id"] for review in reviews]
    expected = scoreline.Scorer().score(reviews).probabilities[:, 1]
    np.testing.assert_allclose([probability for _, probability in rows], expected, rtol=0, atol=1e-6)
