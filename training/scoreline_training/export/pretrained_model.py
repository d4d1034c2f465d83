"""Load a Hugging Face sequence classifier by hub name or from a directory. Its remote code is never run."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from scoreline.errors import InputError, ModelError
from scoreline.scoring.onnx_model import format_error_line
from scoreline.scoring.subword_encoder import SubwordEncoder
from scoreline.scoring.subwords import SubwordLayout
from scoreline.scoring.tokenizer_kernels import RULES_VERSION
from scoreline_schema.manifest import SubwordTokenizer
from scoreline_schema.string_array import StringArray
from scoreline_training.export.calibration import Calibration
from scoreline_training.export.pretrained_language import covers_only_english


class ClassifierAdapter(torch.nn.Module):
    """Gives a Hugging Face classifier the `(ids, mask) -> logits` signature of the other networks."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.model(input_ids=ids, attention_mask=mask).logits
        return logits


@dataclass(frozen=True, slots=True, eq=False)
class PretrainedModel:
    network: ClassifierAdapter
    layout: SubwordLayout
    tokenizer_json: bytes
    has_english_only_tokenizer: bool

    @property
    def labels(self) -> list[str]:
        names = self.network.model.config.id2label
        return [str(names[column]) for column in range(len(names))]

    @torch.no_grad()
    def predict_probabilities(self, texts: StringArray, calibration: Calibration | None = None) -> NDArray[np.float32]:
        """Score `texts` in PyTorch, one unpadded window at a time, as the reference for the parity check."""
        logits = torch.stack([self._compute_mean_logits(text) for text in texts.tolist()])
        return (calibration.compute_logits(logits) if calibration else logits).softmax(1).numpy()

    def _compute_mean_logits(self, text: bytes) -> torch.Tensor:
        windows = [torch.from_numpy(ids).long()[None] for ids in self.layout.encode_single_text(text)]
        logits = [self.network(ids, torch.ones_like(ids)) for ids in windows]
        return torch.cat(logits).mean(0) if logits else torch.zeros(len(self.labels))


def load_pretrained_model(name: str, window: int, labels: Sequence[str] = ()) -> PretrainedModel:
    """With `labels`, a head of another size is replaced. Without them, the model must be a trained classifier."""
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    head_options: dict[str, Any] = (
        {"id2label": dict(enumerate(labels)), "num_labels": len(labels), "ignore_mismatched_sizes": True}
        if labels
        else {}
    )
    try:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model, loading_info = transformers.AutoModelForSequenceClassification.from_pretrained(
            name, trust_remote_code=False, dtype=torch.float32, output_loading_info=True, **head_options
        )
    except Exception as error:  # the library's exceptions have no common base class
        raise ModelError(f"Cannot load {name} as a Hugging Face model: {format_error_line(error)[:400]}") from error
    if not labels and loading_info["missing_keys"]:
        raise InputError(f"{name} has no trained classifier. Fine-tune it: scoreline train transformer --base {name}")
    if not labels and (model.config.num_labels < 2 or model.config.problem_type == "multi_label_classification"):
        raise InputError(
            f"{name} is a regression or multi-label model (num_labels={model.config.num_labels}, "
            f"problem_type={model.config.problem_type!r}). Import a single-label classifier."
        )
    if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.pad_token_id is None:
        raise InputError(f"{name} needs a tokenizer of the `tokenizers` library, with a padding token.")
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{name} has no tokenizer. Save it beside the model, with `tokenizer.save_pretrained`.")

    settings = _build_tokenizer_settings(tokenizer, model, window)
    is_english_only = covers_only_english(tokenizer)
    tokenizer_json = tokenizer.backend_tokenizer.to_str().encode()
    with tempfile.TemporaryDirectory() as directory:
        (Path(directory) / settings.subwords).write_bytes(tokenizer_json)
        layout = SubwordLayout(SubwordEncoder(settings, Path(directory)))
    return PretrainedModel(ClassifierAdapter(model).eval(), layout, tokenizer_json, is_english_only)


def get_position_offset(model: Any) -> int:
    """Return the first token's position id. The RoBERTa family starts at `padding_idx + 1`, and others at 0."""
    return int(getattr(getattr(model.base_model, "embeddings", None), "padding_idx", -1)) + 1


def _build_tokenizer_settings(tokenizer: Any, model: Any, window: int) -> SubwordTokenizer:
    text_ids, all_ids = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
    start = next(index for index in range(len(all_ids)) if all_ids[index : index + len(text_ids)] == text_ids)
    offset = get_position_offset(model)
    position_count = getattr(model.config, "max_position_embeddings", window + offset) - offset
    return SubwordTokenizer(
        rules=RULES_VERSION,
        window=min(window, position_count),
        prefix=all_ids[:start],
        suffix=all_ids[start + len(text_ids) :],
        pad=tokenizer.pad_token_id,
        unknown=tokenizer.unk_token_id,
    )
