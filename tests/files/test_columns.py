import pytest

from scoreline.errors import InputError
from scoreline.files.columns import ColumnOptions, Columns, deduplicate_names
from scoreline.files.rows import RowChunk
from tests.files.review_values import extract_field


def resolve_row_columns(row, **options) -> Columns:
    return RowChunk.from_values(list(row), [list(row.values())]).choose_columns(ColumnOptions(**options), "r.csv")


@pytest.mark.parametrize("name", ["text", "content", "Comment", "ReviewText", "verified_reviews", "Customer Reviews"])
def test_text_column_is_detected_by_name(name):
    row = {"": "0", "Review": "4.0", "feedback": "1", "reply": "Thank you so much for writing", name: "Good"}
    columns = resolve_row_columns(row)
    assert (columns.text, columns.id) == (name, None)


def test_ambiguous_text_column_error_lists_candidates():
    with pytest.raises(InputError) as error:
        resolve_row_columns({"body": "a", "Comment": "b"})
    assert str(error.value) == (
        'r.csv has two columns that could hold the review: "body" and "Comment".\nChoose one with --text-column.'
    )
    assert resolve_row_columns({"body": "a", "Comment": "b"}, text="comment").text == "Comment"


def test_ambiguous_id_column_requires_option():
    row = {"id": "1", "Review ID": "2", "product_id": "3", "text": "a"}
    with pytest.raises(InputError, match=r'"id" and "Review ID"\.\nChoose one with --id-column'):
        resolve_row_columns(row)
    assert resolve_row_columns(row, id="review_id").id == "Review ID"
    assert resolve_row_columns(row, id="").id is None


def test_duplicate_name_is_numbered_and_ambiguous():
    assert deduplicate_names(["a", "a", "a (2)", "a"]) == ["a", "a (3)", "a (2)", "a (4)"]
    with pytest.raises(InputError, match=r'"text" and "text \(2\)"'):
        RowChunk.from_values(["text", "text"], [("a", "b")]).choose_columns(ColumnOptions(), "r.csv")


def test_missing_column_error_lists_available_columns():
    with pytest.raises(InputError, match=r'no column called "stars"\. Its columns are "text" and "rating"'):
        resolve_row_columns({"text": "a", "rating": 1}, keep=["stars"])


def test_summary_lists_resolved_columns():
    row = {"Body": "a", "head": "b", "stars": 5}
    assert resolve_row_columns(row, title="head", keep=["stars"]).format_summary() == (
        'Taking text from "Body", ids from positions, title from "head", keeping "stars".'
    )


def test_query_rows_convert_to_reviews():
    rows = RowChunk.from_values(["id", "body", "zip"], [(7, "Good", "1234"), (8, "Bad", None)])
    reviews = [rows.to_reviews(rows.choose_columns(ColumnOptions(keep=["zip"]), "The query"))]
    assert (extract_field(reviews), extract_field(reviews, "ids")) == (["Good", "Bad"], ["7", "8"])
    assert extract_field(reviews, "metadata") == [{"zip": "1234"}, {"zip": None}]
