"""Format names and file suffixes."""

from collections.abc import Sequence
from pathlib import Path

from scoreline.errors import InputError

OUTPUT_FORMATS = ("csv", "tsv", "jsonl", "json", "parquet", "xlsx")
INPUT_FORMATS = (*OUTPUT_FORMATS, "txt")
_FORMAT_ALIASES = {"ndjson": "jsonl", "tab": "tsv", "pq": "parquet", "text": "txt"}


def get_suffix_format(path: Path) -> str | None:
    """Return the format for the suffix of `path`, ignoring a final ".gz", or None if the suffix is unknown."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix[1:]
    format = _FORMAT_ALIASES.get(suffix, suffix)
    return format if format in INPUT_FORMATS else None


def parse_format_name(name: str, supported_formats: Sequence[str]) -> str:
    """Return the canonical name of a format or alias, in any letter case."""
    format = _FORMAT_ALIASES.get(name.lower(), name.lower())
    if format not in supported_formats:
        raise InputError(f'"{name}" is not one of the formats {", ".join(supported_formats)}.')
    return format
