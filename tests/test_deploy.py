"""The Kubernetes manifests refer only to commands, environment variables, ports and views that exist."""

import json
import re
import socket
from functools import partial
from pathlib import Path

import httpx
import pytest
import yaml

from tests.cluster import Cluster
from tests.db_helpers import POSITIVE_TEXT, drain_queue, enqueue_reviews
from tests.servers import wait_until
from tests.tiny_models import write_tiny_model

REPOSITORY_ROOT = Path(__file__).parent.parent
MANIFEST_DIRECTORY = REPOSITORY_ROOT / "deploy/kubernetes"
KUSTOMIZATION = yaml.safe_load((MANIFEST_DIRECTORY / "kustomization.yaml").read_text())
RESOURCES = {
    (resource["kind"], resource["metadata"]["name"]): resource
    for file_name in KUSTOMIZATION["resources"]
    for resource in yaml.safe_load_all((MANIFEST_DIRECTORY / file_name).read_text())
}
SHARED_POD_SPEC = yaml.safe_load((MANIFEST_DIRECTORY / "pods.yaml").read_text())["spec"]["template"]["spec"]
CONFIG_MAP = dict(literal.split("=") for literal in KUSTOMIZATION["configMapGenerator"][0]["literals"])
SECRET_KEYS = re.findall(r"^(\w+)=", (MANIFEST_DIRECTORY / "secret.example.env").read_text(), re.MULTILINE)


def test_each_scoreline_variable_in_the_config_map_takes_effect(cluster, tmp_path):
    environment = {name: value for name, value in CONFIG_MAP.items() if name.startswith("SCORELINE_")}
    # A variable that is added to the ConfigMap needs its own assertion below.
    assert set(environment) == {"SCORELINE_CACHE_DIR", "SCORELINE_LOG_FORMAT", "SCORELINE_MODEL_MEMORY"}
    cache_directory = tmp_path / "pod" / Path(environment["SCORELINE_CACHE_DIR"]).relative_to("/")
    environment["SCORELINE_CACHE_DIR"] = str(cache_directory)

    worker = cluster.spawn_worker(**environment)
    status = cluster.client.submit([POSITIVE_TEXT], model=write_tiny_model(tmp_path / "model")).wait(60)
    worker.terminate()
    worker.wait(30)

    assert status.scored == 1
    assert (cache_directory / "models" / status.model_id / "manifest.json").is_file()
    assert {type(json.loads(line)) for line in worker.log.splitlines()} == {dict}
    result = cluster.run_cli("worker", status=1, **environment | {"SCORELINE_MODEL_MEMORY": "invalid-size"})
    assert "SCORELINE_MODEL_MEMORY" in result.stderr
    assert "invalid-size" in result.stderr


def test_pods_run_as_the_user_that_the_dockerfile_creates():
    user_id = SHARED_POD_SPEC["securityContext"]["runAsUser"]
    assert f"\nUSER {user_id}\n" in (REPOSITORY_ROOT / "Dockerfile").read_text()


@pytest.mark.parametrize("deployment_name", ["scoreline-worker", "scoreline-serve"])
def test_container_passes_its_probes_and_exits_within_the_grace_period(cluster, deployment_name):
    pod_spec = RESOURCES["Deployment", deployment_name]["spec"]["template"]["spec"]
    (container,), (shared_container,) = pod_spec["containers"], SHARED_POD_SPEC["containers"]
    secret = cluster.environment | {"SCORELINE_API_TOKEN": "a-long-random-secret"}
    secret_key_by_variable = {
        variable["name"]: variable["valueFrom"]["secretKeyRef"]["key"]
        for variable in shared_container["env"] + container.get("env", [])
    }
    assert set(secret_key_by_variable.values()) <= set(SECRET_KEYS)
    environment = {name: value for name, value in CONFIG_MAP.items() if not value.startswith("/cache/")}
    environment |= {name: secret[key] for name, key in secret_key_by_variable.items()}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        free_port = listener.getsockname()[1]
    (port_spec,) = container["ports"]
    replacements = {"0.0.0.0": "127.0.0.1", str(port_spec["containerPort"]): free_port}
    assert set(replacements) <= set(container["args"])
    arguments = [replacements.get(argument, argument) for argument in container["args"]]
    process = cluster.start_cli(*arguments, SCORELINE_PROCESSES="1", **environment)

    def is_probe_successful(path):
        assert process.poll() is None, process.log
        try:
            return httpx.get(f"http://127.0.0.1:{free_port}{path}", trust_env=False).status_code == 200
        except httpx.TransportError:
            return False

    for probe_name in "startupProbe", "livenessProbe", "readinessProbe":
        probe = shared_container[probe_name]["httpGet"]
        assert probe["port"] == port_spec["name"]
        wait_until(partial(is_probe_successful, probe["path"]), 60, interval=0.1)
    process.terminate()
    assert process.wait(pod_spec["terminationGracePeriodSeconds"]) == 0


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_keda_query_returns_the_backlog_with_only_the_documented_grant(local):
    scaler_spec = RESOURCES["ScaledObject", "scoreline-worker"]["spec"]
    (trigger,) = scaler_spec["triggers"]
    (secret_ref,) = RESOURCES["TriggerAuthentication", trigger["authenticationRef"]["name"]]["spec"]["secretTargetRef"]
    assert secret_ref["key"] in SECRET_KEYS
    assert ("Deployment", scaler_spec["scaleTargetRef"]["name"]) in RESOURCES
    jobs = [enqueue_reviews(local, [POSITIVE_TEXT, POSITIVE_TEXT]) for _ in range(3)]
    jobs[0].cancel()
    local.fetch_rows(*re.findall(r"```sql\n([^`]*)```", (REPOSITORY_ROOT / "docs/kubernetes.md").read_text()))
    with Cluster(local.database_url.replace("postgres@", "keda@"), None, local.working_directory) as keda:
        assert keda.fetch_rows(trigger["metadata"]["query"]) == [(2.0,)]
        drain_queue(local)
        assert keda.fetch_rows(trigger["metadata"]["query"]) == [(0.0,)]
