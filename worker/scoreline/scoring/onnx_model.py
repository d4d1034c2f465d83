"""One ONNX graph with its tokenizer: tokenize the texts, build the inputs, and run onnxruntime."""

import logging
import re
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from scoreline.errors import DeviceError, ModelError
from scoreline.scoring.device import open_session
from scoreline.scoring.ngrams import NgramLayout
from scoreline.scoring.scores import InferenceFunction, Scores, TokenizedBatch
from scoreline.scoring.tokenizer_kernels import RULES_VERSION
from scoreline.scoring.vocabulary import Vocabulary
from scoreline.scoring.word_inputs import WordLayout
from scoreline_schema.manifest import Manifest, NgramTokenizer, SubwordTokenizer
from scoreline_schema.string_array import StringArray

log = logging.getLogger(__name__)

OUTPUT_NAME = "probabilities"

# Tokens per inference call: enough to saturate the device, and on a CPU few enough that activations fit its cache.
_TOKEN_BUDGETS = {"cpu": 4_096, "cuda": 65_536}
# At this budget a call holds one review or window, so halving it saves no memory.
_MIN_TOKEN_BUDGET = 64
# Allocation failure messages of onnxruntime, the CUDA runtime, cuBLAS, cuDNN and C++.
_OUT_OF_MEMORY = re.compile(
    "failed to allocate|out of memory|smaller than requested|alloc(ation)?[_ ]failed|bad_alloc", re.IGNORECASE
)


class Layout(Protocol):
    def fill_scores(self, batch: TokenizedBatch, run_inference: InferenceFunction, scores: Scores) -> None:
        """Fill `scores`, which already holds the vocabulary's rejections. Rejected rows may get any value."""


class OnnxModel:
    def __init__(self, path: Path, manifest: Manifest, device: str, thread_count: int) -> None:
        settings = manifest.tokenizer
        assert settings
        if settings.rules != RULES_VERSION:
            raise ModelError(
                f"The model in {path} requires version {settings.rules} of the tokenizer rules, and this "
                f"release has version {RULES_VERSION}. Use the release that wrote it, or train it again."
            )
        self.device = get_graph_device(manifest, device)
        self._label_count, self._token_budget = len(manifest.labels), _TOKEN_BUDGETS[self.device]
        # Smaller runs would select other fp16 kernels and change the scores.
        self._has_fixed_shapes = manifest.precision == "fp16" and self.device == "cuda"
        self._vocabulary = Vocabulary.from_file(path / settings.file)
        packed = manifest.packed or None
        graph_path = path / (packed.network if packed and self.device == "cuda" else manifest.network)
        self._layout: Layout
        if isinstance(settings, NgramTokenizer):
            self._layout = NgramLayout(settings, self._vocabulary)
        elif isinstance(settings, SubwordTokenizer):
            self._layout = self._create_subword_layout(path, manifest, settings, thread_count)
        else:
            self._layout = WordLayout(settings, self._vocabulary)
        try:
            weights = (path / packed.weights).read_bytes() if packed else None
            arena = not isinstance(settings, NgramTokenizer)
            self._session = open_session(
                graph_path.read_bytes(), self.device, thread_count, arena=arena, weights=weights
            )
        except DeviceError:
            raise
        except Exception as error:  # onnxruntime's errors have no common base
            if _OUT_OF_MEMORY.search(str(error)):
                raise DeviceError(f"The {self.device} is out of memory, and cannot load {graph_path}.") from error
            raise ModelError(f"Cannot load {graph_path}: {format_error_line(error)}") from error

    def _create_subword_layout(
        self, path: Path, manifest: Manifest, settings: SubwordTokenizer, thread_count: int
    ) -> Layout:
        from scoreline.scoring.subword_encoder import SubwordEncoder
        from scoreline.scoring.subwords import SubwordLayout

        encoder = SubwordEncoder(settings, path, thread_count)
        if manifest.encoder:
            from scoreline.scoring.encoder.layers import Int8Encoder

            return SubwordLayout(encoder, Int8Encoder(path, manifest.encoder, settings.window, thread_count))
        if self._has_fixed_shapes:
            return SubwordLayout(encoder, batching="packed" if manifest.packed else "fixed")
        return SubwordLayout(encoder)

    def score_texts(self, texts: StringArray) -> Scores:
        tokens = self._vocabulary.encode_texts(texts)
        while True:
            scores, token_budget = Scores.create_empty(len(texts), self._label_count), self._token_budget
            scores.rejections.update(self._vocabulary.find_rejections(tokens))
            try:
                self._layout.fill_scores(TokenizedBatch(texts, tokens, token_budget), self._run_session, scores)
                return _finalize_scores(scores)
            except Exception as error:
                if not _OUT_OF_MEMORY.search(str(error)):
                    raise
                if token_budget <= _MIN_TOKEN_BUDGET or self._has_fixed_shapes:
                    self._token_budget = _TOKEN_BUDGETS[self.device]  # memory may be free by the next attempt
                    raise DeviceError(f"The {self.device} is out of memory, even at the minimum batch size.") from None
                self._token_budget = token_budget // 2
                log.warning(
                    "The %s is out of memory. Retrying with %d tokens per call.", self.device, self._token_budget
                )

    def _run_session(self, inputs: dict[str, NDArray[Any]]) -> NDArray[np.float32]:
        probabilities: NDArray[np.float32] = self._session.run([OUTPUT_NAME], inputs)[0]
        return probabilities


def get_graph_device(manifest: Manifest, device: str) -> str:
    """Return the device that runs this graph in a process that selected `device`. CUDA lacks the int8 kernels."""
    return "cpu" if manifest.precision == "int8" else device


def format_error_line(error: BaseException) -> str:
    return " ".join(str(error).split())


def _finalize_scores(scores: Scores) -> Scores:
    """Check that all scored rows are finite, and set rejected rows to NaN."""
    if rejected_rows := list(scores.rejections):
        scores.probabilities[rejected_rows], scores.truncated[rejected_rows] = 0, False
    if not np.isfinite(scores.probabilities).all():
        raise FloatingPointError("the ONNX graph returned a NaN or infinite probability")
    if rejected_rows:
        scores.probabilities[rejected_rows] = np.nan
    return scores
