from contextlib import contextmanager

import psycopg
import pytest

from tests.cluster import Cluster
from tests.servers import Postgres, wait_until


@pytest.fixture
def dedicated_cluster(redis_server, tmp_path):
    """A cluster with a dedicated PostgreSQL server, which the test may stop."""
    with Postgres() as postgres, Cluster(postgres.build_database_url(), redis_server.url, tmp_path) as cluster:
        cluster.postgres = postgres
        yield cluster


@pytest.fixture
def block_commits():
    """A context manager that blocks workers' commits, while their batches stay leased.

    It yields a function that waits for a blocked commit, and returns the number of blocked commits.
    """

    @contextmanager
    def lock_outcomes(cluster):
        cluster.client.jobs()  # creates the schema
        blocked_count_query = (
            "SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = 'scoreline_outcomes'::regclass"
        )
        connection = psycopg.connect(cluster.database_url)
        try:
            connection.execute("LOCK TABLE scoreline_outcomes IN SHARE MODE")
            yield lambda: wait_until(lambda: cluster.fetch_value(blocked_count_query))
        finally:
            connection.close()

    return lock_outcomes
