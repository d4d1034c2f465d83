"""A model directory that a release wrote keeps its id and its scores.

Loading one also reads its manifest keys, npz keys and ONNX input names, so these tests fail if one is renamed.
"""

import pytest

import scoreline
from tests.compatibility.scenario import TEXTS, score_texts

# Absolute, on each probability. fp32 kernels differ between CPUs only in their order of summation. With int8 and
# fp16, that difference can also change how an activation is rounded.
TOLERANCES = {
    "ngram": 1e-5,
    "words": 1e-5,
    "bag": 1e-5,
    "subwords-fp32": 1e-5,
    "subwords-fp16": 1e-3,
    "subwords-int8": 1e-3,
    "subwords-numba-int8": 1e-3,
    "cascade": 1e-3,
}


@pytest.mark.parametrize("name", TOLERANCES)
def test_a_model_keeps_its_scores(release, archive_directory, name):
    actual, expected = score_texts(archive_directory / "models" / name), release.expected["models"][name]
    assert actual["labels"] == expected["labels"]
    assert actual["predictions"] == [
        prediction | {"probabilities": pytest.approx(prediction["probabilities"], abs=TOLERANCES[name])}
        for prediction in expected["predictions"]
    ]


def test_every_model_keeps_its_id(release, archive_directory, redis_server, tmp_path):
    with scoreline.Client(f"sqlite:///{tmp_path}/scoreline.db", redis_server.url) as client:
        jobs = {name: client.submit(TEXTS, model=archive_directory / "models" / name) for name in TOLERANCES}
        model_ids = {name: job.status().model_id for name, job in jobs.items()}
    assert model_ids == {name: model["id"] for name, model in release.expected["models"].items()}
