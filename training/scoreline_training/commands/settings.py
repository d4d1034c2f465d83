"""Build a command-line option for each field of a recipe's `Settings`. A name means the same in every recipe."""

from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click

from scoreline_training.commands.options import ENGINE_HELP, EXISTING_PATH, LANGUAGE_HELP, PRECISION_HELP, WINDOW_HELP

_POSITIVE_INT, _NON_NEGATIVE_INT = click.IntRange(1), click.IntRange(0)
_DIMENSION, _FRACTION = click.IntRange(1, 16_384), click.FloatRange(0, 1, max_open=True)
_LEARNING_RATE, _NON_NEGATIVE_FLOAT = click.FloatRange(0, 10, min_open=True), click.FloatRange(0, 1e6)

_METAVARS: dict[Any, str] = {int: "N", float: "X", str: "NAME", str | None: "MODEL", Path | None: "PATH"}
_TYPE_AND_HELP_BY_SETTING: dict[str, tuple[Any, str]] = {
    "validation": (
        click.FloatRange(0, 0.5, min_open=True),
        "The fraction of reviews to hold out, up to 10,000 reviews.",
    ),
    "epochs": (_POSITIVE_INT, "The maximum number of epochs."),
    "patience": (
        _NON_NEGATIVE_INT,
        "Stop after this many epochs without improvement, or never if 0. The best epoch is kept.",
    ),
    "batch_size": (_POSITIVE_INT, "Reviews per step. It is reduced for small datasets."),
    "learning_rate": (_LEARNING_RATE, "The peak learning rate."),
    "weight_decay": (_NON_NEGATIVE_FLOAT, "The weight decay coefficient."),
    "optimizer": (None, "The optimizer. Adam uses decoupled weight decay (AdamW)."),
    "schedule": (None, "The learning rate schedule."),
    "averaging": (
        _NON_NEGATIVE_FLOAT,
        "Use a moving average of the weights over about this many epochs. 0 disables it.",
    ),
    "max_vocab": (click.IntRange(1, 100_000), "The maximum vocabulary size of the network."),
    "min_freq": (_POSITIVE_INT, "Words with fewer occurrences map to the unknown token."),
    "max_tokens": (click.IntRange(1, 2**20), "Truncate longer reviews, and mark their scores as truncated."),
    "keep": (None, "The part of a review that truncation keeps."),
    "padding": (None, "The padding side of the exported graph. It does not affect scores."),
    "pairs": (click.IntRange(0, 5_000_000), "The number of most frequent bigrams to add to the vocabulary."),
    "sentences": (click.FloatRange(0, 20), "Single-sentence examples to add per long review, in each epoch."),
    "excerpts": (
        _NON_NEGATIVE_INT,
        "Without unlabelled reviews, also train on excerpts of this many tokens, pseudo-labelled by an ngram model. "
        "0 disables it.",
    ),
    "negations": (click.FloatRange(0, 20), "Synthetic English negations to add per review, in each epoch."),
    "counts": (None, "The term frequency weighting."),
    "embedding": (_DIMENSION, "The embedding dimension."),
    "hidden": (_DIMENSION, "The LSTM hidden size."),
    "layers": (click.IntRange(1, 16), "The number of hidden layers."),
    "dense": (_DIMENSION, "The number of units in a dense layer."),
    "filters": (_DIMENSION, "The number of channels in each convolution."),
    "kernel": (click.IntRange(1, 64), "The convolution kernel size, in tokens."),
    "pool": (click.IntRange(1, 16), "The max pooling size."),
    "pooling": (None, "The pooling over token outputs."),
    "dropout": (_FRACTION, "The dropout rate. For awd-lstm, a multiplier for all of its dropout rates."),
    "word_dropout": (_FRACTION, "The fraction of input words to drop in training."),
    "vectors": (EXISTING_PATH, "Initialize the embeddings from a GloVe or word2vec file."),
    "freeze": (None, "Do not update the embeddings loaded with --vectors."),
    "encoder": (EXISTING_PATH, "Initialize the encoder from another awd-lstm model directory."),
    "language_epochs": (_NON_NEGATIVE_INT, "Language model epochs over all of the text. With --encoder, it may be 0."),
    "language_rate": (_LEARNING_RATE, "The language model's learning rate."),
    "language_dropout": (_FRACTION, "A multiplier for all of the language model's dropout rates."),
    "steps": (click.IntRange(2, 4_096), "The language model's truncated backpropagation length, in tokens."),
    "samples": (_NON_NEGATIVE_INT, "The language model's sampled softmax size. 0 uses the full softmax."),
    "start": (str, "Fine-tune this ngram model, such as default. It must have the same labels."),
    "base": (str, "The pretrained encoder: a Hugging Face Hub name or a directory."),
    "window": (click.IntRange(16, 2**16), WINDOW_HELP),
    "precision": (None, PRECISION_HELP),
    "engine": (None, ENGINE_HELP),
    "language": (None, LANGUAGE_HELP),
}


def build_setting_options(settings_class: Any) -> list[click.Option]:
    """Every option defaults to None, so that an explicit value can be distinguished from a recipe's default."""
    options = []
    for field in fields(settings_class):
        option_type, help_text = _TYPE_AND_HELP_BY_SETTING[field.name]
        default_note = "" if field.default is None or field.type is bool else f"  [default: {field.default}]"
        options.append(
            click.Option(
                [f"--{field.name.replace('_', '-')}"],
                type=click.Choice(get_args(field.type)) if get_origin(field.type) is Literal else option_type,
                is_flag=field.type is bool or None,
                default=None,
                metavar=_METAVARS.get(field.type),
                help=help_text + default_note,
            )
        )
    return options
