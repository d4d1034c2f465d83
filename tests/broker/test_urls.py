"""The broker URL forms of redis-py and Celery, against one real server."""

import subprocess
from contextlib import closing

import kombu
import pytest
import redis

from scoreline.broker.celery_worker import Transport
from scoreline.broker.connections import build_pool_options
from scoreline.broker.redis_broker import Broker
from scoreline.broker.urls import parse_broker_url
from scoreline.errors import SettingsError, UnreachableError
from scoreline.ingest.consumer_loop import drain_consumers
from tests.broker.helpers import assert_every_input_is_scored, open_producer
from tests.cluster import Cluster
from tests.db_helpers import POSITIVE_TEXT
from tests.servers import Redis, Sentinel, find_executable, reserve_port

PASSWORD = "p@s;s"


class Credentials(redis.CredentialProvider):
    def get_credentials(self):
        return "default", PASSWORD


@pytest.fixture(scope="module")
def url_fields(tmp_path_factory):
    """Start a server that listens on TCP, TLS and a Unix socket, and return the fields for the URL templates."""
    directory, tls_port, sentinel_tls_port = tmp_path_factory.mktemp("tls"), reserve_port(), reserve_port()
    key, certificate = directory / "key.pem", directory / "certificate.pem"
    command = [
        find_executable("openssl"),
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-keyout",
        key,
        "-out",
        certificate,
    ]
    subject = ["-subj", "/CN=scoreline", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command, *subject], check=True, capture_output=True)
    tls = ["--tls-auth-clients", "no", "--tls-cert-file", certificate, "--tls-key-file", key]
    sentinel_tls = [
        *tls,
        "--tls-port",
        sentinel_tls_port,
        "--tls-replication",
        "yes",
        "--tls-ca-cert-file",
        certificate,
    ]
    with (
        Redis(options=[*tls, "--tls-port", tls_port, "--unixsocket", "redis.sock"]) as server,
        Sentinel(tls_port, "other", PASSWORD, sentinel_tls) as sentinel,
    ):
        server.client.config_set("requirepass", PASSWORD)
        yield {
            "auth": ":p%40s;s@",
            "tcp": f"127.0.0.1:{server.port}",
            "tls": f"127.0.0.1:{tls_port}",
            "tls_port": tls_port,
            "sentinel": f"127.0.0.1:{sentinel.port}",
            "sentinel_tls": f"127.0.0.1:{sentinel_tls_port}",
            "closed": f"127.0.0.1:{reserve_port()}",
            "socket": server.working_directory / "redis.sock",
            "ca": f"ssl_ca_certs={certificate}",
        }


@pytest.fixture
def plain_url(url_fields):
    return "redis://{auth}{tcp}/3".format(**url_fields).replace(";", "%3B")


@pytest.fixture
def redis_client(plain_url):
    with redis.Redis.from_url(plain_url) as client:
        client.flushall()
        yield client


@pytest.mark.parametrize(
    "template",
    [
        "redis://{auth}{tcp}/3?protocol=3",
        "redis://{auth}{tcp}/3?protocol=2",
        "redis://{auth}{tcp}/3?decode_responses=true&encoding=utf-16&legacy_responses=false",
        "REDIS://default{auth}{tcp}?db=3&max_connections=1&timeout=1&socket_timeout=0.1&health_check_interval=1",
        "redis://{tcp}/3?password=p@s;s&visibility_timeout=3600&client_name=shop&retry_on_timeout=true",
        "redis://{tcp}/3?credential_provider=tests.broker.test_urls.Credentials",
        "redis://{auth}{closed}/3;redis://{auth}{tcp}/3",
        "rediss://{auth}{tls}/3?{ca}",
        "rediss://{auth}{tls}/3?{ca}&ssl_cert_reqs=required",
        "rediss://{auth}{tls}/3?ssl_cert_reqs=CERT_NONE",
        "rediss://{auth}{tls}/3?ssl_cert_reqs=none",
        "rediss://{auth}localhost:{tls_port}/3?{ca}&ssl_check_hostname=false",
        "redis://{auth}{tls}/3?{ca}&ssl_cert_reqs=CERT_OPTIONAL",
        "sentinel://{auth}{sentinel_tls}/3?master_name=reviews&sentinel_username=default&sentinel_password=other&{ca}",
        "sentinel://{auth}{sentinel}/3?master_name=reviews&sentinel_password=other&sentinel_ssl=false&{ca}",
        "unix://{auth}{socket}?db=3&socket_keepalive=true",
        "redis+socket://{auth}{socket}?virtual_host=3",
    ],
)
def test_url_form_works_for_the_inputs_and_for_kombu(template, url_fields, plain_url, redis_client, tmp_path):
    url = template.format(**url_fields)
    redis_client.xadd("scoreline:inbox", {"text": POSITIVE_TEXT})
    with open_producer(plain_url) as send_task:
        send_task()
    with Cluster(f"sqlite:///{tmp_path}/scoreline.db", url, tmp_path) as cluster:
        drain_consumers(cluster.submitter)
        assert cluster.fetch_rows("SELECT submitted FROM scoreline_jobs") == [(1,), (1,)]
    options = {"redis_options": build_pool_options(parse_broker_url(url)), "global_keyprefix": "scoreline:"}
    with kombu.Connection(transport=Transport, transport_options=options) as connection:
        assert connection.SimpleQueue("work", no_ack=True).get(timeout=5).headers["task"] == "scoreline.work"


@pytest.mark.parametrize(
    "template",
    [
        "rediss://{auth}{tls}/3?{ca}&ssl_cert_reqs=CERT_REQUIRED&protocol=3&decode_responses=true",
        "redis+socket://{auth}{socket}?virtual_host=3",
    ],
)
def test_worker_scores_every_input(template, url_fields, plain_url, redis_client, postgres, tmp_path):
    with (
        Cluster(postgres.create_database(), template.format(**url_fields), tmp_path) as cluster,
        open_producer(plain_url) as send_task,
    ):
        worker = cluster.spawn_worker(CELERY_BROKER_URL="redis://{closed}/0".format(**url_fields))
        assert_every_input_is_scored(cluster, redis_client, send_task)
        assert worker.log.count("\n") == 1


@pytest.mark.parametrize(
    "template",
    [
        "rediss://{auth}{tls}",
        "rediss://{auth}{tls}?ssl_cert_reqs=CERT_REQUIRED",
        "redis://{auth}{tls}?ssl=true",
        "rediss://{auth}localhost:{tls_port}?{ca}",
    ],
)
def test_certificate_and_host_name_are_verified(template, url_fields):
    with (
        closing(Broker(template.format(**url_fields), "database-identity")) as broker,
        pytest.raises(UnreachableError, match="certificate verify failed"),
    ):
        broker.verify_identity()


@pytest.mark.parametrize(
    ("url", "expected_message"),
    [
        ("redis://:12?hunter2@127.0.0.1", "percent-encoded"),
        ("redis://:12#hunter2@127.0.0.1", "percent-encoded"),
        ("redis://:hunter2@127.0.0.1;sentinel://127.0.0.1", "cannot be read"),
        ("redis://:hunter2@127.0.0.1?socket_timeout=long", "cannot be read"),
        ("redis://:hunter2@127.0.0.1?credential_provider=missing.Provider", "credential_provider=missing.Provider"),
        ("rediss://:hunter2@127.0.0.1?ssl_cert_reqs=yes", "ssl_cert_reqs=yes must be"),
        ("rediss://:hunter2@127.0.0.1?ssl_ca_cert=ca.pem", "ssl_ca_cert is not"),
        ("rediss://:hunter2@127.0.0.1?ssl_ca_certs=missing.pem", "missing.pem does not exist"),
        ("sentinel://:hunter2@127.0.0.1", "master_name=NAME"),
        ("unix://:hunter2@", "cannot be read"),
    ],
)
def test_invalid_url_is_refused_without_its_password(url, expected_message):
    with pytest.raises(SettingsError, match=expected_message) as raised:
        parse_broker_url(url)
    assert "hunter2" not in str(raised.value)
