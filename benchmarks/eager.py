"""A naive inference baseline: a regex tokenizer, a dict vocabulary, fixed-length padding and eager PyTorch."""

import re
from collections import Counter
from itertools import pairwise

import torch

from scoreline_schema.manifest import BagTokenizer
from scoreline_training import recipes
from scoreline_training.trainers.layers import AwdLstmEncoder

_TOKEN = re.compile(r"\w+(?:'\w+)?|[^\w\s]")


def _build_network(manifest, vocabulary_size):
    """Build the manifest's architecture with random weights, which do not affect inference time."""
    name, label_count = manifest.training.recipe, len(manifest.labels)
    recipe = recipes.load_recipe(name)
    fields = recipe.Settings.__dataclass_fields__.keys() - {"vectors", "freeze"}
    settings = recipe.Settings(**{key: value for key, value in manifest.training.options.items() if key in fields})
    if name == "tfidf":
        return recipe.Network(torch.rand(vocabulary_size), settings, label_count)
    if name == "awd-lstm":
        return recipe.Network(
            AwdLstmEncoder(vocabulary_size, settings.embedding, settings.hidden, settings.layers), settings, label_count
        )
    input_layer = (
        vocabulary_size
        if name in ("bow", "mlp")
        else torch.nn.Parameter(torch.randn(vocabulary_size, settings.embedding) / 30)
    )
    return recipe.Network(input_layer, settings, label_count)


class EagerScorer:
    def __init__(self, model_directory):
        words = (model_directory.path / "words.txt").read_text(encoding="utf-8").split("\n")[:-1]
        self.ids = {tuple(word.split()) if " " in word else word: index for index, word in enumerate(words)}
        self.is_bag = isinstance(model_directory.manifest.tokenizer, BagTokenizer)
        self.has_bigrams = " " in words[-1]
        self.network = _build_network(model_directory.manifest, len(words)).eval()

    def encode_text(self, text, max_tokens):
        words = _TOKEN.findall(text.lower().replace("<br />", " "))[-max_tokens:]
        if not self.is_bag:
            return [self.ids.get(word, 2) for word in words], [1.0] * len(words)
        counts = Counter(filter(None, map(self.ids.get, [*words, *pairwise(words)] if self.has_bigrams else words)))
        return list(counts)[:max_tokens], list(counts.values())[:max_tokens]

    @torch.inference_mode()
    def score_texts(self, texts, max_tokens, batch_size=32):
        for start in range(0, len(texts), batch_size):
            rows = [self.encode_text(text, max_tokens) for text in texts[start : start + batch_size]]
            ids, counts = torch.zeros(len(rows), max_tokens, dtype=torch.int64), torch.zeros(len(rows), max_tokens)
            for index, (row_ids, row_counts) in enumerate(rows):
                ids[index, : len(row_ids)], counts[index, : len(row_ids)] = (
                    torch.tensor(row_ids),
                    torch.tensor(row_counts),
                )
            self.network(ids, counts).softmax(1)
