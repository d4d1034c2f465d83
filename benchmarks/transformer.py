"""An imported transformer compared with `transformers.pipeline` at its best batch size, on the same tokens.

    scoreline import distilbert/distilbert-base-uncased-finetuned-sst-2-english --out distilbert
    python -m benchmarks.transformer --data DIRECTORY --model distilbert [ANOTHER_COPY...] [--device cuda]

Reviews are truncated to one window, which is all that the pipeline reads. The systems alternate every --turn reviews.
"""

import time

import numpy as np
import torch
import transformers

import scoreline
from benchmarks.harness import build_argument_parser, load_imdb_pairs, print_metrics

BATCH_SIZES = {"cpu": (1, 4, 16), "cuda": (8, 32, 128)}


def time_call(score, texts):
    start = time.perf_counter()
    return score(texts), time.perf_counter() - start


def main():
    parser = build_argument_parser(__doc__, reviews=400, turn=16, threads=1, max_chars=1_000_000)
    parser.add_argument("--model", required=True, nargs="+", help="imports of one model")
    parser.add_argument("--device", choices=BATCH_SIZES, default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    scorers = [scoreline.Scorer(model, options.device, options.threads) for model in options.model]
    manifest = scorers[0].directory.manifest
    pipeline = transformers.pipeline("text-classification", manifest.training.data, device=options.device)
    texts = []
    for _, text in load_imdb_pairs(options.data, options.reviews, options.max_chars):
        spans = pipeline.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
        texts.append(text[: spans[: manifest.tokenizer.window - 2][-1][1]])

    def build_peer_scorer(batch_size):
        return lambda batch: pipeline(batch, batch_size=batch_size)

    trial_texts = texts[: max(BATCH_SIZES[options.device])]
    build_peer_scorer(1)(trial_texts[:2]), [scorer.score(trial_texts) for scorer in scorers]
    batch_size = min(
        BATCH_SIZES[options.device], key=lambda batch_size: time_call(build_peer_scorer(batch_size), trial_texts)[1]
    )
    systems, round_size = (
        [*(scorer.score for scorer in scorers), build_peer_scorer(batch_size)],
        max(options.turn, batch_size),
    )
    rounds = [
        [time_call(score, texts[index : index + round_size]) for score in systems]
        for index in range(0, len(texts), round_size)
    ]
    *scoreline_rates, measure_peer_rate = (
        len(texts) / np.array([[seconds for _, seconds in round_results] for round_results in rounds]).sum(0)
    ).tolist()
    predictions = [prediction for round_results in rounds for prediction in round_results[-1][0]]
    columns = np.array([pipeline.model.config.label2id[prediction["label"]] for prediction in predictions])
    for index, (scorer, rate) in enumerate(zip(scorers, scoreline_rates, strict=True)):
        probabilities = np.concatenate([round_results[index][0].probabilities for round_results in rounds])
        peer_label_probabilities = probabilities[np.arange(len(texts)), columns]
        differences = np.abs(peer_label_probabilities - [prediction["score"] for prediction in predictions])
        print_metrics(
            precision=scorer.directory.manifest.precision,
            engine="numba" if scorer.directory.manifest.encoder else "onnxruntime",
            rate=rate,
            pipeline_rate=measure_peer_rate,
            batch_size=batch_size,
            ratio=rate / measure_peer_rate,
            same_labels=float(
                np.mean(peer_label_probabilities == probabilities.max(1))
            ),  # a rejection counts as another label
            mean_gap=float(np.nanmean(differences)),
            widest_gap=float(np.nanmax(differences)),
        )


if __name__ == "__main__":
    main()
