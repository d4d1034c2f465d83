"""Shared benchmark utilities: argument parsing, review data and temporary servers."""

import argparse
import datetime as dt
import itertools
import json
import os
import random
import tempfile
import uuid
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
import pyarrow.parquet

from tests.cluster import Cluster
from tests.servers import Postgres, Redis


def build_argument_parser(description, **counts):
    """Return a parser with --data, and an integer option for each of `counts`."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    data = os.environ.get("SCORELINE_DATA")
    parser.add_argument("--data", type=Path, default=data, required=data is None, help="or set SCORELINE_DATA")
    for name, default in counts.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default, help=f"default: {default}")
    return parser


@cache
def _load_imdb_texts(data):
    return pyarrow.parquet.read_table(data / "imdb-test.parquet")["text"].to_pylist()


def load_imdb_pairs(data, count, max_chars=None, seed=0):
    """Return `count` [id, text] pairs, cycling through IMDB's test set. Random ids are the worst case for an index."""
    texts = [text[:max_chars] for text in _load_imdb_texts(data)[:count]]
    rng = random.Random(seed)
    return [
        [str(uuid.UUID(int=rng.getrandbits(128))), text] for text in itertools.islice(itertools.cycle(texts), count)
    ]


def convert_to_reviews(pairs):
    return [{"id": review_id, "text": text} for review_id, text in pairs]


def add_unicode_punctuation(text):
    """Substitute typographic quotes and ellipses, and append an emoji, as a phone keyboard would."""
    return text.replace("'", "’").replace('"', "”").replace("...", "…") + " 👍"


def add_metadata(reviews, seed=0):
    """Yield the reviews with a Pareto-distributed product, a rating and a nearly unique timestamp."""
    rng, start = random.Random(seed), dt.datetime(2023, 1, 1)
    for review in reviews:
        posted_at = start + dt.timedelta(seconds=rng.randrange(10**8))
        product = f"product {int(rng.paretovariate(0.5))}"
        yield review | {"metadata": {"product": product, "rating": rng.randint(1, 5), "date": posted_at.isoformat()}}


def get_cpu_seconds(pid=None):
    """Return the CPU time of process `pid` (default: this one) and all its descendants, including exited ones."""
    root, total = psutil.Process(pid), 0.0
    for process in root, *root.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


@contextmanager
def start_sqlite_cluster():
    """Yield a cluster with the default setup: a SQLite file and no broker."""
    with (
        tempfile.TemporaryDirectory() as directory,
        Cluster(f"sqlite:///{directory}/scoreline.db", None, directory) as cluster,
    ):
        yield cluster


@contextmanager
def start_postgres_cluster(persistent_redis=False):
    """Yield a cluster on new servers with default settings, so that no run inherits caches, WAL or vacuum work."""
    with (
        Postgres() as postgres,
        Redis(persistent_redis) as redis,
        tempfile.TemporaryDirectory() as directory,
        Cluster(postgres.build_database_url(), redis.url, directory) as cluster,
    ):
        cluster.postgres, cluster.redis = postgres, redis
        os.sync()
        yield cluster


def print_metrics(**metrics):
    print(
        json.dumps({name: round(value, 3) if isinstance(value, float) else value for name, value in metrics.items()}),
        flush=True,
    )
