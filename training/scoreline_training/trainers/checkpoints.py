"""Save and load a training stage's state, with a bound on the time spent saving."""

import pickle
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from scoreline.errors import InputError

type StateGetter = Callable[[], dict[str, Any]]

# The interval between saves within an epoch.
SAVE_INTERVAL_SECONDS = 60.0
# A save is skipped until training has run this many times as long as the previous save took.
MIN_TRAIN_TO_SAVE_TIME_RATIO = 20.0
# The assumed duration of a save, until one has been timed.
_INITIAL_SAVE_SECONDS = 0.05


class Checkpoint:
    def __init__(self, path: Path | None) -> None:
        """A `path` of None disables checkpointing."""
        self._path, self._saved_at, self._save_seconds = path, time.monotonic(), _INITIAL_SAVE_SECONDS

    def load_state(self) -> dict[str, Any] | None:
        """Return None if the file is missing or corrupt, so that the stage restarts."""
        try:
            return torch.load(self._path, "cpu", weights_only=True) if self._path else None
        except OSError, EOFError, RuntimeError, pickle.UnpicklingError:
            return None

    def save_state_periodically(self, get_state: StateGetter) -> None:
        if time.monotonic() - self._saved_at >= SAVE_INTERVAL_SECONDS:
            self.save_state_throttled(get_state)

    def save_state_throttled(self, get_state: StateGetter) -> None:
        started_at = time.monotonic()
        if self._path and started_at - self._saved_at >= MIN_TRAIN_TO_SAVE_TIME_RATIO * self._save_seconds:
            _write_state(get_state(), self._path)
            self._saved_at = time.monotonic()
            self._save_seconds = self._saved_at - started_at


def _write_state(state: dict[str, Any], path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with (partial_path := path.with_suffix(".partial")).open("wb") as file:
            torch.save(state, file)
        partial_path.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write the checkpoint {path}: {error.strerror or error}.") from None
