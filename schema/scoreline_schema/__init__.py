"""Shared definitions: SQL tables, views and migrations, review types, the stored batch format and model manifests."""
