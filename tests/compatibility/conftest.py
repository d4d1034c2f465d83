import pytest

from tests.compatibility.releases import find_releases


@pytest.fixture(scope="session", params=find_releases(), ids=str)
def release(request):
    return request.param


@pytest.fixture(scope="session")
def archive_directory(release, tmp_path_factory):
    """The release's extracted `models/` and `interrupted/` directories."""
    directory = tmp_path_factory.mktemp("archive")
    release.extract_models(directory)
    return directory
