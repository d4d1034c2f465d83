"""Build transformers and their cascades for IMDB, and compare their test accuracy and throughput.

    python -m benchmarks.cascade --data DIRECTORY --models DIRECTORY [--slow minilm] [--steps train alone joined speed]

A tenth of the training set, held out by subject, fits the blend, and neither model trains on it. Everything runs on one
thread. A model that is already in --models is reused.
"""

import json
import time
from pathlib import Path

import pyarrow.parquet
import torch

import scoreline
from benchmarks.harness import build_argument_parser, load_imdb_pairs, print_metrics
from benchmarks.recipes import measure_cpu_seconds, run_scoreline
from scoreline_schema.string_array import StringArray
from scoreline_training.data.examples import DatasetSource, read_examples
from scoreline_training.preprocessing import TrainingOptions, build_training_data
from scoreline_training.trainers.loop import TrainingRun
from scoreline_training.trainers.training_data import RecipeSettings

# Sample sizes for fine-tuning a transformer, and for evaluating it outside a cascade.
FINE_TUNING_REVIEW_COUNT, TEST_REVIEW_COUNT = 4_000, 1_000
TUNE_COMMAND = "train transformer --data {models}/few.parquet --epochs 1 --validation 0.05"
FAST_COMMAND = "train ngram --data {models}/most.parquet --unlabelled {data}/imdb-unlabelled.parquet"
SLOW_COMMANDS = {
    "distilbert": "import distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "minilm": f"{TUNE_COMMAND} --base sentence-transformers/all-MiniLM-L6-v2 --window 256",
    "multilingual": f"{TUNE_COMMAND} --base sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2 --window 128",
}
# The scorers alternate. Per round, the cascade scores CASCADE_MULTIPLIER times as many reviews as the slow model.
ROUND_COUNT, SLOW_REVIEWS_PER_ROUND, CASCADE_MULTIPLIER = 10, 16, 10


def split_training_set(data, models):
    path = data / "imdb-train.parquet"
    training_data = build_training_data(
        read_examples(DatasetSource(path), "train"),
        StringArray.create_empty(0),
        RecipeSettings(),
        TrainingOptions(),
        TrainingRun(torch.device("cpu"), 0),
    )
    table, (train_indices, blend_indices) = (
        pyarrow.parquet.read_table(path).take(training_data.labelled_indices),
        training_data.split,
    )
    for name, indices in {
        "most": train_indices,
        "few": train_indices[:FINE_TUNING_REVIEW_COUNT],
        "fit": blend_indices,
    }.items():
        pyarrow.parquet.write_table(table.take(indices), models / f"{name}.parquet")


def build_model_if_missing(name, command, options):
    output_directory = options.models / name
    return (
        {}
        if (output_directory / "manifest.json").exists()
        else {f"{name}_seconds": measure_cpu_seconds(command, output_directory, options)}
    )


def evaluate_accuracy(name, data, options):
    return 100 * json.loads(run_scoreline("evaluate", options.models / name, "--data", data, "--json"))["accuracy"]


def train_models(slow_name, options):
    return build_model_if_missing("fast", FAST_COMMAND, options) | build_model_if_missing(
        slow_name, SLOW_COMMANDS[slow_name], options
    )


def evaluate_slow_model(slow_name, options):
    sample_path = options.models / "sample.parquet"
    pyarrow.parquet.write_table(
        pyarrow.parquet.read_table(options.data / "imdb-test.parquet")[:TEST_REVIEW_COUNT], sample_path
    )
    return {"reviews": TEST_REVIEW_COUNT, "percent": evaluate_accuracy(slow_name, sample_path, options)}


def evaluate_cascade(slow_name, options):
    command = f"cascade {{models}}/fast {{models}}/{slow_name} --data {{models}}/fit.parquet --share 0.1"
    seconds, test_path = (
        build_model_if_missing(f"cascade-{slow_name}", command, options),
        options.data / "imdb-test.parquet",
    )
    return seconds | {
        f"{name}_percent": evaluate_accuracy(name, test_path, options) for name in ("fast", f"cascade-{slow_name}")
    }


def measure_speed(slow_name, options):
    slow_scorer, cascade_scorer = (
        scoreline.Scorer(options.models / name, "cpu", threads=1) for name in (slow_name, f"cascade-{slow_name}")
    )
    texts = [
        text for _, text in load_imdb_pairs(options.data, ROUND_COUNT * SLOW_REVIEWS_PER_ROUND * CASCADE_MULTIPLIER)
    ]
    seconds = {slow_scorer: 0.0, cascade_scorer: 0.0}
    for round_index in range(ROUND_COUNT):
        for scorer, batch in (
            (slow_scorer, texts[round_index::ROUND_COUNT][:SLOW_REVIEWS_PER_ROUND]),
            (cascade_scorer, texts[round_index::ROUND_COUNT]),
        ):
            start = time.perf_counter()
            scorer.score(batch)
            seconds[scorer] += time.perf_counter() - start
    rate, slow_rate = len(texts) / seconds[cascade_scorer], ROUND_COUNT * SLOW_REVIEWS_PER_ROUND / seconds[slow_scorer]
    return {"rate": rate, "slow_rate": slow_rate, "ratio": rate / slow_rate}


def main():
    steps = {"train": train_models, "alone": evaluate_slow_model, "joined": evaluate_cascade, "speed": measure_speed}
    parser = build_argument_parser(__doc__)
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--slow", nargs="+", choices=SLOW_COMMANDS, default=["distilbert"])
    parser.add_argument("--steps", nargs="+", choices=steps, default=list(steps))
    options = parser.parse_args()
    options.models.mkdir(parents=True, exist_ok=True)
    split_training_set(options.data, options.models)
    for slow_name in options.slow:
        for step in options.steps:
            print_metrics(slow=slow_name, **steps[step](slow_name, options))


if __name__ == "__main__":
    main()
