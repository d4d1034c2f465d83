import html
import re
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scoreline.scoring import tokenizer_kernels
from scoreline.scoring.normalization import TextNormalizer
from scoreline_schema.string_array import StringArray

hypothesis_settings = settings(derandomize=True, deadline=None, database=None, max_examples=200)
MARKUP = ["<", ">", "&", ";", "#", "x", "/", "=", "!", "amp", "lt", "b", "br", " ", "3", ":", ")", "é", "👍", "\0", "'"]
markup = st.lists(st.sampled_from(MARKUP), max_size=12).map("".join)


def compute_keys(text):
    return TextNormalizer.create_default().tokenize_texts(StringArray.from_bytes([text.encode()])).keys.tolist()


@pytest.mark.parametrize(
    ("text", "normalized"),
    [
        ("Good<br />film", "good film"),
        ("<P CLASS='x'>good</P><div\nid=a>film</div>", "good film"),
        ('<a href="http://example.com/?a=1&b=2">good</a> film', "good film"),
        ("won<b>der</b>ful", "wonderful"),
        ("good<!-- a note -->film<o:p></o:p>", "good film"),
        ("good&lt;br /&gt;film", "good film"),
        ("fish &amp; chips &AMP; peas", "fish & chips & peas"),
        ("&#34;good&quot;&nbsp;&#x1F44D;&#128077;", '"good" 👍👍'),
        ("it&amp;#39;s &Eacute;t&eacute;", "it's été"),
        ("don’t don‘t don`t don\x92t don&rsquo;t don&#146;t", "don't " * 6),
        ("“good” — yes…", '"good" - yes.'),
        ("CAFÉ cafe\u0301 STRASSE GROẞ", "café café straße groß"),
        ("ХОРОШО ΟΔΟΣ İYİ", "хорошо οδος iyi"),
        ("ＧＯＯＤ 𝐠𝐨𝐨𝐝 ﬁne", "good good fine"),
        ("good\0film\t\r\n\u00a0\ufffd", "good film"),
        ("\ufeffgo\u200bo\u00add", "good"),
        ("👍🏽 ❤️", "👍 ❤"),
        (":) :-(", "🙂 🙁"),
    ],
)
def test_equivalent_spellings_have_the_same_keys(text, normalized):
    assert compute_keys(text) == compute_keys(normalized) != []


@pytest.mark.parametrize(
    "text",
    [
        "i <3 it and 5>4",
        "a < b and c > d",
        "price<value but quality>cost",
        "<<wow",
        "<>",
        "open <b",
        "R&D; AT&T &nope;",
    ],
)
def test_brackets_and_ampersands_outside_markup_are_preserved(text):
    assert compute_keys(text) == compute_keys(re.sub("([<>&])", r" \1 ", text))


def test_words_punctuation_and_unspaced_scripts_are_separate_tokens():
    assert compute_keys("gr8!!👍ok,好吃") == [
        key for part in ["gr8", *"!!👍", "ok", *",好吃"] for key in compute_keys(part)
    ]
    assert len(compute_keys("gr8!!👍ok,好吃")) == 8
    assert compute_keys("ab") != compute_keys("モ")  # its code point equals the key of "ab"


@hypothesis_settings
@given(st.text("abcXYZ019 \n.,!-", max_size=60))
def test_ascii_tokenization_matches_a_regular_expression(text):
    tokens = re.findall(r"\w+|\S", text.lower())
    assert compute_keys(text) == [
        tokenizer_kernels.compute_key(token) % 2**64 if token.isalnum() else compute_keys(token)[0] for token in tokens
    ]


@hypothesis_settings
@given(st.text(max_size=30) | markup)
def test_keys_are_invariant_to_case_and_html_escaping(text):
    assert compute_keys(text.upper()) == compute_keys(text.lower()) == compute_keys(text)
    assert compute_keys(html.escape(text)) == compute_keys(text)


def test_every_cased_letter_has_the_same_key_in_both_cases():
    letters = [letter for letter in map(chr, range(0x20000)) if letter.upper() != letter.lower()]
    text = " ".join(f"a{letter}z" for letter in letters)
    assert compute_keys(text.upper()) == compute_keys(text.lower()) == compute_keys(text)


@hypothesis_settings
@given(st.lists(markup.map(str.encode) | st.binary(max_size=8), max_size=6))
def test_tokenization_does_not_cross_text_boundaries(texts):
    normalizer = TextNormalizer.create_default()
    batch_keys = normalizer.tokenize_texts(StringArray.from_bytes(texts))
    for row, text in enumerate(texts):
        row_keys = batch_keys.keys[batch_keys.offsets[row] : batch_keys.offsets[row + 1]]
        assert row_keys.tolist() == normalizer.tokenize_texts(StringArray.from_bytes([text])).keys.tolist()


@pytest.mark.parametrize(
    "unit", ["<", "<a ", "<a b=", "<!--", "&", "&#", "&amp", "amp;", "&lt;a ", "a", "!", ":-", "'"]
)
def test_a_megabyte_of_pathological_text_takes_linear_time(scorer, unit):
    text = "<a &" + unit * (999_000 // len(unit))
    start = time.process_time()
    scorer.score([text])
    assert time.process_time() - start < 1  # quadratic would take minutes


def test_lookup_table_finds_each_key_and_no_other():
    rng = np.random.default_rng(0)
    keys = rng.permutation(np.unique(rng.integers(1, 2**40, 20_000, np.uint64)))
    table = tokenizer_kernels.build_lookup_table(keys[:10_000], np.arange(1, 10_001))
    ids, totals = np.empty(len(keys), np.int32), np.empty(1, np.int64)
    tokenizer_kernels.look_up_keys(keys, np.array([0, len(keys)]), table, np.ones(10_001, np.int64), ids, totals)
    assert ids.tolist() == [*range(1, 10_001)] + [0] * (len(keys) - 10_000)
