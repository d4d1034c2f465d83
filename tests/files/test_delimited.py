import csv
import io
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from scoreline.errors import InputError
from scoreline.files import delimited, input_stream
from scoreline.files.review_file import ReviewFile
from tests.files.review_values import extract_field, format_rejections, read_field

BASELINE_CSV = 'id,rating,text\n007,5,"Fast, quiet; a café\'s worth"\nNA,1,"Broke.\nSaid ""sorry"""\nr3,3,null\n'
EXPECTED_TEXTS = ["Fast, quiet; a café's worth", 'Broke.\nSaid "sorry"', "null"]
FILLER_ROWS = "".join(f"f{i},filler\n" for i in range(100))
property_test_settings = settings(
    derandomize=True, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck)
)


def format_csv(rows, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **dialect).writerows(rows)
    return buffer.getvalue()


def reformat_baseline(**dialect):
    return format_csv(csv.reader(io.StringIO(BASELINE_CSV)), **dialect)


EQUIVALENT_FILES = {
    "baseline": BASELINE_CSV,
    "semicolons": reformat_baseline(delimiter=";"),
    "tabs": reformat_baseline(delimiter="\t"),
    "pipes": reformat_baseline(delimiter="|"),
    "all quoted": reformat_baseline(quoting=csv.QUOTE_ALL),
    "byte-order mark": "\ufeff" + reformat_baseline(quoting=csv.QUOTE_ALL),
    "no last line break": BASELINE_CSV.rstrip(),
    "letter case": BASELINE_CSV.replace("id,rating,text", "ID,Rating, Review Text"),
    "empty rows": "\n,,\n" + BASELINE_CSV.replace("\nNA", "\n\n  \n,,\nNA") + ",,\n" * 300,
    "title": "Kettle reviews\nExported on Monday, by the shop\n\n" + BASELINE_CSV,
    "padded title": "Customer Reviews,,\n,,\n" + BASELINE_CSV,
    "title like a column": "Reviews\n" + BASELINE_CSV,
    "title with a column's name": "Reviews,March\n" + BASELINE_CSV,
    "separator hint": "sep=;\n" + reformat_baseline(delimiter=";"),
    "trailing separators": BASELINE_CSV.replace('"\n', '",\n'),
    "padded header": BASELINE_CSV.replace("text\n", "text,,\n"),
    "spaces after commas": BASELINE_CSV.replace("id,rating,", "id, rating, ").replace(',"', ', "'),
}


@pytest.mark.parametrize("content", EQUIVALENT_FILES.values(), ids=EQUIVALENT_FILES)
def test_formatting_variant_yields_baseline_reviews(write_file, both_parsers, content):
    path = write_file("r.csv", content)
    assert read_field(path) == EXPECTED_TEXTS
    assert read_field(path, "ids") == ["007", "NA", "r3"]


def test_carriage_return_terminates_line(write_file, both_parsers):
    assert read_field(write_file("r.csv", "id,text\r" + FILLER_ROWS.replace("\n", "\r"))) == ["filler"] * 100


def test_skipped_lines_are_counted_once(write_file, both_parsers):
    reviews = ReviewFile(write_file("r.csv", f"Export\nid,text\n{FILLER_ROWS}\n,\n{FILLER_ROWS}"))
    for _ in range(2):
        assert len(extract_field(reviews.read_reviews())) == 200
        assert reviews.notes == ["Lines skipped above the header: 1.", "Empty rows skipped: 2."]
    assert reviews.progress == 1


def test_blank_review_is_not_skipped(write_file, both_parsers):
    assert read_field(write_file("r.csv", "id,text\n1,\n2, \n3,ok\n")) == ["", " ", "ok"]
    assert read_field(write_file("r.csv", 'text\n""\n\nok\n')) == ["", "ok"]


def test_single_column_file_preserves_commas(write_file, both_parsers):
    lines = ["Great, really", "Bad, sadly", "Fine, I think", "Good, mostly", "Poor, alas"]
    assert read_field(write_file("r.csv", "\n".join(["review", *lines]))) == lines


def test_title_is_not_parsed_as_single_column_header(write_file):
    with pytest.raises(InputError, match='"id" and "blurb"'):
        read_field(write_file("r.csv", "Reviews\nid,blurb\n" + FILLER_ROWS))


def test_data_row_is_not_parsed_as_header(write_file):
    with pytest.raises(InputError, match='"kind" and "blurb"'):
        read_field(write_file("r.csv", "kind,blurb\nreview,Good\nreview,Bad\n"))


def test_ragged_row_is_rejected_at_its_position(write_file, both_parsers):
    texts = read_field(
        write_file("r.csv", f'id,text\n0,"two\nlines"\n{FILLER_ROWS}1,secret, unquoted\nlonely\n{FILLER_ROWS}')
    )
    assert format_rejections(texts) == ["two\nlines", *["filler"] * 100, "<invalid>", "<invalid>", *["filler"] * 100]
    assert texts[101].detail == "line 104 has 3 cells, and the header has 2"


def test_unescaped_quotes_within_line_are_literal(write_file, both_parsers):
    content = 'id\ttext\n1\tA 5" screen\n"2"\t"Great" is too kind\n3\tA 7" one\n'
    assert read_field(write_file("r.tsv", content)) == ['A 5" screen', '"Great" is too kind', 'A 7" one']
    assert read_field(write_file("r.tsv", content), "ids") == ["1", "2", "3"]


def test_rows_merged_by_unescaped_quotes_produce_note(write_file, both_parsers):
    reviews = ReviewFile(write_file("r.tsv", 'id\ttext\n1\t"Great\n2\tFine\n3\tSize 5"\n4\tOk\n'))
    assert extract_field(reviews.read_reviews()) == ["Great\n2\tFine\n3\tSize 5", "Ok"]
    assert "inside a quoted cell: 2." in reviews.notes[0]
    well_formed = ReviewFile(write_file("r.csv", BASELINE_CSV))
    assert (extract_field(well_formed.read_reviews()), well_formed.notes) == (EXPECTED_TEXTS, [])


@pytest.mark.parametrize("later_rows", ["", FILLER_ROWS, FILLER_ROWS + '2,"quoted"\n' + FILLER_ROWS])
def test_unclosed_quote_error_has_line_number(write_file, both_parsers, later_rows):
    with pytest.raises(InputError, match=r"(?s)Line 102 of .*r\.csv opens a quote.*Close the quote"):
        read_field(write_file("r.csv", f'id,text\n{FILLER_ROWS}1,"Never closed\n{later_rows}'))


def test_unclosed_quote_raises_at_max_row_bytes(write_file, both_parsers, monkeypatch):
    monkeypatch.setattr(input_stream, "CHUNK_BYTES", 256)
    monkeypatch.setattr(input_stream, "MAX_ROW_BYTES", 2_000)
    with pytest.raises(InputError, match=r"Line 102 .* starts a row of over"):
        read_field(write_file("r.csv", f'id,text\n{FILLER_ROWS}1,"Never closed\n{FILLER_ROWS * 20}'))


@pytest.mark.parametrize(
    "oversized_cell", ["x" * 3_000_000, '"' + "line\n" * 600_000 + '"'], ids=["one line", "many lines"]
)
def test_oversized_cell_rejects_only_its_row(write_file, oversized_cell):
    assert format_rejections(read_field(write_file("r.csv", f"id,text\n1,a\n2,{oversized_cell}\n3,b\n"))) == [
        "a",
        "<too_long>",
        "b",
    ]


def test_nul_rejects_at_most_its_row(write_file, both_parsers):
    content = 'id,text\n1,"a\0, long enough for a vector"\n2\0,b\n3,c\\\n'
    assert format_rejections(read_field(write_file("r.csv", content))) == [
        "a\0, long enough for a vector",
        "<invalid>",
        "c\\",
    ]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_non_utf8_file_requires_encoding_option(write_file, both_parsers, encoding):
    path = write_file("r.csv", f"id,text\n{FILLER_ROWS}1,café\n".encode(encoding))
    with pytest.raises(InputError, match=r"(?s)not in UTF-8 \(line (1|102)\).*--encoding"):
        read_field(path)
    assert read_field(path, encoding=encoding) == ["filler"] * 100 + ["café"]


def test_wrong_or_unknown_encoding_raises(write_file):
    path = write_file("r.csv", "text\ncafé\n")
    with pytest.raises(InputError, match="not in ascii"):
        read_field(path, encoding="ascii")
    with pytest.raises(InputError, match="Unknown encoding"):
        read_field(path, encoding="klingon")


def test_kept_cell_converts_to_number_only_if_lossless(write_file, both_parsers):
    cells = ["5", "4.0", "-0.25", "007", "1.10", "1e5", "12345678901234567890", "NaN", ""]
    path = write_file("r.csv", "text,v\n" + "".join(f"ok,{cell}\n" for cell in cells))
    kept_values = [row["v"] for row in read_field(path, "metadata", keep=["V"])]
    assert kept_values == [5, 4.0, -0.25, "007", "1.10", "1e5", "12345678901234567890", "NaN", None]


def test_title_and_version_columns_require_options(write_file, both_parsers):
    path = write_file("r.csv", "title,version,text\nWow,3.0,a\n,,b\nHm,soon,c\n")
    assert (read_field(path), read_field(path, "titles"), read_field(path, "versions")) == (
        ["a", "b", "c"],
        [""] * 3,
        [None] * 3,
    )
    assert ReviewFile(path).notes[1] == 'The column "version" is not used. To use it, pass --version-column version.'
    assert read_field(path, "titles", title="title") == ["Wow", "", "Hm"]
    assert read_field(path, "versions", version="version") == [3, None, None]
    assert format_rejections(read_field(path, version="version")) == ["a", "b", "<invalid>"]


def read_in_blocks(path, block_bytes, min_arrow_block_bytes):
    with (
        patch.object(input_stream, "CHUNK_BYTES", block_bytes),
        patch.object(delimited, "_MIN_ARROW_BLOCK_BYTES", min_arrow_block_bytes),
    ):
        try:
            return read_field(path), read_field(path, "ids")
        except InputError as error:
            return str(error)


@property_test_settings
@given(
    st.lists(st.text('ab ,;\t"\n\r\\é\ufeff\0', max_size=12), max_size=30), st.sampled_from(",;\t"), st.integers(16, 90)
)
def test_text_round_trips_at_any_block_size(write_file, texts, delimiter, block_bytes):
    path = write_file("r.csv", format_csv([("id", "text"), *enumerate(texts)], delimiter=delimiter))
    assert read_in_blocks(path, block_bytes, 1) == (texts, [str(i) for i in range(len(texts))])


@property_test_settings
@given(
    st.lists(st.sampled_from(["a", ",", '"', '""', "\n", "\r\n", "1,b\n", '2,"c\nd"\n']), max_size=40),
    st.integers(24, 48),
)
def test_parsers_agree_on_malformed_files(write_file, fragments, block_bytes):
    path = write_file("r.csv", "id,text\n" + "0,filler\n" * 12 + "".join(fragments))
    assert read_in_blocks(path, block_bytes, 1) == read_in_blocks(path, 10**6, 10**6)
