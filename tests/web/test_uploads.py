import gzip
import io
import json
import zipfile

import pyarrow as pa
import pyarrow.parquet
import pytest
import xlsxwriter

from tests.web.server import NEGATIVE_TEXT, POSITIVE_TEXT, ApiClient

ROWS = [{"id": "007", "text": POSITIVE_TEXT}, {"id": "008", "text": NEGATIVE_TEXT}]
CSV = f'id,text\n007,"{POSITIVE_TEXT}"\n008,"{NEGATIVE_TEXT}"\n'.encode()
JSONL = "\n".join(map(json.dumps, ROWS)).encode()


def build_parquet():
    pyarrow.parquet.write_table(pa.Table.from_pylist(ROWS), file := io.BytesIO())
    return file.getvalue()


def build_workbook():
    with xlsxwriter.Workbook(file := io.BytesIO()) as book:
        sheet = book.add_worksheet()
        for index, row in enumerate([ROWS[0].keys(), *(row.values() for row in ROWS)]):
            sheet.write_row(index, 0, list(row))
    return file.getvalue()


def build_raw_request(content, media_type, **parameters):
    return {"content": content, "headers": {"Content-Type": media_type}, "params": parameters}


UPLOAD_REQUESTS = {
    "form": {"files": {"file": ("reviews.csv", CSV)}},
    "form with gzip": {"files": {"file": ("reviews.jsonl.gz", gzip.compress(JSONL))}},
    "form with a workbook": {"files": {"file": ("../reviews.xlsx", build_workbook())}},
    "content type": build_raw_request(CSV, "text/csv"),
    "encoding": build_raw_request(CSV.decode().encode("utf-16"), "text/csv", encoding="utf-16"),
    "format": build_raw_request(JSONL, "application/x-www-form-urlencoded", format="jsonl"),
    "JSON as a file": build_raw_request(json.dumps(ROWS), "application/json", format="json"),
    "first bytes": build_raw_request(build_parquet(), "application/octet-stream"),
}


@pytest.mark.parametrize("request_name", UPLOAD_REQUESTS)
def test_uploaded_file_is_scored(api: ApiClient, request_name):
    job = api.request_json("POST", "/v1/jobs", 202, **UPLOAD_REQUESTS[request_name])
    assert (job["submitted"], job["notes"]) == (2, ['Taking text from "text", id from "id".'])
    assert api.fetch_results(job["id"], "review_id", "label") == [("007", "positive"), ("008", "negative")]


def test_options_come_from_the_form_and_the_query(api: ApiClient):
    content = f'ref,stars,item,said\nr-1,5,kettle,"{POSITIVE_TEXT}"\n'.encode()
    fields = {"text_column": "said", "id_column": "ref", "keep": ["stars", "item"], "keep_text": "true"}
    request = {"files": {"file": ("shop.csv", content)}, "data": fields, "params": {"key": "shop-1"}}
    job = api.request_json("POST", "/v1/jobs", 202, **request)["id"]
    assert api.fetch_results(job, "review_id", "metadata", "text") == [
        ("r-1", {"stars": 5, "item": "kettle"}, POSITIVE_TEXT)
    ]
    assert api.request_json("POST", "/v1/jobs", 202, **request)["id"] == job


def test_errors_name_the_uploaded_file_and_the_parameter(api: ApiClient):
    assert api.request_error(422, files={"file": ("shop.csv", b"body,comment\nGood,Thanks\n")}) == (
        'shop.csv has two columns that could hold the review: "body" and "comment". '
        "Choose one with the parameter text_column."
    )
    assert api.request_error(422, **build_raw_request(b"", "text/csv")) == "The body is empty."
    assert api.request_error(422, files={"file": ("a.gz", gzip.compress(CSV)[:-9])}).startswith(
        "a.gz is a damaged gzip"
    )
    assert api.request_error(422, files={"file": ("a.xlsx", build_workbook()[:-99])}).startswith(
        "a.xlsx is not a readable"
    )
    assert "one of the formats" in api.request_error(422, **build_raw_request(CSV, "text/csv", format="doc"))
    assert "unknown field `text`" in api.request_error(422, **build_raw_request(CSV, "text/csv", text="text"))
    assert "no file" in api.request_error(422, files={"file": (None, "reviews.csv")})
    assert "boundary" in api.request_error(400, **build_raw_request(CSV, "multipart/form-data"))


def test_notes_name_the_parameter_and_preserve_column_names_that_resemble_flags(api: ApiClient):
    job = api.request_json(
        "POST", "/v1/jobs", 202, **build_raw_request(b"text,title,--format\nGood,Nice,1\n", "text/csv", keep="--format")
    )
    assert '"--format"' in job["notes"][0]
    assert "the parameter title_column" in job["notes"][1]


def test_parse_error_after_the_first_batch_names_the_incomplete_job(workerless_api: ApiClient):
    valid_content = b"text\n" + (b"good " * 200 + b"\n") * 5_000
    detail = workerless_api.request_error(
        422, **build_raw_request(valid_content + b"caf\xe9\n", "text/csv", key="late")
    )
    job = workerless_api.request_json("GET", "/v1/jobs")["jobs"][0]
    assert "parameter encoding" in detail
    assert "line 5,002" in detail and f"Job {job['id']} " in detail
    assert workerless_api.request_json("GET", f"/v1/jobs/{job['id']}?wait=3600")["state"] == "incomplete"
    resumed = workerless_api.request_json(
        "POST", "/v1/jobs", 202, **build_raw_request(valid_content + b"cafe\n", "text/csv", key="late")
    )
    assert (resumed["id"], resumed["submitted"]) == (job["id"], 5_001)


def test_file_is_limited_by_its_decompressed_size(api: ApiClient):
    compressed = gzip.compress(bytes(10_000_000)) * 101
    assert "1,000 MB" in api.request_error(413, **build_raw_request(compressed, "application/gzip"))
    assert "twice" in api.request_error(422, **build_raw_request(gzip.compress(compressed), "application/gzip"))
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for index in range(21):
            archive.writestr(f"xl/worksheets/sheet{index}.xml", bytes(10_000_000))
    assert "200 MB" in api.request_error(413, files={"file": ("big.xlsx", file.getvalue())})
