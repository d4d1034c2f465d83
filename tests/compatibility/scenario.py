"""The inputs and commands that `generate.py` runs with a release, and that the tests repeat with the current code.

The fixtures hold hashes of these values, so add new values instead of editing them. Import only scoreline's public API
here: the generator also imports this module with the release on its path.
"""

import csv
import os
import uuid
from contextlib import contextmanager

import sqlalchemy as sa

import scoreline

TEXTS = [
    "The kettle was lovely and sturdy.",
    "The lamp was awful. The radio was not splendid!",
    "<p>The film was AVERAGE &amp; the café was dull</p> 👍",
    "The chair was broken. " * 9 + "The tent was splendid. " * 3,  # over `max_tokens`, and over one subword window
    "the clock was not awful",
    "",
    "Совсем не то, что я хотел.",
]
REVIEWS = [
    {"id": f"r-{index}", "text": TEXTS[index % len(TEXTS)], "version": index, "metadata": {"état": index % 3}}
    for index in range(120)
]
# The model for jobs that name none, so that no fixture depends on the packaged model.
ACTIVE_MODEL = "words"

FILE_NAME = "reviews.csv"
FILE_MTIME_NS = 1_767_225_600 * 10**9
# Each option has a distinct value, so that the hashes depend on the order of the values.
COLUMN_FLAGS = [
    *("--text-column", "body", "--id-column", "id", "--title-column", "headline", "--version-column", "revision"),
    *("--keep", "état"),
]
SCORE_FILE_COMMAND = [
    *("score", FILE_NAME, *COLUMN_FLAGS, "--encoding", "utf-8", "--format", "csv"),
    *("--source", "file", "--keep-text", "--processes", "1"),
]

_SUBMIT_QUERY = ["submit", "--query", "SELECT * FROM shop_reviews", "--since", "updated_at", "--wait", "--json"]
_RELATIVE_URL = "sqlite:///shop.db"
SINCE_COMMANDS = {
    "own-database": [*_SUBMIT_QUERY, "--keep", "price", "--keep", "customer", "--source", "shop"],
    "column-options": [*_SUBMIT_QUERY, "--from", _RELATIVE_URL, *COLUMN_FLAGS, "--keep-text"],
    "shadow": [*_SUBMIT_QUERY, "--from", _RELATIVE_URL, "--source", "trial", "--shadow", "--model", "ngram"],
}
SHOP_ROW_COUNT = 10

STREAM = "scoreline:inbox"
STREAM_ENTRY_ID = "1767225600000-0"
STREAM_ENTRY = {"id": "r-0", "text": TEXTS[0], "source": "stream", "metadata": '{"état": 0}'}


def write_input_files(directory):
    """Write the CSV file and the SQLite database that the commands read by relative path."""
    path = directory / FILE_NAME
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "body", "headline", "revision", "état"])
        writer.writerows([row["id"], row["text"], "", row["version"], row["metadata"]["état"]] for row in REVIEWS)
    os.utime(path, ns=(FILE_MTIME_NS, FILE_MTIME_NS))
    with connect_shop_database(directory) as execute:
        create_shop_table(execute)


@contextmanager
def connect_shop_database(directory):
    """Yield a function that executes a statement in `shop.db`."""
    with sa.create_engine(f"sqlite:///{directory}/shop.db", poolclass=sa.NullPool).begin() as connection:
        yield lambda statement, **parameters: connection.execute(sa.text(statement), parameters)


def create_shop_table(execute):
    """Create the table that `--since` reads. On PostgreSQL, its fingerprints cover timestamps, decimals and UUIDs."""
    execute(
        "CREATE TABLE shop_reviews (id text, body text, headline text, revision integer, état integer, "
        "price numeric(6, 2), customer uuid, updated_at timestamptz)"
    )
    for index in range(SHOP_ROW_COUNT):
        insert_shop_row(execute, index, updated_at=f"2026-01-{index + 1:02} 12:00:00.25+02:00")


def insert_shop_row(execute, index, updated_at):
    execute(
        "INSERT INTO shop_reviews VALUES (:id, :text, '', :version, 1, 19.90, :customer, :updated_at)",
        **REVIEWS[index],
        customer=str(uuid.UUID(int=index)),
        updated_at=updated_at,
    )


def submit_keyed_reviews(client, reviews):
    return client.submit(reviews, source="keyed", key="upload-1")


def score_texts(model_directory):
    """Return the model's labels and one prediction for each of `TEXTS`."""
    scorer = scoreline.Scorer(model_directory, device="cpu")
    scores = scorer.score(TEXTS)
    predictions = [
        {
            "label": label,
            "probabilities": label and dict(zip(scorer.labels, scores.probabilities[index].tolist(), strict=True)),
            "reason": scores.reasons.get(index),
            "truncated": bool(scores.truncated[index]),
        }
        for index, label in enumerate(scores.labels)
    ]
    return {"labels": scorer.labels, "predictions": predictions}
