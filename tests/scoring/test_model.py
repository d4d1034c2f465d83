import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from scoreline.scoring.model import Model
from scoreline.scoring.model_directory import DEFAULT_MODEL_DIRECTORY, ModelDirectory
from scoreline.scoring.word_inputs import group_by_length
from scoreline.validation import validate_reviews
from tests.tiny_models import ALL_WORDS, write_faulty_model, write_tiny_model, write_tiny_ngram_model

hypothesis_settings = settings(derandomize=True, deadline=None, database=None, max_examples=40)
words = st.sampled_from([*ALL_WORDS, "zzz", ".", "<br>", "👍"])
texts = st.builds(
    lambda word_list, repeat_count: " ".join(word_list * repeat_count),
    st.lists(words, max_size=12),
    st.sampled_from([1, 1, 9]),
)
MODEL_FACTORIES = {
    "default": lambda path: DEFAULT_MODEL_DIRECTORY,
    "padded": lambda path: write_tiny_model(path, max_tokens=50),
    "three labels": lambda path: write_tiny_ngram_model(path, labels=["low", "middle", "high"]),
}


def load_model(path) -> Model:
    return Model(ModelDirectory.from_path(path))


def score_reviews(model: Model, reviews):
    return model.score_reviews(validate_reviews(reviews))


@pytest.fixture(scope="module", params=MODEL_FACTORIES)
def model(request, tmp_path_factory):
    return load_model(MODEL_FACTORIES[request.param](tmp_path_factory.mktemp("model")))


@hypothesis_settings
@given(batch=st.lists(texts, min_size=1, max_size=12))
def test_scores_are_independent_of_the_batch(model, batch):
    batch_scores = score_reviews(model, batch)
    for row, text in enumerate(batch):
        single_scores = score_reviews(model, [text])
        np.testing.assert_allclose(batch_scores.probabilities[row], single_scores.probabilities[0], rtol=0, atol=1e-6)
        assert batch_scores.rejections.get(row) == single_scores.rejections.get(0)
        assert batch_scores.truncated[row] == single_scores.truncated[0]


def test_row_order_is_preserved_across_chunks_and_threads(model):
    distinct_reviews = ["good film", "", "the film was awful " * 300, None, "zzzqq", "it is fine"]
    order = np.random.default_rng(0).integers(len(distinct_reviews), size=6_000)
    expected = score_reviews(model, distinct_reviews)
    with ThreadPoolExecutor(2) as pool:
        for actual in pool.map(lambda _: score_reviews(model, [distinct_reviews[index] for index in order]), range(2)):
            np.testing.assert_allclose(actual.probabilities, expected.probabilities[order], rtol=0, atol=1e-6)
            assert [actual.rejections.get(row) for row in range(len(order))] == list(
                map(expected.rejections.get, order)
            )


def test_each_invalid_review_is_rejected_individually(model):
    reviews = ["good", None, "x" * 1_000_001, {"text": "good", "id": "a\0"}, " ", "zzzqq", "bad \ud83d\0 film"]
    scores = pickle.loads(pickle.dumps(score_reviews(model, reviews)))
    reasons = {row: rejection.reason for row, rejection in scores.rejections.items()}
    assert reasons == {1: "invalid", 2: "too_long", 3: "invalid", 4: "empty", 5: "unreadable"}
    assert scores.probabilities.dtype == np.float32
    assert np.isnan(scores.probabilities[1:6]).all()
    np.testing.assert_allclose(scores.probabilities[[0, 6]].sum(axis=1), 1, atol=1e-6)


def test_title_is_prepended_to_the_text(model):
    titled, joined, untitled = score_reviews(
        model, [{"title": "awful", "text": "film"}, "awful film", "film"]
    ).probabilities
    assert titled.tolist() == joined.tolist() != untitled.tolist()


def test_an_empty_batch_returns_empty_scores(model: Model):
    assert score_reviews(model, []).probabilities.shape == (0, len(model.directory.manifest.labels))


def test_memory_is_released_after_scoring_large_reviews(model: Model):
    reviews = validate_reviews([" ".join(f"a!{number}" for number in range(120_000))] * 20)
    rss_before = psutil.Process().memory_info().rss
    model.score_reviews(reviews)
    assert psutil.Process().memory_info().rss - rss_before < 40e6


@pytest.mark.parametrize(("keep", "label"), [("start", 1), ("end", 0)])
def test_truncated_text_is_flagged(tmp_path, keep, label):
    scores = score_reviews(
        load_model(write_tiny_model(tmp_path, max_tokens=2, keep=keep)), ["good great bad awful", "good film", "zz z z"]
    )
    assert scores.truncated.tolist() == [True, False, False]
    assert scores.probabilities[0].argmax() == label


@hypothesis_settings
@given(st.lists(st.integers(0, 300), max_size=60))
def test_length_groups_contain_each_text_once_with_bounded_padding(lengths):
    lengths = np.array(lengths, np.int64)
    groups = list(group_by_length(lengths, token_budget=256))
    assert sorted(row for group in groups for row in group) == list(range(len(lengths)))
    for group in groups:
        padded_size = len(group) * lengths[group].max()
        assert len(group) == 1 or padded_size <= min(256, 2 * lengths[group].sum())


def test_an_inference_error_propagates_and_leaves_the_model_usable(tmp_path):
    model = load_model(write_faulty_model(tmp_path, "error"))
    expected = score_reviews(model, ["good", "awful"])
    # Not wrapped in ModelError or DeviceError: the worker isolates the review only for other exception types.
    with pytest.raises(InvalidArgument, match="out of data bounds"):
        score_reviews(model, ["good", "kaboom"])
    model.check_samples()
    actual = score_reviews(model, ["good", "awful"])
    assert actual.rejections == {}
    assert actual.probabilities.argmax(axis=1).tolist() == [1, 0]
    np.testing.assert_array_equal(actual.probabilities, expected.probabilities)


def test_the_hanging_model_hangs_only_on_its_trigger_word(tmp_path):
    code = "import scoreline, sys; s = scoreline.Scorer(sys.argv[1]); print(s.score('good').labels); s.score('kaboom')"
    command = [sys.executable, "-uc", code, write_faulty_model(tmp_path, "hang")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "['positive']\n"
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.5)
        finally:
            process.kill()
