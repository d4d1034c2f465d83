"""Synthetic labelled reviews that a linear model can learn."""

import csv
import random

ADJECTIVES = {
    "negative": ["awful", "dull", "broken", "not splendid"],
    "neutral": ["average", "passable", "ordinary"],
    "positive": ["splendid", "lovely", "sturdy", "not awful"],
}
PRODUCTS = ["kettle", "lamp", "film", "chair", "radio", "tent", "clock"]


def generate_reviews(count, labels=("negative", "positive"), seed=0, adjectives=ADJECTIVES, template="the {} was {}."):
    """Yield `(text, label)` pairs. About one in four has 20 sentences."""
    rng = random.Random(seed)
    for index in range(count):
        label = labels[index % len(labels)]
        sentence_count = rng.choice([1, 2, 3, 20])
        yield (
            " ".join(
                template.format(rng.choice(PRODUCTS), rng.choice(adjectives[label])) for _ in range(sentence_count)
            ),
            label,
        )


def write_csv(path, header, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path
