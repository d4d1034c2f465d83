"""Check an installed wheel. Runs outside the checkout, with no extras. Arguments: REVIEWS_CSV MODELS_DIRECTORY."""

import csv
import json
import pkgutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from importlib import import_module, metadata, util
from pathlib import Path

import numpy as np

import scoreline


def check_imports():
    """Every module of the `scoreline` package must import from the wheel, without the `train` extra."""
    assert Path(scoreline.__file__).is_relative_to(sys.prefix), scoreline.__file__
    assert util.find_spec("torch") is None
    for module in pkgutil.walk_packages(scoreline.__path__, "scoreline."):
        if not module.name.endswith(".__main__"):
            import_module(module.name)


def check_score_command(reviews_path, name, *options):
    """`scoreline score` must create a SQLite database that has one score per review."""
    with reviews_path.open(newline="") as file:
        review_count = len(list(csv.DictReader(file)))
    command = [Path(sys.executable).with_name("scoreline"), "score", reviews_path, *options]
    Path(name).mkdir()
    subprocess.run(command, cwd=name, check=True, stdout=subprocess.DEVNULL)
    with closing(sqlite3.connect(Path(name, "scoreline.db"))) as database:
        assert database.execute("SELECT count(*) FROM scoreline_scores").fetchone() == (review_count,), name
    print(f"The wheel scored {review_count} reviews with the {name} model.")


def check_wheel(reviews_path, models_directory):
    print("Resolved", ", ".join(f"{name} {metadata.version(name)}" for name in ("onnxruntime", "tokenizers")))
    check_imports()
    check_score_command(reviews_path, "default")
    expected = json.loads((models_directory / "expected.json").read_text())
    assert scoreline.Scorer().score(expected["texts"][:2]).labels == ["positive", "negative"]
    for engine, tolerance in expected["tolerances"].items():
        predictions = scoreline.Scorer(models_directory / engine, "cpu").score(expected["texts"])
        np.testing.assert_allclose(predictions.probabilities, expected["probabilities"], atol=tolerance)
        check_score_command(reviews_path, f"transformer-{engine}", "--model", models_directory / engine)


if __name__ == "__main__":
    check_wheel(*(Path(argument).resolve() for argument in sys.argv[1:]))
