"""Reviews that crash or hang a model, and models that cannot be used."""

import json

import pytest

from tests.db_helpers import POSITIVE_TEXT
from tests.faults.injection import SHORT_TIMEOUTS, write_startup_patch
from tests.tiny_models import write_faulty_model, write_tiny_model

REVIEWS = ["great", "bad", "the kaboom was great", "", "great"]
EXPECTED_OUTCOMES = ["positive", "negative", "crashed", "empty", "positive"]
# Causes a segmentation fault when a model's input has a review of more than `max_tokens` tokens.
SEGFAULT_PATCH = """
import ctypes, onnxruntime
run = onnxruntime.InferenceSession.run
def run_or_segfault(self, names, inputs):
    if inputs["counts"].ndim == 2 and inputs["counts"].sum(axis=1).max() > {max_tokens}:
        ctypes.string_at(0)
    return run(self, names, inputs)
onnxruntime.InferenceSession.run = run_or_segfault
"""


def wait_for_outcomes(job):
    job.wait(90)
    return [result.reason or result.label for result in job.results()]


def write_segfault_patch(directory, max_tokens):
    return write_startup_patch(directory, SEGFAULT_PATCH.format(max_tokens=max_tokens))


@pytest.mark.parametrize(("fault", "expected_cause"), [("error", "InvalidArgument"), ("hang", "timed out after 1 s")])
def test_only_the_review_that_causes_the_failure_is_rejected(cluster, tmp_path, fault, expected_cause):
    worker = cluster.spawn_worker(**SHORT_TIMEOUTS)
    job = cluster.client.submit(REVIEWS, model=write_faulty_model(tmp_path / "model", fault))
    assert wait_for_outcomes(job) == EXPECTED_OUTCOMES
    assert worker.poll() is None
    detail = cluster.fetch_value("SELECT detail FROM scoreline_rejections WHERE position = 3")
    assert detail == f"Isolated scoring failed 3 consecutive times: {expected_cause}"
    assert "kaboom" not in worker.log + detail


def test_review_that_causes_a_segfault_can_be_retried(cluster, tmp_path):
    worker = cluster.spawn_worker(**write_segfault_patch(tmp_path, 400))
    job = cluster.client.submit(["bad", "great " * 450, "great"], model=write_tiny_model(tmp_path / "model"))
    assert wait_for_outcomes(job) == ["negative", "crashed", "positive"]
    worker.kill_process_tree()
    cluster.spawn_worker()
    assert "Queued 1 reviews again" in cluster.run_cli("retry", job.id).stderr
    assert wait_for_outcomes(job) == ["negative", "positive", "positive"]


def test_score_rejects_only_the_review_that_causes_a_segfault(local, tmp_path):
    model = write_tiny_model(tmp_path / "model")
    text = "bad\n" + "great " * 450
    completed = local.run_cli(
        "score", "-", "--format", "txt", "--model", model, input=text, **write_segfault_patch(tmp_path, 400)
    )
    assert "1 scored, 1 rejected (1 crashed)" in completed.stderr


def test_model_that_crashes_on_every_input_rejects_no_review(cluster, tmp_path):
    worker = cluster.spawn_worker(**write_segfault_patch(tmp_path, 0))
    job = cluster.client.submit(["great", "bad"], model=write_tiny_model(tmp_path / "model"))
    worker.wait_for_log("The model failed on its own samples: exit code -11")
    assert cluster.client.submit([POSITIVE_TEXT]).wait(20).scored == 1
    assert (job.status().pending, job.status().rejected) == (2, 0)
    cluster.spawn_worker()
    assert wait_for_outcomes(job) == ["positive", "negative"]


def test_batch_stays_pending_until_a_worker_can_load_its_model(cluster, tmp_path):
    (tmp_path / "not-a-directory").touch()
    worker = cluster.spawn_worker(SCORELINE_CACHE_DIR=str(tmp_path / "not-a-directory"))
    job = cluster.client.submit(["great"], model=write_tiny_model(tmp_path / "model"))
    worker.wait_for_log("Set SCORELINE_CACHE_DIR")
    assert cluster.client.submit([POSITIVE_TEXT]).wait(10).scored == 1
    with pytest.raises(TimeoutError, match="cannot use the model"):
        job.wait(0.1)
    assert "cannot use the model" in cluster.run_cli("doctor", status=1).stdout
    assert cluster.fetch_value("SELECT attempts FROM scoreline_batches") == 0
    cluster.spawn_worker()
    assert wait_for_outcomes(job) == ["positive"]


def test_score_exits_if_the_model_fails_its_samples(local, tmp_path):
    model = write_tiny_model(tmp_path / "model")
    manifest = json.loads((model / "manifest.json").read_text())
    manifest["samples"] = [{"text": "great", "probabilities": [1, 0]}]
    (model / "manifest.json").write_text(json.dumps(manifest))
    assert (
        "its manifest says"
        in local.run_cli("score", "-", "--format", "txt", "--model", model, input="bad", status=1).stderr
    )
    assert local.fetch_rows("SELECT pending, rejected FROM scoreline_jobs") == []
