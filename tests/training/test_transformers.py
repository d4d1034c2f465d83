"""Transformer import and fine-tuning. A small BERT with random weights substitutes for the models on the Hub."""

import io
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
import transformers

from scoreline import Scorer
from scoreline.errors import DeviceError, InputError, ModelError
from scoreline.scoring.device import choose_device, open_session
from scoreline.scoring.encoder import forward
from scoreline.scoring.model_directory import ModelDirectory
from scoreline.scoring.onnx_model import OnnxModel
from scoreline_training.commands.derive import import_
from scoreline_training.commands.vectors import vectors
from scoreline_training.data.synthetic_reviews import load_llm_generated_reviews
from scoreline_training.export.encoder import serialize_encoder_weights
from scoreline_training.export.graphs import assemble_graph
from scoreline_training.export.pretrained_bundle import resolve_numba_encoder
from scoreline_training.export.pretrained_language import COMMON_ENGLISH_WORDS
from scoreline_training.export.pretrained_model import load_pretrained_model
from scoreline_training.export.quantization import convert_precision
from scoreline_training.vectors.models import read_embeddings
from tests.assertions import assert_scores_are_batch_invariant
from tests.training.conftest import run_command
from tests.training.packed_attention import EMULATION_TOLERANCE, emulate_cuda_sessions
from tests.training.reviews import ADJECTIVES, PRODUCTS, generate_reviews

TEXTS = [text for text, _ in load_llm_generated_reviews()[:40]]
WINDOW = 32


@pytest.fixture(scope="module")
def hub_directory(tmp_path_factory):
    """A Hugging Face classifier directory. Its subdirectory `encoder` has the same model without the head."""
    directory = tmp_path_factory.mktemp("hub")
    words = " ".join(
        [COMMON_ENGLISH_WORDS, *PRODUCTS, *ADJECTIVES["negative"], *ADJECTIVES["positive"], *TEXTS, ". ! [ ] sep"]
    ).lower()
    tokens = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words.split()])
    tokenizer = transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128}
    labels = {0: "POSITIVE", 1: "NEGATIVE"}
    config = transformers.BertConfig(
        vocab_size=8_200, max_position_embeddings=WINDOW, id2label=labels, initializer_range=0.08, **sizes
    )
    torch.manual_seed(0)
    model = transformers.BertForSequenceClassification(config)
    for part, path in (model, directory), (model.bert, directory / "encoder"):
        part.save_pretrained(path)
        tokenizer.save_pretrained(path)
    return directory


@pytest.fixture(scope="module")
def get_imported_model(hub_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("imported")

    def get_or_import_model(precision, engine="onnxruntime"):
        if not (output_directory := directory / f"{precision}-{engine}").exists():
            run_command(import_, hub_directory, "--out", output_directory, "--precision", precision, "--engine", engine)
        return output_directory

    return get_or_import_model


def predict_with_pipeline(source, texts):
    predictions = transformers.pipeline("text-classification", str(source), top_k=None, device="cpu")(texts)
    return [next(entry["score"] for entry in prediction if entry["label"] == "POSITIVE") for prediction in predictions]


@pytest.mark.parametrize(
    ("variant", "tolerance"), [(["fp32"], 1e-5), (["fp16"], 0.01), (["int8"], 0.05), (["int8", "numba"], 0.05)], ids=str
)
def test_imported_model_matches_the_pipeline_and_is_batch_invariant(
    hub_directory, get_imported_model, variant, tolerance
):
    texts = [text for text in TEXTS if 30 < len(text) < 90]
    scorer = Scorer(get_imported_model(*variant), "cpu")
    assert scorer.labels == ["positive", "negative"]
    np.testing.assert_allclose(
        scorer.score(texts).probabilities[:, 0], predict_with_pipeline(hub_directory, texts), atol=tolerance
    )
    assert_scores_are_batch_invariant(get_imported_model(*variant), TEXTS)


def save_random_classifier(hub_directory, directory, family):
    sizes = {"hidden_size": 288, "num_hidden_layers": 3, "num_attention_heads": 6, "max_position_embeddings": 400}
    inner = {"hidden_dim" if family == "distilbert" else "intermediate_size": 304}
    labels = {"id2label": {0: "POSITIVE", 1: "NEGATIVE"}, "vocab_size": 500, "pad_token_id": 0}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes, **inner, **labels)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    for weights in model.parameters():
        weights.data += torch.randn_like(weights) * (0.06 if weights.dim() == 2 else 0.1)
    model.save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(hub_directory).save_pretrained(directory)


@pytest.mark.parametrize("family", ["distilbert", "roberta"])
def test_numba_engine_handles_unaligned_sizes_and_random_layer_norms(hub_directory, tmp_path, family):
    save_random_classifier(hub_directory, tmp_path, family)
    run_command(import_, tmp_path, "--out", tmp_path / "model", "--engine", "numba")
    texts = [*TEXTS[:20], " ".join(TEXTS[:8]), " ".join(TEXTS[8:24])]
    expected = predict_with_pipeline(tmp_path, texts)
    errors = np.abs(Scorer(tmp_path / "model").score(texts).probabilities[:, 0] - expected)
    assert errors.mean() < np.std(expected) / 8


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "electra"])
def test_a_default_import_for_cuda_is_fp16_and_matches_pytorch_on_both_devices(
    hub_directory, tmp_path, monkeypatch, family
):
    if is_emulated := choose_device("auto") != "cuda":
        emulate_cuda_sessions(monkeypatch)
    save_random_classifier(hub_directory, tmp_path, family)
    run_command(import_, tmp_path, "--out", tmp_path / "model")
    manifest = ModelDirectory.from_path(tmp_path / "model").manifest
    assert (manifest.precision, bool(manifest.packed)) == ("fp16", family != "electra")
    texts = [*TEXTS[:20], " ".join(TEXTS[:8]), " ".join(TEXTS[8:24])]
    expected = predict_with_pipeline(tmp_path, texts)
    for device in "cpu", "cuda":
        scorer = Scorer(tmp_path / "model", device)
        assert scorer.device == device
        np.testing.assert_allclose(scorer.score(texts).probabilities[:, 0], expected, atol=np.std(expected) / 15)
    assert_scores_are_batch_invariant(
        tmp_path / "model", TEXTS[:12], "cuda", EMULATION_TOLERANCE if is_emulated else 1e-6
    )


def test_concurrent_chunks_preserve_row_order(get_imported_model, monkeypatch):
    emulate_cuda_sessions(monkeypatch)
    scorer, texts = Scorer(get_imported_model("fp16"), "cuda"), [*TEXTS, "", *TEXTS]
    expected = scorer.score(texts)
    monkeypatch.setattr("scoreline.scoring.model._CHUNK_TEXT_COUNT", 2)
    actual = scorer.score(texts)
    assert actual.reasons == expected.reasons
    np.testing.assert_allclose(actual.probabilities, expected.probabilities, atol=EMULATION_TOLERANCE)


def test_fp16_on_cuda_keeps_its_shapes_when_out_of_memory(get_imported_model, monkeypatch):
    def fail_allocation(self, inputs):
        shapes.append(inputs["input_ids"].shape)
        raise RuntimeError("CUBLAS failure 3: the resource allocation failed")

    emulate_cuda_sessions(monkeypatch)
    scorer, shapes = Scorer(get_imported_model("fp16"), "cuda"), []
    monkeypatch.setattr(OnnxModel, "_run_session", fail_allocation)
    with pytest.raises(DeviceError, match="out of memory"):
        scorer.score(TEXTS)
    assert len(shapes) == 1


def test_an_int8_model_warns_that_the_gpu_is_not_used(get_imported_model, monkeypatch, caplog):
    emulate_cuda_sessions(monkeypatch)
    assert Scorer(get_imported_model("int8", "numba")).device == "cpu"
    assert "--precision fp16" in caplog.text


def test_fp16_embeddings_are_read_from_the_weights_file(get_imported_model):
    actual, expected = (
        read_embeddings(ModelDirectory.from_path(get_imported_model(precision))) for precision in ("fp16", "fp32")
    )
    assert actual.words == expected.words
    np.testing.assert_allclose(actual.table, expected.table, atol=1e-3)


def test_numba_engine_embeddings_match_the_centered_fp32_embeddings(get_imported_model):
    actual = read_embeddings(ModelDirectory.from_path(get_imported_model("int8", "numba")))
    expected = read_embeddings(ModelDirectory.from_path(get_imported_model("fp32")))
    assert actual.words == expected.words
    centered = expected.table - expected.table.mean(axis=1, keepdims=True)
    np.testing.assert_allclose(actual.table, centered, atol=np.abs(centered).max() / 127)


def test_vectors_command_accepts_a_numba_engine_model(get_imported_model):
    actual, expected = (
        json.loads(run_command(vectors, "nearest", model, "lovely", "--json"))["nearest"]
        for model in (get_imported_model("int8", "numba"), get_imported_model("fp32"))
    )
    assert actual[0]["word"] in [neighbor["word"] for neighbor in expected[:3]]
    assert actual[0]["cosine"] == pytest.approx(expected[0]["cosine"], abs=0.03)


def test_scores_are_independent_of_thread_count_and_chunk_boundaries(get_imported_model):
    texts = TEXTS * 12
    single_threaded, multi_threaded = (
        Scorer(get_imported_model("int8", "numba"), threads=count).score(texts).probabilities for count in (1, 3)
    )
    np.testing.assert_allclose(multi_threaded, single_threaded, rtol=0, atol=1e-6)
    np.testing.assert_allclose(single_threaded, np.tile(single_threaded[: len(TEXTS)], (12, 1)), rtol=0, atol=1e-6)


def test_tokens_are_pruned_only_at_a_high_logit_margin(get_imported_model, monkeypatch):
    scorer = Scorer(get_imported_model("int8", "numba"))

    def score_with_constants(**constants):
        for name, value in constants.items():
            monkeypatch.setattr(forward, name, value)
        return scorer.score(TEXTS).probabilities

    pruned, unpruned = (
        score_with_constants(_RECOMPUTE_MARGIN=-2, _ACCEPT_MARGIN=-1),
        score_with_constants(_PRUNED_ATTENTION_MASS=0),
    )
    assert 1e-3 < np.nanmax(np.abs(pruned - unpruned)) < 0.1
    np.testing.assert_allclose(
        score_with_constants(_PRUNED_ATTENTION_MASS=0.9, _RECOMPUTE_MARGIN=50, _ACCEPT_MARGIN=51),
        unpruned,
        rtol=0,
        atol=1e-6,
    )


def test_cpu_without_simd_extensions_gives_the_same_scores(get_imported_model):
    directory, texts = get_imported_model("int8", "numba"), [*TEXTS, " ".join(TEXTS)]
    code = "import sys, scoreline; print(scoreline.Scorer(sys.argv[1]).score(sys.argv[2:]).probabilities.tolist())"
    environment = os.environ | {"NUMBA_CPU_NAME": "generic"}
    output = subprocess.check_output([sys.executable, "-c", code, directory, *texts], env=environment).replace(
        b"nan", b"NaN"
    )
    np.testing.assert_allclose(json.loads(output), Scorer(directory).score(texts).probabilities, rtol=0, atol=1e-6)


@pytest.mark.parametrize("change", [{"width": 256}, {"heads": 3}, {"layers": 3}, {"inner_width": 112}])
def test_encoder_dimensions_that_differ_from_the_manifest_are_rejected(get_imported_model, tmp_path, change):
    directory = shutil.copytree(get_imported_model("int8", "numba"), tmp_path / "model")
    manifest = json.loads((directory / "manifest.json").read_text())
    manifest["encoder"] |= change
    (directory / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(ModelError, match=r"encoder\.npz is damaged"):
        Scorer(directory)


def test_encoder_weights_are_finite_without_calibration_tokens(hub_directory):
    arrays = np.load(
        io.BytesIO(
            serialize_encoder_weights(
                load_pretrained_model(str(hub_directory), WINDOW).network.model, slice(WINDOW), []
            )
        )
    )
    assert all(np.isfinite(array).all() for array in arrays.values())


def test_unsupported_models_fall_back_from_numba_to_onnxruntime(hub_directory):
    pretrained = load_pretrained_model(str(hub_directory), WINDOW)
    assert resolve_numba_encoder(pretrained, "fp32", "auto") is None
    pretrained.network.model.config.hidden_act = "relu"
    assert resolve_numba_encoder(pretrained, "int8", "auto") is None
    with pytest.raises(InputError, match="Leave --engine out"):
        resolve_numba_encoder(pretrained, "int8", "numba")


def test_no_int8_matmul_follows_a_cpu_dependent_softmax(get_imported_model):
    op_types = [node.op_type for node in onnx.load(get_imported_model("int8") / "model.onnx").graph.node]
    assert "MatMulIntegerToFloat" in op_types
    assert "MatMulIntegerToFloat" not in op_types[op_types.index("Softmax") :]


def test_the_largest_int8_products_do_not_overflow():
    inputs = [onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", 8_192])]
    matmul_node = onnx.helper.make_node("MatMul", ["x", "weights"], ["probabilities"])
    graph = assemble_graph([matmul_node], inputs, {"weights": np.float32([[1, -1]] * 8_192)}, 2)
    graph.opset_import[0].version = 18
    graph = convert_precision(graph, "int8")
    assert "MatMulIntegerToFloat" in [node.op_type for node in graph.graph.node]
    actual = open_session(graph.SerializeToString(), "cpu", 1).run(None, {"x": np.ones((4, 8_192), np.float32)})[0]
    np.testing.assert_allclose(actual, [[8_192, -8_192]] * 4, rtol=1e-5)


def test_long_review_averages_window_logits_without_truncation(get_imported_model):
    first, second = "lovely " * (WINDOW - 2), "awful " * (WINDOW - 2)
    scores = Scorer(get_imported_model("fp32")).score([first, second, first + second])
    logits = np.log(scores.probabilities[:, 0] / scores.probabilities[:, 1])
    assert logits[2] == pytest.approx(logits[:2].mean(), abs=1e-4)
    assert not scores.truncated.any()


@pytest.mark.parametrize("engine", ["numba", "onnxruntime"])
def test_unreadable_text_is_rejected_and_special_tokens_are_literal(get_imported_model, engine):
    texts = ["<br />", "Ce n'est pas du tout ce que je voulais", "👍!", "lovely [SEP]", "lovely [ sep ]"]
    scores = Scorer(get_imported_model("int8", engine)).score(texts)
    assert scores.reasons == {0: "empty", 1: "unreadable", 2: "unreadable"}
    assert Scorer(get_imported_model("int8", engine)).score(texts[:3]).labels == [None] * 3
    assert scores.probabilities[3].tolist() == scores.probabilities[4].tolist()


@pytest.mark.parametrize("engine", ["numba", "onnxruntime"])
def test_scoring_needs_neither_torch_nor_transformers(get_imported_model, engine):
    code = "import sys; sys.modules.update(torch=None, transformers=None, onnx=None); import scoreline"
    code += "; print(len(scoreline.Scorer(sys.argv[1]).score('lovely').reasons))"
    assert subprocess.check_output([sys.executable, "-c", code, get_imported_model("int8", engine)]) == b"0\n"


def test_import_rejects_non_classifiers_and_a_wrong_label_count(hub_directory, tmp_path):
    with pytest.raises(InputError, match="train transformer --base"):
        run_command(import_, hub_directory / "encoder", "--out", tmp_path / "model")
    with pytest.raises(ModelError, match="Cannot load"):
        run_command(import_, tmp_path, "--out", tmp_path / "model")
    with pytest.raises(InputError, match="has 2 labels"):
        run_command(import_, hub_directory, "--out", tmp_path / "model", "--labels", "a,b,c")
    assert not (tmp_path / "model").exists()


def test_an_encoder_is_fine_tuned(hub_directory, train):
    adjectives = {label: words[:3] for label, words in ADJECTIVES.items()}
    options = "--base", hub_directory / "encoder", "--language", "any", "--epochs", "3"
    model = train(generate_reviews(240, adjectives=adjectives), *options, recipe="transformer")
    texts, labels = zip(*generate_reviews(40, seed=1, adjectives=adjectives), strict=True)
    assert Scorer(model).score(texts).labels == list(labels)
    assert Scorer(model).score(["le film est très lovely et je ne sais pas", "!"]).reasons == {1: "unreadable"}
    assert ModelDirectory.from_path(model).manifest.training.options["base"] == "encoder"


@pytest.mark.skipif(choose_device("auto") != "cuda", reason="no GPU")
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_scores_are_batch_invariant_on_cuda(get_imported_model, precision):
    assert_scores_are_batch_invariant(get_imported_model(precision), TEXTS, "cuda")
