"""Create or upgrade the database schema. The caller opens and commits the transaction."""

import uuid
from pathlib import Path

import sqlalchemy as sa

from scoreline_schema import tables
from scoreline_schema.views import create_views

# Matches Alembic's version table. An empty database is created from the declared tables, to avoid importing Alembic.
_version_table = sa.Table(
    tables.VERSION_TABLE, sa.MetaData(), sa.Column("version_num", sa.String(32), primary_key=True)
)


def get_revision(connection: sa.Connection) -> str | None:
    """Return the database's Alembic revision, or None if it has no scoreline schema."""
    if not sa.inspect(connection).has_table(tables.VERSION_TABLE):
        return None
    return connection.execute(sa.select(_version_table.c.version_num)).scalar()


def create_schema(connection: sa.Connection) -> None:
    """Create the tables, initial rows and views in an empty database, and stamp it with the latest revision."""
    tables.metadata.create_all(connection, checkfirst=False)
    connection.execute(tables.database_state.insert().values(identity=uuid.uuid4().hex))
    connection.execute(tables.segments.insert())
    if connection.dialect.name == "postgresql":
        for statement in tables.POSTGRESQL_TUNING:
            connection.exec_driver_sql(statement)
    create_views(connection)
    _version_table.create(connection, checkfirst=True)
    connection.execute(_version_table.insert().values(version_num=tables.REVISION))


def upgrade_schema(connection: sa.Connection) -> None:
    """Run the pending Alembic migrations, then replace the views."""
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    command.upgrade(config, "head")
    create_views(connection)
