import json
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from scoreline.errors import InputError
from scoreline.files import input_stream
from tests.files.review_values import format_rejections, read_field

REVIEWS = [{"id": 1, "text": "Good, [really]"}, {"id": "b", "text": "Bad\n"}]
JSON_LINES = "".join(json.dumps(review) + "\n" for review in REVIEWS)
CONTENT_BY_FILENAME = {
    "lines.jsonl": JSON_LINES,
    "windows.ndjson": "\ufeff" + JSON_LINES.replace("}\n", "}\r\n\r\n"),
    "list.jsonl": json.dumps(REVIEWS, indent=2),
    "list.json": json.dumps(REVIEWS),
    "lines.json": JSON_LINES,
    "wrapped.json": json.dumps({"count": 2, "tags": ["x"], "reviews": REVIEWS, "next": None}) + "\n",
    "wrapped-unknown-key.json": json.dumps({"kettles": REVIEWS}),
    "concatenated.json": "\n".join(json.dumps(review, indent=1) for review in REVIEWS),
    "no-suffix": JSON_LINES,
}


@pytest.mark.parametrize("name", CONTENT_BY_FILENAME)
def test_every_json_layout_yields_same_reviews(write_file, name):
    path = write_file(name, CONTENT_BY_FILENAME[name])
    assert (read_field(path), read_field(path, "ids")) == (["Good, [really]", "Bad\n"], ["1", "b"])


def test_invalid_line_rejects_only_its_review(write_file):
    lines = ['{"text": "secret', '"bare"', "[1]", '{"text": 5}', "{}", r'{"text": "a\ud83d", "x": NaN}', "[" * 9_999]
    texts = read_field(write_file("r.jsonl", "\n".join([*lines, '{"text": "ok"}'])))
    assert format_rejections(texts) == ["<invalid>", "bare", *["<invalid>"] * 3, "a\ufffd", "<invalid>", "ok"]
    assert texts[0].detail == "line 1 is not valid JSON"


def test_nonstandard_value_in_document_does_not_fail_other_reviews(write_file, both_parsers):
    records = [
        '{"text": "a", "rating": NaN}',
        '{"text": "b\tc"}',
        r'{"text": "d\ude00"}',
        r'{"text": "e\ud83d\u0041"}',
        f'{{"text": "f", "id": {10**30}}}',
        "7",
    ]
    path = write_file("r.json", f"[{', '.join(records)}]")
    assert format_rejections(read_field(path)) == ["a", "b\tc", "d\ufffd", "e\ufffdA", "f", "<invalid>"]
    assert read_field(path, "ids")[4] == str(10**30)


def test_kept_keys_are_merged_into_metadata(write_file):
    path = write_file("r.jsonl", '{"text":"a","n":"1","metadata":{"p":[1]}}\n{"text":"b"}\n{"text":"c","metadata":7}\n')
    assert read_field(path, "metadata")[:2] == [{"p": [1]}, None]
    assert read_field(path, "metadata", keep=["n"])[:2] == [{"p": [1], "n": "1"}, {"n": None}]
    assert format_rejections(read_field(path, keep=["n"])) == ["a", "b", "<invalid>"]


def test_id_and_metadata_may_first_appear_in_later_chunk(write_file, both_parsers):
    path = write_file("r.jsonl", '{"text": "a"}\n' * 100 + '{"text": "b", "id": "late", "metadata": {"n": 1}}\n')
    assert (read_field(path, "ids")[-2:], read_field(path, "metadata")[-2:]) == (["", "late"], [None, {"n": 1}])


@pytest.mark.parametrize("invalid_ending", ['{"text": oops}]', '{"text": "cut', '{"text": "a"}'])
def test_document_syntax_error_has_line_number(write_file, both_parsers, invalid_ending):
    with pytest.raises(InputError, match=r"Line 102 of .* is not valid JSON"):
        read_field(write_file("r.json", "[\n" + '{"text": "a"},\n' * 100 + invalid_ending))


@pytest.mark.parametrize("name", ["r.jsonl", "r.json"])
def test_non_utf8_file_requires_encoding_option(write_file, name):
    path = write_file(name, '{"text": "café"}'.encode("cp1252"))
    with pytest.raises(InputError, match="--encoding"):
        read_field(path)
    assert read_field(path, encoding="cp1252") == ["café"]


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.text('a,"\\\n]}é\u2028\0'), min_size=1, max_size=20), st.integers(4, 60), st.booleans())
def test_text_round_trips_at_any_block_size(write_file, texts, block_bytes, as_lines):
    reviews = [json.dumps({"n": 123456.5, "text": text}, ensure_ascii=False) for text in texts]
    path = write_file("r.jsonl", "\n".join(reviews)) if as_lines else write_file("r.json", f"[{' , '.join(reviews)}]")
    with patch.object(input_stream, "CHUNK_BYTES", block_bytes):
        assert read_field(path) == texts
