"""`scoreline evaluate`."""

from typing import Any

import click

from scoreline.cli.options import as_json as json_option
from scoreline.cli.options import device as device_option
from scoreline.cli.output import print_json, print_table
from scoreline_training.commands import options


@click.command(short_help="Evaluate and compare models on labelled reviews.")
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@options.dataset_options
@click.option(
    "--show",
    "disagreement_count",
    type=click.IntRange(0),
    default=5,
    show_default=True,
    help="The number of disagreements to list for each pair of models.",
)
@device_option
@json_option
def evaluate(models: tuple[str, ...], disagreement_count: int, device: str, as_json: bool, **arguments: Any) -> None:
    """Evaluate each MODEL on the same labelled reviews. A MODEL is a directory, a registered name or "default"."""
    from scoreline.scorer import find_model, load_model
    from scoreline_training.data.examples import read_examples
    from scoreline_training.evaluate import compare_models, evaluate_model, map_labels_to_columns
    from scoreline_training.metrics import format_metric

    source, model_directories = options.pop_dataset_source(arguments), list(map(find_model, models))
    examples = read_examples(source, "test")
    for model_directory in model_directories:
        map_labels_to_columns(model_directory.manifest, examples)  # fail on a label mismatch before any scoring
    evaluations = [
        evaluate_model(load_model(model_directory, device), examples) for model_directory in model_directories
    ]
    model_metrics = [evaluation.metrics for evaluation in evaluations]
    if len({metrics["model"] for metrics in model_metrics}) < len(model_metrics):
        for metrics in model_metrics:
            metrics["model"] += f" ({metrics['model_id'][:8]})"
    comparisons = compare_models(evaluations, examples, disagreement_count)
    if as_json:
        print_json({"models": model_metrics, "comparisons": comparisons} if comparisons else model_metrics[0])
        return
    metric_names = dict.fromkeys(
        name for metrics in model_metrics for name in metrics if name != "model_id" or not comparisons
    )
    print_table(
        [
            [name.replace("_", " "), *(format_metric(name, metrics.get(name, "")) for metrics in model_metrics)]
            for name in metric_names
        ]
    )
    for comparison in comparisons:
        _print_comparison(comparison)


def _print_comparison(comparison: dict[str, Any]) -> None:
    (first, second), (only_first, only_second) = comparison["models"], comparison["only_right"]
    better_model = first if only_first > only_second else second
    conclusion = (
        f"{better_model} is significantly more accurate"
        if comparison["significant"]
        else "The difference in accuracy is not significant"
    )
    click.echo(
        f"\n{first} and {second} disagree on {comparison['disagree']:,} reviews. "
        f"Only {first} is correct on {only_first:,}, and only {second} on {only_second:,}.\n"
        f"{conclusion} (McNemar's test, p = {comparison['p_value']:.2g})."
    )
    rows = [
        [
            str(disagreement["row"]),
            disagreement["label"],
            *(
                f"{label} {probability:.2f}"
                for label, probability in zip(disagreement["given"], disagreement["probabilities"], strict=True)
            ),
            disagreement["text"][:60],
        ]
        for disagreement in comparison["disagreements"]
    ]
    print_table([["row", "label", first, second, "text"], *rows] if rows else [])
