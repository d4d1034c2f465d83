"""Cosine similarity queries on word vectors."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from scoreline.errors import InputError

_PROJECTOR_CONFIG = (
    'embeddings {\n  tensor_name: "words"\n  tensor_path: "vectors.tsv"\n  metadata_path: "words.tsv"\n}\n'
)


@dataclass(frozen=True, eq=False)
class WordVectors:
    words: list[str]  # in descending order of frequency
    table: NDArray[np.float32]  # [word_count, dimension]

    @cached_property
    def unit_vectors(self) -> NDArray[np.float32]:
        return np.asarray(self.table / np.linalg.norm(self.table, axis=1, keepdims=True).clip(1e-12), np.float32)

    def find_nearest(
        self, positive: Sequence[str], negative: Sequence[str] = (), count: int = 10
    ) -> list[tuple[str, float]]:
        """Return the `count` words most similar to `sum(positive) - sum(negative)`, excluding the query words."""
        positive_rows, negative_rows = self._find_rows(positive), self._find_rows(negative)
        query = self.unit_vectors[positive_rows].sum(axis=0) - self.unit_vectors[negative_rows].sum(axis=0)
        cosines = self.unit_vectors @ query / max(float(np.linalg.norm(query)), 1e-12)
        ranking = np.argsort(-cosines, kind="stable")
        return [
            (self.words[row], float(cosines[row]))
            for row in ranking[~np.isin(ranking, positive_rows + negative_rows)][:count]
        ]

    def find_outlier(self, words: Sequence[str]) -> str:
        """Return the word that is least similar to the mean of `words`."""
        vectors = self.unit_vectors[self._find_rows(words)]
        return words[int((vectors @ vectors.mean(axis=0)).argmin())]

    def write_projector_files(self, output_directory: Path, count: int) -> None:
        """Write the `count` most frequent words in the format of TensorBoard's embedding projector."""
        output_directory.mkdir(parents=True, exist_ok=True)
        np.savetxt(output_directory / "vectors.tsv", self.table[:count], "%.6g", "\t")
        # The projector skips blank lines, so a whitespace token needs a placeholder.
        lines = (f"{' '.join(word.split()) or '(space)'}\n" for word in self.words[:count])
        (output_directory / "words.tsv").write_text("".join(lines), encoding="utf-8")
        (output_directory / "projector_config.pbtxt").write_text(_PROJECTOR_CONFIG)

    def _find_rows(self, words: Sequence[str]) -> list[int]:
        return [self._find_row(word) for word in words]

    def _find_row(self, word: str) -> int:
        for spelling in word, word.lower():
            if spelling in self.words:
                return self.words.index(spelling)
        close_matches = get_close_matches(word.lower(), self.words[:50_000])
        hint = f" Similar spellings: {', '.join(close_matches)}." if close_matches else ""
        raise InputError(f"There is no vector for {word!r}.{hint}")
