"""Check and time the whole CUDA path.

    python -m benchmarks.gpu --data DIRECTORY --models DIRECTORY [--steps build parity scorer worker]

    build    train each recipe for one epoch, and import the checkpoint in each precision; existing models are kept
    parity   each model's scores against the CPU's and across batch compositions, and its rate on both devices
    scorer   `Scorer` beside PyTorch in fp16, from text to label, on reviews that fit one window
    worker   `scoreline submit FILE --wait` with one default worker, beside `Scorer` on the same reviews

To rehearse without a GPU, add `--device cpu --reviews 16 --rounds 1 --only default fp16`.
"""

import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet

import scoreline
from benchmarks.harness import build_argument_parser, load_imdb_pairs, print_metrics, start_postgres_cluster
from scoreline.scoring.cpu_quota import count_usable_cores

DEFAULT_CHECKPOINT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TRAIN = "--data {models}/train.parquet --device {device} --epochs 1"
BUILD_COMMANDS = {
    **{precision: f"import {{checkpoint}} --precision {precision}" for precision in ("fp16", "fp32", "int8")},
    **{recipe: f"train {recipe} {TRAIN}" for recipe in ("bow", "mlp", "average", "cnn", "lstm")},
    "tfidf": "train tfidf --data {models}/train.parquet --device {device}",
    "awd-lstm": f"train awd-lstm {TRAIN} --language-epochs 1 --embedding 192 --hidden 384 --layers 2",
    "fine-tuned": f"train transformer --base {{checkpoint}} {TRAIN}",
}
TRAINING_ROW_COUNT = 2_000
# Reviews that are also scored on the CPU, and one per call.
SAMPLE_SIZE = 64
# The character limit, and how many times the worker step repeats the reviews to last several seconds.
LENGTH_CASES = {"whole": (None, 6), "short": (150, 24)}


def measure_seconds(function, *function_arguments):
    start = time.perf_counter()
    function(*function_arguments)
    return time.perf_counter() - start


def measure_median_rates(systems, review_count, round_count):
    """Run `systems` in alternation, and return each one's median reviews per second."""
    rounds = [[measure_seconds(system) for system in systems] for _ in range(round_count)]
    return [review_count / statistics.median(seconds) for seconds in zip(*rounds, strict=True)]


def get_max_difference(actual, expected):
    assert (np.isnan(actual) == np.isnan(expected)).all()
    return f"{np.nanmax(np.abs(actual - expected)):.1e}"


@cache
def load_scorer(model_directory, device):
    return scoreline.Scorer(model_directory, device)


def build_models(options):
    options.models.mkdir(parents=True, exist_ok=True)
    table = pyarrow.parquet.read_table(options.data / "imdb-train.parquet", columns=["text", "label"])
    pyarrow.parquet.write_table(table.slice(0, TRAINING_ROW_COUNT), options.models / "train.parquet")

    def build_model(name):
        command = [part.format(**vars(options)) for part in BUILD_COMMANDS[name].split()]
        command = [sys.executable, "-m", "scoreline", *command, "--out", options.models / name]
        result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "2"})
        print_metrics(step="build", model=name, error=result.stderr[-1_500:] if result.returncode else None)

    missing = [name for name in options.only if not (options.models / name / "manifest.json").exists()]
    with ThreadPoolExecutor(count_usable_cores()) as pool:
        list(pool.map(build_model, [name for name in missing if name != "default"]))


def check_parity(options):
    texts = [text for _, text in load_imdb_pairs(options.data, options.reviews)]
    sample = texts[:SAMPLE_SIZE]
    for name in options.only:
        model = name if name == "default" else options.models / name
        try:
            scorer, cpu_scorer = scoreline.Scorer(model, options.device), scoreline.Scorer(model, "cpu", threads=1)
            is_slow = scorer.directory.manifest.bytes_per_second < 500_000
            batch = texts[: SAMPLE_SIZE * (1 if scorer.device == "cpu" else 16)] if is_slow else texts
            cpu_batch = sample[:8] if is_slow else texts[:2_000]
            actual = scorer.score(batch).probabilities[: len(sample)]
            alone = np.concatenate([scorer.score(text).probabilities for text in sample])
            print_metrics(
                step="parity",
                model=name,
                device=scorer.device,
                cpu_difference=get_max_difference(actual, scoreline.Scorer(model, "cpu").score(sample).probabilities),
                batch_difference=get_max_difference(actual, alone),
                rate=round(len(batch) / measure_seconds(scorer.score, batch)),
                one_core_rate=round(len(cpu_batch) / measure_seconds(cpu_scorer.score, cpu_batch)),
            )
        except Exception as error:  # the other models are still worth checking
            print_metrics(step="parity", model=name, error=repr(error)[:600])


def time_scorer(options):
    from benchmarks.pytorch_peer import PyTorchPeer

    scorer = load_scorer(options.models / "fp16", options.device)
    peer = PyTorchPeer(options.checkpoint, options.device, "float16" if options.device == "cuda" else "float32")
    reference = PyTorchPeer(options.checkpoint, options.device, "float32")
    for case, (max_chars, _) in LENGTH_CASES.items():
        texts = [text for _, text in load_imdb_pairs(options.data, options.reviews, max_chars)]
        texts = peer.filter_by_length(texts, scorer.directory.manifest.tokenizer.window)
        expected, actual = reference.score_texts(texts), scorer.score(texts).probabilities
        peer_actual = peer.score_texts(texts)
        systems = partial(scorer.score, texts), partial(peer.score_texts, texts)
        rate, peer_rate = measure_median_rates(systems, len(texts), options.rounds)
        scored = ~np.isnan(actual[:, 0])
        print_metrics(
            step="scorer",
            case=case,
            reviews=len(texts),
            rejected=int((~scored).sum()),
            rate=round(rate),
            pytorch_rate=round(peer_rate),
            ratio=rate / peer_rate,
            different_labels=int((actual.argmax(1) != expected.argmax(1))[scored].sum()),
            pytorch_different_labels=int((peer_actual.argmax(1) != expected.argmax(1)).sum()),
            max_difference=get_max_difference(actual[scored], expected[scored]),
            batch_difference=get_max_difference(scorer.score(texts[::-1]).probabilities[::-1], actual),
            single_review_ms=1_000 * statistics.median(measure_seconds(scorer.score, text) for text in texts[:20]),
        )


def time_worker(options):
    model_directory = options.models.absolute() / "fp16"
    scorer = load_scorer(options.models / "fp16", options.device)
    with start_postgres_cluster() as cluster:
        cluster.spawn_worker(processes=None, SCORELINE_DEVICE=options.device)
        path = Path(cluster.working_directory) / "reviews.csv"
        submit = partial(cluster.run_cli, "submit", path, "--model", model_directory, "--wait")
        for case, (max_chars, repeat_count) in LENGTH_CASES.items():
            pairs = load_imdb_pairs(
                options.data, options.reviews * (repeat_count if options.device == "cuda" else 1), max_chars
            )
            ids, texts = zip(*pairs, strict=True)
            table = pyarrow.table({"id": ids, "text": texts})
            pyarrow.csv.write_csv(table.slice(0, options.reviews), path)
            submit()  # warms up the worker
            pyarrow.csv.write_csv(table, path)
            rate, scorer_rate = measure_median_rates([submit, partial(scorer.score, texts)], len(pairs), options.rounds)
            stored = cluster.fetch_rows(
                "SELECT p_positive FROM scoreline_results WHERE job_id = (SELECT max(id) FROM scoreline_jobs) "
                "ORDER BY position"
            )
            assert len(stored) == len(pairs)
            expected = scorer.score(texts[: options.reviews]).probabilities[:, scorer.labels.index("positive")]
            print_metrics(
                step="worker",
                case=case,
                reviews=len(pairs),
                rate=round(rate),
                scorer_rate=round(scorer_rate),
                ratio=rate / scorer_rate,
                scorer_difference=get_max_difference(np.array(stored[: len(expected)], np.float32)[:, 0], expected),
            )


def main():
    steps = {"build": build_models, "parity": check_parity, "scorer": time_scorer, "worker": time_worker}
    model_names = ["default", *BUILD_COMMANDS]
    parser = build_argument_parser(__doc__, reviews=25_000, rounds=3)
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--checkpoint", default=DEFAULT_CHECKPOINT)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--only", nargs="+", choices=model_names, default=model_names)
    parser.add_argument("--steps", nargs="+", choices=steps, default=list(steps))
    options = parser.parse_args()
    for step in options.steps:
        steps[step](options)


if __name__ == "__main__":
    main()
