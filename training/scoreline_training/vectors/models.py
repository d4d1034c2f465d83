"""Read the word embeddings of a model."""

import json
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, external_data_helper

from scoreline.scoring.arrays import open_arrays
from scoreline.scoring.model_directory import ModelDirectory
from scoreline.scoring.word_inputs import FIRST_WORD_ID
from scoreline_schema.manifest import SubwordTokenizer
from scoreline_training.vectors.similarity import WordVectors

# A file in the model directory, with one line for each input id of the network.
WORDS_FILE = "words.txt"


def read_embeddings(directory: ModelDirectory) -> WordVectors | None:
    """Return None for a model with no embedding table, such as a linear model or a cascade."""
    manifest = directory.manifest
    if isinstance(manifest.tokenizer, SubwordTokenizer):
        words, first_id = _read_subword_tokens(directory.path / manifest.tokenizer.subwords), 0
    elif WORDS_FILE in manifest.extras:
        words, first_id = (directory.path / WORDS_FILE).read_text(encoding="utf-8").split("\n")[:-1], FIRST_WORD_ID
    else:
        return None
    encoder = manifest.encoder
    table = _read_encoder_embeddings(directory.path / encoder.file) if encoder else _read_graph_embeddings(directory)
    if table is None:
        return None
    rows = table[first_id : len(words)].astype(np.float32)
    return WordVectors(words[first_id : first_id + len(rows)], rows)


def _read_subword_tokens(tokenizer_path: Path) -> list[str]:
    """Return the tokens of a Hugging Face tokenizer, in id order."""
    vocabulary = json.loads(tokenizer_path.read_bytes())["model"]["vocab"]
    if isinstance(vocabulary, dict):
        return sorted(vocabulary, key=vocabulary.__getitem__)
    return [token for token, _ in vocabulary]  # a Unigram model lists (token, score) pairs


def _read_encoder_embeddings(encoder_path: Path) -> NDArray[np.generic]:
    """Dequantize the embeddings of the numba engine, whose ONNX graph holds only the classification head.

    Each row is stored with its mean subtracted, which the layer normalization after it would also do.
    """
    with open_arrays(encoder_path) as arrays:
        return np.asarray(arrays["words"] * arrays["word_scales"])


def _read_graph_embeddings(directory: ModelDirectory) -> NDArray[np.generic] | None:
    """Return the largest matrix that a Gather node reads. One with a column per label is a linear model's weights."""
    manifest = directory.manifest
    graph = onnx.load_from_string((directory.path / manifest.network).read_bytes()).graph
    gather_inputs = {node.input[0] for node in graph.node if node.op_type == "Gather"}
    for tensor in sorted(graph.initializer, key=lambda tensor: -np.prod(tensor.dims)):
        if tensor.name in gather_inputs and len(tensor.dims) == 2 and tensor.dims[1] > len(manifest.labels):
            if manifest.packed:
                _read_external_tensor(tensor, directory.path / manifest.packed.weights)
            return onnx.numpy_helper.to_array(tensor)
    return None


def _read_external_tensor(tensor: TensorProto, weights_path: Path) -> None:
    """Load an external initializer's data into `tensor`."""
    info = external_data_helper.ExternalDataInfo(tensor)
    tensor.raw_data = np.fromfile(weights_path, np.uint8, info.length or 0, offset=info.offset or 0).tobytes()
    tensor.data_location = TensorProto.DEFAULT
