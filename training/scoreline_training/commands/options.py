"""Options and helpers that the training commands share."""

from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from scoreline.cli.options import combine_options
from scoreline.errors import ScorelineError

if TYPE_CHECKING:
    from scoreline.scoring.model_directory import ModelDirectory
    from scoreline_training.data.examples import DatasetSource

EXISTING_PATH = click.Path(exists=True, path_type=Path)

# Shared by `import` and `train transformer`.
PRECISION_HELP = "int8 targets CPUs and fp16 targets CUDA. auto selects fp16 if onnxruntime can use a GPU on this host."
ENGINE_HELP = "The runtime for int8 layers. auto selects numba for BERT-family models on x86, otherwise onnxruntime."
WINDOW_HELP = "The maximum tokens per window, capped at the model's own limit."
LANGUAGE_HELP = "english rejects other languages. auto selects english if the tokenizer covers only English."

text_options = combine_options(
    click.option(
        "--data", type=EXISTING_PATH, help="A file of reviews, or a directory or archive of LABEL/*.txt files."
    ),
    click.option("--query", metavar="SQL", help="Read the reviews from an SQL query instead of --data."),
    click.option("--from", "url", metavar="URL", help="The database to query.  [default: scoreline's database]"),
    click.option("--text-column", metavar="C", help="The text column.  [default: detected by name]"),
    click.option("--title-column", metavar="C", help="A column to prepend to the text.  [default: none]"),
    click.option("--encoding", metavar="NAME", help="The file's encoding.  [default: UTF-8]"),
)
dataset_options = combine_options(
    text_options,
    click.option("--label-column", metavar="C", help="The label column.  [default: detected by name]"),
    click.option(
        "--rating-column", metavar="C", help="The rating column. Without --label-column, it determines the labels."
    ),
    click.option(
        "--neutral", is_flag=True, help='Label mid-scale ratings "neutral" instead of leaving them unlabelled.'
    ),
)
output_options = combine_options(
    click.option(
        "--out",
        "output_directory",
        type=click.Path(file_okay=False, path_type=Path),
        required=True,
        help="The model directory to write.",
    ),
    click.option("--name", help="The model's name.  [default: the name of the --out directory]"),
)
mistakes_option = click.option(
    "--mistakes",
    "mistake_count",
    type=click.IntRange(0, 1000),
    default=10,
    show_default=True,
    help="The number of misclassified reviews to quote in the report.",
)
seed_option = click.option("--seed", type=click.IntRange(0, 2**32), default=0, help="The random seed.")


def require_packages(*packages: str) -> None:
    if missing := [package for package in packages if find_spec(package) is None]:
        raise ScorelineError(f"This command requires {' and '.join(missing)}. In a clone, run: pip install '.[train]'")


def pop_dataset_source(arguments: dict[str, Any]) -> DatasetSource:
    """Remove the dataset options from `arguments`, and return them as a `DatasetSource`."""
    from scoreline.settings import Settings
    from scoreline_training.data.examples import DatasetSource

    if (arguments["data"] is None) == (arguments["query"] is None):
        raise click.UsageError("Specify exactly one of --data and --query.")
    if arguments["query"] is None and arguments["url"]:
        raise click.UsageError("--from requires --query.")
    if arguments["query"] is not None:
        arguments["url"] = arguments["url"] or Settings.from_environment(broker_url="").database_url
    return DatasetSource(**pop_dataclass_fields(arguments, DatasetSource))


def pop_dataclass_fields(arguments: dict[str, Any], dataclass_type: Any) -> dict[str, Any]:
    """Remove the entries of `arguments` that are fields of `dataclass_type`, and return them."""
    return {field.name: arguments.pop(field.name) for field in fields(dataclass_type) if field.name in arguments}


def resolve_model_name(output_directory: Path, name: str | None) -> str:
    """Return the model name, which defaults to the directory's name. Raise if the name or directory is unusable."""
    from scoreline_training.export.model_writer import check_output_directory

    check_output_directory(output_directory, name := name or output_directory.resolve().name)
    return name


def print_model_summary(model_directory: ModelDirectory, output_directory: Path) -> None:
    from scoreline_training.metrics import format_metric

    click.echo(f"Wrote the model {model_directory.manifest.name} ({model_directory.id}) to {output_directory}.")
    for dataset_name, metrics in model_directory.manifest.measured.items():
        click.echo(f"{dataset_name.replace('_', ' ').capitalize()}:")
        for name, value in metrics.items():
            click.echo(f"  {name.replace('_', ' '):<24}{format_metric(name, value)}")
