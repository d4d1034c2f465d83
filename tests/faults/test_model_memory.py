"""The model cache stays within SCORELINE_MODEL_MEMORY."""

import gc
import json
import threading
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import onnx
import psutil
import pytest

from scoreline.errors import ModelError, SettingsError
from scoreline.scoring.model import Model
from scoreline.scoring.model_directory import ModelDirectory
from scoreline.settings import get_model_memory_limit
from scoreline.worker.model_cache import ModelCache, estimate_model_memory
from tests.tiny_models import write_tiny_model


def write_padded_model(path, megabytes):
    """Write a tiny model with `megabytes` extra embedding tables of 1 MB each, which do not change its scores."""
    onnx_model = onnx.load(write_tiny_model(path, name=path.name) / "model.onnx")
    graph, rng = onnx_model.graph, np.random.default_rng(0)
    for index in range(megabytes):
        table = np.zeros((125_000, 2), np.float32)
        table[-1] = rng.random(2)  # onnxruntime could deduplicate identical tables
        graph.initializer.append(onnx.numpy_helper.from_array(table, f"table{index}"))
        graph.node.insert(0, onnx.helper.make_node("Gather", [f"table{index}", "input_ids"], [f"term{index}"]))
    index, consumer = next((index, node) for index, node in enumerate(graph.node) if "token_logits" in node.input)
    consumer.input[0] = "all"
    graph.node.insert(
        index, onnx.helper.make_node("Sum", ["token_logits", *(f"term{n}" for n in range(megabytes))], ["all"])
    )
    onnx.save(onnx_model, path / "model.onnx")
    manifest = json.loads((path / "manifest.json").read_text())
    (path / "manifest.json").write_text(json.dumps(manifest | {"checksums": {}}))
    return ModelDirectory.from_path(path)


@pytest.fixture(scope="module")
def model_directories(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {
        name: write_padded_model(root / name, megabytes)
        for name, megabytes in {"a": 0, "b": 0, "c": 0, "big": 40}.items()
    }


def test_least_recently_used_model_is_evicted_before_the_next_load(model_directories, monkeypatch):
    monkeypatch.setenv("SCORELINE_MODEL_MEMORY", f"{2.5 * estimate_model_memory(model_directories['a']) / 1000}kB")
    live_models, loads = weakref.WeakValueDictionary(), []

    def load_model(directory):
        loads.append((directory.manifest.name, sorted(live_models)))
        model = live_models[directory.manifest.name] = Model(directory)
        return model

    cache = ModelCache(model_directories.get, load_model)
    for name in "a", "b", "a", "c", "a", "big", "big", "b":
        assert cache[name].directory is model_directories[name]
    assert loads == [("a", []), ("b", ["a"]), ("c", ["a"]), ("big", []), ("b", [])]


def measure_rss_after_each_load(model_directories, names):
    cache, rss_bytes = ModelCache(model_directories.get, Model), []
    for name in names:
        gc.collect()
        assert cache[name]
        rss_bytes.append(psutil.Process().memory_info().rss)
    return rss_bytes


def test_eviction_frees_the_memory_of_the_model(model_directories, monkeypatch):
    """Measured in a new process, because the heap of earlier tests would affect the RSS."""
    monkeypatch.setenv("SCORELINE_MODEL_MEMORY", "1MB")
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        rss_bytes = pool.submit(measure_rss_after_each_load, model_directories, ["a", "big", "a", "big", "a"]).result()
    estimated_bytes = estimate_model_memory(model_directories["big"])
    assert 0.4 * estimated_bytes < rss_bytes[3] - rss_bytes[4] < 1.2 * estimated_bytes
    assert rss_bytes[4] - rss_bytes[0] < 0.2 * estimated_bytes


def test_concurrent_misses_load_once_and_do_not_block_hits(model_directories):
    started, finish, loads = threading.Event(), threading.Event(), []

    def load_model(directory):
        loads.append(directory.manifest.name)
        if directory is model_directories["b"]:
            started.set()
            assert finish.wait(30)
        return Model(directory)

    cache = ModelCache(model_directories.get, load_model)
    first = cache["a"]
    with ThreadPoolExecutor(2) as threads:
        futures = [threads.submit(cache.__getitem__, "b") for _ in range(2)]
        assert started.wait(30)
        assert cache["a"] is first
        finish.set()
    assert futures[0].result() is futures[1].result()
    assert loads == ["a", "b"]


def test_failed_load_is_retried(model_directories):
    fetch_results = [None, model_directories["a"]]

    def fetch_model(name):
        if directory := fetch_results.pop(0):
            return directory
        raise ModelError("damaged")

    cache = ModelCache(fetch_model, Model)
    with pytest.raises(ModelError):
        cache["a"]
    assert cache["a"].directory is model_directories["a"]


def test_memory_limit_requires_a_unit(monkeypatch):
    for text, size in {"": 10**9, "500MB": 500 * 10**6, "1.5 gb": 15 * 10**8, "2Gi": 2 << 30, "0MB": 0}.items():
        monkeypatch.setenv("SCORELINE_MODEL_MEMORY", text)
        assert get_model_memory_limit() == size
    for text in "512", "-1GB", "lots":
        monkeypatch.setenv("SCORELINE_MODEL_MEMORY", text)
        with pytest.raises(SettingsError, match="such as 500MB"):
            get_model_memory_limit()
