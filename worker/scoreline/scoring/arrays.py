"""Read a model's npz files. The numba kernels do no bounds checks, so every shape is validated on load."""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scoreline.errors import ModelError

Arrays = Mapping[str, NDArray[Any]]


@contextmanager
def open_arrays(path: Path) -> Iterator[Arrays]:
    """Open an npz file. A missing or invalid array inside the `with` block raises `ModelError`."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            yield arrays
    except (OSError, EOFError, ValueError, TypeError, KeyError, zipfile.BadZipFile) as error:
        raise ModelError(f"{path} is damaged ({error}). Copy, train or import the model again.") from None


def validate_array[Scalar: np.generic](
    array: NDArray[Scalar], dtype: type[Scalar], shape: tuple[int, ...]
) -> NDArray[Scalar]:
    if array.dtype != dtype or array.shape != shape:
        raise ValueError(f"expected an array of {np.dtype(dtype)}{list(shape)}, got {array.dtype}{list(array.shape)}")
    return array
