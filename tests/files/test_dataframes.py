import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from scoreline.errors import InputError
from scoreline.files.columns import ColumnOptions
from scoreline.files.dataframes import is_dataframe, read_dataframe_reviews
from tests.files.review_values import extract_field, format_rejections

DATAFRAME_FACTORIES = [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch]


@pytest.mark.parametrize("create_dataframe", DATAFRAME_FACTORIES)
def test_every_dataframe_type_yields_same_reviews(create_dataframe):
    dataframe = create_dataframe({"ID": [0, 1, 2, 3], "Review": ["cut", "Good", None, "Café"], "stars": [1, 5, 3, 4]})[
        1:
    ]
    reviews = list(read_dataframe_reviews(dataframe, ColumnOptions(keep=["stars"])))
    assert is_dataframe(dataframe)
    assert (format_rejections(extract_field(reviews)), extract_field(reviews, "ids")) == (
        ["Good", "<invalid>", "Café"],
        ["1", "2", "3"],
    )
    assert extract_field(reviews, "metadata") == [{"stars": 5}, {"stars": 3}, {"stars": 4}]


@pytest.mark.parametrize("create_dataframe", DATAFRAME_FACTORIES)
def test_large_dataframe_is_read_in_multiple_chunks(create_dataframe):
    texts = [f"{i:01000}x" for i in range(5_000)]
    reviews = list(read_dataframe_reviews(create_dataframe({"text": texts})))
    assert len(reviews) > 1
    assert extract_field(reviews) == texts


@pytest.mark.parametrize("create_dataframe", DATAFRAME_FACTORIES)
def test_missing_column_raises_before_iteration_for_empty_dataframe(create_dataframe):
    assert list(read_dataframe_reviews(create_dataframe({"text": ["a"]})[:0])) == []
    with pytest.raises(InputError, match='Its columns are "x"'):
        read_dataframe_reviews(create_dataframe({"x": ["a"]})[:0])


def test_non_text_pandas_values_reject_only_their_rows():
    mixed_values = ["a", 5, float("nan"), pd.NA, ["x"], "half \ud83d", b"raw"]
    dataframe = pd.DataFrame({"text": pd.Series(mixed_values, dtype=object), "unused": [1j] * 7})
    assert format_rejections(extract_field(read_dataframe_reviews(dataframe))) == [
        "a",
        *["<invalid>"] * 4,
        "half \ufffd",
        "<invalid>",
    ]


def test_pandas_index_and_extension_types_are_converted():
    dataframe = pd.DataFrame(
        {
            "id": [1.0, None],
            "text": pd.Categorical(["a", "b"]),
            "day": pd.to_datetime(["2026-03-01", None]),
            "n": pd.array([None, 2], "Int64"),
        }
    ).set_index("id")
    reviews = list(read_dataframe_reviews(dataframe, ColumnOptions(keep=["day", "n"])))
    assert (extract_field(reviews), extract_field(reviews, "ids")) == (["a", "b"], ["1", ""])
    assert extract_field(reviews, "metadata") == [{"day": "2026-03-01T00:00:00", "n": None}, {"day": None, "n": 2}]


def test_other_types_are_not_dataframes():
    assert not any(map(is_dataframe, [[], {"text": ["a"]}, "text", pd.Series(["a"])]))
