"""Save an AWD-LSTM encoder's weights, and load them into another run."""

import io
import zipfile
from pathlib import Path

import numpy as np
import torch

from scoreline.errors import InputError
from scoreline.scoring.word_inputs import FIRST_WORD_ID
from scoreline_training.trainers.layers import AwdLstmEncoder
from scoreline_training.trainers.word_dataset import WordDataset

ENCODER_FILE = "encoder.npz"
_EMBEDDING_KEY = "embedding.weight"


def serialize_encoder(encoder: AwdLstmEncoder, dataset: WordDataset) -> bytes:
    arrays = {name: weights.cpu().numpy() for name, weights in encoder.state_dict().items()}
    np.savez(file := io.BytesIO(), keys=dataset.vocabulary.keys[: dataset.id_count - FIRST_WORD_ID], **arrays)
    return file.getvalue()


def load_encoder(encoder: AwdLstmEncoder, dataset: WordDataset, path: Path) -> None:
    """A word missing from the saved vocabulary gets the mean of the saved embeddings."""
    path = path / ENCODER_FILE if path.is_dir() else path
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = dict(file)
        saved_keys, saved_table = arrays.pop("keys"), arrays[_EMBEDDING_KEY]
    except OSError, ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile:
        raise InputError(
            f"{path} is not an encoder file. Set --encoder to the output directory of `scoreline train awd-lstm`."
        ) from None
    keys = dataset.vocabulary.keys[: dataset.id_count - FIRST_WORD_ID]
    _, indices, saved_indices = np.intersect1d(keys, saved_keys, return_indices=True)
    arrays[_EMBEDDING_KEY] = table = np.tile(saved_table.mean(axis=0), (dataset.id_count, 1))
    table[:FIRST_WORD_ID], table[FIRST_WORD_ID + indices] = (
        saved_table[:FIRST_WORD_ID],
        saved_table[FIRST_WORD_ID + saved_indices],
    )
    try:
        encoder.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
    except RuntimeError:
        hidden_size, layer_count = arrays["layers.0.weight_hh_l0"].shape[1], sum("weight_hh" in name for name in arrays)
        raise InputError(
            f"The encoder in {path} has different dimensions. "
            f"Add --embedding {saved_table.shape[1]} --hidden {hidden_size} --layers {layer_count}."
        ) from None
