"""A server that responds but cannot be used is refused with the cause, by submitters, workers and `doctor`."""

import re
from pathlib import Path

import pytest

import scoreline
from scoreline.errors import SettingsError
from tests.broker.helpers import assert_every_input_is_scored, get_broker_finding, open_producer
from tests.broker.proxy import run_proxy
from tests.cluster import Cluster
from tests.db_helpers import POSITIVE_TEXT
from tests.servers import Redis, Sentinel, reserve_port


def assert_doctor_reports(tmp_path, url, cause):
    finding = get_broker_finding(tmp_path, url)
    assert finding.verdict == "problem"
    assert cause in finding.detail
    assert not re.search("Cannot reach|hunter2", finding.detail)


def assert_refused(tmp_path, url, cause):
    assert_doctor_reports(tmp_path, url, cause)
    with scoreline.Client(f"sqlite:///{tmp_path}/scoreline.db", url) as client:
        with pytest.raises(SettingsError, match=cause):
            client.submit([POSITIVE_TEXT])
        assert client.jobs() == []


def create_user(server, rules):
    server.client.execute_command("ACL", "SETUSER", "shop", "on", ">hunter2", *rules.split())
    return server.url.replace("//", "//shop:hunter2@")


def test_cluster_mode_is_refused(tmp_path):
    with Redis(options=["--cluster-enabled", "yes", "--cluster-port", reserve_port()]) as server:
        server.client.execute_command("CLUSTER", "ADDSLOTS", *range(16_384))
        for url in server.url, f"{server.url}?db=1", f"{server.url}?protocol=2":
            assert_refused(tmp_path, url, "Redis Cluster is not supported")
        with Cluster(f"sqlite:///{tmp_path}/scoreline.db", server.url, tmp_path) as cluster:
            assert "Redis Cluster is not supported" in cluster.run_cli("worker", status=1).stderr


@pytest.mark.parametrize("options", [[], ["--rename-command", "HELLO", ""]], ids=["HELLO", "INFO"])
def test_old_version_is_refused(tmp_path, options):
    with Redis(options=options) as server:
        version = server.client.info()["redis_version"].encode()
        old_version = b"6.0.".ljust(len(version), b"9")
        with run_proxy(server.port, lambda reply: reply.replace(version, old_version)) as proxy:
            assert_refused(tmp_path, proxy.url, "Upgrade Redis to 6.2 or later")


def test_server_that_hides_its_version_is_accepted(tmp_path):
    with Redis(options=["--rename-command", "HELLO", "", "--rename-command", "INFO", ""]) as server:
        assert get_broker_finding(tmp_path, server.url).verdict == "warning"


@pytest.mark.parametrize("query", ["", "?protocol=2"])
def test_wrong_or_missing_password_is_refused(tmp_path, query):
    with Redis(password="secret") as server:
        for credentials in "", ":hunter2@", "nobody:secret@":
            assert_refused(tmp_path, f"redis://{credentials}127.0.0.1:{server.port}{query}", "refused the credentials")


def test_missing_database_is_refused(tmp_path, redis_server):
    assert_refused(tmp_path, f"{redis_server.url}?db=99", "no database number 99")


@pytest.mark.parametrize("rules", ["~other:* +@all", "~* +@all -@scripting", "~* +@all -@write"])
def test_acl_that_denies_submitting_is_refused(tmp_path, redis_server, rules):
    assert_refused(tmp_path, create_user(redis_server, rules), "ACL")


@pytest.mark.parametrize(("rules", "cause"), [("~scoreline:* +@all", "ACL"), ("~* +@all -xdel -scan", "SCAN, XDEL")])
def test_doctor_reports_an_acl_that_denies_only_workers(tmp_path, redis_server, rules, cause):
    assert_doctor_reports(tmp_path, create_user(redis_server, rules), cause)
    assert redis_server.client.keys() == []


def test_documented_acl_is_sufficient(tmp_path, redis_server, postgres):
    (rules,) = re.findall(
        r"ACL SETUSER \S+ on '\S+' '(.*)' (.*)", (Path(__file__).parents[2] / "docs/workers.md").read_text()
    )
    url = create_user(redis_server, " ".join(rules))
    assert get_broker_finding(tmp_path, url).verdict == "ok"
    with (
        Cluster(postgres.create_database(), url, tmp_path) as cluster,
        open_producer(redis_server.url, global_keyprefix="shop:") as send_task,
    ):
        cluster.spawn_worker()
        assert_every_input_is_scored(cluster, redis_server.client, send_task)


def test_doctor_reports_a_replica(tmp_path, redis_server):
    with Redis() as replica:
        replica.replicate_from(redis_server)
        assert_doctor_reports(tmp_path, replica.url, "read-only replica")


def test_wrong_sentinel_settings_are_refused(tmp_path):
    with Redis(password="secret") as primary, Sentinel(primary.port, "other", "secret") as sentinel:
        address = f"127.0.0.1:{sentinel.port}"
        for url, cause in {
            f"sentinel://:secret@{address}?master_name=reviews&sentinel_password=hunter2": "sentinel_password",
            f"sentinel://:secret@{address}?master_name=reviews": "sentinel_password",
            f"sentinel://:hunter2@{address}?master_name=reviews&sentinel_password=other": "refused the credentials",
            f"sentinel://:secret@{address}?master_name=shop&sentinel_password=other": "not monitor master_name=shop",
            f"redis://:other@{address}": "it is a Sentinel",
        }.items():
            assert_refused(tmp_path, url, cause)
