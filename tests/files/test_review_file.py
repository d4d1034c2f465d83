import gzip
import io
import os
import subprocess
import sys
from datetime import UTC, date, datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from scoreline.errors import InputError
from scoreline.files.arrow_conversion import read_table
from scoreline.files.review_file import ReviewFile
from tests.files.review_values import extract_field, format_rejections, read_field

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "reviews.csv"


def build_parquet(**columns):
    buffer = io.BytesIO()
    pq.write_table(pa.table(columns), buffer)
    return buffer.getvalue()


def build_workbook(**sheets):
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer, {"default_date_format": "yyyy-mm-dd"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
    return buffer.getvalue()


CONTENT_BY_FORMAT = {
    "csv": b"text\nGood\nBad\n",
    "jsonl": b'{"text": "Good"}\n{"text": "Bad"}\n',
    "json": b'["Good", "Bad"]',
    "parquet": build_parquet(text=["Good", "Bad"]),
    "xlsx": build_workbook(one=[["text"], ["Good"], ["Bad"]]),
    "txt": b"Good\r\n \r\nBad",
}


def test_example_file_is_read_with_default_options():
    reviews = ReviewFile(EXAMPLE_PATH)
    assert reviews.columns.format_summary() == 'Taking text from "text", id from "id".'
    assert extract_field(reviews.read_reviews(), "ids") == [f"r-{n:02}" for n in range(1, 21)]


@pytest.mark.parametrize("format", CONTENT_BY_FORMAT)
def test_every_format_is_read_uncompressed_and_gzipped(write_file, format):
    assert read_field(write_file(f"r.{format.upper()}", CONTENT_BY_FORMAT[format])) == ["Good", "Bad"]
    assert read_field(write_file(f"r.{format}.gz", gzip.compress(CONTENT_BY_FORMAT[format]))) == ["Good", "Bad"]


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("format", CONTENT_BY_FORMAT)
def test_standard_input_can_be_reread_with_keep_rows(monkeypatch, format, compress):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(compress(CONTENT_BY_FORMAT[format]))))
    reviews = ReviewFile("-", format="txt" if format == "txt" else None, keep_rows=True)
    assert extract_field(reviews.read_reviews()) == extract_field(reviews.read_reviews()) == ["Good", "Bad"]


def test_pipe_can_be_read_only_once():
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, CONTENT_BY_FORMAT["csv"])
    os.close(write_descriptor)
    reviews = ReviewFile(f"/dev/fd/{read_descriptor}")
    os.close(read_descriptor)
    assert (extract_field(reviews.read_reviews()), reviews.progress) == (["Good", "Bad"], None)
    with pytest.raises(InputError, match="only once"):
        extract_field(reviews.read_reviews())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("r.csv", b"", "is empty"),
        ("r.jsonl", b"\n\n", "is empty"),
        ("r.csv.gz", gzip.compress(CONTENT_BY_FORMAT["csv"])[:-9], "damaged gzip"),
        ("r.parquet", CONTENT_BY_FORMAT["parquet"][:-9], "not a readable Parquet"),
        ("r.xlsx", CONTENT_BY_FORMAT["csv"], "not a readable xlsx"),
    ],
    ids=["empty", "blank", "gzip", "parquet", "xlsx"],
)
def test_empty_or_corrupt_file_raises_in_constructor(write_file, name, content, message):
    with pytest.raises(InputError, match=message):
        ReviewFile(write_file(name, content))


def test_missing_file_and_unknown_format_raise(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*missing\.csv: No such file"):
        ReviewFile(tmp_path / "missing.csv")
    with pytest.raises(InputError, match="not one of the formats csv"):
        ReviewFile(EXAMPLE_PATH, format="pdf")


@pytest.mark.parametrize(
    "content", [b"text\n", build_parquet(text=pa.array([], pa.string())), build_workbook(a=[["id", "text"]])]
)
def test_header_only_file_yields_no_reviews(write_file, content):
    assert read_field(write_file("r", content)) == []


def test_parquet_values_convert_without_loss(write_file):
    timestamp = datetime(2026, 3, 1, 12, tzinfo=UTC)
    content = build_parquet(
        id=[2**60, 2, 3],
        text=pa.array(["a", None, "c"]).dictionary_encode(),
        at=pa.array([timestamp, None, timestamp], pa.timestamp("ns", "Europe/Paris")),
        metadata=[{"n": 1}, None, {"n": 3}],
    )
    path = write_file("r.parquet", content)
    assert (format_rejections(read_field(path)), read_field(path, "ids")) == (
        ["a", "<invalid>", "c"],
        [str(2**60), "2", "3"],
    )
    assert read_field(path, "metadata", keep=["at"])[0] == {"n": 1, "at": "2026-03-01T12:00:00Z"}


def test_parquet_map_is_metadata_and_out_of_range_date_is_null(write_file):
    maps = pa.array([[("k", "v")], None], pa.map_(pa.string(), pa.string()))
    path = write_file("r.parquet", build_parquet(text=["a", "b"], metadata=maps, day=pa.array([0, 10**8], pa.date32())))
    assert read_field(path, "metadata", keep=["day"]) == [{"k": "v", "day": "1970-01-01"}, {"day": None}]


@pytest.mark.parametrize("arrow_type", [pa.binary(), pa.string()])
def test_invalid_utf8_in_parquet_rejects_only_its_row(write_file, arrow_type):
    path = write_file("r.parquet", build_parquet(text=pa.array([b"a", b"\xff", b"c"]).view(arrow_type)))
    assert format_rejections(read_field(path)) == ["a", "<invalid>", "c"]


def test_workbook_reader_selects_sheet_with_text_column(write_file):
    rows = [[], ["", "March export"], ["", "ID", "Review", "Day"], ["", 17, "Good", date(2026, 3, 1)], [], ["", "007"]]
    path = write_file("r.xlsx", build_workbook(cover=[["Read me"]], march=rows))
    reviews = ReviewFile(path)
    assert (extract_field(reviews.read_reviews()), read_field(path, "ids")) == (["Good", ""], ["17", "007"])
    assert read_field(path, "metadata", keep=["day"]) == [{"Day": "2026-03-01"}, {"Day": None}]
    assert reviews.notes == [
        'Read the sheet "march" only, not "cover".',
        "Lines skipped above the header: 1.",
        "Empty rows skipped: 1.",
    ]


def test_directory_is_read_in_natural_order(write_file, tmp_path):
    write_file("part-10.csv", "Body\nthird\n")
    write_file("part-2.jsonl", '{"text": "second"}')
    write_file("a/part-1.parquet", build_parquet(text=["first"]))
    for name in ".hidden.csv", "_SUCCESS", "logo.png", "z-empty.csv":
        write_file(name, "")
    reviews = ReviewFile(tmp_path)
    assert extract_field(reviews.read_reviews()) == ["first", "second", "third"]
    assert reviews.notes[0] == 'Files skipped for their suffix: "logo.png".'
    assert reviews.notes[1].endswith('part-10.csv: Taking text from "Body", ids from positions.')


def test_invalid_file_in_directory_raises_in_constructor(write_file, tmp_path):
    write_file("a.csv", "text\nok\n")
    write_file("b.csv", "x,y\n1,2\n")
    with pytest.raises(InputError, match=r"b\.csv has no column"):
        ReviewFile(tmp_path)


def test_directory_of_text_files_yields_one_review_per_file(write_file, tmp_path):
    write_file("pos/1.txt", "Good.\nVery good.\n")
    write_file("neg/2.txt", "")
    assert (read_field(tmp_path), read_field(tmp_path, "ids")) == (
        ["", "Good.\nVery good."],
        ["neg/2.txt", "pos/1.txt"],
    )
    assert read_field(tmp_path, format="txt") == ["Good.", "Very good."]


def test_read_table_returns_all_rows_or_raises(write_file):
    assert read_table(write_file("r.csv", "Export\na,b\n007,x\n")).to_pydict() == {"a": ["007"], "b": ["x"]}
    table = read_table(write_file("r.jsonl", '{"n": 1, "ok": true}\n{"n": 2.5, "s": "x"}\n'))
    assert table.to_pydict() == {"n": [1, 2.5], "ok": [True, None], "s": [None, "x"]}
    with pytest.raises(InputError, match="line 3 has 1 cell"):
        read_table(write_file("r.csv", "text,label\nGood,1\nBad\n"))


def test_pyarrow_is_imported_lazily_and_pandas_never(write_file):
    content = build_parquet(id=[1], text=["a"], at=pa.array([1], pa.timestamp("ns", "UTC")))
    script_path = Path(__file__).with_name("lazy_import_check.py")
    subprocess.run([sys.executable, script_path, EXAMPLE_PATH, write_file("r.parquet", content)], check=True)
