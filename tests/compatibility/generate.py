"""Write the fixtures of a release to `data/COMMIT/`, by running that release's code.

Usage: python -m tests.compatibility.generate COMMIT
"""

import io
import json
import lzma
import os
import re
import socket
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from contextlib import closing, contextmanager
from pathlib import Path

import click
import sqlalchemy as sa

from tests.cluster import Cluster
from tests.compatibility import releases, scenario
from tests.compatibility.interfaces import list_service_names
from tests.servers import Postgres, Redis, find_executable, wait_until

ROOT = Path(__file__).resolve().parents[2]
PACKAGE_DIRECTORIES = ["schema", "worker", "training"]
# These name the release's private tables. They are saved with its fixtures, and run before `db upgrade`.
RESTORE_STATEMENTS = {
    "file_key": "UPDATE scoreline_submissions SET key = :new WHERE key = :old RETURNING id",
    "cursor_name": "UPDATE scoreline_marks SET reader = :new WHERE reader = :old RETURNING id",
    "timestamps": "UPDATE scoreline_marks SET created_at = CURRENT_TIMESTAMP",  # stream fingerprints expire
}
# `scoreline models use` would also store the 8 MB packaged model, as the previous one.
ACTIVATE_MODEL_STATEMENT = "UPDATE scoreline_ledger SET model_id = (SELECT id FROM scoreline_models WHERE name = :name)"
TIME_DEPENDENT_COLUMNS = {"oldest_seconds"}


@click.command(help=__doc__)
@click.argument("commit")
def generate_fixtures(commit):
    commit = subprocess.check_output(["git", "rev-parse", "--short=7", f"{commit}^{{commit}}"], cwd=ROOT, text=True)
    commit = commit.strip()
    with tempfile.TemporaryDirectory() as temporary, Postgres() as postgres:
        directory = Path(temporary).resolve()
        export_release(commit, directory / "release")
        expected = run_step("create_models", directory) | {"restore_statements": RESTORE_STATEMENTS, "databases": {}}
        with start_cluster(postgres.create_database(), directory / "services") as (cluster, redis_server):
            expected["service_names"] = list_service_names(cluster, redis_server)
            paths = [str(directory / "models" / name) for name in expected["models"]]
            model_ids = run_step("get_model_ids", directory, paths, environment=cluster.environment)
        for model, model_id in zip(expected["models"].values(), model_ids, strict=True):
            model["id"] = model_id

        files = {releases.MODELS_FILE: archive_models(directory)}
        urls = {"sqlite": f"sqlite:///{directory}/scoreline.db", "postgresql": postgres.create_database()}
        for dialect, url in urls.items():
            with start_cluster(url, directory / dialect) as (cluster, redis_server):
                fill_database(cluster, redis_server, directory / dialect, directory / "models")
                model_id = expected["models"][scenario.ACTIVE_MODEL]["id"]
                keys = releases.compute_location_keys(url, directory / dialect, model_id)
                releases.replace_keys(cluster, RESTORE_STATEMENTS, keys, releases.PLACEHOLDER_KEYS)
                identity = redis_server.client.get("scoreline:ledger").decode()
                expected["databases"][dialect] = {"identity": identity, "views": read_views(cluster)}
            files[releases.DATABASE_FILES[dialect]] = dump_sqlite(url) if dialect == "sqlite" else dump_postgresql(url)
        files[releases.EXPECTED_FILE] = format_json(expected).encode() + b"\n"
        write_files(files, releases.DATA_DIRECTORY / commit, local_paths=[directory, ROOT, Path(sys.prefix).resolve()])


def export_release(commit, directory):
    """Export `commit` to `directory`, and make every later subprocess import it and use its entry points."""
    content = subprocess.check_output(["git", "archive", commit, "pyproject.toml", *PACKAGE_DIRECTORIES], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        archive.extractall(directory, filter="data")
    project = tomllib.loads((directory / "pyproject.toml").read_text())["project"]
    metadata_directory = directory / f"scoreline-{project['version']}.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text(f"Name: scoreline\nVersion: {project['version']}\n")
    with (metadata_directory / "entry_points.txt").open("w") as file:
        for group, targets in {"console_scripts": project["scripts"], **project["entry-points"]}.items():
            print(f"[{group}]", *(f"{name} = {target}" for name, target in targets.items()), sep="\n", file=file)
    paths = [directory, *(directory / name for name in PACKAGE_DIRECTORIES), ROOT]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    os.environ["OMP_NUM_THREADS"] = "1"  # the models are too small to gain from threads
    for path in run_step("get_package_paths", directory):
        assert Path(path).is_relative_to(directory), f"{path} was imported instead of the release in {directory}"


def run_step(function_name, directory, *arguments, environment=None):
    """Call a function of `release_steps` with the release's code, in `directory`."""
    result_file = directory / "result.json"
    command = [sys.executable, "-m", "tests.compatibility.release_steps", function_name, json.dumps(arguments)]
    subprocess.run([*command, result_file], cwd=directory, env=environment, check=True)
    return json.loads(result_file.read_text())


@contextmanager
def start_cluster(database_url, directory):
    directory.mkdir()
    with Redis() as redis_server, Cluster(database_url, redis_server.url, directory) as cluster:
        yield cluster, redis_server


def fill_database(cluster, redis_server, directory, models_directory):
    scenario.write_input_files(directory)
    for name in scenario.ACTIVE_MODEL, "ngram":
        cluster.run_cli("models", "add", models_directory / name)
    cluster.fetch_rows(ACTIVATE_MODEL_STATEMENT, name=scenario.ACTIVE_MODEL)
    scenario.create_shop_table(cluster.fetch_rows)

    redis_server.client.xadd(scenario.STREAM, scenario.STREAM_ENTRY, id=scenario.STREAM_ENTRY_ID)
    worker = cluster.spawn_worker()
    wait_until(lambda: cluster.fetch_value("SELECT count(*) FROM scoreline_scores"))
    run_step("submit_finished_jobs", directory, environment=cluster.environment)
    for command in scenario.SINCE_COMMANDS.values():
        cluster.run_cli(*command)
    worker.terminate()
    worker.wait(60)

    run_step("submit_unfinished_jobs", directory, environment=cluster.environment)
    run_step("interrupt_file_scoring", directory, environment=cluster.environment)
    interrupted = cluster.fetch_rows(
        "SELECT source FROM scoreline_jobs WHERE state = 'incomplete' AND submitted > 0 AND submitted < :total "
        "ORDER BY source",
        total=len(scenario.REVIEWS),
    )
    assert interrupted == [("file",), ("keyed",)], f"only {interrupted} were interrupted during the upload"


def read_views(cluster):
    inspector = sa.inspect(sa.create_engine(cluster.database_url, poolclass=sa.NullPool))
    views = {}
    for view in sorted(inspector.get_view_names()):
        columns = [each["name"] for each in inspector.get_columns(view) if each["name"] not in TIME_DEPENDENT_COLUMNS]
        views[view] = releases.read_rows(cluster, view, columns)
    return views


def archive_models(directory):
    def remove_file_attributes(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for name in "models", "interrupted":
            archive.add(directory / name, name, filter=remove_file_attributes)
    return content.getvalue()


def dump_sqlite(url):
    """Return the database as one file, with no free pages, which could hold deleted rows."""
    path = Path(sa.make_url(url).database)
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("VACUUM")
        check_no_host_name("\n".join(connection.iterdump()))
    assert not path.with_name(f"{path.name}-wal").exists(), "another connection to the database is still open"
    return path.read_bytes()


def dump_postgresql(url):
    """Return plain SQL with no psql commands, and no settings that PostgreSQL 13 lacks."""
    command = [find_executable("pg_dump"), "--inserts", "--no-owner", "--no-privileges", url]
    dump = subprocess.check_output(command, encoding="utf-8")
    check_no_host_name(dump)
    return re.sub(r"^(\\(un)?restrict |SET transaction_timeout ).*\n", "", dump, flags=re.MULTILINE).encode()


def check_no_host_name(dump):
    assert not re.search(rf"\b{re.escape(socket.gethostname())}\b", dump), "the database contains the host name"


def format_json(value, indent=""):
    """Indent `value`, keeping each element of a list on one line."""
    inner = f"{indent} "
    if isinstance(value, dict):
        lines = [f"{inner}{json.dumps(key)}: {format_json(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + json.dumps(item, ensure_ascii=False) for item in value) + f"\n{indent}]"
    return json.dumps(value)


def write_files(files, output_directory, local_paths):
    for name, content in files.items():
        for path in local_paths:
            assert bytes(path) not in content, f"{name} contains the local path {path}"
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (output_directory / name).write_bytes(lzma.compress(content) if name.endswith(".xz") else content)


if __name__ == "__main__":
    generate_fixtures()
