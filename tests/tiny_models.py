"""Small real models, written in a fraction of a second and without torch.

Their vocabulary is `WORDS` and `OTHER_WORDS`. They reject a text with none of those words as unreadable.
"""

import numpy as np
from onnx import TensorProto, helper

from scoreline.scoring.ngrams import NgramLayout
from scoreline.scoring.normalization import TextNormalizer
from scoreline.scoring.tokenizer_kernels import RULES_VERSION
from scoreline.scoring.vocabulary import WORD_FLAG, Vocabulary
from scoreline.scoring.word_inputs import FIRST_WORD_ID
from scoreline_schema.manifest import NgramTokenizer, WordTokenizer
from scoreline_schema.string_array import StringArray
from scoreline_training.export.graphs import assemble_graph, build_ngram_graph
from scoreline_training.export.model_writer import ExportBundle, write_model

# Words that predict the first, second and last label. With two labels, the second list is neutral.
WORDS = (
    ["bad", "awful", "terrible", "broke", "hated", "worst", "poor", "boring"],
    ["okay", "average", "middling"],
    ["good", "great", "loved", "love", "amazing", "excellent", "best", "fine"],
)
OTHER_WORDS = ["kaboom", "the", "a", "it", "is", "was", "this", "i", "and", "not", "review", "film", "movie", "kettle"]
ALL_WORDS = [*WORDS[0], *WORDS[1], *WORDS[2], *OTHER_WORDS]
SENTIMENTS = ("negative", "positive")

make_node = helper.make_node


def build_tiny_vocabulary(extra_words=()):
    normalizer = TextNormalizer.create_default()
    keys = normalizer.tokenize_texts(StringArray.from_bytes([" ".join([*ALL_WORDS, *extra_words]).encode()])).keys
    token_flags = np.array([0] + [WORD_FLAG] * len(keys), np.uint8)
    return Vocabulary(normalizer, keys, token_flags, np.zeros(len(token_flags), np.int8), min_language_score=0)


def write_tiny_model(path, labels=SENTIMENTS, name="tiny", max_tokens=512, keep="start", seed=0):
    """Write a model that averages per-word logits over padded token ids. `seed` changes its scores."""
    return _write_sequence_model(path, labels, name, _build_word_tokenizer(max_tokens, keep), seed)


def write_faulty_model(path, fault="error", labels=SENTIMENTS, name="fragile"):
    """Write a model whose graph raises (`fault="error"`) or hangs (`fault="hang"`) on the word "kaboom"."""
    return _write_sequence_model(path, labels, name, _build_word_tokenizer(512), 0, fault)


def write_tiny_ngram_model(path, labels=SENTIMENTS, name="tiny-ngram", seed=0):
    """Write an `ngram` model with random weights."""
    vocabulary = build_tiny_vocabulary()
    tokenizer = NgramTokenizer(rules=RULES_VERSION, buckets=1000, short_buckets=300, short_tokens=8)
    shape = 1 if len(labels) == 2 else len(labels), NgramLayout(tokenizer, vocabulary).feature_count
    rng = np.random.default_rng(seed)
    weights = rng.integers(-127, 128, shape, np.int8)
    weights[:, 0] = 0
    gains, biases = rng.normal(0, 0.01, (2, 2, len(labels))).astype(np.float32)
    write_model(path, ExportBundle(build_ngram_graph(weights, gains, biases), tokenizer, vocabulary), name, labels)
    return path


def _build_word_tokenizer(max_tokens, keep="start"):
    return WordTokenizer(rules=RULES_VERSION, words=len(ALL_WORDS), max_tokens=max_tokens, keep=keep)


def _get_input_id(word):
    return ALL_WORDS.index(word) + FIRST_WORD_ID


def _write_sequence_model(path, labels, name, tokenizer, seed, fault=None):
    # The padding id has nonzero logits too, so an incorrect mask changes the score.
    word_logits = (
        np.random.default_rng(seed).normal(0, 0.1, (len(ALL_WORDS) + FIRST_WORD_ID, len(labels))).astype(np.float32)
    )
    for words, label in zip(WORDS, (0, 1 if len(labels) > 2 else slice(0), -1), strict=True):
        word_logits[[_get_input_id(word) for word in words], label] += 8
    nodes = [
        *_build_fault_nodes(fault),
        make_node("Gather", ["word_logits", "ids"], ["token_logits"]),
        make_node("Unsqueeze", ["counts", "last_axis"], ["weights"]),
        make_node("Mul", ["token_logits", "weights"], ["masked_logits"]),
        make_node("ReduceSum", ["masked_logits", "token_axis"], ["sums"], keepdims=0),
        make_node("ReduceSum", ["weights", "token_axis"], ["lengths"], keepdims=0),
        make_node("Div", ["sums", "lengths"], ["logits"]),
        make_node("Softmax", ["logits"], ["probabilities"], axis=1),
    ]
    inputs = [
        _make_value_info("input_ids", TensorProto.INT64, ["n", "m"]),
        _make_value_info("counts", TensorProto.FLOAT, ["n", "m"]),
    ]
    constants = {
        "word_logits": word_logits,
        "last_axis": [2],
        "token_axis": [1],
        "kaboom": _get_input_id("kaboom"),
        "large_number": 2**62,
        "zero": 0,
    }
    graph = assemble_graph(nodes, inputs, constants, len(labels))
    write_model(path, ExportBundle(graph, tokenizer, build_tiny_vocabulary()), name, labels)
    return path


def _build_fault_nodes(fault):
    """Return nodes that output `ids`, which equals `input_ids` unless that contains "kaboom"."""
    if fault is None:
        return [make_node("Identity", ["input_ids"], ["ids"])]
    trigger = [
        make_node("Equal", ["input_ids", "kaboom"], ["hits"]),
        make_node("Cast", ["hits"], ["hit_counts"], to=TensorProto.INT64),
        make_node("ReduceMax", ["hit_counts"], ["hit"], keepdims=0),
        make_node("Mul", ["hit", "large_number"], ["fault_offset"]),
    ]
    if fault == "error":  # out-of-bounds ids
        return [*trigger, make_node("Add", ["input_ids", "fault_offset"], ["ids"])]
    assert fault == "hang", fault
    body = helper.make_graph(
        [make_node("Identity", ["condition"], ["next_condition"]), make_node("Identity", ["state"], ["next_state"])],
        "loop_body",
        [
            _make_value_info("iteration", TensorProto.INT64),
            _make_value_info("condition", TensorProto.BOOL),
            _make_value_info("state", TensorProto.INT64),
        ],
        [_make_value_info("next_condition", TensorProto.BOOL), _make_value_info("next_state", TensorProto.INT64)],
    )
    return [
        *trigger,
        make_node("Loop", ["fault_offset", "", "zero"], ["final_state"], body=body),
        make_node("Add", ["input_ids", "final_state"], ["ids"]),
    ]


def _make_value_info(name, element_type, shape=()):
    return helper.make_tensor_value_info(name, element_type, shape)
