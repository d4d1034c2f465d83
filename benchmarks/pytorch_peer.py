"""A tuned PyTorch pipeline: SDPA attention, length-sorted batches of a fixed token count, and overlapped tokenizing."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import transformers

TOKENS_PER_BATCH = 65_536
TEXTS_PER_CHUNK = 2_048
TOKENIZER_THREAD_COUNT = 2


class PyTorchPeer:
    def __init__(self, checkpoint, device, dtype):
        os.environ["TOKENIZERS_PARALLELISM"] = "true"  # the peer tokenizes on all cores
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint).backend_tokenizer
        self._model = transformers.AutoModelForSequenceClassification.from_pretrained(checkpoint, dtype=dtype)
        self._model.eval().to(device)

    def filter_by_length(self, texts, max_token_count):
        encodings = self._tokenizer.encode_batch_fast(texts)
        return [text for text, encoding in zip(texts, encodings, strict=True) if len(encoding) <= max_token_count]

    @torch.inference_mode()
    def score_texts(self, texts):
        """Results stay on the device until the end, so that no batch waits for the previous one's."""
        indices, logits = [], []
        with ThreadPoolExecutor(TOKENIZER_THREAD_COUNT) as pool:
            starts = range(0, len(texts), TEXTS_PER_CHUNK)
            for batches in pool.map(self._build_batches, itertools.repeat(texts), starts):
                for rows, *tensors in batches:
                    indices.append(rows)
                    logits.append(self._model(*(tensor.to(self._model.device) for tensor in tensors)).logits)
        return torch.cat(logits).float().softmax(1).cpu().numpy()[np.concatenate(indices).argsort()]

    def _build_batches(self, texts, start):
        sequences = [each.ids for each in self._tokenizer.encode_batch_fast(texts[start : start + TEXTS_PER_CHUNK])]
        lengths = np.fromiter(map(len, sequences), np.int64)
        remaining, batches = lengths.argsort()[::-1], []
        while len(remaining):
            rows, remaining = np.split(remaining, [TOKENS_PER_BATCH // lengths[remaining[0]]])
            mask = np.arange(lengths[rows[0]]) < lengths[rows, None]
            ids = np.zeros(mask.shape, np.int32)
            ids[mask] = np.fromiter(itertools.chain.from_iterable(map(sequences.__getitem__, rows)), np.int32)
            batches.append((start + rows, torch.from_numpy(ids), torch.from_numpy(mask)))
        return batches
