"""The schema of a model's `manifest.json`: labels, tokenizer, files, provenance and evaluation metrics.

Field names are JSON keys and contribute to the model id, so they must not be renamed.
"""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

# Increment when a release writes manifests that earlier releases would misinterpret.
FORMAT_VERSION = 1

# A file in the model directory: no path separators and no leading dot.
FileName = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}\Z")]
# A model name or a label: no control characters.
Name = Annotated[str, Meta(pattern=r"\A[^\x00-\x1f\x7f]{1,200}\Z")]
# Bucket indices are int32, and an n-gram model has two ranges of them.
_BucketCount = Annotated[int, Meta(ge=1, le=2**28)]
_Dimension = Annotated[int, Meta(ge=1, le=2**16)]


class _StrictStruct(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Rejects unknown fields, because ignoring a field from a later release could change scores."""


class _BaseTokenizer(_StrictStruct, frozen=True, kw_only=True, tag_field="kind"):
    rules: int  # version of the normalization and tokenization rules that the model was trained with
    file: FileName = "tokenizer.npz"


class NgramTokenizer(_BaseTokenizer, frozen=True, kw_only=True, tag="ngram"):
    """Unigrams and hashed bigrams and trigrams, over the whole review."""

    buckets: _BucketCount
    # A review of at most `short_tokens` tokens uses a separate weight table, with `short_buckets` hash buckets.
    short_buckets: _BucketCount
    short_tokens: Annotated[int, Meta(ge=0, le=2**20)]


class _VocabularyTokenizer(_BaseTokenizer, frozen=True, kw_only=True):
    words: Annotated[int, Meta(ge=1, lt=2**24)]  # the network uses the first `words` vocabulary entries
    max_tokens: Annotated[int, Meta(ge=1, le=2**20)]
    keep: Literal["start", "end"] = "start"  # the side that truncation to `max_tokens` preserves


class WordTokenizer(_VocabularyTokenizer, frozen=True, kw_only=True, tag="words"):
    """A sequence of word ids, truncated to `max_tokens`."""

    padding: Literal["after", "before"] = "after"


class BagTokenizer(_VocabularyTokenizer, frozen=True, kw_only=True, tag="bag"):
    """Bag of words: the count of each unigram, and of each bigram that is in the vocabulary."""


class SubwordTokenizer(_BaseTokenizer, frozen=True, kw_only=True, tag="subwords"):
    """Hugging Face token ids, split into windows. `file` is used only to reject unreadable text."""

    subwords: FileName = "tokenizer.json"
    window: Annotated[int, Meta(ge=16, le=2**16)]  # maximum tokens per window, including `prefix` and `suffix`
    prefix: Annotated[list[int], Meta(max_length=4)]  # special token ids before each window, such as [CLS]
    suffix: Annotated[list[int], Meta(max_length=4)]  # special token ids after each window, such as [SEP]
    pad: int  # id of the padding token
    unknown: int | None = None  # id of the unknown token


Tokenizer = NgramTokenizer | WordTokenizer | BagTokenizer | SubwordTokenizer
Precision = Literal["fp32", "fp16", "int8"]


class Encoder(_StrictStruct, frozen=True, kw_only=True):
    """An int8 BERT encoder that runs on numba kernels. The ONNX network takes each window's [CLS] hidden state."""

    file: FileName = "encoder.npz"
    layers: _Dimension
    heads: _Dimension
    width: _Dimension  # hidden size
    inner_width: _Dimension  # feed-forward size
    epsilon: Annotated[float, Meta(gt=0)]  # of layer normalization


class PackedGraph(_StrictStruct, frozen=True, kw_only=True):
    """A second graph, for CUDA, that takes concatenated windows. Both graphs read their weights from `weights`."""

    network: FileName = "packed.onnx"
    weights: FileName = "weights.bin"


class Cascade(_StrictStruct, frozen=True, kw_only=True):
    """Two models. For low-margin reviews, the logits are a weighted sum of both models' log probabilities."""

    fast: Manifest
    slow: Manifest
    threshold: float  # `slow` runs when the gap between the two highest log probabilities of `fast` is below this
    gains: tuple[float, float]  # weights of the log probabilities of `fast` and `slow`
    biases: list[float]  # one per label


class Sample(_StrictStruct, frozen=True):
    """A reference output, recorded at export and verified on load. `probabilities` is None for a rejected text."""

    text: str
    probabilities: list[float] | None


class Training(_StrictStruct, frozen=True):
    """The provenance of a model."""

    recipe: str
    data: str  # dataset name
    rows: int  # row count
    options: dict[str, str | int | float | bool | None] = {}


class Manifest(_StrictStruct, frozen=True, kw_only=True):
    format: int = FORMAT_VERSION
    name: Name
    labels: Annotated[list[Name], Meta(min_length=2)]
    tokenizer: Tokenizer | None = None
    encoder: Encoder | None = None
    network: FileName = "model.onnx"
    packed: PackedGraph | UnsetType = UNSET
    precision: Precision = "fp32"  # compute precision of the network
    cascade: Cascade | None = None  # replaces `tokenizer` and `network`
    extras: list[FileName] = []  # files that scoring does not read, such as the training report
    bytes_per_second: Annotated[float, Meta(gt=0)]  # approximate text throughput on one core
    samples: Annotated[list[Sample], Meta(min_length=1)]
    training: Training | None = None
    checksums: dict[str, str] = {}  # 128-bit XXH3, by file name
    measured: dict[str, dict[str, float]] = {}  # evaluation metrics, by dataset name and metric name

    def __post_init__(self) -> None:
        if len(set(self.labels)) < len(self.labels):
            raise ValueError(f"labels={self.labels} contains a repeated label")
        probability_rows = [sample.probabilities for sample in self.samples if sample.probabilities is not None]
        if not probability_rows or any(len(row) != len(self.labels) for row in probability_rows):
            raise ValueError(f"samples must include a scored text, and a probability for each label in {self.labels}")
        if (self.tokenizer is None) == (self.cascade is None):
            raise ValueError("exactly one of tokenizer and cascade must be set")
        if self.encoder and not isinstance(self.tokenizer, SubwordTokenizer):
            raise ValueError('an encoder needs a tokenizer of kind "subwords"')
        if self.packed and (self.precision != "fp16" or not isinstance(self.tokenizer, SubwordTokenizer)):
            raise ValueError('a packed graph needs precision "fp16" and a tokenizer of kind "subwords"')
        if self.cascade and not (
            set(self.cascade.fast.labels) == set(self.cascade.slow.labels) == set(self.labels)
            and len(self.cascade.biases) == len(self.labels)
        ):
            raise ValueError(
                f"a cascade needs the same labels in fast and slow, and one bias for each of {self.labels}"
            )

    @property
    def batch_bytes_per_second(self) -> float:
        """The throughput used to size batches. An fp16 network targets a GPU, which needs larger batches."""
        slowest = self.cascade.slow if self.cascade else self
        return self.bytes_per_second * (100 if slowest.precision == "fp16" else 1)

    @property
    def files(self) -> tuple[str, ...]:
        """The names of the model's files, excluding the manifest."""
        if self.cascade:
            return *self.cascade.fast.files, *self.cascade.slow.files, *self.extras
        assert self.tokenizer
        subwords = [self.tokenizer.subwords] if isinstance(self.tokenizer, SubwordTokenizer) else []
        encoder = [self.encoder.file] if self.encoder else []
        packed = [self.packed.network, self.packed.weights] if self.packed else []
        return self.network, self.tokenizer.file, *subwords, *encoder, *packed, *self.extras
