"""The training report: one self-contained HTML page with no scripts."""
