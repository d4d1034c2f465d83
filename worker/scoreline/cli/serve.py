"""`serve`: run the HTTP API and the dashboard."""

import click

from scoreline.cli import options
from scoreline.cli.admin import log_format
from scoreline.logs import configure_service_logging
from scoreline.settings import Settings


@click.command(short_help="Serve the dashboard and the HTTP API until stopped.")
@options.create_env_option(
    "--host", metavar="H", default="127.0.0.1", help="The address to listen on.  [default: 127.0.0.1]"
)
@options.create_env_option(
    "--port", metavar="P", type=click.IntRange(0, 65_535), default=8_000, help="The port to listen on.  [default: 8000]"
)
@options.combine_options(options.processes, options.device, log_format, options.server_urls)
def serve(host: str, port: int, processes: int | None, device: str, log_format: str, **urls: str | None) -> None:
    """Serve the dashboard, the HTTP API and /metrics. With no broker, jobs are scored in local processes.

    A non-loopback --host requires SCORELINE_API_TOKEN, which is both the dashboard's login and the API's bearer token.
    """
    from scoreline.ingest.submitter import Submitter
    from scoreline.web import server

    with configure_service_logging(log_format), Submitter(Settings.from_environment(**urls)) as submitter:
        server.run_server(submitter, host, port, processes, device)
