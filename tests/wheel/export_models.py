"""Export a tiny BERT for each engine into the directory given as the argument. Runs in the development environment."""

import json
import string
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

TEXTS = ["Boils fast, and looks great.", "The lid broke after a week. A waste of money.", "It is okay."]
LABELS = {0: "negative", 1: "positive"}
# Engine: (precision, maximum difference from PyTorch's probabilities).
ENGINES = {"onnxruntime": ("fp32", 1e-4), "numba": ("int8", 0.05)}


def save_classifier(output_directory):
    """Save a BERT with random weights and a character-level vocabulary. Return its probabilities for `TEXTS`."""
    characters = string.ascii_lowercase + string.digits + string.punctuation
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *characters, *(f"##{each}" for each in characters)]
    tokenizer = transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})
    config = transformers.BertConfig(
        vocab_size=len(tokens),
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
        max_position_embeddings=64,
        initializer_range=0.1,
        id2label=LABELS,
    )
    torch.manual_seed(0)
    model = transformers.BertForSequenceClassification(config).eval()
    model.save_pretrained(output_directory)
    tokenizer.save_pretrained(output_directory)
    with torch.no_grad():
        return model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits.softmax(1).tolist()


def export_models(output_directory):
    """Write one model directory per engine, and `expected.json` with PyTorch's probabilities."""
    output_directory.mkdir()
    with tempfile.TemporaryDirectory() as source_directory:
        probabilities = save_classifier(source_directory)
        for engine, (precision, _) in ENGINES.items():
            options = ["--out", output_directory / engine, "--engine", engine, "--precision", precision]
            command = [sys.executable, "-m", "scoreline", "import", source_directory, *options]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    tolerances = {engine: tolerance for engine, (_, tolerance) in ENGINES.items()}
    expected = {"texts": TEXTS, "probabilities": probabilities, "tolerances": tolerances}
    (output_directory / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    export_models(Path(sys.argv[1]))
