"""Convert reviews to Python values for assertions."""

import json
from collections.abc import Iterable

from scoreline.files.columns import ColumnOptions
from scoreline.files.review_file import ReviewFile
from scoreline_schema.review import Reviews


def extract_field(chunks: Iterable[Reviews], field="texts"):
    """Return `field` for every review in `chunks`. The text of a rejected review is its `Rejection`."""
    values = []
    for chunk in chunks:
        encoded_values = getattr(chunk, field).tolist()
        if field == "versions":
            values += [int.from_bytes(value, signed=True) if value else None for value in encoded_values]
        elif field == "metadata":
            values += [json.loads(value or "null") for value in encoded_values]
        else:
            rejections = chunk.decode_rejections() if field == "texts" else {}
            values += [rejections.get(index, value.decode()) for index, value in enumerate(encoded_values)]
    return values


def read_field(path, field="texts", encoding=None, format=None, **column_options):
    return extract_field(ReviewFile(path, ColumnOptions(**column_options), encoding, format).read_reviews(), field)


def format_rejections(texts):
    """Replace each `Rejection` in `texts` with its reason in angle brackets."""
    return [text if isinstance(text, str) else f"<{text.reason}>" for text in texts]
