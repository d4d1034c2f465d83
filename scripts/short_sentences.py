"""Extract short sentences from unlabelled reviews to a JSONL file, for a teacher model to label.

python scripts/short_sentences.py aclImdb_v1.tar.gz sentences.jsonl
"""

import json
import random
import re
import sys
from pathlib import Path

from scoreline_training.data.examples import DatasetSource, read_texts

SAMPLE_SIZE, MAX_WORD_COUNT = 100_000, 16
# Plot summaries carry no sentiment. Sentences that refer to the reviewer or to the film itself often do.
OPINION_PATTERN = re.compile(r"\b(i|my|me|it|its|this|you|not|very|so|too|but)\b|n't", re.IGNORECASE)


def main(dataset_path: Path, output_path: Path) -> None:
    sentences = set()
    for text in read_texts(DatasetSource(dataset_path)).tolist():
        for sentence in re.split(r"(?<=[.!?])\s+|<br\s*/?>", text.decode()):
            if 2 <= len(sentence.split()) <= MAX_WORD_COUNT and (
                OPINION_PATTERN.search(sentence) or len(sentence) < 30
            ):
                sentences.add(sentence.strip())
    sample = random.Random(0).sample(sorted(sentences), min(SAMPLE_SIZE, len(sentences)))
    output_path.write_text("".join(f"{json.dumps({'text': text})}\n" for text in sample))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
