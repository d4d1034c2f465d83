import gzip
import time
from unittest import mock

import pytest

from scoreline.web.sessions import create_session, is_valid_session
from tests.cluster import Cluster
from tests.web.server import POSITIVE_TEXT, ApiClient, read_status_code

TOKEN = "long-and-random"
BODY = {"reviews": [POSITIVE_TEXT]}


@pytest.fixture(scope="module")
def authenticated_api(tmp_path_factory):
    directory = tmp_path_factory.mktemp("guarded")
    with (
        Cluster(f"sqlite:///{directory}/scoreline.db", None, directory) as cluster,
        ApiClient(cluster, SCORELINE_API_TOKEN=TOKEN) as api,
    ):
        yield api


def create_aged_session(age_seconds):
    with mock.patch("itsdangerous.TimestampSigner.get_timestamp", return_value=int(time.time()) - age_seconds):
        return create_session(TOKEN.encode())


def test_every_route_requires_the_token(authenticated_api: ApiClient):
    for path, methods in authenticated_api.request_json("GET", "/openapi.json")["paths"].items():
        for method in methods:
            for authorization in b"", b"Bearer", b"Bearer long", b"Bearer \xe9", f"Basic {TOKEN}".encode():
                assert "Bearer" in authenticated_api.request_error(
                    401, path.format(id=1), method, headers={"Authorization": authorization}
                )
    assert authenticated_api.cluster.fetch_value("SELECT count(*) FROM scoreline_jobs") == 0


def test_token_is_checked_before_the_body_is_read(authenticated_api: ApiClient):
    with authenticated_api.send_request_head(
        "POST /v1/jobs", "Content-Length: 100", "Expect: 100-continue"
    ) as connection:
        assert read_status_code(connection) == 401


def test_token_is_accepted_with_any_host_and_is_never_logged(authenticated_api: ApiClient):
    headers = {"Authorization": f"Bearer {TOKEN}", "Host": "reviews.example"}
    authenticated_api.request_json(
        "POST", "/v1/jobs?format=txt&key=order-17", 202, content=POSITIVE_TEXT, headers=headers
    )
    assert not any(secret in authenticated_api.process.log for secret in (TOKEN, POSITIVE_TEXT, "order-17"))


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://shop.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "shop.example", "Origin": "http://shop.example", "Sec-Fetch-Site": "same-origin"},
        {"Host": "127.0.0.1.shop.example"},
    ],
)
def test_cross_site_requests_are_rejected(api: ApiClient, headers):
    api.request_error(403, json=BODY, headers=headers)
    api.request_error(403, method="GET", headers=headers)


@pytest.mark.parametrize("host", ["localhost:8000", "127.0.0.1", "[::1]:8000"])
def test_same_origin_requests_are_accepted(api: ApiClient, host):
    headers = {"Host": host, "Origin": f"http://{host}", "Sec-Fetch-Site": "same-origin"}
    api.request_json("POST", "/v1/jobs", 202, json=BODY, headers=headers)


@pytest.mark.parametrize(
    ("path", "media_type", "size"),
    [
        *((path, "application/json", 64_000_001) for path in ("/v1/jobs", "/v1/score", "/v1/forget")),
        *(("/v1/jobs", media_type, 1_000_000_001) for media_type in ("text/csv", "multipart/form-data; boundary=x")),
    ],
)
def test_oversized_content_length_is_rejected_before_the_body_is_sent(api: ApiClient, path, media_type, size):
    with api.send_request_head(f"POST {path}", f"Content-Type: {media_type}", f"Content-Length: {size}") as connection:
        assert read_status_code(connection) == 413


def test_oversized_chunked_body_is_rejected_before_it_ends(api: ApiClient):
    with api.send_request_head("POST /v1/jobs", "Transfer-Encoding: chunked") as connection:
        for _ in range(65):
            connection.sendall(b"%x\r\n%s\r\n" % (1_000_000, b" " * 1_000_000))
        assert read_status_code(connection) == 413


def test_json_is_limited_by_decompressed_size_and_value_count(api: ApiClient):
    compressed = gzip.compress(b" " * 65_000_000, 1)
    assert "64 MB" in api.request_error(413, content=compressed, headers={"Content-Encoding": "gzip"})
    assert "values" in api.request_error(413, content=b'{"reviews": [' + b"{}," * 1_100_000 + b"{}]}")
    response = api.request_json("POST", "/v1/score", json={"reviews": ["good" + "," * 900_000] * 3})
    assert len(response["results"]) == 3


def test_only_probes_and_static_files_are_public(authenticated_api: ApiClient):
    assert [authenticated_api.get(path).text for path in ("/healthz", "/readyz")] == ["ok\n"] * 2
    assert authenticated_api.get("/static/main.js").status_code == 200
    for path in "/", "/metrics", "/page/jobs", "/page/workers", "/page/models", "/page/results/negative":
        assert authenticated_api.get(path).status_code == 401
    with authenticated_api.send_request_head("GET /static/../index.py") as connection:
        assert read_status_code(connection) == 404
    assert (
        "scoreline_backlog_reviews"
        in authenticated_api.get("/metrics", headers={"Authorization": f"Bearer {TOKEN}"}).text
    )


def test_session_is_accepted_only_if_same_origin_authentic_and_unexpired(authenticated_api: ApiClient):
    def request_status(method, path, session, **headers):
        return authenticated_api.request(
            method, path, headers={"Cookie": f"scoreline_session={session}", **headers}
        ).status_code

    csrf_header = {"X-Scoreline-Page": "1"}
    authenticated_api.request_error(403, "/page/session", json={"token": TOKEN})
    authenticated_api.request_error(401, "/page/session", json={"token": ""}, headers=csrf_header)
    response = authenticated_api.post(
        "/page/session", json={"token": TOKEN}, headers=csrf_header | {"Origin": "https://reviews.example"}
    )
    authenticated_api.cookies.clear()
    cookie, *attributes = response.headers["set-cookie"].split("; ")
    session = cookie.partition("=")[2]
    assert {"HttpOnly", "SameSite=strict", "Secure"} <= set(attributes) and TOKEN not in session

    assert (
        request_status("GET", "/page/jobs", session),
        request_status("POST", "/v1/jobs/99/cancel", session, **csrf_header),
    ) == (200, 404)
    assert request_status("POST", "/v1/jobs/99/cancel", session) == 403
    assert request_status("GET", "/page/jobs", session, **{"Sec-Fetch-Site": "same-site"}) == 403
    for invalid_session in f"9{session}", "x.y", create_aged_session(13 * 3_600), create_session(b"another"):
        assert request_status("GET", "/page/jobs", invalid_session) == 401


@pytest.mark.parametrize(("age_seconds", "expected"), [(-5, True), (12 * 3_600 - 60, True), (12 * 3_600 + 1, False)])
def test_session_lasts_12_hours_and_tolerates_clock_skew(age_seconds, expected):
    assert is_valid_session(create_aged_session(age_seconds), TOKEN.encode()) is expected


@pytest.mark.parametrize("session", ["", ".", "..", "é.é.é", f"9999999999.{'0' * 64}"])
def test_malformed_session_is_invalid(session):
    assert not is_valid_session(session, TOKEN.encode())
