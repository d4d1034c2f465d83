"""List the names that other programs depend on, by observing the command line and running services."""

import json
import re
from importlib.metadata import entry_points

import celery
import click
import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.compatibility.scenario import STREAM, STREAM_ENTRY, TEXTS
from tests.servers import wait_until


def load_cli():
    return entry_points(group="console_scripts")["scoreline"].load()


def list_cli_flags():
    """Return each command's flags and environment variables, by the command's full name."""
    return dict(_iterate_commands(load_cli(), "scoreline"))


def _iterate_commands(command, name):
    options = [parameter for parameter in command.params if isinstance(parameter, click.Option)]
    yield name, sorted(flag for option in options for flag in [*option.opts, option.envvar] if flag)
    if isinstance(command, click.Group):
        context = click.Context(command)
        for child in command.list_commands(context):
            yield from _iterate_commands(command.get_command(context, child), f"{name} {child}")


def list_service_names(cluster, redis_server):
    """Send reviews through a worker and a server. Return their operation ids, metrics, log keys and Redis keys."""
    redis_server.client.config_set("notify-keyspace-events", "EA")
    with redis_server.client.pubsub() as events:
        events.psubscribe("__keyevent@*")
        assert events.get_message(timeout=30)["type"] == "psubscribe"
        server = cluster.start_cli("serve", "--port", 0, "--log-format", "json")
        worker = cluster.start_cli("worker", "--processes", 1, "--metrics-port", 0, "--log-format", "json")
        server_url, worker_url = _wait_for_url(server), _wait_for_url(worker)
        with httpx.Client(timeout=60, trust_env=False) as client:
            _submit_reviews(cluster, redis_server, client, server_url)
            wait_until(lambda: "scoreline_stage_seconds_total{" in client.get(f"{server_url}/metrics").text, timeout=60)
            metrics = [client.get(f"{url}/metrics").text for url in (server_url, worker_url)]
            paths = client.get(f"{server_url}/openapi.json").json()["paths"]
        events.punsubscribe()  # the worker's polling never stops producing events
        redis_keys = {message["data"].decode() for message in events.listen() if message["type"] == "pmessage"}
    return {
        "operation_ids": sorted(
            f"{method.upper()} {path} {operation['operationId']}"
            for path, operations in paths.items()
            for method, operation in operations.items()
        ),
        "server_metrics": _list_metrics(metrics[0]),
        "worker_metrics": _list_metrics(metrics[1]),
        "server_log_keys": _list_log_keys(server.log),
        "worker_log_keys": _list_log_keys(worker.log),
        "redis_keys": sorted(key for key in redis_keys if key.startswith("scoreline")),
    }


def _wait_for_url(process):
    return wait_until(lambda: re.search(r"http://127\.0\.0\.1:\d+", process.log), timeout=60)[0]


def _submit_reviews(cluster, redis_server, client, server_url):
    """Submit through HTTP, the stream and Celery, and wait until every review has a score or a rejection."""
    for shadow in False, True:
        client.post(f"{server_url}/v1/jobs", json={"reviews": TEXTS, "shadow": shadow}).raise_for_status()
    redis_server.client.xadd(STREAM, STREAM_ENTRY)
    with celery.Celery(broker=redis_server.url, set_as_current=False) as app:
        app.send_task("scoreline.score", kwargs={"reviews": TEXTS}, queue="scoreline")
    wait_until(lambda: cluster.fetch_value("SELECT count(*) FROM scoreline_results") == 3 * len(TEXTS) + 1, timeout=60)


def _list_metrics(exposition):
    samples = [sample for family in text_string_to_metric_families(exposition) for sample in family.samples]
    return sorted({f"{each.name}{{{','.join(sorted(each.labels))}}}" for each in samples if "scoreline" in each.name})


def _list_log_keys(log):
    records = [json.loads(line) for line in log.splitlines(keepends=True) if line[0] == "{" and line[-1] == "\n"]
    stage_keys = {f"seconds.{stage}" for record in records for stage in record.get("seconds", {})}
    return sorted(stage_keys.union(*records))
