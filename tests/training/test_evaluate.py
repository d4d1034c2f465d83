import json
import subprocess
import sys

import pytest

from scoreline.errors import InputError
from scoreline_training.commands.evaluate import evaluate
from tests.tiny_models import write_tiny_model
from tests.training.conftest import run_command
from tests.training.reviews import write_csv


def test_evaluate_runs_without_torch_and_counts_rejections_as_incorrect(tmp_path):
    rows = [("I loved it", "pos"), ("It was awful", "neg"), ("It was awful", "pos"), ("", "neg")]
    data = write_csv(tmp_path / "test.csv", ["text", "label"], rows)
    code = """
import sys
sys.modules["torch"] = sys.modules["onnx"] = None
from scoreline_training.commands.evaluate import evaluate
assert "numpy" not in sys.modules
evaluate()
"""
    metrics = json.loads(subprocess.check_output([sys.executable, "-c", code, "default", "--data", data, "--json"]))
    assert (metrics["accuracy"], metrics["rejections"]) == (0.5, {"empty": 1})
    assert "50.00%" in run_command(evaluate, "default", "--data", data)


def test_labels_are_matched_by_name(tmp_path):
    model = write_tiny_model(tmp_path / "model", labels=["worse", "same", "better"])
    data = write_csv(tmp_path / "test.csv", ["text", "label"], [("great", "Better"), ("awful", "worse")])
    assert json.loads(run_command(evaluate, model, "--data", data, "--json"))["accuracy"] == 1
    with pytest.raises(InputError, match="labels that the model lacks"):
        run_command(evaluate, "default", "--data", data)


def test_models_are_compared_on_the_same_rows(tmp_path):
    rows = [("unrated", ""), *[("it was not good", "negative")] * 8, ("great", "positive"), ("awful", "negative")]
    arguments = (
        write_tiny_model(tmp_path / "model"),
        "default",
        "--data",
        write_csv(tmp_path / "t.csv", ["text", "label"], rows),
    )
    result = json.loads(run_command(evaluate, *arguments, "--json", "--show", "1"))
    assert [(model["model"], model["accuracy"]) for model in result["models"]] == [("tiny", 0.2), ("default", 1)]
    (comparison,) = result["comparisons"]
    assert (comparison["disagree"], comparison["only_right"], comparison["significant"]) == (8, [0, 8], True)
    assert [(disagreement["row"], disagreement["given"]) for disagreement in comparison["disagreements"]] == [
        (2, ["positive", "negative"])
    ]
    assert "default is significantly more accurate" in run_command(evaluate, *arguments)
