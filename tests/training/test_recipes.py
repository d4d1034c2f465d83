import json
import re
from dataclasses import asdict, fields

import numpy as np
import pytest
import torch

from scoreline import Scorer
from scoreline.errors import InputError
from scoreline.scoring.model_directory import ModelDirectory
from scoreline_training import recipes
from scoreline_training.commands.evaluate import evaluate
from scoreline_training.commands.train import train as train_command
from scoreline_training.commands.vectors import vectors
from scoreline_training.trainers import checkpoints
from scoreline_training.trainers.classifier import ClassifierTrainer
from tests.assertions import assert_scores_are_batch_invariant
from tests.training.conftest import run_command, train_in_directory
from tests.training.reviews import generate_reviews, write_csv

ADJECTIVES = {"negative": ["awful", "dull", "bad"], "neutral": ["average", "passable"], "positive": ["good", "lovely"]}
FAST_OPTIONS = "--epochs 4 --learning-rate 0.02 --mistakes 0"
LANGUAGE_MODEL_OPTIONS = "--embedding 16 --hidden 24 --language-epochs 1 --steps 20 --samples 6"
RUNS = {
    "ngram": "",
    "bow": FAST_OPTIONS,
    "tfidf": "",
    "mlp": FAST_OPTIONS,
    "average": FAST_OPTIONS,
    "cnn": f"{FAST_OPTIONS} --embedding 8 --filters 16 --dense 16",
    "cnn as published": f"{FAST_OPTIONS} --published --embedding 8 --filters 16 --dropout 0 --max-tokens 70",
    "lstm": f"{FAST_OPTIONS} --embedding 8 --hidden 8",
    "lstm as published": f"{FAST_OPTIONS} --published --embedding 8 --hidden 8",
    "awd-lstm": f"{FAST_OPTIONS} {LANGUAGE_MODEL_OPTIONS} --dropout 0.1 --epochs 10 --learning-rate 0.04 --sentences 0",
}


def generate_rows(count, seed=0):
    return generate_reviews(count, list(ADJECTIVES), seed, ADJECTIVES, "The {} that's here was {}.")


@pytest.fixture(scope="module")
def get_trained_model(tmp_path_factory):
    directories = {}

    def get_or_train_model(name):
        if name not in directories:
            directories[name] = train_in_directory(
                tmp_path_factory.mktemp("run"), name.split()[0], generate_rows(300), *RUNS[name].split()
            )
        return directories[name]

    return get_or_train_model


@pytest.mark.parametrize("name", RUNS)
def test_recipe_reaches_minimum_accuracy_and_is_padding_invariant(get_trained_model, tmp_path, name):
    test_data = write_csv(tmp_path / "test.csv", ["text", "label"], generate_rows(90, seed=1))
    assert json.loads(run_command(evaluate, get_trained_model(name), "--data", test_data, "--json"))["accuracy"] > 0.85
    words = " ".join(text for text, _ in generate_rows(20, seed=2)).split()
    texts = [" ".join(words[size : 2 * size]) for size in (1, 2, 3, 4, 5, 15, 16, 17, 33, 64, 65, 200)]
    assert_scores_are_batch_invariant(get_trained_model(name), texts)


@pytest.mark.parametrize("recipe", recipes.SUMMARIES)
def test_every_setting_has_a_command_line_flag(recipe):
    flags = set(re.findall(r"^  (--[\w-]+)", run_command(train_command, recipe, "--help"), re.MULTILINE))
    module = recipes.load_recipe(recipe)
    assert "--validation" in flags
    assert {f"--{field.name.replace('_', '-')}" for field in fields(module.Settings)} <= flags
    assert ("--published" in flags) == hasattr(module, "PUBLISHED")


@pytest.mark.parametrize("recipe", recipes.SUMMARIES)
def test_published_settings_override_defaults_and_flags_override_both(recipe, tmp_path, monkeypatch):
    def capture_request(request, *_):
        requests.append(request)
        raise TimeoutError("injected failure")

    requests = []
    monkeypatch.setattr("scoreline_training.train.train_model", capture_request)
    module = recipes.load_recipe(recipe)
    published = getattr(module, "PUBLISHED", {})
    options = ["--validation", "0.37", "--device", "cpu", *(["--published"] if published else [])]
    with pytest.raises(TimeoutError, match="injected failure"):
        train_in_directory(tmp_path, recipe, generate_rows(30), *options)
    assert asdict(requests[0].settings) == asdict(module.Settings()) | published | {"validation": 0.37}


def test_long_review_is_marked_as_truncated(get_trained_model):
    texts = ["The lamp was good. " * 30, "The lamp was good."]
    assert Scorer(get_trained_model("lstm as published")).score(texts).truncated.tolist() == [True, False]


def test_words_file_lists_special_tokens_case_markers_and_bigrams(get_trained_model):
    words = (get_trained_model("awd-lstm") / "words.txt").read_text().split("\n")
    assert words[:3] == ["xxpad", "xxbos", "xxunk"]
    assert {"xxmaj", "that", "'s", "kettle", "."} < set(words)
    assert "was lovely" in (get_trained_model("tfidf") / "words.txt").read_text().split("\n")


def test_learned_embeddings_are_plotted_and_queryable(get_trained_model):
    assert "<title>kettle</title>" in (get_trained_model("lstm") / "report.html").read_text()
    assert (
        run_command(vectors, "odd-one-out", get_trained_model("average"), "awful", "dull", "lovely", "bad")
        == "lovely\n"
    )
    with pytest.raises(InputError, match="no word embeddings"):
        run_command(vectors, "nearest", get_trained_model("bow"), "good")


def test_pretrained_encoder_is_reused(get_trained_model, train):
    pretrained = get_trained_model("awd-lstm")
    uniform_perplexity = len((pretrained / "words.txt").read_text().split())
    assert (
        ModelDirectory.from_path(pretrained).manifest.measured["language_model"]["perplexity"]
        < uniform_perplexity * 2 / 3
    )
    options = [
        *FAST_OPTIONS.split(),
        *LANGUAGE_MODEL_OPTIONS.split(),
        "--encoder",
        pretrained,
        "--language-epochs",
        "0",
        "--epochs",
        "1",
    ]
    with (
        np.load(pretrained / "encoder.npz") as old,
        np.load(train(generate_rows(60, 3), *options, recipe="awd-lstm") / "encoder.npz") as new,
    ):
        key = old["keys"][7]
        embeddings = [arrays["embedding.weight"][3 + arrays["keys"].tolist().index(key)] for arrays in (old, new)]
        assert embeddings[0].tolist() == embeddings[1].tolist()
    with pytest.raises(InputError, match="--embedding 16 --hidden 24 --layers 2"):
        train(generate_rows(60), "--encoder", pretrained, recipe="awd-lstm")


def test_frozen_vectors_are_not_updated(train, tmp_path):
    file = tmp_path / "glove.txt"
    file.write_text(
        "good 1 0 0 0\nlovely 1 0 0 .5\nawful -1 0 0 0\ndull -1 0 0 -.5\naverage 0 1 0 0\npassable 0 -1 0 0\n"
    )
    model = train(generate_rows(90), *FAST_OPTIONS.split(), "--vectors", file, "--freeze", recipe="average")
    assert run_command(vectors, "nearest", model, "good", "--top", "1").split() == ["lovely", "0.894"]
    with pytest.raises(InputError, match="--vectors"):
        train(generate_rows(90), "--freeze", recipe="average")


def test_resumed_run_produces_an_identical_model(train, tmp_path, monkeypatch):
    options = *FAST_OPTIONS.split(), "--patience", "0"
    expected_graph = (
        train(generate_rows(120), *options, recipe="mlp", output_name="uninterrupted") / "model.onnx"
    ).read_bytes()
    monkeypatch.setattr(checkpoints, "SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "MIN_TRAIN_TO_SAVE_TIME_RATIO", 0)
    steps, original_train_step = [], ClassifierTrainer.train_step

    def fail_on_step_60(self, batch, progress):
        steps.extend([progress] * (type(self.network).__module__ == "scoreline_training.recipes.mlp"))
        if len(steps) == 60:
            raise TimeoutError("injected failure")
        return original_train_step(self, batch, progress)

    monkeypatch.setattr(ClassifierTrainer, "train_step", fail_on_step_60)
    with pytest.raises(TimeoutError, match="injected failure"):
        train(generate_rows(120), *options, recipe="mlp")
    assert not (tmp_path / "model" / "manifest.json").exists()
    assert (train(generate_rows(120), *options, recipe="mlp") / "model.onnx").read_bytes() == expected_graph
    assert steps[60] == steps[59] > 0
    assert not (tmp_path / "model" / ".checkpoints").exists()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("name", ["average", "cnn", "awd-lstm"])
def test_a_network_trains_on_cuda(train, name):
    model = train(generate_rows(300), *RUNS[name].split(), "--device", "cuda", recipe=name)
    assert ModelDirectory.from_path(model).manifest.measured["validation"]["accuracy"] > 0.85
