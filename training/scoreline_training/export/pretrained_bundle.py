"""Choose a Hugging Face model's precision, engine and language, and build its graphs and weight files."""

from typing import Literal

import numpy as np
import torch

from scoreline.errors import InputError
from scoreline.scoring.device import choose_device
from scoreline.scoring.encoder.simd import get_cpu_features
from scoreline.scoring.subwords import SubwordLayout
from scoreline_schema.manifest import Encoder, PackedGraph, Precision
from scoreline_schema.string_array import StringArray
from scoreline_training.data.synthetic_reviews import load_llm_generated_reviews
from scoreline_training.data.vocabulary_builder import build_language_agnostic_vocabulary
from scoreline_training.export.calibration import Calibration
from scoreline_training.export.cls_pruning import prune_to_first_token
from scoreline_training.export.encoder import (
    FAMILIES,
    build_encoder_config,
    build_head_graph,
    serialize_encoder_weights,
)
from scoreline_training.export.fp16_graphs import build_fp16_graphs
from scoreline_training.export.model_writer import ExportBundle
from scoreline_training.export.pretrained_language import Language, accepts_as_english, load_english_vocabulary
from scoreline_training.export.pretrained_model import PretrainedModel, get_position_offset
from scoreline_training.export.quantization import convert_precision
from scoreline_training.export.tracing import EXAMPLE_SHAPE, trace_network

Engine = Literal["auto", "numba", "onnxruntime"]

# The int8 encoder's mean activations are measured on this many texts, each a concatenation of short reviews.
_SAMPLE_TEXT_COUNT, _REVIEWS_PER_SAMPLE_TEXT = 8, 10


def resolve_precision(requested: Precision | Literal["auto"], engine: Engine) -> Precision:
    """Resolve "auto" to fp16 where onnxruntime can use a GPU, and to int8 elsewhere or for the numba engine."""
    if requested != "auto":
        return requested
    return "fp16" if engine != "numba" and choose_device("auto") == "cuda" else "int8"


def resolve_numba_encoder(pretrained: PretrainedModel, precision: Precision, engine: Engine) -> Encoder | None:
    """Return the numba engine's configuration, or None for onnxruntime. "auto" needs AVX2's int8 instructions."""
    encoder = build_encoder_config(pretrained.network.model) if precision == "int8" else None
    if engine == "numba" and not encoder:
        raise InputError(
            f"--engine numba supports only int8 and the standard configurations of {', '.join(FAMILIES)}, not this "
            f"{pretrained.network.model.config.model_type} model in {precision}. Leave --engine out."
        )
    return encoder if engine == "numba" or (engine == "auto" and "avx2" in get_cpu_features()) else None


def resolve_english_only(pretrained: PretrainedModel, language: Language, sample_texts: StringArray) -> bool:
    """Return whether the exported model rejects other languages. Under "auto", it must accept `sample_texts`."""
    if language != "auto":
        return language == "english"
    return pretrained.has_english_only_tokenizer and accepts_as_english(pretrained.layout.settings, sample_texts)


def build_pretrained_bundle(
    pretrained: PretrainedModel,
    calibration: Calibration | None,
    precision: Precision,
    numba_encoder: Encoder | None,
    *,
    english_only: bool,
) -> ExportBundle:
    settings, model = pretrained.layout.settings, pretrained.network.cpu().eval().model
    files = {settings.subwords: pretrained.tokenizer_json}
    offset = get_position_offset(model)
    positions = slice(offset, offset + settings.window)
    vocabulary = load_english_vocabulary(settings) if english_only else build_language_agnostic_vocabulary()
    if precision == "fp16" and build_encoder_config(model):
        packed, (graph, packed_graph, weights) = PackedGraph(), build_fp16_graphs(model, positions, calibration)
        files |= {packed.network: packed_graph.SerializeToString(), packed.weights: weights}
        return ExportBundle(graph, settings, vocabulary, files, precision, packed=packed)
    if numba_encoder:
        files[numba_encoder.file] = serialize_encoder_weights(
            model, positions, _build_sample_windows(pretrained.layout)
        )
        graph = build_head_graph(model, calibration)
    else:
        model.set_attn_implementation("eager")  # exports as plain MatMul nodes
        ones = torch.ones(EXAMPLE_SHAPE[0], min(EXAMPLE_SHAPE[1], settings.window - 1), dtype=torch.int64)
        graph = trace_network(pretrained.network, calibration, {"input_ids": 5 * ones, "attention_mask": ones})
        prune_to_first_token(graph.graph)
        graph = convert_precision(graph, precision)
    return ExportBundle(graph, settings, vocabulary, files, precision, numba_encoder)


def _build_sample_windows(layout: SubwordLayout) -> list[torch.Tensor]:
    reviews = [text for text, _ in load_llm_generated_reviews()]
    shape = _SAMPLE_TEXT_COUNT, _REVIEWS_PER_SAMPLE_TEXT
    review_indices = np.random.default_rng(0).choice(len(reviews), shape, replace=False)
    texts = (" ".join(reviews[index] for index in indices).encode() for indices in review_indices)
    return [torch.from_numpy(ids).long() for text in texts for ids in layout.encode_single_text(text)]
