"""The entry point of `python -m scoreline`."""

from scoreline.cli import main

main(prog_name="scoreline")
