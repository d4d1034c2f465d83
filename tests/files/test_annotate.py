import json
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from scoreline.errors import InputError
from scoreline.files.annotate import write_annotated_rows
from scoreline.files.arrow_conversion import read_table
from scoreline.files.review_file import ReviewFile
from tests.files.review_values import extract_field


def build_results(row_count, batch_size=7):
    return pa.table({"position": pa.array(range(1, row_count + 1), pa.int64())}).to_batches(batch_size)


def annotate_file(path, name, **options):
    source = ReviewFile(path)
    write_annotated_rows(
        source, build_results(len(extract_field(source.read_reviews()))), path.parent / name, **options
    )
    return path.parent / name


def test_output_preserves_row_order_and_values(write_file, both_parsers):
    rows = [f'{i:03},-1.50,"a, ""b""\nc"' for i in range(100)]
    output = annotate_file(write_file("r.csv", "Title\nid,price,text\n" + "\n\n".join(rows)), "o.csv")
    expected = "".join(f"{row},{position}\n" for position, row in enumerate(rows, 1))
    assert output.read_text() == "id,price,text,scoreline_position\n" + expected


def test_output_preserves_position_and_content_of_malformed_row(write_file):
    output = annotate_file(write_file("r.csv", "id,text\n1,a,b\n2\n3,c\n"), "o.csv")
    assert output.read_text() == 'id,text,scoreline_position\n1,"a,b",1\n2,,2\n3,c,3\n'


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "json", "parquet", "xlsx", "csv.gz"])
def test_annotating_an_output_adds_numbered_result_columns(write_file, suffix):
    second_output = annotate_file(
        annotate_file(write_file("r.csv", ",text\n007,Good\n"), f"once.{suffix}"), "twice.csv"
    )
    assert second_output.read_text() == ",text,scoreline_position,scoreline_position_2\n007,Good,1,1\n"


def test_json_objects_round_trip(write_file):
    objects = [{"text": "a", "n": 1}, {"text": "\ud83d", "n": 2.5, "m": {"x": [None]}}, {"text": None, "n": 10**30}]
    output = annotate_file(write_file("r.jsonl", "\n".join([*map(json.dumps, objects), "{oops"])), "o.jsonl")
    expected = [{**record, "scoreline_position": i} for i, record in enumerate([*objects, {"unparsed": "{oops"}], 1)]
    assert list(map(json.loads, output.read_text().splitlines())) == expected


def test_json_keys_become_columns(write_file):
    path = write_file("r.jsonl", '{"id": 1, "text": "a", "n": 1}\n{"id": "=b", "text": "b", "m": {"x": 1}}\n')
    assert (
        annotate_file(path, "o.csv").read_text() == 'id,text,n,m,scoreline_position\n1,a,1,,1\n\'=b,b,,"{""x"": 1}",2\n'
    )
    table = read_table(annotate_file(path, "o.parquet"))
    assert table.select(["id", "n"]).to_pydict() == {"id": ["1", "=b"], "n": [1, None]}


def test_output_preserves_parquet_types(tmp_path):
    table = pa.table({"text": ["a"], "day": [date(2026, 3, 1)], "price": [Decimal("1.50")], "tags": [["x"]]})
    pq.write_table(table, tmp_path / "r.parquet")
    assert pq.read_table(annotate_file(tmp_path / "r.parquet", "o.parquet")).drop_columns("scoreline_position") == table
    assert annotate_file(tmp_path / "r.parquet", "o.csv").read_text().endswith('a,2026-03-01,1.50,"[""x""]",1\n')
    assert (
        '"day":"2026-03-01","price":1.50,"tags":["x"]' in annotate_file(tmp_path / "r.parquet", "o.jsonl").read_text()
    )
    assert read_table(annotate_file(tmp_path / "r.parquet", "o.xlsx"))["day"].to_pylist() == [date(2026, 3, 1)]


def test_directory_output_has_union_of_columns(write_file, tmp_path):
    write_file("in/a.csv", "text,x\na,007\n")
    write_file("in/b.jsonl", '{"text": "b", "x": 2, "y": true}\n')
    assert annotate_file(tmp_path / "in", "o.csv").read_text() == "text,x,y,scoreline_position\na,007,,1\nb,2,true,2\n"


def test_modified_input_raises_and_writes_nothing(write_file, tmp_path):
    source = ReviewFile(write_file("r.csv", "text\na\nb\n"))
    for row_count in 1, 3:
        with pytest.raises(InputError, match="one row for each result"):
            write_annotated_rows(source, build_results(row_count), tmp_path / "o.csv")
    write_file("r.csv", "text\na\nedited\n")
    with pytest.raises(InputError, match="changed after it was first read"):
        write_annotated_rows(source, build_results(2), tmp_path / "o.csv")
    assert not (tmp_path / "o.csv").exists()
