"""`Scorer.score` against fastText, on one core, from a list of strings to labels and probabilities.

    python -m benchmarks.scorer --data DIRECTORY    # contains imdb-train.parquet and imdb-test.parquet

The two alternate, and each figure is the median of the rounds. No text is repeated within a round.
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import pyarrow.parquet

import scoreline
from benchmarks import fasttext_peer
from benchmarks.harness import add_unicode_punctuation

PEER_BATCH_SIZE = 1_000  # fastText is no faster on larger batches
SMALL_CALL_COUNT = 2_000


def build_cases(texts: list[str]) -> dict[str, list[list[str]]]:
    """Map each case name to its list of calls, where a call is a list of texts."""
    short_texts = [text[:150] for text in texts]
    cyrillic = str.maketrans("abcdefghijklmnopqrstuvwxyz", "абцдефгхийклмнопярстувшжыз")
    return {
        "full reviews": [texts],
        "150 characters": [short_texts],
        "curly quotes and emoji": [list(map(add_unicode_punctuation, texts))],
        "all Cyrillic": [[text.translate(cyrillic) for text in texts[:5_000]]],
        "20 reviews a call": [
            texts[start : start + 20] for start in range(0, min(len(texts), 20 * SMALL_CALL_COUNT), 20)
        ],
        "1 review a call": [[text] for text in texts[:SMALL_CALL_COUNT]],
        "1 of 150 characters a call": [[text] for text in short_texts[:SMALL_CALL_COUNT]],
    }


def measure_microseconds_per_review(score: Callable[[list[str]], object], calls: list[list[str]]) -> float:
    start = time.perf_counter()
    for texts in calls:
        score(texts)
    return (time.perf_counter() - start) * 1e6 / sum(map(len, calls))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    data = os.environ.get("SCORELINE_DATA")
    parser.add_argument("--data", type=Path, default=data, required=data is None, help="or set SCORELINE_DATA")
    parser.add_argument("--model", help="a model directory, instead of the default model")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    peer = fasttext_peer.load_model(fasttext_peer.train_model(options.data))
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    scorer = scoreline.Scorer(options.model, device="cpu", threads=1)

    def score_with_peer(texts: list[str]) -> object:
        starts = range(0, len(texts), PEER_BATCH_SIZE)
        return [
            peer.predict(list(map(fasttext_peer.normalize_text, texts[start : start + PEER_BATCH_SIZE])))
            for start in starts
        ]

    texts = pyarrow.parquet.read_table(options.data / "imdb-test.parquet")["text"].to_pylist()
    for case, calls in build_cases(texts).items():
        rounds = [
            (
                measure_microseconds_per_review(scorer.score, calls),
                measure_microseconds_per_review(score_with_peer, calls),
            )
            for _ in range(options.rounds)
        ]
        scoreline_us, fasttext_us = map(statistics.median, zip(*rounds, strict=True))
        metrics = {
            "scoreline_us": scoreline_us,
            "fasttext_us": fasttext_us,
            "times_as_fast": fasttext_us / scoreline_us,
        }
        print(json.dumps({"case": case} | {name: round(value, 2) for name, value in metrics.items()}), flush=True)


if __name__ == "__main__":
    main()
