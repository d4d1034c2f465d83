"""The kinds of review that the paths are timed on."""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

from benchmarks.harness import add_metadata, add_unicode_punctuation, convert_to_reviews, load_imdb_pairs

SHORT_MAX_CHARS = 150


class ReviewKind(NamedTuple):
    length: str  # "short" is IMDB's reviews truncated to 150 characters, and "long" is their full 1.3 KB
    charset: str  # "unicode" has curly quotes and an emoji in each text, and an accent in each id and product
    extras: str  # "metadata" has three fields, and its text is kept, as in docs/sql.md

    def __str__(self):
        return "-".join(self)


KINDS = [ReviewKind(*parts) for parts in product(("short", "long"), ("ascii", "unicode"), ("bare", "metadata"))]
DEFAULT_KIND = ReviewKind("short", "ascii", "metadata")


@lru_cache(1)
def build_reviews(data, kind, count):
    pairs = load_imdb_pairs(data, count, SHORT_MAX_CHARS if kind.length == "short" else None)
    transform_text = (
        add_unicode_punctuation if kind.charset == "unicode" else lambda text: text.encode("ascii", "ignore").decode()
    )
    transformed = {text: transform_text(text) for text in {text for _, text in pairs}}
    suffix = "é" * (kind.charset == "unicode")
    reviews = convert_to_reviews((review_id + suffix, transformed[text]) for review_id, text in pairs)
    if kind.extras == "metadata":
        reviews = list(add_metadata(reviews))
        for review in reviews:
            review["metadata"]["product"] += suffix
    return reviews
