"""`scoreline train RECIPE`. Each recipe's command is built on demand, because building it imports torch."""

from pathlib import Path
from typing import Any

import click

from scoreline.cli.options import device as device_option
from scoreline_training import recipes
from scoreline_training.commands import options
from scoreline_training.commands.settings import build_setting_options

# If accuracy exceeds balanced accuracy by more than this, a minority class has low recall.
_MAX_BALANCED_ACCURACY_GAP = 0.05


class _RecipeGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(recipes.SUMMARIES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in recipes.SUMMARIES:
            raise click.UsageError(f"Unknown recipe {cmd_name!r}. Choose from: {', '.join(recipes.SUMMARIES)}.", ctx)
        return _build_recipe_command(cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Recipes"):
            formatter.write_dl(list(recipes.SUMMARIES.items()))


@click.group(cls=_RecipeGroup, subcommand_metavar="RECIPE --data PATH --out DIR", short_help="Train a model.")
def train() -> None:
    """Train a model on labelled reviews. `scoreline train RECIPE --help` lists a recipe's options.

    After an interruption, the same command resumes from its last checkpoint.
    """


def _build_recipe_command(recipe_name: str) -> click.Command:
    options.require_packages(
        "torch", "onnx", "onnxscript", "matplotlib", *(["transformers"] if recipe_name == "transformer" else [])
    )
    recipe = recipes.load_recipe(recipe_name)

    @click.command(recipe_name, help=recipe.__doc__)
    @options.dataset_options
    @options.output_options
    @click.option(
        "--group-column",
        metavar="C",
        help="A column, such as a product id, whose groups are never split between training and validation.",
    )
    @click.option(
        "--split",
        type=click.Choice(["subject", "random"]),
        default="subject",
        help="Without --group-column: subject keeps reviews that share rare words in the same set.",
    )
    @click.option("--balance", is_flag=True, help="Calibrate for a uniform label distribution.")
    @click.option(
        "--unlabelled", type=options.EXISTING_PATH, help="Additional unlabelled reviews from the same domain."
    )
    @options.mistakes_option
    @options.seed_option
    @device_option
    def command(
        output_directory: Path, unlabelled: Path | None, mistake_count: int, device: str, **arguments: Any
    ) -> None:
        from dataclasses import replace

        from scoreline_training.data.examples import read_examples, read_texts
        from scoreline_training.preprocessing import TrainingOptions
        from scoreline_training.report.page import REPORT_FILE
        from scoreline_training.train import TrainingRequest, train_model
        from scoreline_training.trainers.optimizer import choose_training_device

        source, training_device = options.pop_dataset_source(arguments), choose_training_device(device)
        defaults = getattr(recipe, "GPU_DEFAULTS", {}) if training_device.type == "cuda" else {}
        defaults = recipe.PUBLISHED if arguments.pop("published", False) else defaults
        overrides = {
            key: value
            for key, value in options.pop_dataclass_fields(arguments, recipe.Settings).items()
            if value is not None
        }
        settings = recipe.Settings(**defaults | overrides)
        training_options = TrainingOptions(**options.pop_dataclass_fields(arguments, TrainingOptions))
        model_name = options.resolve_model_name(output_directory, arguments["name"])
        request = TrainingRequest(
            recipe_name, settings, training_options, output_directory, model_name, training_device, mistake_count
        )
        examples = read_examples(source, "train")
        unlabelled_texts = read_texts(replace(source, data=unlabelled, title_column=None)) if unlabelled else None
        click.echo(f"Training on {examples.format_summary()}.", err=True)
        model_directory = train_model(request, examples, unlabelled_texts)
        options.print_model_summary(model_directory, output_directory)
        click.echo(f"The report is {output_directory / REPORT_FILE}.")
        metrics = model_directory.manifest.measured["validation"]
        accuracy_gap = metrics["accuracy"] - metrics["balanced_accuracy"]
        if accuracy_gap > _MAX_BALANCED_ACCURACY_GAP and not training_options.balance:
            click.echo(
                "Minority labels have low recall. Add --balance to raise it, at some cost in accuracy.", err=True
            )

    if hasattr(recipe, "PUBLISHED"):
        command.params.append(
            click.Option(["--published"], is_flag=True, help="Use the published hyperparameters as defaults.")
        )
    if recipe_name == "ngram":
        help_text = "Add synthetic reviews that cover common product vocabulary and emoji."
        command.params.append(click.Option(["--everyday"], is_flag=True, help=help_text))
    command.params += build_setting_options(recipe.Settings)
    return command
