"""The WordPiece kernels and window splitting, against the `tokenizers` library."""

import string

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from scoreline.scoring import packing
from scoreline.scoring.subword_encoder import SubwordEncoder
from scoreline.scoring.tokenizer_kernels import RULES_VERSION
from scoreline.scoring.wordpiece import TokenSequences
from scoreline_schema.manifest import SubwordTokenizer
from scoreline_schema.string_array import StringArray

SUBWORDS = [
    "[UNK]",
    "[CLS]",
    "[SEP]",
    *"abcA1#.[]é中",
    "ab",
    "abc",
    "Ab",
    "sep",
    "##a",
    "##b",
    "##bc",
    "##1",
    "##é",
    "##",
]
SETTINGS = SubwordTokenizer(rules=RULES_VERSION, window=16, prefix=[1], suffix=[2], pad=0, unknown=0)
FRAGMENTS = [
    *"aabbcAB1é中’ \t\n\r\x00\x0b\x1f\x7f\xa0\u0301\ufffd👍",
    *string.punctuation,
    "  ",
    "[SEP]",
    "##a",
    "a" * 12,
]
TEXT_LISTS = st.lists(st.lists(st.sampled_from(FRAGMENTS) | st.characters(codec="utf-8"), max_size=60).map("".join))
VARIANTS = {
    "uncased": lambda tokenizer: None,
    "cased": lambda tokenizer: setattr(tokenizer, "normalizer", normalizers.BertNormalizer(lowercase=False)),
    "uncleaned": lambda tokenizer: setattr(tokenizer, "normalizer", normalizers.BertNormalizer(clean_text=False)),
    "added token": lambda tokenizer: tokenizer.add_tokens(["a b"]),
    "other pre-tokenizer": lambda tokenizer: setattr(tokenizer, "pre_tokenizer", pre_tokenizers.WhitespaceSplit()),
}


@pytest.fixture(scope="module", params=VARIANTS)
def encoders(request, tmp_path_factory):
    vocabulary = {subword: token_id for token_id, subword in enumerate(SUBWORDS)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]", max_input_chars_per_word=12))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens(SUBWORDS[:3])
    VARIANTS[request.param](tokenizer)
    directory = tmp_path_factory.mktemp("tokenizer")
    tokenizer.save(str(directory / SETTINGS.subwords))
    tokenizer.encode_special_tokens = True
    return SubwordEncoder(SETTINGS, directory, thread_count=3), tokenizer


def assert_ids_match_library(encoders, texts):
    encoder, tokenizer = encoders
    actual = [ids.tolist() for ids in encoder.encode_texts(StringArray.from_texts(texts)).tolist()]
    assert actual == [tokenizer.encode(text).ids for text in texts]


@given(TEXT_LISTS)
def test_ids_match_the_library(encoders, texts):
    assert_ids_match_library(encoders, texts)


def test_ids_keep_their_order_across_threads(encoders):
    assert_ids_match_library(encoders, [f"{'abé ' * (index % 50)}a b {'c' * (index % 3)}" for index in range(1_500)])


@given(TEXT_LISTS)
def test_windows_split_all_ids_evenly(encoders, texts):
    encoder, tokenizer = encoders
    texts = ["excluded abc", "?", *(f"abc {text}" for text in texts)]
    windows, window_counts = encoder.encode_windows(StringArray.from_texts(texts), excluded_rows=[0])
    assert window_counts[:2].tolist() == [0, 0]
    remaining = iter(windows.tolist())
    for text, window_count in zip(texts[2:], window_counts[2:], strict=True):
        expected, parts = tokenizer.encode(text).ids, [next(remaining).tolist() for _ in range(window_count)]
        assert window_count == -(-len(expected) // 14)
        assert {(part[0], part[-1]) for part in parts} == {(1, 2)}
        assert [token_id for part in parts for token_id in part[1:-1]] == expected
        assert np.ptp(list(map(len, parts))) <= 1
    assert next(remaining, None) is None


@pytest.mark.parametrize(("max_length", "window_count"), [(3, 2_500), (512, 300), (20_000, 5)])
def test_packed_runs_have_one_shape_and_contain_each_window_once(max_length, window_count):
    rng = np.random.default_rng(0)
    offsets = np.r_[0, np.r_[max_length, rng.integers(1, max_length + 1, window_count)].cumsum()]
    windows, actual = TokenSequences(rng.integers(1, 99, offsets[-1], np.int32), offsets), []
    for rows, inputs in packing.pack_windows(windows, max_length):
        assert len(inputs["input_ids"]) == inputs["window_offsets"][-1] == max(packing.TOKENS_PER_RUN, max_length)
        assert len(inputs["first_token_indices"]) == packing.WINDOWS_PER_RUN
        assert rows.start == len(actual)
        assert inputs["position_ids"].max() < max_length
        padded_indices = inputs["padded_indices"]
        assert sorted(padded_indices.flat) == list(range(padded_indices.size))
        assert (
            padded_indices.flat[: len(inputs["input_ids"])] % padded_indices.shape[1] == inputs["position_ids"]
        ).all()
        actual += TokenSequences(inputs["input_ids"], inputs["window_offsets"]).tolist()[: rows.stop - rows.start]
    assert [ids.tolist() for ids in actual] == [ids.tolist() for ids in windows.tolist()]
