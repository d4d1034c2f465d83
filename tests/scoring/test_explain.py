import json

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from scoreline import Scorer
from scoreline.cli.predict import predict
from scoreline.scoring.model import Model
from scoreline.scoring.model_directory import ModelDirectory
from scoreline_training.export.model_writer import amend_manifest
from tests.tiny_models import write_tiny_model


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    return Scorer(write_tiny_model(tmp_path_factory.mktemp("model")))


def test_supporting_words_have_positive_weight_and_opposing_words_negative(scorer: Scorer):
    explanation = scorer.explain("The film was GREAT, great and a<br />bad review")
    first, second = explanation.get_top_words(2)
    assert (explanation.label, first.text, second.text) == ("positive", "great", "bad")
    assert first.weight > 0 > second.weight


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(st.text(st.characters() | st.sampled_from("\ud83d\0\n_'’<&"), max_size=20))
def test_parts_concatenate_to_the_input_text(scorer, text):
    for input_text in text, f"good {text}":
        assert "".join(part.text for part in scorer.explain(input_text).parts) == input_text


def test_a_slow_model_scores_a_bounded_number_of_masked_texts(tmp_path, monkeypatch):
    scorer = Scorer(amend_manifest(ModelDirectory.from_path(write_tiny_model(tmp_path)), bytes_per_second=5_000))
    batch_sizes, score_texts = [], Model.score_texts
    monkeypatch.setattr(
        Model, "score_texts", lambda self, texts: batch_sizes.append(len(texts)) or score_texts(self, texts)
    )
    explanation = scorer.explain(" ".join(f"w{number}" for number in range(300)) + " awful")
    assert sum(batch_sizes) < 15
    assert max(explanation.parts, key=lambda part: part.weight).weight == explanation.parts[-1].weight > 0


def test_predict_explain_prints_the_top_words():
    output = CliRunner().invoke(predict, ["--explain", "--json", "It arrived broken", ""]).stdout
    scored, rejected = map(json.loads, output.splitlines())
    assert (scored["words"][0]["text"], rejected["words"]) == ("broken", [])
