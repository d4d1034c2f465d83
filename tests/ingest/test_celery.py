"""The consumer of the public Celery queue."""

import base64
import json
import random
import runpy
import time
import uuid
from pathlib import Path

import celery
import pytest
from kombu import Queue

from scoreline.registry import admin
from scoreline.scoring.model_directory import ModelDirectory
from tests.db_helpers import NEGATIVE_TEXT, POSITIVE_TEXT, generate_random_reviews
from tests.ingest.helpers import consume_and_score
from tests.servers import wait_until
from tests.tiny_models import write_tiny_model


@pytest.fixture
def app(redis_server):
    with celery.Celery("shop", broker=redis_server.url, set_as_current=False) as app:
        yield app


@pytest.fixture
def send_score_task(app):
    return lambda options=None, **kwargs: app.send_task(
        "scoreline.score", kwargs=kwargs, queue=Queue("scoreline"), **options or {}
    )


@pytest.mark.parametrize("options", [{}, {"serializer": "msgpack"}, {"compression": "zlib"}, {"priority": 5}])
def test_task_creates_a_job_with_the_task_id_as_its_key(cluster, send_score_task, options):
    task = send_score_task(options, reviews=[{"id": 1, "text": POSITIVE_TEXT}, NEGATIVE_TEXT, 7], source="shop")
    consume_and_score(cluster)
    assert cluster.fetch_rows("SELECT key, source, state FROM scoreline_jobs") == [(task.id, "shop", "done")]
    assert [result.label or result.reason for result in cluster.client.job(1).results()] == [
        "positive",
        "negative",
        "invalid",
    ]


@pytest.mark.parametrize(
    "transport_options",
    [
        {"priority_steps": list(range(10))},
        {"sep": ":"},
        {"sep": "", "priority_steps": [0, 1, 7]},
        {"sep": "-p2-", "priority_steps": [5, 100]},
        {"global_keyprefix": "{shop}:", "sep": "/", "priority_steps": list(range(10))},
    ],
    ids=str,
)
def test_any_priority_steps_separator_and_prefix_are_read(cluster, app, send_score_task, transport_options):
    app.conf.broker_transport_options = transport_options
    tasks = [send_score_task({"priority": priority}, reviews=[POSITIVE_TEXT]) for priority in range(10)]
    consume_and_score(cluster)
    assert sorted(cluster.fetch_rows("SELECT key, scored FROM scoreline_jobs")) == sorted(
        (task.id, 1) for task in tasks
    )


def test_discovered_lists_are_read_in_priority_order(cluster, app, send_score_task):
    app.conf.broker_transport_options = {"priority_steps": list(range(10)), "sep": ":"}
    for priority in 8, 1, 0, 5:
        send_score_task({"priority": priority}, reviews=[POSITIVE_TEXT], key=str(priority))
    consume_and_score(cluster)
    assert cluster.fetch_rows("SELECT key FROM scoreline_jobs ORDER BY id") == [("0",), ("1",), ("5",), ("8",)]


def test_a_running_worker_discovers_lists_and_leaves_unrelated_keys(cluster, app, send_score_task, redis_server):
    client = redis_server.client
    app.conf.broker_transport_options = {"global_keyprefix": "shop:", "sep": "|"}
    client.mset({f"celery-task-meta-{index}": "" for index in range(25_000)})  # more than one partial scan covers
    client.lpush("scoreline:1", "another application's list")
    client.set("scoreline:2", "another type")
    for queue in "scoreline2", "myscoreline":
        app.send_task("scoreline.score", [[POSITIVE_TEXT]], queue=queue)
    app.send_task("shop.export", queue="scoreline")
    unrelated = {key: client.dump(key) for key in client.keys("*scoreline*") if b"_kombu" not in key}
    assert len(unrelated) == 5
    cluster.spawn_worker()
    client.lpush("shop:scoreline|3", "malformed")
    send_score_task({"priority": 3}, reviews=[POSITIVE_TEXT])
    wait_until(lambda: cluster.fetch_value("SELECT count(*) FROM scoreline_results") == 2)
    assert cluster.fetch_rows("SELECT scored, rejected FROM scoreline_jobs ORDER BY id") == [(0, 1), (1, 0)]
    assert {key: client.dump(key) for key in unrelated} == unrelated


def test_the_example_does_not_add_the_queue_to_the_producers_app(redis_server, monkeypatch):
    """A Celery 5.6 worker without -Q consumes every queue in `app.amqp.queues`."""
    monkeypatch.setenv("SCORELINE_BROKER_URL", redis_server.url)
    with runpy.run_path(str(Path(__file__).parents[2] / "examples/celery_task.py"))["app"] as producer:
        assert list(producer.amqp.queues) == ["celery"]
    assert redis_server.client.llen("scoreline") == 1


def test_protocol_1_uuids_and_lone_surrogates_are_decoded(cluster, app):
    app.conf.task_protocol = 1
    review_id = uuid.uuid4()
    app.send_task("scoreline.score", [[{"id": review_id, "text": f"{POSITIVE_TEXT} \ud83d"}]], queue="scoreline")
    consume_and_score(cluster)
    assert cluster.fetch_rows("SELECT review_id, label FROM scoreline_scores") == [(str(review_id), "positive")]


def test_lone_surrogate_or_type_key_in_one_review_does_not_reject_the_message(cluster, send_score_task):
    metadata_with_type_key = {"__type__": "money", "__value__": 3}
    send_score_task(
        reviews=[f"{POSITIVE_TEXT} \ud83d", {"text": POSITIVE_TEXT, "metadata": metadata_with_type_key}, NEGATIVE_TEXT]
    )
    consume_and_score(cluster)
    results = cluster.client.job(1).results()
    assert [(result.label, result.metadata) for result in results] == [
        ("positive", None),
        ("positive", metadata_with_type_key),
        ("negative", None),
    ]


def test_duplicate_message_or_key_creates_no_second_job(cluster, send_score_task, redis_server):
    send_score_task(reviews=[POSITIVE_TEXT])
    redis_server.client.lpush("scoreline", *[redis_server.client.lindex("scoreline", 0)] * 5)
    send_score_task(reviews=[NEGATIVE_TEXT], key="k"), send_score_task(reviews=[NEGATIVE_TEXT], key="k")
    consume_and_score(cluster)
    assert cluster.fetch_rows("SELECT submitted, scored FROM scoreline_jobs") == [(1, 1), (1, 1)]


def test_redelivered_shadow_task_is_deduplicated_after_its_model_is_retired(cluster, send_score_task, tmp_path):
    model, _ = admin.add_model(cluster.database, ModelDirectory.from_path(write_tiny_model(tmp_path / "model")))
    for _ in range(2):
        send_score_task({"task_id": "t"}, reviews=[POSITIVE_TEXT], model="tiny", shadow=True)
        consume_and_score(cluster)
        admin.retire_model(cluster.database, model)
    assert cluster.fetch_rows("SELECT model_name, shadow, scored FROM scoreline_jobs") == [("tiny", True, 1)]
    assert cluster.fetch_rows("SELECT * FROM scoreline_latest") == []


def test_malformed_messages_are_stored_as_rejections_and_do_not_block_the_queue(
    cluster, app, send_score_task, redis_server, tmp_path
):
    send_score_task(reviews=[POSITIVE_TEXT], key="taken")
    valid_message = json.loads(redis_server.client.lindex("scoreline", 0))
    bodies = ["!!!", *(base64.b64encode(body).decode() for body in (b"{", b"7", b"[[], 7, {}]", b"[" * 100_000))]
    malformed_messages = [
        b"",
        b"\xff",
        b"\xff",
        b"[]",
        b"{}",
        *(json.dumps({**valid_message, "body": body}) for body in bodies),
    ]
    redis_server.client.lpush("scoreline", *malformed_messages)
    app.send_task("another.task", queue="scoreline")
    send_score_task({"serializer": "pickle"}, reviews=[POSITIVE_TEXT])
    send_score_task(texts=[POSITIVE_TEXT]), send_score_task(reviews=7)
    for invalid_arguments in {"key": "taken"}, {"sauce": "shop"}, {"source": 7}, {"model": str(tmp_path)}:
        send_score_task(reviews=[{"id": "r", "text": NEGATIVE_TEXT}], **invalid_arguments)
    rejected_task = send_score_task(reviews=[POSITIVE_TEXT], model="unknown")
    send_score_task(reviews=[POSITIVE_TEXT], key=uuid.uuid4())
    worker = cluster.spawn_worker()
    wait_until(lambda: cluster.fetch_value("SELECT count(*) FROM scoreline_results") == len(malformed_messages) + 11)
    assert cluster.fetch_value("SELECT rejected FROM scoreline_jobs WHERE key = :key", key=rejected_task.id) == 1
    assert cluster.fetch_value("SELECT count(*) FROM scoreline_scores") == 2
    assert cluster.fetch_rows("SELECT DISTINCT reason FROM scoreline_rejections") == [("invalid",)]
    assert cluster.fetch_value("SELECT count(*) FROM scoreline_rejections WHERE review_id = 'r'") == 4
    assert worker.log.count("\n") == 1


def test_killed_consumers_neither_lose_nor_duplicate_reviews(cluster, send_score_task, redis_server):
    reviews, rng, redis = generate_random_reviews(20_000), random.Random(0), redis_server.client
    for start in range(0, len(reviews), 100):
        send_score_task(reviews=reviews[start : start + 100], source="shop")
    for _ in range(4):
        worker, queue_length = cluster.start_cli("worker", "--processes", 1), redis.llen("scoreline")
        wait_until(
            lambda queue_length=queue_length: not queue_length or redis.llen("scoreline") < queue_length, interval=0.002
        )
        time.sleep(rng.random() / 20)
        worker.kill_process_tree()
        cluster.expire_all_leases()
    consume_and_score(cluster)
    assert cluster.fetch_rows("SELECT state, count(*) FROM scoreline_jobs GROUP BY 1") == [("done", 200)]
    rows = cluster.fetch_rows("SELECT review_id FROM scoreline_scores ORDER BY job_id, position")
    assert rows == [(review["id"],) for review in reviews]
