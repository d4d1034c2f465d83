"""Read the fixtures in `data/`, and restore their databases at another path or URL."""

import json
import lzma
import tarfile
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

import psycopg
import sqlalchemy as sa
import xxhash

from tests.compatibility.scenario import ACTIVE_MODEL, FILE_MTIME_NS, FILE_NAME, write_input_files

DATA_DIRECTORY = Path(__file__).parent / "data"
DATABASE_FILES = {"sqlite": "sqlite.db.xz", "postgresql": "postgresql.sql.xz"}
MODELS_FILE, EXPECTED_FILE = "models.tar.xz", "expected.json"
# The fixtures hold these in place of the keys that `compute_location_keys` returns.
PLACEHOLDER_KEYS = {"file_key": "file:placeholder", "cursor_name": "query:placeholder"}


@dataclass(frozen=True)
class Release:
    directory: Path

    def __str__(self):
        return self.directory.name

    @cached_property
    def expected(self):
        return json.loads((self.directory / EXPECTED_FILE).read_text(encoding="utf-8"))

    def extract_models(self, output_directory):
        with tarfile.open(self.directory / MODELS_FILE) as archive:
            archive.extractall(output_directory, filter="data")

    def restore_database(self, cluster, directory):
        """Fill the cluster's empty database as if the release had just written it, running in `directory`."""
        url = sa.make_url(cluster.database_url)
        content = lzma.decompress((self.directory / DATABASE_FILES[url.get_backend_name()]).read_bytes())
        if url.get_backend_name() == "sqlite":
            Path(url.database).write_bytes(content)
        else:
            with psycopg.connect(cluster.database_url) as connection:
                connection.execute(content)
        write_input_files(directory)
        keys = compute_location_keys(cluster.database_url, directory, self.expected["models"][ACTIVE_MODEL]["id"])
        replace_keys(cluster, self.expected["restore_statements"], PLACEHOLDER_KEYS, keys)
        cluster.fetch_rows(self.expected["restore_statements"]["timestamps"])
        return keys


def find_releases():
    return [Release(path.parent) for path in sorted(DATA_DIRECTORY.glob(f"*/{EXPECTED_FILE}"))]


def compute_location_keys(database_url, directory, model_id):
    """Return the keys that hash an absolute path or a URL. `generate.py` fails unless the release stored these."""
    path = (directory / FILE_NAME).resolve()
    return hash_identities(database_url, path, path.stat().st_size, model_id)


def hash_identities(database_url, path, file_size, model_id):
    """The literal text is what releases hash. It must not follow a rename of the classes that it mentions."""
    file_identity = (
        f"((PosixPath({str(path)!a}), {file_size}, {FILE_MTIME_NS}, "
        "\"(Columns(text='body', id='id', title='headline', version='revision', metadata=None, keep=('\\xe9tat',)), "
        "'utf-8', 'csv')\", "
        f"JobOptions(key=None, source='file', priority='normal', keep_text=True, shadow=False), '{model_id}'), True)"
    )
    query_identity = (
        f"({database_url.removeprefix('sqlite:///')!a}, ['SELECT', '*', 'FROM', 'shop_reviews'], 'updated_at', "
        "ColumnOptions(text=None, id=None, title=None, version=None, keep=('price', 'customer'), metadata=True), "
        "'shop', False)"
    )
    return {
        "file_key": f"file:{xxhash.xxh3_64_hexdigest(file_identity.encode())}",
        "cursor_name": f"query:{xxhash.xxh3_64_hexdigest(query_identity.encode())}",
    }


def replace_keys(cluster, statements, old_keys, new_keys):
    for name, old_key in old_keys.items():
        assert cluster.fetch_rows(statements[name], old=old_key, new=new_keys[name]), f"no row has the {name} {old_key}"


def read_rows(cluster, relation, columns):
    """Return `columns` of a view as JSON-compatible dicts, sorted by the values of the first two."""
    rows = cluster.fetch_rows(f"SELECT {', '.join(columns)} FROM {relation} ORDER BY 1, 2")
    return [dict(zip(columns, map(_convert_value, columns, row, strict=False), strict=True)) for row in rows]


def _convert_value(column, value):
    if isinstance(value, datetime):
        return value.astimezone(UTC).isoformat()
    if column in ("metadata", "probabilities") and isinstance(value, str):  # SQLite returns JSON as text
        return json.loads(value)
    return value
