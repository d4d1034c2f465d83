"""Training that was interrupted under a release resumes from its checkpoints."""

import shutil
from contextlib import chdir

import pytest

from tests.compatibility import training


@pytest.fixture(scope="module", autouse=True)
def training_directory(archive_directory, tmp_path_factory):
    with chdir(shutil.copytree(archive_directory, tmp_path_factory.mktemp("training"), dirs_exist_ok=True)):
        training.write_training_inputs()
        yield


def test_every_recipe_keeps_its_checkpoint_key(release):
    expected = release.expected["checkpoint_paths"]
    assert {command: training.find_checkpoint_paths(command) for command in expected} == expected


def test_training_resumes_after_the_last_saved_step(release):
    assert training.train_past_checkpoint("interrupted") == release.expected["step_after_checkpoint"] > 1
