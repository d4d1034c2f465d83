import gzip
import json
import re

import pytest

import scoreline
from scoreline.registry.resolver import resolve_model
from scoreline.registry.store import register_model
from scoreline.scoring.model_directory import ModelDirectory
from tests.tiny_models import write_tiny_model
from tests.web.server import NEGATIVE_TEXT, POSITIVE_TEXT, ApiClient

DEEPLY_NESTED_JSON = "[" * 100_000 + "]" * 100_000


def test_job_is_accepted_and_scored_with_its_options(api: ApiClient):
    reviews = [{"id": "r-1", "text": POSITIVE_TEXT, "metadata": {"stars": 5}}, NEGATIVE_TEXT, " "]
    body = {"reviews": reviews, "source": "shop", "priority": "high", "keep_text": True, "key": None}
    response = api.post("/v1/jobs", json=body)
    job = response.json()["id"]
    assert (response.status_code, response.json()["submitted"]) == (202, 3)

    status = api.request_json("GET", response.headers["location"], params={"wait": 30})
    assert status == json.loads(api.cluster.run_cli("status", job, "--json").stdout)
    assert (status["state"], status["source"], status["priority"]) == ("done", "shop", "high")
    assert (status["scored"], status["reasons"]) == (2, {"empty": 1})
    assert api.fetch_results(job, "review_id", "label", "reason", "metadata", "text") == [
        ("r-1", "positive", None, {"stars": 5}, POSITIVE_TEXT),
        (f"{job}:2", "negative", None, None, NEGATIVE_TEXT),
        (f"{job}:3", None, "empty", None, " "),
    ]
    assert [item["id"] for item in api.request_json("GET", "/v1/jobs?limit=1")["jobs"]] == [job]


@pytest.mark.parametrize(
    ("review", "reason"),
    [
        ("17", "invalid"),
        ("null", "invalid"),
        ('{"text": NaN}', "invalid"),
        ('{"text": 1e999}', "invalid"),
        (r'{"text": "Great", "id": "a\u0000b"}', "invalid"),
        (r'{"text": "Great", "id": "\ud83d"}', "invalid"),
        pytest.param('{"text": "Great", "id": ' + "9" * 5_000 + "}", "invalid", id="huge id"),
        pytest.param(DEEPLY_NESTED_JSON, "invalid", id="deep review"),
        pytest.param('{"text": "Great", "metadata": {"a": ' + DEEPLY_NESTED_JSON + "}}", "invalid", id="deep metadata"),
        pytest.param(json.dumps("good " * 300_000), "too_long", id="long"),
        (r'"I love it, it is great \ud83d"', None),
        (r'{"text": "I love it\u0000 it is great", "metadata": {"stars": NaN}}', None),
    ],
)
def test_invalid_review_causes_only_one_rejection(api: ApiClient, review, reason):
    text_with_escapes = f'{POSITIVE_TEXT} \\" {"[" * 80} \\'
    body = f'{{"reviews": [{json.dumps(text_with_escapes)}, {review}, "{NEGATIVE_TEXT}"], "keep_text": true}}'
    job = api.request_json("POST", "/v1/jobs", 202, content=body)["id"]
    first, middle, last = api.fetch_results(job, "reason", "text")
    assert (first, middle[0], last) == ((None, text_with_escapes), reason, (None, NEGATIVE_TEXT))

    synchronous_results = api.request_json("POST", "/v1/score", content=body.replace(', "keep_text": true', ""))[
        "results"
    ]
    assert [result["reason"] for result in synchronous_results] == [None, reason, None]


def test_reused_key_returns_the_same_job_or_409(api: ApiClient):
    job = api.submit_job([POSITIVE_TEXT, NEGATIVE_TEXT], key="monday")
    assert api.submit_job([POSITIVE_TEXT, NEGATIVE_TEXT], key="monday") == job
    assert f"belongs to job {job}" in api.request_error(
        409, json={"reviews": [NEGATIVE_TEXT, POSITIVE_TEXT], "key": "monday"}
    )
    assert api.request_json("GET", f"/v1/jobs/{job}")["submitted"] == 2


@pytest.mark.parametrize(
    ("body", "status", "expected_text"),
    [
        ("", 400, "not JSON"),
        ('{"reviews": ["my secret", ', 400, "not JSON"),
        pytest.param('{"reviews": ' + "[" * 100_000, 400, "not JSON", id="never closed"),
        ('["my secret"]', 422, "Expected `object`"),
        ("{}", 422, "`reviews`"),
        ('{"reviews": "my secret"}', 422, "Expected `array`"),
        ('{"reviews": ["my secret"], "sorce": "shop"}', 422, "unknown field `sorce`"),
        ('{"reviews": ["my secret"], "priority": "urgent"}', 422, "priority"),
        (r'{"reviews": ["my secret"], "key": "\ud83d"}', 422, "key"),
        (r'{"reviews": ["my secret"], "\ud83d": 1}', 422, "surrogate"),
        (r'{"reviews": ["my secret"], "model": "a\u0000"}', 422, "no model"),
    ],
)
def test_invalid_request_returns_the_cause_and_creates_no_job(api: ApiClient, body, status, expected_text):
    before = api.cluster.fetch_value("SELECT count(*) FROM scoreline_jobs")
    detail = api.request_error(status, content=body)
    assert expected_text in detail
    assert "secret" not in detail + api.process.log
    assert api.cluster.fetch_value("SELECT count(*) FROM scoreline_jobs") == before


def test_query_options_with_a_json_body_are_rejected(api: ApiClient):
    assert "go in the body" in api.request_error(422, "/v1/jobs?key=k", json={"reviews": [POSITIVE_TEXT]})


@pytest.mark.parametrize(
    "media_type", ["application/x-www-form-urlencoded", "text/plain", "application/json; charset=utf-8"]
)
def test_json_is_accepted_with_default_client_content_types(api: ApiClient, media_type):
    body = json.dumps({"reviews": [POSITIVE_TEXT]})
    assert (
        api.request_json("POST", "/v1/jobs", 202, content=body, headers={"Content-Type": media_type})["submitted"] == 1
    )


def test_json_may_be_gzipped(api: ApiClient):
    body, headers = (
        gzip.compress(json.dumps({"reviews": [POSITIVE_TEXT, NEGATIVE_TEXT]}).encode()),
        {"Content-Encoding": "gzip"},
    )
    assert api.request_json("POST", "/v1/jobs", 202, content=body, headers=headers)["submitted"] == 2
    assert "gzip" in api.request_error(400, content=body[:-9], headers=headers)
    assert "gzip" in api.request_error(415, content=body, headers={"Content-Encoding": "br"})


def test_model_must_be_a_registered_name_not_a_path(api: ApiClient):
    directory = write_tiny_model(api.cluster.working_directory / "nearby", labels=("bad", "okay", "good"), name="three")
    for path in "/v1/jobs", "/v1/score":
        for name in str(directory), "nearby":
            assert "There is no model" in api.request_error(422, path, json={"reviews": ["okay"], "model": name})
    resolve_model(api.cluster.database, directory)

    assert api.fetch_results(api.submit_job(["okay"], model="three"), "label") == [("okay",)]
    scored = api.request_json("POST", "/v1/score", json={"reviews": ["okay"], "model": "three"})
    assert scored["model_name"] == "three"
    assert (scored["results"][0]["label"], scored["results"][0]["p_positive"]) == ("okay", None)


def test_score_returns_results_in_order_and_stores_nothing(api: ApiClient):
    before = api.cluster.fetch_value("SELECT count(*) FROM scoreline_jobs")
    results = api.request_json("POST", "/v1/score", json={"reviews": [POSITIVE_TEXT, "", {"text": NEGATIVE_TEXT}]})[
        "results"
    ]
    assert [(r["label"], r["reason"]) for r in results] == [("positive", None), (None, "empty"), ("negative", None)]
    for result, expected in zip(
        results[::2], scoreline.Scorer().score([POSITIVE_TEXT, NEGATIVE_TEXT]).probabilities, strict=True
    ):
        assert list(result["probabilities"].values()) == pytest.approx(expected, abs=1e-5)
        assert (result["probability"], result["p_positive"]) == pytest.approx((max(expected), expected[1]), abs=1e-5)
    assert api.request_json("POST", "/v1/score", json={"reviews": []})["results"] == []
    assert "10,000" in api.request_error(413, "/v1/score", json={"reviews": ["good"] * 10_001})
    assert api.cluster.fetch_value("SELECT count(*) FROM scoreline_jobs") == before


def test_forget_erases_by_id_and_by_metadata(api: ApiClient):
    authors = {"f-1": "a-1", "f-2": "a-2", "f-3": "a-3"}
    reviews = [{"id": name, "text": POSITIVE_TEXT, "metadata": {"author": author}} for name, author in authors.items()]
    job = api.submit_job(reviews, source="forum")
    assert api.request_json("POST", "/v1/forget", json={"ids": ["f-1"], "source": "elsewhere"}) == {"forgotten": 0}
    assert api.request_json("POST", "/v1/forget", json={"ids": ["f-1"]}) == {"forgotten": 1}
    assert api.request_json("POST", "/v1/forget", json={"metadata": {"author": "a-3"}}) == {"forgotten": 1}
    assert api.fetch_results(job, "review_id") == [("f-2",)]
    assert "Specify the reviews" in api.request_error(422, "/v1/forget", json={"source": "forum"})


def test_openapi_document_matches_routes_and_responses(api: ApiClient):
    document = api.request_json("GET", "/openapi.json")
    schemas = document["components"]["schemas"]
    assert {(method, path) for path, methods in document["paths"].items() for method in methods} == {
        *(("get", f"/v1/jobs{suffix}") for suffix in ("", "/{id}", "/{id}/results", "/{id}/download")),
        *(("post", f"/v1/{suffix}") for suffix in ("jobs", "jobs/{id}/cancel", "jobs/{id}/retry", "score", "forget")),
    }
    assert set(re.findall(r"#/components/schemas/(\w+)", json.dumps(document))) <= set(schemas)
    assert schemas["Submission"]["required"] == ["reviews"]
    job = api.submit_job([POSITIVE_TEXT])
    assert set(next(api.iterate_result_pages(job))[0]) == set(schemas["Result"]["properties"])
    assert set(api.request_json("GET", f"/v1/jobs/{job}")) == set(schemas["Job"]["properties"])
    assert api.get("/docs").status_code == 404


def test_slow_model_limits_the_request_size(api: ApiClient, tmp_path):
    manifest = write_tiny_model(tmp_path / "slow", name="slow") / "manifest.json"
    overrides = {"bytes_per_second": 1_000, "precision": "fp16"}  # fp16 batches are sized for a GPU
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | overrides))
    register_model(api.cluster.database, ModelDirectory.from_path(manifest.parent))
    results = api.request_json("POST", "/v1/score", json={"reviews": ["good", "bad"] * 10, "model": "slow"})["results"]
    assert [result["label"] for result in results] == ["positive", "negative"] * 10
    assert "about 40 s" in api.request_error(413, "/v1/score", json={"reviews": ["good"] * 100, "model": "slow"})
    assert "2,000 bytes" in api.request_error(413, "/page/explain", json={"text": "good " * 500, "model": "slow"})
