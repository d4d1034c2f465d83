"""The Celery worker inside each scoring process."""

import os
from collections.abc import Callable
from typing import Any

import celery
import celery.worker.consumer
import kombu.transport.redis
from kombu.entity import Queue

from scoreline.broker.connections import build_pool_options
from scoreline.broker.redis_broker import KEY_PREFIX, WORK_QUEUE, WORK_TASK, build_wake_message
from scoreline.broker.urls import parse_broker_url


class Channel(kombu.transport.redis.Channel):
    from_transport_options: Any = (*kombu.transport.redis.Channel.from_transport_options, "redis_options")
    redis_options: dict[str, Any]

    def _create_client(self, asynchronous: bool = False) -> Any:
        # A malformed message would stop Celery. Wake-up messages have no payload, so substitute one for any reply.
        client = super()._create_client(asynchronous)  # type: ignore[no-untyped-call]
        client.set_response_callback("BRPOP", lambda reply, **_: reply and (reply[0], build_wake_message()))
        return client

    def _connparams(self, asynchronous: bool = False) -> dict[str, Any]:
        # kombu's own options do not check a TLS server's certificate. Use only its connection subclass.
        self.connection_class = self.redis_options["connection_class"]
        params = super()._connparams(asynchronous)  # type: ignore[no-untyped-call]
        timeouts = {"socket_timeout": 10, "socket_connect_timeout": 5}
        return {**timeouts, **self.redis_options, "connection_class": params["connection_class"]}


class Transport(kombu.transport.redis.Transport):
    Channel = Channel


class Consumer(celery.worker.consumer.Consumer):  # type: ignore[misc]
    def ensure_connected(self, conn: Any) -> Any:
        """Retry indefinitely, at intervals of up to 2 s. Celery's default backoff reaches 30 s."""
        return conn.ensure_connection(interval_start=0.5, interval_step=0.5, interval_max=2)


def run_celery_worker(
    broker_url: str, worker_name: str, on_message: Callable[[], None], on_ready: Callable[[], None]
) -> None:
    """Call `on_ready` once connected, then `on_message` for each wake-up message, until the process exits."""
    for variable in [variable for variable in os.environ if variable.startswith("CELERY_")]:
        del os.environ[variable]  # another application's settings, which would override the ones below
    app = celery.Celery("scoreline", fixups=[])
    app.conf.update(
        broker_url="redis://",
        broker_transport=f"{__name__}:Transport",
        broker_transport_options={
            "redis_options": build_pool_options(parse_broker_url(broker_url)),
            "global_keyprefix": KEY_PREFIX,
            "ack_emulation": False,  # batch leases in the database replace redelivery
            "priority_steps": [0],
            # Reconnect when a BRPOP reply is this many seconds overdue, as it is when the primary's host vanishes.
            "health_check_interval": 2,
        },
        broker_connection_retry_on_startup=True,
        broker_channel_error_retry=True,
        task_default_queue=WORK_QUEUE,
        task_queues=[Queue(WORK_QUEUE, no_declare=True)],  # declaring is a write, which fails at maxmemory
        task_ignore_result=True,
        worker_enable_remote_control=False,
        # The solo pool fetches no message during a task, so this prefetches nothing. With a limit, a slot would leak
        # each time Redis restarts, until the worker hangs.
        worker_prefetch_multiplier=0,
        worker_enable_prefetch_count_reduction=False,
        worker_cancel_long_running_tasks_on_connection_loss=True,
    )

    @app.task(name=WORK_TASK)  # type: ignore[untyped-decorator]
    def handle_wake_message() -> None:
        on_message()

    disabled_features = {"without_gossip": True, "without_mingle": True, "without_heartbeat": True}
    app.WorkController(
        hostname=f"scoreline@{worker_name}",
        pool_cls="solo",
        consumer_cls=Consumer,
        ready_callback=lambda _: on_ready(),
        **disabled_features,
    ).start()
