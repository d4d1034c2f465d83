import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from scoreline import Scorer
from scoreline.errors import InputError, ModelError
from tests.tiny_models import write_tiny_model

TEXTS = ["I loved it", "It was awful"]


def run_python(code, **environment):
    process = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def test_rejected_reviews_have_no_label_and_a_reason(scorer):
    result = scorer.score(["I loved it", "", {"text": "It was awful", "id": 7}, 3.5])
    assert result.labels == ["positive", None, "negative", None]
    assert result.reasons == {1: "empty", 3: "invalid"}
    assert np.isnan(result.probabilities).all(axis=1).tolist() == [False, True, False, True]
    assert result.truncated.tolist() == [False] * 4


@pytest.mark.parametrize(
    "container_type", [tuple, iter, np.array, pd.Series, pl.Series, pa.array, lambda t: pa.chunked_array([t])]
)
def test_any_iterable_is_accepted(scorer, container_type):
    assert scorer.score(container_type(TEXTS)).labels == ["positive", "negative"]


def test_a_single_review_is_treated_as_a_list_of_one(scorer):
    assert scorer.score("I loved it").labels == scorer.score({"text": "I loved it"}).labels == ["positive"]
    assert scorer.score(b"I loved it").reasons == {0: "invalid"}
    assert scorer.score([]).probabilities.shape == (0, 2)


@pytest.mark.parametrize("invalid_input", [pd.DataFrame({"text": TEXTS}), None, 3])
def test_input_that_is_not_a_review_sequence_raises_input_error(scorer, invalid_input):
    with pytest.raises(InputError, match="a list or one column of reviews"):
        scorer.score(invalid_input)


def test_rejection_indices_are_correct_across_chunks(scorer):
    result = scorer.score("" if row % 1_001 == 0 else TEXTS[row % 2] for row in range(9_000))
    assert list(result.reasons) == list(range(0, 9_000, 1_001))
    assert result.labels[-2:] == ["positive", "negative"]


def test_peak_memory_is_independent_of_input_size(scorer):
    large_text = "a fine film " * 80_000
    tracemalloc.start()
    try:
        result = scorer.score(["ok"] * 300 + [large_text] * 150)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert not result.reasons
    assert peak < 40e6  # the input is 144 MB


def test_a_model_loads_from_a_directory_path(tmp_path, monkeypatch):
    write_tiny_model(tmp_path / "custom", labels=["low", "middle", "high"])
    monkeypatch.chdir(tmp_path)
    for name in ("custom", "./custom", tmp_path / "custom"):
        assert Scorer(name).score(["awful", "okay", "great"]).labels == ["low", "middle", "high"]
    with pytest.raises(ModelError, match="not a model directory"):
        Scorer("./absent")


def test_scoring_does_not_import_unneeded_libraries():
    code = """
import sys
import scoreline.scoring.cpu_quota, scoreline.scoring.device
import scoreline.scoring.model_directory, scoreline.scoring.scores
print([name for name in ("numba", "onnxruntime") if name in sys.modules], end="")
scoreline.Scorer().score("good")
print([name for name in ("torch", "pyarrow", "scipy.linalg", "sqlalchemy", "onnx") if name in sys.modules])
"""
    assert run_python(code) == "[][]"


def test_scoring_works_without_a_writable_numba_cache():
    # Root can write to any directory, so restrict numba to a cache locator whose directory is unset.
    environment = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator", "NUMBA_CACHE_DIR": ""}
    assert (
        run_python("import scoreline; print(scoreline.Scorer().score('I loved it').labels)", **environment)
        == "['positive']"
    )
