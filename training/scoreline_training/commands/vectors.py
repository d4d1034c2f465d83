"""`scoreline vectors`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from scoreline.cli.options import as_json as json_option
from scoreline.cli.output import print_json, print_table
from scoreline.errors import InputError
from scoreline_training.commands import options

if TYPE_CHECKING:
    from scoreline_training.vectors.similarity import WordVectors

_source_argument = click.argument("source")
_top_option = click.option(
    "--top", "word_count", type=click.IntRange(1), default=10, show_default=True, help="The number of words to print."
)


@click.group(short_help="Explore word vectors.")
def vectors() -> None:
    """Explore the word vectors in SOURCE: a model with embeddings, or a GloVe or word2vec file."""


@vectors.command()
@_source_argument
@click.argument("words", metavar="WORD...", nargs=-1, required=True)
@_top_option
@json_option
def nearest(source: str, words: tuple[str, ...], word_count: int, as_json: bool) -> None:
    """List the words most similar to WORD, or to the sum of several."""
    _print_neighbors(_load_vectors(source).find_nearest(words, count=word_count), as_json)


@vectors.command()
@_source_argument
@click.argument("words", metavar="A B C", nargs=3)
@_top_option
@json_option
def analogy(source: str, words: tuple[str, str, str], word_count: int, as_json: bool) -> None:
    """List the words most similar to A - B + C. For example: actor man woman."""
    _print_neighbors(_load_vectors(source).find_nearest(words[::2], words[1:2], word_count), as_json)


@vectors.command("odd-one-out")
@_source_argument
@click.argument("words", metavar="WORD...", nargs=-1)
def odd_one_out(source: str, words: tuple[str, ...]) -> None:
    """Print the WORD that is least similar to the others."""
    if len(words) < 3:
        raise click.UsageError("Specify at least three words.")
    click.echo(_load_vectors(source).find_outlier(words))


@vectors.command()
@_source_argument
@click.option(
    "--out",
    "output_directory",
    type=click.Path(file_okay=False, path_type=Path),
    required=True,
    help="The directory to write.",
)
@click.option(
    "--top",
    "word_count",
    type=click.IntRange(1),
    default=100_000,
    show_default=True,
    help="The number of words to write.",
)
def export(source: str, output_directory: Path, word_count: int) -> None:
    """Write the vectors for TensorBoard's projector."""
    try:
        _load_vectors(source).write_projector_files(output_directory, word_count)
    except OSError as error:
        raise InputError(f"Cannot write to {output_directory}: {error.strerror}.") from None
    click.echo(
        "Wrote vectors.tsv, words.tsv and projector_config.pbtxt. "
        f"View them with: tensorboard --logdir {output_directory}"
    )


def _load_vectors(source: str) -> WordVectors:
    if (path := Path(source)).is_file() or (path.suffix in (".txt", ".vec", ".bin", ".gz") and not path.is_dir()):
        from scoreline_training.vectors.files import read_vectors

        return read_vectors(path)
    options.require_packages("onnx")
    from scoreline.scorer import find_model
    from scoreline_training.vectors.models import read_embeddings

    if embeddings := read_embeddings(find_model(source)):
        return embeddings
    raise InputError(f"The model {source} has no word embeddings. Recipes such as average, cnn and lstm learn them.")


def _print_neighbors(neighbors: list[tuple[str, float]], as_json: bool) -> None:
    if as_json:
        print_json({"nearest": [{"word": word, "cosine": cosine} for word, cosine in neighbors]})
    else:
        print_table([[word, f"{cosine:.3f}"] for word, cosine in neighbors])
