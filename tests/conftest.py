"""Fixtures that start their own servers. A missing server executable fails its tests instead of skipping them."""

import os

import pytest
from hypothesis import HealthCheck, settings

from tests.cluster import Cluster
from tests.servers import Postgres, Redis

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
# Tests run in parallel, so PyTorch's idle threads must not busy-wait.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.fixture(autouse=True)
def isolated_settings(monkeypatch, tmp_path):
    """Keep tests from using the developer's servers and model cache."""
    for name in [name for name in os.environ if name.startswith("SCORELINE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SCORELINE_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def redis_server():
    with Redis() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/scoreline.db"
    return request.getfixturevalue("postgres").create_database()


@pytest.fixture
def local(database_url, tmp_path):
    """A cluster with no broker, on each database backend."""
    with Cluster(database_url, None, tmp_path) as cluster:
        yield cluster


@pytest.fixture
def cluster(postgres, redis_server, tmp_path):
    """An empty PostgreSQL database and an empty Redis, with no worker yet."""
    with Cluster(postgres.create_database(), redis_server.url, tmp_path) as cluster:
        yield cluster
