"""Cascades and distilled models."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from scoreline import Scorer
from scoreline.errors import InputError, ModelError
from scoreline.scoring.model_directory import ModelDirectory
from scoreline_training.commands.derive import cascade, distill
from scoreline_training.export.model_writer import amend_manifest
from tests.assertions import assert_scores_are_batch_invariant
from tests.tiny_models import WORDS, write_tiny_model
from tests.training.conftest import run_command
from tests.training.reviews import PRODUCTS, generate_reviews, write_csv


def generate_ambiguous_rows(count):
    """One in four rows has two opposing adjectives, which gives a bag-of-words model a low margin."""
    rng = random.Random(0)
    for index in range(count):
        polarity = rng.randrange(2)
        adjective, opposite_adjective = (rng.choice(WORDS[word_group]) for word_group in ((0, 2), (2, 0))[polarity])
        text = (
            f"it is {adjective}"
            if index % 4
            else f"it is {adjective} and not {opposite_adjective}" + " film" * rng.randrange(3)
        )
        yield text, ("negative", "positive")[polarity]


@pytest.fixture(scope="module")
def cascade_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cascade")
    data = write_csv(directory / "fit.csv", ["text", "label"], generate_ambiguous_rows(400))
    fast = write_tiny_model(directory / "fast")
    run_command(cascade, fast, "default", "--data", data, "--share", "0.26", "--out", directory / "cascade")
    return SimpleNamespace(fast=fast, cascade=directory / "cascade", data=data)


def test_cascade_runs_the_slow_model_only_on_low_margin_reviews(cascade_paths):
    texts, labels = zip(*generate_ambiguous_rows(400), strict=True)
    fast, cascaded = (Scorer(directory).score(texts) for directory in (cascade_paths.fast, cascade_paths.cascade))
    assert 0.2 < (fast.probabilities != cascaded.probabilities).any(axis=1).mean() <= 0.26
    assert np.mean(np.array(cascaded.labels) == labels) > np.mean(np.array(fast.labels) == labels) + 0.05
    assert_scores_are_batch_invariant(cascade_paths.cascade, [*texts[:30], "", "zzz"])


def test_cascade_is_self_contained_and_can_be_nested(cascade_paths, tmp_path):
    run_command(
        cascade, cascade_paths.cascade, cascade_paths.fast, "--data", cascade_paths.data, "--out", tmp_path / "nested"
    )
    assert "fast-slow-model.onnx" in ModelDirectory.from_path(tmp_path / "nested").files
    (tmp_path / "nested/fast-slow-model.onnx").write_bytes(b"")
    with pytest.raises(ModelError, match="damaged"):
        Scorer(tmp_path / "nested")


def test_cascade_rejects_label_mismatch_too_few_rows_and_leaked_data(cascade_paths, tmp_path):
    def get_error_message(fast, *options, data=cascade_paths.data):
        with pytest.raises(InputError) as error_info:
            run_command(cascade, fast, "default", "--data", data, "--out", tmp_path / "out", *options)
        return str(error_info.value)

    assert "labels differ" in get_error_message(write_tiny_model(tmp_path / "other", labels=["no", "yes"]))
    assert "raise --share" in get_error_message(cascade_paths.fast, "--share", "0.001")
    leaked_model = amend_manifest(
        ModelDirectory.from_path(write_tiny_model(tmp_path / "seen")), measured={"validation": {"accuracy": 0.8}}
    )
    easy_data = write_csv(
        tmp_path / "easy.csv", ["text", "label"], [row for row in generate_ambiguous_rows(400) if "not" not in row[0]]
    )
    assert "trained on these" in get_error_message(leaked_model.path, data=easy_data)


def test_student_matches_teacher_and_retains_the_default_vocabulary(tmp_path):
    inverted_teacher = write_tiny_model(tmp_path / "teacher", labels=["positive", "negative"])
    adjectives = {"negative": ["boring", "poor"], "positive": ["fine", "excellent"]}
    rows = [[text] for text, _ in generate_reviews(8_000, adjectives=adjectives)]
    output = run_command(
        distill,
        "--teacher",
        inverted_teacher,
        "--data",
        write_csv(tmp_path / "a.csv", ["text"], rows),
        "--out",
        tmp_path / "m",
    )
    measured = ModelDirectory.from_path(tmp_path / "m").manifest.measured
    assert measured["against_the_teacher"]["accuracy"] > 0.9 > measured["starting_model"]["accuracy"]
    assert "agreement with the teacher" in output
    assert Scorer(tmp_path / "m").score([f"the {PRODUCTS[0]} was boring.", "Refund please"]).labels == [
        "positive",
        "negative",
    ]


def test_student_is_trained_from_scratch_if_teacher_labels_differ(tmp_path):
    teacher = write_tiny_model(tmp_path / "teacher", labels=["low", "middle", "high"])
    rows = [[text] for text, _ in generate_reviews(300, range(3), adjectives=WORDS)]
    run_command(
        distill, "--teacher", teacher, "--data", write_csv(tmp_path / "a.csv", ["text"], rows), "--out", tmp_path / "m"
    )
    assert Scorer(tmp_path / "m").score(["the lamp was okay.", "the lamp was great."]).labels == ["middle", "high"]
