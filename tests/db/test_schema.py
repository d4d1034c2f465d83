"""The declared schema, its migrations and the public views."""

import re
from contextlib import closing

import pytest
import sqlalchemy as sa

from scoreline.db.database import Database
from scoreline.errors import SettingsError
from tests.db_helpers import POSITIVE_TEXT, enqueue_and_score

SCORE_COLUMNS = (
    "job_id position source review_id model_id model_name label probability p_positive probabilities truncated"
)
PUBLIC_COLUMNS = {
    "scoreline_scores": f"{SCORE_COLUMNS} metadata text scored_at",
    "scoreline_latest": f"{SCORE_COLUMNS} metadata text scored_at",
    "scoreline_rejections": "job_id position source review_id reason detail",
    "scoreline_jobs": "id key source model_id model_name state submitted scored rejected pending cancelled forgotten "
    "created_at finished_at",
}
CATALOG_QUERIES = {
    "sqlite": ["SELECT name, sql FROM sqlite_master"],
    "postgresql": [
        "SELECT indexname, indexdef FROM pg_indexes WHERE schemaname = 'public'",
        "SELECT viewname, definition FROM pg_views WHERE schemaname = 'public'",
        "SELECT conname, pg_get_constraintdef(oid) FROM pg_constraint WHERE conname LIKE 'scoreline%'",
        """SELECT relname || '.' || attname, concat_ws(' ', attnum, atttypid, attnotnull, attstorage, attcollation,
               (SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE adrelid = attrelid AND adnum = attnum))
           FROM pg_attribute JOIN pg_class c ON c.oid = attrelid WHERE relname LIKE 'scoreline%' AND attnum > 0""",
    ],
}


def dump_schema(url, upgrade):
    with closing(Database(url)) as database:
        database.prepare_schema(upgrade=upgrade)
        with database.open_connection() as connection:
            rows = [
                row for query in CATALOG_QUERIES[connection.dialect.name] for row in connection.execute(sa.text(query))
            ]
            assert connection.scalar(sa.text("SELECT count(*) FROM scoreline_segments")) == 1
    definitions = [(name, sorted(re.split(r",?\s*\n\s*", sql or ""))) for name, sql in rows]
    return sorted(definition for definition in definitions if "schema_version" not in definition[0])


def test_migrations_build_the_declared_schema(database_url, postgres):
    other_url = f"{database_url}2" if database_url.startswith("sqlite") else postgres.create_database()
    assert dump_schema(database_url, upgrade=True) == dump_schema(other_url, upgrade=False)


def test_views_have_the_documented_columns(local):
    with local.database.open_connection() as connection:
        inspector = sa.inspect(connection)
        for view, columns in PUBLIC_COLUMNS.items():
            assert set(columns.split()) <= {column["name"] for column in inspector.get_columns(view)}
        assert all(name.startswith("scoreline") for name in inspector.get_table_names() + inspector.get_view_names())


def test_upgrade_of_a_current_database_keeps_its_rows(local):
    enqueue_and_score(local, [POSITIVE_TEXT])
    local.run_cli("db", "upgrade")
    assert local.fetch_rows("SELECT label FROM scoreline_latest") == [("positive",)]


@pytest.mark.parametrize(("revision", "fix"), [("9999", "Upgrade scoreline"), ("0000", "scoreline db upgrade")])
def test_another_schema_revision_is_refused_with_the_fix(local, revision, fix):
    local.client.jobs()
    local.fetch_rows("UPDATE scoreline_schema_version SET version_num = :v", v=revision)
    assert fix in local.run_cli("jobs", status=1).stderr


def test_database_with_a_non_unicode_encoding_is_refused(postgres):
    postgres.execute_sql("CREATE DATABASE latin ENCODING LATIN1 TEMPLATE template0")
    with (
        closing(Database(postgres.build_database_url("latin"))) as database,
        pytest.raises(SettingsError, match="LATIN1"),
    ):
        database.prepare_schema()
