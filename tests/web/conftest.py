"""Servers are shared between tests, since each takes 1-2 s to start."""

import pytest

from tests.cluster import Cluster
from tests.servers import Redis
from tests.web.server import ApiClient


@pytest.fixture(scope="package")
def api(tmp_path_factory):
    """A server with the default configuration: SQLite, no broker and no token."""
    directory = tmp_path_factory.mktemp("api")
    with Cluster(f"sqlite:///{directory}/scoreline.db", None, directory) as cluster, ApiClient(cluster) as api:
        yield api


@pytest.fixture(scope="package", params=["sqlite", "postgresql"])
def workerless_api(request, tmp_path_factory):
    """A server on each kind of database, with a broker but no worker, so that jobs stay pending."""
    directory = tmp_path_factory.mktemp("idle")
    url = f"sqlite:///{directory}/scoreline.db"
    if request.param == "postgresql":
        url = request.getfixturevalue("postgres").create_database()
    with Redis() as redis, Cluster(url, redis.url, directory) as cluster, ApiClient(cluster) as api:
        yield api
