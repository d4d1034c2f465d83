"""Readers for files and data frames, and writers for results. No module here imports SQL, Redis or the CLI."""
