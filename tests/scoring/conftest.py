import pytest

from scoreline import Scorer


@pytest.fixture(scope="package")
def scorer():
    return Scorer(device="cpu", threads=1)
