from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scoreline import Scorer
from scoreline.errors import DeviceError
from scoreline.scoring import tokenizer_kernels
from scoreline.scoring.normalization import TextNormalizer
from scoreline.scoring.onnx_model import OnnxModel
from scoreline.scoring.vocabulary import Vocabulary
from scoreline.scoring.word_inputs import FIRST_WORD_ID, START_ID, UNKNOWN_ID, WordLayout
from scoreline_schema.manifest import BagTokenizer, WordTokenizer
from scoreline_schema.string_array import StringArray
from tests.tiny_models import build_tiny_vocabulary, write_tiny_model

hypothesis_settings = settings(derandomize=True, deadline=None, database=None, max_examples=60)
batches = st.lists(st.lists(st.integers(0, 6), max_size=9), min_size=1, max_size=5)
BIGRAMS = [(1, 2), (2, 2), (4, 1)]
CASED_NORMALIZER = TextNormalizer.create_default().copy_with_case_markers()


def build_padded_inputs(layout: WordLayout, texts, pad_left=False):
    offsets = np.cumsum([0, *map(len, texts)])
    inputs = layout.build_inputs(np.array([word for text in texts for word in text], np.int32), offsets)
    return inputs.pad_rows(np.arange(len(texts)), 20, pad_left)


def compute_keys(normalizer: TextNormalizer, text):
    return normalizer.tokenize_texts(StringArray.from_bytes([text.encode()])).keys.tolist()


@hypothesis_settings
@given(batches, st.sampled_from(["start", "end"]), st.booleans())
def test_a_sequence_is_prefixed_truncated_and_padded(texts, keep, pad_left):
    layout = WordLayout(
        WordTokenizer(rules=tokenizer_kernels.RULES_VERSION, words=4, max_tokens=5, keep=keep), build_tiny_vocabulary()
    )
    for text, ids, counts in zip(texts, *build_padded_inputs(layout, texts, pad_left), strict=True):
        expected_ids = [START_ID] + [
            UNKNOWN_ID + word * (word <= 4) for word in (text[:5] if keep == "start" else text[-5:])
        ]
        padding = [0] * (20 - len(expected_ids))
        assert ids.tolist() == (padding + expected_ids if pad_left else expected_ids + padding)
        assert counts.tolist() == (ids > 0).tolist()


@hypothesis_settings
@given(batches)
def test_a_bag_counts_only_the_words_and_bigrams_of_its_text(texts):
    base_vocabulary = build_tiny_vocabulary()
    bigram_keys = np.array([first << 32 | second for first, second in BIGRAMS], np.uint64)
    vocabulary = Vocabulary(
        base_vocabulary.normalizer,
        base_vocabulary.keys,
        base_vocabulary.token_flags,
        base_vocabulary.language_weights,
        0,
        bigram_keys,
    )
    layout = WordLayout(
        BagTokenizer(rules=tokenizer_kernels.RULES_VERSION, words=4, max_tokens=6, keep="end"), vocabulary
    )
    for text, ids, counts in zip(texts, *build_padded_inputs(layout, texts), strict=True):
        expected = Counter(UNKNOWN_ID + word for word in text[-6:] if 0 < word <= 4)
        expected += Counter(
            FIRST_WORD_ID + 4 + BIGRAMS.index(bigram) for bigram in pairwise(text[-6:]) if bigram in BIGRAMS
        )
        assert dict(zip(ids[ids > 0].tolist(), counts[ids > 0].tolist(), strict=True)) == expected


def test_case_markers_precede_capitalized_words_and_apostrophes_split_words():
    it, s, so, good = map(tokenizer_kernels.compute_key, ["it", "'s", "so", "good"])
    assert compute_keys(CASED_NORMALIZER, "It’s <b>SO</b> 'good'") == [
        tokenizer_kernels.CAPITALIZED_KEY,
        it,
        s,
        tokenizer_kernels.ALL_CAPITALS_KEY,
        so,
        good,
    ]


@hypothesis_settings
@given(st.text("aBÉß1 .<>&;#:)👍的", max_size=30))
def test_case_markers_are_the_only_difference_without_apostrophes(text):
    unmarked = [
        key
        for key in compute_keys(CASED_NORMALIZER, text)
        if key not in (tokenizer_kernels.CAPITALIZED_KEY, tokenizer_kernels.ALL_CAPITALS_KEY)
    ]
    assert unmarked == compute_keys(TextNormalizer.create_default(), text)


@pytest.mark.parametrize(
    "message",
    [
        "bfc_arena.cc:376 Failed to allocate memory for requested buffer of size 1048576",
        "CUBLAS failure 3: the resource allocation failed",
        "CUDNN failure 4002: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    ],
)
@pytest.mark.parametrize("token_capacity", [300, 0])
def test_out_of_memory_halves_the_token_budget_and_rejects_no_review(tmp_path, monkeypatch, token_capacity, message):
    scorer, texts = Scorer(write_tiny_model(tmp_path), "cpu"), ["a good film " * 10, "it was awful " * 11] * 50
    expected, run = scorer.score(texts).probabilities, OnnxModel._run_session

    def run_with_memory_limit(self, inputs):
        if inputs["input_ids"].size > token_capacity:
            raise RuntimeError(message)
        return run(self, inputs)

    monkeypatch.setattr(OnnxModel, "_run_session", run_with_memory_limit)
    if token_capacity:
        np.testing.assert_allclose(scorer.score(texts).probabilities, expected, atol=1e-6)
    else:
        with pytest.raises(DeviceError, match="out of memory"):
            scorer.score(texts)
