import pytest
from click.testing import CliRunner

from scoreline_training.commands.train import train as train_command
from tests.training.reviews import write_csv


def run_command(command, *arguments):
    result = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def train_in_directory(directory, recipe, rows, *options, header=("text", "label"), output_name="model"):
    run_command(
        train_command,
        recipe,
        "--data",
        write_csv(directory / "train.csv", header, rows),
        "--out",
        directory / output_name,
        *options,
    )
    return directory / output_name


@pytest.fixture
def train(tmp_path):
    return lambda rows, *options, recipe="ngram", **keyword_options: train_in_directory(
        tmp_path, recipe, rows, *options, **keyword_options
    )
