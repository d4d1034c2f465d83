"""`scoreline models`: registering, activating and retiring models."""

import json
import logging
import os
import shutil

import pytest
from click.testing import CliRunner

import scoreline
from scoreline.cli.models import models as models_command
from scoreline.errors import InputError, KeyConflictError, ModelError, SettingsError
from scoreline.registry import disk_cache, store
from scoreline.scoring.model_directory import ModelDirectory
from tests.db_helpers import POSITIVE_TEXT, drain_queue, enqueue_and_score, enqueue_reviews
from tests.servers import wait_until
from tests.tiny_models import write_tiny_model


def invoke_models(*arguments, **environment):
    result = CliRunner().invoke(models_command, list(map(str, arguments)), env=environment, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def run_models(local, caplog):
    caplog.set_level(logging.INFO, "scoreline")
    return lambda *arguments: invoke_models(*arguments, SCORELINE_DATABASE_URL=local.database_url)


@pytest.fixture(scope="module")
def same_name_models(tmp_path_factory):
    """Two different models, both named "kitchen"."""
    parent_directory = tmp_path_factory.mktemp("kitchens")
    return [
        ModelDirectory.from_path(write_tiny_model(parent_directory / str(seed), name="kitchen", seed=seed))
        for seed in (1, 2)
    ]


def get_next_job_model_id(cluster, model=None, **options):
    return enqueue_reviews(cluster, ["great"], model, **options).status().model_id


def test_download_evicts_only_stale_models_from_the_disk_cache(local, same_name_models):
    database = local.database
    old, new = (store.register_model(database, directory).id for directory in same_name_models)
    cache_directory = disk_cache.fetch_model(database, old).path.parent
    for name in "0" * 32, "notes":
        (cache_directory / name).mkdir()
    for path in cache_directory.iterdir():
        os.utime(path, (0, 0))
    for model_id in old, new:
        disk_cache.fetch_model(database, model_id)
    assert {path.name for path in cache_directory.iterdir()} == {old, new, "notes"}


def test_read_only_commands_create_no_database(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "default  in use" in invoke_models()
    assert json.loads(invoke_models("show", "--json"))["manifest"]["labels"] == ["negative", "positive"]
    with pytest.raises(SettingsError, match="Is SCORELINE_DATABASE_URL set"):
        invoke_models("use", "kitchen")
    assert not list(tmp_path.iterdir())


def test_add_use_and_roll_back(local, run_models, same_name_models):
    custom_model, packaged = same_name_models[0], store.get_packaged_directory()
    with pytest.raises(ModelError, match="no previous model"):
        local.client.jobs(), run_models("use", "--previous")
    assert run_models("add", custom_model.path) == run_models("add", custom_model.path) == f"{custom_model.id}\n"
    assert enqueue_and_score(local, [POSITIVE_TEXT], source="shop").status().model_id == packaged.id
    run_models("use", "kitchen"), run_models("use", custom_model.id[:4])
    assert enqueue_and_score(local, ["great"], source="shop").status().model_id == custom_model.id
    states = {
        entry["name"]: (entry["in_use"], entry["previous"], entry["scored"])
        for entry in json.loads(run_models("--json"))
    }
    assert states == {"kitchen": (True, False, 1), "default": (False, True, 1)}
    details = json.loads(run_models("show", "kitchen", "--json"))
    assert details["bytes"] == sum((custom_model.path / name).stat().st_size for name in custom_model.files)
    assert details["manifest"] == json.loads((custom_model.path / "manifest.json").read_text())
    assert custom_model.id in run_models("show")
    rows_before = local.fetch_rows("SELECT * FROM scoreline_scores ORDER BY job_id")
    run_models("use", "--previous")
    assert get_next_job_model_id(local) == packaged.id
    assert local.fetch_value("SELECT model_id FROM scoreline_ledger") is None  # NULL selects the packaged model
    run_models("use", "--previous")
    assert get_next_job_model_id(local) == custom_model.id
    assert local.fetch_rows("SELECT * FROM scoreline_scores ORDER BY job_id") == rows_before


def test_name_resolves_to_the_newest_unretired_model(local, run_models, same_name_models, caplog):
    old, new = same_name_models
    run_models("use", old.path)
    keyed_job = enqueue_reviews(local, ["great"], "kitchen", key="k")
    run_models("add", new.path)
    assert f"now means {new.id[:12]}, and no longer {old.id[:12]}" in caplog.text
    assert (get_next_job_model_id(local, "kitchen"), get_next_job_model_id(local)) == (new.id, old.id)
    assert enqueue_reviews(local, ["great"], "kitchen", key="k").id == keyed_job.id
    with pytest.raises(KeyConflictError, match="its model is"):
        enqueue_reviews(local, ["great"], new.path, key="k")
    with pytest.raises(ModelError, match="Several models are called 'kitchen'"):
        run_models("retire", "kitchen")
    run_models("retire", new.id[:8])
    assert get_next_job_model_id(local, "kitchen") == old.id


def test_shadow_job_does_not_reassign_a_registered_name(local, same_name_models):
    old, new = same_name_models
    enqueue_reviews(local, ["great"], old.path)
    assert enqueue_reviews(local, ["great"], new.path, shadow=True).status().model_name == f"kitchen-{new.id[:6]}"
    assert get_next_job_model_id(local, "kitchen") == old.id


def test_invalid_names_and_ambiguous_ids_are_rejected(local, run_models, same_name_models):
    for name in "", "default", "a/b", "two\nlines":
        with pytest.raises(InputError, match="A model's name is"):
            run_models("add", same_name_models[0].path, "--name", name)
    run_models("add", same_name_models[0].path, "--name", "scullery")
    with pytest.raises(ModelError, match="It keeps that name"):
        run_models("add", same_name_models[0].path, "--name", "pantry")
    for name in "kitchen", same_name_models[0].id[:3], "%", "\0":
        with pytest.raises(ModelError, match="The registered ones are: default, scullery"):
            run_models("show", name)
    with pytest.raises(ModelError, match="is not registered"):
        run_models("show", same_name_models[1].path)
    insert_colliding_id = (
        "INSERT INTO scoreline_models (id, name, labels, bytes_per_second) VALUES (:id, 'twin', '[]', 1)"
    )
    local.fetch_rows(insert_colliding_id, id=same_name_models[0].id[:6] + "z")
    with pytest.raises(ModelError, match="Several ids start with"):
        run_models("use", same_name_models[0].id[:6])


def test_retired_model_finishes_existing_jobs_and_is_rejected_for_new_jobs(
    local, run_models, same_name_models, caplog, monkeypatch
):
    custom_model = same_name_models[0]
    run_models("use", custom_model.path)
    job = enqueue_reviews(local, ["great"], "kitchen", key="k")
    for name, expected_message in ("kitchen", "First choose another"), ("default", "ships with scoreline"):
        with pytest.raises(ModelError, match=expected_message):
            run_models("retire", name)
    run_models("use", "default"), run_models("retire", "kitchen"), run_models("retire", "kitchen")
    assert "Unfinished jobs that still use it: 1" in caplog.text
    assert "retired" in run_models("list")
    for model in "kitchen", custom_model.id, custom_model.path:
        with pytest.raises(ModelError, match="is retired"):
            enqueue_reviews(local, ["great"], model)
    with pytest.raises(ModelError, match="is retired"):
        run_models("use", "--previous")
    assert {enqueue_reviews(local, ["great"], model, key="k").id for model in ("kitchen", custom_model.path)} == {
        job.id
    }
    drain_queue(local)
    assert job.status().scored == 1
    monkeypatch.setenv("SCORELINE_DATABASE_URL", local.database_url)
    assert scoreline.Scorer("kitchen").directory.id == custom_model.id
    for restore_arguments in ("retire", "--undo", "kitchen"), ("add", custom_model.path):
        run_models("retire", "kitchen"), run_models(*restore_arguments)
        assert get_next_job_model_id(local, "kitchen") == custom_model.id


def corrupt_samples(content):
    return json.dumps(json.loads(content) | {"samples": [{"text": "great", "probabilities": [1, 0]}]}).encode()


def test_corrupt_model_is_rejected_and_not_stored(local, run_models, same_name_models, tmp_path):
    def truncate_content(content):
        return content[: len(content) // 2]

    corruptions = [
        ("model.onnx", truncate_content, "model.onnx"),
        ("model.onnx", lambda content: b"", "model.onnx"),
        ("model.onnx", lambda content: (same_name_models[1].path / "model.onnx").read_bytes(), "checksum"),
        ("tokenizer.npz", truncate_content, "tokenizer.npz"),
        ("manifest.json", truncate_content, "not a valid manifest"),
        ("manifest.json", corrupt_samples, "its manifest says"),
    ]
    for index, (name, corrupt_content, expected_message) in enumerate(corruptions):
        directory = shutil.copytree(same_name_models[0].path, tmp_path / str(index))
        (directory / name).write_bytes(corrupt_content((directory / name).read_bytes()))
        for action in "add", "use":
            with pytest.raises(ModelError, match=expected_message):
                run_models(action, directory)
        with pytest.raises(ModelError, match=expected_message):
            enqueue_reviews(local, ["great"], directory)
    assert local.fetch_value("SELECT count(*) FROM scoreline_models") == len(local.client.jobs()) == 0


def test_model_corrupted_in_the_database_cannot_be_activated(local, run_models, same_name_models):
    run_models("add", same_name_models[0].path)
    local.fetch_rows("UPDATE scoreline_model_files SET data = :data WHERE name = 'model.onnx'", data=b"rot")
    with pytest.raises(ModelError, match="are corrupt"):
        run_models("use", "kitchen")
    assert get_next_job_model_id(local) == store.get_packaged_directory().id


def test_workers_switch_models_without_restart_and_running_jobs_keep_their_model(
    cluster, redis_server, same_name_models, tmp_path
):
    def score_via_stream(name):
        redis_server.client.xadd("scoreline:inbox", {"id": name, "text": POSITIVE_TEXT})
        query = "SELECT model_name FROM scoreline_scores WHERE review_id = :id"
        return wait_until(lambda: cluster.fetch_rows(query, id=name))[0][0]

    def switch_model(*arguments):
        """Run `models use`, and wait until the stream consumer detects the switch and closes its job."""
        stderr = cluster.run_cli("models", "use", *arguments, SCORELINE_CACHE_DIR=str(tmp_path / "operator")).stderr
        wait_until(
            lambda: (
                not cluster.fetch_value(
                    "SELECT count(*) FROM scoreline_jobs WHERE source = 'inbox' AND state != 'done'"
                )
            )
        )
        return stderr

    def generate_reviews():
        yield from [POSITIVE_TEXT] * 50_000
        assert cluster.client.jobs()[0].state == "receiving"
        assert "New jobs now use kitchen" in switch_model(same_name_models[0].path)
        yield POSITIVE_TEXT

    worker = cluster.spawn_worker(SCORELINE_MODEL_MEMORY="1MB")
    processes = worker.get_descendants()
    assert score_via_stream("before") == "default"
    running_job = cluster.client.submit(generate_reviews()).wait(60)
    assert (running_job.model_name, running_job.scored) == ("default", 50_001)
    assert (cluster.client.submit([POSITIVE_TEXT]).wait(60).model_name, score_via_stream("during")) == (
        "kitchen",
        "kitchen",
    )
    switch_model("--previous")
    assert (cluster.client.submit([POSITIVE_TEXT]).wait(60).model_name, score_via_stream("after")) == (
        "default",
        "default",
    )
    assert worker.get_descendants() == processes
    assert f"Unloaded model {same_name_models[0].id}" in worker.log
