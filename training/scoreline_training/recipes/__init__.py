"""One module per architecture, with its network and default settings.

Each defines a `Settings` dataclass and `train(data, settings) -> TrainingResult`. The optional `PUBLISHED` holds the
settings of the published reference model, and `GPU_DEFAULTS` the defaults that differ on CUDA.

The attribute names of a network's parameters, buffers and submodules are `state_dict` keys, which checkpoints store.
"""

from importlib import import_module
from types import ModuleType

SUMMARIES = {
    "ngram": "Linear, on hashed word n-grams of up to three words. Start here.",
    "bow": "Linear, on word counts.",
    "tfidf": "TF-IDF and logistic regression: the baseline.",
    "mlp": "Two small dense layers, on a multi-hot word vector.",
    "average": "The mean of word embeddings, learned or from a file.",
    "cnn": "Two convolutions over word embeddings.",
    "lstm": "One LSTM over word embeddings.",
    "awd-lstm": "ULMFiT: a language model, then a classifier on its encoder.",
    "transformer": "Fine-tune a Hugging Face encoder.",
}


def load_recipe(name: str) -> ModuleType:
    return import_module(f"{__name__}.{name.replace('-', '_')}")
