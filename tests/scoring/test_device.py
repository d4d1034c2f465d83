import os

import numpy as np
import onnxruntime
import pytest

from scoreline import Scorer
from scoreline.errors import DeviceError
from scoreline.scoring import device
from scoreline.scoring.cpu_quota import count_usable_cores
from scoreline.scoring.device import choose_device

CUDA = "CUDAExecutionProvider"
without_cuda = pytest.mark.skipif(CUDA in onnxruntime.get_available_providers(), reason="onnxruntime has CUDA")


@without_cuda
def test_without_cuda_auto_selects_the_cpu_and_cuda_raises_with_the_install_command():
    assert choose_device("auto") == choose_device("cpu") == "cpu"
    with pytest.raises(DeviceError, match="pip install 'onnxruntime-gpu"):
        choose_device("cuda")
    with pytest.raises(DeviceError, match="auto, cpu, cuda"):
        choose_device("gpu")


@without_cuda
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_listed_cuda_provider_that_fails_to_start_is_not_selected(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, "CPUExecutionProvider"])
    assert choose_device("auto") == "cpu"
    with pytest.raises(DeviceError, match="NVIDIA driver"):
        choose_device("cuda")


@without_cuda
@pytest.mark.parametrize(
    ("device_file", "visible_devices", "expects_warning"),
    [("nvidia0", "0", True), ("nvidia0", "", False), ("nvidiactl", "0", False)],
)
def test_auto_warns_about_an_unused_gpu(tmp_path, monkeypatch, caplog, device_file, visible_devices, expects_warning):
    (tmp_path / device_file).touch()
    monkeypatch.setattr(device, "_DEVICE_DIRECTORY", tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    assert choose_device("auto") == "cpu"
    assert ("GPU is present but is not used. This build of onnxruntime" in caplog.text) == expects_warning


def test_a_missing_cuda_library_is_named_and_standard_output_stays_empty(monkeypatch, capsys):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, "CPUExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print("Failed to load libcublasLt.so.13: not found"))
    monkeypatch.setattr(device, "_preload_cuda_libraries", device._preload_cuda_libraries.__wrapped__)
    with pytest.raises(DeviceError, match=r"libcublasLt\.so\.13"):
        choose_device("cuda")
    assert capsys.readouterr().out == ""


def test_the_probe_graph_is_valid():
    assert device.open_session(device._PROBE_GRAPH, "cpu", 1).run(None, {"x": np.ones(1, np.float32)}) == [2]


def test_cuda_scores_match_cpu_scores(scorer):
    if choose_device("auto") != "cuda":
        pytest.skip("no GPU")
    texts = ["I loved it", "It was not good at all. " * 50]
    cuda_probabilities = Scorer(device="cuda").score(texts).probabilities
    np.testing.assert_allclose(cuda_probabilities, scorer.score(texts).probabilities, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("cgroup", "files", "expected_count"),
    [
        ("", {}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("0::/pod/app", {"pod/cpu.max": "200000 100000", "pod/app/cpu.max": "400000 100000"}, 2),
        ("4:cpu,cpuacct:/docker/1f", {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_core_count_is_limited_by_affinity_and_cgroup_quota(tmp_path, monkeypatch, cgroup, files, expected_count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name, content in {"proc/self/cgroup": cgroup, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert count_usable_cores(tmp_path) == expected_count
