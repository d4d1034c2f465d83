"""Helpers that the broker tests share."""

from contextlib import contextmanager

import celery
from kombu import Queue

from scoreline.diagnostics import run_diagnostics
from scoreline.settings import Settings
from tests.db_helpers import POSITIVE_TEXT
from tests.servers import wait_until


@contextmanager
def open_producer(url, **transport_options):
    """Yield a function that sends one review as a Celery task."""
    with celery.Celery(broker=url, set_as_current=False) as app:
        app.conf.broker_transport_options = transport_options
        yield lambda text=POSITIVE_TEXT: app.send_task("scoreline.score", [[text]], queue=Queue("scoreline"))


def assert_every_input_is_scored(cluster, redis_client, send_task):
    """Submit one review through each of the stream, the Celery queue and the client, and wait for a worker."""
    query = "SELECT count(*) FROM scoreline_scores"
    expected_count = cluster.fetch_value(query) + 3
    redis_client.xadd("scoreline:inbox", {"text": POSITIVE_TEXT})
    send_task()
    cluster.client.submit([POSITIVE_TEXT])
    wait_until(lambda: cluster.fetch_value(query) == expected_count)


def get_broker_finding(tmp_path, url):
    """Return the first finding of `scoreline doctor` about the broker."""
    findings = run_diagnostics(Settings(f"sqlite:///{tmp_path}/doctor.db", url), "cpu")
    return next(finding for finding in findings if finding.subject == "broker")
