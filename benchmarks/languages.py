"""How often a model rejects text as unreadable, by language.

    apt-get download fortunes fortunes-{de,es,ru,zh} manpages manpages-{fr,nl,de,es,ru,zh}
    for package in *.deb; do dpkg-deb --extract "$package" debian; done
    python -m benchmarks.languages --debian debian [--data DIRECTORY]

A text is one fortune or one sentence of a manual page, of five words or more. A hash of each text puts it in one of
two halves: tune settings on `--half tuning`, and report `--half held-out`. With `--data`, English reviews are added.
"""

import argparse
import csv
import gzip
import json
import os
import random
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import pyarrow.parquet

import scoreline

FORTUNE_PATTERNS = {
    "English": ["people", "wisdom", "work", "food", "humorists", "platitudes", "pets", "love"],
    "German": ["de/zitate", "de/witze", "de/sprueche", "de/sprichworte"],
    "Spanish": ["es/*.fortunes"],
    "Russian": ["ru/*.u8"],
    "Chinese": ["chinese", "tang300"],
}
MANUAL_LOCALES = {
    "English": "",
    "French": "fr",
    "Dutch": "nl",
    "German": "de",
    "Spanish": "es",
    "Russian": "ru",
    "Chinese": "zh_CN",
}
MIN_WORD_COUNT = 5
# Translated manuals keep some paragraphs in English. These words identify most of them.
ENGLISH_STOPWORDS = re.compile(r"\b(the|and|this|that|with|for|are|from|you|not|be|to|it|by|or|if)\b", re.IGNORECASE)


def read_fortunes(debian_directory: Path, patterns: list[str]) -> Iterator[str]:
    for pattern in patterns:
        for path in sorted((debian_directory / "usr/share/games/fortunes").glob(pattern)):
            for fortune in path.read_text("utf-8", "replace").split("\n%\n"):
                yield re.split(r"\n\s*--", re.sub(r"\x1b\[[\d;]*m", "", fortune))[0]  # without its author


def read_manual_sentences(debian_directory: Path, locale: str) -> Iterator[str]:
    """Yield the sentences that contain no markup, code or digits."""
    for path in sorted((debian_directory / "usr/share/man" / locale).glob("man?/*.gz")):
        if not path.is_symlink():
            page = gzip.decompress(path.read_bytes()).decode(errors="replace").replace("\\&", "")
            for paragraph in re.split(r"(?m)^[.'].*$", page):
                for sentence in re.split(r"(?<=\.) |(?<=。)", " ".join(paragraph.split())):
                    if sentence[:1] != sentence[:1].lower() or not sentence[:1].isascii():
                        yield from re.findall(r"\A[^\\/_=@<>(){}\[\]\d]+[.。]\Z", sentence)


def is_sentence(text: str, language: str) -> bool:
    word_pattern = {"Chinese": "[\u4e00-\u9fff]", "Russian": "[а-я]+"}.get(language, r"[^\W\d]+")
    return len(re.findall(word_pattern, text)) >= MIN_WORD_COUNT and (
        language == "English" or not ENGLISH_STOPWORDS.search(text)
    )


def add_typos(text: str, rng: random.Random) -> str:
    """Swap two letters in each word, with probability 0.2."""

    def swap_letters(match: re.Match[str]) -> str:
        word, index = match[0], rng.randrange(len(match[0]) - 1)
        return word[:index] + word[index + 1] + word[index] + word[index + 2 :] if rng.random() < 0.2 else word

    return re.sub(r"[A-Za-z]{3,}", swap_letters, text)


def load_english_reviews(data: Path) -> dict[str, list[str]]:
    film_reviews = pyarrow.parquet.read_table(data / "imdb-test.parquet")["text"].to_pylist()
    with (data / "amazon-alexa.tsv").open(encoding="utf-8-sig", newline="") as file:
        product_reviews = [
            text for row in csv.DictReader(file, delimiter="\t") if (text := row["verified_reviews"].strip())
        ]
    rng = random.Random(0)
    return {
        "IMDB test reviews": film_reviews,
        "IMDB test reviews, first 60 characters": [text[:60] for text in film_reviews],
        "Alexa reviews": product_reviews,
        "Alexa reviews with typos": [add_typos(text, rng) for text in product_reviews],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--debian", type=Path, required=True, help="the directory that the packages were extracted to")
    parser.add_argument("--data", type=Path, default=os.environ.get("SCORELINE_DATA"))
    parser.add_argument("--half", choices=["tuning", "held-out"], default="held-out")
    parser.add_argument("--model")
    options = parser.parse_args()

    sources = {
        (name, "fortunes"): read_fortunes(options.debian, patterns) for name, patterns in FORTUNE_PATTERNS.items()
    }
    sources |= {
        (name, "manuals"): read_manual_sentences(options.debian, locale) for name, locale in MANUAL_LOCALES.items()
    }
    is_held_out = options.half == "held-out"
    datasets = {
        f"{language} {kind}": [
            text for text in set(texts) if is_sentence(text, language) and zlib.crc32(text.encode()) % 2 == is_held_out
        ]
        for (language, kind), texts in sorted(sources.items())
    }
    if options.data and is_held_out:
        datasets |= load_english_reviews(options.data)
    scorer = scoreline.Scorer(options.model)
    for name, texts in datasets.items():
        unreadable_count = list(scorer.score(texts).reasons.values()).count("unreadable")
        print(
            json.dumps(
                {"text": name, "count": len(texts), "unreadable": round(unreadable_count / max(len(texts), 1), 4)}
            )
        )


if __name__ == "__main__":
    main()
