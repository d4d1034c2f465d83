"""Baseline pipelines ("peers") built from Celery, fastText and COPY.

batched   1,000 reviews in each Celery message, in MessagePack
tuned     the same, with each batch under its own Redis key, outside Celery's base64 envelope
single    one review in each message, batched by celery-batches
"""

import os
import sys
import time
from functools import cache
from pathlib import Path

import celery
import celery_batches
import msgpack
import psycopg
import redis

from benchmarks import fasttext_peer
from benchmarks.producers import BATCH_SIZE

app = celery.Celery("peers", broker=os.environ.get("PEER_BROKER_URL"))
app.conf.update(accept_content=["msgpack"], task_serializer="msgpack", task_ignore_result=True)


@cache
def _get_redis():
    return redis.Redis.from_url(os.environ["PEER_BROKER_URL"])


@cache
def _get_connection():
    return psycopg.connect(os.environ["PEER_DATABASE_URL"])


_get_model = cache(fasttext_peer.load_model)


def _score_and_store(pairs):
    labels, probabilities = _get_model().predict([fasttext_peer.normalize_text(text) for _, text in pairs])
    if _get_connection().closed:
        _get_connection.cache_clear()
    with _get_connection().transaction(), _get_connection().cursor().copy("COPY peer_scores FROM STDIN") as copy:
        for (review_id, _), (label,), (probability,) in zip(pairs, labels, probabilities, strict=True):
            copy.write_row((review_id, label.removeprefix(fasttext_peer.LABEL_PREFIX), float(probability)))
    _get_redis().incrby("scored", len(pairs))


@app.task(name="batched", acks_late=True)
def _score_batched(pairs):
    _score_and_store(pairs)


@app.task(name="tuned", acks_late=True)
def _score_tuned(key):
    _score_and_store(msgpack.unpackb(_get_redis().get(key)))
    _get_redis().delete(key)


@app.task(name="single", base=celery_batches.Batches, flush_every=BATCH_SIZE, flush_interval=0.1)
def _score_single(requests):
    _score_and_store([request.args for request in requests])


class Peer:
    """One of the peers, on a cluster's servers. Reviews are [id, text] pairs."""

    def __init__(self, kind, cluster):
        self.kind, self.cluster = kind, cluster
        self.redis = redis.Redis.from_url(cluster.broker_url)
        self.producer = celery.Celery("producer", broker=cluster.broker_url, set_as_current=False)
        self.producer.conf.update(task_serializer="msgpack", task_ignore_result=True)
        cluster.fetch_rows(
            'CREATE TABLE peer_scores (review_id text COLLATE "C" PRIMARY KEY, label text, probability real)'
        )

    def start_worker(self, name):
        """Start a solo-pool worker. One per core is faster than prefork, which pickles each message again."""
        prefetch = 4 * BATCH_SIZE if self.kind == "single" else 1
        flags = ["--pool=solo", "--loglevel=error", f"--prefetch-multiplier={prefetch}", f"--hostname={name}"]
        flags += ["--without-gossip", "--without-mingle", "--without-heartbeat"]
        return self.cluster.start_cli(
            *flags,
            command=[sys.executable, "-m", "celery", "--quiet", "--app", __name__, "worker"],
            PEER_BROKER_URL=self.cluster.broker_url,
            PEER_DATABASE_URL=self.cluster.database_url,
            PYTHONPATH=str(Path(__file__).parent.parent),
        )

    def enqueue_reviews(self, pairs):
        with self.producer.producer_or_acquire() as producer:
            step = 1 if self.kind == "single" else BATCH_SIZE
            for start in range(0, len(pairs), step):
                if self.kind == "tuned":
                    self.redis.set(f"batch:{start}", msgpack.packb(pairs[start : start + step]))
                    arguments = [f"batch:{start}"]
                else:
                    arguments = pairs[start] if self.kind == "single" else [pairs[start : start + step]]
                self.producer.send_task(self.kind, arguments, producer=producer, argsrepr="")

    def measure_seconds(self, pairs):
        """Return the time from the first enqueue to the last committed row."""
        self.cluster.fetch_rows("TRUNCATE peer_scores")
        self.redis.set("scored", 0)
        start = time.perf_counter()
        self.enqueue_reviews(pairs)
        while int(self.redis.get("scored")) < len(pairs):
            if time.perf_counter() - start > 600:
                raise TimeoutError(f"The {self.kind} peer did not finish within 600 s.")
            time.sleep(0.005)
        return time.perf_counter() - start
