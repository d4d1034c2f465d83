"""The start-up of scoring processes: failures, warnings and stray output."""

from tests.db_helpers import POSITIVE_TEXT
from tests.faults.injection import write_startup_patch

# Makes the first `failure_count` scoring processes exit with code 3, and counts all of them in starts.txt.
FAILING_STARTUP_PATCH = """
import os, sys
if "scoreline.worker.process" in sys.orig_argv[-1]:
    with open("starts.txt", "a") as file:
        file.write("x")
    if os.path.getsize("starts.txt") <= {failure_count}:
        os._exit(3)
"""
# Simulates a machine that has a GPU's device file, and a build of onnxruntime without CUDA.
UNUSED_GPU_PATCH = """
import pathlib
from scoreline.scoring import device
import onnxruntime
device._DEVICE_DIRECTORY = pathlib.Path({directory!r})
onnxruntime.get_available_providers = lambda: ["CPUExecutionProvider"]
"""


def test_worker_exits_after_three_consecutive_startup_failures(cluster, tmp_path):
    environment = write_startup_patch(tmp_path, FAILING_STARTUP_PATCH.format(failure_count=100))
    job = cluster.client.submit([POSITIVE_TEXT])
    stderr = cluster.run_cli("worker", "--processes", 1, status=1, **environment).stderr
    assert "failed to start 3 consecutive times: exit code 3" in stderr
    assert (tmp_path / "starts.txt").read_text() == "xxx"
    assert cluster.fetch_rows("SELECT attempts, holder FROM scoreline_batches") == [(0, None)]
    assert job.status().pending == 1


def test_worker_recovers_from_two_startup_failures(cluster, tmp_path):
    worker = cluster.spawn_worker(**write_startup_patch(tmp_path, FAILING_STARTUP_PATCH.format(failure_count=2)))
    assert worker.log.count("exited with code 3. Starting another.") == 2
    assert cluster.client.submit([POSITIVE_TEXT]).wait(30).scored == 1


def test_worker_logs_the_unused_gpu_warning_once(cluster, tmp_path):
    (tmp_path / "nvidia0").touch()
    environment = write_startup_patch(tmp_path, UNUSED_GPU_PATCH.format(directory=str(tmp_path)))
    worker = cluster.spawn_worker(processes=2, CUDA_VISIBLE_DEVICES="0", **environment)
    for child in worker.get_descendants():
        child.kill()
    assert (
        cluster.client.submit([POSITIVE_TEXT]).wait(60).scored == 1
    )  # by a replacement, which must not repeat the warning
    worker.terminate()
    assert worker.wait(10) == 0
    assert "is ready on cpu" in worker.log
    assert worker.log.count("An NVIDIA GPU is present but is not used") == 1


def test_standard_output_of_a_scoring_process_does_not_corrupt_its_messages(cluster, tmp_path):
    source = 'print("flushed line\\nflushed fragment", end="", flush=True)\nprint("buffered line")'
    cluster.spawn_worker(**write_startup_patch(tmp_path, source))
    assert cluster.client.submit([POSITIVE_TEXT]).wait(30).scored == 1
