"""CLI plugins for `scoreline`. They defer their imports until they run, so that `--help` is fast."""
