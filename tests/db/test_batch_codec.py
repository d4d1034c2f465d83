"""The stored batch format, and splitting input into batches."""

from itertools import takewhile

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from scoreline.ingest.batching import (
    BATCH_BYTES,
    BatchSplitter,
    compute_batch_limit,
    compute_cumulative_costs,
    compute_total_cost,
    validate_in_chunks,
)
from scoreline.validation import validate_reviews
from scoreline_schema.batch_codec import compute_digest, decode_batch, encode_batch
from scoreline_schema.review import Reviews
from tests.db_helpers import generate_random_reviews

TEXTS = st.text(st.characters(), max_size=20)
OPTIONAL_FIELDS = {
    "id": TEXTS | st.integers(),
    "title": TEXTS,
    "version": st.integers(),
    "metadata": st.dictionaries(TEXTS, TEXTS),
}
REVIEW_LISTS = st.lists(
    st.none() | TEXTS | st.fixed_dictionaries({"text": TEXTS}, optional=OPTIONAL_FIELDS), max_size=30
)


def list_columns(validated):
    return [column.tolist() for column in validated.columns]


@given(REVIEW_LISTS)
def test_pack_and_unpack_round_trip(inputs):
    validated = validate_reviews(inputs)
    positions = np.arange(len(validated)) * 2**33
    head, body = encode_batch(positions, validated)
    assert list_columns(decode_batch(head, body)[1]) == list_columns(validated)
    assert decode_batch(head)[0].tolist() == positions.tolist()
    assert list_columns(decode_batch(head)[1])[1:] == list_columns(validated)[1:]


@given(REVIEW_LISTS)
def test_validation_of_a_review_is_independent_of_its_batch(inputs):
    individually_validated = Reviews.concatenate(
        [validate_reviews([]), *(validate_reviews([review]) for review in inputs)]
    )
    assert list_columns(individually_validated) == list_columns(validate_reviews(inputs))
    assert compute_digest(individually_validated) == compute_digest(validate_reviews(inputs))


@given(REVIEW_LISTS, st.integers(1, 7), st.integers(1, 3_000))
def test_splitting_keeps_every_review_in_order(inputs, step, limit):
    chunks = (validate_reviews(inputs[start : start + step]) for start in range(0, len(inputs), step))
    splitter, batches = BatchSplitter(chunks, limit), [validate_reviews([])]
    while batch := splitter.read_batch():
        assert compute_cumulative_costs(batch)[-2] <= limit
        batches.append(batch)
    assert splitter.exhausted
    assert list_columns(Reviews.concatenate(batches)) == list_columns(validate_reviews(inputs))


def test_chunk_size_counts_metadata_bytes():
    reviews = ({"text": "good", "metadata": {"notes": "x" * 50_000}} for _ in range(1_000))
    assert max(chunk.offsets[-1] for chunk in validate_in_chunks(reviews)) < BATCH_BYTES


def test_batch_size_depends_on_text_length_and_model_throughput():
    def get_first_batch_size(words, bytes_per_second):
        return len(
            BatchSplitter(
                validate_in_chunks(generate_random_reviews(12_000, words=words)), compute_batch_limit(bytes_per_second)
            ).read_batch()
        )

    assert get_first_batch_size(5, 1e9) > 4 * get_first_batch_size(400, 1e9) > 100 * get_first_batch_size(400, 20_000)
    assert compute_batch_limit(1e12) == BATCH_BYTES


def test_batch_size_grows_only_in_a_long_input():
    chunk = validate_reviews(["x" * 600] * 5)
    sizes = list(
        map(compute_total_cost, takewhile(len, iter(BatchSplitter([chunk] * 200, 10_000, 40_000).read_batch, None)))
    )
    assert sum(sizes) == 200 * compute_total_cost(chunk)
    assert max(sizes[:4]) <= 10_000
    assert 25_000 < max(sizes) <= 40_000


def test_packing_compresses_english_to_about_half():
    validated = validate_reviews(generate_random_reviews(5_000))
    assert 0.3 < len(encode_batch(np.arange(5_000), validated)[1]) / len(validated.texts.data) < 0.7
