"""fastText, the speed baseline: word bigrams in 10 dimensions, trained on IMDB."""

import tempfile
from pathlib import Path

import fasttext

LABEL_PREFIX = "__label__"
MODEL_PATH = Path(tempfile.gettempdir()) / "scoreline-fasttext-peer.bin"

# One pass over bytes is the fastest way to do this in Python, several times faster than a regular expression.
_PUNCTUATION = b'\n\r.,;:!?"()<>/'
_TO_SPACES = bytes.maketrans(_PUNCTUATION, b" " * len(_PUNCTUATION))


def normalize_text(text: str) -> str:
    return text.encode().lower().translate(_TO_SPACES).decode()


def train_model(data_directory: Path, model_path: Path = MODEL_PATH) -> Path:
    """Train on `imdb-train.parquet` in `data_directory`, unless `model_path` exists. Return `model_path`."""
    if not model_path.exists():
        import pyarrow.parquet  # deferred, so that a peer's worker does not import it

        table = pyarrow.parquet.read_table(data_directory / "imdb-train.parquet")
        rows = zip(table["label"].to_pylist(), table["text"].to_pylist(), strict=True)
        with tempfile.TemporaryDirectory(dir=model_path.parent) as directory:
            training_path, temporary_path = Path(directory, "lines.txt"), Path(directory, "model.bin")
            training_path.write_text(
                "".join(f"{LABEL_PREFIX}{label} {normalize_text(text)}\n" for label, text in rows), "utf-8"
            )
            trained = fasttext.train_supervised(str(training_path), wordNgrams=2, dim=10, lr=0.5, epoch=10, verbose=0)
            trained.save_model(str(temporary_path))
            temporary_path.replace(model_path)
    return model_path


def load_model(model_path: Path = MODEL_PATH):
    """Load the model. Its `predict([normalize_text(text), ...])` returns lists of labels and of probabilities."""
    return fasttext.load_model(str(model_path))
