"""A change of the Redis primary under a running worker."""

import signal
from contextlib import closing

import httpx
import pytest

from scoreline.broker.redis_broker import Broker
from tests.broker.helpers import assert_every_input_is_scored, open_producer
from tests.broker.proxy import run_proxy
from tests.cluster import Cluster
from tests.db_helpers import assert_scored_once, generate_random_reviews
from tests.servers import Redis, Sentinel, reserve_port, wait_until


def wait_for_readiness(port, expected_status):
    with httpx.Client(trust_env=False) as client:
        wait_until(lambda: client.get(f"http://127.0.0.1:{port}/readyz").status_code == expected_status, interval=0.1)


def test_demotion_invalidates_connections_that_only_read(redis_server):
    with (
        Redis() as new_primary,
        run_proxy(redis_server.port) as proxy,
        closing(Broker(proxy.url, "database-identity")) as broker,
    ):
        with broker.open_client() as client:
            pool = client.connection_pool
            for connection in [pool.get_connection() for _ in range(3)]:
                pool.release(connection)
        redis_server.replicate_from(new_primary)
        proxy.target_port = new_primary.port
        broker.wake_workers(1)
        assert new_primary.client.llen("scoreline:work") == 1
        for connection in [pool.get_connection() for _ in range(3)]:
            connection.send_command("ROLE")
            assert connection.read_response()[0] == b"master"


def test_worker_follows_an_address_to_the_new_primary(redis_server, postgres, tmp_path):
    metrics_port = reserve_port()
    with (
        Redis() as new_primary,
        run_proxy(redis_server.port) as proxy,
        Cluster(postgres.create_database(), proxy.url, tmp_path) as cluster,
    ):
        worker = cluster.spawn_worker(SCORELINE_METRICS_PORT=str(metrics_port))
        with open_producer(redis_server.url) as send_task:
            assert_every_input_is_scored(cluster, redis_server.client, send_task)
        redis_server.replicate_from(new_primary)
        wait_for_readiness(metrics_port, 503)
        worker.wait_for_log("read-only replica")

        proxy.target_port = new_primary.port

        wait_for_readiness(metrics_port, 200)
        with open_producer(new_primary.url) as send_task:
            assert_every_input_is_scored(cluster, new_primary.client, send_task)
        assert "Starting another" not in worker.log
        assert "Traceback" not in worker.log


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "unresponsive"])
def test_sentinel_failover_loses_no_review(fault, postgres, tmp_path):
    reviews, metrics_port = generate_random_reviews(10_000), reserve_port()
    with Redis(password="secret") as primary, Redis(password="secret") as replica:
        replica.replicate_from(primary)
        with Sentinel(primary.port, "other", "secret") as sentinel:
            # The first Sentinel in the URL is down.
            addresses = ";".join(f"sentinel://:secret@127.0.0.1:{port}/0" for port in (reserve_port(), sentinel.port))
            url = f"{addresses}?master_name=reviews&sentinel_password=other"
            producer_options = {"master_name": "reviews", "sentinel_kwargs": {"password": "other"}, "socket_timeout": 1}
            with Cluster(postgres.create_database(), url, tmp_path) as cluster:
                worker = cluster.spawn_worker(SCORELINE_METRICS_PORT=str(metrics_port))
                with open_producer(addresses, **producer_options) as send_task:
                    for review in reviews[:100]:
                        send_task(review)
                with primary.client.pipeline(transaction=False) as pipeline:
                    for review in reviews[100:]:
                        pipeline.xadd("scoreline:inbox", review)
                    # Replication is asynchronous, so only what the replica has acknowledged survives.
                    assert pipeline.wait(1, 4_000).execute()[-1] == 1
                assert replica.client.xlen("scoreline:inbox") > 0

                primary.process.send_signal(fault)

                job = cluster.client.submit(reviews[:500])
                assert_scored_once(cluster, job, reviews[:500])
                wait_for_readiness(metrics_port, 200)
                query = "SELECT review_id FROM scoreline_scores WHERE job_id <> :job_id"
                wait_until(lambda: len(cluster.fetch_rows(query, job_id=job.id)) >= len(reviews), interval=0.2)
                with open_producer(addresses, **producer_options) as send_task:
                    assert_every_input_is_scored(cluster, replica.client, send_task)
                review_ids = [row[0] for row in cluster.fetch_rows(query, job_id=job.id)]
                assert len(review_ids) == len(reviews) + 3
                assert set(review_ids) >= {review["id"] for review in reviews}
                assert not any(text in worker.log for text in ("Starting another", "Traceback", "secret"))
