"""A model's files and its content-derived id. Opening a directory imports neither onnxruntime nor numba."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec
import xxhash

from scoreline.errors import ModelError
from scoreline_schema.manifest import FORMAT_VERSION, Manifest

DEFAULT_MODEL_DIRECTORY = Path(__file__).resolve().parent.parent / "models" / "default"
MANIFEST_FILE_NAME = "manifest.json"


class _FormatHeader(msgspec.Struct):
    format: int


@dataclass(frozen=True, slots=True)
class ModelDirectory:
    path: Path
    manifest: Manifest
    id: str  # 32 hex digits: the hash of the names and contents of `files`
    files: tuple[str, ...]

    @classmethod
    def from_path(cls, path: str | os.PathLike[str]) -> Self:
        directory = Path(path).absolute()
        try:
            if not (directory / MANIFEST_FILE_NAME).is_file():
                raise ModelError(
                    f"{path} is not a model directory: it has no {MANIFEST_FILE_NAME}. Run `scoreline train`."
                )
            manifest = read_manifest(directory / MANIFEST_FILE_NAME)
            files = tuple(sorted({MANIFEST_FILE_NAME, *manifest.files}))
            checksums = {name: compute_checksum(directory / name) for name in files}
        except OSError as error:
            raise ModelError(f"Cannot read the model file {error.filename or path}: {error.strerror}.") from None
        if damaged_file := next(
            (name for name in files if manifest.checksums.get(name, checksums[name]) != checksums[name]), None
        ):
            raise ModelError(f"{directory / damaged_file} is damaged: checksum mismatch. Copy the model again.")
        return cls(directory, manifest, xxhash.xxh3_128_hexdigest(msgspec.json.encode(checksums)), files)


def is_model_path(model: str | os.PathLike[str]) -> bool:
    """Return whether `model` is a directory path, as opposed to a registered model's name."""
    # `os.path.isfile` never raises, even for a name that is not a valid path.
    return Path(model).name != model or os.path.isfile(Path(model, MANIFEST_FILE_NAME))  # noqa: PTH113


def read_manifest(path: Path) -> Manifest:
    content = path.read_bytes()
    try:
        if (version := msgspec.json.decode(content, type=_FormatHeader).format) != FORMAT_VERSION:
            raise ModelError(
                f"{path} has format {version}, and this release reads {FORMAT_VERSION}. Upgrade scoreline."
            )
        return msgspec.json.decode(content, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ModelError(f"{path} is not a valid manifest: {error}.") from None


def compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
