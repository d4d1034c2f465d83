import csv
import io
import json

import anyio
import pyarrow.parquet
import pytest

from scoreline.errors import UnreachableError
from scoreline.files import serializers
from scoreline.web import downloads
from tests.cluster import Cluster
from tests.db_helpers import drain_queue, enqueue_and_score
from tests.web.server import NEGATIVE_TEXT, POSITIVE_TEXT, ApiClient, read_status_code

ROWS = [
    ["stars", "review", "code", "id", "note"],
    ["5", POSITIVE_TEXT, "007", "a", "=1+1"],
    ["4.5", NEGATIVE_TEXT, "", "b", 'say "é"'],
    ["", "", "1.10", "c", "x"],
]


def fetch_download(api: ApiClient, job, format="csv"):
    response = api.get(f"/v1/jobs/{job}/download", params={"format": format})
    assert response.status_code == 200, response.text
    return response


def test_download_has_the_original_columns_and_the_scores(workerless_api: ApiClient):
    csv.writer(file := io.StringIO()).writerows(ROWS)
    form = {"keep": ["note", "stars", "code"], "order": ROWS[0], "keep_text": "true"}
    job = workerless_api.request_json(
        "POST", "/v1/jobs", 202, data=form, files={"file": ("é; x.csv", file.getvalue())}
    )["id"]
    assert fetch_download(workerless_api, job).text.count("\n") == 1
    drain_queue(workerless_api.cluster)
    response = fetch_download(workerless_api, job)
    rows = list(csv.reader(io.StringIO(response.content.decode())))
    assert [row[:5] for row in rows] == [ROWS[0], [*ROWS[1][:4], "'=1+1"], *ROWS[2:]]
    assert [(row[5], row[-1]) for row in rows] == [
        ("scoreline_label", "scoreline_reason"),
        *(("positive", ""), ("negative", ""), ("", "empty")),
    ]
    assert response.headers["content-disposition"].endswith("''%C3%A9_%20x-scored.csv")
    assert pyarrow.parquet.read_table(io.BytesIO(fetch_download(workerless_api, job, "parquet").content)).num_rows == 3
    workerless_api.cluster.client.forget("b", source=f"job:{job}")
    assert NEGATIVE_TEXT not in fetch_download(workerless_api, job).text


def test_job_without_a_source_file_has_a_column_per_metadata_field(workerless_api: ApiClient):
    reviews = [
        {"id": 7, "text": POSITIVE_TEXT, "metadata": {"id": [1]}},
        {"text": NEGATIVE_TEXT, "metadata": {"shop": "a"}},
    ]
    first, second = map(
        json.loads,
        fetch_download(
            workerless_api, enqueue_and_score(workerless_api.cluster, reviews).id, "jsonl"
        ).text.splitlines(),
    )
    assert list(first.items())[:4] == [("id", "7"), ("id (2)", [1]), ("shop", None), ("scoreline_label", "positive")]
    assert second["shop"] == "a"


def test_xlsx_limit_returns_an_error_instead_of_a_partial_file(api: ApiClient):
    job = api.submit_job([POSITIVE_TEXT * 1_000], keep_text=True)
    api.fetch_results(job)
    assert "32,767 characters" in api.request_error(422, f"/v1/jobs/{job}/download?format=xlsx", "GET")
    api.request_error(422, f"/v1/jobs/{job}/download?format=exe", "GET")


def test_abandoned_downloads_release_their_slots(api: ApiClient):
    job = api.submit_job([POSITIVE_TEXT * 500] * 1_000, keep_text=True)
    api.request_json("GET", f"/v1/jobs/{job}?wait=30")
    for _ in range(10):  # more than the limit on concurrent downloads
        with api.send_request_head(f"GET /v1/jobs/{job}/download") as connection:
            assert read_status_code(connection) == 200
    assert "Traceback" not in api.process.log


async def block_forever(*_):
    await anyio.sleep_forever()


def run_download(cluster: Cluster, receive, send, format="csv"):
    """Call a download's ASGI application, and assert that it holds its limiter slot only while it runs."""
    status = enqueue_and_score(cluster, [POSITIVE_TEXT * 500] * 200, keep_text=True).status()

    async def call_response():
        async def send_checked(message):
            assert limiter.available_tokens == 0
            await send(message)

        limiter = anyio.CapacityLimiter(1)
        response = downloads.DownloadResponse(cluster.database, status, format, limiter)
        try:
            with anyio.fail_after(20):
                await response({"type": "http"}, receive, send_checked)
        finally:
            assert limiter.available_tokens == 1

    anyio.run(call_response)


def test_stalled_download_times_out_and_releases_its_slot(local: Cluster, monkeypatch):
    monkeypatch.setattr(downloads, "_SEND_TIMEOUT_SECONDS", 0.1)
    run_download(local, block_forever, block_forever)


@pytest.mark.parametrize("format", ["csv", "parquet", "xlsx"])
def test_disconnect_aborts_the_export(local: Cluster, monkeypatch, format):
    async def receive_disconnect():
        return {"type": "http.disconnect"}

    async def record_message(message):
        messages.append(message)

    messages = []
    monkeypatch.setattr(downloads, "_BLOCK_BYTES", 100)
    run_download(local, receive_disconnect, record_message, format)
    assert messages == []


def test_body_is_sent_during_the_export_and_a_later_failure_leaves_it_unterminated(local: Cluster, monkeypatch):
    def write_then_fail(stream, *_):
        stream.write(bytes(downloads._BLOCK_BYTES))
        raise UnreachableError("Cannot reach the database.")

    async def record_message(message):
        messages.append(message)

    messages = []
    monkeypatch.setattr(serializers, "write_delimited", write_then_fail)
    with pytest.raises(UnreachableError):
        run_download(local, block_forever, record_message)
    assert [message.get("more_body") for message in messages] == [None, True]
