"""`scoreline import`, `cascade` and `distill`: commands that derive a model from other models."""

from pathlib import Path
from typing import Any

import click

from scoreline.cli.options import device as device_option
from scoreline.errors import InputError
from scoreline_training.commands import options


@click.command("import", short_help="Import a Hugging Face classifier.")
@click.argument("source", metavar="HUB_NAME_OR_DIRECTORY")
@options.output_options
@click.option(
    "--precision",
    type=click.Choice(["auto", "int8", "fp32", "fp16"]),
    default="auto",
    show_default=True,
    help=options.PRECISION_HELP,
)
@click.option(
    "--engine",
    type=click.Choice(["auto", "numba", "onnxruntime"]),
    default="auto",
    help=options.ENGINE_HELP,
)
@click.option(
    "--window",
    type=click.IntRange(16, 2**16),
    default=512,
    show_default=True,
    help=options.WINDOW_HELP,
)
@click.option(
    "--language",
    type=click.Choice(["auto", "english", "any"]),
    default="auto",
    help=options.LANGUAGE_HELP,
)
@click.option("--labels", metavar="A,B", help="Override the label names, in the order of the model's outputs.")
def import_(source: str, output_directory: Path, name: str | None, labels: str | None, **arguments: Any) -> None:
    """Convert a Hugging Face text classifier to a model directory."""
    options.require_packages("torch", "onnx", "onnxscript", "transformers")
    from scoreline_training.importing import ImportOptions, import_model

    import_options = ImportOptions(labels=[label.strip() for label in labels.split(",")] if labels else (), **arguments)
    model_directory = import_model(
        source, import_options, output_directory, options.resolve_model_name(output_directory, name)
    )
    options.print_model_summary(model_directory, output_directory)
    assert model_directory.manifest.training
    languages = "English only" if model_directory.manifest.training.options["language"] == "english" else "any language"
    click.echo(
        f"Precision: {model_directory.manifest.precision}. Accepts: {languages}. "
        f"Labels: {', '.join(model_directory.manifest.labels)}."
    )


@click.command(short_help="Combine a fast model and a slow model.")
@click.argument("fast")
@click.argument("slow")
@options.dataset_options
@options.output_options
@click.option(
    "--share",
    "slow_fraction",
    type=click.FloatRange(0, 1, min_open=True),
    default=0.1,
    show_default=True,
    help="The fraction of reviews to route to SLOW.",
)
@device_option
def cascade(
    fast: str, slow: str, slow_fraction: float, output_directory: Path, name: str | None, device: str, **arguments: Any
) -> None:
    """Build a model that runs SLOW only on the reviews where FAST has the lowest confidence.

    The threshold and the blend are fitted on labelled reviews, which must not be in either model's training data.
    """
    options.require_packages("torch", "onnx")
    from scoreline.scorer import load_model
    from scoreline_training.cascading import build_cascade
    from scoreline_training.data.examples import read_examples

    source, name = options.pop_dataset_source(arguments), options.resolve_model_name(output_directory, name)
    examples = read_examples(source, "train")
    fast_model, slow_model = load_model(fast, device), load_model(slow, device)
    model_directory = build_cascade(fast_model, slow_model, examples, slow_fraction, output_directory, name)
    options.print_model_summary(model_directory, output_directory)


@click.command(short_help="Distill a slow model into a fast one, on unlabelled reviews.")
@click.option("--teacher", metavar="MODEL", required=True, help="The model that labels the reviews.")
@options.text_options
@options.output_options
@click.option(
    "--start",
    metavar="MODEL",
    help="The ngram model to start from.  [default: default, if it has the teacher's labels]",
)
@options.mistakes_option
@options.seed_option
@device_option
def distill(
    teacher: str,
    start: str | None,
    output_directory: Path,
    name: str | None,
    mistake_count: int,
    seed: int,
    device: str,
    **arguments: Any,
) -> None:
    """Train an ngram model to match the teacher's predictions on unlabelled reviews."""
    options.require_packages("torch", "onnx", "matplotlib")
    from scoreline.scorer import find_model, load_model
    from scoreline_training.data.examples import read_texts
    from scoreline_training.distilling import label_with_teacher
    from scoreline_training.preprocessing import TrainingOptions
    from scoreline_training.recipes.ngram import Settings
    from scoreline_training.train import TEACHER_AGREEMENT_KEY, TrainingRequest, train_model
    from scoreline_training.trainers.optimizer import choose_training_device

    source, name = options.pop_dataset_source(arguments), options.resolve_model_name(output_directory, name)
    teacher_model = load_model(teacher, device)
    has_same_labels = sorted(find_model(start).manifest.labels) == sorted(teacher_model.directory.manifest.labels)
    settings = Settings(start=start or ("default" if has_same_labels else None))
    if settings.starting_model and not has_same_labels:
        raise InputError(f"--start {start} has different labels from the teacher. Choose another, or remove --start.")
    examples = label_with_teacher(teacher_model, read_texts(source), source.name, output_directory)
    click.echo(f"The teacher labelled {examples.format_summary()}.", err=True)
    request = TrainingRequest(
        "ngram",
        settings,
        TrainingOptions(seed=seed),
        output_directory,
        name,
        choose_training_device("cpu"),
        mistake_count,
        teacher_model.directory,
    )
    model_directory = train_model(request, examples)
    options.print_model_summary(model_directory, output_directory)
    metrics = model_directory.manifest.measured
    baseline_note = (
        f" The starting model's was {metrics['starting_model']['accuracy']:.1%}." if settings.starting_model else ""
    )
    agreement = metrics[TEACHER_AGREEMENT_KEY]["accuracy"]
    click.echo(f"Its agreement with the teacher is {agreement:.1%} on held-out reviews.{baseline_note}")
