"""The `scoreline` command. Subcommands defer their heavy imports, so that `--help` is fast."""

import atexit
import errno
import gc
import io
import os
import sys
from typing import Any

import click

from scoreline.cli import admin, jobs, models, predict, serve, submit
from scoreline.errors import ScorelineError
from scoreline.logs import configure_logging


def _get_plugin_entry_points() -> Any:
    """Return the entry points of commands from other packages, such as `scoreline_training`."""
    from importlib.metadata import entry_points

    return entry_points(group="scoreline.commands")


class _PluginGroup(click.Group):
    """Loads plugin commands lazily, and reports expected errors without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*self.commands, *sorted(_get_plugin_entry_points().names)]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return self.commands.get(cmd_name) or next(
            (plugin.load() for plugin in _get_plugin_entry_points().select(name=cmd_name)), None
        )

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ScorelineError as error:
            raise click.ClickException(str(error)) from None
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            sys.stdout = io.StringIO()  # prevents the interpreter from flushing the buffer again at exit
            raise click.ClickException(f"Cannot write: {error.strerror}.") from None


def _skip_final_garbage_collection() -> None:
    # triton, which PyTorch imports, prints a nanobind leak report at exit if its objects have not been collected.
    if "triton" not in sys.modules:
        gc.freeze()


@click.group(
    cls=_PluginGroup,
    commands=[*submit.COMMANDS, predict.predict, serve.serve, *jobs.COMMANDS, models.models, *admin.COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="scoreline")
def main() -> None:
    """Score reviews in bulk, and query the results in SQL."""
    configure_logging()
    # Imports allocate many objects but no garbage. Skipping collections during imports and at exit saves 0.1 s.
    gc.set_threshold(50_000)
    atexit.register(_skip_final_garbage_collection)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start one unused BLAS thread per core
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # the default pool retains freed memory
