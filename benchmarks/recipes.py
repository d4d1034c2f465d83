"""Train each recipe with its command, evaluate it on IMDB's test set, and compare its speed with eager PyTorch.

    python -m benchmarks.recipes --data DIRECTORY --models DIRECTORY [--only cnn lstm] [--steps train accuracy speed]

Everything runs on one thread. Training time is CPU time. A model that is already in --models is reused.
"""

import json
import os
import random
import resource
import subprocess
import sys
import time
from pathlib import Path

import pyarrow.parquet
import torch

import scoreline
from benchmarks.eager import EagerScorer
from benchmarks.harness import build_argument_parser, load_imdb_pairs, print_metrics
from scoreline.files.arrow_conversion import read_table

IMDB_FLAGS, UNLABELLED_FLAGS = "--data {data}/imdb-train.parquet", "--unlabelled {data}/imdb-unlabelled.parquet"
GLOVE_FLAGS = "--vectors {data}/glove-100d-excerpt.txt.gz --pairs 0"
SENTENCE_FLAGS = "--pairs 200000 --min-freq 1 --max-vocab 100000 --validation 0.05"
COMMANDS = {
    **{name: f"{name} {IMDB_FLAGS}" for name in ("ngram", "bow", "tfidf", "mlp", "average", "cnn", "lstm")},
    "average-frozen": f"average {IMDB_FLAGS} {GLOVE_FLAGS} --freeze --word-dropout 0 --learning-rate 0.005",
    "average-tuned": f"average {IMDB_FLAGS} {GLOVE_FLAGS}",
    "sentences-random": f"average --data {{models}}/sentences-random-train.parquet --split random {SENTENCE_FLAGS}",
    "sentences-grouped": "average --data {models}/sentences-grouped-train.parquet --group-column html_id",
    "awd-lstm": f"awd-lstm {IMDB_FLAGS} {UNLABELLED_FLAGS} --language-epochs 1",
}
NEGATIONS = {
    "this movie was not good at all": "negative",
    "i loved this movie it was amazing": "positive",
    "the acting was not great": "negative",
    "this film is not worth watching": "negative",
    "i didn't enjoy this movie": "negative",
    "this movie was not bad at all": "positive",
    "the film was never boring": "positive",
    "i was not disappointed by this movie": "positive",
}
# The published networks' sequence length. The peer is also timed at this length, although it truncates more text.
PUBLISHED_MAX_TOKENS = 500


def run_scoreline(*command):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.check_output([sys.executable, "-m", "scoreline", *map(str, command)], env=environment)


def split_sentences(data, models):
    """Write two 80/20 splits of the sentences: a random one, as published, and one grouped by review."""
    table = read_table(data / "polarity-sentences.csv.gz")
    for kind, keys in ("random", range(len(table))), ("grouped", table["html_id"].to_pylist()):
        test_keys = set(random.Random(0).sample(sorted(set(keys)), len(set(keys)) // 5))
        for split_name, is_test in ("train", False), ("test", True):
            rows = table.filter([(key in test_keys) == is_test for key in keys])
            pyarrow.parquet.write_table(rows, models / f"sentences-{kind}-{split_name}.parquet")


def measure_cpu_seconds(command, output_directory, options):
    start_cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    run_scoreline(
        *(part.format(data=options.data, models=options.models) for part in command.split()), "--out", output_directory
    )
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_cpu_seconds


def train_model(name, options):
    return {"training_seconds": measure_cpu_seconds(f"train {COMMANDS[name]}", options.models / name, options)}


def evaluate_accuracy(name, options):
    test_path = (
        options.models / f"{name}-test.parquet" if name.startswith("sentences") else options.data / "imdb-test.parquet"
    )
    metrics = json.loads(run_scoreline("evaluate", options.models / name, "--data", test_path, "--json"))
    predicted_labels = scoreline.Scorer(options.models / name).score(list(NEGATIONS)).labels
    misclassified = [text for text, label in zip(NEGATIONS, predicted_labels, strict=True) if label != NEGATIONS[text]]
    return {"percent": 100 * metrics["accuracy"], "log_loss": metrics["log_loss"], "negations_missed": misclassified}


def measure_speed(name, options):
    scorer = scoreline.Scorer(options.models / name, "cpu", threads=1)
    review_count = int(min(max(scorer.directory.manifest.bytes_per_second / 1_300 / 4, 64), 5_000))
    texts = [text for _, text in load_imdb_pairs(options.data, review_count)]
    scorers = {"scoreline": lambda: scorer.score(texts)}
    if name != "ngram":
        peer, limit = EagerScorer(scorer.directory), scorer.directory.manifest.tokenizer.max_tokens
        scorers |= {
            f"eager_{max_tokens}": lambda max_tokens=max_tokens: peer.score_texts(texts, max_tokens)
            for max_tokens in (limit, PUBLISHED_MAX_TOKENS)
        }
    rates = dict.fromkeys(scorers, 0.0)
    for _ in range(options.rounds):
        for scorer_name, score in scorers.items():
            start = time.perf_counter()
            score()
            rates[scorer_name] = max(rates[scorer_name], review_count / (time.perf_counter() - start))
    return rates | {
        f"times_{scorer_name}": rates["scoreline"] / rate
        for scorer_name, rate in rates.items()
        if scorer_name != "scoreline"
    }


def main():
    steps = {"train": train_model, "accuracy": evaluate_accuracy, "speed": measure_speed}
    parser = build_argument_parser(__doc__, rounds=3)
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--steps", nargs="+", choices=steps, default=list(steps))
    options = parser.parse_args()
    torch.set_num_threads(1)
    options.models.mkdir(parents=True, exist_ok=True)
    split_sentences(options.data, options.models)
    for name in options.only:
        metrics = {}
        for step in options.steps:
            if step != "train" or not (options.models / name / "manifest.json").exists():
                metrics |= steps[step](name, options)
        print_metrics(model=name, **metrics)


if __name__ == "__main__":
    main()
