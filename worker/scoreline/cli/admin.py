"""The administration commands: `worker`, `doctor` and `db`."""

import logging
import signal
import socket
from contextlib import ExitStack, closing

import click

from scoreline.cli import options
from scoreline.cli.jobs import open_existing_submitter
from scoreline.cli.output import print_json, print_table
from scoreline.errors import ScorelineError
from scoreline.logs import SERVICE_FORMATS, configure_service_logging
from scoreline.settings import Settings

log = logging.getLogger(__name__)

log_format = options.create_env_option(
    "--log-format", type=click.Choice(SERVICE_FORMATS), default="text", help="json also logs each job and batch."
)


@click.command()
@click.option("--check", is_flag=True, help="Health check: exit with status 0 if a worker on this host is alive.")
@options.create_env_option(
    "--metrics-port", metavar="P", type=click.IntRange(0, 65_535), help="Port for /metrics, /healthz and /readyz."
)
@options.create_env_option(
    "--metrics-host", metavar="H", default="127.0.0.1", help="Address for the metrics server.  [default: 127.0.0.1]"
)
@options.combine_options(options.processes, options.device, log_format, options.server_urls)
def worker(
    check: bool,
    metrics_port: int | None,
    metrics_host: str,
    processes: int | None,
    device: str,
    log_format: str,
    **urls: str | None,
) -> None:
    """Score submitted reviews until stopped."""
    from scoreline.db import heartbeats
    from scoreline.ingest.submitter import Submitter
    from scoreline.worker.service import Worker

    with configure_service_logging(log_format), ExitStack() as stack:
        submitter = Submitter(Settings.from_environment(**urls))
        submitter.settings.require_broker_url()
        if check:
            hostnames = {
                heartbeat.name.rpartition("-")[0] for heartbeat in heartbeats.list_live_workers(submitter.database)
            }
            if socket.gethostname() not in hostnames:
                raise ScorelineError(f"No worker on the host {socket.gethostname()} has sent a recent heartbeat.")
            return
        service = Worker(submitter, processes, device)
        if metrics_port is not None:
            from scoreline.worker.metrics_server import serve_metrics

            stack.enter_context(serve_metrics(service, metrics_host, metrics_port))
        for signal_number in signal.SIGTERM, signal.SIGINT:
            signal.signal(signal_number, lambda *_: service.stop())
        service.run()


@click.command()
@options.combine_options(options.device, options.as_json, options.server_urls)
def doctor(device: str, as_json: bool, database_url: str | None, broker_url: str | None) -> None:
    """Check the servers, model, device and workers."""
    from scoreline.diagnostics import run_diagnostics

    findings = list(run_diagnostics(Settings.from_environment(database_url, broker_url), device))
    if as_json:
        print_json([finding._asdict() for finding in findings])
    else:
        print_table(findings)
    if any(finding.verdict == "problem" for finding in findings):
        raise SystemExit(1)


@click.group()
def db() -> None:
    """Upgrade or prune the database."""


@db.command()
@options.database
def upgrade(database_url: str | None) -> None:
    """Migrate the schema to this release's revision."""
    from scoreline.db.database import SCHEMA_REVISION, Database

    with closing(Database(Settings.from_environment(database_url).database_url)) as database:
        database.prepare_schema(upgrade=True)
        log.info("%s is at schema revision %s.", database.name, SCHEMA_REVISION)


@db.command()
@click.option(
    "--older-than",
    "days",
    metavar="DAYS",
    type=click.FloatRange(0, 36_500),
    default=90,
    help="Minimum age of the history to remove.  [default: 90]",
)
@options.database
def prune(days: float, database_url: str | None) -> None:
    """Remove old history, keeping each review's latest score."""
    from scoreline.db import pruning

    with open_existing_submitter(database_url) as submitter:
        pruned = pruning.prune_history(submitter.database, days * 86_400)
    click.echo(f"Replaced results removed: {pruned.outcomes:,}. Empty jobs removed: {pruned.jobs:,}.")


COMMANDS = [worker, doctor, db]
