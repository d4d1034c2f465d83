"""Run the training commands in this process, and observe their checkpoints through PyTorch's own functions.

Every function works in the current directory, because checkpoint keys hash the paths in the command's options.
"""

import csv
import string
import time
from contextlib import suppress
from importlib.metadata import entry_points
from itertools import product
from pathlib import Path
from unittest import mock

import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.compatibility.scenario import TEXTS

_ADJECTIVES = {
    "negative": ["awful", "dull", "broken", "not splendid"],
    "neutral": ["average", "passable", "ordinary"],
    "positive": ["splendid", "lovely", "sturdy", "not awful"],
}
_NOUNS = ["kettle", "lamp", "film", "chair", "radio", "tent", "clock"]

TWO_LABEL_DATA, THREE_LABEL_DATA, BERT_DIRECTORY = "two-labels.csv", "three-labels.csv", "bert"
CHECKPOINT_COMMANDS = [
    *(f"train {recipe}" for recipe in ("ngram", "bow", "tfidf", "mlp", "average", "cnn", "lstm", "awd-lstm")),
    "train bow --balance --split random --seed 7",
    "train average --vectors vectors.txt --freeze",
    f"train transformer --base {BERT_DIRECTORY} --precision fp16",
    "distill --teacher models/words",
]
RESUMED_COMMAND = "train mlp --dense 4"


class StopTraining(BaseException):
    """Ends a command from a PyTorch hook."""


def write_training_inputs():
    for name, labels in (TWO_LABEL_DATA, ["negative", "positive"]), (THREE_LABEL_DATA, list(_ADJECTIVES)):
        rows = [
            (f"The {first} was {adjective}. " + f"The {second} was {adjective}. " * index, label)
            for label in labels
            for index, adjective in enumerate(_ADJECTIVES[label])
            for first, second in product(_NOUNS, _NOUNS[:3])
        ]
        with Path(name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("text", "label"), *rows])
    Path("vectors.txt").write_text("kettle 0.1 0.2\nlovely 0.3 -0.4\nawful -0.5 0.6\n")
    _write_bert()


def _write_bert():
    """Write a random BERT classifier with the smallest matrices and vocabulary that the int8 export quantizes."""
    letters = [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase]
    words = " ".join(TEXTS[:2]).lower().replace(".", " .").split()
    tokens = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *words, *_NOUNS])
    transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}).save_pretrained(
        BERT_DIRECTORY
    )
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=8_200, max_position_embeddings=32, id2label={0: "NEGATIVE", 1: "POSITIVE"}, **sizes
    )
    torch.manual_seed(0)
    model = transformers.BertForSequenceClassification(config)
    # Few distinct values and zeros in the unused rows keep the archive small.
    for parameter in model.parameters():
        parameter.data = parameter.data.round() + torch.randint_like(parameter, -2, 3) / 20
    model.bert.embeddings.word_embeddings.weight.data[len(tokens) :] = 0
    model.save_pretrained(BERT_DIRECTORY)


def run_command(command):
    name, *arguments = command.split()
    with suppress(StopTraining):
        entry_points(group="scoreline.commands")[name].load().main(arguments, standalone_mode=False)


def _start_training(command, output_directory):
    run_command(f"{command} --data {TWO_LABEL_DATA} --out {output_directory} --device cpu")


def find_checkpoint_paths(command):
    """Return the checkpoint that `command` tries to load first, then the files that it has already cached."""
    output_directory = Path(command.replace(" ", "_").replace("/", "_"))
    with mock.patch("torch.load", side_effect=StopTraining) as load:
        _start_training(command, output_directory)
    paths = [Path(load.call_args.args[0]), *sorted(path for path in output_directory.rglob("*") if path.is_file())]
    return [path.relative_to(output_directory).as_posix() for path in paths]


def train_past_checkpoint(output_directory):
    """Run `RESUMED_COMMAND` until its first optimizer step with a checkpoint on disk. Return that step's number."""
    step_numbers = []

    def stop_after_checkpoint(optimizer, *_):
        if any(Path(output_directory).rglob("*.pt")):
            step_numbers.extend(int(state["step"]) for state in optimizer.state.values())
            raise StopTraining
        time.sleep(0.1)  # a checkpoint is saved only after about a second of training

    with register_optimizer_step_post_hook(stop_after_checkpoint):
        _start_training(RESUMED_COMMAND, output_directory)
    return step_numbers[0]
