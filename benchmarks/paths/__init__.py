"""One command that times every input, export, query, dashboard view and model."""
