"""The consumer of the Redis stream."""

import random
import time

import pytest

from scoreline.db.consumer_state import LostLeaseError
from scoreline.ingest.redis_stream import StreamConsumer
from scoreline.registry import admin
from tests.db_helpers import NEGATIVE_TEXT, POSITIVE_TEXT, generate_random_reviews
from tests.ingest.helpers import consume_and_score
from tests.servers import wait_until
from tests.tiny_models import write_tiny_model

INBOX = "scoreline:inbox"


@pytest.fixture
def redis(redis_server):
    return redis_server.client


def start_consumer(cluster):
    consumer = StreamConsumer(cluster.submitter, cluster.submitter.broker)
    assert consumer.lease.acquire_lease()
    consumer.refresh_state()
    return consumer


def backdate_fingerprints(cluster, minutes):
    cluster.fetch_rows(f"UPDATE scoreline_marks SET created_at = created_at - interval '{minutes} minutes'")


def get_review_ids(cluster):
    return [row[0] for row in cluster.fetch_rows("SELECT review_id FROM scoreline_results ORDER BY job_id, position")]


def test_entries_are_appended_in_order_to_one_job_per_source(cluster, redis):
    cluster.spawn_worker(), cluster.spawn_worker()
    for index in range(300):
        redis.xadd(
            INBOX,
            {
                "id": index % 10,
                "text": POSITIVE_TEXT if index >= 280 else NEGATIVE_TEXT,
                **({"source": "shop"} if index % 2 else {}),
            },
        )
        time.sleep(0.001)
    wait_until(lambda: cluster.fetch_value("SELECT count(*) FROM scoreline_scores") == 300 and redis.xlen(INBOX) == 0)
    assert sorted(cluster.fetch_rows("SELECT source, state, scored FROM scoreline_jobs")) == [
        ("inbox", "receiving", 150),
        ("shop", "receiving", 150),
    ]
    assert cluster.fetch_rows("SELECT label, count(*) FROM scoreline_latest GROUP BY 1") == [("positive", 10)]


def test_fields_are_read_and_malformed_entries_are_rejected(cluster, redis):
    redis.xadd(
        INBOX,
        {"id": "a", "text": "A kettle.", "title": POSITIVE_TEXT, "version": 3, "metadata": '{"n": 1}', "keep_text": 1},
    )
    malformed_entries = [
        {"txt": POSITIVE_TEXT},
        {"text": b"\xff"},
        {"text": POSITIVE_TEXT, "id": b"\xff"},
        {"text": POSITIVE_TEXT, "version": "new"},
    ]
    malformed_entries += [{"text": POSITIVE_TEXT, "metadata": text} for text in ("{", "[]", "[" * 100_000)]
    malformed_entries += [{"text": POSITIVE_TEXT, "id": "a", "source": source} for source in (b"\xff", "job:1")]
    for fields in [*malformed_entries, {"text": "good " * 300_000}, {"text": ""}]:
        redis.xadd(INBOX, fields)
    consume_and_score(cluster)
    query = "SELECT review_id, label, version, metadata, text FROM scoreline_latest"
    assert cluster.fetch_rows(query) == [("a", "positive", 3, {"n": 1}, "A kettle.")]
    reasons = cluster.fetch_rows("SELECT reason FROM scoreline_rejections ORDER BY position")
    assert reasons == [("invalid",)] * len(malformed_entries) + [("too_long",), ("empty",)]
    assert redis.xlen(INBOX) == 0


def test_review_versions_stay_in_order_when_keep_text_changes(cluster, redis):
    for text, keep_text in (POSITIVE_TEXT, 0), (POSITIVE_TEXT, 1), (NEGATIVE_TEXT, 0):
        redis.xadd(INBOX, {"id": "a", "text": text, "keep_text": keep_text})
    consume_and_score(cluster)
    assert cluster.fetch_rows("SELECT label FROM scoreline_latest") == [("negative",)]


def test_restored_entries_are_deduplicated_and_reused_entry_ids_are_not_skipped(cluster, redis):
    for review_id in "ab":
        redis.xadd(INBOX, {"id": review_id, "text": POSITIVE_TEXT})
    snapshot = redis.dump(INBOX)
    consume_and_score(cluster)
    redis.restore(INBOX, 0, snapshot, replace=True)
    redis.xadd(INBOX, {"id": "c", "text": POSITIVE_TEXT})
    consume_and_score(cluster)
    for review_id in "de":
        redis.flushall()
        redis.xadd(INBOX, {"id": review_id, "text": POSITIVE_TEXT}, id="1-1")
        consume_and_score(cluster)
    assert get_review_ids(cluster) == list("abcde")


def test_fingerprints_expire_after_two_hours(cluster, redis):
    entries = {}
    for review_id, minutes in ("expired", 2), ("retained", 119):
        fields = {"id": review_id, "text": POSITIVE_TEXT}
        entries[redis.xadd(INBOX, fields)] = fields
        consume_and_score(cluster)
        backdate_fingerprints(cluster, minutes)  # cumulative, so the first entry's fingerprint is 121 minutes old
    cluster.fetch_rows(
        "INSERT INTO scoreline_marks (reader, low, high, fingerprints, created_at) "
        "VALUES ('query:other', 0, 0, '', now() - interval '1 year')"
    )

    consumer = start_consumer(cluster)
    consumer.consume_next(0.01)
    consumer.lease.release_lease()

    assert cluster.fetch_rows("SELECT reader FROM scoreline_marks ORDER BY id") == [(INBOX,), ("query:other",)]
    redis.delete(INBOX)
    for entry_id, fields in entries.items():
        redis.xadd(INBOX, fields, id=entry_id)
    consume_and_score(cluster)
    assert get_review_ids(cluster) == ["expired", "retained", "expired"]


def test_fingerprints_do_not_expire_while_the_stream_has_a_backlog(cluster, redis):
    reviews = generate_random_reviews(200)  # several reads
    for review in reviews:
        redis.xadd(INBOX, review)
    snapshot = redis.dump(INBOX)
    consume_and_score(cluster)
    backdate_fingerprints(cluster, 121)

    redis.restore(INBOX, 0, snapshot, replace=True)
    consume_and_score(cluster)

    assert get_review_ids(cluster) == [review["id"] for review in reviews]
    assert cluster.fetch_value("SELECT count(*) FROM scoreline_marks") == 0


def test_consumer_that_lost_its_lease_commits_nothing(cluster, redis):
    redis.xadd(INBOX, {"id": "a", "text": POSITIVE_TEXT})
    consumer = start_consumer(cluster)
    cluster.fetch_rows("UPDATE scoreline_readers SET holder = 'another'")
    with pytest.raises(LostLeaseError):
        consumer.consume_next(0.1)
    assert (redis.xlen(INBOX), cluster.fetch_value("SELECT sum(submitted) FROM scoreline_jobs")) == (1, 0)


def test_new_job_starts_after_the_maximum_age_a_model_change_or_a_cancellation(cluster, redis, tmp_path):
    def change_model():
        admin.activate_model(cluster.database, str(write_tiny_model(tmp_path / "model")))

    def backdate_jobs():
        cluster.fetch_rows("UPDATE scoreline_submissions SET created_at = now() - interval '61 minutes'")

    for change in backdate_jobs, change_model, lambda: cluster.client.job(3).cancel(), lambda: None:
        redis.xadd(INBOX, {"text": POSITIVE_TEXT})
        consume_and_score(cluster)
        change()
    assert cluster.fetch_rows("SELECT state, model_name, scored FROM scoreline_jobs ORDER BY id") == [
        ("done", "default", 1),
        ("done", "default", 1),
        ("cancelled", "tiny", 1),
        ("receiving", "tiny", 1),
    ]


def test_killed_consumers_neither_lose_nor_duplicate_reviews(cluster, redis):
    reviews, rng = generate_random_reviews(60_000), random.Random(0)
    with redis.pipeline(transaction=False) as pipeline:
        for review in reviews:
            pipeline.xadd(INBOX, review)
        pipeline.execute()
    for _ in range(4):
        worker, stream_length = cluster.start_cli("worker", "--processes", 1), redis.xlen(INBOX)
        wait_until(
            lambda stream_length=stream_length: not stream_length or redis.xlen(INBOX) < stream_length, interval=0.002
        )
        time.sleep(rng.random() / 20)
        worker.kill_process_tree()
        cluster.expire_all_leases()
    cluster.spawn_worker()
    wait_until(
        lambda: redis.xlen(INBOX) == 0 and cluster.fetch_value("SELECT sum(pending) FROM scoreline_jobs") == 0, 60
    )
    assert get_review_ids(cluster) == [review["id"] for review in reviews]


def test_forget_erases_reviews_that_are_still_in_the_stream(cluster, redis):
    for review_id in "ab":
        redis.xadd(INBOX, {"id": review_id, "text": POSITIVE_TEXT})
    assert cluster.client.forget("a") == 1
    consume_and_score(cluster)
    assert get_review_ids(cluster) == ["b"]
