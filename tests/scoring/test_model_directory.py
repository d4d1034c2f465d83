import json
import shutil

import numpy as np
import pytest

from scoreline.errors import ModelError
from scoreline.scoring.model import Model
from scoreline.scoring.model_directory import ModelDirectory
from tests.tiny_models import write_tiny_ngram_model


@pytest.fixture
def path(tmp_path):
    return write_tiny_ngram_model(tmp_path / "model")


def edit_manifest(path, change):
    manifest = json.loads((path / "manifest.json").read_text("utf-8"))
    change(manifest)
    (path / "manifest.json").write_text(json.dumps(manifest))


def test_id_depends_only_on_the_model_files(path, tmp_path):
    directory = ModelDirectory.from_path(path)
    copy = shutil.copytree(path, tmp_path / "elsewhere")
    (copy / "notes.txt").write_text("not part of the model")
    assert ModelDirectory.from_path(copy).id == directory.id
    assert directory.files == ("manifest.json", "model.onnx", "tokenizer.npz")
    (copy / "manifest.json").write_bytes((copy / "manifest.json").read_bytes() + b" ")
    assert ModelDirectory.from_path(copy).id != directory.id


@pytest.mark.parametrize("name", ["model.onnx", "tokenizer.npz"])
def test_a_flipped_bit_fails_the_checksum(path, tmp_path, name):
    copy = shutil.copytree(path, tmp_path / "copy")
    content = bytearray((copy / name).read_bytes())
    content[len(content) // 2] ^= 1
    (copy / name).write_bytes(content)
    with pytest.raises(ModelError, match=f"{name} is damaged"):
        ModelDirectory.from_path(copy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(format=2, windows=3), "Upgrade scoreline"),
        (lambda m: m.update(windows=3), "unknown field `windows`"),
        (lambda m: m.update(labels=["a", "a"]), "repeated"),
        (lambda m: m.update(labels=["a", "b", "c"]), "each label"),
        (lambda m: m.update(labels=["a\0", "b"]), "labels"),
        (lambda m: m.update(samples=[]), "samples"),
        (lambda m: m.update(network="../model.onnx"), "network"),
        (lambda m: m.update(network="/model.onnx"), "network"),
        (lambda m: m["tokenizer"].update(file=".."), "file"),
        (lambda m: m.update(network="absent.onnx"), "absent.onnx"),
        (lambda m: m["tokenizer"].update(rules=999), "version 999"),
        (lambda m: m["tokenizer"].update(short_tokens=100), "its manifest says"),
        (lambda m: m["tokenizer"].update(buckets=10**6), "fails on its own samples"),
        (lambda m: m["samples"][0].update(probabilities=[0.5, 0.5]), "its manifest says"),
        (lambda m: m["samples"][0].update(probabilities=None), "its manifest says"),
    ],
)
def test_an_invalid_manifest_raises_model_error(path, change, message):
    edit_manifest(path, change)
    with pytest.raises(ModelError, match=message):
        Model(ModelDirectory.from_path(path))


@pytest.mark.parametrize("name", ["manifest.json", "model.onnx", "tokenizer.npz"])
@pytest.mark.parametrize("fraction", [0, 0.5])
def test_a_truncated_file_is_named_in_the_error(path, name, fraction):
    content = (path / name).read_bytes()
    (path / name).write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(ModelError, match=name):
        Model(ModelDirectory.from_path(path))


@pytest.mark.parametrize(
    "arrays",
    [{"characters": np.zeros(9, np.uint32)}, {"roles": np.zeros(1, np.uint8)}, {"keys": np.array([{}], object)}],
)
def test_misshapen_or_pickled_tokenizer_arrays_raise_model_error(path, arrays):
    with np.load(path / "tokenizer.npz") as saved:
        changed = {**saved, **arrays}
    np.savez(path / "tokenizer.npz", **changed)
    with pytest.raises(ModelError, match="damaged"):
        Model(ModelDirectory.from_path(path))


def test_a_directory_without_a_manifest_raises_model_error(tmp_path):
    with pytest.raises(ModelError, match=r"has no manifest\.json"):
        ModelDirectory.from_path(tmp_path / "absent")
