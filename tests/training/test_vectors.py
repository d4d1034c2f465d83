import gzip
import json

import numpy as np
import pytest

from scoreline.errors import InputError
from scoreline_training.commands.vectors import vectors
from scoreline_training.vectors.files import read_vectors
from tests.training.conftest import run_command

WORDS = {"man": [1, 0, 0], "woman": [0, 1, 0], "actor": [1, 0, 1], "actress": [0, 1, 1], "café": [-1, -1, 0.5]}
GLOVE = "".join(f"{word} {' '.join(map(str, vector))}\n" for word, vector in WORDS.items()).encode()
BINARY = b"".join(word.encode() + b" " + np.array(vector, "<f4").tobytes() + b"\n" for word, vector in WORDS.items())
FILES = {
    "glove.txt": GLOVE,
    "glove.txt.gz": gzip.compress(GLOVE),
    "windows.txt": b"\xef\xbb\xbf" + GLOVE.replace(b"\n", b" \r\n") + b"\r\n",
    "word2vec.vec": b"5 3\n" + GLOVE,
    "word2vec.bin": b"5 3\n" + BINARY,
}


@pytest.fixture
def glove(tmp_path):
    (tmp_path / "glove.txt").write_bytes(GLOVE)
    return tmp_path / "glove.txt"


@pytest.mark.parametrize("name", FILES)
def test_all_file_formats_yield_the_same_vectors(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    actual = read_vectors(tmp_path / name)
    assert dict(zip(actual.words, actual.table.tolist(), strict=True)) == WORDS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "no vectors"),
        ("a.txt", GLOVE + b"short 1 2\n", "Entry 6"),
        ("a.txt", GLOVE + b"long 1 2 3 4\n", "Entry 6"),
        ("a.txt", GLOVE + b"odd 1 nan 3\n", "Entry 6"),
        ("a.bin", b"6 3\n" + BINARY, "Entry 6"),
        ("a.txt.gz", GLOVE, "Cannot read"),
    ],
)
def test_malformed_file_raises_input_error(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_vectors(tmp_path / name)


def test_similarity_commands_return_the_expected_words(glove):
    assert json.loads(run_command(vectors, "nearest", glove, "Man", "--json"))["nearest"][0]["word"] == "actor"
    assert run_command(vectors, "analogy", glove, "actor", "man", "woman").split()[0] == "actress"
    assert run_command(vectors, "odd-one-out", glove, "man", "café", "actor", "woman") == "café\n"
    with pytest.raises(InputError, match="Similar spellings: actress"):
        run_command(vectors, "nearest", glove, "actres")


def test_export_writes_the_projector_files(glove, tmp_path):
    run_command(vectors, "export", glove, "--out", tmp_path / "logs", "--top", "4")
    assert np.loadtxt(tmp_path / "logs/vectors.tsv", delimiter="\t").tolist() == list(WORDS.values())[:4]
    assert (tmp_path / "logs/words.tsv").read_text().split() == list(WORDS)[:4]
