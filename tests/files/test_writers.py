import csv
import gzip
import json
import math
import zipfile
from datetime import date, datetime
from decimal import Decimal
from xml.etree import ElementTree

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from python_calamine import CalamineWorkbook

from scoreline.errors import InputError
from scoreline.files import serializers
from scoreline.files.writers import check_output, write_results

SCHEMA = pa.schema(
    [
        ("position", pa.int64()),
        ("text", pa.string()),
        ("probability", pa.float64()),
        ("truncated", pa.bool_()),
        pa.field("metadata", pa.string(), metadata={b"json": b"1"}),
    ]
)
BATCH = pa.record_batch([[1, 2], ["=1+1, é", None], [-0.25, None], [False, None], ['{"a":\n1}', None]], schema=SCHEMA)
EXPECTED_OBJECTS = [
    {"position": 1, "text": "=1+1, é", "probability": -0.25, "truncated": False, "metadata": {"a": 1}},
    {"position": 2, "text": None, "probability": None, "truncated": None, "metadata": None},
]


def write_texts(path, texts, **options):
    batch = pa.record_batch({"text": pa.array(texts, pa.string())})
    write_results(path, [batch], batch.schema, **options)
    return path


def read_csv_cells(path, delimiter=","):
    with path.open(newline="", encoding="utf-8") as file:
        return [cell for [cell] in csv.reader(file, delimiter=delimiter)][1:]


def read_sheet(path):
    return CalamineWorkbook.from_path(path).get_sheet_by_index(0, load_merged_cells=False).to_python()


def test_standard_output_defaults_to_csv(capsys):
    write_results("-", [BATCH[:1], BATCH[:0], BATCH[1:]], SCHEMA)
    assert capsys.readouterr().out == (
        'position,text,probability,truncated,metadata\n1,"\'=1+1, é",-0.25,false,"{""a"":\n1}"\n2,,,,\n'
    )


def test_json_output_embeds_metadata_as_objects(tmp_path):
    write_results(tmp_path / "o.jsonl.gz", [BATCH], SCHEMA)
    write_results(tmp_path / "o.json", [BATCH, BATCH], SCHEMA)
    assert (
        list(map(json.loads, gzip.decompress((tmp_path / "o.jsonl.gz").read_bytes()).splitlines())) == EXPECTED_OBJECTS
    )
    assert json.loads((tmp_path / "o.json").read_bytes()) == EXPECTED_OBJECTS * 2


def test_parquet_round_trips_across_row_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(serializers, "_ROW_GROUP_BYTES", BATCH.nbytes + 1)
    write_results(tmp_path / "o.parquet", [BATCH] * 3, SCHEMA)
    assert pq.read_table(tmp_path / "o.parquet") == pa.Table.from_batches([BATCH] * 3)


def test_xlsx_preserves_types(tmp_path):
    write_results(tmp_path / "o.xlsx", [BATCH], SCHEMA)
    assert read_sheet(tmp_path / "o.xlsx") == [
        SCHEMA.names,
        [1, "=1+1, é", -0.25, False, '{"a":\n1}'],
        [2, "", "", "", ""],
    ]


def test_empty_results_produce_valid_file(tmp_path):
    for suffix in "csv", "json", "parquet", "xlsx":
        write_results(tmp_path / f"o.{suffix}", [], SCHEMA)
    assert (tmp_path / "o.csv").read_text() == ",".join(SCHEMA.names) + "\n"
    assert json.loads((tmp_path / "o.json").read_text()) == []
    assert pq.read_table(tmp_path / "o.parquet").schema == SCHEMA
    assert read_sheet(tmp_path / "o.xlsx") == [SCHEMA.names]


def test_csv_escapes_formulas_but_not_numbers(tmp_path):
    formulas = ["=A1", "+A1", "-2+3", "@SUM(A1)", "\t=A1", "\rA1", " =A1", "-1\n=A1"]
    non_formulas = ["-5", "+1.5", "-1e-7", "-0,5", "a=b", "'quoted'"]
    assert (
        read_csv_cells(write_texts(tmp_path / "o.csv", formulas + non_formulas))
        == [f"'{f}" for f in formulas] + non_formulas
    )
    assert read_csv_cells(write_texts(tmp_path / "o.csv", formulas, raw=True)) == formulas


def test_xlsx_contains_no_formula_and_preserves_text(tmp_path):
    texts = ["=A1", "{=A1}", "<r></r></is><f>A1</f><is><r></r>", "http://example.com", "007", " a\x01\0b_x0041_\r\n"]
    path = write_texts(tmp_path / "o.xlsx", texts)
    assert read_sheet(path)[1:] == [[text] for text in texts]
    with zipfile.ZipFile(path) as archive:
        assert b"<f>" not in archive.read("xl/worksheets/sheet1.xml")


def test_xlsx_preserves_partial_escape_and_fractional_seconds(tmp_path):
    row = ["_x0041\r", datetime(2024, 2, 29, 13, 5, 9, 500_000)]
    batch = pa.record_batch([[value] for value in row], ["text", "timestamp"])
    write_results(tmp_path / "o.xlsx", [batch], batch.schema)
    assert read_sheet(tmp_path / "o.xlsx")[1] == row


def test_xlsx_preserves_every_digit_of_long_id(tmp_path):
    batch = pa.record_batch({"id": [2**62 + 1]})
    write_results(tmp_path / "o.xlsx", [batch], batch.schema)
    assert read_sheet(tmp_path / "o.xlsx")[1] == [str(2**62 + 1)]


def test_xlsx_preserves_dates_nan_decimals_and_columns_after_z(tmp_path):
    day, timestamp, pre_1900_date = date(2024, 2, 29), datetime(2024, 2, 29, 13, 5, 9), date(1899, 1, 1)
    columns = {
        "day": [day, pre_1900_date],
        "timestamp": [timestamp, None],
        "number": [1e-7, math.nan],
        "price": [Decimal("1.5")] * 2,
    }
    batch = pa.record_batch(columns | {f"<{number}>": [number, None] for number in range(30)})
    write_results(tmp_path / "o.xlsx", [batch], batch.schema)
    assert read_sheet(tmp_path / "o.xlsx") == [
        batch.schema.names,
        [day, timestamp, 1e-7, 1.5, *range(30)],
        [str(pre_1900_date), "", "nan", 1.5, *[""] * 30],
    ]


@settings(max_examples=40)
@given(st.lists(st.lists(st.sampled_from([*"&<>_ \r\n\x01é", "_x0041", "&amp;"])).map("".join), max_size=4))
def test_xlsx_round_trips_any_text(tmp_path, texts):
    path = write_texts(tmp_path / "o.xlsx", [*texts, "end"])
    assert read_sheet(path)[1:-1] == [[text] for text in texts]
    with zipfile.ZipFile(path) as archive:
        assert all(ElementTree.fromstring(archive.read(name)).tag for name in archive.namelist())


@pytest.mark.parametrize(
    ("texts", "limit"),
    [(["a", "x" * 32_768], "32,767 characters in a cell, and row 2"), ([""] * 2**20, "1,048,575 rows")],
)
def test_failed_write_preserves_existing_file(write_file, tmp_path, texts, limit):
    path = write_file("o.xlsx", "old")
    with pytest.raises(InputError, match=limit):
        write_texts(path, texts)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_check_output_raises_for_invalid_path(write_file, tmp_path):
    source = write_file("in/r.csv", "text\n")
    (tmp_path / "link.csv").symlink_to(source)
    for path, input_path, message in [
        ("o.pdf", source, "Cannot infer the output format"),
        ("missing/o.csv", source, "does not exist"),
        ("link.csv", source, "is the input"),
        ("in/o.csv", source.parent, "inside the input directory"),
    ]:
        with pytest.raises(InputError, match=message):
            check_output(tmp_path / path, None, input_path)
    assert check_output(tmp_path / "o.pdf", "JSONL", source) == "jsonl"


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.text('a=-,;"\t\r\n\\é\0 ', max_size=8), max_size=8), st.sampled_from([("csv", ","), ("tsv", "\t")]))
def test_raw_csv_round_trips_any_text(tmp_path, texts, dialect):
    assert read_csv_cells(write_texts(tmp_path / f"o.{dialect[0]}", texts, raw=True), dialect[1]) == texts
