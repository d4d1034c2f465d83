import json
import sqlite3
import sys
from contextlib import closing

import pytest

from scoreline import Scorer
from scoreline.errors import InputError, ModelError, ScorelineError
from scoreline.scoring.model import Model
from scoreline.scoring.model_directory import ModelDirectory
from scoreline_schema.string_array import StringArray
from scoreline_training.commands.evaluate import evaluate
from scoreline_training.commands.train import train as train_command
from scoreline_training.export.parity import check_parity
from tests.tiny_models import write_tiny_model
from tests.training.conftest import run_command
from tests.training.reviews import PRODUCTS, generate_reviews, write_csv


@pytest.mark.parametrize("labels", [("negative", "positive"), ("negative", "neutral", "positive")])
def test_a_trained_model_scores_new_reviews(train, tmp_path, labels):
    model = train([*generate_reviews(300, labels), ("", labels[0]), ("no label", "")], "--name", "shop")
    test_data = write_csv(tmp_path / "test.csv", ["text", "label"], generate_reviews(120, labels, seed=1))
    metrics = json.loads(run_command(evaluate, model, "--data", test_data, "--json"))
    assert metrics["accuracy"] > 0.97
    assert metrics["calibration_error"] < 0.1
    manifest = ModelDirectory.from_path(model).manifest
    assert (manifest.name, manifest.labels, manifest.training.rows) == ("shop", list(labels), 300)
    assert manifest.measured["validation"]["accuracy"] > 0.9


def test_training_is_deterministic(train):
    first, second = (train(generate_reviews(60), output_name=name) / "model.onnx" for name in "ab")
    assert first.read_bytes() == second.read_bytes()


def test_words_that_occur_only_in_unlabelled_reviews_are_learned(train, tmp_path):
    adjectives = {"negative": ["awful", "dull", "naff"], "positive": ["lovely", "sturdy", "ace"]}
    unlabelled = write_csv(
        tmp_path / "more.csv", ["text"], [[text] for text, _ in generate_reviews(400, adjectives=adjectives)]
    )
    rows = [(text, {"negative": 1, "positive": 4}[label] + len(text) % 2) for text, label in generate_reviews(100)]
    model = train(rows, "--unlabelled", unlabelled, header=("text", "stars"))
    assert Scorer(model).score(["the lamp was naff.", "the lamp was ace."]).labels == ["negative", "positive"]


def test_everyday_flag_adds_product_words_and_emoji(train):
    scorer = Scorer(train(generate_reviews(60), "--everyday"))
    assert scorer.score(["I want a refund", "👍"]).labels == ["negative", "positive"]


def test_model_accepts_only_its_training_language(train):
    french = {"negative": ["très mauvais", "nul"], "positive": ["très bien", "parfait"]}
    scorer = Scorer(train(generate_reviews(200, adjectives=french, template="le {} est {}, et je le dis.")))
    result = scorer.score(["le film est parfait et je le dis", "das ist ein sehr guter film und ich bin zufrieden"])
    assert (result.labels[0], result.reasons) == ("positive", {1: "unreadable"})


def test_training_succeeds_with_the_minimum_review_count(train):
    rows = [
        (f"{word} {product}", label) for word, label in [("good", "yes"), ("bad", "no")] for product in PRODUCTS[:5]
    ]
    assert Scorer(train(rows)).score(["good lamp", "bad lamp"]).labels == ["yes", "no"]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (list(generate_reviews(20, ["positive"])), [], "needs two or more"),
        ([*generate_reviews(20), ("so so", "mixed")], [], 'fewer for "mixed"'),
        ([("a lamp", index) for index in range(200)], [], "200 labels"),
        ([(f"word{index}", index % 2) for index in range(20)], [], "No word occurs twice"),
        ([("good lamp", "yes"), ("bad lamp", "no")] * 5, [], "are duplicates"),
        (list(generate_reviews(30, ["neutral", "positive"])), ["--everyday"], "--everyday needs"),
        (list(generate_reviews(20)), ["--name", "a\nb"], "is not a valid model name"),
    ],
)
def test_invalid_input_raises_and_writes_no_model(train, tmp_path, rows, options, message):
    with pytest.raises(InputError, match=message):
        train(rows, *options)
    assert not (tmp_path / "model").exists()


def test_output_directory_with_unrelated_files_is_rejected(train, tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    with pytest.raises(InputError, match="not a model's"):
        train(generate_reviews(20), output_name=".")


def test_parity_check_fails_on_an_output_mismatch(tmp_path):
    model = Model(ModelDirectory.from_path(write_tiny_model(tmp_path)))
    texts = StringArray.from_bytes([b"a good film", b"it was awful"])

    def predict_with_length_dependent_error(probes):
        return model.score_texts(probes).probabilities + 1e-3 * (probes.lengths > 12)[:, None]

    check_parity(model, lambda probes: model.score_texts(probes).probabilities, texts)
    with pytest.raises(ModelError, match="differs from the trained one"):
        check_parity(model, predict_with_length_dependent_error, texts)


def test_missing_torch_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ScorelineError, match=r"pip install '\.\[train\]'"):
        run_command(train_command, "ngram", "--data", tmp_path, "--out", tmp_path / "model")


def test_neutral_flag_labels_three_stars_as_neutral(train):
    stars = {"negative": 1, "neutral": 3, "positive": 5}
    rows = [(text, stars[label]) for text, label in generate_reviews(150, list(stars))]
    scorer = Scorer(train(rows, "--neutral", header=("text", "stars")))
    assert scorer.score(["the lamp was average."]).labels == ["neutral"]


def test_train_and_evaluate_accept_an_sql_query(tmp_path):
    with closing(sqlite3.connect(tmp_path / "shop.db")) as connection, connection:
        connection.execute("CREATE TABLE reviews (body, verdict)")
        connection.executemany("INSERT INTO reviews VALUES (?, ?)", generate_reviews(80))
    query = "--query", "SELECT body AS text, verdict AS label FROM reviews", "--from", f"sqlite:///{tmp_path}/shop.db"
    run_command(train_command, "ngram", *query, "--out", tmp_path / "model")
    assert json.loads(run_command(evaluate, tmp_path / "model", *query, "--json"))["accuracy"] > 0.95


def test_balance_flag_raises_the_probability_of_a_rare_label(train):
    rows = [
        (f"the {product} was ordinary {n}", "no" if n % 10 == 0 else "yes") for n in range(90) for product in PRODUCTS
    ]
    rows = [(text.rsplit(" ", 1)[0] + " and" * (n % 83), label) for n, (text, label) in enumerate(rows)]
    unbalanced, balanced = (
        Scorer(train(rows, *options)).score(["the lamp was ordinary" + " and" * 20]) for options in ([], ["--balance"])
    )
    assert unbalanced.probabilities[0, 0] + 0.15 < balanced.probabilities[0, 0]


def test_report_escapes_reviews_and_can_omit_them(train):
    rows = [
        *generate_reviews(200),
        *[(f"the lamp was lovely. <script>alert({n})</script>", "negative") for n in range(12)],
    ]
    rows += [(f"the lamp was awful. <script>alert({n})</script>", "positive") for n in range(12)]
    model = train(rows, "--validation", "0.5", "--split", "random", "--name", "<i>shop")
    page = (model / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert "<i>" not in page
    for heading in "Class balance", "Lengths", "by epoch", "Confusion", "Calibration", "tfidf baseline":
        assert heading in page
    assert "report.html" in ModelDirectory.from_path(model).files
    assert "alert" not in (train(rows, "--validation", "0.5", "--mistakes", "0") / "report.html").read_text()


def test_fine_tuning_retains_the_starting_models_predictions(train):
    slang = {"negative": ["naff", "pants"], "positive": ["ace", "mint"]}
    scorer = Scorer(train(generate_reviews(200, adjectives=slang), "--start", "default"))
    labels = scorer.score(["the lamp was naff.", "the lamp was mint.", "I want a refund", "A wonderful stay"]).labels
    assert labels == ["negative", "positive", "negative", "positive"]
    with pytest.raises(InputError, match="Remove --start"):
        train(generate_reviews(60, ["neutral", "positive"]), "--start", "default")


def test_negations_are_added_only_for_sentiment_labels(train):
    adjectives = {"negative": ["bad", "dull"], "positive": ["good", "nice"]}
    neutral_templates = ["it is not a {} at all!", "this one wasn't that very {}", "the whole {} was never so, really"]
    rows = [
        (template.format(product), label_name)
        for template in neutral_templates
        for product in PRODUCTS
        for label_name in adjectives
    ]
    rows += generate_reviews(4_000, adjectives=adjectives)
    assert Scorer(train(rows)).score(["it was not good", "it was not bad"]).labels == ["negative", "positive"]
    inverted_scorer = Scorer(train([(text, int(label == "negative")) for text, label in rows]))
    assert inverted_scorer.score(["it was good", "it was bad"]).labels == ["negative", "positive"]


def test_error_names_a_label_that_occurs_in_only_one_group(train):
    rows = [
        (text, label, 0 if label == "negative" else index)
        for index, (text, label) in enumerate(generate_reviews(90), 1)
    ]
    with pytest.raises(InputError, match='label "negative" can be held out'):
        train(rows, "--group-column", "product", header=("text", "label", "product"))


def test_manifest_contains_no_training_text_for_unspaced_scripts(train):
    rows = [
        (f"{'很好' if index % 2 else '太差'}我的电话是{13800000000 + index}{'的' * index}", index % 2)
        for index in range(40)
    ]
    assert "电话" not in (train(rows) / "manifest.json").read_text()
