"""The order in which batches are claimed."""

from scoreline.ingest import batching
from scoreline.worker.batch_processor import BatchProcessor
from tests.db_helpers import enqueue_reviews, generate_random_reviews


def test_claims_follow_priority_class_without_starving_bulk_jobs(local, monkeypatch):
    monkeypatch.setattr(batching, "BATCH_BYTES", 100_000)
    bulk, small = (
        enqueue_reviews(local, generate_random_reviews(3_000)),
        enqueue_reviews(local, generate_random_reviews(150)),
    )
    high_priority, tiny = (
        enqueue_reviews(local, generate_random_reviews(3_000), priority="high"),
        enqueue_reviews(local, generate_random_reviews(1)),
    )
    processor, finished_ids = BatchProcessor(local.database, "test", "cpu", 1), []
    while processor.process_next_batch():
        finished_ids += [
            job.id for job in (bulk, small, high_priority, tiny) if job.status().ended and job.id not in finished_ids
        ]
        if finished_ids == [tiny.id, high_priority.id]:
            assert bulk.status().scored > 0
    assert finished_ids == [tiny.id, high_priority.id, small.id, bulk.id]
