"""libpq URLs: several hosts, IPv6 literals and sockets."""

import shutil
from contextlib import closing
from urllib.parse import quote

import pytest
import sqlalchemy as sa

from scoreline.db.database import Database, retry_on_outage
from scoreline.db.source_query import SourceQuery
from scoreline.db.urls import format_url, parse_url
from scoreline.errors import InputError, ScorelineError, UnreachableError
from tests.cluster import Cluster
from tests.db_helpers import POSITIVE_TEXT, enqueue_and_score
from tests.servers import Postgres, find_executable, reserve_port, wait_until


def run_query(url):
    with SourceQuery("SELECT 1", url).execute_query() as (_, pages):
        return next(pages)[0][0]


@pytest.mark.parametrize(
    ("text", "host", "port", "display_name"),
    [
        ("me:p%40,w@a:1,b:2/db", "a,b", "1,2", "me@a:1,b:2/db"),
        ("me:p%40,w@a,b:2/db", "a,b", ",2", "me@a,b:2/db"),
        ("me:p%40,w@a,b/db?port=7", "a,b", "7,7", "me@a:7,b:7/db"),
        ("me:p%40,w@[::1]:1,[2001:db8::2],b/db", "::1,2001:db8::2,b", "1,,", "me@[::1]:1,[2001:db8::2],b/db"),
        ("me:p%40,w@[::1]:1/db", "::1", 1, "me@[::1]:1/db"),
        ("me:p%40,w@%2Frun%2Fpg:1/db", "/run/pg", "1", "me@%2Frun%2Fpg:1/db"),
        ("me:p%40,w@/db?host=/run/pg,b&port=1,2", "/run/pg,b", "1,2", "me@%2Frun%2Fpg:1,b:2/db"),
        ("me:p%40,w@/db?host=a:1&host=b:2", "a,b", "1,2", "me@a:1,b:2/db"),
        ("a:1,b:2/db?user=me&password=p@,w", "a,b", "1,2", "a:1,b:2/db"),
        ("a:1/db?user=me&password=p@,w", "a", 1, "a:1/db"),
    ],
)
def test_a_url_gives_the_driver_its_hosts_and_survives_rendering(text, host, port, display_name):
    url = parse_url(f"postgresql://{text}")
    _, arguments = url.get_dialect()().create_connect_args(url)
    assert [arguments[name] for name in ("host", "port", "user", "password", "dbname")] == [
        host,
        port,
        "me",
        "p@,w",
        "db",
    ]
    assert format_url(url) == f"postgresql://{display_name}"
    assert parse_url(url.render_as_string(hide_password=False)) == url  # as local scoring processes receive it


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("postgres://me:pw@host:5432/db?sslmode=require", "postgresql://me@host:5432/db"),
        ("postgresql://me@corp:p/w@[::1]:1/my%20db", "postgresql://me%40corp@[::1]:1/my db"),
        ("postgresql://me@a,b/db", "postgresql://me@a,b/db"),
        ("postgresql://me@a,b:2/db", "postgresql://me@a,b:2/db"),
        ("postgresql://me@/db?host=a:1&host=b:2", "postgresql://me@/db"),
        ("postgresql:///db?host=/run/pg", "postgresql:///db"),
        ("postgresql://me:pw@a:1,b:2/db?target_session_attrs=any", "postgresql://me@a:1,b:2/db"),
    ],
)
def test_the_name_that_since_cursors_hash_is_stable(url, expected):
    assert SourceQuery("SELECT 1", url).source_name == expected


@pytest.mark.parametrize(
    "template",
    [
        "me:hunter2@{0},{0}/db",
        "me:a@hunter2@{0},{0}/db",
        "me:a@hunter2,b@{0}/db",
        "me:a@hunter2?b@{0}/db",
        "me:1?hunter2=b@{0}/db",
        "me:hunter2,{0}/db",
        "me:hunter2@{0},127.0.0.1:x/db",
        "me:hunter2@/db?host=127.0.0.1,127.0.0.1&port=1,2,3",
        "{0},{0}/db?password=a@hunter2",
    ],
)
def test_errors_contain_no_password(template):
    url = "postgresql://" + template.format(f"127.0.0.1:{reserve_port()}")
    for use_url in run_query, lambda url: Database(url).prepare_schema():
        with pytest.raises(ScorelineError) as raised:
            use_url(url)
        assert "hunter2" not in str(raised.value)
        assert "\n" not in str(raised.value)


def test_an_outage_names_the_cause_for_each_host():
    first_port, second_port = reserve_port(), reserve_port()
    url = f"postgresql://127.0.0.1:{first_port},127.0.0.1:{second_port}/db"
    causes = f"refused .*{first_port}.*; .*refused .*{second_port}"
    with pytest.raises(UnreachableError, match=causes):
        Database(url).prepare_schema()
    with pytest.raises(InputError, match=causes):
        run_query(url)


def test_a_socket_works_after_a_host_that_is_down(postgres, pgbouncer):
    name = sa.make_url(postgres.create_database()).database
    socket_directory = quote(str(pgbouncer.working_directory), safe="")
    url = f"postgresql://postgres@[::1]:{reserve_port()},{socket_directory}:{pgbouncer.port}/{name}"
    with closing(Database(url)) as database:
        assert database.prepare_schema() == database.get_identity()
    assert run_query(url) == 1


class Standby(Postgres):
    def __init__(self, primary):
        super(Postgres, self).__init__()
        self.user_options = primary.user_options
        options = [
            "-d",
            primary.build_database_url(),
            "-D",
            "data",
            "--write-recovery-conf",
            "--checkpoint=fast",
            "--no-sync",
        ]
        if self.user_options:
            shutil.chown(self.working_directory, **self.user_options)
        self.spawn_process(find_executable("pg_basebackup"), *options, **self.user_options)
        assert self.process.wait() == 0, (self.working_directory / "log").read_text()


def test_a_client_finds_the_primary_and_follows_a_failover(tmp_path):
    with Postgres() as primary, Standby(primary) as standby:
        url = f"postgresql://postgres@127.0.0.1:{standby.port},127.0.0.1:{primary.port}/postgres"
        with Cluster(url, None, tmp_path) as cluster, Cluster(standby.build_database_url(), None, tmp_path) as replica:
            job = cluster.client.submit([POSITIVE_TEXT])  # in a scoring process, which parses the URL again
            wait_until(
                lambda: replica.fetch_value("SELECT count(*) FROM scoreline_scores"),
                ignored_exceptions=sa.exc.ProgrammingError,
            )
            with pytest.raises(ScorelineError, match="standby"):
                replica.database.check_writable()
            with (
                closing(Database(f"{url}?target_session_attrs=standby")) as database,
                database.open_connection() as connection,
            ):
                assert connection.scalar(sa.func.pg_is_in_recovery())
            primary.stop()
            with pytest.raises(UnreachableError, match=r"read-only.*refused"):
                job.status()
            standby.execute_sql("SELECT pg_promote()")
            assert retry_on_outage(job.status).scored == 1
            assert enqueue_and_score(cluster, [POSITIVE_TEXT]).status().scored == 1
