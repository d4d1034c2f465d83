"""Click options that several commands share."""

from collections.abc import Callable
from typing import Any

import click

from scoreline.files.suffixes import INPUT_FORMATS, OUTPUT_FORMATS
from scoreline.scoring.device import DEVICES

type Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def create_env_option(flag: str, *names: str, **attributes: Any) -> Decorator:
    """Return an option that falls back to an environment variable: SCORELINE_DATABASE_URL for --database-url."""
    return click.option(flag, *names, envvar=f"SCORELINE_{flag[2:].upper().replace('-', '_')}", **attributes)


def combine_options(*decorators: Decorator) -> Decorator:
    """Return one decorator that applies all of `decorators`, so that `--help` lists them in the given order."""

    def apply_decorators(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply_decorators


database = create_env_option(
    "--database-url", metavar="URL", help="A PostgreSQL or SQLite URL.  [default: sqlite:///scoreline.db]"
)
server_urls = combine_options(
    database,
    create_env_option("--broker-url", metavar="URL", help="A Redis URL: redis://, rediss://, unix:// or sentinel://."),
)
model = create_env_option("--model", metavar="MODEL", help="A registered model's name or id, or a model directory.")
device = create_env_option(
    "--device", type=click.Choice(DEVICES), default="auto", help="auto uses CUDA if it is available."
)
processes = create_env_option(
    "--processes", type=click.IntRange(1), metavar="N", help="Number of scoring processes.  [default: one per core]"
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
raw = create_env_option(
    "--raw", is_flag=True, help="Do not escape CSV cells that a spreadsheet would evaluate as formulas."
)
job_id = click.argument("job_id", metavar="JOB", type=int)
output_format = click.option(
    "--format", type=click.Choice(OUTPUT_FORMATS), help="The output format.  [default: from the file extension]"
)

input_options = combine_options(
    create_env_option("--text-column", metavar="C", help="The column of review texts.  [default: detected by name]"),
    create_env_option(
        "--id-column", metavar="C", help='The column of review ids, or "" for none.  [default: detected by name]'
    ),
    create_env_option("--title-column", metavar="C", help="A column of titles, which are prepended to the texts."),
    create_env_option(
        "--version-column", metavar="C", help="An integer or timestamp column that increases with each edit."
    ),
    create_env_option("--keep", metavar="C", multiple=True, help="A column to store as metadata. Repeatable."),
    create_env_option("--encoding", metavar="NAME", help="The file's encoding.  [default: UTF-8]"),
    click.option(
        "--format", type=click.Choice(INPUT_FORMATS), help="The input format.  [default: from the file extension]"
    ),
)
job_options = combine_options(
    model,
    create_env_option(
        "--source", metavar="S", help="The namespace of the ids. A review supersedes earlier ones with its id."
    ),
    create_env_option(
        "--key", metavar="K", help="Idempotency key. Reusing it resumes the job, and adds no duplicates."
    ),
    create_env_option("--keep-text", is_flag=True, help="Store each review's text with its score."),
    create_env_option(
        "--shadow", is_flag=True, help="Exclude these scores from scoreline_latest, to evaluate a model."
    ),
)
