"""Load generators that send reviews through each input."""

import csv
import json
from contextlib import closing
from http.client import HTTPConnection

import celery
import redis

from tests.servers import reserve_port

# Reviews per call, for both scoreline and its peers.
BATCH_SIZE = 1_000


def split_into_batches(reviews, size=BATCH_SIZE):
    return (reviews[start : start + size] for start in range(0, len(reviews), size))


def flatten_review(review):
    """Return the review as a table row, with one column per metadata field."""
    return {"id": review["id"], "text": review["text"], **review.get("metadata", {})}


def write_csv(path, reviews):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(flatten_review(reviews[0]))
        writer.writerows(flatten_review(review).values() for review in reviews)


def build_stream_entry(review, **options):
    """Return the XADD fields for a review."""
    fields = review | options
    return fields | {"metadata": json.dumps(review["metadata"])} if "metadata" in review else fields


def send_via_pipelined_stream(cluster, reviews, **options):
    with redis.Redis.from_url(cluster.broker_url) as client:
        for batch in split_into_batches(reviews):
            pipeline = client.pipeline(transaction=False)
            for review in batch:
                pipeline.xadd("scoreline:inbox", build_stream_entry(review, **options))
            pipeline.execute()


def send_via_celery(cluster, reviews, serializer="msgpack", **options):
    with celery.Celery(broker=cluster.broker_url, set_as_current=False) as app:
        for batch in split_into_batches(reviews):
            arguments = {"reviews": batch, **options}
            app.send_task("scoreline.score", kwargs=arguments, queue="scoreline", serializer=serializer, kwargsrepr="")


def connect_to_api(cluster):
    port = reserve_port()
    cluster.start_cli("serve", "--port", port).wait_for_log("Serving on")
    return closing(HTTPConnection("127.0.0.1", port))


def post_reviews(connection, path, reviews, **options):
    body = json.dumps({"reviews": reviews, **options}).encode()
    connection.request("POST", path, body, {"Content-Type": "application/json"})
    response = connection.getresponse()
    assert response.status in (200, 202), response.read()
    return json.load(response)


def send_via_http(connection, reviews, **options):
    """Submit one job per batch, and return the job ids."""
    return [post_reviews(connection, "/v1/jobs", batch, **options)["id"] for batch in split_into_batches(reviews)]
