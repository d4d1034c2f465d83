"""`models`: register, activate, compare and retire models."""

import dataclasses
import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

import click

from scoreline.cli import options
from scoreline.cli.output import print_json, print_table, truncate_text
from scoreline.errors import SettingsError
from scoreline.settings import Settings

if TYPE_CHECKING:
    from scoreline.db.comparison import Comparison, ComparisonSide
    from scoreline.db.database import Database
    from scoreline.db.models import ModelEntry

log = logging.getLogger(__name__)

_common_options = options.combine_options(options.as_json, options.database)


@contextmanager
def _open_database(database_url: str | None, *, create: bool = False, optional: bool = False) -> Iterator[Database]:
    """Yield the database. If it does not exist: create it if `create`, yield it anyway if `optional`, or raise."""
    from scoreline.db.database import Database

    with closing(Database(Settings.from_environment(database_url).database_url)) as database:
        if create or database.has_schema():
            database.prepare_schema()
        elif not optional:
            raise SettingsError(f"{database.name} contains no models or jobs. Is SCORELINE_DATABASE_URL set?")
        yield database


@click.group(invoke_without_command=True, short_help="List, add, switch, compare and retire models.")
@_common_options
@click.pass_context
def models(context: click.Context, as_json: bool, database_url: str | None) -> None:
    """Manage the registered models. With no subcommand, list them.

    A MODEL is a name, an id, an id prefix of at least four digits, or a model directory.
    """
    if context.invoked_subcommand is None:
        context.invoke(list_models, as_json=as_json, database_url=database_url)
    elif as_json or context.get_parameter_source("database_url") is click.core.ParameterSource.COMMANDLINE:
        raise click.UsageError(f"Put the options after `{context.invoked_subcommand}`.")


@models.command("list")
@_common_options
def list_models(as_json: bool, database_url: str | None) -> None:
    """List the models, newest first."""
    from scoreline.db.models import SHORT_ID_LENGTH
    from scoreline.registry import admin

    with _open_database(database_url, optional=True) as database:
        entries = admin.list_entries(database)
    if as_json:
        print_json([dataclasses.asdict(entry) for entry in entries])
        return
    rows = [
        [
            entry.id[:SHORT_ID_LENGTH],
            entry.name,
            _format_state(entry),
            ", ".join(entry.labels),
            _format_size(entry),
            f"{entry.jobs:,}",
            f"{entry.scored:,}",
            entry.added_at,
        ]
        for entry in entries
    ]
    print_table([["id", "name", "state", "labels", "size", "jobs", "scored", "added_at"], *rows])


@models.command()
@click.argument("model", required=False)
@_common_options
def show(model: str | None, as_json: bool, database_url: str | None) -> None:
    """Show a model's usage, training details and metrics. MODEL defaults to the active model."""
    from scoreline.registry import admin, store

    with _open_database(database_url, optional=model in (None, store.PACKAGED_MODEL_NAME)) as database:
        if model is None:
            entry = next(entry for entry in admin.list_entries(database) if entry.in_use)
        else:
            entry = admin.get_entry(database, admin.identify_model(database, model).id)
        manifest = admin.read_manifest(database, entry.id)
    if as_json:
        print_json({**dataclasses.asdict(entry), "manifest": manifest})
        return
    fields = {
        "id": entry.id,
        "name": entry.name,
        "state": _format_state(entry),
        "labels": ", ".join(entry.labels),
        "size": _format_size(entry),
    }
    counts = {name: f"{getattr(entry, name):,}" for name in ("jobs", "unfinished_jobs", "scored")}
    timestamps = {"added_at": entry.added_at, "retired_at": entry.retired_at}
    print_table([*(fields | counts).items(), *timestamps.items(), *_describe_manifest(manifest)])


@models.command()
@click.argument("directory")
@click.option("--name", metavar="NAME", help="The name to register.  [default: the name in its manifest]")
@_common_options
def add(directory: str, name: str | None, as_json: bool, database_url: str | None) -> None:
    """Validate a model directory, and store it in the database."""
    from scoreline.db.models import SHORT_ID_LENGTH
    from scoreline.registry import admin
    from scoreline.scoring.model_directory import ModelDirectory

    model_directory = ModelDirectory.from_path(directory)
    with _open_database(database_url, create=True) as database:
        model, changed = admin.add_model(database, model_directory, name)
        message = f"Added {model}." if changed else f"The model {model} is already registered."
        if not (entry := admin.get_entry(database, model.id)).in_use:
            message += f" `scoreline models use {model.id[:SHORT_ID_LENGTH]}` activates it for new jobs."
    log.info("%s", message)
    if as_json:
        print_json(dataclasses.asdict(entry))
    else:
        click.echo(model.id)


@models.command()
@click.argument("model", required=False)
@click.option("--previous", is_flag=True, help="Roll back to the previously active model.")
@_common_options
def use(model: str | None, previous: bool, as_json: bool, database_url: str | None) -> None:
    """Activate a model for new jobs. Workers need no restart, and running jobs keep their model."""
    if (model is None) != previous:
        raise click.UsageError("Give either MODEL or --previous.")

    from scoreline.registry import admin, store
    from scoreline.scoring.model_directory import is_model_path

    registers_model = model is not None and (model == store.PACKAGED_MODEL_NAME or is_model_path(model))
    with _open_database(database_url, create=registers_model) as database:
        old, new = admin.activate_previous_model(database) if model is None else admin.activate_model(database, model)
        old_entry, new_entry = admin.get_entry(database, old.id), admin.get_entry(database, new.id)
    if as_json:
        print_json(dataclasses.asdict(new_entry))
    if old.id == new.id:
        log.info("New jobs already use %s.", new)
        return
    log.info("New jobs now use %s. `scoreline models use --previous` rolls back to %s.", new, old)
    if set(old_entry.labels) != set(new_entry.labels):
        log.warning(
            "The labels change from %s to %s. Check the queries that refer to them.", old_entry.labels, new_entry.labels
        )


@models.command()
@click.argument("model")
@click.option("--undo", is_flag=True, help="Restore a retired model.")
@_common_options
def retire(model: str, undo: bool, as_json: bool, database_url: str | None) -> None:
    """Prevent new jobs from using a model. Its running jobs finish, and its scores are kept."""
    from scoreline.db.models import restore_model
    from scoreline.registry import admin

    with _open_database(database_url) as database:
        record = admin.identify_unique_model(database, model)
        changed = restore_model(database, record) if undo else admin.retire_model(database, record)
        entry = admin.get_entry(database, record.id)
    if as_json:
        print_json(dataclasses.asdict(entry))
    log.info("The model %s %s %s.", record, "is now" if changed else "was already", "available" if undo else "retired")
    if entry.unfinished_jobs and not undo:
        log.info("Unfinished jobs that still use it: %d. `scoreline cancel` stops one.", entry.unfinished_jobs)


@models.command(short_help="Show where two models, or two jobs, disagree.")
@click.argument("first")
@click.argument("second", required=False)
@click.option("--source", metavar="S", help="Compare only the reviews from this source.")
@click.option(
    "--limit", type=click.IntRange(0, 10_000), default=10, metavar="N", help="Disagreements to list.  [default: 10]"
)
@_common_options
def compare(
    first: str, second: str | None, source: str | None, limit: int, as_json: bool, database_url: str | None
) -> None:
    """Compare the stored results of the reviews that both sides scored.

    A side is a MODEL, or a job as in job:7. One side alone is compared with the active model.
    """
    from scoreline.db import comparison
    from scoreline.db.submissions import JobOptions
    from scoreline.registry.comparison import resolve_comparison_side

    JobOptions(source=source)  # validates --source
    with _open_database(database_url) as database:
        sides = [
            resolve_comparison_side(database, name) for name in ((None, first) if second is None else (first, second))
        ]
        result = comparison.compare_results(database, sides[0], sides[1], source, limit)
    if [result.first, result.second] != sides:
        log.warning(
            "No source has ids that both scored. Comparing jobs %d and %d, which have the same review count: "
            "check that they had the same input.",
            result.first.job_id,
            result.second.job_id,
        )
    if as_json:
        print_json(_get_comparison_fields(result))
    else:
        _print_comparison(result)


def _format_state(entry: ModelEntry) -> str:
    return (
        "in use" if entry.in_use else "retired" if entry.retired_at else "previous" if entry.previous else "available"
    )


def _format_size(entry: ModelEntry) -> str:
    return f"{entry.bytes / 1e6:,.1f} MB"


def _describe_manifest(manifest: dict[str, Any]) -> Iterator[tuple[str, object]]:
    if precision := manifest.get("precision"):
        yield "precision", precision
    if training := manifest.get("training"):
        yield "training", f"{training['recipe']} on {training['data']} ({training['rows']:,} rows)"
    for dataset, metrics in manifest.get("measured", {}).items():
        yield "measured", f"{dataset}: {', '.join(f'{name} {value:g}' for name, value in metrics.items())}"


def _get_comparison_fields(comparison: Comparison) -> dict[str, object]:
    def get_side_fields(side: ComparisonSide) -> dict[str, object]:
        return {"model_id": side.model.id, "model_name": side.model.name, "job_id": side.job_id}

    return {
        "first": get_side_fields(comparison.first),
        "second": get_side_fields(comparison.second),
        "compared": comparison.compared_count,
        "agreed": comparison.agreed_count,
        "agreement": comparison.agreed_count / comparison.compared_count if comparison.compared_count else None,
        "edited": comparison.version_mismatch_count,
        "labels": [cell._asdict() for cell in comparison.cells],
        "widest": [disagreement._asdict() for disagreement in comparison.top_disagreements],
    }


def _print_comparison(comparison: Comparison) -> None:
    print_table([("A", comparison.first), ("B", comparison.second)])
    # Rounded down, so that 100% means exact agreement.
    percentage = (
        f" ({comparison.agreed_count * 10_000 // comparison.compared_count / 100:.2f}%)"
        if comparison.compared_count
        else ""
    )
    click.echo(
        f"\nThey agree on {comparison.agreed_count:,} of the {comparison.compared_count:,} reviews "
        f"that both scored{percentage}."
    )
    if comparison.version_mismatch_count:
        click.echo(f"Excluded because the scored versions differ: {comparison.version_mismatch_count:,}.")
    counts = {(cell.first, cell.second): cell.reviews for cell in comparison.cells}
    row_labels, column_labels = (
        sorted(set(labels), key=lambda label: (label is None, label)) for labels in zip(*counts, strict=True)
    )
    rows = [
        [
            row_label or "(rejected)",
            *(f"{counts.get((row_label, column_label), 0):,}" for column_label in column_labels),
        ]
        for row_label in row_labels
    ]
    click.echo()
    print_table([["A \\ B", *(column_label or "(rejected)" for column_label in column_labels)], *rows])
    if comparison.top_disagreements:
        click.echo("\nThe largest disagreements:")
        disagreement_rows = [
            [
                disagreement.source,
                disagreement.review_id,
                f"{disagreement.first_label} {disagreement.first_probability:.3f}",
                f"{disagreement.second_label} {disagreement.second_probability:.3f}",
                disagreement.text and truncate_text(disagreement.text),
            ]
            for disagreement in comparison.top_disagreements
        ]
        print_table([["source", "review_id", "A", "B", "text"], *disagreement_rows])
        if not any(disagreement.text for disagreement in comparison.top_disagreements):
            log.info("To see the texts here, submit the shadow job with --keep-text.")
