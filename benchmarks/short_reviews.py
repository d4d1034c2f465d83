"""A model's accuracy on short reviews, from three corpora in NLTK's data (`nltk_data` on conda-forge).

    python -m benchmarks.short_reviews --corpora nltk_data/corpora

These are validation sets, for tuning settings. Test-set metrics come from `scoreline evaluate`.
"""

import argparse
import json
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import scoreline
from scoreline_training.metrics import compute_metrics


def read_lines(path: Path) -> list[str]:
    return path.read_text("latin-1").splitlines()


def read_product_sentences(corpora: Path) -> Iterator[tuple[str, int]]:
    """Yield the sentences whose annotated opinions all have one sign (Hu and Liu, 2004; Ding, Liu and Yu, 2008)."""
    for path in sorted(corpora.glob("product_reviews_?/*.txt")):
        for line in read_lines(path) if path.stem != "README" else []:
            annotations, _, text = line.partition("##")
            if text and len(signs := set(re.findall(r"\[([+-])\d\]", annotations))) == 1:
                yield re.sub(r" (n't|'\w+)", r"\1", text), int("+" in signs)


def read_product_reviews(corpora: Path) -> Iterator[tuple[str, int]]:
    """Yield the same corpora's whole reviews whose opinion scores sum to at least 3 in absolute value."""
    for path in sorted(corpora.glob("product_reviews_?/*.txt")):
        for review in path.read_text("latin-1").split("[t]")[1:] if path.stem != "README" else []:
            text = " ".join(line.partition("##")[2] for line in review.splitlines())
            if abs(total := sum(map(int, re.findall(r"\[([+-]\d)\]", review)))) >= 3:
                yield re.sub(r" (n't|'\w+)", r"\1", text), int(total > 0)


def read_pros_and_cons(corpora: Path) -> Iterator[tuple[str, int]]:
    """Yield the pros and cons that reviewers listed for products (Ganapathibhotla and Liu, 2008)."""
    for label_index, kind in enumerate(["Cons", "Pros"]):
        for line in read_lines(corpora / f"pros_cons/Integrated{kind}.txt"):
            yield re.sub(f"</?{kind}>", "", line).strip(), label_index


def read_film_snippets(corpora: Path) -> Iterator[tuple[str, int]]:
    """Yield single sentences from critics' film reviews (Pang and Lee, 2005)."""
    for label_index, kind in enumerate(["neg", "pos"]):
        yield from ((line, label_index) for line in read_lines(corpora / f"sentence_polarity/rt-polarity.{kind}"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--corpora", type=Path, required=True)
    parser.add_argument("--model")
    options = parser.parse_args()
    scorer = scoreline.Scorer(options.model)
    for read_dataset in read_product_reviews, read_product_sentences, read_pros_and_cons, read_film_snippets:
        texts, label_indices = zip(*read_dataset(options.corpora), strict=True)
        metrics = compute_metrics(scorer.score(texts).probabilities, np.array(label_indices))
        print(
            json.dumps(
                {"data": read_dataset.__name__.removeprefix("read_")}
                | {name: round(value, 4) for name, value in metrics.items()}
            )
        )


if __name__ == "__main__":
    main()
