"""The stored format of a batch: `body` holds the concatenated texts, and `head` holds everything else.

Each is one Zstandard frame. `head` is a MessagePack array of the positions (little-endian int64) and, for each column
of `Reviews`, a pair of its lengths (little-endian uint32) and its bytes. A column with no bytes stores no lengths. The
bytes of the text column are stored in `body` instead, so that `head` can be read without them.
"""

from compression import zstd

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from scoreline_schema.review import Reviews
from scoreline_schema.string_array import StringArray

# Huffman coding with almost no match search. It nearly halves English text at 1 µs/kB, which is less than PostgreSQL
# takes to log and store the saved bytes. Match search would double the cost for a small gain.
_HUFFMAN_ONLY_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.strategy: zstd.Strategy.fast,
    zstd.CompressionParameter.hash_log: 6,
    zstd.CompressionParameter.min_match: 7,
    zstd.CompressionParameter.target_length: 100_000,  # bytes skipped between match searches
    1002: 1,  # enables ZSTD_c_literalCompressionMode, which a nonzero target_length disables by default
}
_decode_head = msgspec.msgpack.Decoder(tuple[memoryview, list[tuple[memoryview, memoryview]]]).decode


def encode_batch(positions: NDArray[np.int64], reviews: Reviews) -> tuple[bytes, bytes]:
    """Return the compressed `head` and `body` of a batch."""
    columns = [
        (column.lengths.astype("<u4").data if column.data.size else b"", column.data.data if index else b"")
        for index, column in enumerate(reviews.columns)
    ]
    head = msgspec.msgpack.encode((positions.astype("<i8").data, columns))
    body = reviews.texts.data.data
    return zstd.compress(head, options=_HUFFMAN_ONLY_OPTIONS), zstd.compress(body, options=_HUFFMAN_ONLY_OPTIONS)


def decode_batch(head: bytes, body: bytes = b"") -> tuple[NDArray[np.int64], Reviews]:
    """Return the positions and the reviews of a batch. If `body` is omitted, every text is empty."""
    encoded_positions, encoded_columns = _decode_head(zstd.decompress(head))
    positions = np.frombuffer(encoded_positions, "<i8").astype(np.int64)
    text_lengths, _ = encoded_columns[0]
    encoded_columns[0] = (text_lengths, memoryview(body and zstd.decompress(body)))
    columns = [
        StringArray.from_lengths(np.frombuffer(data, np.uint8), np.frombuffer(lengths, "<u4"))
        if data
        else StringArray.create_empty(len(positions))
        for lengths, data in encoded_columns
    ]
    return positions, Reviews(*columns)


def compute_digest(reviews: Reviews) -> bytes:
    """Hash every column with 128-bit XXH3, to check that a resubmission has the same content. The result is stored."""
    hasher = xxhash.xxh3_128()
    for column in reviews.columns:
        hasher.update(column.lengths.astype("<u4").data)
        hasher.update(column.data.data)
    return hasher.digest()
