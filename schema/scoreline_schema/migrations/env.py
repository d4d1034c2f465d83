"""Alembic's entry point. `install.upgrade_schema` passes it a connection with an open transaction."""

from alembic import context

from scoreline_schema.tables import VERSION_TABLE, metadata

context.configure(context.config.attributes["connection"], target_metadata=metadata, version_table=VERSION_TABLE)
context.run_migrations()
