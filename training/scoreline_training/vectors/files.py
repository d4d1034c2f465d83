"""Read word vectors in GloVe text, word2vec text or word2vec binary format, optionally gzip-compressed."""

import codecs
import gzip
import zlib
from collections.abc import Iterator
from io import BufferedIOBase
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from scoreline.errors import InputError
from scoreline_training.vectors.similarity import WordVectors

type _WordVector = tuple[bytes, NDArray[np.float32]]

_MAX_LINE_BYTES, _MAX_DIMENSION = 1 << 20, 16_384


def read_vectors(path: Path) -> WordVectors:
    """Read the word2vec binary format if the file name ends in .bin or .bin.gz, and otherwise a text format."""
    words, vector_bytes = list[str](), bytearray()
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            for word, vector in (
                _read_binary_entries(file) if ".bin" in path.suffixes[-2:] else _read_text_entries(file)
            ):
                # word2vec truncates long words, which can split a multibyte character.
                words.append(word.decode(errors="replace"))
                vector_bytes += vector.data
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    except ValueError:
        raise InputError(
            f"Entry {len(words) + 1:,} of {path} is not a word followed by a vector of the expected dimension. "
            "Use GloVe or word2vec text in UTF-8, or the word2vec binary format with the suffix .bin."
        ) from None
    if not words:
        raise InputError(f"{path} has no vectors.")
    table = np.frombuffer(vector_bytes, np.float32).reshape(len(words), -1)
    if not (is_finite := np.isfinite(table).all(axis=1)).all():
        raise InputError(f"Entry {is_finite.argmin() + 1:,} of {path} contains NaN or infinity.")
    return WordVectors(words, table)


def _read_text_entries(file: BufferedIOBase) -> Iterator[_WordVector]:
    lines = filter(
        None, (line.removeprefix(codecs.BOM_UTF8).split() for line in iter(lambda: file.readline(_MAX_LINE_BYTES), b""))
    )
    if (first_line := next(lines, None)) is None:
        return
    has_header = len(first_line) == 2 and all(map(bytes.isdigit, first_line))
    dimension = int(first_line[1]) if has_header else len(first_line) - 1
    for fields in lines if has_header else chain([first_line], lines):
        # Some GloVe tokens contain spaces, so extra leading fields are valid unless they look like a number.
        if not 0 < dimension < len(fields) or (len(fields) > dimension + 1 and fields[-dimension - 1][-1:].isdigit()):
            raise ValueError
        yield b" ".join(fields[:-dimension]), np.array(fields[-dimension:], np.float32)


def _read_binary_entries(file: BufferedIOBase) -> Iterator[_WordVector]:
    word_count, dimension = map(int, file.readline(100).split())
    if not 0 < dimension <= _MAX_DIMENSION:
        raise ValueError
    for _ in range(word_count):
        word = bytearray()
        while (byte := file.read(1)) not in (b" ", b""):
            word += byte
        yield bytes(word).lstrip(b"\n"), np.frombuffer(file.read(4 * dimension), "<f4", dimension)
