"""The cost of `scoreline train ngram`: its time compared with scikit-learn's, and its memory on a large file.

    python -m benchmarks.training --data DIRECTORY [--rounds 3] [--reviews 1000000]

Both are whole commands, from the same file to a saved model. --rounds 0 or --reviews 0 skips that part.
"""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from benchmarks.harness import build_argument_parser, print_metrics

PEER_SCRIPT = """
import sys, joblib, pyarrow.parquet
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
table = pyarrow.parquet.read_table(sys.argv[1])
words = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True)
pipeline = make_pipeline(words, LogisticRegression(C=10, max_iter=1000))
joblib.dump(pipeline.fit(table["text"].to_pylist(), table["label"].to_pylist()), sys.argv[2])
"""
_ROWS_PER_GROUP = 10_000


def measure_command(*command):
    """Run Python with `command`. Return its wall time in seconds and its peak RSS in megabytes."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return time.perf_counter() - start, usage.ru_maxrss / 1_000


def measure_training(data_path, directory):
    return measure_command("-m", "scoreline", "train", "ngram", "--data", data_path, "--out", directory / "model")


def write_large_dataset(data_path, path, review_count):
    """Write distinct reviews of IMDB's length, each joining halves of two reviews with the same label."""
    texts_by_label, rng = {}, random.Random(0)
    for row in pyarrow.parquet.read_table(data_path, columns=["text", "label"]).to_pylist():
        texts_by_label.setdefault(row["label"], []).append(row["text"])
    with pyarrow.parquet.ParquetWriter(path, pa.schema({"text": pa.string(), "label": pa.string()})) as writer:
        for start in range(0, review_count, _ROWS_PER_GROUP):
            labels = rng.choices(list(texts_by_label), k=min(_ROWS_PER_GROUP, review_count - start))
            pairs = (rng.choices(texts_by_label[label], k=2) for label in labels)
            texts = [f"{first[: len(first) // 2]} {second[len(second) // 2 :]}" for first, second in pairs]
            writer.write_table(pa.table({"text": texts, "label": list(map(str, labels))}))


def main():
    options = build_argument_parser(__doc__, rounds=3, reviews=1_000_000).parse_args()
    data_path = options.data / "imdb-train.parquet"
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        if options.rounds:
            rounds = [
                (
                    measure_training(data_path, directory)[0],
                    measure_command("-c", PEER_SCRIPT, data_path, directory / "peer")[0],
                )
                for _ in range(options.rounds)
            ]
            scoreline_seconds, peer_seconds = map(statistics.median, zip(*rounds, strict=True))
            print_metrics(
                seconds=scoreline_seconds,
                scikit_learn_seconds=peer_seconds,
                share_of_its_time=scoreline_seconds / peer_seconds,
            )
        if options.reviews:
            write_large_dataset(data_path, directory / "large.parquet", options.reviews)
            seconds, megabytes = measure_training(directory / "large.parquet", directory)
            print_metrics(reviews=options.reviews, seconds=seconds, megabytes=megabytes)


if __name__ == "__main__":
    main()
