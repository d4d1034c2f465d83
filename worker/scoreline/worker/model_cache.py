"""The LRU cache of a process's loaded models, bounded by their estimated memory."""

import ctypes
import gc
import logging
import math
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from cachetools import LRUCache

from scoreline.scoring.model_directory import ModelDirectory
from scoreline.settings import get_model_memory_limit

if TYPE_CHECKING:
    from scoreline.scoring.model import Model

log = logging.getLogger(__name__)

# onnxruntime retains the serialized model in addition to the weights that it parses from it.
_MEMORY_PER_FILE_BYTE = 2
# The fixed overhead of a session and a tokenizer.
_MODEL_OVERHEAD_BYTES = 2_000_000


class _CacheEntry(NamedTuple):
    model: Model
    memory_bytes: int


class ModelCache:
    """Thread-safe. An evicted model stays in memory until its callers drop their references."""

    def __init__(
        self, fetch_model: Callable[[str], ModelDirectory], load_model: Callable[[ModelDirectory], Model]
    ) -> None:
        self._fetch_model = fetch_model
        self._load_model = load_model
        self._memory_limit = get_model_memory_limit()
        # `_evict_models` enforces the limit. `maxsize` would evict only after a load, and refuse an oversized model.
        self._entries = LRUCache[str, _CacheEntry](maxsize=math.inf, getsizeof=lambda entry: entry.memory_bytes)
        # Separate locks, so that a slow load does not block cache hits.
        self._entries_lock = threading.Lock()
        self._load_lock = threading.Lock()

    def __getitem__(self, model_id: str) -> Model:
        """On a miss, evict and then load. A model that exceeds the memory limit evicts all the others."""
        if model := self._get_cached_model(model_id):
            return model
        with self._load_lock:
            if model := self._get_cached_model(model_id):
                return model
            model_directory = self._fetch_model(model_id)
            memory_bytes = estimate_model_memory(model_directory)
            self._evict_models(max_bytes=self._memory_limit - memory_bytes)
            try:
                model = self._load_model(model_directory)
            finally:
                _trim_heap()
            with self._entries_lock:
                self._entries[model_id] = _CacheEntry(model, memory_bytes)
            return model

    def _get_cached_model(self, model_id: str) -> Model | None:
        with self._entries_lock:
            entry = self._entries.get(model_id)
        return entry.model if entry else None

    def _evict_models(self, max_bytes: int) -> None:
        evicted_ids = []
        with self._entries_lock:
            while self._entries and self._entries.currsize > max_bytes:
                evicted_ids.append(self._entries.popitem()[0])
        if evicted_ids:
            log.info("Unloaded model %s to stay within SCORELINE_MODEL_MEMORY.", " and ".join(evicted_ids))
            gc.collect()
            _trim_heap()


def estimate_model_memory(model_directory: ModelDirectory) -> int:
    """Return the approximate size of the loaded model, in bytes."""
    file_bytes = sum((model_directory.path / name).stat().st_size for name in model_directory.files)
    return _MODEL_OVERHEAD_BYTES + _MEMORY_PER_FILE_BYTE * file_bytes


def _trim_heap() -> None:
    """Return free memory to the kernel. glibc retains freed blocks of under 32 MB, which includes most tensors."""
    with suppress(AttributeError, OSError, TypeError):  # only glibc has malloc_trim
        ctypes.CDLL(None).malloc_trim(0)
