import pytest

from scoreline.files import delimited, input_stream


@pytest.fixture
def write_file(tmp_path):
    """A function that writes text or bytes to `tmp_path / name`, and returns that path."""

    def write_content(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_content


@pytest.fixture(params=["python", "arrow"])
def both_parsers(request, monkeypatch):
    """Run a test on the small-file path (`csv`, one block) and on the large-file path (Arrow, many blocks)."""
    if request.param == "arrow":
        monkeypatch.setattr(delimited, "_MIN_ARROW_BLOCK_BYTES", 1)
        monkeypatch.setattr(input_stream, "CHUNK_BYTES", 256)
