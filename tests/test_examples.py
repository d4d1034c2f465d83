"""Each producer in examples/, against real servers and a real worker."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster import Cluster
from tests.servers import Redis, find_executable, wait_until
from tests.web.server import ApiClient

EXAMPLES_DIRECTORY = Path(__file__).parent.parent / "examples"
TOKEN = "long-and-random"
WITHOUT_SCORELINE = "import runpy, sys; sys.modules['scoreline'] = None; runpy.run_path(sys.argv[1])"

# For each example: its interpreter command, the program that it requires, and a substring of its expected output.
PRODUCERS = {
    "redis_cli.sh": (["sh"], "redis-cli", "-"),
    "curl.sh": (["sh"], "curl", '"label":"negative"'),
    "node.mjs": (["node"], "node", "r-1 positive\nr-2 negative\n"),
    "celery_task.py": ([sys.executable, "-c", WITHOUT_SCORELINE], sys.executable, "key"),
    "python_client.py": ([sys.executable], sys.executable, "r-1 positive\nr-2 negative\n"),
}


@pytest.fixture(scope="module")
def example_cluster(postgres, tmp_path_factory):
    with (
        Redis() as redis,
        Cluster(postgres.create_database(), redis.url, tmp_path_factory.mktemp("examples")) as cluster,
        ApiClient(cluster, SCORELINE_API_TOKEN=TOKEN) as api,
    ):
        cluster.spawn_worker()
        cluster.environment |= {"SCORELINE_API_URL": api.url, "SCORELINE_API_TOKEN": TOKEN, "no_proxy": "127.0.0.1"}
        yield cluster


def test_every_example_has_a_test_case():
    assert {path.name for path in EXAMPLES_DIRECTORY.glob("*.*")} == {*PRODUCERS, "README.md", "reviews.csv"}


@pytest.mark.parametrize("name", PRODUCERS)
def test_example_reviews_are_scored_and_stored(example_cluster, name):
    command, required_program, expected_output = PRODUCERS[name]
    environment = example_cluster.environment | {
        "PATH": f"{Path(find_executable(required_program)).parent}:{example_cluster.environment['PATH']}"
    }
    last_job_id = example_cluster.fetch_value("SELECT coalesce(max(id), 0) FROM scoreline_jobs")

    result = subprocess.run(
        [*command, EXAMPLES_DIRECTORY / name], env=environment, capture_output=True, text=True, timeout=90
    )

    assert result.returncode == 0, result.stderr
    assert expected_output in result.stdout
    query = "SELECT source, review_id, label, metadata FROM scoreline_scores WHERE job_id > :before ORDER BY review_id"
    wait_until(lambda: len(example_cluster.fetch_rows(query, before=last_job_id)) >= 2)
    assert example_cluster.fetch_rows(query, before=last_job_id) == [
        ("shop", "r-1", "positive", {"product": "kettle"}),
        ("shop", "r-2", "negative", None),
    ]
